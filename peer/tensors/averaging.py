"""The arithmetic of `average`: tensors cut into pieces, sums of pieces, and the result put back."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from peer import limits
from peer.errors import PeerError, UsageError
from peer.tensors.codecs import BLOCK, CODECS
from peer.tensors.raw import dtype_name, real

Tensors = Tensor | Sequence[Tensor] | Mapping[Any, Tensor]
Payload = bytes | memoryview

# A piece's kind is a place in PLAIN, or in CODED after those, or GATHERED.
PLAIN: tuple[np.dtype[Any], ...] = (np.dtype("<f4"), np.dtype("<f8"))
CODED = ("bf16", "int8", "int4")
GATHERED = len(PLAIN) + len(CODED)
WORD = 1 << 32  # integers travel as two float64 words, so that no int64 is too large to be exact
FEWEST_PIECES = 4  # each piece has its own root, so that all links share the load
SMALLEST_PIECE = 1 << 14  # values


def combine(kind: int, payloads: Sequence[Payload], divisor: float) -> Payload:
    if kind == GATHERED:
        return b"".join(payloads)
    if len(payloads) == 1 and divisor == 1:
        return payloads[0]
    if kind > GATHERED or len({len(payload) for payload in payloads}) > 1:
        raise PeerError("a peer sent a piece of the wrong size")
    total, *rest = (_decode(kind, payload) for payload in payloads)
    out = np.empty_like(total)
    try:
        with np.errstate(all="ignore", over="raise"):
            for values in rest:
                total = np.add(total, values, out=out)
            if divisor != 1:
                np.divide(total, divisor, out=out)
    except FloatingPointError:
        raise PeerError(f"the sum of the peers' values overflows {out.dtype.name}") from None
    return _encode(kind, out)


def _encode(kind: int, values: NDArray[Any]) -> Payload:
    if kind < len(PLAIN):
        return values.view(np.uint8).data
    return b"".join(CODECS[CODED[kind - len(PLAIN)]].encode(torch.from_numpy(values), b""))


def _decode(kind: int, payload: Payload) -> NDArray[Any]:
    codec = None if kind < len(PLAIN) else CODECS[CODED[kind - len(PLAIN)]]
    if len(payload) % (codec.size(BLOCK, torch.float32) if codec else PLAIN[kind].itemsize):
        raise PeerError("a peer sent a piece of the wrong size")
    if codec is None:
        return np.frombuffer(payload, PLAIN[kind])
    return codec.decode(memoryview(payload), b"", torch.float32, torch.device("cpu")).numpy()


class Bundle:
    """One call's tensors. They are only read, until `fill` writes the mean into them.

    `codec` applies to the floating-point ones among `tensors`, and never to those in `exact`.
    """

    def __init__(
        self,
        tensors: Tensors,
        weight: float = 1.0,
        codec: str = "none",
        exact: Sequence[Tensor] = (),
        piece_bytes: int = limits.CHUNK_BYTES,
    ) -> None:
        if not isinstance(weight, int | float | np.number) or not 0 <= weight < math.inf:
            raise UsageError(f"weight must be a finite number, zero or more, not {weight!r}")
        if codec not in ("none", *CODED):
            raise UsageError(f"codec: a mean takes none, {', '.join(CODED)}, not {codec!r}")
        self.weight = float(weight)
        named = _named(tensors)
        coded = [codec != "none" and real(tensor).is_floating_point() for tensor in named.values()]
        named.update({f"exact #{index} ": tensor for index, tensor in enumerate(exact)})
        coded += [False] * len(exact)
        self._tensors = list(named.values())
        lines = [f"{name}{list(tensor.shape)} {dtype_name(tensor.dtype)}" for name, tensor in named.items()]
        self.signature = hashlib.sha256("\n".join([codec, *lines]).encode()).digest()[:16]
        self.description = ", ".join(lines[:3])[:300] or "no tensors"
        if len(lines) > 3:
            self.description += (
                f", ... ({len(lines)} tensors, {sum(t.numel() for t in self._tensors)} values)"
            )
        self.description += "" if codec == "none" else f" in {codec}"
        self._staged = [_stage(tensor, narrow) for tensor, narrow in zip(self._tensors, coded, strict=True)]
        arrays: dict[int, list[NDArray[Any]]] = {}
        for (array, _), is_coded in zip(self._staged, coded, strict=True):
            if is_coded:  # padded, so that no block spans two tensors
                padding = np.zeros(-len(array) % BLOCK, np.float32)
                arrays.setdefault(len(PLAIN) + CODED.index(codec), []).extend((array, padding))
            else:
                arrays.setdefault(int(array.itemsize == 8), []).append(array)
        self._pieces = [(kind, parts) for kind in sorted(arrays) for parts in _cut(arrays[kind], piece_bytes)]
        # Even nothing needs a round, to count the participants.
        self._pieces = self._pieces or [(0, [np.empty(0, np.float32)])]
        self.pieces = len(self._pieces)

    def read(self, index: int) -> tuple[int, Payload]:
        values = self._values(index)
        if self.weight != 1:
            with np.errstate(all="ignore"):
                values = values * values.dtype.type(self.weight)
        return self._pieces[index][0], _encode(self._pieces[index][0], values)

    def blend(
        self, scale: float, sent: Sequence[Payload], others: Sequence[tuple[float, Sequence[Payload]]]
    ) -> float | None:
        """x <- scale x + the sum of weight (theirs - sent). Returns the RMS of those differences."""
        if any(list(map(len, payloads)) != list(map(len, sent)) for _, payloads in others):
            raise PeerError("a peer sent a piece of the wrong size")
        squares, count = 0.0, 0
        for index, (kind, parts) in enumerate(self._pieces if others or scale != 1 else ()):
            values = self._values(index)
            with np.errstate(all="ignore"):
                if scale != 1:
                    values *= values.dtype.type(scale)
                for weight, payloads in others:
                    difference = _decode(kind, payloads[index]) - _decode(kind, sent[index])
                    squares, count = (
                        squares + float(np.einsum("i,i", difference, difference)),
                        count + len(values),
                    )
                    difference *= values.dtype.type(weight)
                    values += difference
            if len(parts) > 1:
                _spread(values, parts)
        self._unstage()
        return math.sqrt(squares / count) if count else None

    def fill(self, payloads: Sequence[Payload]) -> None:
        if list(map(len, payloads)) != [_size(kind, parts) for kind, parts in self._pieces]:
            raise PeerError("a peer sent a mean of the wrong size")
        for (kind, parts), payload in zip(self._pieces, payloads, strict=True):
            _spread(_decode(kind, payload), parts)
        self._unstage()

    def _values(self, index: int) -> NDArray[Any]:
        parts = self._pieces[index][1]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _unstage(self) -> None:
        for tensor, (array, in_place) in zip(self._tensors, self._staged, strict=True):
            if not in_place:
                _unstage(array, tensor)


def _cut(arrays: list[NDArray[Any]], most_bytes: int) -> Iterator[list[NDArray[Any]]]:
    """Arrays of one kind, end to end, in pieces of whole blocks."""
    even = -(-sum(map(len, arrays)) // (FEWEST_PIECES * BLOCK)) * BLOCK
    length = min(max(even, SMALLEST_PIECE), most_bytes // arrays[0].itemsize)
    parts: list[NDArray[Any]] = []
    room = length
    for array in arrays:
        while len(array) >= room:
            yield [*parts, array[:room]]
            array, parts, room = array[room:], [], length
        if len(array):
            parts.append(array)
            room -= len(array)
    if parts:
        yield parts


def _size(kind: int, parts: list[NDArray[Any]]) -> int:
    count = sum(map(len, parts))
    if kind < len(PLAIN):
        return count * PLAIN[kind].itemsize
    return CODECS[CODED[kind - len(PLAIN)]].size(count, torch.float32)


def _spread(values: NDArray[Any], parts: list[NDArray[Any]]) -> None:
    at = 0
    for part in parts:
        part[:] = values[at : at + len(part)]
        at += len(part)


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


def _stage(tensor: Tensor, narrow: bool) -> tuple[NDArray[Any], bool]:
    """A flat float array of the tensor's values, and whether it is the tensor's own memory."""
    values = real(tensor)
    dtype = torch.float64 if values.dtype == torch.float64 and not narrow else torch.float32
    if values.is_cpu and values.dtype == dtype and values.is_contiguous():
        return values.numpy().reshape(-1), True
    if values.is_floating_point():
        return values.to("cpu", dtype).contiguous().numpy().reshape(-1), False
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
