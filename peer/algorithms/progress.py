"""The run's counters. They are mixed along with the weights, so peers agree on them without a clock."""

from collections.abc import Callable

from peer.wire.peer_pb2 import Count

SPEED_WINDOW = 0.5  # seconds
PAUSE = 4  # steps' worth of time without one
PACE_MEMORY = 50  # steps
LARGEST_SCALE = 8.0  # beyond this a single step does more harm than the data's share is worth


class Progress:
    """Stepping and mixing write different fields, so their two threads need no lock."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.own_steps = 0
        self.speed = 0.0  # own steps a second
        self.pace = 1.0  # the run's steps for each own step
        self._clock = clock
        self._stepped = [0.0, 0.0]
        self._mixed = [0.0, 0.0]
        self._step_before = 0.0
        self._paced_steps = 0
        self._stepped_at = clock()
        self._window = (self._stepped_at, 0)

    @property
    def step(self) -> float:
        return self._stepped[0] + self._mixed[0]

    @property
    def total(self) -> float:
        return self._stepped[1] + self._mixed[1]

    @property
    def paused(self) -> bool:
        return (self._clock() - self._stepped_at) * self.speed > PAUSE

    def count(self) -> Count:
        return Count(step=self.step, total=self.total)

    def advance(self, peers: int) -> None:
        """Count one own step. Mixing spreads it over `peers`, so the total takes it that many times."""
        self._stepped[0] += 1
        self._stepped[1] += peers
        self.own_steps += 1
        self._paced_steps += 1
        step = self.step
        gained, self._step_before = step - self._step_before, step
        if peers == 1:
            self.pace = 1.0
        else:
            # A pause, as for an evaluation, is not slowness to be made up for later.
            gained = min(gained, PACE_MEMORY * max(self.pace, 1.0))
            self.pace += (gained - self.pace) / min(self._paced_steps + 10, PACE_MEMORY)
        now = self._stepped_at = self._clock()
        since, steps_then = self._window
        if self.own_steps == 1:
            self._window = (now, 1)
        elif now > since and (now - since >= SPEED_WINDOW or steps_then == 1):
            self.speed = (self.own_steps - steps_then) / (now - since)
            if now - since >= SPEED_WINDOW:
                self._window = (now, self.own_steps)

    def update_scale(self, share: float) -> float:
        """The factor on this peer's updates that makes its data count by `share`, whatever its speed."""
        return min(share * max(self.pace, 1 / LARGEST_SCALE), LARGEST_SCALE)

    def mix(self, mine: Count, theirs: Count, weight: float) -> None:
        self._mixed[0] += weight * (theirs.step - mine.step)
        self._mixed[1] += weight * (theirs.total - mine.total)

    def catch_up_with(self, count: Count) -> None:
        """In lockstep all peers count alike, once a joiner has made up for its download."""
        self._mixed[0] += max(count.step - self.step, 0.0)
        self._mixed[1] += max(count.total - self.total, 0.0)

    def restart_at(self, count: Count) -> None:
        self._stepped, self._mixed = [count.step, count.total], [0.0, 0.0]
        self._step_before = count.step
