"""Whom to dial and when: missing neighbours, hints from discovery, and lost members, so partitions heal."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from peer.protocol.mesh import Mesh
from peer.protocol.overlay import Overlay
from peer.protocol.ports import Alarm, Service
from peer.wire.peer_pb2 import Welcome

COURTESY = 0.25  # the higher id waits this long, so that dials seldom cross
# While a large swarm forms, views grow fast and most first choices of neighbour do not last.
SMALL_SWARM = 8
SETTLING_PER_MEMBER = 0.02
LONGEST_SETTLING = 2.0
FIRST_RETRY = 0.05
LONGEST_RETRY_ALONE = 0.5
LONGEST_RETRY = 2.0  # less than the time that a restarted peer gives discovery
RETRY_AFTER_REFUSAL = 5.0
RETRY_WHEN_LONG_GONE = 15.0
LONG_GONE_FAILURES = 300
HINT_SPACING_ALONE = 0.02  # a long peer file must not become a complete graph
HINT_SPACING = 0.2
LONGEST_HINT_SPACING = 2.0
MOST_IN_FLIGHT = 32
MOST_LOST = 64


@dataclass(frozen=True)
class DialResult:
    peer: int | None = None  # who answered
    failure: str = ""
    refused: bool = False  # trying again will not help
    name_taken: bool = False

    @staticmethod
    def of(welcome: Welcome) -> "DialResult":
        if welcome.answer in (Welcome.ACCEPTED, Welcome.REDUNDANT):
            return DialResult(peer=welcome.id)
        return DialResult(
            failure=welcome.reason,
            refused=welcome.answer == Welcome.REFUSED,
            name_taken=welcome.answer == Welcome.NAME_TAKEN,
        )


@dataclass
class _Target:
    due: float = 0.0
    failures: int = 0
    dialling: bool = False
    result: DialResult | None = None


Dial = Callable[[str, Callable[[DialResult], None]], None]


class Dialler(Service):
    def __init__(self, mesh: Mesh, overlay: Overlay, dial: Dial) -> None:
        self._mesh = mesh
        self._overlay = overlay
        self._dial = dial
        self._hints: list[str] = []
        self._lost: dict[str, None] = {}
        self._member_addresses: set[str] = set()
        self._counted = (-1, 0)
        self._targets: dict[str, _Target] = {}
        self._next_hint_at = 0.0
        self._alarm = Alarm(mesh.host, self._dial_due)
        mesh.add(self)

    def set_hints(self, addresses: Iterable[str]) -> None:
        self._hints = sorted(addresses)
        self._mesh.host.random.shuffle(self._hints)
        self._alarm.set()

    def result(self, address: str) -> DialResult | None:
        """How the last dial of a hint ended."""
        return self._targets[address].result if address in self._targets else None

    def view_changed(self) -> None:
        membership = self._mesh.membership
        if self._counted != (membership.changes, len(membership.me.addresses)):
            self._counted = (membership.changes, len(membership.me.addresses))
            current = {address for record in membership.members.values() for address in record.addresses}
            lost = [address for address in self._lost if address not in current]
            gone = sorted(self._member_addresses - current)
            self._mesh.host.random.shuffle(gone)
            self._lost = dict.fromkeys((lost + gone)[-MOST_LOST:])
            self._member_addresses = current
            for address in self._targets.keys() & gone:
                self._targets[address].failures = 0
        self._alarm.set()

    def beat(self) -> None:
        if self._overlay.missing or self._overlay.errands or self._lost:
            self._alarm.set()

    def _dial_due(self) -> None:
        if self._mesh.closed:
            return
        now, members = self._mesh.host.now(), self._mesh.membership.members
        settling = min(max(len(members) - SMALL_SWARM, 0) * SETTLING_PER_MEMBER, LONGEST_SETTLING)
        earliest: dict[str, float] = {}
        for peer, since in (self._overlay.errands | self._overlay.missing).items():
            if peer in members and peer not in self._mesh.links:
                wait = COURTESY if peer < self._mesh.id and members[self._mesh.id].addresses else 0.0
                earliest.update(dict.fromkeys(members[peer].addresses, since + wait + settling))
        hints = [*self._hints, *self._lost]
        keep = {*earliest, *hints}
        self._targets = {a: target for a, target in self._targets.items() if a in keep or target.dialling}
        if unknown := [address for address in hints if self._may_lead_to_strangers(address)]:
            earliest.setdefault(
                min(unknown, key=lambda address: self._target(address).due), self._next_hint_at
            )
        in_flight = sum(target.dialling for target in self._targets.values())
        for address, start in earliest.items():
            target = self._target(address)
            if target.dialling or in_flight >= MOST_IN_FLIGHT:
                continue
            if (wait := max(start, target.due) - now) > 1e-6:
                self._alarm.set(wait)
                continue
            in_flight += 1
            self._start(address, target)
            if address in unknown:
                # Slow handshakes may mean busy processors, and more of them would only make it worse.
                spacing = HINT_SPACING if self._mesh.links or target.failures else HINT_SPACING_ALONE
                self._next_hint_at = now + min(spacing * in_flight**3, LONGEST_HINT_SPACING)
                self._alarm.set(self._next_hint_at - now)

    def _target(self, address: str) -> _Target:
        return self._targets.setdefault(address, _Target())

    def _may_lead_to_strangers(self, address: str) -> bool:
        target = self._target(address)
        if target.dialling:
            return False
        owner = target.result.peer if target.result else None
        if owner in self._mesh.membership.members or owner in self._mesh.links:
            return False
        # Our own addresses are dialled once too: only the handshake proves that one is ours.
        return address not in self._member_addresses or address in self._mesh.membership.me.addresses

    def _start(self, address: str, target: _Target) -> None:
        def ended(result: DialResult) -> None:
            target.dialling, target.result = False, result
            target.failures = target.failures + 1 if result.failure else 0
            target.due = self._mesh.host.now() + self._retry_delay(address, target, result)
            self._alarm.set()

        target.dialling = True
        self._dial(address, ended)

    def _retry_delay(self, address: str, target: _Target, result: DialResult) -> float:
        if result.refused:
            return RETRY_AFTER_REFUSAL
        if target.failures > LONG_GONE_FAILURES and address not in self._hints:
            return RETRY_WHEN_LONG_GONE
        longest = LONGEST_RETRY if self._mesh.links else LONGEST_RETRY_ALONE
        if not result.failure:
            return LONGEST_RETRY_ALONE
        return min(FIRST_RETRY * 2.0 ** min(target.failures, 10), longest)
