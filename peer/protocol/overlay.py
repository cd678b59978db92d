"""Neighbour choice: the members on two hashed rings, and the nearest on each side of each.

That is at most four neighbours, a graph that mixes fast, and few edges changed by a join or a death.
Under a named topology the rings stay linked, so that one death cannot split the swarm, but carry no tensors.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from hashlib import blake2b

from peer.protocol.membership import reachable
from peer.protocol.mesh import Mesh
from peer.protocol.ports import Link, Service

RINGS = 2
GIVE_UP_AFTER = 5.0  # both ends have had time to dial, at any round trip
BRIDGE_AFTER = 0.3  # the link that a peer joins by is usually replaced sooner
PRUNE_AFTER = 5.0


@lru_cache(maxsize=1 << 15)
def _place(ring: int, name: str) -> bytes:
    return blake2b(f"{ring}:{name}".encode(), digest_size=8).digest()


class Overlay(Service):
    def __init__(self, mesh: Mesh) -> None:
        self.neighbours: set[int] = set()  # linked, and wanted by either end
        self.missing: dict[int, float] = {}  # wanted but not linked, and since when
        self.errands: dict[int, float] = {}  # members to link to once more, to finish an exchange
        # From the members' sorted names and our place among them, to our neighbours' places.
        self.topology: Callable[[Sequence[str], int], list[int]] | None = None
        self._mesh = mesh
        self._on_rings: set[int] = set()
        self._on_topology: tuple[int, set[int]] = (-1, set())
        self._bridges: set[int] = set()
        self._extra: set[int] = set()
        self._rings: list[list[int]] = []
        self._rings_built_at = -1
        self._spare_since: dict[int, float] = {}
        mesh.add(self)

    @property
    def complete(self) -> bool:
        """Whether every wanted link is up or has been given up."""
        return all(self._given_up(peer) for peer in self.missing)

    def chosen_links(self, peer: int) -> list[int]:
        """The links of any member that one of their ends wants."""
        members = self._mesh.membership.members
        own = members[peer].chosen[:]
        linked = (other for other in self._mesh.membership.linked_to(peer) if other in members)
        return [other for other in linked if other in own or peer in members[other].chosen[:]]

    def want_too(self, members: set[int]) -> None:
        if members != self._extra:
            self._extra = members
            self.view_changed()
            self._mesh.membership.touch()

    def link_down(self, link: Link) -> None:
        self.neighbours.discard(link.remote)
        self._spare_since.pop(link.remote, None)

    def beat(self) -> None:
        self._bridges = self._find_bridges()
        if self.missing or self._spare_since:
            self.view_changed()
        now = self._mesh.host.now()
        for remote, since in list(self._spare_since.items()):
            in_use = remote in self.neighbours or remote in self._on_rings or self._mesh.is_needed(remote)
            if now - since > PRUNE_AFTER and not in_use:
                self._mesh.drop(self._mesh.links[remote])

    def view_changed(self) -> None:
        mesh, now = self._mesh, self._mesh.host.now()
        members = mesh.membership.members
        self._on_rings = self._nearest_on_rings()
        wanted = (self._topology_neighbours() | self._extra) & members.keys()
        self.missing = {
            peer: self.missing.get(peer, now) for peer in (wanted | self._on_rings) - mesh.links.keys()
        }
        mesh.membership.publish(chosen=sorted(wanted & mesh.links.keys()))
        linked = mesh.links.keys() & members.keys()
        self.neighbours = {peer for peer in linked if peer in wanted or mesh.id in members[peer].chosen}
        self._spare_since = {peer: self._spare_since.get(peer, now) for peer in linked - self.neighbours}
        self.neighbours |= self._bridges & linked

    def _find_bridges(self) -> set[int]:
        """Links that nobody chose, but that are all that joins two parts of the swarm."""
        now = self._mesh.host.now()
        aged = {peer for peer, since in self._spare_since.items() if now - since >= BRIDGE_AFTER}
        return aged - reachable(self._mesh.id, self.chosen_links).keys() if aged else aged

    def _given_up(self, peer: int) -> bool:
        since = self.missing.get(peer)
        return since is not None and self._mesh.host.now() - since > GIVE_UP_AFTER

    def _topology_neighbours(self) -> set[int]:
        membership = self._mesh.membership
        if self.topology is None:
            return self._on_rings
        if self._on_topology[0] != membership.changes:
            order = sorted(membership.members.values(), key=lambda record: (record.name, record.id))
            here = [record.id for record in order].index(self._mesh.id)
            places = self.topology([record.name for record in order], here)
            self._on_topology = (membership.changes, {order[place].id for place in places})
        return self._on_topology[1]

    def _nearest_on_rings(self) -> set[int]:
        """The nearest usable member in each direction, and any nearer ones that are still worth dialling."""
        mesh, membership = self._mesh, self._mesh.membership
        members = membership.members

        def dialable(peer: int) -> bool:
            return bool(membership.me.addresses or members[peer].addresses) or peer in mesh.links

        if len(members) <= 2 * RINGS + 1:
            return {peer for peer in members if peer != mesh.id and dialable(peer)}
        if self._rings_built_at != membership.changes:
            self._rings_built_at = membership.changes
            self._rings = [self._ring_from_here(ring) for ring in range(RINGS)]
        wanted = set()
        for ring in self._rings:
            for direction in (ring, reversed(ring)):
                for peer in filter(dialable, direction):
                    wanted.add(peer)
                    if peer in mesh.links or not self._given_up(peer):
                        break
        return wanted

    def _ring_from_here(self, ring: int) -> list[int]:
        # Placed by name, so that a restarted peer comes back to the same neighbours.
        members = self._mesh.membership.members
        order = sorted(members, key=lambda peer: (_place(ring, members[peer].name), peer))
        here = order.index(self._mesh.id)
        return order[here + 1 :] + order[:here]
