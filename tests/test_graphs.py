"""Topologies, fixed weights, and what a run falls back to."""

import itertools
import math
import subprocess
import sys

import networkx as nx
import numpy as np
import pytest

from peer import UsageError, graphs
from peer.graphs import Mixing, build_mixing, fitting_mixing, named_graph, rounds_to_consensus

NAMED = [topology for topology in graphs.TOPOLOGIES if topology != "file"]
ONE_WAY = [(0, 1), (1, 2), (2, 3), (3, 0), (0, 2)]


def reference_start(n):
    return np.random.default_rng(7).standard_normal((n, 5))


def iterated_rounds(mixing):
    rows, mass = reference_start(mixing.size), np.ones((mixing.size, 1))
    mean = rows.mean(axis=0)
    for done, matrix in enumerate(itertools.cycle(mixing.matrices)):
        if np.linalg.norm(rows / mass - mean, axis=1).max() < 1e-6:
            return done
        rows, mass = matrix @ rows, matrix @ mass
    return None


def random_graphs(directed):
    return [nx.gnp_random_graph(2 + seed % 9, 0.1 + seed % 4 / 7, seed, directed) for seed in range(150)]


def connected(graph):
    return nx.is_strongly_connected(graph.to_directed())


@pytest.mark.parametrize("weights", ["uniform", "metropolis"])
@pytest.mark.parametrize(
    ("topology", "gap", "rounds", "models"),
    [("ring", 0.089, 149, 298), ("exponential", 0.571, 16, 96), ("complete", 1, 1, 11)],
)
def test_the_chapters_table(topology, gap, rounds, models, weights):
    assert reference_start(12).mean(axis=0).round(4).tolist() == [-0.3469, -0.3528, -0.1292, -0.3279, 0.11]
    mixing = build_mixing(topology, 12, weights=weights)
    assert (round(mixing.spectral_gap, 3), rounds_to_consensus(mixing)) == (gap, rounds)
    assert graphs.gossip_cost(mixing, rounds, 1, graphs.Network(0, 1)).models == models


def test_the_ring_sweep():
    assert [rounds_to_consensus(build_mixing("ring", n)) for n in (8, 16, 32, 64)] == [66, 262, 1001, 3953]


@pytest.mark.parametrize("topology", NAMED)
def test_every_topology_keeps_the_mean_and_takes_the_predicted_rounds(topology):
    for n in (1, 2, 4, 16) if topology == "hypercube" else (1, 2, 3, 6, 7, 12):
        mixing = build_mixing(topology, n, dtype=np.float32, for_training=True)
        assert mixing.size == n and mixing.meets_assumptions
        assert mixing.symmetric == (topology != "one-peer-exponential" or n <= 2)
        assert mixing.degree == max(len(mixing.neighbours(k)) for k in range(n))
        assert rounds_to_consensus(mixing) == iterated_rounds(mixing)


def test_rounds_are_never_a_cap():
    assert rounds_to_consensus(build_mixing("path", 300)) > 100_000
    for stuck in (np.eye(2), 1 - np.eye(2)), (np.eye(2),), (1 - np.eye(2),):
        with pytest.raises(UsageError, match="never"):
            rounds_to_consensus(Mixing(stuck))


@pytest.mark.parametrize(
    ("graph", "twin"),
    [
        (named_graph("grid", 12), nx.grid_2d_graph(3, 4)),
        (named_graph("torus", 12), nx.grid_2d_graph(3, 4, periodic=True)),
        (named_graph("hypercube", 8), nx.hypercube_graph(3)),
        (named_graph("star", 6), nx.star_graph(5)),
        (named_graph("auto", 5), nx.complete_graph(5)),
        (graphs.cuboid_graph([2, 3]), nx.circular_ladder_graph(3)),
    ],
)
def test_graphs_match_networkx(graph, twin):
    assert nx.is_isomorphic(nx.from_numpy_array(graph), twin)
    assert graphs.from_networkx(twin).epsilon == pytest.approx(
        Mixing((graphs.metropolis_weights(graph),)).epsilon
    )
    assert graphs.recommended_tau(graph) == nx.diameter(twin)


def test_auto_has_four_neighbours_and_mixes_fast():
    mixing = build_mixing("auto", 200)
    assert mixing.degree == 4 and mixing.spectral_gap > 0.05


def test_one_way_edges_give_push_sum_its_matrix():
    mixing = graphs.from_networkx(nx.DiGraph(ONE_WAY))
    (matrix,) = mixing.matrices
    assert matrix[:, 0].tolist() == [1 / 3, 1 / 3, 1 / 3, 0] and np.allclose(matrix.sum(axis=0), 1)
    assert not mixing.symmetric and not mixing.meets_assumptions and mixing.neighbours(1) == [0, 2]
    assert mixing.spectral_gap == pytest.approx(1 - np.sort(np.abs(np.linalg.eigvals(matrix)))[-2])
    assert rounds_to_consensus(mixing) == iterated_rounds(mixing)
    assert build_mixing("file", 4, edges=ONE_WAY).symmetric


@pytest.mark.parametrize(
    ("topology", "n", "best"),
    [
        ("path", 16, 1 - math.cos(math.pi / 16)),
        ("star", 8, 1 / 7),
        ("hypercube", 8, 1 / 2),
        *(("ring", n, 2 - 4 / (3 - math.cos(2 * math.pi / n))) for n in (12, 300)),
    ],
)
def test_fastest_weights_reach_the_known_optima(topology, n, best):
    mixing = build_mixing(topology, n, weights="fastest")
    assert mixing.spectral_gap == pytest.approx(best, rel=2e-3)
    assert mixing.symmetric and mixing.meets_assumptions
    assert not (mixing.links & ~named_graph(topology, n)).any()


@pytest.mark.parametrize("directed", [False, True])
def test_cut_peers_and_joining_edges_match_networkx(directed):
    for twin in random_graphs(directed):
        added = graphs.joining_edges(graphs.edge_graph(len(twin), twin.edges, directed), directed)
        parts = nx.condensation(twin.to_directed())
        ends = max(sum(not count for _, count in degree) for degree in (parts.in_degree, parts.out_degree))
        assert len(added) == (0 if len(parts) == 1 else ends if directed else ends - 1)
        twin.add_edges_from(added)
        assert connected(twin)
        cuts = [k for k in twin if not connected(twin.subgraph(set(twin) - {k}))]
        assert graphs.cut_peers(graphs.edge_graph(len(twin), twin.edges, directed)) == cuts


REFUSED = [
    ("file", 4, {"edges": [(0, 1), (2, 3)]}, "not connected"),
    ("file", 3, {"edges": [(0, 1), (1, 2)], "directed": True}, "not strongly connected"),
    ("file", 3, {"edges": [(0, 1), (1, -1)]}, "not between"),
    ("file", 3, {}, "go together"),
    ("ring", 3, {"edges": [(0, 1)]}, "go together"),
    ("star", 5, {"weights": "uniform"}, "not doubly stochastic"),
    ("hypercube", 12, {}, "use 8 or 16"),
    ("moebius", 4, {}, "unknown topology"),
    ("ring", 4, {"weights": "best"}, "unknown mixing weights"),
    ("ring", 0, {}, "1 or more"),
    ("ring", 4, {"tau": 3}, "describe a sequence"),
    ("ring", 4, {"sequence": "exact", "tau": 3}, "has tau 2"),
    ("ring", 4, {"sequence": "learned", "tau": 0}, "tau must be"),
    ("ring", 4, {"sequence": "exact", "weights": "fastest"}, "its own weights"),
    ("ring", 4, {"sequence": "exact", "epsilon": math.nan}, "epsilon must be"),
    ("path", 4, {"sequence": "learned", "tau": 1, "epsilon": 0.1}, "reaches only"),
    ("ring", 4, {"sequence": "lerned"}, "not exact, learned, or a file"),
    ("path", 600, {"sequence": "exact"}, "GB of matrices"),
    ("finite-time", 4, {"sequence": "learned"}, "a sequence already"),
    ("one-peer-exponential", 6, {"sequence": "exact"}, "power of two"),
    ("file", 4, {"edges": ONE_WAY, "directed": True, "sequence": "exact"}, "two-way"),
    ("file", 4, {"edges": ONE_WAY, "directed": True, "weights": "fastest"}, "two-way"),
    ("star", 5, {"sequence": "exact", "for_training": True}, "unsafe for training: it has negative"),
]


@pytest.mark.parametrize(("topology", "n", "options", "reason"), REFUSED)
def test_what_is_refused_at_the_start_falls_back_later(topology, n, options, reason):
    with pytest.raises(UsageError, match=reason):
        build_mixing(topology, n, **options)
    mixing = fitting_mixing(topology, n, **options)
    assert mixing.size == max(n, 1) and mixing.spectral_gap > 0
    assert min(matrix.min() for matrix in mixing.matrices) >= 0


@pytest.mark.parametrize(
    ("topology", "options", "name"),
    [
        ("ring", {}, "ring, metropolis weights"),
        ("hypercube", {}, "exponential, metropolis weights (in place of hypercube)"),
        ("hypercube", {"sequence": "exact", "tau": 3}, "one-partner schedule (in place of hypercube)"),
        (
            "file",
            {"edges": [(0, 1), (2, 3), (4, 5)]},
            "file, metropolis weights (3 edges added to connect it)",
        ),
        ("path", {"weights": "uniform"}, "path, metropolis weights (the weights asked for do not fit)"),
    ],
)
def test_a_fallback_says_what_it_is(topology, options, name):
    assert fitting_mixing(topology, 7, **options).name == name


def test_importing_needs_only_numpy():
    heavy = "{'torch', 'scipy', 'networkx', 'matplotlib', 'grpc', 'pydantic'}"
    code = f"import sys, peer.graphs; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
