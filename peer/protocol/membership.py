"""Link-state membership: each peer floods a record of its links, and the members are who is reachable."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from peer import limits
from peer.errors import ProtocolError
from peer.protocol.ports import Alarm, Host, Link, Payload, Service
from peer.text import listing, log
from peer.wire.peer_pb2 import DONE, Frame, Record, Records

FORGET_AFTER = 30.0  # an unreachable record may only be ahead of the ones that connect it
BATCH_DELAY_PER_MEMBER = 0.0005  # a recount costs O(n), so large swarms recount less often
LONGEST_BATCH_DELAY = 0.25


def reachable(start: int, neighbours: Callable[[int], Iterable[int]]) -> dict[int, int]:
    """Breadth-first search; maps each vertex found to its parent, and `start` to itself."""
    parents = {start: start}
    queue = [start]
    for vertex in queue:
        for other in neighbours(vertex):
            if other not in parents:
                parents[other] = vertex
                queue.append(other)
    return parents


class Membership(Service):
    def __init__(
        self, host: Host, me: Record, links: Mapping[int, Link], on_change: Callable[[], None]
    ) -> None:
        self.me = me
        # Neither this dict nor a record is changed in place, so any thread may read them.
        self.members: dict[int, Record] = {me.id: me}
        self.digest = 0
        self.changes = 0
        self.leavers: set[int] = set()
        self._host = host
        self._links = links
        self._on_change = on_change
        self._records = {me.id: me}
        self._listed: dict[int, frozenset[int]] = {me.id: frozenset()}
        self._news: dict[int, int] = {}  # record to pass on -> the neighbour that it came from
        self._unreachable_since: dict[int, float] = {}
        self._needs_recount = True
        self._alarm = Alarm(host, self.flush)

    def handlers(self) -> dict[str, Callable[[Link, Any, Payload], None]]:
        return {"records": self._on_records}

    def name_of(self, peer: int) -> str:
        return self._records[peer].name if peer in self._records else "a peer"

    def linked_to(self, peer: int) -> list[int]:
        """The links of `peer` that both ends report."""
        listed = self._listed
        return [other for other in listed[peer] if other in listed and peer in listed[other]]

    def publish(self, **fields: Any) -> None:
        """Change our own record."""
        record = Record()
        record.CopyFrom(self.me)
        for field in fields:
            record.ClearField(field)
        record.MergeFrom(Record(**fields))
        if record != self.me:
            record.version += 1
            self.me = record
            self._store(record, source=record.id)

    def touch(self) -> None:
        """Have every service look at the members again."""
        self._host.later(0.0, self._on_change)

    def send_all(self, link: Link) -> None:
        known = [record for peer, record in self._records.items() if peer not in self._unreachable_since]
        link.send(Frame(records=Records(records=known)))

    def link_up(self, link: Link) -> None:
        self.publish(links=sorted(self._links))
        self.send_all(link)

    def link_down(self, link: Link) -> None:
        self.publish(links=sorted(self._links))

    def beat(self) -> None:
        horizon = self._host.now() - FORGET_AFTER
        for peer in [peer for peer, since in self._unreachable_since.items() if since < horizon]:
            del self._unreachable_since[peer], self._records[peer], self._listed[peer]
            self.leavers.discard(peer)

    def flush(self) -> None:
        """Pass on what is new and recount the members."""
        if not self._news:
            return
        news, self._news = self._news, {}
        for remote, link in self._links.items():
            records = [self._records[peer] for peer, source in news.items() if remote not in (source, peer)]
            if records:
                link.send(Frame(records=Records(records=records)))
        before = self.members
        if self._needs_recount:
            self._recount()
        else:
            self.members = before | {peer: self._records[peer] for peer in news}
        changed = self.members if self._needs_recount else news
        self.digest = (0 if self._needs_recount else self.digest - _sum(before, news)) + _sum(
            self.members, changed
        )
        self.digest, self._needs_recount = self.digest % 2**64, False
        if before.keys() != self.members.keys():
            self.changes += 1
            self._log_changes(before)
        self._on_change()

    def _recount(self) -> None:
        self.members = {peer: self._records[peer] for peer in reachable(self.me.id, self.linked_to)}
        now, outside = self._host.now(), self._records.keys() - self.members.keys()
        self._unreachable_since = {peer: self._unreachable_since.get(peer, now) for peer in outside}

    def _on_records(self, link: Link, message: Records, _: Payload) -> None:
        for record in message.records:
            known = self._records.get(record.id)
            if record.id == self.me.id or (known is not None and known.version >= record.version):
                continue
            if len(record.links) > limits.LINKS + 64 or len(self._records) >= 4 * limits.MEMBERS:
                raise ProtocolError("its member table is past the limits")
            kept = Record()  # a view would keep the whole message alive
            kept.CopyFrom(record)
            self._store(kept, source=link.remote)

    def _store(self, record: Record, source: int) -> None:
        peer, links, before = record.id, frozenset(record.links), self._listed.get(record.id, frozenset())
        # Most changes only add a link between members, which cannot change who they are.
        known = (
            peer in self.members and before <= links and all(end in self.members for end in links - before)
        )
        self._needs_recount = self._needs_recount or not known
        self._records[peer], self._listed[peer] = record, links
        self._unreachable_since.pop(record.id, None)
        self._news[record.id] = source
        self._alarm.set(min(BATCH_DELAY_PER_MEMBER * (len(self._records) - 1), LONGEST_BATCH_DELAY))

    def _log_changes(self, before: Mapping[int, Record]) -> None:
        if self.me.role == DONE:
            return
        size = len(self.members)
        if came := [record.name for peer, record in self.members.items() if peer not in before]:
            log.debug("met %s (%d live)", listing(came), size)
        gone = before.keys() - self.members.keys()
        if left := [before[peer].name for peer in gone & self.leavers]:
            log.info("%s left (%d live)", listing(left), size)
        if lost := [before[peer].name for peer in gone - self.leavers]:
            log.info("lost %s (%d live)", listing(lost), size)


def _sum(records: Mapping[int, Record], peers: Iterable[int]) -> int:
    return sum(peer * (2 * records[peer].version + 1) for peer in peers)
