"""Gradient tracking (Aug-DGM), with two exchanges under each matrix A:

    w <- A (w - mu g)
    g <- A (g + grad(w) - the previous gradient)

The optimizer gets g in place of the gradient. Only c = g - grad(w) is kept. The sum of c over the peers
must be zero; a death or a cut exchange breaks that, and every peer's restart restores it.
"""

from peer.algorithms.base import Algorithm, Seat, Vector


class Tracking(Algorithm):
    applies_share = True  # a learning rate has no say in where tracking converges

    def restart(self) -> None:
        self.correction: Vector = 0.0

    async def before_step(self, peer: Seat) -> None:
        gradient = tracked = peer.share * peer.gradient
        if self.steps:
            tracked = await self.mix(self.correction + gradient, again=True)
        self.correction = tracked - gradient
        peer.gradient = tracked

    async def after_step(self, peer: Seat) -> None:
        peer.weights = await self.mix(peer.weights)
