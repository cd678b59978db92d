"""`hivemind.Optimizer`. Peer 0, which is never killed, is where the others find the DHT."""

import itertools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import hivemind
import torch
from hivemind import compression

from benchmarks.race.job import Job, address
from benchmarks.race.worker import Trainer, publish, wait_for
from peer.tasks.task import Task

COMPRESSIONS = {
    "none": compression.NoCompression(),
    "fp16": compression.Float16Compression(),
    # Each tensor in 8 bits carries a table of 1 KiB.
    "int8": compression.SizeAdaptiveCompression(
        1024, less=compression.Float16Compression(), greater_equal=compression.Uniform8BitQuantization()
    ),
}

# With NumPy 2.4 this raises. Inside a round hivemind would swallow the error, and average nothing.
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    probe = torch.rand(2048)
    compression.deserialize_torch_tensor(
        COMPRESSIONS["int8"].compress(probe, compression.CompressionInfo.from_tensor(probe))
    )


def open_dht(job: Job) -> hivemind.DHT:
    dht = hivemind.DHT(
        start=True,
        initial_peers=[wait_for(job.path("dht"))] if job.rank else [],
        host_maddrs=[f"/ip4/{address(job.rank)}/tcp/0"],
        nat_port_map=False,
        auto_nat=False,
        use_relay=False,
        wait_timeout=job.settings["dht_timeout"],
    )
    if job.rank == 0:
        publish(job.path("dht"), str(dht.get_visible_maddrs()[0]).encode())
    return dht


@contextmanager
def train(job: Job, task: Task) -> Iterator[Trainer]:
    settings, steps = job.settings, itertools.count(1)
    # Each call signs a report and stores it in the DHT, which at this step time would fill the link.
    stride = settings["report_every"]
    optimizer = hivemind.Optimizer(
        dht=open_dht(job),
        run_id="race",
        # It gets an idle optimizer, so that a joiner need not download Adam's moments.
        optimizer=torch.optim.SGD(task.model.parameters(), lr=0.0),
        batch_size_per_step=stride,
        target_batch_size=settings["local_steps"] * job.peers,
        use_local_updates=True,
        delay_state_averaging=settings["delayed"],
        state_averaging_compression=COMPRESSIONS[settings["compression"]],
        load_state_compression=COMPRESSIONS["fp16"],
        matchmaking_time=settings["matchmaking_time"],
        averaging_timeout=settings["timeout"],
        next_chunk_timeout=settings["timeout"] / 2,
        averager_opts={"target_group_size": job.peers, "request_timeout": settings["matchmaking_time"] / 2},
        tracker_opts={
            "metadata_expiration": settings["expiration"],
            "default_refresh_period": settings["refresh"],
            "max_refresh_period": settings["refresh"],
        },
        verbose=True,
    )
    if job.life:
        optimizer.load_state_from_peers()

    def step() -> None:
        task.optimizer.step()
        if next(steps) % stride == 0:
            optimizer.step()

    yield Trainer(step, figures=lambda: {"exchanges": optimizer.local_epoch})
