"""A sequence of a chosen length for any graph, learned by one who knows the graph."""

from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from peer.errors import UsageError
from peer.graphs.connectivity import recommended_tau
from peer.graphs.descent import Edges, dot
from peer.graphs.mixing import MOST_BYTES, Graph, Matrix, Mixing
from peer.graphs.topologies import hashed

MOST_PEERS = 256
LONGEST = 256
WORK = 28_000_000  # array elements, about a second
ROUND_OVERHEAD = 2000  # a round's NumPy calls, in array elements
FEWEST_EVALUATIONS = 20
TRIAL_EVALUATIONS = 50


def learned_sequence(graph: Graph, tau: int | None = None, *, seed: int = 0, effort: int = 1) -> Mixing:
    """Non-negative symmetric rounds that bring epsilon as low as a search of about `effort` seconds can."""
    n, tau = len(graph), recommended_tau(graph) if tau is None else tau
    if n > MOST_PEERS:
        raise UsageError(f"sequences are learned for up to {MOST_PEERS} peers; use topology=finite-time")
    longest = min(LONGEST, MOST_BYTES // (8 * n * (n + int(graph.sum()))))
    if not 1 <= tau <= longest:
        raise UsageError(f"tau must be from 1 to {longest} on this graph, not {tau}")
    if not graph.any():
        return Mixing((np.eye(n),) * tau, "learned sequence")
    return _learn(np.asarray(graph, dtype=bool).tobytes(), n, tau, seed, effort)


@lru_cache(maxsize=8)  # a run that loses a peer and gets it back asks for the same graphs again
def _learn(packed: bytes, n: int, tau: int, seed: int, effort: int) -> Mixing:
    edges = Edges(np.frombuffer(packed, dtype=bool).reshape(n, n))
    cells = [(end[:, None] * n + np.arange(n)).ravel() for end in (edges.low, edges.high)]
    error = partial(_squared_error, edges, cells)
    cost = tau * (len(edges) * n + ROUND_OVERHEAD) + 3 * ROUND_OVERHEAD
    evaluations = max(effort * WORK // cost, FEWEST_EVALUATIONS)
    # There are local minima, so half of the budget goes on trying several starts.
    starts, found = max(evaluations // (2 * TRIAL_EVALUATIONS), 1), []
    for start in range(starts):
        weights = np.array([[hashed(seed, start, j, edge) for edge in range(len(edges))] for j in range(tau)])
        found.append(edges.minimise(error, edges.feasible(weights), evaluations // (2 * starts), penalty=0.3))
    weights = min(found, key=lambda weights: error(edges.feasible(weights))[0])
    # A mild penalty finds the valley sooner, and a stiff one leaves little to scale away.
    for penalty in (0.3, 10):
        weights = edges.minimise(error, weights, evaluations // 4, penalty)
    weights = edges.feasible(weights)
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
