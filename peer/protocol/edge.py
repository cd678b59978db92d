"""Exchanges on one edge, each applied once at both ends or at neither.

Either end may send its half of exchange n; the other answers with its own, and two halves that cross are
the same exchange. An end sends half n + 1 only after it has settled n, so that half acknowledges n.
After a reconnect each end repeats what is not acknowledged.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Protocol

from peer.errors import ProtocolError
from peer.protocol.mesh import Mesh
from peer.protocol.ports import Payload
from peer.wire.peer_pb2 import Frame, Greeting, Half, Summary

Message = tuple[Half, Payload]


class Settled(Enum):
    MIXED = auto()
    VOID = auto()  # neither end applied anything
    UNFIT = auto()  # the same, and both ends see that the edge must be judged again
    REJECTED = auto()  # the other end may have applied what this one could not


class Mixer(Protocol):
    """An algorithm's end of one edge. `compose`, `settle` and `release` run as host work."""

    def compose(self, number: int, void: bool) -> Message: ...

    def settle(self, mine: Message, theirs: Message) -> Settled: ...

    def release(self) -> None:
        """Free what only new exchanges need. An open one can still be settled."""

    def observe(self, size: int, seconds: float) -> None:
        """Learn that `size` bytes, there and back, took `seconds`."""


class Edge:
    def __init__(
        self, mesh: Mesh, remote: int, generation: int, on_settled: Callable[["Edge", Settled], None]
    ) -> None:
        self.remote = remote
        self.name = mesh.membership.name_of(remote)
        self.generation = generation
        self.mine: Summary | None = None
        self.theirs: Summary | None = None
        self.mixer: Mixer | None = None  # set while the edge is open
        self.holding = False  # answer with void halves
        self.closing = False  # the next half is the last
        self.over = False
        self.active_at = self.wanted_at = self.rests_until = mesh.host.now()
        self._mesh = mesh
        self._on_settled = on_settled
        self._number = 0
        self._sent: dict[int, tuple[Message, float]] = {}
        self._inbox: dict[int, Message] = {}
        self._arrived_at = 0.0
        self._working = False

    @property
    def idle(self) -> bool:
        """Open, with no exchange under way."""
        return self.mixer is not None and not self._working and self._number not in self._sent

    def send_all(self) -> None:
        """Send the greeting and every half that may not have arrived."""
        if self.mine is not None:
            self._send(Frame(greeting=Greeting(generation=self.generation, summary=self.mine)), b"")
        for (half, payload), _ in self._sent.values():
            self._send(Frame(half=half), payload)

    def offer(self) -> None:
        """Compose and send our half of the current exchange. The edge must be idle."""
        mixer, number, last = self.mixer, self._number, self.closing
        assert mixer is not None
        answers_void = number in self._inbox and self._inbox[number][0].void
        void = last or self.holding or answers_void

        def composed(message: Message) -> None:
            self._working = False
            if self.over:
                return
            half, now = message[0], self._mesh.host.now()
            half.generation, half.number, half.last = self.generation, number, last
            half.held, half.answers = now - self._arrived_at, number in self._inbox
            self._sent[number] = (message, now)
            self._send(Frame(half=half), message[1])
            self._advance()

        self._working = True
        self._mesh.host.work(lambda: mixer.compose(number, void), composed)

    def receive(self, half: Half, payload: Payload) -> None:
        if self.mixer is None or half.number > self._number + 1:
            raise ProtocolError("it sent a fragment out of turn")
        if half.number < self._number or half.number in self._inbox:
            return  # a repeat
        self._inbox[half.number] = (half, payload)
        self._arrived_at = self._mesh.host.now()
        if answered := self._sent.get(half.number if half.answers else half.number - 1):
            (_, sent_payload), sent_at = answered
            self.mixer.observe(len(sent_payload) + len(payload), self._arrived_at - sent_at - half.held)
        self._advance()

    def _advance(self) -> None:
        mixer, number = self.mixer, self._number
        if mixer is None or self._working or self.over or number not in self._inbox:
            return
        if number not in self._sent:
            self.offer()
            return
        (mine, sent_at), theirs = self._sent[number], self._inbox[number]

        def settled(how: Settled) -> None:
            self._working = False
            self._number += 1
            del self._inbox[number]
            self._sent.pop(number - 1, None)
            self.active_at = self._mesh.host.now()
            self.rests_until = sent_at + max(mine[0].rest, theirs[0].rest)
            if self.over:
                return
            # Ending on a void exchange proves that both ends settled the one before it.
            self.over = mine[0].last or theirs[0].last or how in (Settled.UNFIT, Settled.REJECTED)
            self._advance()
            self._on_settled(self, how)

        self._working = True
        self._mesh.host.work(lambda: mixer.settle(mine, theirs), settled)

    def _send(self, frame: Frame, payload: Payload) -> None:
        if link := self._mesh.links.get(self.remote):
            link.stream([(frame, payload)])
