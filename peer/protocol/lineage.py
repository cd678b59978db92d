"""Whether two models may be mixed, and if not, whose wins.

Averaging models that were trained apart destroys both. Each end of a new edge decides from the same
two summaries, so they agree without another message.
"""

import math
from enum import Enum
from statistics import median

import numpy as np
from numpy.typing import NDArray

from peer.wire.peer_pb2 import Half, Share, Summary

LEAST_LIKENESS = 0.7  # median cosine over the weight matrices
FAR_STEPS = 100
FAR_SECONDS = 2.0  # quick steps pile up during an ordinary round trip
CLOSE_TOTALS = 0.05  # totals are mixed estimates; within this share they are a tie
ABSURD_RATIO = 50.0
SMALLEST_PEAK = 0.5  # so that weights which start at zero may grow


class Reason(Enum):
    """Why the loser gives up its weights."""

    BROKEN = "its own weights blew up"
    OTHER_START = "it began from other weights"
    BEHIND = "it was behind"
    UNLIKE = "the two were trained apart"


def absurd(peak: float, beside: float) -> bool:
    """Whether weights as large as `peak` have blown up, judged by another peer's."""
    return not math.isfinite(peak) or peak > ABSURD_RATIO * max(beside, SMALLEST_PEAK)


def far_apart(one: Summary | Half | Share, other: Summary | Half | Share) -> bool:
    return abs(one.count.step - other.count.step) > max(FAR_STEPS, FAR_SECONDS * max(one.speed, other.speed))


def obstacle(one: Summary, other: Summary) -> Reason | None:
    """What keeps two models from being mixed, if anything. Symmetric."""
    if absurd(one.peak, other.peak) or absurd(other.peak, one.peak):
        return Reason.BROKEN
    if one.origin != other.origin:
        return Reason.OTHER_START
    if not (one.restless or other.restless) and likeness(one, other) < LEAST_LIKENESS:
        return Reason.UNLIKE
    if far_apart(one, other) or _late(one, other) or _late(other, one):
        return Reason.BEHIND
    return None


def loses(mine: Summary, theirs: Summary, reason: Reason) -> bool:
    """Whether our side adopts theirs. Never true at both ends."""
    if reason is Reason.BROKEN:
        return math.isfinite(theirs.peak) and absurd(mine.peak, theirs.peak)
    if reason is Reason.BEHIND and far_apart(mine, theirs):
        return mine.count.step < theirs.count.step
    ours, others = mine.count.total, theirs.count.total
    if reason is Reason.BEHIND or abs(ours - others) > CLOSE_TOTALS * max(ours, others):
        return ours < others
    # A tie must fall the same way on every edge between two sides, or they would trade places for ever.
    return (mine.begun, mine.origin, _tiebreak(mine)) < (theirs.begun, theirs.origin, _tiebreak(theirs))


def likeness(one: Summary, other: Summary) -> float:
    if [len(sample) for sample in one.sketch] != [len(sample) for sample in other.sketch]:
        return 0.0
    cosines = []
    for a, b in zip(_samples(one), _samples(other), strict=True):
        # fsum is exact, so both ends get the same number on any processor.
        if scale := math.sqrt(math.fsum(a * a) * math.fsum(b * b)):
            cosines.append(math.fsum(a * b) / scale)
    return median(cosines) if cosines else 1.0


def _late(one: Summary, other: Summary) -> bool:
    """A newcomer takes the run's state however close it is, for the optimizer's moments."""
    return one.newcomer and one.count.total < other.count.total


def _samples(summary: Summary) -> list[NDArray[np.float64]]:
    return [np.frombuffer(sample, "<f4", len(sample) // 4).astype(np.float64) for sample in summary.sketch]


def _tiebreak(summary: Summary) -> float:
    return math.fsum(math.fsum(sample) for sample in _samples(summary))
