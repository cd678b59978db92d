"""How much to send on one edge, in which codec, and how long to rest afterwards."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from peer.tensors.codecs import AUTOMATIC, BLOCK, CODECS

COMPUTE_SHARE = 0.05
WIRE_SECONDS_PER_BYTE = 3e-9  # processor time for TLS and copies, which the codec's timer does not see
FIRST_RATE = 1e6  # bytes a second, until the link has been measured
FIRST_BYTES = 4096  # and a fragment is at most four times the largest that has crossed
SMALLEST_FRAGMENT = 4096
LARGE_FRAGMENT = 1 << 18
LARGEST_FRAGMENT = 1 << 21
CROSSING = 0.5  # steps
SHORTEST_CROSSING = 0.04  # below this, scheduling noise would pass for a slow link
LONGEST_CROSSING = 1.0
LOSSLESS_UP_TO = 1 << 16  # weights; for so few, coding costs more than sending
LONGEST_REST = 1.0


@dataclass(frozen=True)
class Policy:
    codec: str = "auto"
    local_steps: float = 1
    max_bandwidth: float | None = None


class Ratio:
    """Of two sums whose older terms fade."""

    def __init__(self, memory: float, above: float = 0.0, below: float = 0.0) -> None:
        self._memory = memory
        self._sums = (above, below)

    @property
    def value(self) -> float:
        above, below = self._sums
        return above / below if below else 0.0

    def add(self, above: float, below: float) -> None:
        self._sums = (self._memory * self._sums[0] + above, self._memory * self._sums[1] + below)


class Pacer:
    def __init__(self, policy: Policy, model_size: int, round_trip: Callable[[], float]) -> None:
        self._policy = policy
        self._model_size = model_size
        self._round_trip = round_trip
        self._latency = 0.0
        self._measured = False
        self._moved = Ratio(0.7, FIRST_RATE * 0.01, 0.01)  # bytes a second
        self._worked = Ratio(0.7)  # seconds a weight
        self._last_cost = 0.0
        self._most_bytes = float(FIRST_BYTES)

    @property
    def rate(self) -> float:
        """Bytes a second; 0 until the link has been measured."""
        return min(self._moved.value, self._policy.max_bandwidth or math.inf) if self._measured else 0.0

    def crossed(self, size: int, seconds: float) -> None:
        self._latency = self._round_trip()
        if size:
            self._measured = True
            self._most_bytes = max(self._most_bytes, 2.0 * size)  # `size` is of two halves
            self._moved.add(size, max(seconds - self._latency, seconds / 20, 1e-4))

    def worked(self, weights: int, size: int, seconds: float) -> None:
        cost = seconds + size * WIRE_SECONDS_PER_BYTE
        # Warm-up and page faults can make one exchange look far dearer than the next will be.
        self._last_cost = min(cost, 2 * self._last_cost + 1e-4)
        self._worked.add(self._last_cost, weights)

    def rest(self, edges: int) -> float:
        return min(self._last_cost * edges / COMPUTE_SHARE, LONGEST_REST * edges)

    def wish(self, steps_a_second: float, edges: int) -> tuple[str, int]:
        """The codec and the number of weights for the next exchange."""
        step_time = 1 / steps_a_second if steps_a_second else 0.0
        # The measured rate counts both halves of an exchange, and the cap only ours.
        rate, cap = self._moved.value / 2, self._policy.max_bandwidth or math.inf
        # An exchange ends well within a step: a later correction is worth less, and a smaller one dearer.
        # On a long link the edges fill each other's waits, so each needs only a share of the round trip.
        crossing = max(step_time * CROSSING, 2 * self._latency / edges, SHORTEST_CROSSING)
        crossing = min(crossing, LONGEST_CROSSING)
        size = min(min(rate, cap) * crossing, self._most_bytes)
        codec = self._policy.codec
        if codec == "auto":
            codec = self._choose(min(rate, cap / edges), size, step_time, edges)
        return codec, _weights_in(size, codec)

    def _choose(self, rate: float, size: float, step_time: float, edges: int) -> str:
        """The most precise codec with which the link is not what holds the exchanges back."""
        cycle = max(edges * step_time * self._policy.local_steps, self._latency, SHORTEST_CROSSING)
        computing = edges * self._worked.value * self._model_size / COMPUTE_SHARE

        def fits(codec: str) -> bool:
            # Small fragments are dear for their fixed cost, and a coarser codec would make them larger.
            large = _weights_in(size, codec) >= min(self._model_size, LARGE_FRAGMENT)
            seconds = max(cycle, computing) if large else cycle
            return CODECS[codec].size(self._model_size, torch.float32) <= rate * seconds

        choices = AUTOMATIC[0 if self._model_size <= LOSSLESS_UP_TO else 1 :]
        return next(filter(fits, choices), choices[-1])


def _weights_in(size: float, codec: str) -> int:
    weights = size / CODECS[codec].size(BLOCK, torch.float32) * BLOCK
    return int(min(max(weights, SMALLEST_FRAGMENT), LARGEST_FRAGMENT))
