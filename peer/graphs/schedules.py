"""Exact averaging in closed form, as rounds of pairs.

A pair (i, j, w) means d = w (x_j - x_i); x_i += d; x_j -= d. Unpaired peers idle.
"""

from collections.abc import Callable, Sequence
from itertools import chain, zip_longest

from peer.graphs.topologies import hops

Schedule = list[list[tuple[int, int, float]]]


def one_partner_pairs(peers: Sequence[int]) -> Schedule:
    """Any number of peers, in at most 2 log2(n) + 1 rounds. A hypercube's rounds at a power of two."""
    n = len(peers)
    if n == 1:
        return []
    if n % 2 == 0:
        low, high = peers[: n // 2], peers[n // 2 :]
        across = [(i, j, 0.5) for i, j in zip(low, high, strict=True)]
        return [*_beside(one_partner_pairs(low), one_partner_pairs(high)), across]
    p = n.bit_length() - 1
    m, r = 2**p, n - 2**p
    return [
        *_beside(one_partner_pairs(peers[:m]), one_partner_pairs(peers[m:])[:p]),
        [(peers[i], peers[m + i], r / n) for i in range(r)],
        *_beside(one_partner_pairs(peers[r:]), one_partner_pairs(peers[:r])[p:]),
    ]


def hypercube_pairs(n: int) -> Schedule:
    return [[(k, k + hop, 0.5) for k in range(n) if not k & hop] for hop in hops(n)]


def path_pairs(peers: Sequence[int]) -> Schedule:
    """n rounds of odd-even transposition, which reverse the peers' labels."""
    n = len(peers)
    labels, schedule = list(range(n)), []
    for s in range(n):
        pairs = []
        for i in range(s % 2, n - 1, 2):
            d = labels[i + 1] - labels[i]
            pairs.append((peers[i], peers[i + 1], d / (d + 1)))
            labels[i], labels[i + 1] = labels[i + 1], labels[i]
        if pairs:
            schedule.append(pairs)
    return schedule


def ring_pairs(peers: Sequence[int]) -> Schedule:
    """An even ring takes its diameter: its two matchings in turn, at 1/2, 2/3, 3/4, ... and last 1/2."""
    n = len(peers)
    if n % 2:
        return path_pairs(peers)
    weights = [*(s / (s + 1) for s in range(1, n // 2)), 0.5]
    return [[(peers[i], peers[(i + 1) % n], w) for i in range(s % 2, n, 2)] for s, w in enumerate(weights)]


def grid_pairs(rows: int, columns: int, line: Callable[[Sequence[int]], Schedule]) -> Schedule:
    """Along every row, then along every column."""
    peers = range(rows * columns)
    along = _beside(*(line(peers[row * columns : (row + 1) * columns]) for row in range(rows)))
    return along + _beside(*(line(peers[column::columns]) for column in range(columns)))


def _beside(*schedules: Schedule) -> Schedule:
    return [list(chain(*parts)) for parts in zip_longest(*schedules, fillvalue=())]
