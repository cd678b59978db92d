"""State transfer: a peer asks a neighbour for its snapshot and gets it in chunks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from peer import limits
from peer.errors import ProtocolError
from peer.protocol.mesh import Mesh
from peer.protocol.ports import Link, Parcel, Payload, Service
from peer.wire.peer_pb2 import Frame, StateChunk, StateRequest, Summary


class Donor(Protocol):
    def snapshot(self, then: Callable[[memoryview | None], None]) -> None:
        """Call back, on the protocol's thread, with the whole state, or with None if it is unfit to give."""

    def position(self) -> Summary:
        """The origin and counters, without the sketch."""

    def reserve(self, size: int) -> memoryview:
        """Room for another peer's state. Raises ProtocolError if no state of this model is so large."""


@dataclass
class _Download:
    link: Link
    number: int
    done: Callable[[memoryview | None, Summary], None]
    buffer: memoryview | None = None
    received: int = 0


class Transfers(Service):
    def __init__(self, mesh: Mesh, donor: Donor) -> None:
        self._mesh = mesh
        self._donor = donor
        self._download: _Download | None = None
        self._requests = 0
        self._uploads: dict[int, int] = {}  # the transfer that each neighbour last asked for
        mesh.add(self)

    def handlers(self) -> dict[str, Callable[[Link, Any, Payload], None]]:
        return {"state_request": self._on_request, "state_chunk": self._on_chunk}

    def fetch(self, link: Link, done: Callable[[memoryview | None, Summary], None]) -> None:
        """Download a neighbour's state. `done` gets None if that fails."""
        self._requests += 1
        self._download = _Download(link, self._requests, done)
        link.send(Frame(state_request=StateRequest(transfer=self._requests)))

    def cancel_uploads(self) -> None:
        for remote, number in list(self._uploads.items()):
            self._refuse(self._mesh.links[remote], number)

    def link_down(self, link: Link) -> None:
        self._uploads.pop(link.remote, None)
        if self._download and self._download.link is link:
            self._end_download(None, Summary())

    def needs(self, remote: int) -> bool:
        return remote in self._uploads or (
            self._download is not None and self._download.link.remote == remote
        )

    def _on_request(self, link: Link, request: StateRequest, _: Payload) -> None:
        number = request.transfer
        if request.received:
            # The run has moved on during a long download; the joiner counts on from where it is now.
            if self._uploads.pop(link.remote, None) == number:
                link.send(Frame(state_chunk=StateChunk(transfer=number, end=self._donor.position())))
            return
        self._uploads[link.remote] = number

        def wanted() -> bool:
            return self._uploads.get(link.remote) == number

        def chunks(state: memoryview) -> Iterator[Parcel]:
            for start in range(0, len(state), limits.CHUNK_BYTES):
                if not wanted():
                    return
                chunk = StateChunk(transfer=number, size=len(state))
                yield Frame(state_chunk=chunk), state[start : start + limits.CHUNK_BYTES]

        def taken(state: memoryview | None) -> None:
            if wanted() and state is None:
                self._refuse(link, number)
            elif state is not None:
                link.stream(chunks(state))

        self._donor.snapshot(taken)

    def _refuse(self, link: Link, number: int) -> None:
        del self._uploads[link.remote]
        link.send(Frame(state_chunk=StateChunk(transfer=number, failed=True)))

    def _on_chunk(self, link: Link, chunk: StateChunk, payload: Payload) -> None:
        download = self._download
        if download is None or download.link is not link or download.number != chunk.transfer:
            return
        if chunk.failed:
            self._end_download(None, Summary())
            return
        if chunk.HasField("end"):
            whole = download.buffer is not None and download.received == len(download.buffer)
            self._end_download(download.buffer if whole else None, chunk.end)
            return
        if download.buffer is None:
            download.buffer = self._donor.reserve(chunk.size)
        stop = download.received + len(payload)
        if stop > len(download.buffer):
            raise ProtocolError("it sent more state than it announced")
        download.buffer[download.received : stop] = payload
        download.received = stop
        if stop == len(download.buffer):
            link.send(Frame(state_request=StateRequest(transfer=download.number, received=True)))

    def _end_download(self, state: memoryview | None, end: Summary) -> None:
        download, self._download = self._download, None
        assert download is not None
        download.done(state, end)
