"""A model's mixed tensors as one flat vector, with corrections that wait for the training thread.

Weights come first, each padded to whole blocks; float buffers follow. Any thread may read and correct.
Only `land` writes to the model.
"""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from peer.tensors.codecs import BLOCK
from peer.tensors.manifest import Manifest
from peer.tensors.raw import peak, real, to_bytes

SKETCH_MATRICES = 16
SKETCH_SAMPLES = 256  # a matrix's cosine comes out within about 0.03
STRIDE = 1 << 22  # whole-model passes go in pieces of this many values, to bound their memory


@dataclass(frozen=True)
class _Slot:
    name: str
    get: Callable[[], Tensor]
    start: int
    stop: int


class Replica:
    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.lock = threading.RLock()
        self._slots: list[_Slot] = []
        end = 0
        for name, tensor in manifest.weights.items():
            self._slots.append(_Slot(name, _constant(tensor), end, end + real(tensor).numel()))
            end += -(-real(tensor).numel() // BLOCK) * BLOCK
        self.size = end  # of the weights alone
        for name, buffer in manifest.statistics.items():
            self._slots.append(_Slot(name, buffer.get, end, end + buffer.get().numel()))
            end = self._slots[-1].stop
        self.statistics_size = end - self.size
        self._starts = [slot.start for slot in self._slots]
        self._named = {slot.name: slot for slot in self._slots}
        wide = any(real(slot.get()).dtype == torch.float64 for slot in self._slots)
        self.dtype = torch.float64 if wide else torch.float32
        self.device = self._slots[0].get().device
        self._waiting = torch.zeros(end, dtype=self.dtype, device=self.device)
        self._unlanded: set[tuple[int, int]] = set()

    def read(self, start: int, stop: int) -> Tensor:
        """A copy of a range, waiting corrections included."""
        with self.lock:
            values = self._waiting[start:stop].clone()
            for slot, low, high in self._overlaps(start, stop):
                own = real(slot.get()).reshape(-1)[low - slot.start : high - slot.start]
                values[low - start : high - start].add_(own.to(self.device))
        return values

    def correct(self, start: int, delta: Tensor, weight: float) -> None:
        if len(delta):
            with self.lock:
                self._waiting[start : start + len(delta)].add_(delta, alpha=weight)
                self._unlanded.add((start, start + len(delta)))
                if len(self._unlanded) > 256:  # the trainer is busy elsewhere
                    self._unlanded = {(0, len(self._waiting))}

    def land(self) -> None:
        """Move the waiting corrections into the model. For the training thread, between steps."""
        if not self._unlanded:
            return
        with self.lock:
            for start, stop in self._unlanded:
                for slot, low, high in self._overlaps(start, stop):
                    target = real(slot.get())
                    if target.is_contiguous():
                        _land(
                            slot.name,
                            target.view(-1)[low - slot.start : high - slot.start],
                            self._waiting[low:high],
                        )
                    else:
                        _land(slot.name, target, self._waiting[slot.start : slot.stop].view(target.shape))
            self._unlanded.clear()

    def write(self, values: Tensor) -> None:
        """Set the whole vector. For the training thread."""
        with self.lock:
            for slot in self._slots:
                target = real(slot.get())
                wanted = values[slot.start : slot.stop].view(target.shape)
                target.copy_(wanted)
                if target.dtype != self.dtype:  # what rounding drops is kept for later
                    torch.sub(
                        wanted,
                        target.to(self.device),
                        out=self._waiting[slot.start : slot.stop].view(target.shape),
                    )

    def read_gradient(self) -> Tensor:
        """Laid out as the weights are, with zeros for buffers and for weights that have none."""
        values = torch.zeros_like(self._waiting)
        for name, weight in self.manifest.weights.items():
            if (gradient := weight.grad) is not None:
                slot = self._named[name]
                values[slot.start : slot.stop] = real(gradient.to_dense()).reshape(-1)
        return values

    def write_gradient(self, values: Tensor) -> None:
        for name, weight in self.manifest.weights.items():
            if weight.grad is None or weight.grad.is_sparse:
                weight.grad = torch.empty_like(weight)
            slot, target = self._named[name], real(weight.grad)
            target.copy_(values[slot.start : slot.stop].view(target.shape))

    def add_waiting(self, name: str, copy: Tensor) -> None:
        """Bring a copy of one of the model's tensors up to date."""
        if self._unlanded and (slot := self._named.get(name)):
            target = real(copy)
            _land(name, target, self._waiting[slot.start : slot.stop].view(target.shape).clone())

    def forget_waiting(self) -> None:
        with self.lock:
            self._waiting.zero_()
            self._unlanded.clear()

    def peak(self) -> float:
        """The largest weight; infinite if any weight or statistic is not finite."""
        if peak(self.read(self.size, len(self._waiting))) == float("inf"):
            return float("inf")
        return max(peak(self.read(at, min(at + STRIDE, self.size))) for at in range(0, self.size, STRIDE))

    def sketch(self) -> list[bytes]:
        """The same few values of the same few weight matrices on every peer."""
        weights = [slot for slot in self._slots if slot.start < slot.stop <= self.size]
        matrices = [slot for slot in weights if slot.get().dim() >= 2] or weights
        samples = []
        with self.lock:
            for slot in matrices[:: -(-len(matrices) // SKETCH_MATRICES)]:
                count = slot.stop - slot.start
                # A prime stride visits distinct places in many rows and columns.
                places = torch.arange(min(count, SKETCH_SAMPLES)) * 2_147_483_647 % count
                own = real(slot.get()).reshape(-1)[places].to(self.device)
                samples.append(bytes(to_bytes((own + self._waiting[slot.start + places]).float())))
        return samples

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[_Slot, int, int]]:
        for index in range(max(bisect_right(self._starts, start) - 1, 0), len(self._slots)):
            slot = self._slots[index]
            if slot.start >= stop:
                return
            if (low := max(start, slot.start)) < (high := min(stop, slot.stop)):
                yield slot, low, high


def _constant(tensor: Tensor) -> Callable[[], Tensor]:
    return lambda: tensor


def _land(name: str, target: Tensor, waiting: Tensor) -> None:
    """Add `waiting` to `target`. What cannot land now stays in `waiting`, so the sum is kept."""
    is_variance = name.endswith("running_var")
    if target.dtype.itemsize >= 4 and not is_variance:
        target.add_(waiting.to(target.device))
        waiting.zero_()
        return
    wanted = waiting.to(target.device) + target
    # A late correction can exceed a variance that has fallen since.
    target.copy_(torch.maximum(wanted, target / 4) if is_variance else wanted)
    waiting.copy_(wanted.sub_(target))
