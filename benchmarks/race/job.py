"""What the driver tells a worker, and the task that every system trains."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peer.tasks.task import Options, Shard, Task, build_task

PEERS = 4


def address(rank: int) -> str:
    return f"10.99.0.{rank + 1}"


def text_task(rank: int = 0, seed: int = 0, lr: float | None = None) -> Task:
    return build_task("text", Options(shard=Shard(rank, PEERS), seed=seed, size="tiny", lr=lr))


@dataclass(frozen=True)
class Job:
    system: str
    settings: dict[str, Any]  # the system's own
    lr: float | None
    seed: int
    rank: int
    peers: int
    life: int  # how often this rank has been restarted
    namespace: str
    folder: str
    secret: str
    step_time: float
    slowness: float
    steps: int | None  # None: until it is killed
    scheduled: bool  # the task's own schedule over `steps`, not a constant rate

    def path(self, name: str) -> Path:
        return Path(self.folder, name)
