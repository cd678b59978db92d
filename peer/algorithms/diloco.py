"""DiLoCo. After H local steps, with an anchor that the peers have in common:

    d = anchor - mean(x);  m = beta m + d;  anchor -= lr (d + beta m);  x = anchor

Streaming does this for one fragment at a time. If training goes on during the round, x becomes the mean of
itself and the anchor.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from peer.algorithms.base import Algorithm, Seat
from peer.algorithms.everyone import GlobalAlgorithm, Offer
from peer.algorithms.pacing import LOSSLESS_UP_TO
from peer.tensors.codecs import BLOCK
from peer.tensors.raw import digest

LOCAL_STEPS = 30


def safe_momentum(local_steps: int) -> float:
    """Outer momentum stacks on the optimizer's own, and diverges when rounds are short."""
    return 0.5 * min(max((local_steps - 10) / 20, 0.0), 1.0)


class _Outer(Algorithm):
    def __init__(self, local_steps: int, lr: float, momentum: float) -> None:
        super().__init__(local_steps)
        self.lr, self.beta = lr, momentum
        self.anchor: Tensor | None = None
        self.m = torch.empty(0)

    def state_dict(self) -> dict[str, Any]:
        return {"anchor": self.anchor, "m": self.m}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.anchor, self.m = state.get("anchor"), state.get("m", torch.empty(0))

    async def before_step(self, peer: Seat) -> None:
        if self.anchor is None:
            anchor = peer.read(slice(0, peer.size))
            self.anchor, self.m = anchor, torch.zeros_like(anchor)
        elif self.anchor.device != peer.device:
            self.anchor, self.m = self.anchor.to(peer.device), self.m.to(peer.device)

    def outer_step(self, part: slice, d: Tensor) -> Tensor:
        assert self.anchor is not None
        m = self.m[part].mul_(self.beta).add_(d)
        return self.anchor[part].sub_(d.add_(m, alpha=self.beta), alpha=self.lr)


class NeighbourDiloco(_Outer):
    """The mean is one round on the topology. Each peer has its own anchor, and mixing weights heals them."""

    async def after_step(self, peer: Seat) -> None:
        if self.steps % self.local_steps == 0:
            x, weights = await self.mix(peer.weights), slice(0, peer.size)
            with peer.lock:
                x[weights] = self.outer_step(weights, self.anchor - x[weights])
                peer.weights = x


@dataclass(frozen=True)
class _Open:
    fragment: int
    statistics: Tensor  # as they were sent
    lands_at: int


class Diloco(_Outer, GlobalAlgorithm):
    """The mean is exact, over all peers."""

    def __init__(
        self,
        local_steps: int,
        lr: float,
        momentum: float,
        codec: str = "auto",
        fragments: int = 1,
        overlap: int = 0,
        grace: float | None = None,
    ) -> None:
        super().__init__(local_steps, lr, momentum)
        self.codec, self.fragments, self.overlap, self.grace = codec, fragments, overlap, grace
        self.load_state_dict({})

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "round": self.round, "since": self.since, "versions": self.versions}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.round: int = state.get("round", 0)  # the next one
        self.since: int = state.get("since", 0)  # steps since the last one began
        self.versions: dict[int, bytes] = state.get("versions", {})
        self.sent_at = [self.steps] * self.fragments
        self.open: _Open | None = None

    async def after_step(self, peer: Seat) -> None:
        self.since += 1
        if self.open and self.steps >= self.open.lands_at:
            await self._land(peer, self.open)
        waiting_in = self.everyone.waiting_in
        called = waiting_in > self.round or (waiting_in == self.round and self.grace)
        if self.open is None and (called or self.since >= self._steps_before(self.round)):
            begun = await self._begin(peer, max(self.round, waiting_in))
            if not self.overlap:
                await self._land(peer, begun)

    def _steps_before(self, number: int) -> int:
        return (number + 1) * self.local_steps // self.fragments - number * self.local_steps // self.fragments

    def _parts(self, peer: Seat, fragment: int) -> tuple[slice, slice]:
        """A fragment's weights, and its share of the buffers."""
        blocks, ends = peer.size // BLOCK, (fragment, fragment + 1)
        return (
            slice(*(blocks * end // self.fragments * BLOCK for end in ends)),
            slice(*(peer.size + peer.statistics_size * end // self.fragments for end in ends)),
        )

    async def _begin(self, peer: Seat, number: int) -> _Open:
        assert self.anchor is not None
        fragment = number % self.fragments
        weights, buffers = self._parts(peer, fragment)
        taken, self.sent_at[fragment] = self.steps - self.sent_at[fragment], self.steps
        self.round, self.since = number + 1, 0
        self.open = _Open(fragment, peer.read(buffers), self.steps + self.overlap)
        automatic = "none" if peer.size <= LOSSLESS_UP_TO else "int8"
        offer = Offer(
            version=self.versions.get(fragment) or digest([self.anchor[weights]]),
            weight=peer.share * (taken / self.local_steps if self.grace else 1),
            values=peer.read(weights).neg_().add_(self.anchor[weights]),
            codec=automatic if self.codec == "auto" else self.codec,
            exact=self.open.statistics.clone(),
        )
        await self.everyone.begin(number, offer)
        return self.open

    async def _land(self, peer: Seat, begun: _Open) -> None:
        assert self.anchor is not None
        weights, buffers = self._parts(peer, begun.fragment)
        common, self.open = (self.anchor[weights], self.m[weights]), None
        if outcome := await self.everyone.end(lambda: [tensor.clone() for tensor in common]):
            with peer.lock:
                for own, mean in zip(common, outcome.common or (), strict=False):
                    own.copy_(mean)
                self.versions[begun.fragment] = outcome.version
                towards = peer.read(weights).neg_().add_(self.outer_step(weights, outcome.values))
                peer.add(weights.start, towards, 0.5 if self.overlap else 1.0)
                peer.add(buffers.start, outcome.exact - begun.statistics, 1.0)
