"""A task is a function from `Options` to a `Task`."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from peer.errors import UsageError
from peer.loading import load, split_spec
from peer.tasks.accumulation import Accumulated
from peer.tasks.schedules import SCHEDULES, Schedule
from peer.tasks.shard import Shard

if TYPE_CHECKING:
    from torch import Generator, Tensor, nn
    from torch.optim import Optimizer

__all__ = ["Options", "Shard", "Task", "build_task", "task_name"]

BUILT_IN = {
    "digits": "peer.tasks.digits:digits",
    "images": "peer.tasks.images:images",
    "text": "peer.tasks.text:text",
    "logistic": "peer.tasks.logistic:logistic",
    "logistic-exact": "peer.tasks.logistic:logistic_exact",
}
PRECISIONS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
NEED_THE_TASK = ("lr", "data", "size", "skew", "batch_size")  # options with no effect unless it reads them


@dataclass(frozen=True)
class Options:
    """The flags of `peer run` that shape a task. torch is already seeded with `seed`."""

    shard: Shard = field(default_factory=Shard)
    seed: int = 0
    device: str = "cpu"
    lr: float | None = None
    data: Path | None = None
    size: str | None = None
    skew: float | None = None
    batch_size: int | None = None
    # These three are applied to any task from outside.
    precision: str | None = None
    accumulate: int = 1
    schedule: str | None = None

    def __post_init__(self) -> None:
        given = vars(self)
        if (lr := given["lr"]) is not None and not 0 <= lr < math.inf:
            raise UsageError(f"--lr: should be a finite number, zero or more, not {lr}")
        if (skew := given["skew"]) is not None and not 0 <= skew <= 1:
            raise UsageError(f"--skew: should be a share from 0 to 1, such as 0.8, not {skew}")
        for name in ("batch_size", "accumulate"):
            if given[name] is not None and given[name] < 1:
                raise UsageError(f"{_flag(name)}: should be 1 or more, not {given[name]}")
        check_choice("--precision", self.precision, PRECISIONS)
        check_choice("--schedule", self.schedule, SCHEDULES)

    def generator(self) -> Generator:
        """For drawing batches. It differs between seeds and between shards."""
        import torch

        return torch.Generator().manual_seed(mixed_seed(self.seed, self.shard))


@dataclass
class Task:
    model: nn.Module
    optimizer: Optimizer
    batches: Iterable[Any]  # cycled until the run is done
    loss: Callable[[Any], Tensor]  # of one batch
    evaluate: Callable[[], Mapping[str, float]]  # on held-out data
    schedule: Schedule | None = None
    settings: Mapping[str, object] = field(default_factory=dict)  # defaults, such as `steps`
    clip: float | None = None  # the gradient's largest norm
    precision: str = "fp32"
    generator: Generator | None = None  # behind `batches`; seeded anew on entering a run under way


def mixed_seed(*parts: object) -> int:
    # A CPU generator uses only 32 bits of its seed, so all of them must depend on every part.
    return int.from_bytes(hashlib.blake2s(" ".join(map(str, parts)).encode(), digest_size=4).digest(), "big")


def check_choice(flag: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise UsageError(f"{flag}: should be one of {', '.join(choices)}, not {value!r}")


def task_name(spec: str) -> str:
    """Check the form of TASK, without importing anything, and return the default name of its run."""
    return spec if spec in BUILT_IN else split_spec(spec, "task", BUILT_IN)[1]


def build_task(spec: str, options: Options) -> Task:
    import torch

    unread = {name for name in NEED_THE_TASK if getattr(options, name) is not None}

    class Watched(Options):
        def __getattribute__(self, name: str) -> Any:
            unread.discard(name)
            return super().__getattribute__(name)

        def __reduce__(self) -> tuple[Any, ...]:  # for a DataLoader's workers
            return Options, tuple(getattr(self, name) for name in vars(self))

    function = load(spec, "task", BUILT_IN)
    torch.manual_seed(options.seed)
    task = function(Watched(**vars(options)))
    if not isinstance(task, Task):
        raise UsageError(f"task {spec} must return a peer.tasks.Task, not {type(task).__name__}")
    if unread:
        name = min(unread)
        hint = "" if spec in BUILT_IN else f": it did not read options.{name}"
        raise UsageError(f"{_flag(name)}: task {spec} has no use for it{hint}")
    return replace(
        task,
        batches=Accumulated(task.batches, options.accumulate) if options.accumulate > 1 else task.batches,
        schedule=SCHEDULES[options.schedule] if options.schedule else task.schedule,
        precision=options.precision or task.precision,
    )


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
