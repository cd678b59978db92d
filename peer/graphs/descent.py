"""Minimise over a graph's edge weights, with the same result on any CPU.

Each peer finds the weights for itself, and a search magnifies any difference in rounding. So this is
projected L-BFGS without BLAS or libm, whose last bits depend on the CPU, and with a budget that is
counted in evaluations, never in seconds.
"""

from collections import deque
from collections.abc import Callable

import numpy as np

from peer.graphs.mixing import Graph, Matrix

Objective = Callable[[Matrix], tuple[float, Matrix]]  # the value and the gradient

MEMORY = 12
MARGIN = 1 + 2.0**-44  # so that scaled weights sum to at most 1 in any order


class Edges:
    """An undirected graph's edges. Weights have one row a round and one column an edge."""

    def __init__(self, graph: Graph) -> None:
        self.n = len(graph)
        self.low, self.high = np.nonzero(np.triu(graph | graph.T))

    def __len__(self) -> int:
        return len(self.low)

    def loads(self, weights: Matrix) -> Matrix:
        """What each peer gives away in each round."""
        ends = np.concatenate([self.low, self.high])
        return np.array([np.bincount(ends, np.concatenate([row, row]), self.n) for row in weights])

    def feasible(self, weights: Matrix) -> Matrix:
        """Scaled down wherever a peer would give away more than it has."""
        excess = np.maximum(self.loads(weights) * MARGIN, 1)
        return np.divide(weights, np.maximum(excess[:, self.low], excess[:, self.high]))

    def matrix(self, weights: Matrix) -> Matrix:
        """One round's matrix."""
        matrix = np.diag(1.0 - self.loads(weights[None])[0])
        matrix[self.low, self.high] = matrix[self.high, self.low] = weights
        return matrix

    def minimise(self, objective: Objective, start: Matrix, evaluations: int, penalty: float) -> Matrix:
        """Over weights of 0 or more, with a penalty on loads above 1 that `feasible` then removes."""

        def penalised(weights: Matrix) -> tuple[float, Matrix]:
            value, gradient = objective(weights)
            over = np.maximum(self.loads(weights) - 1, 0)
            push = 2 * penalty * (over[:, self.low] + over[:, self.high])
            return value + penalty * dot(over, over), gradient + push

        with np.errstate(over="ignore", invalid="ignore"):  # a step that overflows is only too long
            return _descend(penalised, start, evaluations)


def dot(a: Matrix, b: Matrix) -> float:
    return float((a * b).sum())


def _descend(objective: Objective, x: Matrix, evaluations: int) -> Matrix:
    value, gradient = objective(x)
    history: deque[tuple[Matrix, Matrix, float]] = deque(maxlen=MEMORY)
    direction, length = None, 1.0
    for _ in range(evaluations):
        if direction is None:
            free = (x > 0) | (gradient < 0)
            if not (gradient * free).any():
                break
            direction, length = _newton_step(gradient * free, history) * free, 1.0
        trial = np.maximum(x - length * direction, 0)
        trial_value, trial_gradient = objective(trial)
        if trial_value < value + 1e-4 * min(dot(gradient, trial - x), 0):
            step = trial - x
            change = (trial_gradient - gradient) * (step != 0)
            if (curvature := dot(step, change)) > 0:
                history.append((step, change, curvature))
            x, value, gradient, direction = trial, trial_value, trial_gradient, None
        elif (length := length / 3) < 1e-6:
            if not history:
                break
            history.clear()
            direction = None
    return x


def _newton_step(gradient: Matrix, history: deque[tuple[Matrix, Matrix, float]]) -> Matrix:
    if not history:
        return gradient * (0.1 / float(np.abs(gradient).max()))
    shares = []
    for step, change, curvature in reversed(history):
        shares.append(dot(step, gradient) / curvature)
        gradient = gradient - shares[-1] * change
    _, change, curvature = history[-1]
    direction = gradient * (curvature / dot(change, change))
    for (step, change, curvature), share in zip(history, reversed(shares), strict=True):
        direction += (share - dot(change, direction) / curvature) * step
    return direction
