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
from peer.tensors.raw import digest, from_parts, peak, to_bytes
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
                for values, tiles in tiling.bands:
                    coefficients = tiling.transform(gradient[own.part][values])
                    r[tiles].mul_(DECAY).add_(coefficients, alpha=own.lr * peer.share)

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
            peer.weights = torch.cat([x, statistics]) if len(statistics) else x
            self.version = outcome.version

    def _take_largest(self) -> bytes:
        values, places = [], []
        for tiling, r in zip(self._tilings, self.residuals, strict=True):
            for _, tiles in tiling.bands:
                band = r[tiles]
                largest = band.abs().topk(min(KEPT, band.shape[1]), sorted=False).indices
                values.append(band.gather(1, largest).view(-1))
                places.append(largest.view(-1))
                band.scatter_(1, largest, 0)
        return b"".join((to_bytes(torch.cat(values)), to_bytes(torch.cat(places).to(torch.int16))))

    def _step(
        self, x: Tensor, parameters: Sequence[Parameter], rows: Sequence[bytes], rates: list[list[float]]
    ) -> None:
        counts = [len(r) * min(KEPT, r.shape[1]) for r in self.residuals]
        split = sum(counts) * x.element_size()
        if any(len(row) != split + 2 * sum(counts) for row in rows):
            raise PeerError("a peer sent the wrong number of coefficients")
        values = (
            from_parts([row[:split] for row in rows], x.dtype, x.device).view(len(rows), -1).nan_to_num_()
        )
        places = from_parts([row[split:] for row in rows], torch.int16, x.device).view(len(rows), -1).long()
        parts = zip(values.split(counts, 1), places.split(counts, 1), strict=True)
        for own, tiling, (lr, decay), sent in zip(parameters, self._tilings, rates, parts, strict=True):
            count, size = tiling.layout
            if count and not 0 <= sent[1].min() <= sent[1].max() < size:
                raise PeerError("a peer sent a coefficient that lies outside its tile")
            by_tile = [part.view(len(rows), count, min(KEPT, size)).transpose(0, 1) for part in sent]
            for band, tiles in tiling.bands:
                mean = _mean_of_senders(by_tile[0][tiles], by_tile[1][tiles], size)
                weights = x[own.part][band]
                weights.mul_(1 - lr * decay).sub_(tiling.invert(mean, len(weights)).sign_().mul_(lr))


def _mean_of_senders(values: Tensor, places: Tensor, size: int) -> Tensor:
    """Tiles of `size` coefficients. The arguments are by tile, then by peer."""
    total, senders = values.new_zeros(len(values), size), values.new_zeros(len(values), size)
    # A CPU adds in the order given. A GPU gets a peer at a time, so that its order is the same.
    peers = values.shape[1] if values.is_cpu else 1
    for some_values, some_places in zip(values.split(peers, 1), places.split(peers, 1), strict=True):
        where = some_places.flatten(1)
        total.scatter_add_(1, where, some_values.flatten(1))
        senders.scatter_add_(1, where, values.new_ones(where.shape))
    return total.div_(senders.clamp_(min=1))
