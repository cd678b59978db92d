"""How many rounds plain gossip takes."""

from bisect import bisect_left

import numpy as np

from peer.errors import UsageError
from peer.graphs.mixing import Matrix, Mixing

DOUBLINGS = 48  # past 2^48 cycles, float64 cannot tell slow from never


def rounds_to_consensus(mixing: Mixing, tolerance: float = 1e-6, start: Matrix | None = None) -> int:
    """The rounds until every row of `start` is within `tolerance` (Euclidean) of the mean.

    The default start is `default_rng(7).standard_normal((n, 5))`. Rows are read as push-sum reads them,
    divided by their mass, which changes nothing under a doubly stochastic mixing.
    """
    n = mixing.size
    rows = np.random.default_rng(7).standard_normal((n, 5)) if start is None else np.reshape(start, (n, -1))
    state = np.column_stack([rows - rows.mean(axis=0), np.ones(n)])
    if _agreed(state, tolerance):
        return 0
    skip = _by_eigenvalues if mixing.tau == 1 and mixing.symmetric else _by_squaring
    with np.errstate(all="ignore"):
        cycles, state = skip(mixing.product, state, tolerance)
        if cycles >= 2**DOUBLINGS - 1:
            raise UsageError(f"{mixing.name} never brings the peers within {tolerance:g} of their mean")
        for done, matrix in enumerate(mixing.matrices[:-1], 1):
            if _agreed(state := matrix @ state, tolerance):
                return cycles * mixing.tau + done
    return (cycles + 1) * mixing.tau


def _agreed(state: Matrix, tolerance: float) -> bool:
    return bool(np.linalg.norm(state[:, :-1] / state[:, -1:], axis=1).max() < tolerance)


# Both find the last cycle that ends short of agreement, and the state then. They can bisect because
# averaging never takes the farthest peer farther from the mean.


def _by_eigenvalues(cycle: Matrix, state: Matrix, tolerance: float) -> tuple[int, Matrix]:
    values, vectors = np.linalg.eigh(cycle - 1 / len(cycle))
    modes = vectors.T @ state[:, :-1]

    def after(cycles: int) -> Matrix:
        return np.column_stack([vectors @ (values[:, None] ** cycles * modes), state[:, -1]])

    short = bisect_left(range(1, 2**DOUBLINGS), True, key=lambda cycles: _agreed(after(cycles), tolerance))
    return short, after(short)


def _by_squaring(cycle: Matrix, state: Matrix, tolerance: float) -> tuple[int, Matrix]:
    powers = [cycle]
    while len(powers) < DOUBLINGS and not _agreed(powers[-1] @ (powers[-1] @ state), tolerance):
        powers.append(powers[-1] @ powers[-1])
    short = 0
    for doublings, power in reversed(list(enumerate(powers))):
        if not _agreed(later := power @ state, tolerance):
            short, state = short + 2**doublings, later
    return short, state
