"""Gives a peer batches of its own, although every peer runs one script with one seed."""

import random
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler, SequentialSampler

SEEDS = ("seed", "initial_seed")  # as DistributedSampler and Accelerate's sampler name theirs
PARTS = ("base_dataloader", "batch_sampler", "sampler")


class Shuffler:
    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._replaced: list[tuple[dict[str, Any], object]] = []
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)

    def reorder(self, source: object) -> None:
        """Reseed a loader and the samplers inside it. One that keeps the data's order starts elsewhere."""
        fields = getattr(source, "__dict__", {})  # a DataLoader refuses setattr
        if isinstance(generator := fields.get("generator"), torch.Generator):
            generator.manual_seed(self._random.getrandbits(31))
        for name in SEEDS:
            if isinstance(fields.get(name), int):
                fields[name] = self._random.getrandbits(31)
        part = next((name for name in PARTS if fields.get(name) is not None), None)
        if part is None:
            return
        inner = fields[part]
        if part == "sampler" and _keeps_order(inner):
            self._replaced.append((fields, inner))
            fields[part] = _Rotated(inner, self._random.random())
        else:
            self.reorder(inner)

    def restore(self) -> None:
        """The script may go on to predict with the same loader."""
        while self._replaced:
            fields, sampler = self._replaced.pop()
            fields["sampler"] = sampler


def _keeps_order(sampler: object) -> bool:
    return isinstance(sampler, SequentialSampler) or (
        isinstance(sampler, DistributedSampler) and not sampler.shuffle
    )


class _Rotated:
    def __init__(self, indices: SequentialSampler, fraction: float) -> None:
        self._indices = indices
        self._fraction = fraction

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[int]:
        start = int(self._fraction * len(self))
        return chain(islice(self._indices, start, None), islice(self._indices, start))
