"""How each system's time to the target loss is found."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.race.heat import Course, Entrant, Heat, Stadium
from benchmarks.race.job import text_task
from benchmarks.race.network import Link
from benchmarks.race.worker import task_digest

BITS_A_WEIGHT_A_STEP = 0.5
RESTART_EVERY = 187.5  # step times: 15 s by default
LOOK_EVERY = 3.0  # seconds between the evaluations that tell when a run may stop
CURVE_POINTS = 8
UNTIMED_LIMIT = 1800  # seconds
Outcome = dict[str, Any]


def courses(step_time: float) -> dict[str, Course]:
    weights = sum(weight.numel() for weight in text_task().model.parameters())
    rate = BITS_A_WEIGHT_A_STEP * weights / step_time
    base = Course(Link(rate), step_time)
    return {
        "base": base,
        "slow-links": replace(base, link=Link(rate / 10)),
        "fast-links": replace(base, link=Link(rate * 100)),
        "round-trip": replace(base, link=Link(rate, round_trip=0.1)),
        "slow-peer": replace(base, slowness=4),
        "restarts": replace(base, restart_every=RESTART_EVERY * step_time),
        "unshaped": Course(),  # for tuning, where only the steps count
    }


def race(heat: Heat, target: float, cap: float) -> Outcome:
    """Runs until the target or the cap. `seconds` is None if the target was missed."""
    judge = heat.judge

    def arrived() -> bool:
        return any(judge.loss(name) <= target for name in judge.snapshots()[-1:])

    while heat.seconds < cap and not arrived():
        heat.run_until(lambda: False, min(LOOK_EVERY, cap - heat.seconds))
    outcome: Outcome = {"ran": round(heat.seconds, 1), "bytes_sent": round(heat.bytes_sent())}
    heat.stop()
    names, crossing = judge.snapshots(), judge.crossing(target)
    facts = crossing or (judge.facts(names[-1]) if names else {"steps": 0})
    at = facts.pop("at", None)
    outcome |= facts | {"seconds": round(at - heat.began, 2) if crossing else None, "restarts": heat.restarts}
    spaced = names[:: -max(len(names) // CURVE_POINTS, 1)][::-1]
    return outcome | {"curve": [[judge.facts(name)["steps"], round(judge.loss(name), 4)] for name in spaced]}


class Timer:
    def __init__(self, stadium: Stadium, cache_file: Path, ddp: Entrant, budget: int) -> None:
        self._stadium = stadium
        self._cache_file = cache_file
        self._ddp = ddp
        self._budget = budget
        self._step_times: dict[tuple[str, Course], float] = {}

    def target(self, seed: int) -> float:
        """DDP's loss at the budget. Neither the link nor the step time changes it."""

        def measure() -> float:
            with self._stadium.heat(self._ddp, Course(steps=self._budget), seed) as heat:
                heat.finish(UNTIMED_LIMIT)
                return heat.judge.loss("final-0")

        return float(self._cached(("target", self._ddp, self._budget, seed), measure))

    def time(self, entrant: Entrant, course: Course, seed: int, cap: float) -> Outcome:
        target = self.target(seed)
        if entrant.system not in ("ddp", "alone"):
            with self._stadium.heat(entrant, course, seed) as heat:
                return race(heat, target, cap)
        # Their steps do not depend on the time that they take, so the two are measured apart.
        steps = self._budget if entrant == self._ddp else self._steps_needed(entrant, target, seed)
        seconds = None if steps is None else round(steps * self._seconds_a_step(entrant, course), 2)
        return {"seconds": seconds, "steps": steps, "ran": 0, "projected": True}

    def _steps_needed(self, entrant: Entrant, target: float, seed: int) -> Any:
        def measure() -> Any:
            with self._stadium.heat(entrant, Course(), seed) as heat:
                outcome = race(heat, target, UNTIMED_LIMIT)
                return outcome["seconds"] and outcome["steps"]

        return self._cached(("steps", entrant, target, seed), measure)

    def _seconds_a_step(self, entrant: Entrant, course: Course) -> float:
        if entrant.peers == 1:
            course = Course(step_time=course.step_time)
        if (key := (entrant.system, course)) not in self._step_times:
            self._step_times[key] = self._time_steps(entrant, course)
        return self._step_times[key]

    def _time_steps(self, entrant: Entrant, course: Course) -> float:
        slow_link = course.link.bits_a_second and course.link.bits_a_second < 1e7
        with self._stadium.heat(entrant, replace(course, steps=2 if slow_link else 30), 0) as heat:
            heat.finish(UNTIMED_LIMIT)
            final = heat.judge.facts("final-0")
            return float((final["at"] - heat.began) / final["steps"])

    def _cached(self, key: object, measure: Callable[[], object]) -> Any:
        name = f"{task_digest()} {key}"
        lines = self._cache_file.read_text().splitlines() if self._cache_file.exists() else []
        if name not in (known := dict(map(json.loads, lines))):
            known[name] = measure()
            with self._cache_file.open("a") as file:
                print(json.dumps([name, known[name]]), file=file)
        return known[name]
