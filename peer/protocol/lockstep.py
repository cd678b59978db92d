"""Rounds in step with the neighbours, on the graph of an epoch.

An epoch is a counter and a member list; the greatest is flooded and wins. Peers enter it between steps,
at round 0. A peer that misses a neighbour leaves its epoch, so does each peer that then misses it, and
they all propose the next.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

from peer.errors import ProtocolError
from peer.protocol.overlay import GIVE_UP_AFTER
from peer.protocol.ports import Link, Payload, Service
from peer.protocol.stack import Stack
from peer.wire.peer_pb2 import TRAINING, Epoch, Fence, FenceSeen, Frame, Share

Rank = tuple[int, ...]
Delivery = tuple[Share, list[Payload]]


@dataclass
class _Exchange:
    number: int
    delivery: Delivery
    unsent: set[int]
    unheard: set[int]
    done: Callable[[dict[int, Delivery], set[int]], None]
    heard: dict[int, Delivery] = field(default_factory=dict)
    missed: set[int] = field(default_factory=set)
    unlinked_since: dict[int, float] = field(default_factory=dict)


class Lockstep(Service):
    def __init__(self, stack: Stack) -> None:
        # Whether a neighbour's values may be mixed with ours; None while that is being found out.
        self.gate: Callable[[int], bool | None] = lambda remote: True
        self._stack = stack
        self._mesh = stack.mesh
        self._best: Epoch | None = None
        self._best_rank: Rank = ()
        self._rank: Rank | None = None  # of the epoch that we are in
        self._number = 0
        self._fence: Rank = ()
        self._paused_in: int | None = None
        self._away = False
        self._fall_back = False
        self._exchange: _Exchange | None = None
        self._fences: dict[int, Fence] = {}
        self._inbox: dict[int, dict[tuple[int, int], Delivery]] = {}
        self._sent_to: set[int] = set()
        self._cut: set[int] = set()  # may have lost something that we sent in this epoch
        self._unconfirmed: set[int] = set()
        self._mesh.add(self)

    def handlers(self) -> dict[str, Callable[[Link, Any, Payload], None]]:
        return {
            "epoch": self._on_epoch,
            "fence": self._on_fence,
            "fence_seen": lambda link, *_: self._unconfirmed.discard(link.remote),
            "share": self._on_share,
        }

    @property
    def owes_shares(self) -> bool:
        return bool(self._unconfirmed)

    def begin(self) -> Epoch | None:
        """Between steps: enter the greatest epoch, and return it if that is a change."""
        membership, self._away = self._mesh.membership, False
        membership.publish(aside=False)
        membership.flush()
        best = self._best
        eligible = [
            record for record in membership.members.values() if record.role == TRAINING and not record.aside
        ]
        ids = {record.id for record in eligible}
        fences = [self._fence]
        if self._rank != self._best_rank:  # no use entering an epoch that a neighbour has given up
            fences += [tuple(fence.rank) for remote, fence in self._fences.items() if remote in ids]
        # A departure alone changes nothing: a peer may leave as soon as it has done its last round.
        given_up = any(fence > self._best_rank and len(fence) == 1 for fence in fences)
        if best is None or given_up or not ids <= set(best.members):
            eligible.sort(key=lambda record: (record.name, record.id))
            members, names = [record.id for record in eligible], [record.name for record in eligible]
            epoch = Epoch(counter=best.counter + 1 if best else 1, members=members, names=names)
            if self._fall_back or (best and best.fallback and best.members == members):
                place = {peer: index for index, peer in enumerate(members)}
                pairs = [
                    (one, other) for one in members for other in membership.linked_to(one) if other in place
                ]
                epoch.fallback = True
                epoch.edges[:] = [place[end] for pair in sorted(pairs) if pair[0] < pair[1] for end in pair]
            self._raise_best(epoch)
        if self._rank == self._best_rank:
            return None
        self._rank, self._number, self._fall_back = self._best_rank, 0, False
        self._sent_to, self._cut = set(), set()
        self._raise_fence(self._rank)
        self._prune_inbox()
        return self._best

    def exchange(
        self,
        delivery: Delivery,
        send_to: Iterable[int],
        hear_from: Iterable[int],
        done: Callable[[dict[int, Delivery], set[int]], None],
    ) -> None:
        """One round. `done` gets what was heard, and the neighbours that were missed."""
        self._exchange = _Exchange(self._number, delivery, set(send_to), set(hear_from), done)
        self._number += 1
        self.advance()

    def leave_epoch(self) -> None:
        """Give up this epoch, and any round that is open. No neighbour waits for us after this."""
        if self._rank is not None:
            self._raise_fence((self._rank[0] + 1,))
            self._rank = None
        self.advance()

    def stand_aside(self, confirm: bool = False) -> None:
        """Stay out of all epochs until the next `begin`."""
        if self._best is not None and confirm:
            self._unconfirmed = set(self._mesh.links)
        if self._best is not None and (confirm or not self._away):
            self._raise_fence((self._best.counter + 1,))
        self._away, self._rank = True, None
        self._mesh.membership.publish(aside=True)
        self._stack.overlay.want_too(set())
        self.advance()

    def pause(self, paused: bool) -> None:
        """While we wait in `average`, a neighbour that has yet to call it must not wait for us."""
        self._paused_in = self._stack.rounds.round if paused else None
        self._raise_fence(self._fence)

    def link_up(self, link: Link) -> None:
        if self._best is not None:
            link.send(Frame(epoch=self._best))
            self._send_fence(link)
        self._mesh.host.later(0.0, self.leave_epoch if link.remote in self._cut else self.advance)

    def link_down(self, link: Link) -> None:
        self._fences.pop(link.remote, None)
        self._unconfirmed.discard(link.remote)
        self._cut |= self._sent_to & {link.remote}
        self._mesh.host.later(0.0, self.advance)

    def view_changed(self) -> None:
        if self._exchange:
            self._mesh.host.later(0.0, self.advance)

    def beat(self) -> None:
        self.advance()

    def advance(self) -> None:
        exchange = self._exchange
        if exchange is None:
            return
        for remote in sorted(exchange.unsent | exchange.unheard):
            self._advance_with(remote, exchange)
        if not (exchange.unsent or exchange.unheard):
            self._exchange = None
            if exchange.missed:
                self.leave_epoch()
            exchange.done(exchange.heard, exchange.missed)

    def _advance_with(self, remote: int, exchange: _Exchange) -> None:
        rank, link, inbox = self._rank, self._mesh.links.get(remote), self._inbox.get(remote, {})
        if rank is not None:
            key = (rank[-1], exchange.number)
            arrived = key in inbox and len(inbox[key][1]) >= inbox[key][0].pieces
            gone = remote in self._cut or self._has_left(remote, rank)
            verdict = self.gate(remote)
            # Its fence proves that it has this link too, and not the other of two that crossed.
            if remote in exchange.unsent and link and remote in self._fences and verdict and not gone:
                exchange.unsent.remove(remote)
                self._send(link, exchange, rank)
            if arrived and (verdict or gone) and (gone or remote not in exchange.unsent):
                exchange.heard[remote] = inbox.pop(key)
                exchange.unheard.discard(remote)
            if remote not in exchange.unsent | exchange.unheard:
                return
            now = self._mesh.host.now()
            if link is None and now - exchange.unlinked_since.setdefault(remote, now) > GIVE_UP_AFTER:
                self._fall_back = True
            elif not gone and verdict is not False:
                return
        exchange.missed.add(remote)
        exchange.unsent.discard(remote)
        exchange.unheard.discard(remote)

    def _has_left(self, remote: int, rank: Rank) -> bool:
        if (fence := self._fences.get(remote)) is None:
            return remote not in self._mesh.links and remote not in self._mesh.membership.members
        return tuple(fence.rank) > rank or (
            fence.HasField("paused_in") and fence.paused_in >= self._stack.rounds.round
        )

    def _send(self, link: Link, exchange: _Exchange, rank: Rank) -> None:
        share, payloads = exchange.delivery
        share.epoch, share.counter, share.number, share.pieces = (
            rank[-1],
            rank[0],
            exchange.number,
            len(payloads),
        )
        self._sent_to.add(link.remote)
        for payload in payloads or [b""]:
            link.stream([(Frame(share=share), payload)])  # one stream a piece keeps them ahead of any fence

    def _raise_best(self, epoch: Epoch) -> None:
        rank = _rank(epoch)
        if rank > self._best_rank:
            self._best, self._best_rank = epoch, rank
            self._prune_inbox()
            self._mesh.membership.flush()  # whoever gets the epoch must already know its members
            for link in self._mesh.links.values():
                link.send(Frame(epoch=epoch))
            if self._away:
                self._raise_fence((epoch.counter + 1,))

    def _prune_inbox(self) -> None:
        """Keep only what is for the epoch that we are in, or for one that we may yet enter."""
        current = self._rank[-1] if self._rank else None
        for remote, inbox in list(self._inbox.items()):
            for key, (share, _) in list(inbox.items()):
                if share.counter < self._best_rank[0] and share.epoch != current:
                    del inbox[key]
            if not inbox:
                del self._inbox[remote]

    def _raise_fence(self, rank: Sequence[int]) -> None:
        self._fence = max(self._fence, tuple(rank))
        for link in self._mesh.links.values():
            self._send_fence(link)

    def _send_fence(self, link: Link) -> None:
        fence = Fence(rank=self._fence, paused_in=self._paused_in, confirm=link.remote in self._unconfirmed)
        link.stream([(Frame(fence=fence), b"")])

    def _on_epoch(self, link: Link, epoch: Epoch, _: Payload) -> None:
        size = len(epoch.members)
        if len(epoch.names) != size or len(epoch.edges) % 2 or any(end >= size for end in epoch.edges):
            raise ProtocolError("it proposed a malformed epoch")
        self._raise_best(epoch)

    def _on_fence(self, link: Link, fence: Fence, _: Payload) -> None:
        self._fences[link.remote] = fence
        if fence.confirm:
            link.send(Frame(fence_seen=FenceSeen()))
        self.advance()

    def _on_share(self, link: Link, share: Share, payload: Payload) -> None:
        if not self._away:
            inbox = self._inbox.setdefault(link.remote, {})
            payloads = inbox.setdefault((share.epoch, share.number), (share, []))[1]
            payloads += [payload] if share.pieces else []
            self.advance()


def _rank(epoch: Epoch) -> Rank:
    key = blake2b(epoch.SerializeToString(deterministic=True), digest_size=8).digest()
    return epoch.counter, len(epoch.members), int.from_bytes(key, "big")
