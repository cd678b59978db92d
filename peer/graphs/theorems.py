"""The bounds of Fainman and Vlaski for gradient tracking over an approximate sequence, as printed.

They show how the error scales with tau, epsilon and mu. Do not use them as thresholds:

- They are loose by orders of magnitude.
- Both rest on Lemma 1, which says that a cycle contracts the joint error by epsilon. It does not for
  epsilon > 0: `cycle_contraction` gives the true factor.
- The bounds for epsilon = 0 leave out the initial disagreement, so they fail in the first cycles.
- The step limit grows as 1 / delta^2, and for a small delta it admits steps that diverge.
"""

import math
from dataclasses import dataclass

from peer.errors import UsageError
from peer.graphs.mixing import EXACT


@dataclass(frozen=True)
class Problem:
    """The constants of the paper's Assumptions 1 to 3."""

    peers: int  # K
    convexity: float  # nu
    smoothness: float  # delta
    heterogeneity: float  # B: how far two peers' gradients can be apart
    noise: float  # sigma^2: the gradients' variance, summed over the peers

    def __post_init__(self) -> None:
        if not (self.peers >= 1 and 0 < self.convexity <= self.smoothness):
            raise UsageError("a problem needs 1 or more peers and 0 < convexity <= smoothness")


def step_limit(problem: Problem, tau: int, epsilon: float) -> float:
    """The largest mu of Theorem 1. Theorem 2 also asks for mu <= nu / delta^2."""
    if tau < 1 or not 0 <= epsilon < 1:
        raise UsageError(f"the bounds need tau >= 1 and 0 <= epsilon < 1, not {tau} and {epsilon}")
    return math.sqrt((1 - epsilon) / (tau * (2 * tau - 1) * (1 + epsilon))) / (12 * problem.smoothness**2)


def theorem_1(
    problem: Problem, tau: int, epsilon: float, mu: float, iteration: int, disagreement: float = 0
) -> float:
    """Bounds the consensus error: the squared distance of all models and trackers from their means.

    `disagreement` is its value at the start. Raises UsageError outside the theorem's conditions.
    """
    _require("Theorem 1", epsilon, 2 / 3, mu, step_limit(problem, tau, epsilon))
    spread, noise = problem.peers * problem.heterogeneity**2, problem.noise
    if epsilon < EXACT:
        return mu**2 * tau * (2 * tau - 1) * (27 * spread + 3 * noise)
    steady = (mu * tau / (1 - epsilon)) ** 2 * (432 * spread + 144 * noise)
    return _decay(epsilon) ** (iteration // tau) * disagreement + steady


def theorem_2(
    problem: Problem,
    tau: int,
    epsilon: float,
    mu: float,
    iteration: int,
    distance: float = 0,
    disagreement: float = 0,
) -> float:
    """Bounds the squared distance of the mean model from the optimum, at a multiple of tau.

    `distance` is its value at the start, and `disagreement` the consensus error then. The paper leaves
    its exponent i undefined here; it is read as `iteration`. Raises UsageError outside its conditions.
    """
    peers, nu, delta = problem.peers, problem.convexity, problem.smoothness
    _require("Theorem 2", epsilon, 3 / 5, mu, min(nu / delta**2, step_limit(problem, tau, epsilon)))
    if iteration % tau:
        raise UsageError(f"Theorem 2 holds at multiples of tau = {tau}, not at iteration {iteration}")
    gamma_1, gamma_2 = math.sqrt(1 - 2 * mu * nu + (mu * delta) ** 2), math.sqrt(_decay(epsilon))
    spread, noise, scale = problem.heterogeneity**2, problem.noise / peers, (mu * delta / nu) ** 2
    bound = gamma_1**iteration * distance + 2 * mu / nu * noise
    if epsilon < EXACT:
        return bound + scale * tau**2 * (108 * spread + 24 * noise)
    if disagreement:
        beta_1 = 2 / abs(gamma_1 - gamma_2) if gamma_1 != gamma_2 else math.inf
        bound += beta_1 * mu * delta**2 / (nu * peers) * max(gamma_1, gamma_2) ** iteration * disagreement
    return bound + scale / (1 - epsilon) ** 2 * (1728 * tau * spread + 576 * tau**2 * noise)


def cycle_contraction(tau: int, epsilon: float) -> float:
    """The true norm of one cycle's map on the joint error, where Lemma 1 has epsilon."""
    return epsilon * (tau + math.sqrt(tau**2 + 4)) / 2


def _decay(epsilon: float) -> float:
    return 3 / 8 * epsilon * (2 + 3 * epsilon)


def _require(theorem: str, epsilon: float, below: float, mu: float, limit: float) -> None:
    if epsilon >= below or not 0 < mu <= limit:
        raise UsageError(
            f"{theorem} needs epsilon < {below:.3g} and 0 < mu <= {limit:.3g}, not {epsilon:g} and {mu:g}"
        )
