"""`digits`, also scored on the classes of the last of four peers, under SGD and under Adam."""

from dataclasses import replace

import torch

from peer.tasks import Options, Shard, Task
from peer.tasks.digits import CLASSES, digits, load


def sgd(options: Options) -> Task:
    task, (pixels, labels) = digits(options), load()[1]
    last = torch.isin(labels, torch.tensor(Shard(3, 4).classes(CLASSES)))

    def evaluate() -> dict[str, float]:
        right = task.model(pixels[last]).argmax(1) == labels[last]
        return {**task.evaluate(), "last_classes": float(right.float().mean())}

    return replace(task, evaluate=evaluate)


def adam(options: Options) -> Task:
    task = sgd(options)
    return replace(task, optimizer=torch.optim.Adam(task.model.parameters(), lr=0.01))
