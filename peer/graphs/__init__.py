"""Graphs, mixing weights and finite-time consensus, in NumPy alone. See docs/graphs.md."""

from peer.graphs.building import SEQUENCE_TOPOLOGIES, build_mixing, from_networkx
from peer.graphs.connectivity import cut_peers, joining_edges, recommended_tau, unreachable_pair
from peer.graphs.consensus import rounds_to_consensus
from peer.graphs.costs import Cost, Network, all_reduce_cost, gossip_cost
from peer.graphs.fitting import fitting_mixing
from peer.graphs.learning import learned_sequence
from peer.graphs.local_learning import learn_with_neighbours
from peer.graphs.mixing import Mixing
from peer.graphs.picture import draw
from peer.graphs.sequences import (
    cuboid_sequence,
    eigenvalue_sequence,
    exact_sequence,
    hypercube_sequence,
    one_partner_sequence,
    one_peer_exponential,
    path_sequence,
    with_epsilon,
)
from peer.graphs.storage import load_sequence, save_sequence
from peer.graphs.theorems import Problem, cycle_contraction, step_limit, theorem_1, theorem_2
from peer.graphs.topologies import TOPOLOGIES, cuboid_graph, edge_graph, named_graph
from peer.graphs.weights import MIXING_WEIGHTS, fastest_weights, metropolis_weights, uniform_weights

__all__ = [
    "MIXING_WEIGHTS",
    "SEQUENCE_TOPOLOGIES",
    "TOPOLOGIES",
    "Cost",
    "Mixing",
    "Network",
    "Problem",
    "all_reduce_cost",
    "build_mixing",
    "cuboid_graph",
    "cuboid_sequence",
    "cut_peers",
    "cycle_contraction",
    "draw",
    "edge_graph",
    "eigenvalue_sequence",
    "exact_sequence",
    "fastest_weights",
    "fitting_mixing",
    "from_networkx",
    "gossip_cost",
    "hypercube_sequence",
    "joining_edges",
    "learn_with_neighbours",
    "learned_sequence",
    "load_sequence",
    "metropolis_weights",
    "named_graph",
    "one_partner_sequence",
    "one_peer_exponential",
    "path_sequence",
    "recommended_tau",
    "rounds_to_consensus",
    "save_sequence",
    "step_limit",
    "theorem_1",
    "theorem_2",
    "uniform_weights",
    "unreachable_pair",
    "with_epsilon",
]
