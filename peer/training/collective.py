"""The calls that all of a run's peers make together: pooling values, and agreeing on one model."""

import contextlib
import math
import time
from collections.abc import Iterator

from peer import threads
from peer.errors import PeerTimeoutError
from peer.node import Average, deliver
from peer.tensors.averaging import Bundle, Tensors
from peer.text import listing
from peer.training.driver import Driver
from peer.wire.peer_pb2 import DONE, Attempt


class Collective:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._engine = driver.engine
        self._trainee = driver.trainee
        self._calling = False

    def sits_out(self, attempt: Attempt) -> bool:
        """Whether the others should go on without this peer, which will never make their call."""
        if attempt.last:
            return False
        if self._engine.stack.membership.me.role == DONE:
            return True
        if self._calling or not attempt.mark:
            return False
        missed = max(self._driver.marks.skipped_to, self._engine.stack.rounds.missed_mark)
        return attempt.mark <= missed or (not self._driver.training and self._trainee.partners.adopting)

    def pool(self, tensors: Tensors, weight: float, codec: str, timeout: float | None) -> Average:
        bundle = Bundle(tensors, weight, codec)
        with self._call() as mark:
            if mark is None:
                return Average(tensors, [self._engine.identity.name])
            return deliver(tensors, bundle, threads.wait(self._engine.average(bundle, timeout, mark)))

    def agree(self, last: bool, timeout: float | None) -> list[str]:
        """Give every peer the same weights, and return who is in them."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with self._call() as mark:
            if mark is None and not last:
                return [self._engine.identity.name]
            while True:
                self._wait_until_fit(last, deadline)
                try:
                    if participants := self._average_weights(mark or 0, last, deadline):
                        return participants
                finally:
                    self._engine.host.soon(lambda: self._trainee.partners.hold(False))

    @contextlib.contextmanager
    def _call(self) -> Iterator[int | None]:
        """Yields the call's mark, or None if the others have already made it without this peer."""
        mark = self._driver.marks.mark_of_call(self._trainee.progress.own_steps)

        async def begin() -> bool:
            self._engine.check()
            self._calling = True
            self._pause(True)
            return 0 < mark <= self._engine.stack.rounds.missed_mark

        try:
            yield None if threads.wait(begin()) else mark
        finally:
            self._calling = False
            self._engine.host.soon(lambda: self._pause(False))

    def _pause(self, paused: bool) -> None:
        if self._driver.stepping:
            self._driver.stepping.pause(paused)

    def _wait_until_fit(self, last: bool, deadline: float) -> None:
        """Models that were trained apart, or have blown up, must not go into a mean."""
        census, partners = self._trainee.census, self._trainee.partners

        def fit() -> bool:
            return partners.settled and census.one_training_origin and not (last and census.busy)

        def reason() -> str:
            return (
                f"{listing(census.busy)} to finish"
                if last and census.busy
                else "the peers to agree on one model"
            )

        in_time = self._driver.wait(fit, reason, deadline)
        if in_time and not self._trainee.is_sound():
            self._engine.host.soon(partners.judge_again)
            in_time = self._driver.wait(fit, reason, deadline)
        if not in_time:
            raise PeerTimeoutError(f"timed out waiting for {reason()}")

    def _average_weights(self, mark: int, last: bool, deadline: float) -> list[str] | None:
        """None if this peer has to take another's weights, or give its own, first."""
        engine, trainee = self._engine, self._trainee
        engine.host.soon(lambda: trainee.partners.hold(True))
        # Open exchanges must land at both ends first, or the mean would miss half of each.
        if not self._driver.wait(lambda: trainee.partners.quiet, lambda: "open exchanges to end", deadline):
            raise PeerTimeoutError("timed out waiting for open exchanges to end")
        trainee.replica.land()
        trainee.refresh()
        shared = trainee.manifest.shared()
        tensors = trainee.manifest.mixed()
        # A count of batches is the one integer buffer that has a meaningful mean.
        tensors.update(
            {name: tensor for name, tensor in shared.items() if name.endswith("num_batches_tracked")}
        )
        bundle = Bundle(tensors, engine.settings.weight if trainee.is_sound() else 0.0)
        if last:  # their references make room for the mean
            for edge in trainee.gossip.edges.copy():
                engine.host.work(edge.release, lambda _: None)
        timeout = None if deadline == math.inf else max(deadline - time.monotonic(), 0.0)
        mean = threads.wait(engine.average(bundle, timeout, mark, last, give_up=lambda: trainee.wanted))
        if mean is None:
            return None
        if mean.weight and len(mean.participants) > 1:
            with trainee.replica.lock:
                trainee.intact = False
                bundle.fill(mean.payloads)
                trainee.replica.forget_waiting()
                trainee.intact = True
            trainee.spread()
        return mean.participants
