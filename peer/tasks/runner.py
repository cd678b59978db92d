"""The training loop of `peer run`."""

import contextlib
import csv
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch

from peer.errors import PeerError, UsageError
from peer.settings import Settings
from peer.status import finite
from peer.tasks.machine import Cores
from peer.tasks.stepper import Stepper
from peer.tasks.task import Shard, Task, mixed_seed
from peer.tasks.torchrun import rank
from peer.text import byte_size, describe_metrics, log
from peer.training.folder import FolderInUseError, StateFolder, user_state_path
from peer.training.joining import join_with
from peer.training.swarm import Swarm

__all__ = ["Stepper", "evaluate", "history_writer", "run_task", "train_alone"]

EVALUATE_EVERY = 0.25  # seconds, unless that would take more than a twentieth of the time
REPORT_EVERY = 5.0


def evaluate(task: Task) -> dict[str, float]:
    task.model.eval()
    try:
        with torch.no_grad():
            return {name: float(value) for name, value in task.evaluate().items()}
    finally:
        task.model.train()


def train_alone(task: Task, steps: int) -> dict[str, float]:
    """The same loop with no swarm, as a baseline."""
    step = Stepper(task)
    batches = itertools.chain.from_iterable(itertools.repeat(task.batches, steps))
    for index, batch in enumerate(itertools.islice(batches, steps)):
        step(batch, index / steps)
    return evaluate(task)


def run_task(
    task: Task, settings: Settings, shard: Shard, step_time: float = 0.0, history: Path | None = None
) -> dict[str, Any]:
    """Train as one peer until the run ends, and return what `peer run --json` prints."""
    if task.schedule and not (settings.steps or settings.total_steps):
        raise UsageError("steps: a learning-rate schedule needs the run's length, so give --steps")
    step = Stepper(task)
    with (
        history_writer(None if rank() else history) as record,
        join_with(
            task.model,
            task.optimizer,
            settings,
            lambda: _open_folder(settings, shard),
            extra_state=step.extra_state,
        ) as swarm,
    ):
        _vary_batches(task, shard, swarm)
        cores = Cores(swarm)
        cores.share()
        began = due = evaluate_at = time.monotonic()
        report_at, own_steps = began + REPORT_EVERY, 0
        for batch in swarm.batches(task.batches):
            swarm.log(train_loss=(loss := step(batch, _share_done(swarm, settings))))
            own_steps += 1
            if (now := time.monotonic()) >= evaluate_at and not rank():
                cores.share()
                metrics = evaluate(task)
                evaluate_at = now + max(EVALUATE_EVERY, 20 * (time.monotonic() - now))
                swarm.log(**metrics)
                row = {"seconds": round(now - began, 3), "step": swarm.step, "own_steps": own_steps}
                record({**row, "peers": len(swarm.members), "train_loss": float(loss), **metrics})
                if now >= report_at:
                    report_at = now + REPORT_EVERY
                    _report(swarm, metrics)
            if step_time:
                # From the previous deadline, so that oversleeping does not add up.
                due = max(due + step_time, time.monotonic() - step_time)
                time.sleep(max(due - time.monotonic(), 0.0))
        seconds, before = time.monotonic() - began, evaluate(task)
    metrics, status = evaluate(task), swarm.status()
    if not all(weight.isfinite().all() for weight in task.model.parameters()):
        raise PeerError(
            "the weights are no longer finite, and no peer had sound ones: lower the learning rate"
        )
    return {
        "name": swarm.name,
        "step": swarm.step,
        "total_steps": swarm.total_steps,
        "own_steps": own_steps,
        "seconds": round(seconds, 3),
        "metrics": finite(metrics),
        "metrics_before_average": finite(before),
        "digest": swarm.digest(),
        "participants": swarm.participants,
        **{key: status[key] for key in ("graph_changes", "exchanges", "bytes_sent", "bytes_received")},
    }


def _vary_batches(task: Task, shard: Shard, swarm: Swarm) -> None:
    """Under one `--seed`, shards draw differently, and a restart does not draw what it has had."""
    seed = mixed_seed(swarm.seed if swarm.step else torch.initial_seed(), shard, rank())
    torch.manual_seed(seed)
    if swarm.step and task.generator is not None:
        task.generator.manual_seed(mixed_seed(seed))


def _share_done(swarm: Swarm, settings: Settings) -> float:
    if settings.total_steps:
        return swarm.total_steps / settings.total_steps
    return swarm.step / settings.steps if settings.steps else 0.0


def _report(swarm: Swarm, metrics: Mapping[str, float]) -> None:
    sent = byte_size(swarm.status()["bytes_sent"])
    log.info("step %d: %s; %d live, %s sent", swarm.step, describe_metrics(metrics), len(swarm.members), sent)


def _open_folder(settings: Settings, shard: Shard) -> StateFolder:
    """By default, the first free folder for this run and shard, so that a restart finds its own."""
    run = user_state_path() / "runs" / _file_name(settings.run or "")
    stem = _file_name(settings.name) if settings.name else f"shard-{shard.index}-of-{shard.count}"
    for copy in itertools.count(1):
        with contextlib.suppress(FolderInUseError):
            return StateFolder(run / (stem if copy == 1 else f"{stem}.{copy}"))
    raise AssertionError


def _file_name(text: str) -> str:
    return quote(text, safe="").replace(".", "%2E")[:200]


@contextlib.contextmanager
def history_writer(path: Path | None) -> Iterator[Callable[[dict[str, float]], None]]:
    if path is None:
        yield lambda row: None
        return
    try:
        file = path.open("a", newline="", encoding="utf-8", buffering=1)  # a resumed run continues its file
    except OSError as error:
        raise UsageError(f"--history: cannot write {path}: {error.strerror}") from None
    writer = csv.writer(file)

    def record(row: dict[str, float]) -> None:
        if file.tell() == 0:
            writer.writerow(row)
        writer.writerow(row.values())

    with file:
        yield record
