"""A mixing matrix, or a cycle of them, and what can be read off it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from peer.errors import UsageError

Matrix = NDArray[np.float64]
Graph = NDArray[np.bool_]  # [i, j]: j sends to i; the diagonal is False

EXACT = 1e-9  # an epsilon below this is rounding
ROUNDING = 1e-12  # in one entry
MOST_BYTES = 1 << 30


@dataclass(frozen=True, eq=False)
class Mixing:
    """Round r is `X <- matrices[r % tau] @ X`; entry [i, j] is the share that j sends to i."""

    matrices: tuple[Matrix, ...] = field(repr=False)
    name: str = "custom"

    def __post_init__(self) -> None:
        # Read-only views, because the figures below are cached.
        views = tuple(np.asarray(matrix, dtype=np.float64).view() for matrix in self.matrices)
        if not views or any(a.ndim != 2 or not a.size or a.shape != (len(views[0]),) * 2 for a in views):
            raise UsageError("a mixing needs one or more square matrices of the same size")
        for view in views:
            view.flags.writeable = False
        object.__setattr__(self, "matrices", views)

    @property
    def size(self) -> int:
        return len(self.matrices[0])

    @property
    def tau(self) -> int:
        return len(self.matrices)

    @cached_property
    def links(self) -> Graph:
        """[i, j]: whether j sends to i in any round."""
        links = np.zeros((self.size, self.size), dtype=bool)
        for matrix in self.matrices:
            links |= matrix != 0
        np.fill_diagonal(links, False)
        return links

    def neighbours(self, k: int) -> list[int]:
        """Everyone that k exchanges with in any round, in either direction."""
        return [int(other) for other in np.flatnonzero(self.links[k] | self.links[:, k])]

    @cached_property
    def degree(self) -> int:
        """The most neighbours that any peer has, over the whole cycle."""
        return int((self.links | self.links.T).sum(axis=1).max())

    @cached_property
    def symmetric(self) -> bool:
        return all(np.array_equal(matrix, matrix.T) for matrix in self.matrices)

    @cached_property
    def doubly_stochastic(self) -> bool:
        """Whether all rows and columns sum to 1. `violations` also looks at the signs."""
        return all(sums_to_one(matrix, axis) for matrix in self.matrices for axis in (0, 1))

    @cached_property
    def product(self) -> Matrix:
        """One whole cycle: A_tau ... A_1."""
        return _product(self.matrices)

    @cached_property
    def epsilon(self) -> float:
        """The spectral norm of one cycle's distance from the exact mean."""
        return _norm(self.product - 1 / self.size)

    def epsilon_in(self, dtype: DTypeLike) -> float:
        """Epsilon when the weights and the arithmetic are in `dtype`."""
        if np.dtype(dtype) == np.float64:
            return self.epsilon
        product = _product(matrix.astype(dtype) for matrix in self.matrices)
        return _norm(product.astype(np.float64) - 1 / self.size)

    @cached_property
    def spectral_gap(self) -> float:
        """1 - |second eigenvalue|. For a sequence, per round: of the cycle's tau-th root, so 1 if exact."""
        rest = self.product - 1 / self.size
        probe = np.random.default_rng(0).standard_normal(self.size)
        normal = np.allclose(rest @ (rest.T @ probe), rest.T @ (rest @ probe), rtol=0, atol=ROUNDING)
        # A normal matrix's norm is its spectral radius, and is several times quicker to find.
        radius = self.epsilon if normal or self.epsilon < EXACT else np.abs(np.linalg.eigvals(rest)).max()
        return 1.0 if radius < EXACT else float(1 - radius ** (1 / self.tau))

    @cached_property
    def violations(self) -> tuple[str, ...]:
        """How it breaks the assumptions of the finite-time consensus paper, primitivity aside."""
        lowest = min(matrix.min() for matrix in self.matrices)
        found = {
            f"it has negative weights, down to {lowest:.3g}": lowest < -ROUNDING,
            "it is not doubly stochastic": not self.doubly_stochastic,
            f"its epsilon is {self.epsilon:.3g}, not below 1": self.epsilon > 1 - ROUNDING,
        }
        return tuple(reason for reason, holds in found.items() if holds)

    @property
    def meets_assumptions(self) -> bool:
        return not self.violations


def sums_to_one(matrix: Matrix, axis: int) -> bool:
    return bool(np.abs(matrix.sum(axis=axis) - 1).max() < EXACT)


def check_room(n: int, tau: int) -> None:
    if 8 * tau * n * n > MOST_BYTES:
        raise UsageError(
            f"{tau} rounds on {n} peers need {8e-9 * tau * n * n:.1f} GB of matrices; "
            "use fewer peers or a shorter sequence, such as topology=finite-time"
        )


def _product(matrices: Iterable[NDArray[Any]]) -> NDArray[Any]:
    product, *rest = matrices
    with np.errstate(over="ignore", invalid="ignore"):  # eigenvalue factors can blow up
        for matrix in rest:
            if len(matrix) < 256 or (matrix != 0).sum() > 8 * len(matrix):
                product = matrix @ product
            else:  # row by row, so that 1,000 peers with one partner each take milliseconds
                product = np.array([row[used] @ product[used] for row, used in _used_entries(matrix)])
    return product


def _used_entries(matrix: NDArray[Any]) -> Iterable[tuple[NDArray[Any], NDArray[np.intp]]]:
    return zip(matrix, (used.nonzero()[0] for used in matrix != 0), strict=True)


def _norm(matrix: Matrix) -> float:
    if not np.abs(matrix).max() < 1e100:
        return np.inf
    return float(np.sqrt(max(np.linalg.eigvalsh(matrix.T @ matrix)[-1], 0)))
