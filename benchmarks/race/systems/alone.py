"""One peer with its own shard and no network."""

from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.race.job import Job
from benchmarks.race.worker import Trainer
from peer.tasks.task import Task


@contextmanager
def train(job: Job, task: Task) -> Iterator[Trainer]:
    yield Trainer(task.optimizer.step)
