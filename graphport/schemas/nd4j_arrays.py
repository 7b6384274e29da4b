"""How ND4J lays an array out: a shape buffer, and the elements that its strides point into."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphport.errors import InvalidModel
from graphport.ir import Array

_MOST_AXES = 32
_EMPTY = 8  # a flag


@dataclass(frozen=True)
class ArrayLayout:
    shape: Sequence[int]
    strides: Sequence[int]  # in elements

    @classmethod
    def parse(cls, shape_buffer: Sequence[int]) -> ArrayLayout:
        """The buffer holds the rank, the sizes, the strides, flags and an order that the strides may contradict."""
        rank = shape_buffer[0] if shape_buffer else -1
        if not 0 <= rank <= _MOST_AXES or len(shape_buffer) < 2 * rank + 2 or min(shape_buffer[: 2 * rank + 1]) < 0:
            raise InvalidModel(f"An array has the damaged shape buffer {list(shape_buffer)!s:.80}")
        if rank == 0 and shape_buffer[1] & _EMPTY:
            return cls([0], [1])
        return cls(shape_buffer[1 : rank + 1], shape_buffer[rank + 1 : 2 * rank + 1])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def arrange(self, elements: Array) -> Array:
        """The array in C order, and in this machine's byte order."""
        native = elements.dtype.newbyteorder("=")
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))
        if self.size and max(self.size, reach + 1) > elements.size:
            raise InvalidModel(f"An array of the shape {list(self.shape)} has only {elements.size:,} elements")
        steps = [stride * elements.itemsize if size > 1 else 0 for size, stride in zip(self.shape, self.strides)]
        try:
            return np.lib.stride_tricks.as_strided(elements, self.shape, steps).astype(native, order="C")
        except (ValueError, OverflowError):
            raise InvalidModel(f"An array has the impossible shape {list(self.shape)}") from None
