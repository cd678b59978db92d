"""From the settings to a checked Mixing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from peer.errors import UsageError
from peer.graphs.connectivity import unreachable_pair
from peer.graphs.learning import learned_sequence
from peer.graphs.mixing import Graph, Mixing, check_room, sums_to_one
from peer.graphs.sequences import exact_sequence, one_partner_sequence, one_peer_exponential, with_epsilon
from peer.graphs.storage import load_sequence
from peer.graphs.topologies import TOPOLOGIES, edge_graph, grid_shape, is_power_of_two, named_graph
from peer.graphs.weights import MIXING_WEIGHTS, fastest_weights, metropolis_weights, uniform_weights

SEQUENCE_TOPOLOGIES = {"finite-time": one_partner_sequence, "one-peer-exponential": one_peer_exponential}


def build_mixing(
    topology: str,
    n: int,
    *,
    weights: str = "metropolis",
    sequence: str | None = None,
    tau: int | None = None,
    epsilon: float | None = None,
    edges: Sequence[tuple[int, int]] | None = None,
    directed: bool = False,
    dtype: DTypeLike = np.float64,
    for_training: bool = False,
) -> Mixing:
    """The mixing for n peers, or a UsageError with the reason and the fix.

    `edges` goes with `topology="file"`. `directed` says that push-sum will run: edges are then one-way,
    as (sender, receiver), and only the columns need to sum to 1. `sequence` is "exact", "learned" (of
    length `tau`) or a saved file, and `epsilon` prescribes its error. That error must hold in `dtype`.
    """
    _check_options(topology, n, weights, sequence, tau, epsilon, edges)
    n = int(n)
    if topology in SEQUENCE_TOPOLOGIES:
        mixing = SEQUENCE_TOPOLOGIES[topology](n)
    else:
        graph = named_graph(topology, n) if edges is None else _connected(edge_graph(n, edges, directed))
        mixing = _fixed(graph, weights, directed) if sequence is None else _sequence(graph, sequence, tau)
        shape = "{}x{} ".format(*grid_shape(n)) if topology in ("grid", "torus") else ""
        mixing = Mixing(mixing.matrices, f"{shape}{topology}, {mixing.name}")
        if sequence is None:
            return mixing
    if tau not in (None, mixing.tau):
        raise UsageError(
            f"{mixing.name} has tau {mixing.tau}, not {tau}; only sequence=learned takes any tau"
        )
    if sequence == "exact":
        _check_epsilon(mixing, 0, np.float64)
    if epsilon is not None:
        mixing = with_epsilon(mixing, epsilon)
    _check_sequence(mixing, directed, for_training)
    _check_epsilon(mixing, mixing.epsilon, dtype)
    return mixing


def from_networkx(graph: Any, **options: Any) -> Mixing:
    """`build_mixing` on a NetworkX graph. Peer k is its k-th node; a directed graph is for push-sum."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    edges = [(places[a], places[b]) for a in places for b in graph.adj[a]]
    return build_mixing("file", len(places), edges=edges, **{"directed": graph.is_directed(), **options})


def _check_options(
    topology: str,
    n: int,
    weights: str,
    sequence: str | None,
    tau: int | None,
    epsilon: float | None,
    edges: object,
) -> None:
    if topology not in TOPOLOGIES:
        raise UsageError(f"unknown topology {topology!r}; choose from {', '.join(TOPOLOGIES)}")
    if weights not in MIXING_WEIGHTS:
        raise UsageError(f"unknown mixing weights {weights!r}; choose from {', '.join(MIXING_WEIGHTS)}")
    if n < 1:
        raise UsageError(f"a graph needs 1 or more peers, not {n}")
    check_room(n, 1)
    if (topology == "file") != (edges is not None):
        raise UsageError("topology=file and a list of edges go together; give both or neither")
    if sequence is None and topology not in SEQUENCE_TOPOLOGIES:
        if tau is not None or epsilon is not None:
            raise UsageError("tau and epsilon describe a sequence; add sequence=learned or sequence=exact")
    elif weights != "metropolis":
        raise UsageError(f"a sequence has its own weights; leave out mixing_weights={weights}")
    if topology in SEQUENCE_TOPOLOGIES and sequence not in (None, "exact"):
        raise UsageError(f"topology={topology} is a sequence already; leave out sequence={sequence}")
    if (topology, sequence) == ("one-peer-exponential", "exact") and not is_power_of_two(int(n)):
        raise UsageError(f"{topology} is exact only for a power of two, not {n}; use topology=finite-time")


def _connected(graph: Graph) -> Graph:
    if pair := unreachable_pair(graph):
        kind = "connected" if np.array_equal(graph, graph.T) else "strongly connected"
        raise UsageError(f"the graph is not {kind}: add a route from peer {pair[0]} to peer {pair[1]}")
    return graph


def _fixed(graph: Graph, weights: str, directed: bool) -> Mixing:
    if not np.array_equal(graph, graph.T):
        if weights == "fastest":
            raise UsageError("fastest weights need two-way edges; leave out mixing_weights")
        weights = "uniform"
    rule = {"metropolis": metropolis_weights, "uniform": uniform_weights, "fastest": fastest_weights}[weights]
    mixing = Mixing((rule(graph),), f"{weights} weights")
    if not directed and not mixing.doubly_stochastic:
        raise UsageError(
            "uniform weights are not doubly stochastic when degrees differ, so the peers would miss "
            "the mean; use mixing_weights=metropolis or fastest, or algorithm=push-sum"
        )
    return mixing


def _sequence(graph: Graph, sequence: str, tau: int | None) -> Mixing:
    if sequence in ("exact", "learned"):
        if not np.array_equal(graph, graph.T):
            raise UsageError(f"sequence={sequence} needs two-way edges; list each both ways, or leave it out")
        return exact_sequence(graph) if sequence == "exact" else learned_sequence(graph, tau)
    mixing = load_sequence(sequence)
    if mixing.size != len(graph):
        raise UsageError(f"{sequence} is for {mixing.size} peers, not {len(graph)}; use sequence=learned")
    if len(strays := np.argwhere(mixing.links & ~graph)):
        raise UsageError(
            f"{sequence} sends from peer {strays[0][1]} to peer {strays[0][0]}, which is not an edge; "
            "use the topology that it was made for, or sequence=learned"
        )
    _connected(mixing.links)
    return mixing


def _check_sequence(mixing: Mixing, directed: bool, for_training: bool) -> None:
    fix = "use sequence=learned or topology=finite-time"
    pushes = directed and all(sums_to_one(a, axis=0) and a.min() >= 0 for a in mixing.matrices)
    if not (mixing.doubly_stochastic or pushes):
        raise UsageError(f"{mixing.name} is not doubly stochastic, so the peers would miss the mean; {fix}")
    if mixing.epsilon == np.inf or mixing.spectral_gap < 1e-12:
        raise UsageError(f"{mixing.name} never reaches consensus: its epsilon is {mixing.epsilon:.3g}; {fix}")
    if for_training and mixing.doubly_stochastic and mixing.violations:
        raise UsageError(f"{mixing.name} is unsafe for training: {mixing.violations[0]}; {fix}")


def _check_epsilon(mixing: Mixing, claimed: float, dtype: DTypeLike) -> None:
    kind: np.dtype[Any] = np.dtype(dtype)
    if kind.kind != "f":
        raise UsageError(f"dtype must be a floating-point type, not {kind}")
    found = mixing.epsilon_in(kind)
    if abs(found - claimed) > float(np.finfo(kind).eps) ** 0.5:  # half the digits are lost
        raise UsageError(
            f"{mixing.name} has epsilon {found:.2g} in {kind}, not {claimed:.2g}, because of rounding; "
            "use sequence=learned or topology=finite-time"
        )
