"""Virtual time, and a host for each virtual peer."""

import heapq
import itertools
from collections.abc import Callable
from random import Random
from typing import TypeVar

T = TypeVar("T")


class World:
    def __init__(self, seed: int) -> None:
        self.random = Random(seed)
        self.now = 0.0
        self.events = 0
        self._queue: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()

    def at(self, time: float, callback: Callable[[], object]) -> None:
        heapq.heappush(self._queue, (time, next(self._order), callback))

    def run(self, seconds: float) -> None:
        end = self.now + seconds
        while self._queue and self._queue[0][0] <= end:
            self.now, _, callback = heapq.heappop(self._queue)
            self.events += 1
            callback()
        self.now = end

    def run_until(self, condition: Callable[[], object], seconds: float, interval: float = 0.25) -> bool:
        end = self.now + seconds
        while not condition():
            if self.now >= end:
                return False
            self.run(interval)
        return True


class VirtualHost:
    """One life of one process. Its clock has an offset of its own, as real ones do."""

    def __init__(self, world: World, work_time: float = 0.0) -> None:
        self.random = Random(world.random.getrandbits(64))
        self.alive = True
        self.frozen = False
        self._world = world
        self._offset = float(self.random.randrange(4000))
        self._work_time = work_time
        self._worker_free_at = 0.0
        self._held: list[Callable[[], object]] = []

    def now(self) -> float:
        return self._world.now + self._offset

    def later(self, delay: float, callback: Callable[[], object]) -> None:
        # A timer is never early, even by the rounding of the offset.
        self._world.at(self._world.now + (delay + 1e-9 if delay > 0 else 0.0), lambda: self.call(callback))

    def soon(self, callback: Callable[[], object]) -> None:
        self.later(0.0, callback)

    def work(self, job: Callable[[], T], then: Callable[[T], object]) -> None:
        def run() -> None:
            result = job()
            self.soon(lambda: then(result))

        started = max(self._worker_free_at, self._world.now)
        self._worker_free_at = started + self._work_time * self.random.random()
        self._world.at(self._worker_free_at, lambda: self.call(run))

    def call(self, callback: Callable[[], object]) -> None:
        if self.alive and self.frozen:
            self._held.append(callback)
        elif self.alive:
            callback()

    def thaw(self) -> None:
        self.frozen = False
        held, self._held = self._held, []
        for callback in held:
            self.call(callback)
