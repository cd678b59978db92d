"""What the protocol needs from the world. Real sockets and the simulator both provide it."""

from collections.abc import Callable, Iterable
from random import Random
from typing import Any, Protocol, TypeVar

from peer.wire.peer_pb2 import Frame

T = TypeVar("T")
Payload = bytes | memoryview
Parcel = tuple[Frame, Payload]


class Host(Protocol):
    """Runs the protocol's callbacks one at a time."""

    random: Random

    def now(self) -> float: ...

    def later(self, delay: float, callback: Callable[[], object]) -> None: ...

    def soon(self, callback: Callable[[], object]) -> None:
        """The only method that other threads may use to reach the protocol."""

    def work(self, job: Callable[[], T], then: Callable[[T], object]) -> None:
        """Run `job` away from the protocol's thread, after all earlier jobs."""


class Link(Protocol):
    """Two reliable, ordered lanes to one peer. Whatever is in flight when it breaks is lost."""

    remote: int

    def send(self, frame: Frame) -> None:
        """Use the control lane."""

    def stream(self, parcels: Iterable[Parcel]) -> None:
        """Use the bulk lane. Streams take turns, and a parcel is drawn only when it can leave."""

    def close(self) -> None:
        """Close once the control lane has drained."""


class Service:
    """A part of the protocol. The mesh tells it of links, members and time."""

    def handlers(self) -> dict[str, Callable[[Link, Any, Payload], None]]:
        """Methods by the name of the frame body that they take."""
        return {}

    def link_up(self, link: Link) -> None: ...

    def link_down(self, link: Link) -> None: ...

    def view_changed(self) -> None: ...

    def beat(self) -> None: ...

    def needs(self, remote: int) -> bool:
        """Whether closing the link to `remote` would interrupt work."""
        return False


class Alarm:
    """One wake-up that may be asked for many times; the earliest request wins."""

    def __init__(self, host: Host, callback: Callable[[], None]) -> None:
        self._host = host
        self._callback = callback
        self._due: float | None = None

    def set(self, delay: float = 0.0) -> None:
        due = self._host.now() + delay
        if self._due is None or due < self._due:
            self._due = due
            self._host.later(delay, lambda: self._ring(due))

    def _ring(self, due: float) -> None:
        if due == self._due:
            self._due = None
            self._callback()
