"""A sequence learned by the peers themselves, with no one knowing the graph."""

import math
from collections.abc import Generator, Mapping, Sequence

import numpy as np

from peer.errors import ProtocolError, UsageError
from peer.graphs.descent import MARGIN
from peer.graphs.mixing import Matrix
from peer.graphs.topologies import hashed

RATE = 0.3  # divided by tau, as the gradient is about that many exchanges old
FORGETTING = 0.02
PENALTY = 0.5  # on giving away more than all; only scaling the weights down would stall the search


def learn_with_neighbours(
    place: int, n: int, neighbours: Sequence[int], tau: int, steps: int = 1000
) -> Generator[Matrix, Mapping[int, Matrix], Matrix]:
    """One peer's side. Each `yield` gives a vector for all neighbours and takes theirs, by place.

    It yields `steps + 2 * tau` times and returns its edges' weights, of shape (tau, len(neighbours)).
    The unit rows are gossiped forward through the rounds and their error backward. All 2 tau stages
    advance in every exchange, as a pipeline, so a step costs one exchange and not 2 tau.
    Both ends of an edge update its weights from the same numbers with the same IEEE operations.
    """
    if tau < 1 or steps < 1:
        raise UsageError(f"tau and steps must be 1 or more, not {tau} and {steps}")
    if len({place, *neighbours} & set(range(n))) != len(neighbours) + 1:
        raise UsageError(f"a peer and its neighbours need different places from 0 to {n - 1}")
    wanted = np.array([[hashed(j, *sorted((place, k))) for k in neighbours] for j in range(tau)])
    power, seen = np.zeros_like(wanted), 0.0
    forward, backward = np.zeros((2, tau, n))  # row j: before round j, and before undoing it
    forward[:, place] = 1
    for step in range(-2 * tau, steps):
        mine = np.column_stack([forward, backward, [math.fsum(row) for row in wanted]])
        theirs = _stacked((yield mine.ravel().copy()), neighbours, mine.shape)
        my_load, their_load = (np.maximum(end[..., -1] * MARGIN, 1) for end in (mine[:, None], theirs))
        weights: Matrix = wanted / np.maximum(my_load, their_load)
        gaps = theirs[..., :-1] - mine[:, None, :-1]
        mixed = mine[:, :-1] + (weights[..., None] * gaps).sum(axis=1)
        forward[1:], backward[:-1] = mixed[:-1, :n], mixed[1:, n:]
        backward[-1] = mixed[-1, :n] - 1 / n
        if step < 0:  # the pipeline is still filling
            wanted = weights
        else:
            products = (gaps[..., :n] * gaps[..., n:]).tolist()
            downhill = np.array([[math.fsum(edge) for edge in row] for row in products])
            downhill -= PENALTY * (my_load + their_load - 2)
            # RMSProp, since momentum would add to the pipeline's delay.
            power += FORGETTING * (downhill * downhill - power)
            seen += FORGETTING * (1 - seen)
            rate = RATE / tau * min(1, 2 * (1 - step / steps))
            wanted = np.maximum(wanted + rate * downhill / (np.sqrt(power / seen) + 1e-12), 0)
    return weights


def _stacked(vectors: Mapping[int, Matrix], neighbours: Sequence[int], shape: tuple[int, ...]) -> Matrix:
    """Indexed by round, neighbour and entry."""
    stack = np.empty((shape[0], len(neighbours), shape[1]))
    for column, k in enumerate(neighbours):
        if k not in vectors or np.size(vectors[k]) != math.prod(shape) or not np.isfinite(vectors[k]).all():
            raise ProtocolError(f"the peer at place {k} did not send {math.prod(shape)} finite numbers")
        stack[:, column] = np.reshape(vectors[k], shape)
    return stack
