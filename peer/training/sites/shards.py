"""A model that lies on several ranks, and rank 0's whole copy of it.

Rank 0 gives each order, and all ranks carry it out together, so collectives run in one order.
"""

import copy
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from peer.errors import UsageError
from peer.tensors.manifest import Manifest
from peer.tensors.raw import real
from peer.training import moments
from peer.training.sites.ranks import Ranks, is_sharded
from peer.training.state import State

BUCKET_BYTES = 1 << 26
UNSUPPORTED = {"FullyShardedDataParallel", "ZeroRedundancyOptimizer"}


class Shards:
    def __init__(self, ranks: Ranks, model: nn.Module, optimizer: Optimizer) -> None:
        for kind in {type(part).__name__ for part in (optimizer, *model.modules())} & UNSUPPORTED:
            raise UsageError(f"a site cannot read the shards of {kind}: use DDP, or FSDP2's fully_shard")
        self._ranks = ranks
        self._optimizer = optimizer
        self._reshards: list[Any] = [
            module.reshard for module in model.modules() if hasattr(module, "reshard")
        ]
        self._reshard()
        self.own = Manifest(model, optimizer)
        self.sharded = any(map(is_sharded, [*self.own.weights.values(), *self.own.frozen.values()]))
        self.attended_by: int | None = None  # the thread of rank 0 that the other ranks are listening to
        self.whole = copy.copy(self.own)  # of use on rank 0 only
        self.whole.weights, self.whole.frozen = (
            {name: self._gathered(weight) for name, weight in weights.items()}
            for weights in (self.own.weights, self.own.frozen)
        )
        self._fresh = set(self.own.weights)
        self._orders: dict[str, Callable[..., Any]] = {
            order.__name__: order
            for order in (self._pull, self._push, self._pull_moments, self._push_moments)
        }

    def obey(self, order: str, *arguments: object) -> Any:
        with torch.no_grad():
            return self._orders[order](*arguments)

    # On rank 0.

    @property
    def attended(self) -> bool:
        return self.attended_by == threading.get_ident()

    def stepped(self) -> None:
        self._fresh.clear()

    def pull(self, names: Iterable[str]) -> None:
        """Bring the whole copy of these weights up to date."""
        if self.sharded and self.attended:
            stale = sorted(
                name for name in set(names) - self._fresh if is_sharded(self.own.weights.get(name))
            )
            self._fresh.update(stale)
            if stale:
                self._order(self._pull, stale, False)

    def push(self, names: Iterable[str]) -> None:
        """Give every rank the whole copy's values of these weights and buffers."""
        if ordered := sorted(names):
            self._fresh.update(ordered)
            self._order(self._push, ordered, False)

    def pull_gradient(self) -> None:
        if self.sharded:
            self._order(self._pull, [name for name, w in self.own.weights.items() if is_sharded(w)], True)

    def push_gradient(self) -> None:
        self._order(self._push, list(self.own.weights), True)

    def pull_moments(self) -> dict[str, Any]:
        found: dict[str, Any] = self._order(self._pull_moments) if self.sharded else self._pull_moments()
        return found

    def push_moments(self, whole: Mapping[str, Any]) -> None:
        self._ranks.share({"order": [self._push_moments.__name__, list(whole)]})
        self.obey(self._push_moments.__name__, list(whole), whole)

    def _order(self, order: Callable[..., Any], *arguments: object) -> Any:
        self._ranks.share({"order": [order.__name__, *arguments]})
        return self.obey(order.__name__, *arguments)

    # On all ranks.

    def _pull(self, names: list[str], gradient: bool) -> None:
        for name in names:
            own, whole = self.own.weights[name], self.whole.weights[name]
            values = self._gathered(own.grad if gradient else own)
            if self._ranks.leads and gradient:
                whole.grad = values
            elif self._ranks.leads:
                whole.copy_(values)

    def _push(self, names: list[str], gradient: bool) -> None:
        own, whole, plain = self.own.shared(), self.whole.shared(), []
        for name in names:
            target, source = own[name], whole[name]
            if gradient:
                if target.grad is None or target.grad.is_sparse:
                    target.grad = torch.zeros_like(target)
                assert source.grad is not None
                target, source = target.grad, source.grad
            if is_sharded(target):
                values = source if self._ranks.leads else torch.empty(target.shape, dtype=target.dtype)
                _local(target).copy_(_local(_distributed(values, like=target)))
            else:
                plain.append(real(target))
        for bucket in _buckets(plain):
            flat = torch.cat([tensor.contiguous().view(-1).view(torch.uint8) for tensor in bucket])
            dist.broadcast(flat, 0, group=self._ranks.group if flat.is_cpu else None)
            parts = () if self._ranks.leads else flat.split([tensor.nbytes for tensor in bucket])
            for tensor, part in zip(bucket, parts, strict=False):
                tensor.copy_(part.clone().view(tensor.dtype).view(tensor.shape))
        self._reshard()

    def _pull_moments(self) -> dict[str, Any]:
        return {
            name: {key: self._gathered(value) for key, value in state.items()}
            for name, state in moments.export(self._optimizer, self.own.weights).items()
        }

    def _push_moments(self, names: list[str], whole: Mapping[str, Any] = {}) -> None:
        own = {}
        for name in names:  # one at a time, so that no other rank holds them all
            state, weight = State(), self.own.weights[name]
            state.put("moments", whole.get(name))
            own[name] = State.unpack(self._ranks.share_bytes(state.pack())).get("moments")
            for key, value in own[name].items():
                if is_sharded(weight) and isinstance(value, Tensor) and value.shape == weight.shape:
                    own[name][key] = _distributed(value, like=weight)
        moments.restore(self._optimizer, self.own.weights, own)

    def _gathered(self, tensor: Any) -> Any:
        """On rank 0, a sharded tensor whole and on the host. Otherwise the same tensor."""
        if not is_sharded(tensor):
            return tensor
        whole = tensor.detach().full_tensor()
        return whole.to("cpu", copy=True) if self._ranks.leads else tensor

    def _reshard(self) -> None:
        # After a forward pass with no backward, FSDP keeps a gathered copy that would hide any change.
        for reshard in self._reshards:
            reshard()


def _local(tensor: Any) -> Tensor:
    local: Tensor = tensor.detach().to_local()
    return local


def _distributed(values: Tensor, like: Any) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values.to(like.device_mesh.device_type), like.device_mesh, like.placements)


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in filter(Tensor.numel, tensors):
        if bucket and (size > BUCKET_BYTES or tensor.device != bucket[0].device):
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.nbytes
    if bucket:
        yield bucket
