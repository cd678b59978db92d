"""Which part of the data is this peer's. The split never depends on the run's seed."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from peer.errors import UsageError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from torch import Tensor


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def classes(self, total: int) -> list[int]:
        """This shard's own classes. With more shards than classes, several have the same one."""
        return list(range(self.index % total, total, self.count))

    def rows(self, labels: ArrayLike, skew: float | None = None) -> Tensor:
        """This shard's indices into `labels`. Each row is in exactly one shard.

        `skew` of each class goes to the shard that owns the class, and the rest evenly to the others.
        With no skew, every shard has an equal part of every class.
        """
        import numpy as np
        import torch

        names, classes = np.unique(np.asarray(labels), return_inverse=True)
        random = np.random.RandomState(0)  # unlike Generator, the same in every version of NumPy
        order = np.lexsort((random.random_sample(len(classes)), classes))
        owners = np.arange(len(order)) % self.count
        if skew is not None:
            start, period = 0, min(len(names), self.count)
            for label, size in enumerate(np.bincount(classes)):
                home = np.arange(self.count) % period == label % period
                shares = np.where(home, skew / home.sum(), (1 - skew) / max((~home).sum(), 1))
                edges = np.cumsum(np.ones(self.count) if home.all() else shares)
                # The random offset keeps the rounding of small classes from favouring one shard.
                places = (np.arange(size) + random.random_sample()) / size
                owners[start : start + size] = np.searchsorted(edges / edges[-1], places, side="right")
                start += size
        own = np.sort(order[owners == self.index])
        if not len(own):
            raise UsageError(f"--shard {self}: the data is too small, and none of it falls to this shard")
        return torch.from_numpy(own)

    @staticmethod
    def parse(text: str) -> Shard:
        match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
        if not match or int(match[1]) >= int(match[2]):
            raise UsageError(f"--shard: should be I/N with I from 0 to N - 1, such as 0/4, not {text!r}")
        return Shard(int(match[1]), int(match[2]))
