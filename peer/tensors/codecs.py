"""Codecs: values to bytes and back.

Decoding is exact arithmetic on small integers, with no matrix product, so every device gets the same bits
from the same bytes, whatever its order of summation, its matmul precision or autocast.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from hashlib import blake2b
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag

from peer.tensors.devices import pieces, to_device, to_host, working_device
from peer.tensors.raw import from_parts, to_bytes

BLOCK = 64  # values that share a scale; tensors are padded to whole blocks
SIDE = 8  # the Hadamard transform of a block is two of this size
GROUP = 32  # `topk` keeps one value of so many
SMALLEST_EXPONENT = -100  # of a step; keeps clear of denormals, which some devices flush
SMALLEST_STEP = 2.0**SMALLEST_EXPONENT

Packed = Sequence[Tensor]  # one flat tensor for each section of a message


class Codec(ABC):
    """`pack` and `unpack` define a codec. They work on any whole blocks, and never read a value back."""

    rotates: ClassVar[bool] = False

    @property
    def lossless(self) -> bool:
        return False

    @abstractmethod
    def sections(self, dtype: torch.dtype) -> list[tuple[torch.dtype, int]]:
        """A message's layout: each section's type, and how many values one of its elements stands for."""

    @abstractmethod
    def pack(self, values: Tensor, signs: Tensor) -> Packed: ...

    @abstractmethod
    def unpack(self, packed: Packed, signs: Tensor) -> Tensor: ...

    def size(self, count: int, dtype: torch.dtype) -> int:
        """Bytes for `count` values."""
        return sum(count // share * kind.itemsize for kind, share in self.sections(dtype))

    def encode(self, values: Tensor, seed: bytes) -> list[memoryview]:
        """`values` is flat, and whole blocks long. The result may share its memory."""
        values = to_device(values.detach(), working_device(values.device))
        signs = self.signs(seed, values.device)
        spans = pieces(0, len(values), values.device)
        return self.write([to_host(*self.pack(values[low:high], signs)) for low, high in spans])

    def decode(self, data: memoryview, seed: bytes, dtype: torch.dtype, device: torch.device) -> Tensor:
        count = len(data) * BLOCK // self.size(BLOCK, dtype)
        values = torch.empty(count, dtype=dtype, device=device)
        for low, piece in self.decode_pieces(data, seed, dtype, working_device(device)):
            values[low : low + piece.shape[0]] = piece
        return values

    def decode_pieces(
        self, data: memoryview, seed: bytes, dtype: torch.dtype, device: torch.device
    ) -> Iterator[tuple[int, Tensor]]:
        """Where each piece starts, and its values: for callers that need no copy of the whole."""
        count, signs = len(data) * BLOCK // self.size(BLOCK, dtype), self.signs(seed, device)
        for span in pieces(0, count, device):
            yield span[0], self.unpack(self.read([data], span, dtype, device), signs)

    def write(self, packs: Sequence[Packed]) -> list[memoryview]:
        """The message for consecutive pieces. It does not depend on where they were cut."""
        return [to_bytes(part) for section in zip(*packs, strict=True) for part in section]

    def read(
        self, messages: Sequence[memoryview], span: tuple[int, int], dtype: torch.dtype, device: torch.device
    ) -> Packed:
        """One span of values from messages of one size, end to end, so that one `unpack` does for all."""
        count, packed, at = len(messages[0]) * BLOCK // self.size(BLOCK, dtype), [], 0
        for kind, share in self.sections(dtype):
            first, last, at = [at + place // share * kind.itemsize for place in (*span, count)]
            packed.append(from_parts([data[first:last] for data in messages], kind, device))
        return packed

    def signs(self, seed: bytes, device: torch.device) -> Tensor:
        """One block of ones and minus ones."""
        if not self.rotates:
            return _constant((1,) * BLOCK, torch.float32, device)
        bits = np.unpackbits(np.frombuffer(blake2b(seed, digest_size=BLOCK // 8).digest(), np.uint8))
        return to_device(torch.from_numpy(np.array([1, -1], np.float32).take(bits)), device)


@dataclass(frozen=True)
class Cast(Codec):
    dtype: torch.dtype | None = None

    @property
    def lossless(self) -> bool:
        return self.dtype is None

    def sections(self, dtype: torch.dtype) -> list[tuple[torch.dtype, int]]:
        return [(self.dtype or dtype, 1)]

    def pack(self, values: Tensor, signs: Tensor) -> Packed:
        return [values.to(self.dtype or values.dtype)]

    def unpack(self, packed: Packed, signs: Tensor) -> Tensor:
        return packed[0] if self.lossless else packed[0].float()


@dataclass(frozen=True)
class Rounding(Codec):
    """Rounds to even levels, from minus to plus the block's largest value. One level is zero."""

    bits: int

    def sections(self, dtype: torch.dtype) -> list[tuple[torch.dtype, int]]:
        return [(torch.bfloat16, BLOCK), (torch.int8, 8 // self.bits)]

    def pack(self, values: Tensor, signs: Tensor) -> Packed:
        blocks, top = values.float().view(-1, BLOCK), (1 << self.bits - 1) - 1
        # A little wide, so that rounding the step cannot push a code past the top.
        steps = blocks.abs().amax(1, keepdim=True).mul_(1.005 / top).clamp_(min=SMALLEST_STEP).bfloat16()
        codes = (blocks * steps.float().reciprocal_()).round_().to(torch.int8).view(-1)
        if self.bits == 4:
            pairs = codes.add_(8).view(torch.int16)
            codes = (pairs >> 4).bitwise_or_(pairs).to(torch.int8)
        return [steps.view(-1), codes]

    def unpack(self, packed: Packed, signs: Tensor) -> Tensor:
        steps, codes = packed
        if self.bits == 4:
            pairs = codes.view(torch.uint8).to(torch.int16)
            codes = (pairs << 4).bitwise_or_(pairs).bitwise_and_(0x0F0F).view(torch.int8).sub_(8)
        return codes.view(-1, BLOCK).float().mul_(steps.float().view(-1, 1)).view(-1)


@dataclass(frozen=True)
class Rotating(Codec):
    """Random signs and a Hadamard transform make any block look Gaussian, which so few levels need."""

    bits: int
    rotates = True

    def sections(self, dtype: torch.dtype) -> list[tuple[torch.dtype, int]]:
        return [(torch.bfloat16, BLOCK), (torch.uint8, 8 // self.bits)]

    def pack(self, values: Tensor, signs: Tensor) -> Packed:
        hadamard, levels = _hadamard(SIDE, values.device), 1 << self.bits
        squares = values.float().view(-1, SIDE, SIDE).permute(1, 2, 0)
        half_done = _product(signs.view(SIDE, 1, SIDE) * hadamard, squares)
        rotated = _product(hadamard, half_done.view(SIDE, -1)).view(BLOCK, -1)  # a block is now a column
        # Least squares for a Gaussian; the tails are clipped.
        steps = rotated.abs().sum(0).mul_((2.0 if self.bits == 1 else 1.25) / BLOCK)
        steps = torch.threshold_(steps, SMALLEST_STEP, 0.0).bfloat16()
        if self.bits == 1:
            codes = rotated.ge_(0)
        else:
            rotated.mul_(steps.float().clamp_(min=SMALLEST_STEP).reciprocal_())
            codes = rotated.add_(levels / 2).clamp_(0, levels - 1).floor_()
        place_values = _constant(
            (tuple(levels**at for at in range(8 // self.bits)),), torch.float32, codes.device
        )
        columns = _product(place_values, codes.view(8 // self.bits, -1))
        # Through int16: the direct cast to uint8 is several times slower on CPUs.
        rows = columns.view(BLOCK * self.bits // 8, -1).to(torch.int16).to(torch.uint8).T
        return [steps, rows.reshape(-1)]

    def unpack(self, packed: Packed, signs: Tensor) -> Tensor:
        steps, codes = packed
        table, offsets = _byte_table(self.bits, codes.device)
        blocks = embedding_bag(codes.view(-1, len(offsets)).int().add_(offsets), table, mode="sum")
        # Sums of 8 significant bits, times a step of 8: no rounding anywhere.
        return blocks.mul_(signs).mul_(steps.float().view(-1, 1)).view(-1)


@dataclass(frozen=True)
class Largest(Codec):
    """The largest of every 32 values, in a byte: 5 bits of place and 3 of value. Steps are powers of two."""

    def sections(self, dtype: torch.dtype) -> list[tuple[torch.dtype, int]]:
        return [(torch.uint8, BLOCK), (torch.uint8, GROUP)]

    def pack(self, values: Tensor, signs: Tensor) -> Packed:
        groups = values.float().view(-1, GROUP)
        # Magnitudes sort as their bits do. With the place in the lowest bits, a maximum is also an argmax,
        # at a fraction of its cost and with the same ties on every device.
        keys = groups.view(torch.int32) & 0x7FFFFFFF - (GROUP - 1)
        keys.bitwise_or_(_constant(range(GROUP), torch.int32, values.device))
        places = keys.amax(1, keepdim=True).bitwise_and_(GROUP - 1)
        kept = groups.gather(1, places.long()).view(-1, BLOCK // GROUP)
        largest = torch.maximum(*kept.abs().unbind(1)).view(-1, 1)  # comes to between 1.75 and 3.5 steps
        exponents = (largest.mul_(1 / 1.75).view(torch.int32) >> 23).bitwise_and_(255)
        exponents.clamp_(min=127 + SMALLEST_EXPONENT)
        levels = kept.div_(_power_of_two(exponents)).round_().clamp_(-3, 3).add_(4).int()
        return [exponents.view(-1).byte(), levels.view(-1).add_(places.view(-1), alpha=8).byte()]

    def unpack(self, packed: Packed, signs: Tensor) -> Tensor:
        exponents, codes = packed
        blocks = embedding(codes.int(), _spike_table(codes.device)).view(-1, BLOCK)
        return blocks.mul_(_power_of_two(exponents.int()).view(-1, 1)).view(-1)


# From the most bits to the fewest.
CODECS: dict[str, Codec] = {
    "none": Cast(),
    "bf16": Cast(torch.bfloat16),
    "int8": Rounding(8),
    "int4": Rounding(4),
    "int2": Rotating(2),
    "int1": Rotating(1),
    "topk": Largest(),
}
AUTOMATIC = tuple(name for name in CODECS if name != "topk")  # what `codec=auto` picks from


def _product(left: Tensor, right: Tensor) -> Tensor:
    return torch.matmul(left, right, out=left.new_empty(0))  # autocast leaves a call with `out` alone


def _power_of_two(biased_exponents: Tensor) -> Tensor:
    return (biased_exponents << 23).view(torch.float32)


@cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    signs = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    return torch.tensor(signs, dtype=torch.float32, device=device)


@cache
def _constant(values: Sequence[object], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


@cache
def _spike_table(device: torch.device) -> Tensor:
    """The group that each byte of `topk` stands for."""
    rows = [[code % 8 - 4 if code // 8 == place else 0 for place in range(GROUP)] for code in range(256)]
    return torch.tensor(rows, dtype=torch.float32, device=device)


@cache
def _byte_table(bits: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """What each byte adds to its block, with the transform undone, and where each place's 256 rows begin."""
    top, width = (1 << bits) - 1, BLOCK * bits // 8
    twice_levels = 2 * (np.arange(256)[:, None] >> np.arange(0, 8, bits) & top) - top
    rows = _hadamard(BLOCK, torch.device("cpu")).long().numpy().reshape(-1, width, BLOCK)
    table = np.einsum("bc,cpv->pbv", twice_levels, rows).reshape(-1, BLOCK) / (2 * BLOCK)
    return (
        torch.tensor(table, dtype=torch.float32, device=device).contiguous(),
        _constant(range(0, 256 * width, 256), torch.int32, device),
    )
