"""The problem of `logistic_problem` as tasks. The optimum is known, so they report the distance to it."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from peer.tasks.logistic_problem import FEATURES, MU, RHO, LogisticProblem, sample_rows
from peer.tasks.task import Options, Task

STEPS = 3000  # with exact gradients, tracking on a ring of 4 passes an MSD of 1e-10 at step 2,546


def logistic(options: Options) -> Task:
    """One random sample a step."""
    return _task(options, (slice(row, row + 1) for row in sample_rows(options.seed, options.shard.index)))


def logistic_exact(options: Options) -> Task:
    """All of this peer's samples at every step, so that the gradients have no noise."""
    return _task(options, [slice(None)])


def _task(options: Options, batches: Iterable[slice]) -> Task:
    torch.set_num_threads(1)  # for so small a model, more threads only get in each other's way
    device = "cpu" if options.device.startswith("mps") else options.device  # MPS has no float64
    problem = LogisticProblem(options.shard.count)
    optimum = problem.optimum()
    features = torch.tensor(problem.features[options.shard.index], device=device)
    labels = torch.tensor(problem.labels[options.shard.index], device=device)
    model = nn.Linear(FEATURES, 1, bias=False, dtype=torch.float64, device=device)
    nn.init.zeros_(model.weight)

    def loss(rows: slice) -> Tensor:
        margins = labels[rows] * model(features[rows])[:, 0]
        return RHO / 2 * model.weight.square().sum() - logsigmoid(margins).mean()

    def evaluate() -> dict[str, float]:
        w = model.weight.detach().cpu().numpy()[0]
        return {"msd": float(np.square(w - optimum).sum()), "loss": problem.loss(w)}

    optimizer = torch.optim.SGD(model.parameters(), lr=MU if options.lr is None else options.lr)
    return Task(model, optimizer, batches, loss, evaluate, settings={"steps": STEPS})
