"""One exchange of a fragment, piece by piece: from the replica to bytes, and from two messages back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from peer.tensors import kernels
from peer.tensors.codecs import BLOCK, CODECS, Cast
from peer.tensors.devices import pieces, to_host
from peer.tensors.fusing import COMPILER_MEMORY, Fuser
from peer.tensors.raw import magnitude, peak
from peer.tensors.reference import Reference
from peer.tensors.replica import Replica


@dataclass(frozen=True)
class Fragment:
    start: int
    stop: int
    codec: str

    def __len__(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Difference:
    """q_j - q_i."""

    pieces: list[tuple[int, Tensor]]
    norm: float

    def peak(self) -> float:
        return max(peak(values) for _, values in self.pieces)


class Exchange:
    def __init__(
        self,
        replica: Replica,
        fragment: Fragment,
        reference: Reference | None,
        seed: bytes,
        fuser: Fuser | None,
    ) -> None:
        self._replica = replica
        self._fragment = fragment
        self._reference = reference
        self._codec = CODECS[fragment.codec]
        self._signs = self._codec.signs(seed, replica.device)
        self._spans = pieces(fragment.start, fragment.stop, replica.device)
        self._fuser = fuser if replica.dtype == torch.float32 and not isinstance(self._codec, Cast) else None
        if self._fuser and self._fuser.wants(fragment.codec) and replica.room.has(COMPILER_MEMORY):
            self._fuser.prepare(fragment.codec)

    def offer(self, forecast: Callable[[Tensor, int], None]) -> tuple[float, list[memoryview]]:
        """The largest weight in the fragment, infinite if any is not finite, and our message.

        `forecast` may move each piece before it is encoded; it is told where the piece starts.
        """
        largest, packs = 0.0, []
        for low, high in self._spans:
            x = self._replica.read(low, high)
            forecast(x, low)
            least, greatest, *packed = to_host(*self._run(kernels.offer, self._reference_at(low, high), x))
            largest = max(largest, magnitude(least.item(), greatest.item()))
            packs.append(packed)
        return largest, self._codec.write(packs)

    def mix(self, mine: memoryview, theirs: memoryview) -> Difference:
        """Moves the reference. If the difference is then refused, the edge ends and takes that with it."""
        replica, differences, squares = self._replica, [], 0.0
        start = self._fragment.start
        for low, high in self._spans:
            both = self._codec.read(
                [mine, theirs], (low - start, high - start), replica.dtype, replica.device
            )
            r = self._reference_at(low, high)
            difference, square = self._run(kernels.mix, r, *both)
            if self._reference is not None and r is not None:
                self._reference.put(low, r)
            differences.append((low, difference))
            squares += to_host(square)[0].item()
        return Difference(differences, math.sqrt(squares))

    def reference_check(self) -> int | None:
        """A sum of the reference's bits that wraps round, and so is the same in any order."""
        if (r := self._reference_at(self._fragment.start, self._fragment.stop)) is None:
            return None
        return int(to_host(r.view(torch.int64).sum())[0])

    def _reference_at(self, low: int, high: int) -> Tensor | None:
        return None if self._reference is None else self._reference.get(low, high)

    def _run(
        self, kernel: Callable[..., Sequence[Tensor]], r: Tensor | None, *rest: Tensor
    ) -> Sequence[Tensor]:
        fused = self._fuser.ready.get((self._fragment.codec, kernel.__name__)) if self._fuser else None
        if fused and r is not None and r.shape[0] > BLOCK:  # the compiler takes a size of one for a constant
            return fused([self._signs, r, *rest])
        return kernel(self._codec, self._signs, r, *rest)
