"""Where other peers might be: `peers`, the peer file, DNS and mDNS. Hints only, never liveness."""

import asyncio
import logging
import socket
import threading
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from peer.address import Address, parse_address
from peer.errors import PeerError, UsageError
from peer.network.interfaces import interfaces
from peer.network.peer_file import read_peer_file
from peer.settings import Settings

if TYPE_CHECKING:
    from peer.network.mdns import Mdns

log = logging.getLogger("peer")

POLL_EVERY = 1.0  # the peer file, and names that do not resolve: someone is probably waiting for them
RESOLVE_EVERY = 5.0  # a restarted container keeps its name and changes its address
MAX_LOOKUPS = 32  # each takes a thread
CLOSE_GRACE = 0.2  # for threads; one that is stuck in the resolver is left to end by itself

_T = TypeVar("_T")


@dataclass(frozen=True)
class Hints:
    """Addresses worth dialling. They may include this peer's own."""

    # IP addresses from `peers` and `peers_file`, with every DNS record of a name.
    listed: frozenset[Address] = frozenset()
    # From mDNS.
    found: frozenset[Address] = frozenset()
    # Listed names that have no address yet, with the reason.
    unresolved: Mapping[Address, str] = field(default_factory=dict)
    # For each listed IP address that came from a name, that name.
    names: Mapping[Address, Address] = field(default_factory=dict)


class Discovery:
    """Keeps `hints` current, and calls `on_change` on the event loop after each change."""

    def __init__(self, settings: Settings, on_change: Callable[[Hints], None]) -> None:
        self._settings = settings
        self._on_change = on_change
        self._file = settings.peers_file and settings.peers_file.absolute()  # the script may chdir
        self._stamp = self._file_stamp()
        self._entries = self._read_entries()
        self._records: dict[Address, list[Address]] = {}
        self._failures: dict[Address, str] = {}
        self._found: frozenset[Address] = frozenset()
        self._mdns_state = "mDNS" if settings.mdns else "mDNS off"
        self._resolvers: dict[Address, asyncio.Task[None]] = {}
        self._lookups = asyncio.Semaphore(MAX_LOOKUPS)
        self._tasks: set[asyncio.Task[None]] = set()
        self._threads = _Threads()
        self._changed = asyncio.Event()
        self.hints = self._collect()

    def start(self, instance: str, listen_host: str, port: int | None) -> None:
        """Starts looking, in the background. With no `port`, this peer is not announced."""
        self._spawn(self._publish())
        if self._settings.mdns:
            self._spawn(self._run_mdns(instance, listen_host, port))
        if self._file:
            self._spawn(self._watch_file())
        self._follow_names()

    async def close(self) -> None:
        tasks, self._tasks = self._tasks, set()
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)
        await self._threads.wait(CLOSE_GRACE)

    def describe(self) -> str:
        """What is being tried, as a phrase for the log."""
        peers = self._settings.peers
        parts = [self._mdns_state]
        if peers:
            more = f" and {len(peers) - 3} more" if len(peers) > 3 else ""
            parts.append(f"peers {', '.join(map(str, peers[:3]))}{more}")
        if self._file:
            parts.append(f"peer file {self._settings.peers_file}")
        return "; ".join(parts)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _publish(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            if (hints := self._collect()) != self.hints:
                self.hints = hints
                try:
                    self._on_change(hints)
                except Exception:  # a bug in the caller must not end discovery
                    log.exception("could not use the discovered addresses")

    def _collect(self) -> Hints:
        literal = {entry for entry in self._entries if entry.is_ip}
        named = [entry for entry in self._entries if entry not in literal]
        names = {ip: name for name in named for ip in self._records.get(name, ()) if ip not in literal}
        unresolved = {
            name: self._failures.get(name, "not resolved yet") for name in named if name not in self._records
        }
        return Hints(frozenset(literal.union(names)), self._found, unresolved, names)

    def _read_entries(self) -> list[Address]:
        in_file = read_peer_file(self._file) if self._file else []
        return [*self._settings.peers, *(entry.address for entry in in_file)]

    def _file_stamp(self) -> tuple[int, ...] | None:
        with suppress(OSError):
            if self._file:
                status = self._file.stat()
                return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return None

    async def _watch_file(self) -> None:
        while True:
            await asyncio.sleep(POLL_EVERY)
            try:
                # In threads, so that a stalled network file system cannot stall heartbeats.
                if (stamp := await self._threads.run(self._file_stamp)) != self._stamp:
                    self._stamp = stamp
                    self._entries = await self._threads.run(self._read_entries)
                    self._follow_names()
                    self._changed.set()
            except UsageError as error:
                log.warning("%s; keeping the last good list of peers", error)
            except OSError:  # no thread to be had; try again at the next poll
                pass

    def _follow_names(self) -> None:
        names = {entry for entry in self._entries if not entry.is_ip}
        for name in self._resolvers.keys() - names:
            self._resolvers.pop(name).cancel()
            self._records.pop(name, None)
            self._failures.pop(name, None)
        for name in names - self._resolvers.keys():
            self._resolvers[name] = self._spawn(self._keep_resolving(name))

    async def _keep_resolving(self, name: Address) -> None:
        while True:
            before = self._records.get(name), self._failures.get(name)
            try:
                async with self._lookups:
                    lookup = self._threads.run(lambda: _look_up(name))
                    # A hung look-up gives up its turn, so that it cannot hold back the other names.
                    await asyncio.wait([lookup], timeout=POLL_EVERY)
                self._records[name] = await lookup
            except OSError as error:
                self._failures[name] = _reason(error)  # its last addresses, if any, stay
            if before != (self._records.get(name), self._failures.get(name)):
                self._changed.set()
            await asyncio.sleep(RESOLVE_EVERY if name in self._records else POLL_EVERY)

    async def _run_mdns(self, instance: str, listen_host: str, port: int | None) -> None:
        def on_found(found: frozenset[Address]) -> None:
            self._found = found
            self._changed.set()

        def prepare() -> "Mdns":
            from peer.network.mdns import Mdns  # zeroconf is slow to import, hence the thread

            return Mdns(self._settings.run or "", instance, listen_host, port, on_found)

        try:
            mdns = await self._threads.run(prepare)
            self._mdns_state = f"mDNS on {', '.join(mdns.interfaces)}"
            await mdns.run()
        except Exception as error:  # whatever went wrong, listed peers still work
            self._mdns_state = f"mDNS failed: {_reason(error)}"
            log.warning("%s", self._mdns_state)


async def resolve(address: Address) -> list[Address]:
    """Every IP address of `address`, IPv4 first."""
    if address.is_ip:
        return [address]
    try:
        return await _Threads().run(lambda: _look_up(address))
    except OSError as error:
        raise PeerError(f"cannot resolve {address.host}: {_reason(error)}") from None


def _look_up(name: Address) -> list[Address]:
    if name.is_loopback:
        # Hosts files often give localhost one family, and the server may be on the other.
        hosts = ["127.0.0.1", *(["::1"] if any("::1" in interface for interface in interfaces()) else [])]
    else:
        # As bytes, so that the resolver is the only judge of the name.
        records = socket.getaddrinfo(name.host.encode(), None, type=socket.SOCK_STREAM)
        hosts = [str(record[4][0]) for record in records]
    found = set()
    for host in hosts:
        with suppress(UsageError):  # DNS filters answer 0.0.0.0
            found.add(parse_address(host, name.port))
    if not found:
        raise OSError("it has no address that can be dialled")
    return sorted(found, key=lambda address: (":" in address.host, address))


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


class _Threads:
    """Runs blocking calls on daemon threads. An executor's are joined at exit, so one hung call hangs it."""

    def __init__(self) -> None:
        self._running: set[threading.Thread] = set()

    def run(self, call: Callable[[], _T]) -> asyncio.Future[_T]:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[_T] = loop.create_future()

        def deliver(settle: Callable[[Any], None], outcome: object) -> None:
            thread.join()  # it has nothing left to do but return
            self._running.discard(thread)
            if not future.done():
                settle(outcome)
                future.exception()  # its waiter may be gone, and asyncio would log that

        def work() -> None:
            outcome: tuple[Callable[[Any], None], object]
            try:
                outcome = future.set_result, call()
            except Exception as error:
                outcome = future.set_exception, error
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(deliver, *outcome)

        thread = threading.Thread(target=work, name="peer-discovery", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:  # the interpreter is shutting down, or out of threads
            raise OSError(str(error)) from None
        self._running.add(thread)
        return future

    async def wait(self, timeout: float) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout
        while self._running and loop.time() < deadline:
            await asyncio.sleep(0.005)
