"""PyTorch's DistributedDataParallel over gloo."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.race.job import Job
from benchmarks.race.systems.gloo import process_group
from benchmarks.race.worker import Trainer
from peer.tasks.task import Task


class Loss(nn.Module):
    """DDP must see the forward pass, which the task makes inside its loss."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.model = task.model
        self._loss = task.loss

    def forward(self, batch: object) -> Tensor:
        return self._loss(batch)


@contextmanager
def train(job: Job, task: Task) -> Iterator[Trainer]:
    with process_group(job):
        # Every peer builds the same weights, so there is nothing to broadcast.
        yield Trainer(task.optimizer.step, loss=DistributedDataParallel(Loss(task), init_sync=False))
