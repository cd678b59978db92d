"""One fixed matrix for a graph."""

import math
from functools import partial

import numpy as np

from peer.graphs.descent import Edges, dot
from peer.graphs.mixing import Graph, Matrix, Mixing

MIXING_WEIGHTS = ("metropolis", "uniform", "fastest")
MOST_SEARCHED = 256  # peers


def uniform_weights(graph: Graph) -> Matrix:
    """Each peer splits what it has evenly between itself and those it sends to.

    The columns sum to 1, which is all that push-sum needs. The rows do too if the graph is regular.
    """
    shares = np.eye(len(graph)) + graph
    shares /= shares.sum(axis=0)
    return shares


def metropolis_weights(graph: Graph) -> Matrix:
    """Metropolis-Hastings: 1 / (1 + the larger degree of its two ends) on each edge."""
    degrees = graph.sum(axis=1)
    matrix: Matrix = graph / (1 + np.maximum.outer(degrees, degrees))
    np.fill_diagonal(matrix, 1 - matrix.sum(axis=1))
    return matrix


def fastest_weights(graph: Graph) -> Matrix:
    """The non-negative symmetric weights with the largest spectral gap, never worse than Metropolis.

    Above 256 peers it only finds the best weight that all edges share.
    """
    n, edges, metropolis = len(graph), Edges(graph), metropolis_weights(graph)
    if not len(edges):
        return metropolis
    if n > MOST_SEARCHED:
        spectrum = np.linalg.eigvalsh(laplacian(graph))
        shared = float(np.float32(2 / (spectrum[1] + spectrum[-1])))  # LAPACK's last bits vary
        weights = np.full((1, len(edges)), min(shared, 1 / graph.sum(axis=1).max()))
    else:
        weights = metropolis[edges.low, edges.high][None]
        evaluations = min(max(300_000 // n**2, 25), 200)
        for squarings in (4, 7, 10, 13):
            weights = edges.minimise(partial(_soft_radius, edges, squarings), weights, evaluations, 10)
    found = edges.matrix(edges.feasible(weights)[0])
    return found if Mixing((found,)).epsilon < Mixing((metropolis,)).epsilon - 1e-9 else metropolis


def laplacian(graph: Graph) -> Matrix:
    return np.asarray(np.diag(graph.sum(axis=1)) - graph, dtype=np.float64)


def _soft_radius(edges: Edges, squarings: int, weights: Matrix) -> tuple[float, Matrix]:
    """The Schatten norm of M = W - 11'/n for p = 2^(squarings + 1), a smooth stand-in for its radius."""
    rest = edges.matrix(weights[0]) - 1 / edges.n
    power, value = _unit(rest)
    slope = power  # ends up along M^(p - 1)
    for done in range(1, squarings + 1):
        power, growth = _unit(power @ power)
        slope, _ = _unit(slope @ power)
        for _ in range(done):
            growth = math.sqrt(growth)
        value *= growth
    low, high = edges.low, edges.high
    along = slope[low, high] + slope[high, low] - slope[low, low] - slope[high, high]
    return value, along[None] * (value / (dot(slope, rest) or 1))


def _unit(matrix: Matrix) -> tuple[Matrix, float]:
    """Scaled to norm 1 and cut to 26 bits, so that products are exact however BLAS orders its sums."""
    norm = math.sqrt(dot(matrix, matrix))
    return np.rint(matrix * (2.0**26 / (norm or 1))) * 2.0**-26, norm
