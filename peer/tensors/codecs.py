"""Codecs: values to bytes and back, on the values' device.

Decoding is exact arithmetic on small integers, so every device gets the same bits from the same bytes.
"""

from dataclasses import dataclass
from functools import cache, lru_cache
from hashlib import blake2b
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from peer.tensors.raw import from_bytes, to_bytes

BLOCK = 64  # values that share a scale; tensors are padded to whole blocks
SMALLEST_STEP = 1e-30  # keeps clear of denormals, which some devices flush


class Codec(Protocol):
    @property
    def lossless(self) -> bool: ...

    def size(self, count: int, dtype: torch.dtype) -> int:
        """Bytes for `count` values."""

    def encode(self, values: Tensor, seed: bytes) -> list[memoryview]:
        """`values` is flat, and whole blocks long. The result may share its memory."""

    def decode(self, data: memoryview, seed: bytes, dtype: torch.dtype, device: torch.device) -> Tensor: ...


@dataclass(frozen=True)
class Cast:
    dtype: torch.dtype | None = None

    @property
    def lossless(self) -> bool:
        return self.dtype is None

    def size(self, count: int, dtype: torch.dtype) -> int:
        return count * (self.dtype or dtype).itemsize

    def encode(self, values: Tensor, seed: bytes) -> list[memoryview]:
        return [to_bytes(values.to(self.dtype or values.dtype))]

    def decode(self, data: memoryview, seed: bytes, dtype: torch.dtype, device: torch.device) -> Tensor:
        return from_bytes(data, self.dtype or dtype, device).to(dtype)


@dataclass(frozen=True)
class Quantiser:
    """Rotates each block, which makes any block look Gaussian, then rounds it to 2**bits even levels."""

    bits: int
    lossless = False

    def size(self, count: int, dtype: torch.dtype) -> int:
        return count * self.bits // 8 + count // BLOCK * 2

    def encode(self, values: Tensor, seed: bytes) -> list[memoryview]:
        levels = 1 << self.bits
        rotated = values.float().view(-1, BLOCK) @ _rotation(seed, values.device)
        if self.bits <= 2:  # least squares for a Gaussian; the tails are clipped
            step = rotated.abs().sum(1, keepdim=True) * ((2.0 if self.bits == 1 else 1.25) / BLOCK)
        else:
            step = rotated.abs().amax(1, keepdim=True) * (2 / levels)
        step = step.masked_fill_(step < SMALLEST_STEP, 0).bfloat16()
        codes = rotated.div_(step.float().clamp_(min=SMALLEST_STEP)).add_(levels / 2).clamp_(0, levels - 1)
        # Through int16: the direct cast to uint8 is several times slower on CPUs.
        planes = codes.to(torch.int16).to(torch.uint8).view(8 // self.bits, -1)
        packed = planes[0]
        for index in range(1, len(planes)):
            packed.add_(planes[index], alpha=1 << index * self.bits)
        return [to_bytes(step), to_bytes(packed)]

    def decode(self, data: memoryview, seed: bytes, dtype: torch.dtype, device: torch.device) -> Tensor:
        top = (1 << self.bits) - 1
        blocks = len(data) // self.size(BLOCK, dtype)
        step = from_bytes(data[: 2 * blocks], torch.bfloat16, device).float()
        codes = from_bytes(data[2 * blocks :], torch.uint8, device)
        if self.bits < 8:
            shifts = torch.arange(0, 8, self.bits, dtype=torch.uint8, device=device)
            codes = (codes >> shifts[:, None]).bitwise_and_(top)
        inverse = _rotation(seed, device).T
        # Half-integers below 2**14, times a scale of 8 significant bits: no rounding anywhere.
        exact = (codes.view(-1, BLOCK).float() @ inverse).sub_(inverse.sum(0), alpha=top / 2)
        return exact.mul_((step / BLOCK)[:, None]).view(-1).to(dtype)


# From the most bits to the fewest.
CODECS: dict[str, Codec] = {
    "none": Cast(),
    "bf16": Cast(torch.bfloat16),
    "int8": Quantiser(8),
    "int4": Quantiser(4),
    "int2": Quantiser(2),
    "int1": Quantiser(1),
}
AUTOMATIC = ("none", "bf16", "int8", "int4", "int2", "int1")  # what `codec=auto` picks from


@cache
def _hadamard(device: torch.device) -> Tensor:
    parity = [[(row & column).bit_count() % 2 for column in range(BLOCK)] for row in range(BLOCK)]
    return 1 - 2 * torch.tensor(parity, dtype=torch.float32, device=device)


@lru_cache(maxsize=16)  # an exchange uses its rotation three times
def _rotation(seed: bytes, device: torch.device) -> Tensor:
    """Random signs, then a Hadamard transform, as one matrix of ones and minus ones."""
    bits = np.unpackbits(np.frombuffer(blake2b(seed, digest_size=BLOCK // 8).digest(), np.uint8))
    signs = torch.from_numpy(1 - 2 * bits.astype(np.float32)).to(device)
    return signs[:, None] * _hadamard(device)
