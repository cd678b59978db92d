"""Fainman and Vlaski's experiments: `Tracking` on the logistic problem, over sequences on 16 peers."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from peer import graphs
from peer.algorithms.tracking import Tracking
from peer.errors import PeerError
from peer.lab.figures.driver import iterates
from peer.lab.figures.progress import Progress, counted, part
from peer.tasks.logistic_problem import FEATURES, MU, SAMPLES, Array, LogisticProblem

PEERS = 16
EPSILONS = (0.0, 0.3, 0.6, 0.9)
RUNS = 8  # with different samples, averaged
POINTS = 125  # on a curve of Figure 2, each the mean over a block of iterations
# A topology, its step sizes and a block: whole cycles, so that the ripple within one does not alias,
# and long enough for the smallest step size to settle before the last quarter of the run.
NOISY = (("hypercube", (MU,), 16), ("path", (MU, MU / 10), 80))
TARGET = 1e-10
STEP_SIZES = np.geomspace(0.02, 10, 37)
MOST_ITERATIONS = 20_000


def steady_errors(
    progress: Progress,
    setups: Sequence[tuple[str, Sequence[float], int]] = NOISY,
    epsilons: Sequence[float] = EPSILONS,
) -> list[dict[str, Any]]:
    """Figure 2: the MSD with one sample a step, by the sequence's epsilon."""
    problem, curves = LogisticProblem(PEERS), []
    optimum, done, total = problem.optimum(), 0, len(epsilons) * sum(block for *_, block in setups)
    for topology, mus, block in setups:
        for epsilon in epsilons:
            mixing = graphs.build_mixing(topology, PEERS, sequence="exact", epsilon=epsilon)
            start = np.zeros((len(mus), RUNS, PEERS, FEATURES))
            run = _noisy(problem, mixing, start, np.reshape(mus, (-1, 1, 1, 1)))
            means = [
                _msd(np.array(list(islice(run, block))), optimum).mean(axis=(0, 2))
                for _ in counted(range(POINTS), part(progress, done, block, total))
            ]
            done += block
            for mu, msd in zip(mus, np.transpose(means), strict=True):
                errors = {"steady_db": _db(msd[-POINTS // 4 :].mean()), "block": block, "msd_db": _db(msd)}
                curves.append(
                    {"topology": topology, "tau": mixing.tau, "mu": mu, "epsilon": epsilon} | errors
                )
    return curves


def consensus_errors(progress: Progress) -> list[dict[str, Any]]:
    """Figure 3: the peers' mean squared distance from their centroid, from starts that are far apart."""
    problem, curves = LogisticProblem(PEERS), []
    start = 100 * np.random.default_rng(1).standard_normal((RUNS, PEERS, FEATURES))
    for epsilon in counted(EPSILONS, progress):
        mixing = graphs.with_epsilon(graphs.hypercube_sequence(PEERS), epsilon)
        weights = np.array(list(islice(_noisy(problem, mixing, start, MU), 16 * mixing.tau + 1)))
        errors = _msd(weights, weights.mean(axis=-2, keepdims=True)).mean(axis=1)
        curves.append({"epsilon": epsilon, "tau": mixing.tau, "error_db": _db(errors)})
    return curves


def tuned_runs(progress: Progress) -> list[dict[str, Any]]:
    """Figure 4: exact gradients, by the sequence's length."""
    path = graphs.named_graph("path", PEERS)
    sequences = {
        "complete": graphs.cuboid_sequence([PEERS]),
        "4x4 cuboid": graphs.cuboid_sequence([4, 4]),
        "hypercube": graphs.hypercube_sequence(PEERS),
        "4x4 grid": graphs.build_mixing("grid", PEERS, sequence="exact"),
        "path": graphs.path_sequence(PEERS),
        "path, learned, short": graphs.learned_sequence(path, 8),
        "path, learned": graphs.learned_sequence(path, 15),
    }
    return [{"graph": name} | tuned_run(sequences[name]) for name in counted(list(sequences), progress)]


def tuned_run(mixing: graphs.Mixing) -> dict[str, Any]:
    """All step sizes race, and the first to reach the target is kept."""
    problem = LogisticProblem(mixing.size)
    optimum, start = problem.optimum(), np.zeros((len(STEP_SIZES), mixing.size, FEATURES))
    run, history = iterates(Tracking, mixing, problem.gradients, start, STEP_SIZES[:, None, None]), []
    with np.errstate(over="ignore", invalid="ignore"):  # the large ones diverge
        for iteration, weights in enumerate(islice(run, MOST_ITERATIONS)):
            history.append(_msd(weights, optimum))
            if (history[-1] < TARGET).any():
                best = np.nanargmin(history[-1])
                return {
                    "tau": mixing.tau,
                    "epsilon": round(mixing.epsilon, 9),
                    "mu": float(STEP_SIZES[best]),
                    "iterations": iteration,
                    "msd_db": _db(np.array(history)[:, best]),
                }
    raise PeerError(f"{mixing.name}: no step size reached an MSD of {TARGET:g} in {MOST_ITERATIONS} steps")


def _noisy(
    problem: LogisticProblem, mixing: graphs.Mixing, start: Array, mu: float | Array
) -> Iterator[Array]:
    rng = np.random.default_rng(0)  # the same samples for every sequence, so that only the sequence differs

    def gradients(weights: Array) -> Array:
        return problem.sample_gradients(weights, rng.integers(SAMPLES, size=(RUNS, PEERS)))

    return iterates(Tracking, mixing, gradients, start, mu)


def _msd(weights: Array, centre: Array) -> Any:
    return np.square(weights - centre).sum(axis=-1).mean(axis=-1)


def _db(power: Array) -> Any:
    return (10 * np.log10(power)).round(2).tolist()
