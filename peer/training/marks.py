"""`swarm.every`: the multiples of n that the run has passed, each reported once and in one order."""

from dataclasses import dataclass

from peer.errors import UsageError


@dataclass
class _Series:
    reported: int = 0  # the last multiple that was reported or skipped
    asked_at: int = 0  # in own steps
    times_calls: bool = False


class Marks:
    def __init__(self) -> None:
        self.skipped_to = 0  # multiples up to here were passed without this peer
        self._series: dict[int, _Series] = {}
        self._latest = (0, 0, -1)  # n, its multiple, and the own step at which it was reported

    def due(self, n: int, step: int, own_steps: int) -> bool:
        if isinstance(n, bool) or not isinstance(n, int) or n < 1:
            raise UsageError(f"every takes a positive whole number, not {n!r}")
        series = self._series.setdefault(n, _Series())
        series.asked_at = own_steps
        mark = self._next(n)
        # When the step skips, calls timed by different n must still come in the same order on all peers.
        others = [
            m for m, other in self._series.items() if other.times_calls and other.asked_at >= own_steps - 1
        ]
        if mark > step or any(self._next(m) < mark for m in others):
            return False
        series.reported, self._latest = mark, (n, mark, own_steps)
        return True

    def mark_of_call(self, own_steps: int) -> int:
        """The multiple that timed a collective call made now; 0 if none did."""
        n, mark, reported_at = self._latest
        if reported_at != own_steps:
            return 0
        self._series[n].times_calls = True
        return mark

    def behind(self, step: int, own_steps: int) -> bool:
        """Whether a skip has left multiples that the loop is asking for and has yet to hear of."""
        return any(
            series.asked_at == own_steps and self._next(n) <= step for n, series in self._series.items()
        )

    def _next(self, n: int) -> int:
        return (max(self._series[n].reported, self.skipped_to) // n + 1) * n
