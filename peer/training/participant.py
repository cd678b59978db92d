"""A process that is one peer of a run."""

import atexit
import contextlib
import numbers
import os
import secrets
from typing import Any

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
from peer.training.swarm import Swarm
from peer.wire.peer_pb2 import DONE, Count, Pulse

MOST_EXTRA_STEPS = 10  # at the end of the run, for `every` to report multiples that the step skipped
FAR_AHEAD = 1.25


class Participant(Member, Swarm):
    def __init__(self, driver: Driver, collective: Collective, cleanup: contextlib.ExitStack) -> None:
        self.seed = secrets.randbits(31)
        self.participants = []
        self._engine = driver.engine
        self.driver = driver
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

    @property
    def step(self) -> int:
        return self.driver.step

    @property
    def total_steps(self) -> int:
        return self.driver.total_steps

    @property
    def over(self) -> bool:
        """Done, whatever the step."""
        return self._stopped or self._trainee.census.stopped or not self._joined

    @property
    def skipped_to(self) -> int:
        """The step up to which the run went without this peer."""
        return max(self.driver.marks.skipped_to, self._engine.stack.rounds.missed_mark)

    @property
    def done(self) -> bool:
        if self.over:
            return True
        if not self.driver.at_length:
            self._at_length_since = None
            return False
        own_steps = self._trainee.progress.own_steps
        if self._at_length_since is None:
            self._at_length_since = own_steps
        overdue = own_steps - self._at_length_since >= MOST_EXTRA_STEPS
        return overdue or not self.driver.marks.behind(self.step, own_steps)

    def digest(self) -> str:
        self._trainee.refresh()
        return digest(self._trainee.manifest.mixed().values()).hex()

    def every(self, n: int) -> bool:
        self.driver.marks.skipped_to = self.skipped_to
        return self.driver.marks.due(n, self.step, self._trainee.progress.own_steps)

    def log(self, **metrics: Tensor | float) -> None:
        for name, value in metrics.items():
            if not (isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)):
                raise UsageError(f"log: '{name}' must be one number")
            if name not in self._logged and (len(self._logged) >= limits.METRICS or len(name) > 128):
                raise UsageError(
                    f"log: the limit is {limits.METRICS} metrics, with names of up to 128 characters"
                )
            self._logged[name] = value.detach() if isinstance(value, Tensor) else float(value)

    def stop(self) -> None:
        self._stopped = True
        self.driver.publish(stopped=True)

    def finish(self, timeout: float | None = None) -> None:
        if not self._joined:
            return
        ending = None
        try:
            if self.driver.checkpoints.ending is None:
                ending = self._take_final_average(timeout)
        except BaseException:
            self.leave()
            raise
        self._end(ending, linger=True)

    def leave(self) -> None:
        if self._joined and self._process == os.getpid():
            try:
                self._end(None, linger=False)
            except PeerError as error:  # it must not hide the exception that we are leaving on
                log.error("%s", error)

    def status(self) -> dict[str, Any]:
        self._read_metrics()
        return super().status()

    def _pool(self, tensors: Tensors, weight: float, codec: str, timeout: float | None) -> Average:
        return self._collective.pool(tensors, weight, codec, timeout)

    def _agree(self, timeout: float | None) -> None:
        self._collective.agree(last=False, timeout=timeout)

    def _take_final_average(self, timeout: float | None) -> Ending:
        driver, progress, finished_at = self.driver, self._trainee.progress, self.step
        self._trainee.end_step()
        driver.check_frozen()
        driver.publish(role=DONE)
        if driver.stepping:
            self._engine.host.soon(driver.stepping.stand_aside)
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
                if self.driver.checkpoints.ending is None:
                    self.driver.checkpoints.save(ending)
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
