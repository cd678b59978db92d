"""Labelled images, whose pixels are read only for the rows that a peer needs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]


@dataclass(frozen=True)
class Labelled:
    labels: NDArray[np.int64]
    classes: int
    read: Callable[[Rows], tuple[NDArray[np.uint8], Rows]]  # channels first; and the rows that it could read
