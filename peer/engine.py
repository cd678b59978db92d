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

from peer import forks, threads
from peer.address import Address, parse_address
from peer.errors import PeerError, PeerTimeoutError, UsageError
from peer.layout import Layout
from peer.neighbourhood import Neighbourhood, Wait
from peer.network import local_peers
from peer.network.handshake import Identity
from peer.network.interfaces import local_hosts
from peer.network.link import GrpcLink, Traffic
from peer.network.search import Search
from peer.network.secret import load_secret
from peer.network.tls import derive_credentials
from peer.network.transport import Transport
from peer.protocol.dialling import DialResult
from peer.protocol.rounds import Call, Mean
from peer.protocol.stack import Stack
from peer.settings import Settings
from peer.status import figures, member_ids, member_table, neighbour_graph_gap
from peer.tensors.averaging import Bundle, combine
from peer.text import listing, log, show_log
from peer.wire.peer_pb2 import Pulse, Record

MOST_ADDRESSES = 10

T = TypeVar("T")


def new_name() -> str:
    return f"{socket.gethostname().split('.')[0][:100]}-{secrets.token_hex(3)}"


class Engine:
    def __init__(
        self, settings: Settings, name: str, layout: Layout, algorithm: str, manifest: Sequence[str] = ()
    ) -> None:
        if settings.run is None:
            raise UsageError("run: give the run a name, as a keyword, in PEER_RUN or in peer.toml")
        show_log(settings.log_format)
        self.settings = settings
        self.identity = Identity(secrets.randbits(64), name, settings.run, algorithm, manifest)
        self.traffic = Traffic(cap=settings.max_bandwidth)
        self.address = ""
        self.http: str | None = None  # the dashboard's address
        self.closed = False
        self.figures: Callable[[], Pulse] = Pulse  # a trainer's step and metrics
        self.neighbourhood: Neighbourhood | None = None
        self._layout = layout
        self._credentials = derive_credentials(load_secret(settings))
        self.search = Search(settings)
        self._crash: BaseException | None = None
        self._cleanup = contextlib.ExitStack()
        self._dashboard = contextlib.ExitStack()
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
        try:
            self._serve_dashboard()
        except BaseException:
            self.close(linger=False)
            raise

    def close(self, linger: bool) -> None:
        """With `linger`, first let the neighbours have the last mean."""
        if self.closed or self._process != os.getpid():
            return
        try:
            if linger and self._crash is None:
                if self.neighbourhood:
                    self.host.soon(partial(self.neighbourhood.lockstep.stand_aside, confirm=True))
                threads.wait(self.until(lambda: not self._owes()))
        finally:
            self.closed = True
            atexit.unregister(self.close)
            self._dashboard.close()
            threads.wait(self._close())
            self.host.close()

    def drive(
        self,
        work: Coroutine[Any, Any, T],
        abandon: Callable[[], None],
        give_up: Callable[[], object],
        timeout: float | None = None,
    ) -> T:
        """Run an algorithm's work on this thread. `abandon` makes it go on without the others."""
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
                    self.host.soon(abandon)

        try:
            request = work.send(None)
            while True:
                request = work.send(answer(request))
        except StopIteration as end:
            result: T = end.value
            return result
        except BaseException:
            work.close()
            self.host.soon(abandon)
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

    def status(self) -> dict[str, Any]:
        records, lockstep = self.mesh.membership.members, self.neighbourhood
        own = self.stack.heartbeats.fresh_pulse()
        return {
            "run": self.identity.run,
            "name": self.identity.name,
            "address": self.address,
            "http": self.http,
            **figures(own),
            "steps": self.settings.steps,
            "left": member_ids(self.mesh.membership.leavers),
            "graph_changes": self.mesh.membership.changes,
            "spectral_gap": lockstep.spectral_gap
            if lockstep and lockstep.in_use
            else neighbour_graph_gap(records),
            "members": member_table(records, self.stack.heartbeats.pulses | {self.mesh.id: own}),
        }

    async def _start(self, me: Record, extend: Callable[[Stack], None]) -> None:
        self.stack = Stack(self.host, me, self._dial, combine, self._pulse)
        self.mesh = self.stack.mesh
        if self.settings.topology != "auto":
            self.stack.overlay.topology = self._layout.neighbours
        self.transport = Transport(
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
            port = await self.transport.listen(listen)
        except BaseException:
            self.mesh.close()
            raise
        own = [Address(host, port) for host in local_hosts(listen.host)]
        addresses = [] if advertise == "none" else [advertise] if isinstance(advertise, Address) else own
        self.address = str((addresses or own)[0])
        self.mesh.membership.publish(addresses=[str(address) for address in addresses])
        self.mesh.membership.flush()
        nearest = Address("127.0.0.1", port) if Address(listen.host, 0).is_wildcard else own[0]
        self._cleanup.enter_context(local_peers.registered(nearest))
        self.search.start(self.stack, port)

    def _serve_dashboard(self) -> None:
        if http := self.settings.http:
            from peer.dashboard import serve

            port = self._dashboard.enter_context(serve(http.host, http.port or 0, self.status))
            self._dashboard.enter_context(forks.keep_from_children(port=port))
            self.http = str(Address(local_hosts(http.host)[0], port))
            log.info("dashboard on http://%s", self.http)

    async def _close(self) -> None:
        self.mesh.close()
        self._cleanup.close()
        await asyncio.gather(self.search.close(), self.transport.close())

    def _owes(self) -> bool:
        return self.stack.rounds.owes_result or bool(
            self.neighbourhood and self.neighbourhood.lockstep.owes_shares
        )

    def _pulse(self) -> Pulse:
        pulse = self.figures()
        pulse.bytes_sent, pulse.bytes_received = self.traffic.sent, self.traffic.received
        for remote, link in self.mesh.links.copy().items():
            assert isinstance(link, GrpcLink)
            round_trip = self.stack.heartbeats.round_trip(remote)
            pulse.links.add(
                remote=remote, bytes_sent=link.sent, bytes_received=link.received, round_trip=round_trip
            )
        return pulse

    def _dial(self, address: str, ended: Callable[[DialResult], None]) -> None:
        self.transport.dial(address, self.search.noting(address, ended))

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
