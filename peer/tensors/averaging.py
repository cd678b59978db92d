"""The arithmetic of `average`: tensors cut into pieces, sums of pieces, and the result put back."""

import hashlib
import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from peer import limits
from peer.errors import PeerError, UsageError
from peer.tensors.raw import dtype_name, real

Tensors = Tensor | Sequence[Tensor] | Mapping[Any, Tensor]

KINDS: tuple[np.dtype[Any], ...] = (np.dtype("<f4"), np.dtype("<f8"))
WORD = 1 << 32  # integers travel as two float64 words, so that no int64 is too large to be exact


def combine(kind: int, payloads: Sequence[bytes | memoryview], divisor: float) -> bytes | memoryview:
    if len(payloads) == 1 and divisor == 1:
        return payloads[0]
    if kind >= len(KINDS) or len({len(payload) for payload in payloads}) > 1:
        raise PeerError("a peer sent a piece of the wrong size")
    total, *rest = (np.frombuffer(payload, KINDS[kind]) for payload in payloads)
    out = np.empty_like(total)
    try:
        with np.errstate(all="ignore", over="raise"):
            for values in rest:
                total = np.add(total, values, out=out)
            if divisor != 1:
                np.divide(total, divisor, out=out)
    except FloatingPointError:
        raise PeerError(f"the sum of the peers' values overflows {KINDS[kind].name}") from None
    return out.data.cast("B")


class Bundle:
    """One call's tensors. They are only read, until `fill` writes the mean into them."""

    def __init__(self, tensors: Tensors, weight: float = 1.0, piece_bytes: int = limits.CHUNK_BYTES) -> None:
        if not isinstance(weight, int | float | np.number) or not 0 <= weight < math.inf:
            raise UsageError(f"weight must be a finite number, zero or more, not {weight!r}")
        self.weight = float(weight)
        named = _named(tensors)
        self._tensors = list(named.values())
        lines = [f"{name}{list(tensor.shape)} {dtype_name(tensor.dtype)}" for name, tensor in named.items()]
        self.signature = hashlib.sha256("\n".join(lines).encode()).digest()[:16]
        self.description = ", ".join(lines[:3])[:300] or "no tensors"
        if len(lines) > 3:
            self.description += (
                f", ... ({len(lines)} tensors, {sum(t.numel() for t in self._tensors)} values)"
            )
        staged = [_stage(tensor) for tensor in self._tensors]
        self._arrays = [array for array, _ in staged]
        self._in_place = [in_place for _, in_place in staged]
        self._runs = [
            _Run([array for array in self._arrays if array.dtype == kind], piece_bytes // kind.itemsize)
            for kind in KINDS
        ]
        self._pieces = [(kind, start) for kind, run in enumerate(self._runs) for start in run.piece_starts]
        self._pieces = self._pieces or [(0, 0)]  # even nothing needs a round, to count the participants
        self.pieces = len(self._pieces)

    def read(self, index: int) -> tuple[int, memoryview]:
        kind, start = self._pieces[index]
        parts = list(self._runs[kind].piece(start)) or [np.empty(0, KINDS[kind])]
        values = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if self.weight != 1:
            with np.errstate(all="ignore"):
                values = values * KINDS[kind].type(self.weight)
        return kind, values.data.cast("B") if len(values) else memoryview(b"")

    def blend(
        self, scale: float, others: Sequence[tuple[float, Sequence[bytes | memoryview]]]
    ) -> float | None:
        """x <- scale x + the sum of weight (theirs - x). Returns the RMS of those differences."""
        results, squares, count = [], 0.0, 0
        for index in range(self.pieces):
            kind, payload = self.read(index)
            own = np.frombuffer(payload, KINDS[kind])
            result = own * KINDS[kind].type(scale)
            for weight, payloads in others:
                if len(payloads) != self.pieces or len(payloads[index]) != len(payload):
                    raise PeerError("a peer sent a piece of the wrong size")
                with np.errstate(all="ignore"):
                    difference = np.frombuffer(payloads[index], KINDS[kind]) - own
                    squares, count = (
                        squares + float(np.einsum("i,i", difference, difference)),
                        count + len(own),
                    )
                    difference *= KINDS[kind].type(weight)
                    result += difference
            results.append(result.view(np.uint8).data)
        self.fill(results)
        return math.sqrt(squares / count) if count else None

    def fill(self, payloads: Sequence[bytes | memoryview]) -> None:
        pieces = [(list(self._runs[kind].piece(start)), KINDS[kind]) for kind, start in self._pieces]
        if [sum(part.nbytes for part in parts) for parts, _ in pieces] != [
            len(payload) for payload in payloads
        ]:
            raise PeerError("a peer sent a mean of the wrong size")
        for (parts, dtype), payload in zip(pieces, payloads, strict=True):
            mean, at = np.frombuffer(payload, dtype), 0
            for part in parts:
                part[:] = mean[at : at + len(part)]
                at += len(part)
        for tensor, array, in_place in zip(self._tensors, self._arrays, self._in_place, strict=True):
            if not in_place:
                _unstage(array, tensor)


class _Run:
    """Arrays of one element kind, end to end."""

    def __init__(self, arrays: list[NDArray[Any]], piece_length: int) -> None:
        self._arrays = [array for array in arrays if len(array)]
        self._starts = [0, *accumulate(len(array) for array in self._arrays)]
        self._piece_length = piece_length
        self.piece_starts = range(0, self._starts[-1], self._piece_length)

    def piece(self, start: int) -> Iterator[NDArray[Any]]:
        stop = start + self._piece_length
        for index in range(bisect_right(self._starts, start) - 1, len(self._arrays)):
            if (offset := self._starts[index]) >= stop:
                return
            yield self._arrays[index][max(start - offset, 0) : stop - offset]


def _named(tensors: Tensors) -> dict[str, Tensor]:
    if isinstance(tensors, Tensor):
        named = {"": tensors}
    elif isinstance(tensors, Mapping):
        named = dict(
            sorted(((f"{key!r} ", value) for key, value in tensors.items()), key=lambda item: item[0])
        )
    else:
        try:
            named = {f"#{index} ": tensor for index, tensor in enumerate(tensors)}
        except TypeError:
            named = {"": tensors}  # type: ignore[dict-item]
    for name, tensor in named.items():
        if not isinstance(tensor, Tensor):
            raise UsageError(
                f"average takes a tensor, a list or a dict of them; {name}is a {type(tensor).__name__}"
            )
        if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_quantized or tensor.is_conj():
            raise UsageError(f"average needs dense tensors with values; tensor {name}is not one")
        if 0 in tensor.stride() and tensor.numel() and not tensor.is_contiguous():
            raise UsageError(f"average works in place, but tensor {name}is an expanded view: clone it")
    return named


def _stage(tensor: Tensor) -> tuple[NDArray[Any], bool]:
    """A flat float array of the tensor's values, and whether it is the tensor's own memory."""
    values = real(tensor)
    if values.is_cpu and values.dtype in (torch.float32, torch.float64) and values.is_contiguous():
        return values.numpy().reshape(-1), True
    if values.is_floating_point():
        dtype = torch.float64 if values.dtype == torch.float64 else torch.float32
        return values.to("cpu", dtype, memory_format=torch.contiguous_format).numpy().reshape(-1), False
    whole = values.to("cpu", torch.int64).numpy().reshape(-1)
    return np.concatenate(np.divmod(whole, WORD)).astype(np.float64), False


def _unstage(array: NDArray[Any], tensor: Tensor) -> None:
    target = real(tensor)
    if not target.is_floating_point():
        high, low = array.reshape(2, -1)
        # Exact when the peers agree; otherwise the nearest integer.
        floor = np.floor(high)
        array = floor.astype(np.int64) * WORD + np.rint((high - floor) * WORD + low).astype(np.int64)
    with torch.inference_mode(target.is_inference()):
        target.copy_(torch.from_numpy(array).view(target.shape))
