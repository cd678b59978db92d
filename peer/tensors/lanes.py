"""Background work beside the trainer's. On a GPU it has a stream of its own, ordered by events.

A lock orders what two threads ask of a GPU, but not when it is done. So each use of a range of the model
leaves an event, and a later use of that range on another stream waits for it, on the device. Uses of
different ranges wait for nothing, and no thread waits for another stream.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

_NOTHING = contextlib.nullcontext()


class Lane:
    """On the host, work is done when its call returns, so there is nothing to order."""

    def run(self, job: Callable[[], T], clock: Callable[[], float]) -> tuple[T, float]:
        """Do background work, on one thread only. Returns its result and the seconds that it cost."""
        started = clock()
        return job(), clock() - started

    def using(self, start: int, stop: int) -> contextlib.AbstractContextManager[None]:
        """Encloses each use of a range. The caller holds the replica's lock."""
        return _NOTHING

    def borrow(self, tensor: Tensor) -> Tensor:
        """Keep the memory of a tensor from another stream until the current one is done with it."""
        return tensor

    def watch(self, tensor: Tensor) -> None:
        """Announce memory of the trainer's that background work will read from now on."""


@dataclass(frozen=True)
class _Use:
    start: int
    stop: int
    stream: int
    done: Any


class StreamLane(Lane):
    def __init__(self, device: torch.device) -> None:
        """Made on the training thread, whose stream it notes."""
        self._device = device
        self._trainer = torch.cuda.current_stream(device)
        self._side = torch.cuda.Stream(device, priority=-1)  # short work, worth less the later it is done
        self._uses: list[_Use] = []

    def run(self, job: Callable[[], T], clock: Callable[[], float]) -> tuple[T, float]:
        # The device first: leaving a stream's block would otherwise make a context on GPU 0.
        with torch.cuda.device(self._device), torch.cuda.stream(self._side):
            self._start_timing()
            result, seconds = super().run(job, clock)
            ended = self._side.record_event(torch.cuda.Event(enable_timing=True, blocking=True))
            ended.synchronize()
            return result, max(seconds, self._began.elapsed_time(ended) / 1000)

    @contextlib.contextmanager
    def using(self, start: int, stop: int) -> Iterator[None]:
        stream = torch.cuda.current_stream(self._device)
        with torch.cuda.device(self._device):
            self._uses = [use for use in self._uses if not use.done.query()]
            for use in self._uses:
                if use.stream != stream.cuda_stream and use.start < stop and start < use.stop:
                    stream.wait_event(use.done)
                    self._waited_on(stream)
            try:
                yield
            finally:
                self._uses.append(_Use(start, stop, stream.cuda_stream, stream.record_event()))

    def borrow(self, tensor: Tensor) -> Tensor:
        if tensor.device == self._device:
            tensor.record_stream(torch.cuda.current_stream(self._device))
        return tensor

    def watch(self, tensor: Tensor) -> None:
        if tensor.device == self._device:
            tensor.record_stream(self._side)
            self._side.wait_stream(self._trainer)  # the kernel that first fills it may still be queued
            self._waited_on(torch.cuda.current_stream(self._device))

    def _waited_on(self, stream: Any) -> None:
        if stream.cuda_stream == self._side.cuda_stream:
            self._start_timing()  # the trainer's backlog is not a cost of the job

    def _start_timing(self) -> None:
        self._began = self._side.record_event(torch.cuda.Event(enable_timing=True))


def lane_for(device: torch.device) -> Lane:
    return StreamLane(device) if device.type == "cuda" else Lane()
