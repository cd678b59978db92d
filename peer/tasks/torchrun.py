"""`torchrun -m peer run`: the job's ranks train the task under DDP, as one peer."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from peer.errors import UsageError
from peer.tasks.machine import check_device, choose_device
from peer.tasks.task import Options, Task, build_task, mixed_seed
from peer.training.sites.ranks import is_sharded


class TaskLoss(nn.Module):
    """A task's loss calls the bare model, so DDP has to wrap the loss."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.model = task.model
        self._loss = task.loss

    def forward(self, batch: object) -> Tensor:
        return self._loss(batch)


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


@contextlib.contextmanager
def launched_task(spec: str, options: Options) -> Iterator[Task]:
    """This process's task, whether or not torchrun started it. `options.device` may be `auto`."""
    if not (dist.is_available() and dist.is_torchelastic_launched() and int(os.environ["WORLD_SIZE"]) > 1):
        yield _build(spec, options, choose_device(options.device, options.shard.index))
        return
    if options.device.startswith(("cuda:", "mps")):
        raise UsageError("--device: under torchrun give auto, cpu or cuda, and each rank takes its own")
    device = choose_device(options.device, int(os.environ["LOCAL_RANK"]))
    device = "cpu" if device == "mps" else device  # which has no collectives
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    try:
        task = _build(spec, replace(options, seed=mixed_seed(options.seed, "rank", rank())), device)
        if isinstance(task.model, DistributedDataParallel) or any(map(is_sharded, task.model.parameters())):
            raise UsageError(f"task {spec} must return a plain model; to wrap it yourself, use peer.join")
        yield replace(task, loss=DistributedDataParallel(TaskLoss(task)))
    finally:
        dist.destroy_process_group()


def _build(spec: str, options: Options, device: str) -> Task:
    task = build_task(spec, replace(options, device=device))
    check_device(options.device, task.model)
    return task
