"""A model and its optimizer, as the protocol sees them: to be summarised, mixed, copied or replaced."""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from peer import limits
from peer.algorithms.base import Algorithm
from peer.algorithms.gossip import Gossip
from peer.algorithms.pacing import Policy
from peer.algorithms.progress import Progress
from peer.errors import PeerError, ProtocolError
from peer.protocol.census import Census
from peer.protocol.lineage import Reason, absurd
from peer.protocol.partners import Adoption, Partners
from peer.protocol.stack import Stack
from peer.tensors.heading import Heading
from peer.tensors.raw import digest, peak, real
from peer.tensors.replica import Replica
from peer.text import listing, log
from peer.training import abridging, moments
from peer.training.state import MALFORMED, State
from peer.wire.peer_pb2 import Count, Summary

STATE_PER_WEIGHT = 256  # model-sized tensors in the hungriest optimizer: L-BFGS keeps 200
MOST_PARTNERS_REMEMBERED = 256
SLOW_SECONDS, SLOW_STEPS = 5.0, 50  # a state that would take longer than both to send is abridged


class Trainee:
    def __init__(
        self,
        replica: Replica,
        optimizer: Optimizer,
        policy: Policy,
        clock: Callable[[], float],
        work_clock: Callable[[], float],
        settings: Mapping[str, str],
        algorithm: Algorithm | None = None,
        optimized: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.manifest = manifest = replica.manifest
        self.algorithm = algorithm  # none for gossip
        self.replica = replica
        self.progress = Progress(clock)
        self._optimized = optimized or manifest.weights  # the tensors that the optimizer knows
        heading = Heading(replica, optimizer, self._optimized)
        self.gossip = Gossip(replica, heading, self.progress, policy, work_clock)
        self.gossip.on_mixed = self.note_exchange
        # Peers that begin from the same weights share an origin, and need no transfer.
        self.origin = digest(manifest.shared().values())
        self.newcomer = True
        self.begun = False
        self.exchanges = 0
        self.disagreement: float | None = None  # RMS difference from a neighbour, at the last exchange
        self.heard_peak = 0.0  # the neighbours' largest weight, under a lockstep algorithm
        self.intact = True  # false while the state is half replaced
        self.offer: tuple[Adoption, Callable[[], None]] | None = None
        self.trained_seconds = 0.0  # since this peer last took another's weights
        self.shared_seconds = 0.0  # how much of that had been trained at the last exchange
        self.differences: list[str] = []  # from the settings of states that were loaded; to be logged
        self.optimizer = optimizer
        self._scale = moments.UpdateScale(optimizer)
        self._settings = {
            **settings,
            "optimizer": moments.kind(optimizer),
            **moments.hyperparameters(optimizer),
        }
        self._differences_told: set[str] = set()
        self._clock = clock
        self._stepped_at: float | None = None
        self._shared_with: dict[str, float] = {}
        self.in_step = False
        self._deferred: list[Callable[[], None]] = []
        self._snapshot: Callable[[], Any] = lambda: None

    def attach(self, stack: Stack) -> None:
        self._host = stack.mesh.host
        self._membership = stack.membership
        self.census = Census(stack.mesh)
        self.partners = Partners(stack.mesh, stack.overlay, self, self.gossip, stack.heartbeats.round_trip)

    # On the training thread.

    def before_step(self, scale: float) -> None:
        with self.replica.lock:
            self.in_step = True
        self._scale.apply(scale)
        self.gossip.heading.note_rates()

    def end_step(self) -> bool:
        """Close a step, even one that raised. False if none was open."""
        self._scale.undo()
        with self.replica.lock:
            was_open, self.in_step = self.in_step, False
        self.run_deferred()
        return was_open

    def run_deferred(self) -> None:
        while self._deferred and not self.in_step:
            self._deferred.pop(0)()

    @property
    def wanted(self) -> bool:
        """Whether something waits for the training thread."""
        return self.offer is not None or bool(self._deferred and not self.in_step)

    # A model on several ranks overrides these.

    @property
    def readable(self) -> bool:
        """Whether this thread can read the whole state now."""
        return True

    def refresh(self) -> None:
        """Call before reading the manifest's tensors."""

    def spread(self) -> None:
        """Call after writing them."""

    def _export_moments(self) -> dict[str, Any]:
        return moments.export(self.optimizer, self._optimized)

    def _restore_moments(self, whole: Mapping[str, Any]) -> None:
        moments.restore(self.optimizer, self._optimized, whole)

    def groups(self) -> dict[str, dict[str, Any]]:
        """Each weight's group in the optimizer."""
        return moments.groups(self.optimizer, self._optimized)

    def count_step(self) -> None:
        now = self._clock()
        self.trained_seconds += now - (self._stepped_at or now)
        self._stepped_at, self.newcomer = now, False
        self.progress.advance(self.census.kin)
        self.gossip.stepped()
        if self.gossip.starved and self.gossip.has_turn():
            self.gossip.starved = False
            self._host.soon(self.partners.pump)

    def must_wait(self, max_local_steps: int | None) -> bool:
        """Whether so many steps have passed without an exchange, while there is a neighbour to wait for."""
        overdue = self.progress.own_steps - self.gossip.answered_at_step >= (max_local_steps or math.inf)
        return overdue and bool(self.partners.live_edges) and not (self.offer or self.census.stopped)

    def take_offer(self, before: Callable[[Adoption, float], bool]) -> Adoption | None:
        """Adopt the downloaded state, if any. `before` gets the seconds of work at stake, and may veto."""
        if self.offer is None:
            return None
        (adoption, then), self.offer = self.offer, None
        try:
            state = State.unpack(adoption.state)
            abridging.fill_out(state, self.manifest.weights)
            self._check(state, beside=adoption.summary.peak)
            if not before(adoption, self._seconds_at_stake(adoption)):
                return None
            self.restore(state, source=adoption.donor)
            self.progress.restart_at(adoption.end.count)
            self.newcomer = self.newcomer and adoption.end.newcomer
            self.begun = self.begun or adoption.end.begun
            self.trained_seconds = self.shared_seconds = 0.0
            self._stepped_at, self._shared_with = None, {}
            self._host.soon(lambda: self._membership.publish(origin=self.origin, reached=None))
            return adoption
        except PeerError as error:
            log.warning("did not take the state of %s: %s", adoption.donor, error)
            return None
        finally:
            self._host.soon(then)

    def capture(
        self, extra: Mapping[str, object] = {}, model_only: bool = False, abridged: bool = False
    ) -> memoryview:
        """A copy of the whole state. No step may be open."""
        with self.replica.lock:
            self.refresh()
            shared = self.manifest.shared()
            state = State({f"model/{name}": real(tensor) for name, tensor in shared.items()})
            state.facts.update(origin=self.origin.hex(), step=self.progress.step, total=self.progress.total)
            state.facts.update(settings=self._settings, names=self.manifest.names)
            if abridged:
                abridging.abridge(state, self.manifest.weights, self._export_moments())
            elif not model_only:
                state.put("optimizer", self._export_moments())
                state.put("algorithm", self.algorithm.state_dict() if self.algorithm else {})
            for key, value in extra.items():
                state.put(key, value)
            packed = state.pack()
            copies = State.unpack(packed).tensors
            for name in shared:
                self.replica.add_waiting(name, copies[f"model/{name}"])
        return packed

    def restore(self, state: State, source: str) -> None:
        self._check(state, beside=math.inf)
        theirs = state.facts["settings"]
        for name, value in self._settings.items():
            difference = f"{name} is {value} here and {theirs.get(name)} in {source}"
            if theirs.get(name, value) != value and difference not in self._differences_told:
                self._differences_told.add(difference)
                self.differences.append(difference)
        fitting = theirs.get("optimizer") == self._settings["optimizer"]
        with self.replica.lock:
            self.intact, self._snapshot = False, lambda: None
            self.gossip.start = None
            self.replica.forget_waiting()
            for name, tensor in self.manifest.shared().items():
                real(tensor).copy_(state.tensors[f"model/{name}"])
            self.spread()
            self._restore_moments(state.get("optimizer") if fitting else {})
            if self.algorithm:
                same = (
                    theirs.get("algorithm") == self._settings.get("algorithm") and "algorithm" in state.facts
                )
                self.algorithm.load_state_dict(state.get("algorithm") if same else {})
            self.origin = bytes.fromhex(state.facts["origin"])
            self.progress.restart_at(Count(step=state.facts["step"], total=state.facts["total"]))
            self.intact = True

    def is_sound(self, largest: float | None = None) -> bool:
        """Whether the weights are finite, and of a size with the neighbours'."""
        beside = max((edge.their_peak for edge in self.gossip.edges.copy()), default=math.inf)
        return not absurd(self.replica.peak() if largest is None else largest, max(beside, self.heard_peak))

    # On the protocol's thread, or as its work.

    def holds_run_state(self, all_linked: bool) -> bool:
        """Whether a peer that has met others has the weights that the run will go on from."""
        census = self.census
        if not self.partners.settled:
            return False
        if census.under_way:
            return census.kin_under_way or self.progress.total > 0
        return census.one_origin and all_linked and self.partners.all_open

    def awaited(self, all_linked: bool) -> str | None:
        """What keeps a run's first peers from their first step. One that stepped would leave others late."""
        if not self.newcomer:
            return None
        if self.census.joining:
            return f"{listing(self.census.joining)} to start"
        return None if all_linked and self.partners.settled else "its neighbours to answer"

    def position(self) -> Summary:
        progress = self.progress
        return Summary(
            origin=self.origin,
            count=progress.count(),
            speed=progress.speed,
            newcomer=self.newcomer,
            begun=self.begun,
        )

    def summarise(self) -> Summary:
        self.gossip.note_start()
        summary = self.position()
        summary.peak = self.gossip.sound_peak = self.replica.peak()
        summary.sketch.extend(self.replica.sketch())
        return summary

    def snapshot(self, then: Callable[[memoryview | None], None]) -> None:
        def take() -> None:
            # Joiners that overlap share one copy, so a donor never holds two.
            array = self._snapshot()
            if array is None and self.offer is None and self.readable and self.is_sound():
                array = self.capture(abridged=self._is_too_slow_to_send()).obj
                self._snapshot = weakref.ref(array)
            self._host.soon(lambda: then(None if array is None else memoryview(array)))

        self._between_steps(take)

    def _is_too_slow_to_send(self) -> bool:
        """Only gossip can take in a peer whose state is a little off, and only it measures the links."""
        rate = self.gossip.link_rate
        if self.algorithm or not rate or self.progress.paused:
            return False
        seconds = (1 + moments.per_weight(self.optimizer)) * self.replica.size * 4 / rate
        return seconds > SLOW_SECONDS and seconds * self.progress.speed > SLOW_STEPS

    def export(self, then: Callable[[Iterator[memoryview] | str], None]) -> None:
        """Call back with the model as packed states, or with the reason why not."""

        def take() -> None:
            states: Iterator[memoryview] | str = "its weights have blown up, or it is leaving"
            if self.readable and self.is_sound():
                # Frozen weights do not change, so each is copied only as it leaves.
                frozen = (
                    State({f"model/{name}": real(w)}).pack() for name, w in self.manifest.frozen.items()
                )
                states = chain([self.capture(model_only=True)], frozen)
            self._host.soon(lambda: then(states))

        self._between_steps(take)

    def _between_steps(self, job: Callable[[], None]) -> None:
        def now_or_later() -> None:
            with self.replica.lock:
                if self.in_step or not self.readable:
                    self._deferred.append(job)
                else:
                    job()

        self._host.work(now_or_later, lambda _: None)

    def reserve(self, size: int) -> memoryview:
        model_bytes = sum(tensor.numel() for tensor in self.manifest.shared().values()) * 8
        if not 0 < size <= STATE_PER_WEIGHT * model_bytes + limits.PAYLOAD_BYTES:
            raise ProtocolError(f"it announced a state of {size} bytes, which is too large for this model")
        return np.empty(size, np.uint8).data

    def adopt(self, adoption: Adoption, then: Callable[[], None]) -> None:
        self.offer = (adoption, then)
        self.gossip.answered.set()

    def _check(self, state: State, beside: float) -> None:
        try:
            for name, tensor in self.manifest.shared().items():
                theirs, own = state.tensors[f"model/{name}"], real(tensor)
                if (theirs.shape, theirs.dtype) != (own.shape, own.dtype):
                    raise ValueError(f"{name} does not fit")
                if name in self.manifest.weights and absurd(peak(theirs), beside):
                    raise PeerError(f"its {name} has blown up")
            bytes.fromhex(state.facts["origin"])
            Count(step=state.facts["step"], total=state.facts["total"])
            if not isinstance(state.facts["settings"], dict) or "optimizer" not in state.facts:
                raise ValueError("its settings or moments are missing")
        except MALFORMED as error:
            raise PeerError(f"the state is malformed: {error!r}") from None

    def note_exchange(self, name: str, disagreement: float | None) -> None:
        self.exchanges += 1
        if disagreement is not None:
            self.disagreement = disagreement
        self.shared_seconds = self._shared_with[name] = self.trained_seconds
        if len(self._shared_with) > MOST_PARTNERS_REMEMBERED:
            self._shared_with = dict(list(self._shared_with.items())[1:])

    def _seconds_at_stake(self, adoption: Adoption) -> float:
        if adoption.reason is Reason.BROKEN:
            return 0.0
        if adoption.reason is Reason.BEHIND:
            return self.trained_seconds - self._shared_with.get(adoption.donor, self.shared_seconds)
        return self.trained_seconds
