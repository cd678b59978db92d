"""A peer's links, and the services that share them."""

from collections.abc import Callable
from typing import Any

from peer import limits
from peer.errors import ProtocolError
from peer.protocol.membership import Membership
from peer.protocol.ports import Host, Link, Payload, Service
from peer.text import log
from peer.wire.peer_pb2 import Frame, Goodbye, Record, Welcome

BEAT = 0.5  # eight of these fit in the silence that ends a link


class Mesh:
    def __init__(self, host: Host, me: Record) -> None:
        self.host = host
        self.id = me.id
        self.links: dict[int, Link] = {}
        self.closed = False
        self.membership = Membership(host, me, self.links, self._view_changed)
        self._services: list[Service] = []
        self._handlers: dict[str, Callable[[Link, Any, Payload], None]] = {"goodbye": self._on_goodbye}
        self.add(self.membership)
        host.later(BEAT, self._beat)

    def add(self, service: Service) -> None:
        # Membership goes last, so that a new neighbour hears of open rounds before it counts us in.
        self._services.insert(max(len(self._services) - 1, 0), service)
        self._handlers.update(service.handlers())

    def admit(self, remote: int, name: str) -> Welcome:
        """Answer a peer that has dialled us and is of our run."""
        members = self.membership.members
        if remote == self.id or remote in self.links:
            return Welcome(id=self.id, answer=Welcome.REDUNDANT)
        if self.closed:
            reason = "it is shutting down"
        elif len(self.links) >= limits.LINKS:
            reason = f"it is at the limit of {limits.LINKS} links"
        elif remote not in members and len(members) >= limits.MEMBERS:
            reason = f"the swarm is at the limit of {limits.MEMBERS} members"
        elif remote not in members and any(record.name == name for record in members.values()):
            reason = f"the name '{name}' is taken by a live peer (is state_dir a copy?)"
            return Welcome(id=self.id, answer=Welcome.NAME_TAKEN, reason=reason)
        else:
            return Welcome(id=self.id)
        return Welcome(id=self.id, answer=Welcome.LATER, reason=reason)

    def attach(self, link: Link) -> None:
        if self.closed:
            link.close()
            return
        if crossed := self.links.get(link.remote):
            # Both dialled at once. The lower id keeps its own link and closes the other,
            # so neither end is ever without one.
            if self.id > link.remote:
                self.host.later(10 * BEAT, link.close)
                return
            self.drop(crossed)
        self.links[link.remote] = link
        for service in self._services:
            service.link_up(link)

    def drop(self, link: Link) -> None:
        """Forget a link, whether it broke or we are done with it."""
        link.close()
        if self.links.get(link.remote) is link:
            del self.links[link.remote]
            if not self.closed:
                for service in self._services:
                    service.link_down(link)

    def receive(self, link: Link, frame: Frame, payload: Payload) -> None:
        kind = frame.WhichOneof("body")
        if kind not in self._handlers or self.links.get(link.remote) is not link:
            return
        try:
            self._handlers[kind](link, getattr(frame, kind), payload)
        except ProtocolError as error:
            log.warning("dropped the link to %s: %s", self.membership.name_of(link.remote), error)
            self.drop(link)

    def is_needed(self, remote: int) -> bool:
        return any(service.needs(remote) for service in self._services)

    def close(self) -> None:
        self.closed = True
        for link in list(self.links.values()):
            link.send(Frame(goodbye=Goodbye(leaving=True)))
            self.drop(link)

    def _on_goodbye(self, link: Link, goodbye: Goodbye, _: Payload) -> None:
        if goodbye.leaving:
            self.membership.leavers.add(link.remote)
        self.drop(link)

    def _view_changed(self) -> None:
        if not self.closed:
            for service in self._services:
                service.view_changed()

    def _beat(self) -> None:
        if not self.closed:
            self.host.later(BEAT, self._beat)
            for service in self._services:
                service.beat()
