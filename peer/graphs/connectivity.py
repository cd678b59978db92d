"""Who reaches whom, what a single failure cuts off, and how to mend a graph."""

from collections import deque

import numpy as np

from peer.graphs.mixing import Graph

LONGEST_RECOMMENDED = 8  # peers drift apart within a cycle, so a short inexact one trains faster


def reached(graph: Graph, start: int) -> Graph:
    """For each peer, whether what `start` sends gets there."""
    seen = np.zeros(len(graph), dtype=bool)
    frontier = np.arange(len(graph)) == start
    while frontier.any():
        seen |= frontier
        frontier = np.logical_and(graph[:, frontier].any(axis=1), ~seen)
    return seen


def unreachable_pair(graph: Graph) -> tuple[int, int] | None:
    """Some (sender, receiver) with no route, or None if the graph is strongly connected."""
    if not (seen := reached(graph, 0)).all():
        return 0, int(seen.argmin())
    if not (seen := reached(graph.T, 0)).all():
        return int(seen.argmin()), 0
    return None


def cut_peers(graph: Graph) -> list[int]:
    """The peers of a connected graph whose failure alone leaves two others with no route."""
    n = len(graph)
    if n < 3 or (graph & graph.T).sum(axis=1).min() > n / 2:
        return []
    cuts = _unavoidable(graph) | _unavoidable(graph.T)
    first = [0] if unreachable_pair(graph[1:, 1:]) else []
    return first + [k for k in range(1, n) if cuts >> k & 1]


def recommended_tau(graph: Graph) -> int:
    """The diameter, below which no sequence is exact, but at most 8."""
    step = graph | np.eye(len(graph), dtype=bool)
    within = np.packbits(step, axis=1)
    everyone = np.packbits(np.ones(len(graph), dtype=bool))
    senders = [np.flatnonzero(row) for row in step]
    for tau in range(1, LONGEST_RECOMMENDED):
        if (within == everyone).all():
            return tau
        within = np.array([np.bitwise_or.reduce(within[near]) for near in senders])
    return LONGEST_RECOMMENDED


def joining_edges(graph: Graph, directed: bool = False) -> list[tuple[int, int]]:
    """The fewest edges that make the graph (strongly) connected."""
    if unreachable_pair(graph) is None:
        return []
    reaches = np.array([reached(graph, k) for k in range(len(graph))])
    degrees, added = graph.sum(axis=1), []
    while not reaches.all():
        sources = np.flatnonzero(~(reaches.T & ~reaches).any(axis=1))
        sinks = np.flatnonzero(~(reaches & ~reaches.T).any(axis=1))
        # From a dead end to a source, which if possible does not reach it: that removes one of each.
        cost = len(graph) * 2 * reaches[np.ix_(sources, sinks)] + degrees[sources, None] + degrees[sinks]
        cost = np.where(reaches[np.ix_(sinks, sources)].T, np.inf, cost)
        source, sink = np.unravel_index(cost.argmin(), cost.shape)
        sender, receiver = int(sinks[sink]), int(sources[source])
        added.append((sender, receiver))
        degrees[[sender, receiver]] += 1
        reaches |= np.outer(reaches[:, sender], reaches[receiver])
        if not directed:
            reaches |= np.outer(reaches[:, receiver], reaches[sender])
    return added


def _unavoidable(graph: Graph) -> int:
    """As bits, the peers that lie on every route from peer 0 to some other: its dominators."""
    passes = [0] + [(1 << len(graph)) - 1] * (len(graph) - 1)
    receivers = [np.flatnonzero(column).tolist() for column in graph.T]
    waiting = deque([0])
    while waiting:
        k = waiting.popleft()
        route = passes[k] | 1 << k
        for other in receivers[k]:
            if passes[other] & ~route:
                passes[other] &= route
                waiting.append(other)
    cuts = 0
    for k, bits in enumerate(passes):
        cuts |= bits & ~(1 << k)
    return cuts
