"""What both callbacks do: join for the length of one fit, count by the run, and end."""

import contextlib
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from peer.errors import UsageError
from peer.integrations.shuffling import Shuffler
from peer.settings import load_settings
from peer.training.checkpoints import Stateful
from peer.training.joining import join
from peer.training.swarm import Swarm


class TrainerPeer:
    def __init__(
        self,
        *,
        scheduler_every: int | None = None,
        extra_state: Mapping[str, Stateful] | None = None,
        **settings: Any,
    ) -> None:
        load_settings(settings)  # fail now, not after the data has been prepared
        self._settings = settings
        self._scheduler_every = scheduler_every
        self._extra_state = extra_state
        self._swarm: Swarm | None = None
        self._joined = False

    @property
    def swarm(self) -> Swarm:
        """What `peer.join` returned, for the current fit or the last one."""
        if self._swarm is None:
            raise UsageError("the callback has no swarm until training starts")
        return self._swarm

    def _join(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        scheduler: LRScheduler | None,
        scheduler_every: int | None,
        length: int | None,
        resumed_at: int,
    ) -> None:
        """`length` is the trainer's own; the settings can only shorten it."""
        given, settings = load_settings(self._settings), dict(self._settings)
        if length and not given.total_steps:
            settings["steps"] = min(length, given.steps or length)
        every = scheduler_every if self._scheduler_every is None else self._scheduler_every
        if scheduler is not None and every is None:
            raise UsageError(
                "the scheduler counts epochs, and their length is unknown: "
                "give PeerCallback scheduler_every, the optimizer steps between two of its steps"
            )
        self._swarm = join(
            model,
            optimizer,
            scheduler=scheduler,
            scheduler_every=1 if every is None else every,
            extra_state=self._extra_state,
            resumed_at=resumed_at,
            **settings,
        )
        self._joined, self._length = True, length
        self._shuffler = Shuffler(self._swarm.seed)

    def _is_over(self) -> bool:
        return self.swarm.done or self.swarm.step >= (self._length or math.inf)

    def _finish(self, stop_others: bool) -> None:
        if stop_others and not self.swarm.done:
            self.swarm.stop()
        self.swarm.finish()
        self._leave()

    def _leave(self) -> None:
        if self._joined:
            self._joined = False
            self._shuffler.restore()
            self.swarm.leave()

    def _show(self, name: str, value: object) -> None:
        if isinstance(value, numbers.Real | Tensor):
            with contextlib.suppress(UsageError):  # not one number; the trainer's business
                self.swarm.log(**{name: value})  # type: ignore[arg-type]


def follows_the_run(scheduler: object) -> bool:
    """Schedulers that need a metric, and those of other libraries, stay with the trainer."""
    return isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)


def next_step(shown: int, step: int, intervals: Iterable[int], every_multiple: bool = False) -> int:
    """The trainer's step after `shown`, now that the run is at `step`.

    The run's step can skip values, and trainers test `step % interval`, so this halts on a multiple
    that was passed: the last one, or with `every_multiple` the first.
    """
    passed = [n for n in intervals if n > 0 and step // n > shown // n]
    return min(((shown // n + 1 if every_multiple else step // n) * n for n in passed), default=step)
