"""A task is a function from `Options` to a `Task`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from peer.errors import UsageError
from peer.loading import load, split_spec

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

BUILT_IN = {
    "digits": "peer.tasks.digits:digits",
    "logistic": "peer.tasks.logistic:logistic",
    "logistic-exact": "peer.tasks.logistic:logistic_exact",
}


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1

    def classes(self, total: int) -> list[int]:
        """This shard's own classes. With more shards than classes, several have the same one."""
        return list(range(self.index % total, total, self.count))

    @staticmethod
    def parse(text: str) -> Shard:
        match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
        if not match or int(match[1]) >= int(match[2]):
            raise UsageError(f"--shard: should be I/N with I from 0 to N - 1, such as 0/4, not {text!r}")
        return Shard(int(match[1]), int(match[2]))


@dataclass(frozen=True)
class Options:
    """The flags of `peer run` that are the task's business. torch is already seeded with `seed`."""

    shard: Shard = Shard()
    seed: int = 0
    device: str = "cpu"
    lr: float | None = None
    data: Path | None = None


@dataclass
class Task:
    model: nn.Module
    optimizer: Optimizer
    batches: Iterable[Any]  # cycled until the run is done
    loss: Callable[[Any], Tensor]  # of one batch
    evaluate: Callable[[], Mapping[str, float]]  # on held-out data
    schedule: Callable[[float], float] | None = (
        None  # the learning rate's factor, by the share of the run done
    )
    settings: Mapping[str, object] = field(default_factory=dict)  # defaults, such as `steps`


def task_name(spec: str) -> str:
    """Check the form of TASK, without importing anything, and return the default name of its run."""
    return spec if spec in BUILT_IN else split_spec(spec, "task", BUILT_IN)[1]


def build_task(spec: str, options: Options) -> Task:
    import torch

    function = load(spec, "task", BUILT_IN)
    torch.manual_seed(options.seed)
    task = function(options)
    if not isinstance(task, Task):
        raise UsageError(f"task {spec} must return a peer.tasks.Task, not {type(task).__name__}")
    return task
