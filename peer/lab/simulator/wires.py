"""In-memory links that behave like TCP under faults: messages come late, are held up, or are cut off."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

from peer.lab.simulator.world import VirtualHost, World
from peer.protocol.dialling import DialResult
from peer.protocol.mesh import Mesh
from peer.protocol.ports import Parcel
from peer.wire.peer_pb2 import Frame, Welcome

DIAL_TIMEOUT = 8.0


@dataclass(eq=False)
class Machine:
    """An address, and whichever process has it now."""

    address: str
    host: VirtualHost
    mesh: Mesh | None = None
    behind_nat: bool = False
    bytes_sent: int = 0
    busy_until: float = 0.0
    ends: list["End"] = field(default_factory=list)


class Network:
    def __init__(self, world: World, latency: float, jitter: float = 0.0, bandwidth: float = 1e9) -> None:
        self.world = world
        self.latency = latency  # one way
        self.jitter = jitter
        self.bandwidth = bandwidth  # bytes a second, on each bulk lane
        self.uplink = math.inf  # bytes a second, over all of a machine's bulk lanes
        self.machines: dict[str, Machine] = {}
        self.blocked: set[tuple[str, str]] = set()
        self._stalled: dict[_Lane, None] = {}

    def delay(self) -> float:
        return self.latency + self.jitter * self.world.random.random()

    def stall(self, lane: "_Lane") -> None:
        self._stalled[lane] = None

    def unblock(self, pairs: Iterable[tuple[str, str]]) -> None:
        self.blocked.difference_update(pairs)
        stalled, self._stalled = self._stalled, {}
        for lane in stalled:
            self.world.at(self.world.now + self.delay(), lane.deliver)

    def dial(self, source: Machine, address: str, ended: Callable[[DialResult], None]) -> None:
        def answer(delay: float, result: DialResult) -> None:
            source.host.later(delay, partial(ended, result))

        def arrive() -> None:
            target = self.machines.get(address)
            cut = {(source.address, address), (address, source.address)} & self.blocked
            if cut or (target and (target.host.frozen or (target.behind_nat and target is not source))):
                answer(DIAL_TIMEOUT, DialResult(failure="no answer"))
            elif target is None or target.mesh is None or not target.host.alive:
                answer(self.delay(), DialResult(failure="connection refused"))
            elif source.mesh is not None:
                welcome = target.mesh.admit(source.mesh.id, source.mesh.membership.me.name)
                if welcome.answer == Welcome.ACCEPTED:
                    self._connect(source, target, partial(ended, DialResult.of(welcome)))
                else:
                    answer(self.delay(), DialResult.of(welcome))

        source.host.later(sum(self.delay() for _ in range(5)), arrive)  # TCP, then TLS, then hello

    def _connect(self, source: Machine, target: Machine, ended: Callable[[], None]) -> None:
        near, far = End(self, source, target), End(self, target, source)
        near.join(far)
        far.join(near)

        def welcomed() -> None:
            near.attach()
            ended()

        far.control.put(welcomed, on_loss=ended)
        far.attach()


class _Lane:
    def __init__(self, network: Network, sender: "End", receiver: "End") -> None:
        self._network = network
        self._path = (sender.machine.address, receiver.machine.address)
        self._receiver = receiver
        self._queue: deque[tuple[float, Callable[[], None], Callable[[], None] | None]] = deque()
        self._cut = False

    def put(
        self, arrive: Callable[[], None], on_loss: Callable[[], None] | None = None, wait: float = 0.0
    ) -> None:
        if not self._cut:
            world = self._network.world
            due = max(world.now + wait + self._network.delay(), self._queue[-1][0] if self._queue else 0.0)
            self._queue.append((due, arrive, on_loss))
            world.at(due, self.deliver)

    def cut(self) -> None:
        """Lose whatever is in flight."""
        self._cut = True
        while self._queue:
            if on_loss := self._queue.popleft()[2]:
                self._receiver.machine.host.soon(on_loss)

    def deliver(self) -> None:
        while self._queue and self._queue[0][0] <= self._network.world.now:
            if self._path in self._network.blocked:
                self._network.stall(self)
                return
            self._receiver.machine.host.call(self._queue.popleft()[1])


class End:
    """One end of a link."""

    def __init__(self, network: Network, machine: Machine, other: Machine) -> None:
        assert machine.mesh is not None
        assert other.mesh is not None
        self.machine = machine
        self.remote = other.mesh.id
        self._mesh = machine.mesh
        self._network = network
        self._streams: deque[Iterator[Parcel]] = deque()
        self._sending = False
        self._closed = False
        self._unread: list[Callable[[], None]] | None = []  # until the handshake ends
        machine.ends.append(self)

    def join(self, other: "End") -> None:
        self._other = other
        self.control, self._bulk = _Lane(self._network, self, other), _Lane(self._network, self, other)

    def attach(self) -> None:
        self._mesh.attach(self)
        unread, self._unread = self._unread or [], None
        for arrive in unread:
            arrive()

    def send(self, frame: Frame) -> None:
        if not self._closed:
            self.control.put(self._pack(frame, b"")[0])

    def stream(self, parcels: Iterable[Parcel]) -> None:
        if not self._closed:
            self._streams.append(iter(parcels))
            if not self._sending:
                self._sending = True
                self.machine.host.soon(self._send_next)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._streams.clear()
            self.machine.ends.remove(self)
            self.control.put(partial(self._other.when_read, self._other.broke))

    def reset(self) -> None:
        """Cut the connection. Each end finds out in its own time."""
        for end in (self, self._other):
            end.control.cut()
            end._bulk.cut()
            end.machine.host.later(2 * self._network.delay() * self._network.world.random.random(), end.broke)

    def broke(self) -> None:
        self._mesh.drop(self)

    def when_read(self, arrive: Callable[[], None]) -> None:
        if self._unread is None:
            arrive()
        else:
            self._unread.append(arrive)

    def _pack(self, frame: Frame, payload: bytes | memoryview) -> tuple[Callable[[], None], int]:
        header, body, other = frame.SerializeToString(), bytes(payload), self._other
        self.machine.bytes_sent += len(header) + len(body)
        arrive = partial(other.when_read, lambda: other._mesh.receive(other, Frame.FromString(header), body))
        return arrive, len(header) + len(body)

    def _send_next(self) -> None:
        while self._streams:
            stream = self._streams.popleft()
            if parcel := next(stream, None):
                self._streams.append(stream)
                arrive, size = self._pack(*parcel)
                machine, now = self.machine, self._network.world.now
                machine.busy_until = max(machine.busy_until, now) + size / self._network.uplink
                wait = max(size / self._network.bandwidth, machine.busy_until - now)
                self._bulk.put(arrive, wait=wait)
                machine.host.later(wait, self._send_next)
                return
        self._sending = False
