"""A CNN with BatchNorm, on IDX files or a folder of images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from peer.errors import UsageError
from peer.tasks.idx import open_idx
from peer.tasks.image_folder import open_image_folder
from peer.tasks.labelled import Labelled, Rows
from peer.tasks.schedules import SCHEDULES
from peer.tasks.task import Options, Task, check_choice

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # where Debian's package puts it
HOLD_OUT_EVERY = 10
MOST_HELD_OUT = 10_000
EVALUATION_BATCH = 250
BATCH = 32
LR = 0.05
SMALLEST_SIDE = 4
LAST_SIDE = 8  # layers halve the image until it is no larger


@dataclass(frozen=True)
class Size:
    widths: Sequence[int]
    side: int  # of images from a folder
    steps: int
    max_local_steps: int | None = None  # for steps so quick that they would outrun the exchanges


SIZES = {
    "tiny": Size((16, 32, 32), side=32, steps=2000, max_local_steps=2),
    "small": Size((32, 64, 64, 128), side=32, steps=4000),
    "medium": Size((64, 128, 256, 256, 256), side=64, steps=8000),
    "large": Size((64, 128, 256, 512, 512, 512, 512), side=128, steps=16_000),
}


def cnn(widths: Sequence[int], shape: Sequence[int], classes: int) -> nn.Sequential:
    (channels, height, width), layers = shape, nn.Sequential()
    for features in widths:
        kernel, stride = 3 if len(layers) else 5, 2 if min(height, width) > LAST_SIDE else 1
        layers.append(nn.Conv2d(channels, features, kernel, stride, kernel // 2, bias=False))
        layers.extend([nn.BatchNorm2d(features), nn.ReLU()])
        channels, height, width = features, -(-height // stride), -(-width // stride)
    return layers.extend([nn.Flatten(), nn.Linear(channels * height * width, classes)])


def images(options: Options) -> Task:
    check_choice("--size", options.size, SIZES)
    size, device, batch = SIZES[options.size or "tiny"], options.device, options.batch_size or BATCH
    training, rows, held_out, test_rows = _split(*_open(options.data, size.side))
    own = rows[options.shard.rows(training.labels[rows], options.skew).numpy()]
    (pixels, labels), (test_pixels, test_labels) = _read(training, own), _read(held_out, test_rows)
    if min(pixels.shape[2:]) < SMALLEST_SIDE:
        raise UsageError(f"--data: images should be at least {SMALLEST_SIDE} pixels a side")
    model, generator = cnn(size.widths, pixels.shape[1:], training.classes).to(device), options.generator()

    def inputs(raw: Tensor) -> Tensor:
        return raw.to(device) / 127.5 - 1

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        order = torch.empty(0, dtype=torch.long)
        while True:
            while len(order) < batch:
                order = torch.cat([order, torch.randperm(len(labels), generator=generator)])
            chosen, order = order[:batch], order[batch:]
            yield inputs(pixels[chosen]), labels[chosen].to(device)

    def evaluate() -> dict[str, float]:
        logits = torch.cat([model(inputs(part)) for part in test_pixels.split(EVALUATION_BATCH)]).cpu()
        return {
            "accuracy": int((logits.argmax(1) == test_labels).sum()) / len(test_labels),
            "loss": float(cross_entropy(logits, test_labels)),
        }

    lr = LR if options.lr is None else options.lr
    return Task(
        model,
        torch.optim.SGD(model.parameters(), lr, momentum=0.9, nesterov=True, weight_decay=5e-4),
        batches(),
        loss=lambda batch: cross_entropy(model(batch[0]), batch[1]),
        evaluate=evaluate,
        schedule=SCHEDULES["warmup-cosine"],
        settings={
            "steps": size.steps,
            "max_local_steps": size.max_local_steps,
            # Skewed shards differ in size, and every image should count alike.
            "weight": len(own) * options.shard.count / len(rows),
        },
        generator=generator,
    )


def _open(data: Path | None, side: int) -> tuple[Labelled, Labelled | None]:
    if data is None and not FASHION_MNIST.is_dir():
        raise UsageError(
            "images needs data: `apt install dataset-fashion-mnist`, or give --data a folder "
            "of MNIST-style IDX files, or one with a subfolder of images for each class"
        )
    folder = data or FASHION_MNIST
    return open_idx(folder) or open_image_folder(folder, side)


def _split(training: Labelled, held_out: Labelled | None) -> tuple[Labelled, Rows, Labelled, Rows]:
    if held_out:
        rows, test_rows = np.arange(len(training.labels)), np.arange(len(held_out.labels))
    else:
        by_class = np.argsort(training.labels, kind="stable")
        aside = np.arange(len(by_class)) % HOLD_OUT_EVERY == 0
        rows, test_rows = by_class[~aside], by_class[aside]
    kept = min(len(test_rows), MOST_HELD_OUT)
    return training, rows, held_out or training, test_rows[np.arange(kept) * len(test_rows) // kept]


def _read(source: Labelled, rows: Rows) -> tuple[Tensor, Tensor]:
    pixels, rows = source.read(rows)
    return torch.from_numpy(pixels), torch.from_numpy(source.labels[rows])
