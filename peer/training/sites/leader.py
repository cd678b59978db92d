"""Rank 0's trainee: it reads what all ranks hold, and they get whatever it writes."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from peer.tensors.replica import Replica
from peer.training.sites.shards import Shards
from peer.training.trainee import Trainee

MOST_READERS = 8
SWEEP_STEPS = 32  # no weight of the whole copy is older than this, so that a new neighbour can judge it


class SiteReplica(Replica):
    def __init__(self, shards: Shards) -> None:
        super().__init__(shards.whole)
        self._shards = shards
        places = shards.whole.places()
        self._names, self._places = list(places), [place.start for place in places.values()]
        self._corrected: set[str] = set()
        # Each edge reads the model in turn. Where each has got to, and how much it read since the last step.
        self._readers: deque[tuple[int, int]] = deque(maxlen=MOST_READERS)
        self._swept = 0

    def read(self, start: int, stop: int) -> Tensor:
        if self._shards.attended:
            self._shards.pull(self._within(start, stop))
        elif start < stop <= self.size:
            with self.lock:
                before = next((reader for reader in self._readers if reader[0] == start), None)
                if before:
                    self._readers.remove(before)
                self._readers.append((stop % self.size, stop - start + (before[1] if before else 0)))
        return super().read(start, stop)

    def read_ahead(self) -> None:
        """After a step: gather what the edges will read next, since their thread may start no collective."""
        with self.lock:
            ahead = [(at, 2 * span) for at, span in self._readers]
            self._readers = deque(((at, span // 2 + 1) for at, span in self._readers), MOST_READERS)
        ahead.append((self._swept, sweep := self.size // SWEEP_STEPS + 1))
        self._swept = (self._swept + sweep) % self.size
        ranges = [part for at, span in ahead for part in ((at, at + span), (0, at + span - self.size))]
        self._shards.pull(name for start, stop in ranges for name in self._within(start, stop))

    def correct(self, start: int, delta: Tensor, weight: float) -> None:
        with self.lock:
            self._corrected.update(self._within(start, start + len(delta)))
            if len(delta) and start + len(delta) > self.size:
                self._corrected.update(self.manifest.statistics)
            super().correct(start, delta, weight)

    def land(self) -> None:
        with self.lock:
            names, self._corrected = self._corrected, set()
            self._shards.pull(names)
            super().land()
        self._shards.push(names)

    def write(self, values: Tensor) -> None:
        super().write(values)
        self._shards.push(self.manifest.mixed())

    def read_gradient(self) -> Tensor:
        self._shards.pull_gradient()
        return super().read_gradient()

    def write_gradient(self, values: Tensor) -> None:
        super().write_gradient(values)
        self._shards.push_gradient()

    def peak(self) -> float:
        self._shards.pull(self._names)
        return super().peak()

    def _within(self, start: int, stop: int) -> Iterator[str]:
        if start < min(stop, self.size):
            yield from self._names[
                bisect_right(self._places, start) - 1 : bisect_right(self._places, stop - 1)
            ]


class SiteTrainee(Trainee):
    replica: SiteReplica

    def __init__(self, shards: Shards, *arguments: Any) -> None:
        super().__init__(SiteReplica(shards), *arguments, optimized=shards.own.weights)  # type: ignore[misc]
        self._shards = shards

    @property
    def readable(self) -> bool:
        return self._shards.attended or not self._shards.sharded

    def refresh(self) -> None:
        self._shards.pull(self.manifest.weights)

    def spread(self) -> None:
        self._shards.push(self.manifest.shared())

    def _export_moments(self) -> dict[str, Any]:
        return self._shards.pull_moments()

    def _restore_moments(self, whole: Mapping[str, Any]) -> None:
        self._shards.push_moments(whole)
