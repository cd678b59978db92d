"""Learning-rate schedules: the rate's factor, by the share of the run that is done."""

import math
from collections.abc import Callable

Schedule = Callable[[float], float]

WARM_UP = 0.05  # of the run
COOL_DOWN = 0.2
FIRST_FACTOR = 0.01  # not zero, or the first step would be wasted


def cosine(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2


def _warmed_up(schedule: Schedule) -> Schedule:
    return lambda done: (
        max(done / WARM_UP, FIRST_FACTOR) if done < WARM_UP else schedule((done - WARM_UP) / (1 - WARM_UP))
    )


SCHEDULES: dict[str, Schedule] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": cosine,
    "warmup-cosine": _warmed_up(cosine),
    "trapezoid": _warmed_up(lambda done: min((1 - done) / COOL_DOWN, 1.0)),
}
