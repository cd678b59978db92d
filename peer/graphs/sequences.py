"""Finite-time consensus: sequences whose product is the exact mean, or a chosen distance from it."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from peer.errors import UsageError
from peer.graphs import schedules
from peer.graphs.mixing import EXACT, Graph, Matrix, Mixing, check_room
from peer.graphs.topologies import dimensions, grid_shape, hops, is_power_of_two
from peer.graphs.weights import laplacian


def one_partner_sequence(n: int) -> Mixing:
    """Exact for any n, with at most one partner a round."""
    return _from_pairs(n, schedules.one_partner_pairs(range(n)), "one-partner schedule")


def hypercube_sequence(n: int) -> Mixing:
    """Exact, one dimension a round."""
    return Mixing(cuboid_sequence([2] * dimensions(n)).matrices, "hypercube sequence")


def path_sequence(n: int) -> Mixing:
    """Exact on a path, in n rounds."""
    check_room(n, n)
    return _from_pairs(n, schedules.path_pairs(range(n)), "path sequence")


def cuboid_sequence(sides: Sequence[int]) -> Mixing:
    """Exact on a hyper-cuboid: each round averages along one side, the last side first."""
    if any(side < 1 for side in sides):
        raise UsageError(f"a hyper-cuboid's sides must be 1 or more, not {list(sides)}")
    n, inner, matrices = math.prod(sides), 1, []
    check_room(n, len(sides))
    for side in reversed(sides):
        mean = np.kron(np.full((side, side), 1 / side), np.eye(inner))
        inner *= side
        matrices.append(np.kron(np.eye(n // inner), mean).astype(np.float64, copy=False))
    return Mixing(tuple(matrices) or (np.eye(n),), f"{'x'.join(map(str, sides))} cuboid sequence")


def one_peer_exponential(n: int) -> Mixing:
    """In round r each peer sends half to the one 2^r places on. Directed; exact at powers of two only."""
    check_room(n, len(hops(n)))
    peers, matrices = np.arange(n), []
    for hop in hops(n) or [0]:
        matrices.append(np.diag(np.full(n, 0.5)))
        matrices[-1][(peers + hop) % n, peers] += 0.5
    return Mixing(tuple(matrices), "one-peer exponential")


def eigenvalue_sequence(graph: Graph) -> Mixing:
    """I - L / lambda for each distinct non-zero eigenvalue of the Laplacian L, in Leja order.

    Exact on any connected graph on paper. The weights can be negative and large: look at `epsilon_in`.
    """
    n, matrix = len(graph), laplacian(graph)
    spectrum = np.linalg.eigvalsh(matrix)
    left = np.array(
        [group.mean() for group in np.split(spectrum, np.flatnonzero(np.diff(spectrum) > EXACT) + 1)]
    )
    left = left[:0:-1]
    check_room(n, len(left))
    matrices, spread = [], np.zeros(len(left))
    # Each next factor is the farthest from those before, which keeps the partial products small.
    for _ in left:
        value = left[spread.round(6).argmax()]  # rounded, so that ties fall the same way on any CPU
        matrices.append(np.eye(n) - matrix / value)
        with np.errstate(divide="ignore"):
            spread += np.log(np.abs(left - value))
    return Mixing(tuple(matrices) or (np.eye(n),), "eigenvalue factors")


def exact_sequence(graph: Graph) -> Mixing:
    """The shortest closed form that lies on the graph's edges, or else its eigenvalue factors."""
    n = len(graph)
    if graph.sum() == n * (n - 1):
        return Mixing((np.full((n, n), 1 / n),), "exact sequence")
    fitting = [
        form for form in _closed_forms(graph) if all(graph[i, j] for pairs in form for i, j, _ in pairs)
    ]
    return _from_pairs(n, min(fitting, key=len), "exact sequence") if fitting else eigenvalue_sequence(graph)


def with_epsilon(mixing: Mixing, epsilon: float) -> Mixing:
    """The sequence made lazier, as (1 - t) A + t I, until its error is `epsilon`."""
    if not 0 <= epsilon < 1:
        raise UsageError(f"epsilon must be at least 0 and below 1, not {epsilon}")
    if mixing.size == 1 or abs(mixing.epsilon - epsilon) < EXACT:
        return mixing
    if mixing.epsilon > epsilon:
        raise UsageError(
            f"{mixing.name} reaches only epsilon {mixing.epsilon:.3g} in {mixing.tau} rounds; "
            f"ask for a larger epsilon than {epsilon:g}, or a longer sequence"
        )
    identity, name = np.eye(mixing.size), f"{mixing.name}, epsilon {epsilon:g}"
    low, high, t = 0.0, 1.0, epsilon  # the first guess is right on a hypercube
    for _ in range(60):
        lazy = Mixing(tuple((1 - t) * matrix + t * identity for matrix in mixing.matrices), name)
        if abs(lazy.epsilon - epsilon) < 1e-13:
            break
        low, high = (t, high) if lazy.epsilon < epsilon else (low, t)
        t = (low + high) / 2
    return lazy


def _closed_forms(graph: Graph) -> Iterator[schedules.Schedule]:
    n, (rows, columns) = len(graph), grid_shape(len(graph))
    if is_power_of_two(n):
        yield schedules.hypercube_pairs(n)
    yield schedules.one_partner_pairs(range(n))
    for line in (schedules.ring_pairs, schedules.path_pairs):
        if rows > 1:
            yield schedules.grid_pairs(rows, columns, line)
        if len(walk := _walk(graph)) == n:
            yield line(walk)


def _walk(graph: Graph) -> list[int]:
    """Greedily through new peers, which finds a path or a ring however its peers are numbered."""
    walk = [int(graph.sum(axis=1).argmin())]
    new = np.arange(len(graph)) != walk[0]
    while (ahead := graph[walk[-1]] & new).any():
        walk.append(int(ahead.argmax()))
        new[walk[-1]] = False
    return walk


def _from_pairs(n: int, schedule: schedules.Schedule, name: str) -> Mixing:
    check_room(n, len(schedule))
    matrices: list[Matrix] = []
    for pairs in schedule or [[]]:
        matrices.append(matrix := np.eye(n))
        for i, j, w in pairs:
            matrix[i, j] = matrix[j, i] = w
            matrix[i, i] = matrix[j, j] = 1 - w
    return Mixing(tuple(matrices), name)
