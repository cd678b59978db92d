"""A link over two gRPC streams. After the handshake it does not matter which end dialled."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from peer import limits
from peer.errors import ProtocolError
from peer.network import framing
from peer.network.rpc import grpc
from peer.protocol.ports import Link, Parcel, Payload
from peer.text import log
from peer.wire.peer_pb2 import Frame

IDLE_PING = 5.0  # keeps middleboxes from forgetting the bulk lane
BULK_SILENCE = 60.0  # one chunk may take this long; heartbeats watch the control lane more closely
CLOSING_GRACE = 0.5
BURST = 0.05  # seconds of a capped link's bandwidth that may leave at once
BROKEN = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError)


class Lane(Protocol):
    """A client's call or a server's context."""

    async def read(self) -> Any: ...

    async def write(self, message: bytes, /) -> None: ...


@dataclass
class Traffic:
    """One peer's byte counts, and its cap over all links."""

    cap: float | None = None
    sent: int = 0
    received: int = 0
    _free_at: float = 0.0

    @property
    def chunk(self) -> int:
        return int(min(max(self.cap * BURST, 1024), limits.CHUNK_BYTES)) if self.cap else limits.CHUNK_BYTES

    def book(self, size: int) -> float:
        """Count bytes about to be sent; return how long the cap wants them to wait."""
        self.sent += size
        if not self.cap:
            return 0.0
        now = asyncio.get_running_loop().time()
        self._free_at = max(self._free_at, now - BURST) + size / self.cap
        return self._free_at - now


class GrpcLink:
    def __init__(self, remote: int, control: Lane, bulk: Lane, traffic: Traffic) -> None:
        self.remote = remote
        self.sent = self.received = 0
        self._control = control
        self._bulk = bulk
        self._traffic = traffic
        self._frames: asyncio.Queue[Frame | None] = asyncio.Queue()
        self._streams: deque[Iterator[Parcel]] = deque()
        self._has_streams = asyncio.Event()
        self._closing = asyncio.Event()
        self._bulk_heard = True

    def send(self, frame: Frame) -> None:
        if not self._closing.is_set():
            self._frames.put_nowait(frame)

    def stream(self, parcels: Iterable[Parcel]) -> None:
        if not self._closing.is_set():
            self._streams.append(iter(parcels))
            self._has_streams.set()

    def close(self) -> None:
        self._closing.set()
        self._streams.clear()
        self._frames.put_nowait(None)

    async def run(self, deliver: Callable[[Link, Frame, Payload], None]) -> None:
        """Carry traffic until either end closes or the connection breaks."""
        control_reader = asyncio.create_task(self._read(self._control, deliver))
        others = (self._read(self._bulk, deliver), self._write_control(), self._write_bulk(), self._watch())
        tasks = [control_reader, *map(asyncio.create_task, others)]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            # A goodbye may be on its way, in either direction.
            await asyncio.wait([control_reader], timeout=CLOSING_GRACE)
        finally:
            self.close()
            for task in tasks:
                task.cancel()
            results = await asyncio.gather(*tasks, return_exceptions=True)
            del self._control, self._bulk  # gRPC keeps a connection open for as long as its call object lives
            for result in results:
                if isinstance(result, ProtocolError):
                    log.warning("dropped a link: %s", result)
                elif isinstance(result, Exception) and not isinstance(result, BROKEN):
                    raise result

    async def _read(self, lane: Lane, deliver: Callable[[Link, Frame, Payload], None]) -> None:
        decoder = framing.Decoder()
        while isinstance(message := await lane.read(), bytes):
            self.received += len(message)
            self._traffic.received += len(message)
            self._bulk_heard = self._bulk_heard or lane is self._bulk
            if parcel := decoder.feed(message):
                deliver(self, *parcel)
                if parcel[0].HasField("goodbye"):
                    return

    def _book(self, message: bytes) -> float:
        self.sent += len(message)
        return self._traffic.book(len(message))

    async def _write_control(self) -> None:
        while (frame := await self._frames.get()) is not None:
            for message in framing.encode(frame):
                self._book(message)  # counted against the cap, but never held back
                await self._control.write(message)

    async def _write_bulk(self) -> None:
        while True:
            if not self._streams:
                self._has_streams.clear()
                await self._has_streams.wait()
                continue
            stream = self._streams.popleft()
            if (parcel := next(stream, None)) is None:
                continue
            self._streams.append(stream)
            for message in framing.encode(*parcel, chunk=self._traffic.chunk):
                if (wait := self._book(message)) > 0:
                    await asyncio.sleep(wait)
                await self._bulk.write(message)
            del parcel, message  # an idle link must not keep a snapshot alive

    async def _watch(self) -> None:
        silent_for = 0.0
        while silent_for < BULK_SILENCE and not self._closing.is_set():
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._closing.wait(), IDLE_PING)
            silent_for, self._bulk_heard = 0.0 if self._bulk_heard else silent_for + IDLE_PING, False
            if not self._streams:
                self.stream([(Frame(), b"")])
