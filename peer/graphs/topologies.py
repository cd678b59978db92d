"""Graphs, as boolean matrices whose entry [i, j] says that j sends to i."""

import math
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from itertools import pairwise

import numpy as np

from peer.errors import UsageError
from peer.graphs.mixing import Graph

TOPOLOGIES = (
    "auto",
    "ring",
    "path",
    "star",
    "grid",
    "torus",
    "hypercube",
    "exponential",
    "complete",
    "one-peer-exponential",
    "finite-time",
    "file",
)


def named_graph(topology: str, n: int) -> Graph:
    """The graph of any topology but `file` and the two that are sequences."""
    rows, columns = grid_shape(n)
    match topology:
        case "complete":
            return ~np.eye(n, dtype=bool)
        case "auto" if n <= 5:
            return named_graph("complete", n)
        case "auto":
            rings = (sorted(range(n), key=lambda k: hashed(ring, k)) for ring in range(2))
            return edge_graph(n, (edge for ring in rings for edge in pairwise([*ring, ring[0]])))
        case "ring":
            return edge_graph(n, pairwise([*range(n), 0]))
        case "path":
            return edge_graph(n, pairwise(range(n)))
        case "star":
            return edge_graph(n, ((0, k) for k in range(n)))
        case "grid" | "torus":
            line = "path" if topology == "grid" else "ring"
            return _cartesian([named_graph(line, rows), named_graph(line, columns)])
        case "hypercube":
            return cuboid_graph([2] * dimensions(n))
        case "exponential":
            return edge_graph(n, ((k, (k + hop) % n) for hop in hops(n) for k in range(n)))
    raise UsageError(f"topology {topology!r} names no fixed graph")


def edge_graph(n: int, edges: Iterable[tuple[int, int]], directed: bool = False) -> Graph:
    """Each edge is (sender, receiver) if `directed`. Self-loops and repeats are ignored."""
    graph = np.zeros((n, n), dtype=bool)
    for sender, receiver in edges:
        if not all(isinstance(end, int | np.integer) and 0 <= end < n for end in (sender, receiver)):
            raise UsageError(f"edge ({sender!r}, {receiver!r}) is not between two of the peers 0 to {n - 1}")
        graph[receiver, sender] = sender != receiver
    return graph if directed else graph | graph.T


def cuboid_graph(sides: Sequence[int]) -> Graph:
    """A hyper-cuboid: peers are neighbours if their coordinates differ in one place."""
    return _cartesian([named_graph("complete", side) for side in sides])


def grid_shape(n: int) -> tuple[int, int]:
    """The full rectangle that is nearest to a square; one row for a prime."""
    rows = max(rows for rows in range(1, math.isqrt(n) + 1) if n % rows == 0)
    return rows, n // rows


def is_power_of_two(n: int) -> bool:
    return n.bit_count() == 1


def dimensions(n: int) -> int:
    if not is_power_of_two(n):
        below = 1 << (n.bit_length() - 1)
        raise UsageError(
            f"a hypercube needs a power of two of peers, not {n}; "
            f"use {below} or {2 * below}, or topology=exponential or finite-time, which fit any number"
        )
    return n.bit_length() - 1


def hops(n: int) -> list[int]:
    """The powers of two below n."""
    return [1 << power for power in range((n - 1).bit_length())]


def hashed(*keys: int) -> float:
    """A random number in [0, 1) that no version of NumPy or Python changes."""
    return int.from_bytes(blake2b(":".join(map(str, keys)).encode(), digest_size=6).digest(), "big") / 2**48


def _cartesian(factors: Sequence[Graph]) -> Graph:
    graph = np.zeros((1, 1), dtype=bool)
    for factor in factors:
        across = np.kron(graph, np.eye(len(factor), dtype=bool))
        graph = np.logical_or(across, np.kron(np.eye(len(graph), dtype=bool), factor))
    return graph
