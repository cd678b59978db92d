"""The handle that `join` returns."""

import atexit
import contextlib
import numbers
import os
import secrets
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from peer import limits
from peer.errors import PeerError, UsageError
from peer.node import Average, Member
from peer.tensors.averaging import Tensors
from peer.tensors.raw import digest
from peer.text import listing, log
from peer.training.checkpoints import Ending
from peer.training.collective import Collective
from peer.training.driver import Driver
from peer.wire.peer_pb2 import DONE, Count, Pulse

Batch = TypeVar("Batch")

MOST_EXTRA_STEPS = 10  # at the end of the run, for `every` to report multiples that the step skipped
FAR_AHEAD = 1.25


class Pooled(float):
    """The mean of a number over the peers."""

    participants: list[str]


class Swarm(Member):
    def __init__(self, driver: Driver, collective: Collective, cleanup: contextlib.ExitStack) -> None:
        self.seed = secrets.randbits(31)
        self.participants: list[str] = []
        self._engine = driver.engine
        self._driver = driver
        self._trainee = driver.trainee
        self._collective = collective
        self._cleanup = cleanup
        self._process = os.getpid()
        self._joined = True
        self._stopped = False
        self._at_length_since: int | None = None
        self._logged: dict[str, Tensor | float] = {}
        self._metrics: dict[str, float] = {}
        self._engine.figures = self._pulse
        if ending := driver.checkpoints.ending:
            self.participants, self._stopped = ending.participants, ending.stopped
        atexit.register(self.leave)

    def __enter__(self) -> "Swarm":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None:
            self.finish()
        else:
            self.leave()

    @property
    def step(self) -> int:
        """The run's progress: about the mean number of steps a peer behind these weights."""
        return self._driver.step

    @property
    def total_steps(self) -> int:
        """About the sum of the steps of all peers, past ones included."""
        return self._driver.total_steps

    @property
    def done(self) -> bool:
        """Whether the run has reached its length or has been stopped."""
        if self._stopped or self._trainee.census.stopped or not self._joined:
            return True
        if not self._driver.at_length:
            self._at_length_since = None
            return False
        own_steps = self._trainee.progress.own_steps
        if self._at_length_since is None:
            self._at_length_since = own_steps
        overdue = own_steps - self._at_length_since >= MOST_EXTRA_STEPS
        return overdue or not self._driver.marks.behind(self.step, own_steps)

    def digest(self) -> str:
        """A hash of the trainable weights and float buffers. Peers that finished together have the same."""
        return digest(self._trainee.manifest.mixed().values()).hex()

    def batches(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        """Cycle through `loader` until the run is done."""
        while not self.done:
            empty = True
            for batch in loader:
                empty = False
                yield batch
                if self.done:
                    return
            if empty:
                raise UsageError("the loader is empty, or is an iterator that ran out before the run's end")

    def every(self, n: int) -> bool:
        """True once for each multiple of `n` that the run passes, on every peer."""
        marks = self._driver.marks
        marks.skipped_to = max(marks.skipped_to, self._engine.stack.rounds.missed_mark)
        return marks.due(n, self.step, self._trainee.progress.own_steps)

    def log(self, **metrics: Tensor | float) -> None:
        """Show numbers in `status`. Tensors are read later, on another thread."""
        for name, value in metrics.items():
            if not (isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)):
                raise UsageError(f"log: '{name}' must be one number")
            if name not in self._logged and (len(self._logged) >= limits.METRICS or len(name) > 128):
                raise UsageError(
                    f"log: the limit is {limits.METRICS} metrics, with names of up to 128 characters"
                )
            self._logged[name] = value.detach() if isinstance(value, Tensor) else float(value)

    @overload
    def average(self, values: float, weight: float = 1, *, timeout: float | None = None) -> Pooled: ...

    @overload
    def average(self, values: Tensors, weight: float = 1, *, timeout: float | None = None) -> Average: ...

    def average(self, values: Any, weight: float = 1, *, timeout: float | None = None) -> Pooled | Average:
        """The weighted mean over the training peers, all of which must call this. Tensors change in place."""
        if not isinstance(values, numbers.Real):
            return self._collective.pool(values, weight, timeout)
        result = self._collective.pool(torch.tensor(float(values), dtype=torch.float64), weight, timeout)
        pooled = Pooled(result)
        pooled.participants = result.participants
        return pooled

    @contextlib.contextmanager
    def synced(self, timeout: float | None = None) -> Iterator[None]:
        """Inside, all peers hold the same weights. All of them must enter."""
        self._collective.agree(last=False, timeout=timeout)
        yield

    def stop(self) -> None:
        """End the run on every peer."""
        self._stopped = True
        self._driver.publish(stopped=True)

    def finish(self, timeout: float | None = None) -> None:
        """Wait for the others, take the final average with them, and leave."""
        if not self._joined:
            return
        ending = None
        try:
            if self._driver.checkpoints.ending is None:
                ending = self._take_final_average(timeout)
        except BaseException:
            self.leave()
            raise
        self._end(ending, linger=True)

    def leave(self) -> None:
        """Write a checkpoint if there is a `state_dir`, and go without waiting for anyone."""
        if self._joined and self._process == os.getpid():
            try:
                self._end(None, linger=False)
            except PeerError as error:  # it must not hide the exception that we are leaving on
                log.error("%s", error)

    def status(self) -> dict[str, Any]:
        self._read_metrics()
        return super().status()

    def _take_final_average(self, timeout: float | None) -> Ending:
        driver, progress, finished_at = self._driver, self._trainee.progress, self.step
        self._trainee.end_step()
        driver.check_frozen()
        driver.publish(role=DONE)
        self._engine.stand_aside()
        self.participants = self._collective.agree(last=True, timeout=timeout)
        if progress.step > FAR_AHEAD * finished_at + 20:
            log.warning(
                "this peer finished at step %d and the run went on to %d without its data; "
                "give join `steps`, and loop until swarm.done, so that all peers end together",
                finished_at,
                progress.step,
            )
        driver.follow_run()
        # Kept in the checkpoint, so that a finished run reads as finished.
        progress.restart_at(Count(step=self.step, total=self.total_steps))
        log.info("finished at step %d with %s", self.step, listing(self.participants))
        return Ending(self.participants, stopped=self._stopped or self._trainee.census.stopped)

    def _end(self, ending: Ending | None, linger: bool) -> None:
        self._joined = False
        atexit.unregister(self.leave)
        with self._cleanup:
            self._trainee.end_step()
            try:
                if self._driver.checkpoints.ending is None:
                    self._driver.checkpoints.save(ending)
            finally:
                self._engine.close(linger)

    def _read_metrics(self) -> None:
        self._metrics = {name: float(value) for name, value in self._logged.copy().items()}

    def _pulse(self) -> Pulse:
        if self._logged and self._joined:
            self._engine.host.work(self._read_metrics, lambda _: None)  # reading a GPU tensor blocks
        return Pulse(
            step=self.step,
            own_steps=self._trainee.progress.own_steps,
            exchanges=self._trainee.exchanges,
            disagreement=self._trainee.disagreement,
            metrics=self._metrics,
        )
