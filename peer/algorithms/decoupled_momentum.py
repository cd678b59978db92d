"""Decoupled momentum (DeMo; Peng et al. 2024). In place of the optimizer's step, for each tensor:

    r = 0.999 r + lr grad
    q = the 32 largest DCT coefficients of each tile of r;  r -= inverse(q)
    x -= lr sign(inverse(each coefficient's mean over the peers that sent it))

The transform is linear, so r is kept transformed, and subtracting q zeroes its coefficients.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from peer.algorithms.base import Parameter, Seat
from peer.algorithms.everyone import GlobalAlgorithm, Offer
from peer.errors import PeerError
from peer.tensors.raw import digest, from_bytes, peak, to_bytes
from peer.tensors.tiles import Tiling

DECAY = 0.999
KEPT = 32
COMPARE_EVERY = 1000  # rounds; two kinds of device may disagree on the sign of a value near zero


class DecoupledMomentum(GlobalAlgorithm):
    replaces_update = True

    def __init__(self) -> None:
        super().__init__()
        self.load_state_dict({})
        self._tilings: list[Tiling] = []

    def state_dict(self) -> dict[str, Any]:
        return {"round": self.round, "residuals": self.residuals}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.round: int = state.get("round", 0)
        self.residuals: list[Tensor] = state.get("residuals", [])
        self.version = b""

    async def before_step(self, peer: Seat) -> None:
        parameters, gradient = peer.parameters, peer.gradient
        self._tilings = self._tilings or [
            Tiling(own.shape, gradient.dtype, peer.device) for own in parameters
        ]
        residuals = self.residuals or [gradient.new_zeros(tiling.layout) for tiling in self._tilings]
        self.residuals = [r.to(peer.device) for r in residuals]
        if math.isfinite(peak(gradient)):  # as after an overflow in half precision
            for own, tiling, r in zip(parameters, self._tilings, self.residuals, strict=True):
                r.mul_(DECAY).add_(tiling.transform(gradient[own.part]), alpha=own.lr * peer.share)

    async def after_step(self, peer: Seat) -> None:
        parameters, number = peer.parameters, max(self.round, self.everyone.waiting_in)
        self.round = number + 1
        if not self.version or number % COMPARE_EVERY == 0:
            self.version = digest([peer.read(slice(0, peer.size))])
        buffers = slice(peer.size, peer.size + peer.statistics_size)
        statistics = peer.read(buffers)
        # The rates are averaged too: the replicas must take the same step even if a script differs.
        rates = statistics.new_tensor([rate for own in parameters for rate in (own.lr, own.weight_decay)])
        offer = Offer(self.version, exact=torch.cat([statistics, rates]), rows=self._take_largest())
        await self.everyone.begin(number, offer)
        if outcome := await self.everyone.end(lambda: [peer.read(slice(0, peer.size))]):
            x = outcome.common[0] if outcome.common else peer.read(slice(0, peer.size))
            statistics, rates = outcome.exact.split([len(statistics), len(rates)])
            self._step(x, parameters, outcome.rows, rates.view(-1, 2).tolist())
            peer.weights, self.version = torch.cat([x, statistics]), outcome.version

    def _take_largest(self) -> bytes:
        values, places = [], []
        for r in self.residuals:
            largest = r.abs().topk(min(KEPT, r.shape[1]), sorted=False).indices
            values.append(r.gather(1, largest).view(-1))
            places.append(largest.view(-1))
            r.scatter_(1, largest, 0)
        return b"".join((to_bytes(torch.cat(values)), to_bytes(torch.cat(places).to(torch.int16))))

    def _step(
        self, x: Tensor, parameters: Sequence[Parameter], rows: Sequence[bytes], rates: list[list[float]]
    ) -> None:
        counts = [len(r) * min(KEPT, r.shape[1]) for r in self.residuals]
        split = sum(counts) * x.element_size()
        values = torch.stack([from_bytes(row[:split], x.dtype, x.device) for row in rows]).nan_to_num_()
        places = torch.stack([from_bytes(row[split:], torch.int16, x.device) for row in rows]).long()
        parts = zip(values.split(counts, 1), places.split(counts, 1), strict=True)
        for own, tiling, (lr, decay), sent in zip(parameters, self._tilings, rates, parts, strict=True):
            direction = tiling.invert(_mean_of_senders(*sent, tiling.layout)).sign_()
            x[own.part].mul_(1 - lr * decay).sub_(direction.mul_(lr))


def _mean_of_senders(values: Tensor, places: Tensor, layout: tuple[int, int]) -> Tensor:
    total, senders = values.new_zeros(layout), values.new_zeros(layout)
    if places.numel() and not 0 <= places.min() <= places.max() < layout[1]:
        raise PeerError("a peer sent a coefficient that lies outside its tile")
    # A peer at a time, so that the order of the additions is the same on every device.
    for own_values, own_places in zip(values, places, strict=True):
        where = own_places.reshape(layout[0], min(KEPT, layout[1]))
        total.scatter_add_(1, where, own_values.reshape(where.shape))
        senders.scatter_add_(1, where, values.new_ones(where.shape))
    return total.div_(senders.clamp_(min=1))
