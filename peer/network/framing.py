"""Frames and payloads as gRPC messages: payload, frame, the frame's length.

The payload comes first so that it is aligned, and can be used where it lies.
"""

from collections.abc import Iterator

from google.protobuf.message import DecodeError

from peer import limits
from peer.errors import ProtocolError
from peer.wire.peer_pb2 import Frame


def encode(
    frame: Frame, payload: bytes | memoryview = b"", chunk: int = limits.CHUNK_BYTES
) -> Iterator[bytes]:
    view = memoryview(payload)
    frame.more = max(0, len(view) - chunk)
    header = frame.SerializeToString()
    yield b"".join((view[:chunk], header, len(header).to_bytes(4, "little")))
    for start in range(chunk, len(view), chunk):
        yield bytes(view[start : start + chunk])


class Decoder:
    def __init__(self) -> None:
        self._frame = Frame()
        self._parts: list[bytes | memoryview] = []
        self._missing = 0

    def feed(self, message: bytes) -> tuple[Frame, bytes | memoryview] | None:
        """Take one message; return a frame and its payload once they are whole."""
        if self._missing:
            if not 0 < len(message) <= self._missing:
                raise ProtocolError("it sent a chunk of the wrong size")
            self._parts.append(message)
            self._missing -= len(message)
        else:
            self._frame, first = _split(message)
            self._parts, self._missing = [first], self._frame.more
        if self._missing:
            return None
        parts, self._parts = self._parts, []
        return self._frame, parts[0] if len(parts) == 1 else b"".join(parts)


def _split(message: bytes) -> tuple[Frame, memoryview]:
    view = memoryview(message)
    start = len(view) - 4 - int.from_bytes(view[-4:], "little")
    if start < 0:
        raise ProtocolError("it sent a truncated frame")
    try:
        frame = Frame.FromString(bytes(view[start:-4]))
    except (DecodeError, UnicodeDecodeError):
        raise ProtocolError("it sent a malformed frame") from None
    if start + frame.more > limits.PAYLOAD_BYTES:
        raise ProtocolError(f"it announced a fragment over the limit of {limits.PAYLOAD_BYTES} bytes")
    return frame, view[:start]
