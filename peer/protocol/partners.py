"""A training peer's edges: it greets each neighbour, then mixes with it, adopts its state, or waits.

An edge has a generation, and each end sends one greeting a generation. The greater generation wins.
"""

import math
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Protocol

from peer.protocol.edge import Edge, Mixer, Settled
from peer.protocol.lineage import CLOSE_TOTALS, Reason, loses, obstacle
from peer.protocol.mesh import Mesh
from peer.protocol.overlay import Overlay
from peer.protocol.ports import Alarm, Link, Payload, Service
from peer.protocol.transfer import Donor, Transfers
from peer.wire.peer_pb2 import EdgeGone, Frame, Greeting, Half, Summary

CLOSE_UNWANTED_AFTER = 2.0  # views differ for a moment after each change; a blip keeps its reference
JUDGE_AGAIN_AFTER = 5.0
MOST_DORMANT = 8  # edges to lost peers, kept so that a cut exchange can be finished
FORGET_DORMANT_AFTER = 600.0
GATHER_OFFERS = 0.05  # hearing from a few donors first spreads the load and saves second downloads
RECENT = 60.0
LONGEST_ADOPTION_PAUSE = 4.0


@dataclass(frozen=True)
class Adoption:
    donor: str
    reason: Reason
    summary: Summary  # from the donor's greeting
    end: Summary  # where the donor was when the download ended
    state: memoryview


class Learner(Donor, Protocol):
    def summarise(self) -> Summary:
        """Runs as host work."""

    def adopt(self, adoption: Adoption, then: Callable[[], None]) -> None:
        """Replace the whole state, or decline to, and call back on the protocol's thread."""


class Pairwise(Protocol):
    """An algorithm that mixes with one neighbour at a time."""

    hurried: bool  # the trainer is waiting for an exchange

    def open(self, name: str, seed: bytes, round_trip: Callable[[], float]) -> Mixer: ...

    def claim_turn(self) -> bool:
        """Whether there has been enough training for one more exchange."""


class Partners(Service):
    def __init__(
        self,
        mesh: Mesh,
        overlay: Overlay,
        learner: Learner,
        algorithm: Pairwise,
        round_trip: Callable[[int], float],
    ) -> None:
        self.adopting = False
        self.live_edges = 0  # open and linked; read by the training thread
        self.on_judged: Callable[[], None] = lambda: None
        self._mesh = mesh
        self._overlay = overlay
        self._learner = learner
        self._algorithm = algorithm
        self._round_trip = round_trip
        self._transfers = Transfers(mesh, learner)
        self._edges: dict[int, Edge] = {}
        self._defeats: dict[int, Reason] = {}
        self._newest_generation = 0
        self._newest_discarded = 0
        self._installing = False
        self._holding = False
        self._adoptions: deque[tuple[float, Reason]] = deque(maxlen=8)
        self._adopt_at = math.inf
        self._alarm = Alarm(mesh.host, self.pump)
        mesh.add(self)

    def handlers(self) -> dict[str, Callable[[Link, Any, Payload], None]]:
        return {"greeting": self._on_greeting, "half": self._on_half, "edge_gone": self._on_gone}

    @property
    def settled(self) -> bool:
        """Whether every neighbour has been judged and none has better weights than ours."""
        judged = all(self.may_mix(remote) is not None for remote in self._overlay.neighbours)
        met = (
            bool(self._overlay.neighbours) or not self._mesh.links
        )  # a first link is a neighbour only after a moment
        return met and judged and not self.losing

    @property
    def losing(self) -> bool:
        return self.adopting or bool(self._defeats)

    @property
    def all_open(self) -> bool:
        """Whether, moreover, every neighbour's weights can be mixed with ours."""
        return self.settled and all(
            edge.mixer or not edge.theirs or not math.isfinite(edge.theirs.peak)
            for edge in self._linked_edges()
        )

    @property
    def quiet(self) -> bool:
        return all(edge.idle or edge.mixer is None for edge in self._linked_edges())

    def hold(self, holding: bool) -> None:
        """Stop or resume mixing. Neighbours get void answers, so none of them waits."""
        self._holding = holding
        for edge in self._edges.values():
            edge.holding = holding
        self.pump()

    def may_mix(self, remote: int) -> bool | None:
        """The verdict on a neighbour; None while there is none."""
        edge = self._edges.get(remote)
        return edge.mixer is not None if edge and edge.mine and edge.theirs and not edge.closing else None

    def judge_again(self, remotes: Collection[int] | None = None) -> None:
        for edge in list(self._edges.values()):
            if remotes is None or (edge.remote in remotes and edge.mixer):
                self._close(edge)
        self.pump()

    def pump(self) -> None:
        """Start whatever is due."""
        if self._mesh.closed:
            return
        now = self._mesh.host.now()
        if not self._installing:
            for remote in sorted(self._overlay.neighbours - self._edges.keys()):
                self._greet(remote, self._newest_generation + 1)
        edges = self._linked_edges()
        self.live_edges = sum(edge.mixer is not None for edge in edges)
        for edge in sorted((edge for edge in edges if edge.idle), key=lambda edge: edge.active_at):
            if edge.closing:
                edge.offer()
            elif self._holding:
                continue
            elif edge.rests_until > now and not self._algorithm.hurried:
                self._alarm.set(edge.rests_until - now)
            elif self._algorithm.claim_turn():
                edge.offer()
        if self._defeats and not self.adopting:
            self._consider_adopting(now)

    def link_up(self, link: Link) -> None:
        if edge := self._edges.get(link.remote):
            edge.send_all()
        self._alarm.set()

    def link_down(self, link: Link) -> None:
        if (edge := self._edges.get(link.remote)) and edge.mixer is None:
            self._discard(edge)
        self._alarm.set()

    def view_changed(self) -> None:
        self._alarm.set()

    def beat(self) -> None:
        now = self._mesh.host.now()
        for edge in list(self._edges.values()):
            if edge.remote in self._overlay.neighbours:
                edge.wanted_at = now
                stalemate = edge.mixer is None and edge.theirs and not self.adopting
                if stalemate and now - edge.active_at > JUDGE_AGAIN_AFTER:
                    self._discard(edge)
            elif now - edge.wanted_at > CLOSE_UNWANTED_AFTER:
                self._close(edge)
        self._forget_dormant(now)
        self.pump()

    def needs(self, remote: int) -> bool:
        return remote in self._edges

    def _linked_edges(self) -> list[Edge]:
        return [edge for remote, edge in self._edges.items() if remote in self._mesh.links]

    def _forget_dormant(self, now: float) -> None:
        members = self._mesh.membership.members
        dormant = [edge for edge in self._edges.values() if edge.remote not in self._mesh.links]
        self._overlay.errands = {edge.remote: edge.wanted_at for edge in dormant}
        names = {record.name: peer for peer, record in members.items()} if dormant else {}
        for age, edge in enumerate(sorted(dormant, key=lambda edge: -edge.wanted_at)):
            restarted = edge.remote not in members and edge.name in names
            if restarted or age >= MOST_DORMANT or now - edge.wanted_at > FORGET_DORMANT_AFTER:
                self._discard(edge)

    def _close(self, edge: Edge) -> None:
        if edge.mixer is None:
            self._discard(edge)
        elif not edge.closing:
            edge.closing = True
            self._mesh.host.work(edge.mixer.release, lambda _: None)

    def _discard(self, edge: Edge, tell: bool = True) -> None:
        edge.over = True
        del self._edges[edge.remote]
        self._defeats.pop(edge.remote, None)
        self._newest_discarded = max(self._newest_discarded, edge.generation)
        if edge.mixer is not None:
            self._mesh.host.work(edge.mixer.release, lambda _: None)
        if tell and (link := self._mesh.links.get(edge.remote)):
            link.stream([(Frame(edge_gone=EdgeGone(generation=edge.generation)), b"")])

    def _greet(self, remote: int, generation: int) -> Edge:
        edge = self._edges[remote] = Edge(self._mesh, remote, generation, self._on_settled)
        edge.holding = self._holding
        self._newest_generation = max(self._newest_generation, generation)

        def summarised(summary: Summary) -> None:
            if not edge.over:
                # Models that drift apart within one round trip must still get to mix.
                summary.restless = self._recent_adoptions().count(Reason.UNLIKE) >= 2
                edge.mine = summary
                edge.send_all()
                self._judge(edge)

        self._mesh.host.work(self._learner.summarise, summarised)
        return edge

    def _on_greeting(self, link: Link, greeting: Greeting, _: Payload) -> None:
        edge, generation = self._edges.get(link.remote), greeting.generation
        if self._installing:
            # We greet again afterwards, with a generation above this one.
            self._newest_generation = max(self._newest_generation, generation)
            return
        if edge is not None and edge.generation < generation:
            self._discard(edge, tell=False)
            edge = self._greet(link.remote, generation)
        elif edge is None:
            # A generation that we may have used and forgotten must not be used again.
            unused = generation > self._newest_discarded
            edge = self._greet(link.remote, generation if unused else self._newest_generation + 1)
        if edge.generation == generation and edge.theirs is None:
            edge.theirs = greeting.summary
            self._judge(edge)

    def _judge(self, edge: Edge) -> None:
        if edge.mine is None or edge.theirs is None:
            return
        reason = obstacle(edge.mine, edge.theirs)
        if reason is None:
            seed = repr((sorted((self._mesh.id, edge.remote)), edge.generation)).encode()
            name = self._mesh.membership.name_of(edge.remote)
            edge.mixer = self._algorithm.open(name, seed, lambda: self._round_trip(edge.remote))
        elif loses(edge.mine, edge.theirs, reason):
            if not self._defeats:
                self._adopt_at = self._mesh.host.now() + GATHER_OFFERS
            self._defeats[edge.remote] = reason
        self.on_judged()
        self.pump()

    def _on_half(self, link: Link, half: Half, payload: Payload) -> None:
        edge = self._edges.get(link.remote)
        if edge is not None and edge.generation == half.generation:
            edge.receive(half, payload)
        elif edge is None:
            link.stream([(Frame(edge_gone=EdgeGone(generation=half.generation)), b"")])

    def _on_gone(self, link: Link, gone: EdgeGone, _: Payload) -> None:
        if (edge := self._edges.get(link.remote)) and edge.generation == gone.generation:
            self._discard(edge, tell=False)
            self._alarm.set()

    def _on_settled(self, edge: Edge, how: Settled) -> None:
        if edge.over:
            self._discard(edge, tell=how is Settled.REJECTED)
        self.pump()

    def _recent_adoptions(self) -> list[Reason]:
        return [reason for at, reason in self._adoptions if self._mesh.host.now() - at < RECENT]

    def _consider_adopting(self, now: float) -> None:
        start = now if self._all_judged() else self._adopt_at
        if repeats := max(0, len(self._recent_adoptions()) - 2):
            # A peer that breaks at every step must not keep its donors busy.
            start = max(start, self._adoptions[-1][0] + min(0.1 * 2.0**repeats, LONGEST_ADOPTION_PAUSE))
        if start > now:
            self._alarm.set(start - now)
            return
        offers = {remote: theirs for remote in self._defeats if (theirs := self._edges[remote].theirs)}
        best = max(offers.values(), key=lambda offer: (offer.count.total, offer.begun, offer.origin))
        least = best.count.total * (1 if best.newcomer else 1 - CLOSE_TOTALS)
        donors = [
            r for r, offer in offers.items() if offer.origin == best.origin and offer.count.total >= least
        ]
        donor = self._mesh.host.random.choice(donors)
        name, reason = self._mesh.membership.name_of(donor), self._defeats[donor]

        def downloaded(state: memoryview | None, end: Summary) -> None:
            self._adoptions.append((self._mesh.host.now(), reason))
            if state is None:
                for remote in list(self._defeats):
                    self._discard(self._edges[remote])
                self._resume()
            else:
                self._install(Adoption(name, reason, offers[donor], end, state))

        self.adopting = True
        self._transfers.fetch(self._mesh.links[donor], downloaded)

    def _all_judged(self) -> bool:
        return self._overlay.complete and all(edge.theirs for edge in self._linked_edges())

    def _install(self, adoption: Adoption) -> None:
        self._installing, self.live_edges = True, 0
        self._transfers.cancel_uploads()
        for edge in list(self._edges.values()):
            self._discard(edge, tell=False)
        # Queued as work, so that no correction from the old edges can land on the new weights.
        self._mesh.host.work(lambda: None, lambda _: self._learner.adopt(adoption, self._resume))

    def _resume(self) -> None:
        self.adopting = self._installing = False
        self._alarm.set()
