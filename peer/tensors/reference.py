"""An edge's reference: one float32 copy of the weights, on their device while it has room."""

import numpy as np
import torch
from torch import Tensor

from peer.tensors.devices import HOST, Room, to_device, to_host


class Reference:
    def __init__(self, size: int, device: torch.device, room: Room, start: Tensor | None = None) -> None:
        # It starts on the host, because nobody knows what the trainer needs before its first steps.
        self.staged = room.bounded
        self._device = device
        self._room = room
        self._values = torch.from_numpy(np.zeros(size, np.float32))  # takes memory only as it is written
        if start is not None:
            self._values.copy_(start)

    def find_place(self) -> None:
        """Move to the device if it has room twice over, and back if it runs short."""
        if self.staged and self._room.has(2 * self._values.nbytes):
            try:
                self._values, self.staged = self._values.to(self._device), False
            except torch.cuda.OutOfMemoryError:  # another process was quicker, or this one has a quota
                return
        elif not self.staged and not self._room.has(0):
            self._values, self.staged = self._values.to(HOST), True

    def get(self, start: int, stop: int) -> Tensor:
        """A range, on the device. Changes count once it is `put` back."""
        values = self._values[start:stop]
        return to_device(values, self._device, copy=True) if self.staged else values

    def put(self, start: int, values: Tensor) -> None:
        if self.staged:
            self._values[start : start + values.shape[0]] = to_host(values)[0]
