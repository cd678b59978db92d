"""One peer's training loop, the same for every system. It talks to the driver through files."""

import hashlib
import itertools
import json
import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from benchmarks.race.job import Job, text_task
from peer.tasks.stepper import Stepper
from peer.tasks.task import Task, mixed_seed

WARM_UP_STEPS = 30
CONSTANT_LR = 6e-3  # DDP's best for the race; the task's own is the peak of a long schedule
AVERAGE_OVER = 20  # steps; the time constant of the running average of the weights
SNAPSHOT_EVERY = 10
MOST_DEBT = 5  # steps; so much time lost to a busy machine is made up by shorter pauses


@dataclass
class Trainer:
    """What a system puts in the loop."""

    step: Callable[[], object]  # in place of `optimizer.step()`
    loss: Callable[[Any], Tensor] | None = None  # in place of the task's
    progress: Callable[[], int] | None = None  # the run's step, where that is not the count of own steps
    figures: Callable[[], dict[str, Any]] = dict


System = Callable[[Job, Task], AbstractContextManager[Trainer]]


@cache
def task_digest() -> str:
    """Changes with the model, the data or the loop, so that unlike runs are never compared."""
    task = text_task()
    first_loss = task.loss(next(iter(task.batches))).item()
    recipe = (CONSTANT_LR, task.clip, WARM_UP_STEPS, AVERAGE_OVER)
    return hashlib.sha256(f"{first_loss:.4f} {recipe}".encode()).hexdigest()[:8]


def publish(path: Path, content: bytes) -> None:
    (draft := path.with_name(f"draft-{path.name}")).write_bytes(content)
    draft.replace(path)


def wait_for(path: Path) -> str:
    while not path.exists():
        time.sleep(0.005)
    return path.read_text()


class Padding:
    """Makes the forward and backward passes take a fixed time, as on a device of their own."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._debt = 0.0
        self.lost = 0.0  # seconds by which the passes overran, all in all

    def pad(self, began: float) -> None:
        time.sleep(max(began + self._seconds - self._debt - time.monotonic(), 0))
        overrun = time.monotonic() - began - self._seconds
        self._debt = min(self._debt + overrun, MOST_DEBT * self._seconds)
        self.lost += overrun


class Recorder:
    """Saves the weights and their running average now and then, for the driver to evaluate."""

    def __init__(self, job: Job, task: Task) -> None:
        self._job = job
        self._model = task.model
        self._average = self._weights()

    def record(self, steps: int, at: float, figures: Callable[[], dict[str, Any]]) -> None:
        weights = self._weights()
        self._average.lerp_(weights, 1 / AVERAGE_OVER)
        if steps % SNAPSHOT_EVERY == 0:
            self.save(f"snapshot-{steps:06}", steps, at, figures())

    def save(self, name: str, steps: int, at: float, figures: dict[str, Any]) -> None:
        publish(
            self._job.path(f"{name}.weights"), torch.cat([self._weights(), self._average]).numpy().tobytes()
        )
        publish(self._job.path(f"{name}.json"), json.dumps({"steps": steps, "at": at, **figures}).encode())

    def _weights(self) -> Tensor:
        return parameters_to_vector(self._model.parameters()).detach()


def work(job: Job, system: System) -> None:
    task = text_task(job.rank, job.seed, job.lr or (None if job.scheduled else CONSTANT_LR))
    if job.life and task.generator:
        task.generator.manual_seed(mixed_seed(job.seed, job.rank, job.life))
    if not job.scheduled:
        task.schedule = lambda warmed: warmed
    padding, steps = Padding(job.step_time * job.slowness), 0
    with system(job, task) as trainer:
        stepper = Stepper(replace(task, loss=trainer.loss or task.loss))
        recorder = Recorder(job, task)
        batches = iter(task.batches)

        def figures() -> dict[str, Any]:
            return {"lost": round(padding.lost, 3), **trainer.figures()}

        job.path(f"ready-{job.rank}").touch()
        wait_for(job.path("go"))
        for steps in itertools.count():
            began = time.monotonic()
            if job.rank == 0 and steps:
                recorder.record(steps, began, figures)
            progress = trainer.progress() if trainer.progress else steps
            if job.steps and progress >= job.steps:
                break
            done = progress / job.steps if job.scheduled and job.steps else (steps + 1) / WARM_UP_STEPS
            stepper.backward(next(batches), done)
            if job.step_time:
                padding.pad(began)
            trainer.step()
        last_figures = figures()
    recorder.save(f"final-{job.rank}", steps, time.monotonic(), last_figures)
    signal.pause()  # the others may still need what this process serves
