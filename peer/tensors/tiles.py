"""A tensor as tiles of orthonormal DCT-II coefficients."""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

LONGEST_SIDE = 64


class Tiling:
    """The tensor is a matrix of its first dimension by the rest, padded with zeros to whole tiles."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        self._shape = (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))
        self._height, self._width = map(_side, self._shape)
        self._down, self._across = -(-self._shape[0] // self._height), -(-self._shape[1] // self._width)
        self._left, self._right = (_dct(side, dtype, device) for side in (self._height, self._width))
        self.layout = (self._down * self._across, self._height * self._width)  # a row of coefficients a tile

    def transform(self, flat: Tensor) -> Tensor:
        rows, columns = self._shape
        padded = pad(flat.view(rows, columns), (0, -columns % self._width, 0, -rows % self._height))
        tiles = padded.view(self._down, self._height, self._across, self._width).transpose(1, 2)
        return (self._left @ tiles @ self._right.T).reshape(self.layout)

    def invert(self, coefficients: Tensor) -> Tensor:
        tiles = coefficients.view(self._down, self._across, self._height, self._width)
        tiles = (self._left.T @ tiles @ self._right).transpose(1, 2)
        padded = tiles.reshape(self._down * self._height, self._across * self._width)
        return padded[: self._shape[0], : self._shape[1]].reshape(-1)


def _side(length: int) -> int:
    """The side that needs the least padding; the longest, if several divide the length."""
    if length <= LONGEST_SIDE:
        return max(length, 1)
    return min(range(LONGEST_SIDE, LONGEST_SIDE // 2 - 1, -1), key=lambda side: -length % side)


@cache
def _dct(side: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    index = torch.arange(side, dtype=torch.float64)
    matrix = (math.pi / side * index[:, None] * (index + 0.5)).cos() * math.sqrt(2 / side)
    matrix[0] /= math.sqrt(2)
    return matrix.to(dtype).to(device)
