"""Attempts at a round: who is in one, over which links, and which of two is the greater."""

from collections.abc import Callable, Iterable
from hashlib import blake2b

from peer.protocol.membership import Membership, reachable
from peer.protocol.overlay import Overlay
from peer.wire.peer_pb2 import Attempt

Rank = tuple[int, int, int]  # its last number is the attempt's key
NO_RANK: Rank = (-1, 0, 0)


def rank_of(round_: int, attempt: Attempt) -> Rank:
    content = round_.to_bytes(8, "big") + attempt.SerializeToString(deterministic=True)
    return (
        attempt.number,
        len(attempt.members),
        int.from_bytes(blake2b(content, digest_size=8).digest(), "big"),
    )


def reach(
    membership: Membership, links: Callable[[int], Iterable[int]], attempt: Attempt
) -> dict[int, list[int]]:
    """The graph of the peers that an attempt can have."""
    past, graph = set(attempt.past), {}

    def neighbours(peer: int) -> list[int]:
        graph[peer] = [other for other in links(peer) if other not in past]
        return graph[peer]

    membership.flush()
    reachable(membership.me.id, neighbours)
    return graph


def with_members(attempt: Attempt, membership: Membership, overlay: Overlay) -> Attempt:
    graph = reach(membership, membership.linked_to, attempt)
    if len(sparse := reach(membership, overlay.chosen_links, attempt)) == len(graph):
        graph = sparse  # spare links stay idle, so that they can be closed
    members = sorted(graph)
    place = {peer: index for index, peer in enumerate(members)}
    pairs = sorted((place[one], place[other]) for one in members for other in graph[one] if one < other)
    attempt.members[:] = members
    attempt.names[:] = [membership.members[peer].name for peer in members]
    attempt.edges[:] = [end for pair in pairs for end in pair]
    return attempt
