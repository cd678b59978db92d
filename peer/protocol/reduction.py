"""One attempt at a mean: each piece is summed up a spanning tree and handed back down.

The root rotates by piece. One peer computes each piece, so all get the same bits.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from peer.errors import PeerError, ProtocolError
from peer.protocol.membership import reachable
from peer.protocol.mesh import Mesh
from peer.protocol.ports import Link, Parcel, Payload
from peer.wire.peer_pb2 import Attempt, Frame, Piece

Part = tuple[Piece, Payload]
# Adds payloads of one element kind and divides by the last argument.
Combine = Callable[[int, Sequence[Payload], float], Payload]


class Contribution(Protocol):
    """One caller's input, cut into pieces. All callers must have the same signature."""

    pieces: int
    signature: bytes
    description: str
    weight: float

    def read(self, index: int) -> tuple[int, Payload]:
        """A piece's element kind, and its values times the weight."""


class Reduction:
    def __init__(
        self,
        mesh: Mesh,
        attempt: Attempt,
        key: int,
        combine: Combine,
        frame: Callable[[Piece], Frame],
        on_end: Callable[[str], None],
    ) -> None:
        self.attempt = attempt
        self.key = key
        self.entered = False
        self.abandoned = False
        self.means: dict[int, Part] = {}
        self._mesh = mesh
        self._combine = combine
        self._frame = frame
        self._on_end = on_end  # takes a failure, or nothing once every mean is here
        self._source: Contribution | None = None
        self._members = list(attempt.members)
        self._here = self._members.index(mesh.id)
        self._graph: list[list[int]] = [[] for _ in self._members]
        for one, other in zip(attempt.edges[::2], attempt.edges[1::2], strict=True):
            self._graph[one].append(other)
            self._graph[other].append(one)
        self.partners = {self._members[other] for other in self._graph[self._here]}
        self._trees: dict[int, tuple[int | None, list[int]]] = {}
        self._sums: dict[int, dict[int, Part]] = {}

    @property
    def complete(self) -> bool:
        return len(self.means) == self.attempt.pieces

    def enter(self, source: Contribution | None) -> None:
        """Start sending. Without a source this peer only relays."""
        self.entered, self._source = True, source
        for index in range(self.attempt.pieces):
            self._pass_up(index)

    def abandon(self) -> None:
        self.abandoned, self._source, self._sums = True, None, {}

    def receive(self, link: Link, piece: Piece, payload: Payload) -> None:
        if piece.index >= self.attempt.pieces or any(at >= len(self._members) for at in piece.absent):
            raise ProtocolError("it sent a piece that is not part of the round")
        if piece.final:
            self._pass_down(piece, payload)
        elif not self.abandoned:
            if link.remote not in self._tree(piece.index)[1]:
                raise ProtocolError("it sent a sum that should go to another peer")
            self._sums.setdefault(piece.index, {})[link.remote] = (piece, payload)
            self._pass_up(piece.index)

    def _tree(self, index: int) -> tuple[int | None, list[int]]:
        """This peer's parent and children for a piece."""
        root = index % len(self._members)
        if root not in self._trees:
            parents = reachable(root, self._graph.__getitem__)
            children = [self._members[v] for v in self._graph[self._here] if parents[v] == self._here]
            self._trees[root] = (None if root == self._here else self._members[parents[self._here]], children)
        return self._trees[root]

    def _pass_up(self, index: int) -> None:
        parent, children = self._tree(index)
        if not self.entered or len(self._sums.get(index, ())) < len(children):
            return
        received = self._sums.pop(index, {})
        parts = [received[child] for child in children]
        source = self._source

        def total() -> Part | str:
            try:
                return self._total(index, source, parts, final=parent is None)
            except PeerError as error:
                return str(error)

        def forward(part: Part | str) -> None:
            if self.abandoned:
                return
            if isinstance(part, str):
                self._on_end(part)
            elif parent is None:
                self._pass_down(*part)
            else:
                self._send(parent, lambda: part)

        if parent is not None and not children:
            # A leaf has nothing to add. Its input is read as it leaves, so it is never held twice.
            self._send(parent, lambda: self._total(index, source, [], final=False))
        else:
            self._mesh.host.work(total, forward)

    def _total(self, index: int, source: Contribution | None, parts: list[Part], final: bool) -> Part:
        if source is None:
            own: Part = (Piece(absent=[self._here]), b"")
        else:
            kind, values = source.read(index)
            own = (Piece(kind=kind, weight=source.weight), values)
        parts = [own, *parts]
        piece = Piece(
            attempt=self.key,
            index=index,
            final=final,
            kind=max(header.kind for header, _ in parts),
            weight=sum(header.weight for header, _ in parts),
            absent=[member for header, _ in parts for member in header.absent],
        )
        payloads = [payload for header, payload in parts if header.weight]
        return piece, self._combine(piece.kind, payloads, piece.weight if final else 1.0) if payloads else b""

    def _pass_down(self, piece: Piece, payload: Payload) -> None:
        if piece.index in self.means:
            return
        self.means[piece.index] = (piece, payload)
        for child in self._tree(piece.index)[1]:
            self._send(child, lambda: (piece, payload))
        if self.complete:
            self._source = None
            self._on_end("")

    def _send(self, remote: int, part: Callable[[], Part]) -> None:
        def parcel() -> Iterator[Parcel]:
            if not self.abandoned:
                piece, payload = part()
                yield self._frame(piece), payload

        if not self.abandoned and (link := self._mesh.links.get(remote)):
            link.stream(parcel())
