"""torchft's DiLoCo, with the lighthouse beside peer 0, which is never killed."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torchft import Manager, ProcessGroupGloo
from torchft.checkpointing import HTTPTransport
from torchft.coordination import LighthouseServer
from torchft.local_sgd import DiLoCo
from torchft.work import _DummyWork

from benchmarks.race.job import Job, address
from benchmarks.race.systems.gloo import sum_in_8_bits
from benchmarks.race.worker import Trainer, wait_for
from peer.tasks.task import Task

LIGHTHOUSE_PORT = 29510
QUORUM_TIMEOUT = timedelta(seconds=120)  # a restarted peer waits out the others' round


class EightBitGloo(ProcessGroupGloo):
    """torchft's own 8-bit all-reduce needs a GPU. Without this it would send four times the bytes."""

    def allreduce(self, tensors: list[Tensor], opts: object) -> dist.Work:
        for tensor in tensors:
            tensor.copy_(sum_in_8_bits(tensor, self.parent))
        return _DummyWork(tensors)


class SixteenBitTransport(HTTPTransport):
    """In float32 a restarted peer would hardly have healed before the next one is killed."""

    def send_checkpoint(
        self, dst_ranks: list[int], step: int, state_dict: object, timeout: timedelta
    ) -> None:
        super().send_checkpoint(dst_ranks, step, tree_map_only(Tensor, Tensor.half, state_dict), timeout)


@contextmanager
def train(job: Job, task: Task) -> Iterator[Trainer]:
    settings, host = job.settings, address(job.rank)
    timeout = timedelta(seconds=settings["timeout"])  # all wait this long for a peer that dies as they meet
    if job.rank == 0:
        _lighthouse = LighthouseServer(
            bind=f"{host}:{LIGHTHOUSE_PORT}",
            min_replicas=job.peers - 1,
            join_timeout_ms=settings["join_timeout_ms"],
            quorum_tick_ms=20,
            heartbeat_timeout_ms=settings["heartbeat_timeout_ms"],
        )
        job.path("lighthouse").touch()
    wait_for(job.path("lighthouse"))
    store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
    manager = Manager(
        (EightBitGloo if settings["eight_bits"] else ProcessGroupGloo)(timeout),
        load_state_dict=None,
        state_dict=None,
        min_replica_size=1,
        use_async_quorum=False,
        timeout=timeout,
        quorum_timeout=QUORUM_TIMEOUT,
        rank=0,
        world_size=1,
        store_addr=host,
        store_port=store.port,
        lighthouse_addr=f"http://{address(0)}:{LIGHTHOUSE_PORT}",
        replica_id=f"peer{job.rank}",
        hostname=host,
        heartbeat_interval=timedelta(milliseconds=settings["heartbeat_timeout_ms"] / 5),
        checkpoint_transport=SixteenBitTransport(timeout, num_chunks=0),
        init_sync=False,  # every peer builds the same weights
    )
    momentum = settings["outer_momentum"]
    outer = torch.optim.SGD(task.model.parameters(), settings["outer_lr"], momentum, nesterov=momentum > 0)
    period = max(round(settings["local_steps"] / job.slowness), 1)
    with DiLoCo(manager, [task.model], task.optimizer, outer, period, use_bucketization=True) as diloco:
        # All wait while one heals, so it gets only the outer state, and takes its weights from that.
        manager.register_state_dict_fn("model", lambda _: diloco._restore_parameters(), dict)
        yield Trainer(task.optimizer.step, figures=lambda: {"exchanges": manager.current_step()})
