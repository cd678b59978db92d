"""What the training thread does for the swarm: after each step, and whenever it waits."""

import math
import time
from collections.abc import Callable, Coroutine
from typing import Any

from peer import threads
from peer.engine import Engine
from peer.errors import UsageError
from peer.protocol.partners import Adoption
from peer.text import log
from peer.training.checkpoints import Checkpoints
from peer.training.marks import Marks
from peer.training.schedule import Schedule
from peer.training.stepping import Stepping
from peer.training.trainee import Trainee
from peer.wire.peer_pb2 import Count

CHECK_FROZEN_EVERY = 64
REPEAT_HURRY = 0.03  # then another neighbour is tried
FIRST_NOTICE = 4.0  # seconds of waiting before saying why
LONGEST_SILENCE = 30.0


class Driver:
    def __init__(
        self, engine: Engine, trainee: Trainee, checkpoints: Checkpoints, schedule: Schedule | None
    ) -> None:
        self.engine = engine
        self.trainee = trainee
        self.checkpoints = checkpoints
        self.marks = Marks()
        self.step = 0
        self.total_steps = 0
        self.training = False  # set once `join` has returned
        self.donor: str | None = None
        self.stepping: Stepping | None = None  # none under gossip
        self._schedule = schedule
        self._announced_end = False
        self._restart_counters()

    @property
    def at_length(self) -> bool:
        settings = self.engine.settings
        return self.step >= (settings.steps or math.inf) or self.total_steps >= (
            settings.total_steps or math.inf
        )

    def publish(self, **fields: object) -> None:
        """Tell the swarm. This peer's own view has the change when the call returns."""

        async def publish() -> None:
            self.engine.stack.membership.publish(**fields)
            self.engine.stack.membership.flush()

        threads.wait(publish())

    def before_step(self) -> float:
        """Returns the factor on this step's update."""
        trainee, stepping = self.trainee, self.stepping
        if stepping and not trainee.in_step:
            self._drive(stepping.before_step())
        scale = stepping.update_scale() if stepping else trainee.progress.update_scale(trainee.census.share)
        trainee.before_step(scale)
        return scale

    def after_step(self) -> None:
        trainee = self.trainee
        if not trainee.end_step():
            return  # an optimizer that wraps its parent's step fires the hooks twice
        self.engine.check()
        trainee.count_step()
        if self.stepping:
            self._drive(self.stepping.after_step())
        else:
            self._wait_for_exchange(self.engine.settings.max_local_steps)
        self.catch_up()
        self.follow_run()
        if trainee.progress.own_steps % CHECK_FROZEN_EVERY == 1:
            self.check_frozen()

    def catch_up(self) -> None:
        """Bring in what the network has delivered."""
        if adoption := self.trainee.take_offer(self.checkpoints.keep_before_adopting):
            self._adopted(adoption)
        self.trainee.replica.land()
        self.trainee.run_deferred()
        if self.training and not self.trainee.partners.adopting:
            self.checkpoints.save_if_due()

    def follow_run(self) -> None:
        progress, reached, settings = self.trainee.progress, self.trainee.census.reached, self.engine.settings
        if self.stepping:
            reached = Count()  # a peer that is a few rounds behind takes those steps too
        # Mixing can lower the counters, but what the user sees never goes back.
        self.step = max(self.step, _whole(progress.step))
        self.total_steps = max(self.total_steps, _whole(progress.total))
        if settings.steps and max(self.step, reached.step) >= settings.steps:
            self.step = settings.steps
        if settings.total_steps and reached.total >= settings.total_steps:
            self.total_steps = max(self.total_steps, settings.total_steps)
        if self._schedule:
            self._schedule.move_to(self.step)
        if not self._announced_end and self.at_length:
            self._announced_end = True
            reached = Count(step=self.step, total=self.total_steps)
            self.engine.host.soon(lambda: self.engine.stack.membership.publish(reached=reached))

    def wait(
        self, ready: Callable[[], object], reason: Callable[[], str], deadline: float = math.inf
    ) -> bool:
        """Block until `ready`, which runs on the protocol's thread. False if the deadline comes first."""
        is_ready = False

        def needs_this_thread() -> bool:
            nonlocal is_ready
            is_ready = self.trainee.offer is None and bool(ready())
            return is_ready or self.trainee.wanted

        async def explain() -> str:
            return reason()

        silence = FIRST_NOTICE
        notice_at = time.monotonic() + silence
        while True:
            threads.wait(self.engine.until(needs_this_thread, min(1.0, deadline - time.monotonic())))
            if is_ready:
                return True
            self.catch_up()
            if time.monotonic() >= deadline:
                return False
            if time.monotonic() >= notice_at:
                log.info("waiting for %s", threads.wait(explain()))
                silence = min(1.5 * silence, LONGEST_SILENCE)
                notice_at = time.monotonic() + silence

    def check_frozen(self) -> None:
        for name, weight in self.trainee.manifest.frozen.items():
            if weight.requires_grad:
                raise UsageError(
                    f"'{name}' was frozen at join, so it is not shared: finish and join again to train it"
                )

    def log_differences(self) -> None:
        for difference in self.trainee.differences:
            log.warning("%s; this peer keeps its own", difference)
        self.trainee.differences.clear()

    def _drive(self, work: Coroutine[Any, Any, None]) -> None:
        assert self.stepping is not None
        self.engine.drive(
            work, self.stepping.abandon, give_up=lambda: self.trainee.offer or self.trainee.census.stopped
        )

    def _wait_for_exchange(self, limit: int | None) -> None:
        trainee, gossip = self.trainee, self.trainee.gossip
        while trainee.must_wait(limit):
            self.engine.check()
            gossip.answered.clear()
            if trainee.must_wait(limit):
                gossip.hurried = True
                self.engine.host.soon(trainee.partners.pump)
                gossip.answered.wait(REPEAT_HURRY)

    def _adopted(self, adoption: Adoption) -> None:
        self.donor, self._announced_end = adoption.donor, False
        self._restart_counters()
        if self.stepping:
            self.engine.host.soon(self.stepping.adopted)
        if self.training:
            log.info(
                "took the weights of %s at step %d: %s", adoption.donor, self.step, adoption.reason.value
            )
            self.log_differences()
            self.follow_run()

    def _restart_counters(self) -> None:
        progress = self.trainee.progress
        self.step, self.total_steps = _whole(progress.step), _whole(progress.total)
        self.marks.skipped_to = self.step


def _whole(count: float) -> int:
    return int(count + 1e-6)
