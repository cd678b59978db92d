"""Where tensor work runs, and how values get there and back."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

HOST = torch.device("cpu")
HOST_PIECE = 1 << 18  # values; the temporaries of so many stay in a processor's cache
DEVICE_PIECE = 1 << 23  # on a GPU a launch costs more than a cache saves
LARGEST_PINNED = 1 << 26  # bytes; PyTorch keeps pinned memory for reuse and never gives it back
HUGE = 1 << 22  # bytes; from here on NumPy asks Linux for huge pages, and PyTorch does not
KEPT_FREE = 0.1  # of a GPU's memory, for the trainer's next large batch


def working_device(device: torch.device) -> torch.device:
    """Only CUDA has the streams and all the types that are needed; for the others the host does the work."""
    return device if device.type == "cuda" else HOST


def piece_length(device: torch.device) -> int:
    return DEVICE_PIECE if device.type == "cuda" else HOST_PIECE


def pieces(start: int, stop: int, device: torch.device) -> list[tuple[int, int]]:
    length = piece_length(device)
    return [(low, min(low + length, stop)) for low in range(start, stop, length)]


def allocate(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, without the page faults that cost a large vector several times its first filling."""
    if device.type != "cpu" or count * dtype.itemsize < HUGE:
        return torch.empty(count, dtype=dtype, device=device)
    return torch.from_numpy(np.empty(count * dtype.itemsize, np.uint8)).view(dtype)


def to_device(tensor: Tensor, device: torch.device, copy: bool = False) -> Tensor:
    """From the host to a GPU this does not wait: PyTorch holds the pinned buffer until the copy has run."""
    if device.type == "cuda" and tensor.is_cpu and tensor.nbytes <= LARGEST_PINNED:
        return _pinned_like(tensor).copy_(tensor).to(device, non_blocking=True)
    return tensor.to(device, copy=copy) if copy or tensor.device != device else tensor


def to_host(*tensors: Tensor) -> list[Tensor]:
    """Tensors of one device. Waits once, asleep, and only for the current stream."""
    if not tensors[0].is_cuda or sum(tensor.nbytes for tensor in tensors) > LARGEST_PINNED:
        return [tensor if tensor.is_cpu else tensor.cpu() for tensor in tensors]
    copies = [_pinned_like(tensor).copy_(tensor, non_blocking=True) for tensor in tensors]
    torch.cuda.current_stream(tensors[0].device).record_event(torch.cuda.Event(blocking=True)).synchronize()
    return copies


class Room:
    """Whether a device has memory to spare for what could also live on the host."""

    def __init__(self, device: torch.device, spare: Callable[[], float] | None = None) -> None:
        """`spare` gives bytes, below zero when memory is short. The host needs no such probe."""
        self._spare = spare or (partial(_spare_on_gpu, device) if device.type == "cuda" else None)
        self.bounded = self._spare is not None

    def has(self, size: int) -> bool:
        return self._spare is None or self._spare() >= size


def _spare_on_gpu(device: torch.device) -> float:
    free, total = torch.cuda.mem_get_info(device)
    # What the trainer has given back with `empty_cache`, it will want again.
    given_back = max(torch.cuda.max_memory_allocated(device) - torch.cuda.memory_reserved(device), 0)
    return free - given_back - KEPT_FREE * total


def _pinned_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST, pin_memory=True)
