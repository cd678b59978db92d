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
LARGEST_FRAGMENT = 1 << 21
SHORTEST_CROSSING = 0.04  # below this, scheduling noise would pass for a slow link
LONGEST_CROSSING = 1.0
LOSSLESS_UP_TO = 1 << 16  # weights; for so few, coding costs more than sending
LONGEST_REST = 1.0


@dataclass(frozen=True)
class Policy:
    codec: str = "auto"
    local_steps: float = 1
    max_bandwidth: float | None = None


class Pacer:
    def __init__(self, policy: Policy, model_size: int, round_trip: Callable[[], float]) -> None:
        self._policy = policy
        self._model_size = model_size
        self._round_trip = round_trip
        self._latency = 0.0
        self._moved = (FIRST_RATE * 0.01, 0.01)  # bytes and seconds, fading
        self._worked = (0.0, 0.0)  # seconds and weights, fading
        self._last_cost = 0.0
        self._most_bytes = float(FIRST_BYTES)

    def crossed(self, size: int, seconds: float) -> None:
        self._latency = self._round_trip()
        if size:
            self._most_bytes = max(self._most_bytes, 2.0 * size)  # `size` is of two halves
            self._moved = _fade(self._moved, size, max(seconds - self._latency, seconds / 20, 1e-4))

    def worked(self, weights: int, size: int, seconds: float) -> None:
        cost = seconds + size * WIRE_SECONDS_PER_BYTE
        # Warm-up and page faults can make one exchange look far dearer than the next will be.
        self._last_cost = min(cost, 2 * self._last_cost + 1e-4)
        self._worked = _fade(self._worked, self._last_cost, weights)

    def rest(self, edges: int) -> float:
        return min(self._last_cost * edges / COMPUTE_SHARE, LONGEST_REST * edges)

    def wish(self, steps_a_second: float, edges: int) -> tuple[str, int]:
        """The codec and the number of weights for the next exchange."""
        step_time = 1 / steps_a_second if steps_a_second else 0.0
        # The measured rate counts both halves of an exchange, and the cap only ours.
        rate, cap = self._moved[0] / self._moved[1] / 2, self._policy.max_bandwidth or math.inf
        codec = self._policy.codec
        if codec == "auto":
            codec = self._choose(min(rate, cap / edges), step_time, edges)
        # A half crosses in about one step: a later correction is worth less, and a smaller one dearer.
        crossing = min(max(step_time, 2 * self._latency, SHORTEST_CROSSING), LONGEST_CROSSING)
        rate = min(rate, cap)
        weights = min(rate * crossing, self._most_bytes) / CODECS[codec].size(BLOCK, torch.float32) * BLOCK
        return codec, int(min(max(weights, SMALLEST_FRAGMENT), LARGEST_FRAGMENT))

    def _choose(self, rate: float, step_time: float, edges: int) -> str:
        """The most precise codec with which the link is not what holds the exchanges back."""
        seconds, weights = self._worked
        compute = seconds / weights * self._model_size / COMPUTE_SHARE if weights else 0.0
        cycle = max(
            edges * max(step_time * self._policy.local_steps, compute), self._latency, SHORTEST_CROSSING
        )
        choices = AUTOMATIC[0 if self._model_size <= LOSSLESS_UP_TO else 1 :]
        fitting = (
            name for name in choices if CODECS[name].size(self._model_size, torch.float32) <= rate * cycle
        )
        return next(fitting, choices[-1])


def _fade(sums: tuple[float, float], first: float, second: float) -> tuple[float, float]:
    return 0.7 * sums[0] + first, 0.7 * sums[1] + second
