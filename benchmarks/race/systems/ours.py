"""`peer.join`, with TLS as always."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks.race.job import Job, address
from benchmarks.race.worker import Trainer
from peer import join
from peer.tasks.task import Task


@contextmanager
def train(job: Job, task: Task) -> Iterator[Trainer]:
    with join(
        task.model,
        task.optimizer,
        run="race",
        steps=job.steps,
        listen=address(job.rank),
        peers=[address(rank) for rank in range(job.peers) if rank != job.rank],
        min_peers=job.peers,
        mdns=False,
        secret=job.secret,
        **job.settings,
    ) as swarm:

        def figures() -> dict[str, Any]:
            return {"exchanges": swarm.status()["exchanges"]}

        yield Trainer(task.optimizer.step, progress=lambda: swarm.step, figures=figures)
