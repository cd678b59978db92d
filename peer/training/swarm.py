"""The handle that `join` returns."""

import contextlib
import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from peer.errors import UsageError
from peer.node import Average
from peer.tensors.averaging import Tensors

Batch = TypeVar("Batch")


class Pooled(float):
    """The mean of a number over the peers."""

    participants: list[str]


class Swarm(ABC):
    seed: int  # differs between peers and between restarts, for shuffling data
    participants: list[str]  # after the end: who is in the final model

    def __enter__(self) -> "Swarm":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None:
            self.finish()
        else:
            self.leave()

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def address(self) -> str: ...

    @property
    @abstractmethod
    def members(self) -> list[str]: ...

    @property
    @abstractmethod
    def step(self) -> int:
        """The run's progress: about the mean number of steps a peer behind these weights."""

    @property
    @abstractmethod
    def total_steps(self) -> int:
        """About the sum of the steps of all peers, past ones included."""

    @property
    @abstractmethod
    def done(self) -> bool:
        """Whether the run has reached its length or has been stopped."""

    @abstractmethod
    def status(self) -> dict[str, Any]: ...

    @abstractmethod
    def digest(self) -> str:
        """A hash of the trainable weights and float buffers. Peers that finished together have the same."""

    @abstractmethod
    def every(self, n: int) -> bool:
        """True once for each multiple of `n` that the run passes, on every peer."""

    @abstractmethod
    def log(self, **metrics: Tensor | float) -> None:
        """Show numbers in `status`. Tensors are read later, on another thread."""

    @abstractmethod
    def stop(self) -> None:
        """End the run on every peer."""

    @abstractmethod
    def finish(self, timeout: float | None = None) -> None:
        """Wait for the others, take the final average with them, and leave."""

    @abstractmethod
    def leave(self) -> None:
        """Write a checkpoint if there is a `state_dir`, and go without waiting for anyone."""

    def batches(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        """Cycle through `loader` until the run is done."""
        while not self.done:
            empty = True
            for batch in loader:
                empty = False
                yield batch
                if self.done:
                    return
            if empty:
                raise UsageError("the loader is empty, or is an iterator that ran out before the run's end")

    @overload
    def average(
        self, values: float, weight: float = 1, *, codec: str = "none", timeout: float | None = None
    ) -> Pooled: ...

    @overload
    def average(
        self, values: Tensors, weight: float = 1, *, codec: str = "none", timeout: float | None = None
    ) -> Average: ...

    def average(
        self, values: Any, weight: float = 1, *, codec: str = "none", timeout: float | None = None
    ) -> Pooled | Average:
        """The weighted mean over the training peers, all of which must call this. Tensors change in place."""
        if not isinstance(values, numbers.Real):
            return self._pool(values, weight, codec, timeout)
        result = self._pool(torch.tensor(float(values), dtype=torch.float64), weight, codec, timeout)
        pooled = Pooled(result)
        pooled.participants = result.participants
        return pooled

    @contextlib.contextmanager
    def synced(self, timeout: float | None = None) -> Iterator[None]:
        """Inside, all peers hold the same weights. All of them must enter."""
        self._agree(timeout)
        yield

    @abstractmethod
    def _pool(self, tensors: Tensors, weight: float, codec: str, timeout: float | None) -> Average: ...

    @abstractmethod
    def _agree(self, timeout: float | None) -> None: ...
