"""A sequence of a chosen length for any graph, learned by one who knows the graph."""

from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from peer.errors import UsageError
from peer.graphs.connectivity import recommended_tau
from peer.graphs.descent import Edges, dot
from peer.graphs.mixing import Graph, Matrix, Mixing, check_room
from peer.graphs.topologies import hashed

MOST_PEERS = 256
WORK = 25_000_000  # array elements, about a second
ROUND_OVERHEAD = 2000  # a round's NumPy calls, in array elements
FEWEST_EVALUATIONS = 20


def learned_sequence(graph: Graph, tau: int | None = None, *, seed: int = 0, effort: int = 1) -> Mixing:
    """Non-negative symmetric rounds that bring epsilon as low as a search of about `effort` seconds can."""
    n, tau = len(graph), recommended_tau(graph) if tau is None else tau
    if n > MOST_PEERS:
        raise UsageError(f"sequences are learned for up to {MOST_PEERS} peers; use topology=finite-time")
    if tau < 1:
        raise UsageError(f"tau must be 1 or more, not {tau}")
    check_room(n, tau * (1 + int(graph.sum()) // (2 * n)))
    return _learn(np.asarray(graph, dtype=bool).tobytes(), n, tau, seed, effort)


@lru_cache(maxsize=8)  # a run that loses a peer and gets it back asks for the same graphs again
def _learn(packed: bytes, n: int, tau: int, seed: int, effort: int) -> Mixing:
    edges = Edges(np.frombuffer(packed, dtype=bool).reshape(n, n))
    weights = np.array([[hashed(seed, j, edge) for edge in range(len(edges))] for j in range(tau)])
    if len(edges):
        cost = tau * (len(edges) * n + ROUND_OVERHEAD) + 3 * ROUND_OVERHEAD
        evaluations = max(effort * WORK // cost, FEWEST_EVALUATIONS)
        cells = [(end[:, None] * n + np.arange(n)).ravel() for end in (edges.low, edges.high)]
        error = partial(_squared_error, edges, cells)
        weights = edges.feasible(weights)
        # A mild penalty finds the valley sooner, and a stiff one leaves little to scale away.
        weights = edges.minimise(error, weights, evaluations * 2 // 3, penalty=0.3)
        weights = edges.feasible(edges.minimise(error, weights, evaluations // 3, penalty=10))
    return Mixing(tuple(map(edges.matrix, weights)), "learned sequence")


def _squared_error(edges: Edges, cells: list[NDArray[np.intp]], weights: Matrix) -> tuple[float, Matrix]:
    """The squared Frobenius norm of a cycle's error, by gossiping the identity forward and the error back."""
    n = edges.n

    def gossip(rows: Matrix, round_weights: Matrix) -> tuple[Matrix, Matrix]:
        gaps = rows.take(edges.high, axis=0) - rows.take(edges.low, axis=0)
        flows = (round_weights[:, None] * gaps).ravel()
        gained, lost = (np.bincount(end, flows, n * n) for end in cells)
        return rows + (gained - lost).reshape(n, n), gaps

    rows, forward_gaps = np.eye(n) - 1 / n, []
    for round_weights in weights:
        rows, gaps = gossip(rows, round_weights)
        forward_gaps.append(gaps)
    value, gradient = dot(rows, rows), np.empty_like(weights)
    for j in reversed(range(len(weights))):
        rows, gaps = gossip(rows, weights[j])
        gradient[j] = -2 * (gaps * forward_gaps[j]).sum(axis=1)
    return value, gradient
