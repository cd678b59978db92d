"""One running peer: the protocol on real sockets and threads. Nodes and training swarms are built on it."""

import asyncio
import atexit
import contextlib
import math
import os
import queue
import secrets
import socket
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from peer import limits, threads
from peer.address import Address, parse_address
from peer.errors import PeerError, PeerTimeoutError, RefusedError, UsageError
from peer.graphs import Mixing, metropolis_weights
from peer.layout import Layout
from peer.neighbourhood import Neighbourhood, Wait
from peer.network import local_peers
from peer.network.discovery import Discovery, Hints
from peer.network.handshake import Identity
from peer.network.interfaces import local_hosts
from peer.network.link import Traffic
from peer.network.secret import load_secret
from peer.network.tls import derive_credentials
from peer.network.transport import Transport
from peer.protocol.dialling import DialResult
from peer.protocol.rounds import Call, Mean
from peer.protocol.stack import Stack
from peer.settings import Settings
from peer.tensors.averaging import Bundle, combine
from peer.text import listing, log, show_log
from peer.wire.peer_pb2 import Pulse, Record, Role

DISCOVERY_WINDOW = 3.0
NAME_CLASH_WINDOW = 8.0  # longer than this peer's previous life takes to time out
MOST_ADDRESSES = 10
LARGEST_MEASURED_GRAPH = 256  # its spectrum is found on the event loop

T = TypeVar("T")


def new_name() -> str:
    return f"{socket.gethostname().split('.')[0][:100]}-{secrets.token_hex(3)}"


class Engine:
    def __init__(
        self, settings: Settings, name: str, layout: Layout, algorithm: str, manifest: Sequence[str] = ()
    ) -> None:
        if settings.run is None:
            raise UsageError("run: give the run a name, as a keyword, in PEER_RUN or in peer.toml")
        show_log()
        self.settings = settings
        self.identity = Identity(secrets.randbits(64), name, settings.run, algorithm, manifest)
        self.traffic = Traffic(cap=settings.max_bandwidth)
        self.address = ""
        self.closed = False
        self.figures: Callable[[], Pulse] = Pulse  # a trainer's step and metrics
        self.neighbourhood: Neighbourhood | None = None
        self._layout = layout
        self._credentials = derive_credentials(load_secret(settings))
        self._discovery = Discovery(settings, self._on_hints)
        self._crash: BaseException | None = None
        self._name_clash = (-math.inf, "")
        self._told: dict[str, str] = {}
        self._cleanup = contextlib.ExitStack()
        self._process = os.getpid()

    def start(self, me: Record, extend: Callable[[Stack], None] = lambda stack: None) -> None:
        """Listen and begin discovery. `extend` may add services to the mesh before the first link."""
        self.host = threads.ThreadHost(self._on_crash)
        me.id, me.name, me.weight = self.identity.id, self.identity.name, self.settings.weight
        try:
            threads.wait(self._start(me, extend))
        except BaseException:
            self.closed = True
            self.host.close()
            raise
        atexit.register(self.close, linger=False)

    def close(self, linger: bool) -> None:
        """With `linger`, first let the neighbours have the last mean."""
        if self.closed or self._process != os.getpid():
            return
        try:
            if linger and self._crash is None:
                self.stand_aside(confirm=True)
                threads.wait(self.until(lambda: not self._owes()))
        finally:
            self.closed = True
            atexit.unregister(self.close)
            threads.wait(self._close())
            self.host.close()

    def stand_aside(self, confirm: bool = False) -> None:
        if self.neighbourhood:
            self.host.soon(partial(self.neighbourhood.lockstep.stand_aside, confirm))

    def drive(
        self, work: Coroutine[Any, Any, T], give_up: Callable[[], object], timeout: float | None = None
    ) -> T:
        """Run lockstep work on this thread. With `give_up`, it goes on without the neighbours."""
        assert self.neighbourhood is not None
        leave_epoch = partial(self.host.soon, self.neighbourhood.lockstep.leave_epoch)
        deadline = self.host.now() + (math.inf if timeout is None else timeout)

        def answer(request: Wait) -> object:
            answers: queue.SimpleQueue[object] = queue.SimpleQueue()
            self.host.soon(lambda: request.start(answers.put))
            while True:
                self.check()
                with contextlib.suppress(queue.Empty):
                    return answers.get(timeout=0.05)
                if self.host.now() > deadline:
                    raise PeerTimeoutError(
                        f"timed out after {timeout:g} s; every live peer must make this call"
                    )
                if give_up():
                    leave_epoch()

        try:
            request = work.send(None)
            while True:
                request = work.send(answer(request))
        except StopIteration as end:
            result: T = end.value
            return result
        except BaseException:
            work.close()
            leave_epoch()
            raise

    def check(self) -> None:
        if self._crash is not None:
            raise PeerError(f"peer's background work failed: {self._crash!r}") from self._crash
        if self.closed:
            raise PeerError("this peer has left the swarm")

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        deadline, pause = self.host.now() + (math.inf if timeout is None else timeout), 0.001
        while not condition():
            self.check()
            if self.host.now() >= deadline:
                return False
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, 0.02)
        return True

    async def average(
        self,
        bundle: Bundle,
        timeout: float | None,
        mark: int = 0,
        last: bool = False,
        give_up: Callable[[], object] = lambda: False,
    ) -> Mean | None:
        """One collective call; None if `give_up` turned true first. The bundle is left as it was."""
        self.check()
        future: asyncio.Future[Mean | PeerError] = asyncio.get_running_loop().create_future()
        call = Call(bundle, future.set_result, mark, last)
        deadline = self.host.now() + (math.inf if timeout is None else timeout)
        self.stack.rounds.call(call)
        try:
            while not future.done():
                self.check()
                if give_up():
                    return None
                if (left := deadline - self.host.now()) <= 0:
                    raise PeerTimeoutError(
                        f"average timed out after {timeout:g} s; "
                        f"every live peer must call it: {listing(self.members)}"
                    )
                await asyncio.wait([future], timeout=min(left, 0.1))
        finally:
            self.stack.rounds.withdraw(call)
        if isinstance(outcome := future.result(), PeerError):
            raise outcome
        return outcome

    @property
    def members(self) -> list[str]:
        return sorted(record.name for record in self.mesh.membership.members.values())

    @property
    def age(self) -> float:
        return self.host.now() - self._started_at

    @property
    def name_is_taken(self) -> bool:
        return self.host.now() - self._name_clash[0] < DISCOVERY_WINDOW

    def status(self) -> dict[str, Any]:
        membership, own = self.mesh.membership, self._pulse()
        records = membership.members
        members = [
            {
                "name": record.name,
                "address": record.addresses[0] if record.addresses else None,
                "role": Role.Name(record.role).lower(),
                "links": sorted(records[other].name for other in record.links if other in records),
                **_figures(own if peer == self.mesh.id else self.stack.heartbeats.pulses.get(peer, Pulse())),
            }
            for peer, record in sorted(records.items(), key=lambda item: item[1].name)
        ]
        return {
            "run": self.identity.run,
            "name": self.identity.name,
            "address": self.address,
            **_figures(own),
            "graph_changes": membership.changes,
            "spectral_gap": self._spectral_gap(records),
            "members": members,
        }

    def unreached(self) -> dict[str, DialResult | None]:
        """The listed peers, other than this one, that have not answered; None while the first dial lasts."""
        hints = self._discovery.hints
        results: dict[str, DialResult | None] = {
            str(name): DialResult(failure=why) for name, why in hints.unresolved.items()
        }
        by_name: dict[str, list[DialResult | None]] = {}
        for address in sorted(hints.listed):
            by_name.setdefault(str(hints.names.get(address, address)), []).append(
                self.stack.dialler.result(str(address))
            )
        for name, tried in by_name.items():
            others = [result for result in tried if result is None or result.peer != self.mesh.id]
            # `localhost` stands for two addresses, and this peer may listen on only one.
            if others and name != f"localhost:{self._port}":
                results[name] = max(
                    others, key=lambda result: (bool(result and result.refused), result is not None)
                )
        return results

    def raise_if_refused(self) -> None:
        """A misconfigured peer must not train alone and report success."""
        if self.mesh.links:
            return
        age, unreached = self.age, self.unreached()
        if self.name_is_taken and age > NAME_CLASH_WINDOW:
            raise RefusedError(self._name_clash[1])
        refusals = [
            f"{address} refused this peer: {result.failure}"
            for address, result in unreached.items()
            if result and result.refused
        ]
        if refusals and (len(refusals) == len(unreached) or age > DISCOVERY_WINDOW):
            raise RefusedError("; ".join(refusals[:3]))

    def describe_search(self) -> str:
        reasons = [
            f"{address}: {result.failure}" if result and result.failure else address
            for address, result in self.unreached().items()
            if result is None or result.failure
        ]
        return "; ".join([*reasons[:4], self._discovery.describe()])

    async def _start(self, me: Record, extend: Callable[[Stack], None]) -> None:
        self.stack = Stack(self.host, me, self._dial, combine, self._pulse)
        self.mesh = self.stack.mesh
        if self.settings.topology != "auto":
            self.stack.overlay.topology = self._layout.neighbours
        self._transport = Transport(
            self.mesh,
            self.identity,
            self._credentials,
            self.traffic,
            self.status,
            self._on_dialled,
            self._on_crash,
        )
        listen, advertise = self.settings.listen, self.settings.advertise
        try:
            extend(self.stack)
            self._port = port = await self._transport.listen(listen)
        except BaseException:
            self.mesh.close()
            raise
        self._started_at = self.host.now()
        own = [Address(host, port) for host in local_hosts(listen.host)]
        addresses = [] if advertise == "none" else [advertise] if isinstance(advertise, Address) else own
        self.address = str((addresses or own)[0])
        self.mesh.membership.publish(addresses=[str(address) for address in addresses])
        self.mesh.membership.flush()
        nearest = Address("127.0.0.1", port) if Address(listen.host, 0).is_wildcard else own[0]
        self._cleanup.enter_context(local_peers.registered(nearest))
        self._discovery.start(f"{self.identity.id:016x}", listen.host, port if addresses else None)
        self._on_hints(self._discovery.hints)

    async def _close(self) -> None:
        self.mesh.close()
        self._cleanup.close()
        await asyncio.gather(self._discovery.close(), self._transport.close())

    def _owes(self) -> bool:
        return self.stack.rounds.owes_result or bool(
            self.neighbourhood and self.neighbourhood.lockstep.owes_shares
        )

    def _spectral_gap(self, records: dict[int, Record]) -> float | None:
        """Of the matrices in use; where there are none, of the neighbour graph with Metropolis weights."""
        if self.neighbourhood and self.neighbourhood.in_use:
            return self.neighbourhood.spectral_gap
        if len(records) > LARGEST_MEASURED_GRAPH:
            return None
        chosen = np.array([[other in record.chosen for other in records] for record in records.values()])
        return round(Mixing((metropolis_weights(chosen | chosen.T),)).spectral_gap, 12)

    def _pulse(self) -> Pulse:
        pulse = self.figures()
        pulse.bytes_sent, pulse.bytes_received = self.traffic.sent, self.traffic.received
        return pulse

    def _on_hints(self, hints: Hints) -> None:
        self.stack.dialler.set_hints(str(address) for address in hints.listed | hints.found)

    def _dial(self, address: str, ended: Callable[[DialResult], None]) -> None:
        def report(result: DialResult) -> None:
            # While a listed peer refuses a lone starter, `raise_if_refused` does the telling.
            starting = not self.mesh.links and self.age < DISCOVERY_WINDOW
            quiet = starting and parse_address(address) in self._discovery.hints.listed
            if result.refused and not quiet and self._told.get(address) != result.failure:
                self._told = dict([*self._told.items(), (address, result.failure)][-limits.LINKS :])
                log.warning("%s refused this peer: %s", address, result.failure)
            if result.name_taken:
                self._name_clash = (self.host.now(), f"{address} refused this peer: {result.failure}")
            ended(result)

        self._transport.dial(address, report)

    def _on_dialled(self, dialled: str) -> None:
        """An address by which one peer got through is worth telling the others: a published port, say."""
        known = list(self.mesh.membership.me.addresses)
        with contextlib.suppress(UsageError):
            if self.settings.advertise is None and dialled not in known:
                local_only = parse_address(dialled).is_loopback and not parse_address(known[0]).is_loopback
                if not local_only and len(known) < MOST_ADDRESSES:
                    self.mesh.membership.publish(addresses=[*known, dialled])

    def _on_crash(self, error: BaseException) -> None:
        if self._crash is None and not self.closed:
            log.error("background work failed", exc_info=error)
            self._crash = error


def _figures(pulse: Pulse) -> dict[str, Any]:
    return {
        "step": pulse.step,
        "own_steps": pulse.own_steps,
        "bytes_sent": pulse.bytes_sent,
        "bytes_received": pulse.bytes_received,
        "exchanges": pulse.exchanges,
        "disagreement": _finite(pulse.disagreement) if pulse.HasField("disagreement") else None,
        "metrics": {name: _finite(value) for name, value in sorted(pulse.metrics.items())},
    }


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
