"""Tensors as bytes, and back."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

from peer.tensors.devices import to_device, to_host


def to_bytes(tensor: Tensor) -> memoryview:
    """The values in row-major order; no copy for a contiguous CPU tensor."""
    if tensor.numel() == 0:
        return memoryview(b"")
    if tensor.stride() != (1,) or not tensor.is_cpu or tensor.requires_grad or tensor.is_conj():
        tensor = tensor.detach().cpu().resolve_conj().contiguous().as_strided((tensor.numel(),), (1,))
    return tensor.view(torch.uint8).numpy().data


def from_bytes(data: bytes | memoryview, dtype: torch.dtype, device: torch.device) -> Tensor:
    return from_parts([data], dtype, device)


def from_parts(parts: Iterable[bytes | memoryview], dtype: torch.dtype, device: torch.device) -> Tensor:
    # Copied, because torch has no read-only tensors and a part may be unaligned.
    if not (data := bytearray().join(parts)):
        return torch.empty(0, dtype=dtype, device=device)
    return to_device(torch.frombuffer(data, dtype=dtype), device)


def real(tensor: Tensor) -> Tensor:
    """The same memory, outside autograd, with complex numbers as pairs."""
    data = tensor.data
    return torch.view_as_real(data) if data.is_complex() else data


def peak(tensor: Tensor) -> float:
    """The largest magnitude; infinite if any value is not finite."""
    if tensor.numel() == 0:
        return 0.0
    return magnitude(*map(float, to_host(*torch.aminmax(real(tensor)))))


def magnitude(least: float, greatest: float) -> float:
    return max(-least, greatest) if least == least else float("inf")


def digest(tensors: Iterable[Tensor]) -> bytes:
    hasher = hashlib.sha256()
    for tensor in tensors:
        hasher.update(to_bytes(tensor))
    return hasher.digest()[:16]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
