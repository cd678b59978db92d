"""An algorithm of your own: Exact Diffusion, which removes dsgd's bias with one exchange a step.

peer simulate logistic-exact --nodes 8 --topology ring --algorithm examples/algorithm.py:ExactDiffusion
peer run logistic-exact --shard 0/8 --topology ring --algorithm examples/algorithm.py:ExactDiffusion
"""

import peer
from peer.algorithms.base import Seat


class ExactDiffusion(peer.Algorithm):
    def restart(self) -> None:
        self.correction = 0.0  # must sum to zero over the peers, so it starts again with each new graph

    async def after_step(self, peer: Seat) -> None:
        adapted = peer.weights
        corrected = adapted + self.correction
        peer.weights = (corrected + await self.mix(corrected)) / 2
        self.correction = peer.weights - adapted
