"""One step of a task: its schedule, precision, accumulation and clipping."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from peer.errors import UsageError
from peer.tasks.accumulation import Group
from peer.tasks.task import PRECISIONS, Task, check_choice


class Stepper:
    def __init__(self, task: Task) -> None:
        check_choice("precision", task.precision, PRECISIONS)
        self._task = task
        self._rates = [group["lr"] for group in task.optimizer.param_groups] if task.schedule else []
        self._weights = [weight for group in task.optimizer.param_groups for weight in group["params"]]
        self._device = self._weights[0].device.type
        self._scaler = torch.amp.GradScaler(self._device) if task.precision == "fp16" else None
        self.extra_state = {"scaler": self._scaler} if self._scaler else {}
        if task.precision != "fp32":
            self._check_precision()

    def __call__(self, batch: object, done: float) -> Tensor:
        loss = self.backward(batch, done)
        self._task.optimizer.step()
        return loss

    def backward(self, batch: object, done: float) -> Tensor:
        """All that comes before `optimizer.step()`. `done` is the share of the run that is done."""
        task = self._task
        if task.schedule:
            for group, rate in zip(task.optimizer.param_groups, self._rates, strict=True):
                group["lr"] = rate * task.schedule(min(done, 1.0))
        task.optimizer.zero_grad()
        parts = batch.batches if isinstance(batch, Group) else [batch]
        with getattr(task.loss, "no_sync", contextlib.nullcontext)():  # DDP need reduce only the last
            losses = [self._add_gradient(part, len(parts)) for part in parts[:-1]]
        losses.append(self._add_gradient(parts[-1], len(parts)))
        if self._scaler:
            self._unscale(self._scaler)
        if task.clip is not None:
            torch.nn.utils.clip_grad_norm_(self._weights, task.clip)
        return sum(losses[1:], losses[0])

    def _add_gradient(self, batch: object, parts: int) -> Tensor:
        with self._autocast():
            loss = self._task.loss(batch)
        if parts > 1:
            loss = loss / parts
        (self._scaler.scale(loss) if self._scaler else loss).backward()
        return loss.detach()

    def _unscale(self, scaler: torch.amp.GradScaler) -> None:
        # An overflow empties the step, where `scaler.step` would skip it: the swarm's rounds ride on it.
        scale = scaler.get_scale()
        scaler.unscale_(self._task.optimizer)
        scaler.update()
        if scaler.get_scale() < scale:
            self._task.optimizer.zero_grad()

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self._task.precision == "fp32":
            return contextlib.nullcontext()
        return torch.autocast(self._device, getattr(torch, PRECISIONS[self._task.precision]))

    def _check_precision(self) -> None:
        precision, kinds = self._task.precision, {weight.dtype for weight in self._weights}
        if torch.float32 not in kinds or (self._scaler and kinds != {torch.float32}):
            found = ", ".join(sorted(map(str, kinds)))
            raise UsageError(f"--precision: {precision} is for float32 weights, and this task has {found}")
        try:
            with self._autocast():
                square = torch.ones(1, 1, device=self._weights[0].device)
                works = (square @ square).dtype != torch.float32
        except RuntimeError:
            works = False
        if not works:
            raise UsageError(f"--precision: this torch cannot do {precision} on {self._device}")
