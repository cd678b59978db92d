"""Which of a model's tensors are mixed, which only copied, and which stay at home."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from peer.errors import UsageError
from peer.tensors.codecs import BLOCK
from peer.tensors.raw import digest, dtype_name, peak, real

LARGEST_STATISTIC = 1e30  # beyond this a buffer is a mask, and a sum of masks would overflow


@dataclass(frozen=True)
class Buffer:
    """Looked up at each use, because modules may replace their buffers."""

    module: nn.Module
    attribute: str

    def get(self) -> Tensor:
        tensor: Tensor = getattr(self.module, self.attribute)
        return tensor


class Manifest:
    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        """The optimizer may hold parameters that are not the model's, such as a loss's temperature."""
        model = _unwrapped(model)
        named: dict[str, Tensor] = {_plain(name): tensor for name, tensor in model.named_parameters()}
        known = {id(tensor) for tensor in named.values()}
        optimized = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        outside = [tensor for tensor in optimized if id(tensor) not in known]
        if len(outside) == len(optimized):
            raise UsageError("the optimizer has none of this model's parameters")
        named.update({f"(optimizer).{index}": tensor for index, tensor in enumerate(outside)})
        self.buffers = dict(_saved_buffers(model))
        for name, tensor in [*named.items(), *((name, slot.get()) for name, slot in self.buffers.items())]:
            _check_usable(name, tensor)
        self.weights = {name: tensor for name, tensor in named.items() if tensor.requires_grad}
        self.frozen = {name: tensor for name, tensor in named.items() if not tensor.requires_grad}
        self.statistics = {
            name: slot
            for name, slot in self.buffers.items()
            if slot.get().is_floating_point() and peak(slot.get()) < LARGEST_STATISTIC
        }
        # Each name in the model's state_dict: the tensor that it stands for, and whether that is complex.
        stored = {id(tensor): name for name, tensor in {**self.shared(), **self.frozen}.items()}
        self.names = {
            _plain(name): (stored[id(tensor)], tensor.is_complex())
            for name, tensor in model.state_dict(keep_vars=True).items()
            if id(tensor) in stored
        }
        if not any(tensor.numel() for tensor in self.weights.values()):
            raise UsageError("the model has no trainable parameters")

    def mixed(self) -> dict[str, Tensor]:
        """What gossip averages: trainable weights and float buffers. Ties appear once."""
        return {**self.weights, **{name: slot.get() for name, slot in self.statistics.items()}}

    def shared(self) -> dict[str, Tensor]:
        """What a joiner gets: trainable weights and all buffers."""
        return {**self.weights, **{name: slot.get() for name, slot in self.buffers.items()}}

    def places(self) -> dict[str, slice]:
        """Where each weight lies in the flat vector, in which each begins a new block."""
        places, start = {}, 0
        for name, weight in self.weights.items():
            places[name] = slice(start, start + real(weight).numel())
            start += -(-real(weight).numel() // BLOCK) * BLOCK
        return places

    def describe(self) -> list[str]:
        """Lines that are equal on peers whose models can be trained together."""
        mixed = self.mixed()
        lines = [
            _line(name, tensor) + ("" if name in mixed else ", not averaged")
            for name, tensor in self.shared().items()
        ]
        return lines + [
            f"{_line(name, t)}, frozen at {digest([t]).hex()[:12]}" for name, t in self.frozen.items()
        ]


def _unwrapped(model: nn.Module) -> nn.Module:
    inner = getattr(model, "_orig_mod", model)
    return inner.module if isinstance(inner, nn.parallel.DistributedDataParallel | nn.DataParallel) else model


def _plain(name: str) -> str:
    """Without the wrappers of torch.compile and of activation checkpointing."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def _line(name: str, tensor: Tensor) -> str:
    return f"{name} {list(tensor.shape)} {dtype_name(tensor.dtype)}"


def _saved_buffers(model: nn.Module) -> Iterator[tuple[str, Buffer]]:
    for name, _ in model.named_buffers():
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        if attribute not in module._non_persistent_buffers_set:
            yield _plain(name), Buffer(module, attribute)


def _check_usable(name: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise UsageError(f"'{name}' has no values yet: run a batch through the model before joining")
    if tensor.layout is not torch.strided:
        raise UsageError(f"'{name}' is sparse, and only dense tensors can be shared")
