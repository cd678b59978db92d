"""Runs a `GlobalAlgorithm`, on a series of `average` rounds of its own.

A round has up to three calls, each with its mark. The first carries the offers. If their versions differ,
the second compares the peers' lineages, and the third averages the state that they should have in common.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean

from google.protobuf.message import DecodeError

from peer.algorithms.everyone import Common, GlobalAlgorithm, Offer, Outcome
from peer.errors import PeerError
from peer.neighbourhood import Wait, call
from peer.protocol.lineage import loses, obstacle
from peer.protocol.partners import JUDGE_AGAIN_AFTER
from peer.protocol.ports import Service
from peer.protocol.reduction import Contribution
from peer.protocol.rounds import Call, Mean, Rounds
from peer.protocol.stack import Stack
from peer.tensors.averaging import Bundle, combine
from peer.tensors.gathering import Gathering
from peer.tensors.raw import peak
from peer.training.seat import TraineeSeat
from peer.training.trainee import Trainee
from peer.wire.peer_pb2 import TRAINING, Attempt, Count, Note, Summary

CALLS = 3


@dataclass
class _Pending:
    """A call that is under way. Only the protocol's thread touches it."""

    ended: bool = False
    result: Mean | PeerError | None = None
    waiter: Callable[[object], None] = field(default=lambda _: None)

    def end(self, result: Mean | PeerError | None) -> None:
        if not self.ended:
            self.ended, self.result = True, result
            self.waiter(result)

    def wait(self, answer: Callable[[object], None]) -> None:
        self.waiter = answer
        if self.ended:
            answer(self.result)


class GlobalRounds(Service):
    def __init__(self, trainee: Trainee, algorithm: GlobalAlgorithm, stack: Stack) -> None:
        self.algorithm, algorithm.everyone = algorithm, self
        self._trainee = trainee
        self._stack = stack
        self._host = stack.mesh.host
        self._seat = TraineeSeat(trainee)
        self._rounds = Rounds(stack.mesh, stack.overlay, combine, for_algorithm=True)
        self._rounds.sits_out = self._sits_out
        self._call: Call | None = None
        self._pending = _Pending()
        self._begun: tuple[int, Offer, Gathering, Count] | None = None
        self._mark = -1  # of the latest call that this peer made, or let pass
        self._follows_up = False
        self._paused_in: int | None = None
        self._aside_until = 0.0
        self._closes_at = (-1, math.inf)  # a mark, and the end of its grace
        stack.mesh.add(self)

    # For the driver.

    async def before_step(self) -> None:
        await self.algorithm.before_step(self._seat)

    async def after_step(self) -> None:
        self.algorithm.steps += 1
        await self.algorithm.after_step(self._seat)

    def update_scale(self) -> float:
        return 0.0 if self.algorithm.replaces_update else 1.0

    def pause(self, paused: bool) -> None:
        self._paused_in = self._stack.rounds.round if paused else None
        self._rounds.reconsider()

    def abandon(self) -> None:
        self._pending.end(None)
        self._follows_up = False
        if self._call:
            self._rounds.withdraw(self._call)
        self._call = None

    def adopted(self) -> None:
        self.abandon()
        self._mark, self._aside_until = -1, 0.0

    def stand_aside(self) -> None:
        self._rounds.reconsider()

    def beat(self) -> None:
        self._rounds.reconsider()

    # For the algorithm.

    @property
    def waiting_in(self) -> int:
        mark = self._rounds.open_mark
        return mark // CALLS if mark % CALLS == 0 else -1

    async def begin(self, number: int, offer: Offer) -> None:
        trainee, self._begun = self._trainee, None
        largest = trainee.replica.peak()
        sound = trainee.is_sound(largest) and math.isfinite(peak(offer.values) + peak(offer.exact))
        if not sound or self._is_aside():
            await call(lambda: self._let_pass(CALLS * number, sound))
            return
        note = Note(version=offer.version, count=trainee.progress.count(), peak=largest)
        bundle = Bundle([offer.values], offer.weight, offer.codec, exact=[offer.exact])
        gathering = Gathering(self._stack.mesh.id, note.SerializeToString(), offer.rows, bundle)
        self._begun = (CALLS * number, offer, gathering, note.count)
        await call(lambda: self._start(CALLS * number, gathering))

    async def end(self, common: Common) -> Outcome | None:
        if self._begun is None:
            return None
        (mark, offer, gathering, count), self._begun = self._begun, None
        try:
            if (mean := await self._result()) is None:
                return None
            packed, rows = gathering.fill(mean.payloads)
            notes, participants, averaged = (
                [Note.FromString(note) for note in packed],
                mean.participants,
                None,
            )
            if len({note.version for note in notes}) > 1:
                if not await self._are_kin(mark + 1):
                    return None
                bundle = Bundle(averaged := common(), offer.weight)
                if (mean := await self._make(mark + 2, bundle)) is None:
                    return None
                bundle.fill(mean.payloads)
        except DecodeError:
            raise PeerError("a peer sent a malformed note") from None
        finally:
            self._host.soon(self._stop_following_up)
        self._take_note(notes, count, participants)
        return Outcome(mean.key.to_bytes(8, "big"), offer.values, offer.exact, rows, averaged)

    async def _are_kin(self, mark: int) -> bool:
        """Whether the models may be averaged. If not, the losers stay away until they have adopted."""
        own = self._trainee.summarise()
        gathering = Gathering(self._stack.mesh.id, own.SerializeToString(), b"", Bundle([]))
        if (mean := await self._make(mark, gathering)) is None:
            return False
        summaries = [Summary.FromString(summary) for summary in gathering.fill(mean.payloads)[0]]
        if not any(obstacle(summaries[0], other) for other in summaries):
            return True
        if any((reason := obstacle(own, other)) and loses(own, other, reason) for other in summaries):
            self._aside_until = self._host.now() + JUDGE_AGAIN_AFTER
            await call(self._trainee.partners.judge_again)
        return False

    def _take_note(self, notes: list[Note], own: Count, participants: list[str]) -> None:
        trainee = self._trainee
        mean = Count(step=fmean(note.count.step for note in notes), total=fmean(n.count.total for n in notes))
        trainee.progress.mix(own, mean, 1.0)
        trainee.heard_peak = max(note.peak for note in notes)
        for name in participants:
            if name != self._stack.membership.me.name:
                trainee.note_exchange(name, None)

    async def _make(self, mark: int, source: Contribution) -> Mean | None:
        await call(lambda: self._start(mark, source))
        return await self._result()

    async def _result(self) -> Mean | None:
        # A call that fails is one that this peer missed: its version then says so in the next.
        result = await Wait(lambda answer: self._pending.wait(answer))
        return result if isinstance(result, Mean) else None

    # On the protocol's thread.

    def _start(self, mark: int, source: Contribution) -> None:
        self.abandon()
        self._mark, self._follows_up, self._pending = mark, True, _Pending()
        self._call = Call(source, self._pending.end, mark, after=self._stack.rounds.round)
        self._rounds.call(self._call)

    def _stop_following_up(self) -> None:
        self._follows_up = False
        self._rounds.reconsider()

    def _let_pass(self, mark: int, sound: bool) -> None:
        self._mark, partners = mark, self._trainee.partners
        if not sound and not partners.losing and partners.settled:
            partners.judge_again()
        self._rounds.reconsider()

    def _is_aside(self) -> bool:
        return self._trainee.partners.losing or self._host.now() < self._aside_until

    def _sits_out(self, attempt: Attempt) -> bool:
        if self._stack.membership.me.role != TRAINING or self._is_aside() or attempt.mark <= self._mark:
            return True
        if self._paused_in is not None and self._paused_in >= attempt.after:
            return True  # it waits in a call of the user's that the others have yet to make
        if attempt.mark % CALLS:
            return not (self._follows_up and attempt.mark // CALLS == self._mark // CALLS)
        if (grace := self.algorithm.grace) and self._closes_at[0] != attempt.mark:
            self._closes_at = (attempt.mark, self._host.now() + grace)
            self._host.later(grace, self._rounds.reconsider)
        return self._closes_at[0] == attempt.mark and self._host.now() >= self._closes_at[1] - 1e-3
