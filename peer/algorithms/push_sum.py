"""Push-sum, for one-way edges. With P column-stochastic and u = 1 at the start:

    z <- P (z - lr grad(x));  u <- P u;  x = z / u

The model holds x.
"""

from peer.algorithms.base import Algorithm, Seat, Vector


class PushSum(Algorithm):
    directed = True

    def restart(self) -> None:
        self.mass = 1.0
        self.before: Vector = None

    async def before_step(self, peer: Seat) -> None:
        self.before = peer.weights

    async def after_step(self, peer: Seat) -> None:
        z = self.mass * self.before + (peer.weights - self.before)
        if self.steps % self.local_steps == 0:
            z, self.mass = await self.mix(z, self.mass)
        peer.weights = z / self.mass
