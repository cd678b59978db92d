"""A round that hands every peer's bytes to all, beside taking a mean."""

import hashlib
from collections.abc import Sequence

from peer.errors import PeerError
from peer.tensors.averaging import GATHERED, Bundle

PIECE_BYTES = 1 << 16  # a thousand peers' worth fits in one payload
HEADER = 12  # the sender's id and the length


class Gathering:
    """`note` is short, and may differ in length between peers; `rows` may not."""

    def __init__(self, sender: int, note: bytes, rows: bytes, bundle: Bundle) -> None:
        self.bundle = bundle
        self.weight = bundle.weight
        self._parts = [note, *(rows[at : at + PIECE_BYTES] for at in range(0, len(rows), PIECE_BYTES))]
        self._sender = sender
        self._size = len(rows)
        self.pieces = len(self._parts) + bundle.pieces
        self.signature = hashlib.sha256(bundle.signature + str(len(rows)).encode()).digest()[:16]
        self.description = bundle.description

    def read(self, index: int) -> tuple[int, bytes | memoryview]:
        if index >= len(self._parts):
            return self.bundle.read(index - len(self._parts))
        part = self._parts[index]
        return GATHERED, self._sender.to_bytes(8, "little") + len(part).to_bytes(4, "little") + part

    def fill(self, payloads: Sequence[bytes | memoryview]) -> tuple[list[bytes], list[bytes]]:
        """Put the mean into the bundle. Returns each peer's note and rows, in one order on all peers."""
        notes, *pieces = (_split(memoryview(payload)) for payload in payloads[: len(self._parts)])
        senders = sorted(notes)
        rows = [b"".join(piece.get(sender, b"") for piece in pieces) for sender in senders]
        if any(len(own) != self._size for own in rows):
            raise PeerError("a peer sent rows of the wrong size")
        self.bundle.fill(payloads[len(self._parts) :])
        return [bytes(notes[sender]) for sender in senders], rows


def _split(payload: memoryview) -> dict[int, memoryview]:
    parts = {}
    while payload:
        end = HEADER + int.from_bytes(payload[8:HEADER], "little")
        parts[int.from_bytes(payload[:8], "little")], payload = payload[HEADER:end], payload[end:]
    return parts
