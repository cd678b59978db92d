"""A task of your own: `peer run examples/task.py:spiral`, or `peer chaos --task examples/task.py:spiral`."""

import math

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from peer.tasks import Options, Task

ARMS = 3


def points(count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)
    arm, radius = torch.arange(count) % ARMS, 0.3 + 2 * torch.rand(count, generator=generator)
    angle = 2 * radius + 2 * math.pi * arm / ARMS + 0.2 * torch.randn(count, generator=generator)
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), arm


def spiral(options: Options) -> Task:
    x, y = points(2400, seed=1)  # a fixed seed: every peer splits the same data
    own = options.shard.rows(y, options.skew)
    data = TensorDataset(x[own].to(options.device), y[own].to(options.device))
    test_x, test_y = (tensor.to(options.device) for tensor in points(600, seed=0))
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, ARMS)).to(options.device)

    def evaluate() -> dict[str, float]:
        logits = model(test_x)
        return {
            "loss": cross_entropy(logits, test_y),
            "accuracy": (logits.argmax(1) == test_y).float().mean(),
        }

    return Task(
        model,
        torch.optim.Adam(model.parameters(), lr=0.01 if options.lr is None else options.lr),
        DataLoader(data, batch_size=options.batch_size or 32, shuffle=True),
        loss=lambda batch: cross_entropy(model(batch[0]), batch[1]),
        evaluate=evaluate,
        settings={"steps": 2000},
    )
