"""The invariants, checked from outside the protocol as a simulation runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]
TOLERANCE = 1e-4  # float32 rounding over a run, on weights of about 1; a correction is a hundred times that


class Violation(Exception):
    pass


@dataclass(eq=False)
class Tenure:
    """One peer's time with one set of weights: it ends with a death, an adoption or a blow-up."""

    name: str
    expected: Vector  # the start, plus every update and correction since
    over: bool = False

    def check(self, weights: Vector) -> None:
        if not self.over and not np.abs(weights - self.expected).max() <= TOLERANCE:
            raise Violation(
                f"the sum is not kept: the weights of {self.name} are not the sum of their changes"
            )


@dataclass
class _Exchange:
    offered: list[Tenure] = field(default_factory=list)
    applied: dict[Tenure, Vector] = field(default_factory=dict)


class Exchanges:
    def __init__(self) -> None:
        self.mixed = 0
        self._exchanges: dict[tuple[bytes, int], _Exchange] = {}

    def offered(self, key: tuple[bytes, int], tenure: Tenure) -> None:
        self._exchanges.setdefault(key, _Exchange()).offered.append(tenure)

    def applied(self, key: tuple[bytes, int], tenure: Tenure, change: Vector) -> None:
        exchange = self._exchanges[key]
        if tenure in exchange.applied:
            raise Violation(f"{tenure.name} applied exchange {key[1]} of an edge twice")
        if not tenure.over and not np.abs(change).max() < 100:
            raise Violation(f"{tenure.name} took in an update that had blown up")
        exchange.applied[tenure] = change
        tenure.expected += change
        if len(exchange.applied) == 2:
            self.mixed += 1
            sound = not any(end.over for end in exchange.applied)
            if sound and not np.abs(sum(exchange.applied.values())).max() <= TOLERANCE / 10:
                raise Violation("the sum is not kept: the two corrections of an exchange are not opposite")

    def half_applied(self) -> list[str]:
        """Exchanges that only one end applied, with no death or adoption to excuse it."""
        return [
            " and ".join(tenure.name for tenure in exchange.offered)
            for exchange in self._exchanges.values()
            if len(exchange.applied) == 1 and not any(tenure.over for tenure in exchange.offered)
        ]


@dataclass(eq=False)
class Entry:
    """One call of `average`."""

    name: str
    peer: int
    weight: float
    values: Vector
    over: bool = False
    result: bytes | None = None
    in_view: set[int] = field(default_factory=set)  # the peers that the caller saw all along
    fellows: list["Entry"] = field(default_factory=list)


class Averages:
    """Each input carries its own serial number in its peer's slot, so a mean tells which calls are in it."""

    def __init__(self, names: Sequence[str]) -> None:
        self.completed = 0
        self._slots = {name: slot for slot, name in enumerate(names)}
        self._entries: list[Entry] = []

    def enter(self, name: str, peer: int, weight: float, noise: Vector) -> Entry:
        serials = np.zeros(len(self._slots))
        serials[self._slots[name]] = (len(self._entries) + 1) / weight
        self._entries.append(Entry(name, peer, weight, np.concatenate([serials, noise])))
        return self._entries[-1]

    def returned(self, entry: Entry, mean: Vector, weight: float, participants: list[str]) -> None:
        serials = [round(value * weight) for value in mean[: len(self._slots)] if value]
        entry.fellows = [self._entries[serial - 1] for serial in serials if 0 < serial <= len(self._entries)]
        exact = sum(e.weight * e.values for e in entry.fellows) / sum(
            e.weight for e in entry.fellows or [entry]
        )
        named = sorted(e.name for e in entry.fellows) == participants
        if not (named and entry in entry.fellows and np.allclose(mean, exact, rtol=1e-12, atol=1e-12)):
            raise Violation(f"the average that {entry.name} got is not the mean of its participants")
        entry.result = mean.tobytes()
        self.completed += 1

    def check_agreement(self) -> None:
        for entry in self._entries:
            for other in entry.fellows:
                connected = other.peer in entry.in_view and entry.peer in other.in_view
                if connected and other.result not in (None, entry.result):
                    raise Violation(
                        f"{entry.name} and {other.name} stayed connected and got different averages"
                    )
