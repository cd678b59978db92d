"""Handwritten digits of 8 by 8 pixels, and a small MLP.

The data is the test set of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak
(UCI Machine Learning Repository, 1998, CC BY 4.0), in the form that scikit-learn distributes.
"""

from collections.abc import Iterator
from importlib import resources

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from peer.tasks.schedules import cosine
from peer.tasks.task import Options, Task

CLASSES = 10
BATCH = 32


def load() -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """The training and the held-out pixels and labels. Every fifth image is held out, on every peer."""
    with resources.as_file(resources.files("peer.tasks") / "digits.csv.gz") as path:
        table = torch.from_numpy(np.loadtxt(path, delimiter=",", dtype=np.float32))
    pixels, labels, held_out = table[:, :-1], table[:, -1].long(), torch.arange(len(table)) % 5 == 0
    pixels = (pixels - pixels[~held_out].mean(0)) / 4
    return (pixels[~held_out], labels[~held_out]), (pixels[held_out], labels[held_out])


def digits(options: Options) -> Task:
    torch.set_num_threads(1)  # for so small a model, more threads only get in each other's way
    (pixels, labels), (test_pixels, test_labels) = ([t.to(options.device) for t in part] for part in load())
    if options.skew is None:
        own = torch.isin(labels, torch.tensor(options.shard.classes(CLASSES), device=options.device))
    else:
        own = options.shard.rows(labels.cpu(), options.skew)
    pixels, labels = pixels[own], labels[own]
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, CLASSES)).to(options.device)
    generator, batch = torch.Generator().manual_seed(options.seed), options.batch_size or BATCH

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        while True:
            rows = torch.randint(len(labels), (batch,), generator=generator)
            yield pixels[rows], labels[rows]

    def evaluate() -> dict[str, float]:
        logits = model(test_pixels)
        return {
            "accuracy": int((logits.argmax(1) == test_labels).sum()) / len(test_labels),
            "loss": float(cross_entropy(logits, test_labels)),
        }

    return Task(
        model,
        torch.optim.SGD(model.parameters(), lr=0.05 if options.lr is None else options.lr, momentum=0.9),
        batches(),
        loss=lambda batch: cross_entropy(model(batch[0]), batch[1]),
        evaluate=evaluate,
        schedule=cosine,
        settings={"steps": 2000, "max_local_steps": 20},
        generator=generator,
    )
