"""A model's mixed tensors as one flat vector, with corrections that wait for the training thread.

Weights come first, each padded to whole blocks; float buffers follow. Any thread may read and correct.
Only `land` and `write` change the model.
"""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from peer.tensors.codecs import BLOCK
from peer.tensors.devices import HOST, Room, allocate, pieces, to_device, to_host, working_device
from peer.tensors.lanes import lane_for
from peer.tensors.manifest import Manifest
from peer.tensors.raw import peak, real, to_bytes
from peer.tensors.waiting import Waiting

SKETCH_MATRICES = 16
SKETCH_SAMPLES = 256  # a matrix's cosine comes out within about 0.03


@dataclass
class _Slot:
    name: str
    get: Callable[[], Tensor]
    start: int
    stop: int
    padding: Tensor
    address: int = -1  # of the tensor when `values` and `plain` were worked out
    values: Tensor = None  # type: ignore[assignment]  # its memory; flat, unless its strides forbid that
    plain: bool = False  # flat, and of the replica's type and device, so a correction is simply added
    remainder: Tensor | None = None  # what could not land; it is tried again with the next correction


class Replica:
    def __init__(self, manifest: Manifest, spare_memory: Callable[[], float] | None = None) -> None:
        """`spare_memory` stands in for the probe of the device's free bytes."""
        self.manifest = manifest
        self.lock = threading.RLock()
        tensors = [real(tensor) for tensor in manifest.mixed().values()]
        wide = any(tensor.dtype == torch.float64 for tensor in tensors)
        self.dtype = torch.float64 if wide else torch.float32
        self.device = working_device(tensors[0].device)
        self.lane = lane_for(self.device)
        self.room = Room(self.device, spare_memory)
        self.waiting = Waiting(self.lane, self.room)
        zeros = torch.zeros(BLOCK, dtype=self.dtype, device=self.device)
        self.lane.watch(zeros)
        self._slots: list[_Slot] = []
        end = 0
        for name, place in manifest.places().items():
            padding = zeros[: -place.stop % BLOCK]
            self._slots.append(
                _Slot(name, _constant(manifest.weights[name]), place.start, place.stop, padding)
            )
            end = place.stop + len(padding)
        self.size = end  # of the weights alone
        for name, buffer in manifest.statistics.items():
            self._slots.append(_Slot(name, buffer.get, end, end + buffer.get().numel(), zeros[:0]))
            end = self._slots[-1].stop
        self.statistics_size = end - self.size
        self._end = end
        self._starts = [slot.start for slot in self._slots]
        self._named = {slot.name: slot for slot in self._slots}

    def read(self, start: int, stop: int) -> Tensor:
        """A copy of a range, waiting corrections included."""
        values = allocate(stop - start, self.dtype, self.device)
        if start == stop:
            return values
        with self.lock, self.lane.using(start, stop):
            parts, extras, at = [], self.waiting.pieces(start, stop), start
            for slot, low, high in self._overlaps(start, stop):
                if at < low:  # the range begins in padding
                    parts.append(values.new_zeros(low - at))
                parts.append(self._part(slot, low - slot.start, high - slot.start))
                if slot.remainder is not None:
                    extras.append(
                        (low, self.lane.borrow(slot.remainder)[low - slot.start : high - slot.start])
                    )
                at = min(high + -high % BLOCK, stop) if high == slot.stop <= self.size else high
                if at > high:
                    parts.append(slot.padding if at % BLOCK == 0 else slot.padding[: at - high])
            if at < stop:
                parts.append(values.new_zeros(stop - at))
            torch.cat(parts, out=values)
            for low, extra in extras:
                values[low - start : low - start + extra.shape[0]].add_(to_device(extra, self.device))
        return values

    def tensors_within(self, start: int, stop: int) -> list[tuple[str, int, int, int]]:
        """Each tensor that a range touches: its name, which of its values, and where they are in it."""
        with self.lock:
            return [
                (slot.name, low - slot.start, high - slot.start, low - start)
                for slot, low, high in self._overlaps(start, stop)
            ]

    def correct(self, start: int, delta: Tensor, weight: float) -> None:
        if count := delta.shape[0]:
            with self.lock, self.lane.using(start, start + count):
                self.waiting.add(start, to_device(delta, self.device).to(self.dtype), weight)

    def land(self) -> None:
        """Move the waiting corrections into the model. For the training thread, between steps."""
        if not self.waiting.size:
            return
        with self.lock:
            for start, delta in self.waiting.take():
                with self.lane.using(start, start + delta.shape[0]):
                    self._land(start, to_device(delta, self.device))

    def write(self, values: Tensor) -> None:
        """Set the whole vector. For the training thread."""
        with self.lock, self.lane.using(0, self._end):
            self.forget_waiting()
            for slot in self._slots:
                target = real(slot.get())
                wanted = values[slot.start : slot.stop].view(target.shape)
                target.copy_(wanted)
                if target.dtype != self.dtype:  # what rounding drops is kept for later
                    self._remainder(slot).copy_((wanted - target.to(wanted.device)).view(-1))

    def read_gradient(self) -> Tensor:
        """Laid out as the weights are, with zeros for buffers and for weights that have none."""
        values = allocate(self._end, self.dtype, self.device).zero_()
        for name, weight in self.manifest.weights.items():
            if weight.grad is not None:
                slot, gradient = self._named[name], real(weight.grad.to_dense())
                values[slot.start : slot.stop].view(gradient.shape).copy_(gradient)
        return values

    def write_gradient(self, values: Tensor) -> None:
        for name, weight in self.manifest.weights.items():
            if weight.grad is None or weight.grad.is_sparse:
                weight.grad = torch.empty_like(weight)
            slot, target = self._named[name], real(weight.grad)
            target.copy_(values[slot.start : slot.stop].view(target.shape))

    def add_waiting(self, name: str, copy: Tensor) -> None:
        """Bring a copy of one of the model's tensors up to date."""
        if self.waiting.size and (slot := self._named.get(name)):
            with self.lock, self.lane.using(slot.start, slot.stop):
                for low, delta in self.waiting.pieces(slot.start, slot.stop):
                    remainder = None if slot.remainder is None else self.lane.borrow(slot.remainder)
                    _add(name, real(copy), low - slot.start, delta, remainder)

    def forget_waiting(self) -> None:
        with self.lock:
            for _ in self.waiting.take():
                pass
            for slot in self._slots:
                slot.remainder = None

    def peak(self) -> float:
        """The largest weight; infinite if any weight or statistic is not finite."""
        if self._peak(self.size, self._end) == float("inf"):
            return float("inf")
        return self._peak(0, self.size)

    def sketch(self) -> list[bytes]:
        """The same few values of the same few weight matrices on every peer."""
        weights = [slot for slot in self._slots if slot.start < slot.stop <= self.size]
        matrices = [slot for slot in weights if slot.get().dim() >= 2] or weights
        samples = []
        for slot in matrices[:: -(-len(matrices) // SKETCH_MATRICES)]:
            count = slot.stop - slot.start
            # A prime stride visits distinct places in many rows and columns.
            places = torch.arange(min(count, SKETCH_SAMPLES), device=HOST) * 2_147_483_647 % count
            sample = torch.empty(len(places), dtype=self.dtype, device=self.device)
            for low, high in pieces(0, count, self.device):
                if len(inside := ((low <= places) & (places < high)).nonzero().view(-1)):
                    values = self.read(slot.start + low, slot.start + high)
                    sample[to_device(inside, self.device)] = values[
                        to_device(places[inside] - low, self.device)
                    ]
            samples.append(sample.float())
        return [bytes(to_bytes(sample)) for sample in to_host(*samples)]

    def _peak(self, start: int, stop: int) -> float:
        # Read back once: on a GPU each reading waits for the steps that are queued.
        ends = [end for span in pieces(start, stop, self.device) for end in torch.aminmax(self.read(*span))]
        return peak(torch.stack(ends)) if ends else 0.0

    def _land(self, start: int, delta: Tensor) -> None:
        targets, cuts = [], []
        for slot, low, high in self._overlaps(start, start + delta.shape[0]):
            first, last = low - slot.start, high - slot.start
            if slot.plain:
                targets.append(self._part(slot, first, last))
                cuts += [low - start, high - start]
                continue
            exact = slot.values.dtype == self.dtype and not _is_variance(slot.name)
            remainder = None if exact else self._remainder(slot)
            left = _add(slot.name, slot.values, first, delta[low - start : high - start], remainder)
            if remainder is not None:
                remainder[first:last] = left
        if targets:  # one call, and on a GPU one kernel, for any number of small tensors
            torch._foreach_add_(targets, delta.tensor_split(cuts)[1::2])

    def _part(self, slot: _Slot, first: int, last: int) -> Tensor:
        """Some of a tensor's values, flat and on the replica's device: a view, if the slot is plain."""
        if slot.plain:
            return slot.values if last - first == slot.stop - slot.start else slot.values[first:last]
        return to_device(stretch(slot.values, first, last), self.device)

    def _remainder(self, slot: _Slot) -> Tensor:
        if slot.remainder is None:
            count = slot.stop - slot.start
            device = self.device if self.room.has(count * self.dtype.itemsize) else HOST
            slot.remainder = torch.zeros(count, dtype=self.dtype, device=device)
            self.lane.watch(slot.remainder)
        return slot.remainder

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[_Slot, int, int]]:
        for index in range(max(bisect_right(self._starts, start) - 1, 0), len(self._slots)):
            slot = self._slots[index]
            if slot.start >= stop:
                return
            if (low := max(start, slot.start)) < (high := min(stop, slot.stop)):
                if (tensor := slot.get()).data_ptr() != slot.address:
                    self._look_again(slot, tensor)
                yield slot, low, high

    def _look_again(self, slot: _Slot, tensor: Tensor) -> None:
        """Modules may replace their buffers, and scripts a parameter's `data`."""
        values = real(tensor)
        flat = values.is_contiguous()
        slot.address, slot.values = values.data_ptr(), values.view(-1) if flat else values
        alike = (values.dtype, values.device) == (self.dtype, self.device)
        slot.plain = flat and alike and not _is_variance(slot.name)
        self.lane.watch(values)


def _constant(tensor: Tensor) -> Callable[[], Tensor]:
    return lambda: tensor


def _is_variance(name: str) -> bool:
    return name.endswith("running_var")


def stretch(tensor: Tensor, first: int, last: int) -> Tensor:
    """A range of a tensor's values in row-major order, whatever its strides."""
    rows, skip = _rows(tensor, first, last)
    return rows if tensor.is_contiguous() else rows.reshape(-1)[skip : skip + last - first]


def _rows(tensor: Tensor, first: int, last: int) -> tuple[Tensor, int]:
    """A small view that holds a range of a tensor's values, and how many of its own come before those."""
    if tensor.is_contiguous():
        return tensor.view(-1)[first:last], 0
    row = tensor.numel() // tensor.shape[0]
    return tensor[first // row : -(-last // row)], first % row


def _add(name: str, tensor: Tensor, first: int, delta: Tensor, remainder: Tensor | None) -> Tensor:
    """Add a correction and the remainder to a range of any tensor. Returns what could not land."""
    count = delta.shape[0]
    rows, skip = _rows(tensor, first, first + count)
    if remainder is not None:
        delta = delta + to_device(remainder[first : first + count], delta.device)
    whole = torch.nn.functional.pad(delta, (skip, rows.numel() - skip - count))
    wanted = whole.view(rows.shape).add_(before := to_device(rows, delta.device))
    # A late correction can exceed a variance that has fallen since.
    rows.copy_(torch.maximum(wanted, before / 4) if _is_variance(name) else wanted)
    return wanted.sub_(to_device(rows, delta.device)).view(-1)[skip : skip + count]
