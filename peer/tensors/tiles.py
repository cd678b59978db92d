"""A tensor as tiles of orthonormal DCT-II coefficients."""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from peer.tensors.devices import piece_length

LONGEST_SIDE = 64


class Tiling:
    """The tensor is a matrix of its first dimension by the rest, padded with zeros to whole tiles."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        rows, self._columns = (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))
        self._height, self._width = _side(rows), _side(self._columns)
        down, self._across = -(-rows // self._height), -(-self._columns // self._width)
        self._left, self._right = (_dct(side, dtype, device) for side in (self._height, self._width))
        self.layout = (down * self._across, self._height * self._width)  # a row of coefficients a tile
        # Whole strips of tiles, few enough for the cache: where their values are, and which tiles they are.
        strip = self._height * self._columns
        strips = max(piece_length(device) // max(strip, 1), 1)
        self.bands = [
            (slice(at * strip, (at + strips) * strip), slice(at * self._across, (at + strips) * self._across))
            for at in range(0, down if strip else 0, strips)
        ]

    def transform(self, flat: Tensor) -> Tensor:
        """The coefficients of a band's values."""
        matrix = flat.view(-1, self._columns)
        if any(padding := (0, -self._columns % self._width, 0, -len(matrix) % self._height)):
            matrix = pad(matrix, padding)
        strips = self._left @ matrix.view(-1, self._height, self._across * self._width)
        tiles = strips.view(-1, self._height, self._across, self._width) @ self._right.T
        return tiles.transpose(1, 2).reshape(-1, self.layout[1])

    def invert(self, coefficients: Tensor, count: int) -> Tensor:
        """A band's `count` values."""
        tiles = coefficients.view(-1, self._across, self._height, self._width) @ self._right
        strips = self._left.T @ tiles.transpose(1, 2).reshape(len(tiles), self._height, -1)
        return strips.flatten(0, 1)[: count // self._columns, : self._columns].reshape(-1)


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
