"""PyTorch's DistributedDataParallel over gloo."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.nn.parallel import DistributedDataParallel

from benchmarks.race.job import Job
from benchmarks.race.systems.gloo import process_group
from benchmarks.race.worker import Trainer
from peer.tasks.task import Task
from peer.tasks.torchrun import TaskLoss


@contextmanager
def train(job: Job, task: Task) -> Iterator[Trainer]:
    with process_group(job):
        # Every peer builds the same weights, so there is nothing to broadcast.
        yield Trainer(task.optimizer.step, loss=DistributedDataParallel(TaskLoss(task), init_sync=False))
