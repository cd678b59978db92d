"""Blocking DiLoCo with 8-bit payloads, over gloo. It shares no code with `peer`'s own."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchmarks.race.job import Job
from benchmarks.race.systems.gloo import process_group, sum_in_8_bits
from benchmarks.race.worker import Trainer
from peer.tasks.task import Task


@contextmanager
def train(job: Job, task: Task) -> Iterator[Trainer]:
    outer_lr, momentum = job.settings["outer_lr"], job.settings["outer_momentum"]
    period = max(round(job.settings["local_steps"] / job.slowness), 1)  # so nobody waits for a slow peer
    weights = list(task.model.parameters())
    shared = parameters_to_vector(weights).detach()
    velocity, steps = torch.zeros_like(shared), itertools.count(1)

    with process_group(job) as group:

        @torch.no_grad()
        def step() -> None:
            task.optimizer.step()
            if next(steps) % period == 0:
                gradient = sum_in_8_bits(shared - parameters_to_vector(weights), group) / job.peers
                velocity.mul_(momentum).add_(gradient)
                shared.sub_(gradient + momentum * velocity, alpha=outer_lr)
                vector_to_parameters(shared.clone(), weights)

        yield Trainer(step)
