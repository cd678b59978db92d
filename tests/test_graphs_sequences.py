"""Finite-time consensus: closed forms, learning, files and the paper's bounds."""

import json
import math
import os
import subprocess
import sys

import networkx as nx
import numpy as np
import pytest

from peer import UsageError, graphs
from peer.errors import ProtocolError
from peer.graphs import Mixing, build_mixing, named_graph


def lies_on(mixing, graph):
    return not (mixing.links & ~graph).any()


def test_the_one_partner_schedule_is_exact_for_2_to_130():
    for n in [*range(2, 131), 301]:
        mixing = graphs.one_partner_sequence(n)
        assert mixing.epsilon < 1e-14 and mixing.symmetric and mixing.meets_assumptions
        assert all((matrix != 0).sum(axis=1).max() <= 2 for matrix in mixing.matrices)


def test_the_one_partner_schedules_reference_values():
    taus = [build_mixing("finite-time", n).tau for n in (3, 5, 6, 7, 8, 12, 16, 25, 100)]
    assert taus == [3, 5, 4, 5, 3, 5, 4, 9, 11]
    first, second, third = build_mixing("finite-time", 3).matrices
    assert (first[0, 1], second[0, 2], third[1, 2]) == (1 / 2, 1 / 3, 1 / 2)
    twelve = build_mixing("finite-time", 12)
    assert (twelve.spectral_gap, graphs.rounds_to_consensus(twelve)) == (1, 5)
    assert graphs.gossip_cost(twelve, 5, 1, graphs.Network(0, 1)).models == 4
    assert Mixing(twelve.matrices[1:] + twelve.matrices[:1]).epsilon > 0.01  # a window from mid-cycle


def test_one_peer_exponential_is_exact_only_at_powers_of_two():
    assert [n for n in range(2, 40) if graphs.one_peer_exponential(n).epsilon < 1e-12] == [2, 4, 8, 16, 32]
    assert graphs.one_peer_exponential(8).matrices[1][:, 0].tolist() == [0.5, 0, 0.5, 0, 0, 0, 0, 0]


def test_the_five_graphs_of_figure_4():
    named = [build_mixing(t, 16, sequence="exact") for t in ("complete", "hypercube", "grid", "path")]
    mixings = [
        *named,
        graphs.cuboid_sequence([4, 4]),
        graphs.hypercube_sequence(16),
        graphs.path_sequence(16),
    ]
    assert [mixing.tau for mixing in mixings] == [1, 4, 8, 16, 2, 4, 16]
    assert all(mixing.epsilon < 1e-14 and mixing.meets_assumptions for mixing in mixings)
    cuboid = graphs.cuboid_sequence([2, 3, 5])
    assert cuboid.epsilon < 1e-14 and np.array_equal(cuboid.links, graphs.cuboid_graph([2, 3, 5]))


@pytest.mark.parametrize("topology", ["ring", "path", "grid", "torus", "exponential", "complete"])
def test_closed_forms_are_exact_and_safe(topology):
    for n in range(1, 27):
        mixing = build_mixing(topology, n, sequence="exact", dtype=np.float32, for_training=True)
        assert mixing.epsilon < 1e-14 and lies_on(mixing, named_graph(topology, n))


def test_a_ring_is_recognised_under_any_numbering():
    order = np.random.default_rng(0).permutation(12)
    edges = list(zip(order, np.roll(order, 1), strict=True))
    assert build_mixing("file", 12, edges=edges, sequence="exact", for_training=True).tau == 6


def test_eigenvalue_factors_need_leja_order():
    leja = graphs.eigenvalue_sequence(named_graph("ring", 64))
    ascending = Mixing(tuple(sorted(leja.matrices, key=np.trace)))
    assert leja.tau == 32 and leja.epsilon < 1e-12 and ascending.epsilon > 1e-4
    assert max(np.linalg.norm(matrix, 2) for matrix in leja.matrices) == pytest.approx(400, rel=0.05)
    assert "negative" in leja.violations[0]


def test_eigenvalue_factors_fail_in_float32():
    graph = nx.gnp_random_graph(32, 0.12, seed=1)
    assert graphs.from_networkx(graph, sequence="exact").epsilon < 1e-8
    with pytest.raises(UsageError, match="in float32"):
        graphs.from_networkx(graph, sequence="exact", dtype=np.float32)
    with pytest.raises(UsageError, match="in float64"):
        graphs.from_networkx(nx.barabasi_albert_graph(80, 1, seed=0), sequence="exact")


@pytest.mark.parametrize("epsilon", [0, 0.3, 0.9])
def test_a_prescribed_epsilon(epsilon):
    for topology in ("path", "finite-time", "hypercube"):
        mixing = build_mixing(topology, 16, sequence="exact", epsilon=epsilon, for_training=True)
        assert mixing.epsilon == pytest.approx(epsilon, abs=1e-12) and mixing.symmetric
    assert mixing.matrices[0][0, 1] == (1 - epsilon) / 2
    assert mixing.spectral_gap == pytest.approx(1 - epsilon ** (1 / 4))


@pytest.mark.parametrize(
    ("topology", "n", "tau", "reached"),
    [("ring", 12, 6, 1e-12), ("grid", 16, 6, 4e-4), ("path", 16, 15, 0.15)],
)
def test_learned_sequences(topology, n, tau, reached):
    mixing = build_mixing(topology, n, sequence="learned", tau=tau, for_training=True)
    assert mixing.tau == tau and mixing.epsilon < reached
    assert mixing.symmetric and lies_on(mixing, named_graph(topology, n))
    assert min(matrix.min() for matrix in mixing.matrices) >= 0


def test_learning_for_one_or_two_peers():
    assert all(build_mixing("ring", n, sequence="learned").epsilon < 1e-12 for n in (1, 2))


def test_searches_give_the_same_bits_with_other_cpu_kernels():
    code = (
        "import hashlib; from peer.graphs import build_mixing as b;"
        "found = b('auto', 9, sequence='learned').matrices + b('auto', 40, weights='fastest').matrices;"
        "print(hashlib.sha256(b''.join(a.tobytes() for a in found)).hexdigest())"
    )
    old = {"OPENBLAS_CORETYPE": "Nehalem", "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX2 FMA3 AVX512F"}
    digests = {
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | env) for env in ({}, old)
    }
    assert len(digests) == 1


def learn_together(graph, tau, steps=1000):
    """The matrices that the peers end with, and how many exchanges it took."""
    n, rng = len(graph), np.random.default_rng(0)
    neighbours = [rng.permutation(np.flatnonzero(row)).tolist() for row in graph]
    peers = [graphs.learn_with_neighbours(k, n, neighbours[k], tau, steps) for k in range(n)]
    matrices, exchanges, sending = np.zeros((tau, n, n)), 0, [next(peer) for peer in peers]
    while sending:
        sent, sending, exchanges = sending, [], exchanges + 1
        assert len(sent) == n
        for k, peer in enumerate(peers):
            try:
                sending.append(peer.send({other: sent[other] for other in neighbours[k]}))
            except StopIteration as end:
                matrices[:, k, neighbours[k]] = end.value
                matrices[:, k, k] = 1 - end.value.sum(axis=1)
    return matrices, exchanges


@pytest.mark.parametrize(("topology", "n", "tau"), [("grid", 16, 6), ("ring", 2, 1), ("ring", 1, 2)])
def test_peers_learn_without_knowing_the_graph(topology, n, tau):
    matrices, exchanges = learn_together(named_graph(topology, n), tau)
    mixing = Mixing(tuple(matrices))
    assert exchanges == 1000 + 2 * tau
    assert mixing.symmetric and matrices.min() >= 0 and mixing.epsilon < 0.1


def test_a_neighbours_bad_vector_is_refused():
    for spoil in (lambda vector: vector[1:], lambda vector: vector * math.nan):
        peer = graphs.learn_with_neighbours(0, 2, [1], 2)
        with pytest.raises(ProtocolError, match="place 1"):
            peer.send({1: spoil(next(peer))})


def test_a_saved_sequence_keeps_every_bit_and_only_fits_its_graph(tmp_path):
    path, mixing = str(tmp_path / "ring.json"), build_mixing("ring", 6, sequence="exact", epsilon=0.2)
    graphs.save_sequence(mixing, path)
    assert np.array_equal(build_mixing("ring", 6, sequence=path).matrices, mixing.matrices)
    with pytest.raises(UsageError, match="not an edge"):
        build_mixing("path", 6, sequence=path)
    with pytest.raises(UsageError, match="for 6 peers, not 3"):
        build_mixing("ring", 3, sequence=path)
    name = graphs.fitting_mixing("ring", 3, sequence=path).name
    assert name == "ring, learned sequence (the saved sequence does not fit)"


@pytest.mark.parametrize(
    ("matrix", "reason"),
    [
        ([[0.5, 0.5], [0.2, 0.8]], "not doubly stochastic"),
        ([[0, 1], [1, 0]], "never"),
        (np.eye(2), "not connected"),
    ],
)
def test_a_saved_matrix_must_lead_to_the_mean(tmp_path, matrix, reason):
    graphs.save_sequence(Mixing((matrix,)), tmp_path / "s.json")
    with pytest.raises(UsageError, match=reason):
        build_mixing("ring", 2, sequence=str(tmp_path / "s.json"))


@pytest.mark.parametrize(
    "damage",
    [
        {"version": 2},
        {"epsilon": 0.5},
        {"size": 10**9},
        {"size": "2"},
        {"rounds": []},
        {"rounds": [[[0, -1, 1]]]},
        {"rounds": [[[0, 0, math.inf]]]},
        {"rounds": [[[0, 0]]]},
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage):
    graphs.save_sequence(graphs.path_sequence(2), path := tmp_path / "s.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    with pytest.raises(UsageError):
        graphs.load_sequence(path)


def test_the_theorems_as_printed():
    problem, mu = graphs.Problem(peers=4, convexity=0.5, smoothness=1, heterogeneity=2, noise=3), 0.01
    assert graphs.step_limit(problem, 2, 0.5) == pytest.approx(1 / 12 / math.sqrt(18))
    assert graphs.theorem_1(problem, 2, 0, mu, 10) == pytest.approx(0.2592 + 0.0054)
    assert graphs.theorem_1(problem, 2, 0.5, mu, 5, 7) == pytest.approx(0.65625**2 * 7 + 11.0592 + 0.6912)
    assert graphs.theorem_2(problem, 2, 0, mu, 2, 1) == pytest.approx(0.9901 + 0.6912 + 0.0288 + 0.03)
    start = 2 / (0.9901**0.5 - 0.65625**0.5) * 0.005 * 0.9901
    assert graphs.theorem_2(problem, 2, 0.5, mu, 2, 0, 1) == pytest.approx(start + 22.1184 + 2.7648 + 0.03)
    for outside in (2, 0.62, mu, 2), (2, 0, 0.1, 2), (2, 0, mu, 3):
        with pytest.raises(UsageError, match="Theorem 2"):
            graphs.theorem_2(problem, *outside)


def test_lemma_1_understates_a_cycles_norm():
    cycle = np.eye(32)
    for matrix in build_mixing("hypercube", 16, sequence="exact", epsilon=0.3).matrices:
        cycle = np.kron([[1, -1], [0, 1]], matrix - 1 / 16) @ cycle
    assert np.linalg.norm(cycle, 2) == pytest.approx(graphs.cycle_contraction(4, 0.3))
