"""Collective rounds with no leader.

Each peer tells its neighbours where it stands: its round, the greatest attempt that it knows for that
round, and how its last round ended. In a quiet swarm all propose the same attempt and data flows at once.
A lost link starts a greater attempt among the survivors. If any of them already has the result, it never
enters that attempt and hands the result over instead, so a round cannot end in two ways.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import Any

from peer.errors import PeerError, ProtocolError
from peer.protocol.attempts import NO_RANK, Rank, rank_of, reach, with_members
from peer.protocol.mesh import Mesh
from peer.protocol.overlay import Overlay
from peer.protocol.ports import Link, Payload, Service
from peer.protocol.reduction import Combine, Contribution, Part, Reduction
from peer.text import listing
from peer.wire.peer_pb2 import Attempt, Frame, Outcome, Piece, Standing

AWAIT_RELINK = 10.0  # for a fellow that is live, but reachable only through peers outside the round
KEEP_RESULT = 10.0  # after all neighbours have it, in case a survivor links to us late


@dataclass(frozen=True)
class Mean:
    participants: list[str]
    weight: float
    payloads: list[Payload]
    key: int  # equal on the peers that got this mean, and on no others


@dataclass(eq=False)
class Call:
    source: Contribution
    done: Callable[[Mean | PeerError], None]
    mark: int = 0  # the step that timed this call, if any
    last: bool = False  # pairs only with other last calls, and lets all others go first
    after: int = 0


@dataclass
class _Result:
    reduction: Reduction
    needed_at: float
    handed_to: set[Link] = field(default_factory=set)


class Rounds(Service):
    def __init__(self, mesh: Mesh, overlay: Overlay, combine: Combine, for_algorithm: bool = False) -> None:
        """An algorithm's series runs beside the user's, and pairs its calls by mark instead of by order."""
        # Says whether this peer will never make the call behind an attempt. It then only relays.
        self.sits_out: Callable[[Attempt], bool] = lambda attempt: False
        self.missed_mark = 0  # the highest mark of a call that went on without this peer
        self._mesh = mesh
        self._overlay = overlay
        self._combine = combine
        self._pairs_by_mark = for_algorithm
        self._prefix = "algorithm_" if for_algorithm else ""
        self._round = 0
        self._attempt: Attempt | None = None
        self._adopted_at = 0.0
        self._dropped: set[int] = set()
        self._rank = NO_RANK
        self._reduction: Reduction | None = None  # of the attempt, if we are in it
        self._entered: dict[int, tuple[Reduction, Call | None]] = {}
        self._call: Call | None = None
        self._owed_failure = ""
        self._outcome: Outcome | None = None
        self._result: _Result | None = None
        self._standings: dict[int, tuple[Standing, Rank]] = {}
        self._early: dict[int, list[Part]] = {}  # pieces that outran their attempt
        mesh.add(self)

    def handlers(self) -> dict[str, Callable[[Link, Any, Payload], None]]:
        return {f"{self._prefix}standing": self._on_standing, f"{self._prefix}piece": self._on_piece}

    @property
    def round(self) -> int:
        return self._round

    @property
    def open_mark(self) -> int:
        """The mark of the attempt that waits for this peer's call; -1 if none does. For any thread."""
        reduction = self._reduction
        return reduction.attempt.mark if reduction and not reduction.entered else -1

    @property
    def owes_result(self) -> bool:
        """Whether a neighbour may still need the last result from us."""
        outcome = self._outcome
        return outcome is not None and any(
            standing.round == outcome.round
            and (self._result is None or self._took_part(remote, self._result))
            for remote, (standing, _) in self._standings.items()
        )

    def call(self, call: Call) -> None:
        if self._call is not None:
            call.done(PeerError("another collective call is still open on this peer"))
        elif self._owed_failure:
            failure, self._owed_failure = self._owed_failure, ""
            call.done(PeerError(failure))
        else:
            self._call = call
            self.reconsider()

    def withdraw(self, call: Call) -> None:
        """Take back an unfinished call. The others wait for this peer's next one."""
        if self._call is call:
            self._call = None
            if self._attempt is not None and any(entrant is call for _, entrant in self._entered.values()):
                self._adopt(Attempt(number=self._attempt.number + 1))
                self.reconsider()

    def reconsider(self) -> None:
        while not self._mesh.closed and (self._follow_neighbours() or self._propose() or self._enter()):
            pass
        self._hand_over_result()

    def link_up(self, link: Link) -> None:
        link.send(self._standing())

    def link_down(self, link: Link) -> None:
        self._standings.pop(link.remote, None)
        self._early.pop(link.remote, None)
        if self._reduction and link.remote in self._reduction.partners:
            self._reduction.abandon()
            self._mesh.host.later(0.0, self.reconsider)  # once the lost link is out of the member table

    def view_changed(self) -> None:
        if self._attempt is not None and (self._reduction is None or self._dropped):
            self._mesh.host.later(0.0, self.reconsider)

    def beat(self) -> None:
        self.view_changed()
        if self._result is not None:
            if self.owes_result:
                self._result.needed_at = self._mesh.host.now()
            elif self._mesh.host.now() - self._result.needed_at > KEEP_RESULT:
                self._outcome = self._result = None
                self._announce()

    def needs(self, remote: int) -> bool:
        return self.owes_result or (self._reduction is not None and remote in self._reduction.partners)

    def _standing(self) -> Frame:
        standing = Standing(round=self._round, attempt=self._attempt, outcome=self._outcome)
        return Frame(algorithm_standing=standing) if self._prefix else Frame(standing=standing)

    def _frame(self, piece: Piece) -> Frame:
        return Frame(algorithm_piece=piece) if self._prefix else Frame(piece=piece)

    def _announce(self) -> None:
        frame = self._standing()
        for link in self._mesh.links.values():
            link.send(frame)

    def _on_standing(self, link: Link, standing: Standing, _: Payload) -> None:
        attempt = standing.attempt
        size = len(attempt.members)
        if len(attempt.names) != size or len(attempt.edges) % 2 or any(end >= size for end in attempt.edges):
            raise ProtocolError("it proposed a malformed round")
        rank = rank_of(standing.round, attempt) if standing.HasField("attempt") else NO_RANK
        self._standings[link.remote] = (standing, rank)
        self.reconsider()

    def _on_piece(self, link: Link, piece: Piece, payload: Payload) -> None:
        if self._reduction and piece.attempt == self._reduction.key:
            if piece.final:
                self._result = None  # every member has moved on from it
            self._reduction.receive(link, piece, payload)
        elif piece.attempt in self._entered:
            self._entered[piece.attempt][0].receive(link, piece, payload)
        elif not piece.final:
            early = self._early.setdefault(link.remote, [])
            if early and early[0][0].attempt != piece.attempt:
                early.clear()
            early.append((piece, payload))

    def _ahead(self) -> dict[int, Standing]:
        return {
            remote: standing
            for remote, (standing, _) in self._standings.items()
            if standing.round > self._round
        }

    def _endings(self) -> list[Outcome]:
        """How neighbours ended this round, where that concerns us."""
        ended = [(r, s.outcome) for r, s in self._ahead().items() if s.outcome.round == self._round]
        return [outcome for remote, outcome in ended if self._may_accept(remote, outcome)]

    def _may_accept(self, remote: int, outcome: Outcome) -> bool:
        if outcome.failure:
            return self._reduction is not None and remote in self._reduction.attempt.members
        # Once our data is in a later attempt without that peer, others may end on that one.
        since = dropwhile(lambda key: key != outcome.attempt, self._entered)
        return outcome.attempt in self._entered and all(
            remote in self._entered[key][0].attempt.members for key in since
        )

    def _follow_neighbours(self) -> bool:
        """Take one step towards where the neighbours stand; false when there is none to take."""
        endings = self._endings()
        for outcome in endings:
            if outcome.failure:
                self._fail(outcome.failure)
                return True
            if (reduction := self._entered[outcome.attempt][0]).complete:
                self._finish(reduction)
                return True
        level = {remote: pair for remote, pair in self._standings.items() if pair[0].round == self._round}
        if level and (best := max(level.values(), key=lambda pair: pair[1]))[1] > self._rank:
            self._adopt(best[0].attempt)
            return True
        # A round that has our data, or that fellow members are still in, is seen through.
        wanted = self._reduction and not level.keys().isdisjoint(self._reduction.attempt.members)
        if (ahead := self._ahead()) and not (endings or wanted or (self._entered and self._call)):
            self._advance(max(standing.round for standing in ahead.values()))
            return True
        return False

    def _propose(self) -> bool:
        attempt, call = self._attempt, self._call
        if attempt is None or not attempt.members or (self._reduction and call and attempt.last > call.last):
            if call is None:
                return False
            proposal = Attempt(
                mark=call.mark,
                last=call.last,
                after=call.after,
                pieces=call.source.pieces,
                signature=call.source.signature,
                description=call.source.description,
            )
        elif self._is_unsound(attempt):
            proposal = Attempt()
            proposal.CopyFrom(attempt)
        elif self._reduction is None and self._mesh.membership.members.keys().isdisjoint(attempt.members):
            self._advance(self._round + 1)  # it was open without us, and all of its members are gone
            return True
        else:
            return False
        proposal.number = attempt.number + 1 if attempt else 0
        proposal.past[:] = sorted({*(attempt.past if attempt else ()), *self._past()})
        self._adopt(with_members(proposal, self._mesh.membership, self._overlay))
        return True

    def _past(self) -> set[int]:
        """Neighbours that have moved on with no result for us."""
        endings = self._endings()
        return {remote for remote, standing in self._ahead().items() if standing.outcome not in endings}

    def _is_unsound(self, attempt: Attempt) -> bool:
        """Whether an attempt cannot end, or leaves out a peer that may hold the result of an earlier one."""
        if (reduction := self._reduction) and (
            reduction.abandoned
            or not reduction.partners <= self._mesh.links.keys()
            or not self._past().isdisjoint(attempt.members)
        ):
            return True
        left_out, membership = self._left_out(), self._mesh.membership
        return bool(left_out) and not left_out.isdisjoint(reach(membership, membership.linked_to, attempt))

    def _left_out(self) -> set[int]:
        """Live peers that are not in this attempt, but in an earlier one that has our data."""
        return {peer for peer in self._dropped if peer in self._mesh.membership.members}

    def _adopt(self, attempt: Attempt) -> None:
        if self._reduction:
            self._reduction.abandon()
        self._attempt, self._rank, self._reduction = attempt, rank_of(self._round, attempt), None
        self._adopted_at = self._mesh.host.now()
        fellows = {peer for reduction, _ in self._entered.values() for peer in reduction.attempt.members}
        self._dropped = fellows - {*attempt.members, *attempt.past}
        self._mesh.membership.flush()  # whoever gets the attempt must already know its members
        self._announce()
        if self._mesh.id not in attempt.members:
            self.missed_mark = max(self.missed_mark, attempt.mark)
            return
        key = self._rank[2]
        self._reduction = Reduction(
            self._mesh, attempt, key, self._combine, self._frame, lambda why: self._ended(key, why)
        )
        for remote, early in list(self._early.items()):
            if early and early[0][0].attempt == key:
                for part in self._early.pop(remote):
                    self._reduction.receive(self._mesh.links[remote], *part)

    def _enter(self) -> bool:
        reduction, call = self._reduction, self._call
        if reduction is None or reduction.entered or self._endings():
            return False
        attempt = reduction.attempt
        if left_out := self._left_out():
            if self._mesh.host.now() - self._adopted_at < AWAIT_RELINK:
                return False
            # Going on could give two live peers different results.
            names = listing(map(self._mesh.membership.name_of, left_out))
            self._fail(f"lost the link to {names} in mid-round, and cannot make another, though it is live")
            return True
        if call and self._pairs_by_mark and call.mark < attempt.mark:
            self._call = None
            call.done(PeerError("the others are in a later round"))
            return True
        if call is None and not self.sits_out(attempt):
            return False
        if call is None or call.last != attempt.last or (self._pairs_by_mark and call.mark != attempt.mark):
            call, self.missed_mark = None, max(self.missed_mark, attempt.mark)
        elif call.source.signature != attempt.signature:
            self._fail(
                f"peers called average with different tensors: '{self._mesh.membership.me.name}' has "
                f"{call.source.description}, another has {attempt.description}"
            )
            return True
        self._entered[reduction.key] = (reduction, call)
        reduction.enter(call.source if call else None)
        return True

    def _ended(self, key: int, failure: str) -> None:
        if self._reduction and key == self._reduction.key:
            if failure:
                self._fail(failure)
            elif not self._reduction.abandoned:
                self._finish(self._reduction)
        self.reconsider()

    def _finish(self, reduction: Reduction) -> None:
        _, entrant = self._entered.pop(reduction.key)
        if reduction is self._reduction:
            self._reduction = None  # not abandoned: its last pieces still have to leave
        self._outcome = Outcome(round=self._round, attempt=reduction.key)
        self._result = _Result(reduction, self._mesh.host.now())
        self._advance(self._round + 1)
        if entrant is not None and entrant is self._call:
            self._call = None
            first = reduction.means[0][0]
            names = [name for at, name in enumerate(reduction.attempt.names) if at not in first.absent]
            payloads = [reduction.means[index][1] for index in range(reduction.attempt.pieces)]
            entrant.done(Mean(sorted(names), first.weight, payloads, reduction.key))

    def _fail(self, failure: str) -> None:
        call, attempt = self._call, self._attempt or Attempt()
        self._outcome, self._result = Outcome(round=self._round, failure=failure), None
        self._advance(self._round + 1)
        if call is not None and call.last == attempt.last:
            self._call = None
            call.done(PeerError(failure))
        elif call is None and not (self._pairs_by_mark or self.sits_out(attempt)):
            self._owed_failure = failure  # our call for this round is yet to come

    def _advance(self, round_: int) -> None:
        if self._reduction:
            self._reduction.abandon()
        self._round, self._attempt, self._rank, self._reduction = round_, None, NO_RANK, None
        self._entered = {}
        self._announce()

    @staticmethod
    def _took_part(remote: int, result: _Result) -> bool:
        return remote in result.reduction.attempt.members

    def _hand_over_result(self) -> None:
        """Send the result to each neighbour that gave up the attempt which produced it."""
        outcome, result = self._outcome, self._result
        if outcome is None or result is None:
            return
        for remote, (standing, rank) in self._standings.items():
            link = self._mesh.links[remote]
            stranded = standing.round == outcome.round and self._took_part(remote, result)
            if (
                stranded
                and rank > rank_of(outcome.round, result.reduction.attempt)
                and link not in result.handed_to
            ):
                result.handed_to.add(link)
                link.stream(
                    (self._frame(piece), payload) for piece, payload in result.reduction.means.values()
                )
