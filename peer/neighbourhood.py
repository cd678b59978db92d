"""One peer's rounds of X <- W X. They wait only on `Wait`, so they run on real and on virtual time."""

import math
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from peer.errors import PeerError
from peer.graphs import Mixing, learn_with_neighbours
from peer.layout import BY_PEERS, Layout
from peer.protocol.lockstep import Delivery, Lockstep
from peer.protocol.stack import Stack
from peer.tensors.averaging import Bundle
from peer.text import log
from peer.wire.peer_pb2 import Epoch, Share


@dataclass(frozen=True)
class Wait:
    """`start` runs on the protocol's thread, and calls its argument with the answer, then or later."""

    start: Callable[[Callable[[Any], None]], object]

    def __await__(self) -> Generator["Wait", Any, Any]:
        return (yield self)


def call(function: Callable[[], Any]) -> Wait:
    return Wait(lambda answer: answer(function()))


@dataclass(frozen=True)
class _Row:
    """This peer's part of one matrix, by member id."""

    takes: dict[int, float]
    gives: dict[int, float]


@dataclass(frozen=True)
class Round:
    heard: dict[str, Share]  # by name: the neighbours that are in the result
    disagreement: float | None


class Neighbourhood:
    def __init__(self, stack: Stack, layout: Layout, strict: bool = False) -> None:
        """With `strict`, the swarm's first graph must be the one asked for, and not a fallback."""
        self.lockstep = Lockstep(stack)
        self.in_use = False
        self.spectral_gap: float | None = None
        self._stack = stack
        self._layout = layout
        self._strict = strict
        self._rows = [_Row({}, {})]
        self._rounds = 0
        self._names: dict[int, str] = {}
        self._told = ""

    async def begin(self) -> bool:
        """Call between steps. True if the graph has changed, and the sequence starts again."""
        epoch: Epoch | None = await call(self.lockstep.begin)
        if epoch is None:
            return False
        members, me = list(epoch.members), self._stack.mesh.id
        membership = self._stack.membership
        if not self.in_use:
            if self._strict and not any(record.mixing for record in membership.members.values()):
                self._layout.check(epoch.names)
            await call(lambda: membership.publish(mixing=True))
        links = list(zip(epoch.edges[::2], epoch.edges[1::2], strict=True)) if epoch.fallback else None
        mixing, place = self._layout.mixing(epoch.names, links), members.index(me)
        self._names, self._rounds = dict(zip(members, epoch.names, strict=True)), 0
        self._rows = [
            _Row(_others(members, matrix[place], me), _others(members, matrix[:, place], me))
            for matrix in mixing.matrices
        ]
        neighbours = mixing.neighbours(place)
        by_peers = self._layout.settings.sequence == BY_PEERS and epoch.counter == 1 and len(members) > 1
        if by_peers:
            neighbours = self._layout.neighbours(epoch.names, place)
        await call(lambda: self._stack.overlay.want_too({members[other] for other in neighbours}))
        if by_peers:
            await self._learn(members, place, neighbours, mixing.tau)
        self._tell(mixing, by_peers)
        return True

    async def stand_aside(self) -> None:
        self._rows = [_Row({}, {})]
        await call(self.lockstep.stand_aside)

    async def mix(
        self,
        bundle: Bundle,
        share: Share,
        again: bool = False,
        fit: Callable[[int, Share], bool] = lambda *_: True,
    ) -> Round:
        """One round, in place. A neighbour that is missed or not `fit` leaves its weight on the diagonal."""
        self._rounds += not again
        row = self._rows[max(self._rounds - 1, 0) % len(self._rows)]
        if not (row.takes or row.gives):
            await self._exchange((share, []), (), ())  # an idle round still counts
            return Round({}, None)
        share.signature = bundle.signature
        # Copies, because the tensors may change before these have left.
        own = (
            [] if math.isinf(share.peak) else [bytes(bundle.read(index)[1]) for index in range(bundle.pieces)]
        )
        heard, missed = await self._exchange((share, list(own)), row.gives, row.takes)
        strangers = [
            self._names[remote]
            for remote, (theirs, _) in heard.items()
            if theirs.signature != share.signature
        ]
        unfit = {
            remote
            for remote, (theirs, _) in heard.items()
            if not (fit(remote, theirs) and theirs.pieces and own)
        }
        if strangers or unfit:
            await call(self.lockstep.leave_epoch)
        if strangers:
            raise PeerError(f"'{strangers[0]}' mixed other tensors than this peer's {bundle.description}")
        terms = {remote: delivery for remote, delivery in heard.items() if remote not in unfit}
        scale = 1.0
        if self._layout.directed:  # keep the sum, where the rows need not add up to 1
            given = sum(weight for remote, weight in row.gives.items() if remote not in missed | unfit)
            scale += sum(row.takes[remote] for remote in terms) - given
        disagreement = bundle.blend(
            scale, own, [(row.takes[remote], terms[remote][1]) for remote in sorted(terms)]
        )
        return Round({self._names[remote]: theirs for remote, (theirs, _) in terms.items()}, disagreement)

    async def _exchange(
        self, delivery: Delivery, send_to: Iterable[int], hear_from: Iterable[int]
    ) -> tuple[dict[int, Delivery], set[int]]:
        result: tuple[dict[int, Delivery], set[int]] = await Wait(
            lambda answer: self.lockstep.exchange(delivery, send_to, hear_from, lambda *both: answer(both))
        )
        return result

    async def _learn(self, members: list[int], place: int, neighbours: list[int], tau: int) -> None:
        ids = [members[other] for other in neighbours]
        learner = learn_with_neighbours(place, len(members), neighbours, tau)
        try:
            vector = next(learner)
            while True:
                heard, missed = await self._exchange((Share(), [vector.tobytes()]), ids, ids)
                if missed:
                    return  # the epoch is over, and the next one computes its sequence
                vector = learner.send({members.index(peer): np.frombuffer(heard[peer][1][0]) for peer in ids})
        except StopIteration as end:
            rows = [
                {peer: float(w) for peer, w in zip(ids, weights, strict=True) if w} for weights in end.value
            ]
            self._rows = [_Row(row, row) for row in rows]

    def _tell(self, mixing: Mixing, by_peers: bool) -> None:
        # Nobody knows the whole of a sequence that the peers learned together.
        self.in_use, self.spectral_gap = True, None if by_peers else mixing.spectral_gap
        graph = f"a sequence of {mixing.tau} that they learned together" if by_peers else mixing.name
        if (line := f"{mixing.size} peers mix on {graph}") != self._told and mixing.size > 1:
            self._told = line
            log.info("%s", line)


def _others(members: list[int], weights: Any, me: int) -> dict[int, float]:
    return {
        members[place]: float(weights[place]) for place in np.flatnonzero(weights) if members[place] != me
    }
