"""Keeps the user's scheduler at the run's step, whatever this peer's own count is."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from peer.errors import UsageError


class Schedule:
    def __init__(
        self, scheduler: LRScheduler, optimizer: Optimizer, every: int, own_steps: Callable[[], int]
    ) -> None:
        if isinstance(scheduler, ReduceLROnPlateau):
            raise UsageError(
                "scheduler: ReduceLROnPlateau needs a metric that all peers share; "
                "leave it out of join and call scheduler.step(swarm.average(loss)) yourself"
            )
        if getattr(scheduler, "optimizer", optimizer) is not optimizer or not hasattr(
            scheduler, "state_dict"
        ):
            raise UsageError("scheduler: it must be a torch scheduler of the optimizer passed to join")
        self._scheduler = scheduler
        self._optimizer = optimizer
        self._every = every
        self._own_steps = own_steps
        self._called_at = 0
        self._class = type(scheduler)
        self._position = self._first_position = max(getattr(scheduler, "last_epoch", 0), 0)
        self._first_state = copy.deepcopy(scheduler.state_dict())
        self._first_groups = [_options(group) for group in optimizer.param_groups]

    def take_over(self) -> None:
        # A subclass, because an attribute on the instance would end up in its state_dict.
        self._scheduler.__class__ = type(
            self._class.__name__, (self._class,), {"step": lambda *_, **__: self._on_user_step()}
        )

    def give_back(self) -> None:
        self._scheduler.__class__ = self._class

    def move_to(self, step: int) -> None:
        target = max(step // self._every, self._first_position)
        if target < self._position:
            self._scheduler.load_state_dict(copy.deepcopy(self._first_state))
            for group, first in zip(self._optimizer.param_groups, self._first_groups, strict=False):
                group.update(copy.deepcopy(first))
            self._position = self._first_position
        if self._position == self._first_position < target:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", r".*lr_scheduler\.step\(\)")  # a joiner has yet to step
                self._advance()
        while self._position < target:
            self._advance()

    def _advance(self) -> None:
        self._class.step(self._scheduler)
        self._position += 1

    def _on_user_step(self) -> None:
        gap, self._called_at = self._own_steps() - self._called_at, self._own_steps()
        if gap >= 2 * self._every:
            raise UsageError(
                f"scheduler.step() came after {gap} optimizer steps, but the scheduler is advanced every "
                f"{self._every}: if it counts epochs, pass scheduler_every={gap} to join"
            )


def _options(group: dict[str, Any]) -> dict[str, Any]:
    return copy.deepcopy({name: value for name, value in group.items() if name != "params"})
