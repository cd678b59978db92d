"""Who a peer says it is, and the first way in which another differs."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from peer import limits
from peer.errors import ProtocolError, UsageError
from peer.text import first_difference
from peer.wire.peer_pb2 import Hello

PROTOCOL = 1
_TOO_LARGE = f"the model's list of tensors is over the limit of {limits.MANIFEST_BYTES} bytes"


@dataclass(frozen=True)
class Identity:
    id: int
    name: str
    run: str
    algorithm: str = ""  # none for a peer that only averages
    manifest: Sequence[str] = ()

    def __post_init__(self) -> None:
        if sum(len(line.encode()) + 1 for line in self.manifest) > limits.MANIFEST_BYTES:
            raise UsageError(_TOO_LARGE)

    @staticmethod
    def of(hello: Hello) -> "Identity":
        return Identity(hello.id, hello.name, hello.run, hello.algorithm, _unpack(hello.manifest))

    @cached_property
    def _packed_manifest(self) -> bytes:
        return zlib.compress("\n".join(self.manifest).encode())

    def hello(self, token: int, dialled: str) -> Hello:
        return Hello(
            protocol=PROTOCOL,
            token=token,
            id=self.id,
            name=self.name,
            run=self.run,
            algorithm=self.algorithm,
            manifest=self._packed_manifest,
            dialled=dialled,
        )

    def objection(self, hello: Hello) -> str:
        """Why the two cannot work together, in words that fit both ends; empty if they can."""

        def differ(what: str, ours: object, theirs: object) -> str:
            return f"{what}: '{self.name}' has {ours}, '{hello.name[:128]}' has {str(theirs)[:300]}"

        if hello.protocol != PROTOCOL:
            return differ("different versions of peer", f"protocol {PROTOCOL}", f"protocol {hello.protocol}")
        if hello.run != self.run:
            return differ("different runs", f"run '{self.run}'", f"run '{hello.run}'")
        if hello.algorithm != self.algorithm:
            return differ("different algorithms", self.algorithm or "none", hello.algorithm or "none")
        if hello.manifest == self._packed_manifest:
            return ""
        try:
            difference = first_difference(self.manifest, _unpack(hello.manifest))
        except ProtocolError as error:
            return str(error)
        return differ("different models", *difference) if difference else ""


def _unpack(manifest: bytes) -> list[str]:
    inflater = zlib.decompressobj()
    try:
        text = inflater.decompress(manifest, limits.MANIFEST_BYTES).decode()
    except (zlib.error, UnicodeDecodeError):
        raise ProtocolError("the model's list of tensors is malformed") from None
    if not inflater.eof:
        raise ProtocolError(_TOO_LARGE)
    return text.split("\n") if text else []
