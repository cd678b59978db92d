"""Who a peer says it is, and the first way in which another differs."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from peer import limits
from peer.errors import UsageError
from peer.text import first_difference
from peer.wire.peer_pb2 import Hello

PROTOCOL = 1


@dataclass(frozen=True)
class Identity:
    id: int
    name: str
    run: str
    algorithm: str = ""  # none for a peer that only averages
    manifest: Sequence[str] = ()

    def __post_init__(self) -> None:
        if sum(len(line.encode()) + 1 for line in self.manifest) > limits.MANIFEST_BYTES:
            raise UsageError(
                f"the model's list of tensors is over the limit of {limits.MANIFEST_BYTES} bytes"
            )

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
        inflater = zlib.decompressobj()
        try:
            lines = inflater.decompress(hello.manifest, limits.MANIFEST_BYTES).decode().split("\n")
        except (zlib.error, UnicodeDecodeError):
            return "the model's list of tensors is malformed"
        if not inflater.eof:
            return f"the model's list of tensors is over the limit of {limits.MANIFEST_BYTES} bytes"
        difference = first_difference(self.manifest or [""], lines)
        return differ("different models", *difference) if difference else ""
