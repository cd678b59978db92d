"""Corrections that wait for the training thread, as ranges that do not overlap.

A trainer that steps leaves a fragment or two here. One that pauses leaves at most one copy of the model.
"""

from bisect import bisect_right
from collections.abc import Iterator

import torch
from torch import Tensor

from peer.tensors.devices import HOST, Room, to_device
from peer.tensors.lanes import Lane

SMALL_BACKLOG = 1 << 25  # bytes that may wait on a device without a look at its memory


class Waiting:
    def __init__(self, lane: Lane, room: Room) -> None:
        self.size = 0  # in bytes
        self.on_host = 0  # bytes for which the device had no room
        self._lane = lane
        self._room = room
        self._starts: list[int] = []
        self._values: list[Tensor] = []

    def add(self, start: int, delta: Tensor, weight: float) -> None:
        at, stop = start, start + delta.shape[0]
        if not (overlapping := self.pieces(start, stop)):
            self._insert(start, delta, weight)
            return
        for low, values in overlapping:
            self._insert(at, delta[at - start : low - start], weight)
            at = low + values.shape[0]
            values.add_(to_device(delta[low - start : at - start], values.device), alpha=weight)
        self._insert(at, delta[at - start :], weight)

    def pieces(self, start: int, stop: int) -> list[tuple[int, Tensor]]:
        """What waits within a range: where each piece starts, and a view of its values."""
        found = []
        for index in range(max(bisect_right(self._starts, start) - 1, 0), len(self._starts)):
            first, values = self._starts[index], self._values[index]
            if first >= stop:
                break
            if (low := max(start, first)) < (high := min(stop, first + values.shape[0])):
                found.append((low, self._lane.borrow(values)[low - first : high - first]))
        return found

    def take(self) -> Iterator[tuple[int, Tensor]]:
        """Remove the pieces one by one, so that an interrupt cannot have any of them applied twice."""
        while self._starts:
            yield self._starts.pop(), self._lane.borrow(self._values.pop())
        self.size = self.on_host = 0

    def _insert(self, start: int, delta: Tensor, weight: float) -> None:
        if not delta.shape[0]:
            return
        values = torch.mul(delta, weight)
        self.size += values.nbytes
        if self.size > SMALL_BACKLOG and not self._room.has(values.nbytes):
            values = values.to(HOST)
            self.on_host += values.nbytes
        index = bisect_right(self._starts, start)
        self._starts.insert(index, start)
        self._values.insert(index, values)
