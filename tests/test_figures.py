"""The figures' driver against the equations, and each figure's trend on a reduced run."""

import json
import subprocess
import sys
from functools import partial
from itertools import islice, pairwise

import numpy as np
import pytest

from peer import UsageError, graphs
from peer.algorithms.base import Algorithm
from peer.algorithms.dsgd import Dsgd
from peer.algorithms.push_sum import PushSum
from peer.algorithms.tracking import Tracking
from peer.lab.figures import chapter, draw_figures, drawing, paper
from peer.lab.figures.driver import iterates
from peer.tasks.logistic_problem import FEATURES, MU, SAMPLES, LogisticProblem

START = np.random.default_rng(2).standard_normal((6, FEATURES))
MIXINGS = pytest.mark.parametrize(
    "mixing",
    [graphs.build_mixing("ring", 6), graphs.one_partner_sequence(6), graphs.one_peer_exponential(6)],
    ids=lambda mixing: mixing.name,
)


def noisy_gradients():
    problem, rng = LogisticProblem(6), np.random.default_rng(3)
    return lambda weights: problem.sample_gradients(weights, rng.integers(SAMPLES, size=6))


def after_each_step(algorithm, mixing):
    return enumerate(islice(iterates(algorithm, mixing, noisy_gradients(), START, MU), 1, 60))


@MIXINGS
def test_tracking_follows_equations_6a_and_6b(mixing):
    gradients, w = noisy_gradients(), START
    g = previous = MU * gradients(w)
    for i, found in after_each_step(Tracking, mixing):
        a = mixing.matrices[i % mixing.tau]
        w = a @ (w - g)
        latest = MU * gradients(w)
        g, previous = a @ (g + latest - previous), latest
        assert np.abs(found - w).max() < 1e-12


@MIXINGS
@pytest.mark.parametrize("local_steps", [1, 3])
@pytest.mark.parametrize("algorithm", [Dsgd, PushSum])  # the same, under doubly stochastic matrices
def test_dsgd_follows_its_recursion(algorithm, mixing, local_steps):
    gradients, w = noisy_gradients(), START
    for i, found in after_each_step(partial(algorithm, local_steps), mixing):
        w = w - MU * gradients(w)
        if (i + 1) % local_steps == 0:
            w = mixing.matrices[i // local_steps % mixing.tau] @ w
        assert np.abs(found - w).max() < 1e-12


def test_stacked_runs_are_independent():
    run = partial(iterates, Tracking, graphs.one_partner_sequence(6), LogisticProblem(6).gradients)
    both = next(islice(run(np.stack([START, -START]), np.reshape([0.1, 0.3], (2, 1, 1))), 20, None))
    alone = [next(islice(run(start, mu), 20, None)) for start, mu in [(START, 0.1), (-START, 0.3)]]
    assert np.abs(both - alone).max() < 1e-12


def test_peers_that_do_not_all_mix_are_refused():
    kinds = iter([Dsgd] * 5 + [Algorithm])
    with pytest.raises(UsageError, match="same order"):
        next(after_each_step(lambda: next(kinds)(), graphs.build_mixing("ring", 6)))


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    def tuned(progress):
        sequences = [graphs.cuboid_sequence([4, 4]), graphs.hypercube_sequence(16)]
        sequences.append(graphs.build_mixing("grid", 16, sequence="exact"))
        return [{"graph": mixing.name} | paper.tuned_run(mixing) for mixing in sequences]

    setups = [("hypercube", [MU], 4), ("path", [MU], 4)]
    reduced = {
        "ring-sweep": partial(chapter.ring_sweep, sizes=(8, 16)),
        "figure-2": partial(paper.steady_errors, setups=setups, epsilons=(0, 0.6, 0.9)),
        "figure-4": tuned,
    }
    folder, shares = tmp_path_factory.mktemp("figures") / "not" / "there", []
    with pytest.MonkeyPatch.context() as patch:
        for name, measure in reduced.items():
            share, _, draw = drawing.FIGURES[name]
            patch.setitem(drawing.FIGURES, name, (share, measure, draw))
        return draw_figures(folder, shares.append), folder, shares


def test_pictures_numbers_and_progress(drawn):
    numbers, folder, shares = drawn
    assert json.loads(json.dumps(numbers, allow_nan=False)) == numbers
    assert all((folder / f"{name}.png").read_bytes().startswith(b"\x89PNG") for name in drawing.FIGURES)
    assert shares == sorted(shares) and shares[0] > 0 and shares[-1] == 1


def test_the_chapters_numbers(drawn):
    table = [(round(row["gap"], 3), row["rounds"], row["models_sent"]) for row in drawn[0]["gossip-table"]]
    assert table == [(0.089, 149, 298), (0.571, 16, 96), (1, 1, 11), (1, 5, 4)]
    assert [row["rounds"] for row in drawn[0]["ring-sweep"]] == [66, 262]


def test_steady_error_grows_with_epsilon_on_a_hypercube_but_not_on_a_path(drawn):
    hypercube, path = np.reshape([curve["steady_db"] for curve in drawn[0]["figure-2"]], (2, 3))
    assert (np.diff(hypercube) > 1).all()
    assert path[1] + 2 < min(path[0], path[2])


def test_a_cycle_shrinks_the_consensus_error_by_epsilon(drawn):
    exact, *inexact = drawn[0]["figure-3"]
    assert exact["error_db"][4] < exact["error_db"][0] - 60
    for curve in inexact:
        change = curve["error_db"][16] - curve["error_db"][12]
        assert change == pytest.approx(20 * np.log10(curve["epsilon"]), abs=1)


def test_longer_sequences_need_smaller_steps_and_more_of_them(drawn):
    for short, long in pairwise(drawn[0]["figure-4"]):
        assert short["tau"] < long["tau"] and short["mu"] > long["mu"]
        assert short["iterations"] < long["iterations"]


def test_a_folder_that_cannot_be_made_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="cannot write"):
        draw_figures(tmp_path / "file", pytest.fail)


def test_no_torch_is_imported():
    code = "import sys, peer.lab.figures; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
