"""The logistic problem, and the torch tasks that must agree with it."""

from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

from peer import UsageError, graphs
from peer.algorithms.dsgd import Dsgd
from peer.algorithms.tracking import Tracking
from peer.lab.figures.driver import iterates
from peer.tasks import Options, Shard
from peer.tasks.logistic import STEPS
from peer.tasks.logistic_problem import FEATURES, MU, SAMPLES, LogisticProblem, sample_rows
from peer.tasks.runner import evaluate, train_alone
from peer.tasks.task import build_task, task_name

WEIGHTS = np.random.default_rng(1).standard_normal((4, FEATURES))


def autograd(task, batch, w):
    with torch.no_grad():
        task.model.weight.copy_(torch.from_numpy(w))
    return torch.autograd.grad(task.loss(batch), task.model.weight)[0].numpy()[0]


@pytest.mark.parametrize("k", range(4))
def test_gradients_match_autograd(k):
    problem, options = LogisticProblem(4), Options(Shard(k, 4), seed=5)
    exact, noisy = build_task("logistic-exact", options), build_task("logistic", options)
    (batch,) = exact.batches
    assert np.abs(autograd(exact, batch, WEIGHTS[k]) - problem.gradients(WEIGHTS)[k]).max() < 1e-14
    for batch, row in islice(zip(noisy.batches, sample_rows(5, k), strict=True), 20):
        expected = problem.sample_gradients(WEIGHTS, np.full(4, row))[k]
        assert np.abs(autograd(noisy, batch, WEIGHTS[k]) - expected).max() < 1e-14


def test_one_sample_gradients_are_unbiased():
    problem, every_row = LogisticProblem(4), np.arange(SAMPLES)[:, None]
    mean = problem.sample_gradients(WEIGHTS, every_row).mean(axis=0)
    assert np.abs(mean - problem.gradients(WEIGHTS)).max() < 1e-14


@pytest.mark.parametrize(("count", "peers"), [(1, None), (4, None), (4, [0, 1, 3]), (16, [7]), (200, None)])
def test_the_optimum_has_zero_gradient(count, peers):
    problem = LogisticProblem(count)
    gradients = problem.gradients(np.tile(problem.optimum(peers), (count, 1)))
    assert np.abs(gradients[peers or slice(None)].mean(axis=0)).max() < 1e-15


def test_the_seed_and_the_peer_choose_the_samples():
    draws = {tuple(islice(sample_rows(seed, peer), 20)) for seed in (-1, 0, 1) for peer in (0, 1)}
    assert len(draws) == 6


@pytest.mark.parametrize("seed", [0, 9])
def test_metrics_are_global_whatever_the_seed(seed):
    problem, task = LogisticProblem(4), build_task("logistic", Options(Shard(2, 4), seed=seed))
    assert evaluate(task) == pytest.approx({"msd": np.square(problem.optimum()).sum(), "loss": np.log(2)})
    shards = [build_task("logistic-exact", Options(Shard(k, 4))) for k in range(4)]
    for each in (task, *shards):
        each.model.weight.data[0] = torch.from_numpy(problem.optimum())
    loss = np.mean([shard.loss(slice(None)).item() for shard in shards])
    assert evaluate(task) == pytest.approx({"msd": 0, "loss": loss}, abs=1e-14)


def test_one_peer_alone_reaches_the_optimum():
    assert train_alone(build_task("logistic-exact", Options(lr=2.0)), 600)["msd"] < 1e-10


def test_the_default_steps_take_tracking_past_the_bias_of_dsgd():
    problem, ring = LogisticProblem(4), graphs.build_mixing("ring", 4)

    def msd(algorithm):
        run = iterates(algorithm, ring, problem.gradients, np.zeros((4, FEATURES)), MU)
        return np.square(next(islice(run, STEPS, None)) - problem.optimum()).sum(axis=1)

    assert msd(Tracking).max() < 1e-10
    assert msd(Dsgd).min() > 1e-5


def test_names_and_refusals():
    assert [task_name(name) for name in ("logistic", "logistic-exact")] == ["logistic", "logistic-exact"]
    with pytest.raises(UsageError, match="--data"):
        build_task("logistic", Options(data=Path("rows.csv")))
