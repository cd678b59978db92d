"""Decentralised SGD: H local steps, then x <- W x."""

from peer.algorithms.base import Algorithm, Seat


class Dsgd(Algorithm):
    async def after_step(self, peer: Seat) -> None:
        if self.steps % self.local_steps == 0:
            peer.weights = await self.mix(peer.weights)
