"""Tensors as bytes, and back."""

import hashlib
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor


def to_bytes(tensor: Tensor) -> memoryview:
    """The values in row-major order; no copy for a contiguous CPU tensor."""
    if tensor.numel() == 0:
        return memoryview(b"")
    flat = tensor.detach().cpu().resolve_conj().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


def from_bytes(data: bytes | memoryview, dtype: torch.dtype, device: torch.device) -> Tensor:
    if len(data) == 0:
        return torch.empty(0, dtype=dtype, device=device)
    # Copied, because torch has no read-only tensors and `data` may be unaligned.
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy()).view(dtype).to(device)


def real(tensor: Tensor) -> Tensor:
    """The same memory, outside autograd, with complex numbers as pairs."""
    data = tensor.data
    return torch.view_as_real(data) if data.is_complex() else data


def peak(tensor: Tensor) -> float:
    """The largest magnitude; infinite if any value is not finite."""
    if tensor.numel() == 0:
        return 0.0
    low, high = (float(end) for end in torch.aminmax(real(tensor)))
    return max(-low, high) if low == low else float("inf")


def digest(tensors: Iterable[Tensor]) -> bytes:
    hasher = hashlib.sha256()
    for tensor in tensors:
        hasher.update(to_bytes(tensor))
    return hasher.digest()[:16]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
