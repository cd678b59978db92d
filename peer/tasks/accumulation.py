"""Several batches to one step."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Group:
    """Batches whose mean gradient makes one step."""

    batches: list[Any]


class Accumulated:
    """`batches` in groups of `count`. A group runs on into the next epoch, so none is short."""

    def __init__(self, batches: Iterable[Any], count: int) -> None:
        self._batches = batches
        self._count = count

    def __iter__(self) -> Iterator[Group]:
        group, empty = [], False
        while not empty:
            empty = True
            for batch in self._batches:
                empty = False
                group.append(batch)
                if len(group) == self._count:
                    yield Group(group)
                    group = []
