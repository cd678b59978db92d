"""A task is a function from `Options` to a `Task`."""

from __future__ import annotations

import importlib
import re
import runpy
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from peer.errors import UsageError

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

BUILT_IN = {"digits": "peer.tasks.digits:digits"}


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
    source, _, function = BUILT_IN.get(spec, spec).rpartition(":")
    if not source or not function.isidentifier():
        raise UsageError(
            f"unknown task {spec!r}: give {', '.join(BUILT_IN)}, file.py:function or module:function"
        )
    if source.endswith(".py") and not Path(source).is_file():
        raise UsageError(f"task file {source} does not exist")
    return function


def build_task(spec: str, options: Options) -> Task:
    import torch

    name, source = task_name(spec), BUILT_IN.get(spec, spec).rpartition(":")[0]
    if source.endswith(".py"):
        sys.path.insert(0, str(Path(source).resolve().parent))  # as when Python runs a script
        namespace = runpy.run_path(source, run_name=Path(source).stem)
    else:
        sys.path.append(str(Path.cwd()))
        try:
            namespace = vars(importlib.import_module(source))
        except ModuleNotFoundError as error:
            raise UsageError(f"task {spec}: {error}") from None
    if not callable(namespace.get(name)):
        raise UsageError(f"task {spec}: {source} has no function {name}")
    torch.manual_seed(options.seed)
    task = namespace[name](options)
    if not isinstance(task, Task):
        raise UsageError(f"task {spec}: {name} must return a peer.tasks.Task, not {type(task).__name__}")
    return task
