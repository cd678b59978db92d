"""Progress is reported as the share done, from 0 to 1."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Progress = Callable[[float], None]
T = TypeVar("T")


def part(progress: Progress, before: float, size: float, total: float) -> Progress:
    """The reporter for one part of a job."""
    return lambda done: progress((before + size * done) / total)


def counted(items: Sequence[T], progress: Progress) -> Iterator[T]:
    for done, item in enumerate(items, 1):
        yield item
        progress(done / len(items))
