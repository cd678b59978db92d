"""Regularised logistic regression, of the size in Fainman and Vlaski's experiments. NumPy only.

    J_k(w) = RHO / 2 |w|^2 + the mean over peer k's samples of ln(1 + exp(-label features . w))

The peers minimise the mean of the J_k. The paper gives no data, so the data model is ours.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

FEATURES = 10
SAMPLES = 15  # on each peer
RHO = 0.01
MU = 0.1
DATA_SEED = 0  # never the run's seed: every peer must know the same optimum
SPREAD = 0.5  # of the peers' own labelling models about the common one, so that their optima differ
NEWTON_STEPS = 30  # several times what machine precision takes


class LogisticProblem:
    """Everyone's data. Stacked weights have one row a peer; leading axes hold independent runs."""

    def __init__(self, peers: int) -> None:
        rng = np.random.default_rng(DATA_SEED)
        models = rng.standard_normal(FEATURES) + SPREAD * rng.standard_normal((peers, FEATURES))
        self.peers = peers
        self.features = rng.standard_normal((peers, SAMPLES, FEATURES))
        chance = _sigmoid(np.einsum("knm,km->kn", self.features, models))
        self.labels = np.where(rng.random(chance.shape) < chance, 1.0, -1.0)
        self._signed = self.labels[..., None] * self.features

    def loss(self, w: Array) -> float:
        """The global objective at one model."""
        return float(RHO / 2 * w @ w + np.logaddexp(0, -self._signed @ w).mean())

    def gradients(self, weights: Array) -> Array:
        """Each peer's exact gradient at its own row of `weights`."""
        misses = _sigmoid(-self._signed @ weights[..., None])
        return RHO * weights - (misses.swapaxes(-1, -2) @ self._signed)[..., 0, :] / SAMPLES

    def sample_gradients(self, weights: Array, rows: NDArray[np.int64]) -> Array:
        """The same, with peer k seeing only its sample `rows[..., k]`."""
        signed: Array = self._signed[np.arange(self.peers), rows]
        return RHO * weights - _sigmoid(-(signed * weights).sum(axis=-1, keepdims=True)) * signed

    def optimum(self, peers: Iterable[int] | None = None) -> Array:
        """The minimiser for all peers, or for those listed, by Newton's method."""
        signed = (self._signed if peers is None else self._signed[list(peers)]).reshape(-1, FEATURES)
        w = np.zeros(FEATURES)
        for _ in range(NEWTON_STEPS):
            misses = _sigmoid(-signed @ w)
            hessian = RHO * np.eye(FEATURES) + (signed.T * misses * (1 - misses)) @ signed / len(signed)
            w -= np.linalg.solve(hessian, RHO * w - misses @ signed / len(signed))
        return w


def sample_rows(seed: int, peer: int) -> Iterator[int]:
    """The sample that a peer takes at each step. Peers with the same seed still draw independently."""
    rng = np.random.default_rng([seed % 2**64, peer])
    while True:
        yield int(rng.integers(SAMPLES))


def _sigmoid(x: Array) -> Array:
    return np.asarray((1 + np.tanh(x / 2)) / 2)  # cannot overflow
