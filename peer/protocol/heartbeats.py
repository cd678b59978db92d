"""Heartbeats on links: they find the silent, time the round trip and carry a few members' figures."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from peer.protocol.mesh import BEAT, Mesh
from peer.protocol.ports import Link, Payload, Service
from peer.wire.peer_pb2 import Frame, Heartbeat, Pulse

SILENCE = 4.0  # outlasts several TCP retransmissions at a 300 ms round trip
PULSES_PER_BEAT = 8  # a fixed number keeps idle traffic flat; in a large swarm the figures are older
BEATS_BEFORE_REPAIR = 3
TICKS_A_SECOND = 100  # a pulse's `beat` is its sender's uptime, so that rates do not depend on its journey


@dataclass
class _Health:
    heard_at: float
    clock_offset: float | None = None  # their clock minus ours, less the trip here
    round_trips: deque[float] = field(default_factory=lambda: deque(maxlen=20))
    digests: tuple[int, int] = (0, 0)
    beats_at_odds: int = 0


class Heartbeats(Service):
    def __init__(self, mesh: Mesh, own_pulse: Callable[[], Pulse]) -> None:
        self.pulses: dict[int, Pulse] = {}
        self._mesh = mesh
        self._own_pulse = own_pulse
        self._health: dict[int, _Health] = {}
        self._unsent: dict[int, None] = {}  # members with a new pulse, the longest waiting first
        self._began_at = self._beat_at = mesh.host.now()
        mesh.add(self)

    def handlers(self) -> dict[str, Callable[[Link, Any, Payload], None]]:
        return {"heartbeat": self._on_heartbeat}

    def round_trip(self, remote: int) -> float:
        """The recent best, which leaves out time spent in queues."""
        health = self._health.get(remote)
        return min(health.round_trips, default=0.0) if health else 0.0

    def fresh_pulse(self) -> Pulse:
        """Our own figures, now. Any thread may call this."""
        pulse = self._own_pulse()
        pulse.id = self._mesh.id
        pulse.beat = 1 + int((self._mesh.host.now() - self._began_at) * TICKS_A_SECOND)
        return pulse

    def link_up(self, link: Link) -> None:
        self._health[link.remote] = _Health(heard_at=self._mesh.host.now())
        self._send(link, [self.fresh_pulse()])

    def link_down(self, link: Link) -> None:
        del self._health[link.remote]

    def beat(self) -> None:
        now = self._mesh.host.now()
        own_delay = max(0.0, now - self._beat_at - BEAT)
        self._beat_at = now
        own, others = self.fresh_pulse(), self._next_pulses()
        members = self._mesh.membership.members
        for remote, link in list(self._mesh.links.items()):
            health = self._health[remote]
            # Time that this process spent stalled says nothing about the other.
            health.heard_at = min(now, health.heard_at + own_delay)
            # Capped, because heartbeats that were held up in a stall look like a very long round trip.
            if now - health.heard_at > SILENCE + min(4 * self._usual_round_trip(health), SILENCE):
                self._mesh.drop(link)
            else:
                known = {remote, *members[remote].links} if remote in members else {remote}  # at first hand
                self._send(link, [own, *(pulse for pulse in others if pulse.id not in known)])

    @staticmethod
    def _usual_round_trip(health: _Health) -> float:
        return sorted(health.round_trips)[len(health.round_trips) * 3 // 4] if health.round_trips else 0.0

    def _next_pulses(self) -> list[Pulse]:
        members = self._mesh.membership.members
        if len(self.pulses) >= len(members):
            self.pulses = {peer: pulse for peer, pulse in self.pulses.items() if peer in members}
        chosen: list[Pulse] = []
        while self._unsent and len(chosen) < PULSES_PER_BEAT - 1:
            peer = next(iter(self._unsent))
            del self._unsent[peer]
            if peer in self.pulses and peer in members:
                chosen.append(self.pulses[peer])
        return chosen

    def _send(self, link: Link, pulses: list[Pulse]) -> None:
        now, offset = self._mesh.host.now(), self._health[link.remote].clock_offset
        echo = None if offset is None else now + offset
        digest = self._mesh.membership.digest
        link.send(Frame(heartbeat=Heartbeat(sent_at=now, echo=echo, digest=digest, pulses=pulses)))

    def _on_heartbeat(self, link: Link, heartbeat: Heartbeat, _: Payload) -> None:
        health = self._health[link.remote]
        health.heard_at = now = self._mesh.host.now()
        health.clock_offset = heartbeat.sent_at - now
        if heartbeat.HasField("echo"):
            health.round_trips.append(max(0.0, now - heartbeat.echo))
        elif not health.round_trips:
            self._send(link, [])
        for pulse in heartbeat.pulses[:PULSES_PER_BEAT]:
            known = self.pulses.get(pulse.id)
            if pulse.id != self._mesh.id and (known is None or known.beat < pulse.beat):
                self.pulses[pulse.id] = pulse
                self._unsent[pulse.id] = None
        self._repair(link, health, heartbeat.digest)

    def _repair(self, link: Link, health: _Health, theirs: int) -> None:
        """Resend the member table when two views differ and neither is moving."""
        membership = self._mesh.membership
        digests = (membership.digest, theirs)
        stuck = membership.digest != theirs and digests == health.digests
        health.digests, health.beats_at_odds = digests, health.beats_at_odds + 1 if stuck else 0
        if health.beats_at_odds == BEATS_BEFORE_REPAIR:
            health.beats_at_odds = 0
            membership.send_all(link)
