"""A column holds one input, or the target, for every sample."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np

from graphport.arrays import Unread
from graphport.ir import Array


class Lazy(Unread):
    """A column whose rows are made when they are asked for, in any order."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._shape = shape
        self.dtype = dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @abstractmethod
    def __getitem__(self, rows: Array) -> Array: ...

    def load(self) -> Array:
        return self[np.arange(self.shape[0])]

    def batches(self, size: int) -> Iterator[Array]:
        for start in range(0, self.shape[0], size):
            yield self[np.arange(start, min(start + size, self.shape[0]))]


class InMemory(Lazy):
    """An array that is to be run a batch at a time."""

    def __init__(self, array: Array) -> None:
        super().__init__(array.shape, array.dtype)
        self._array = array

    def __getitem__(self, rows: Array) -> Array:
        return self._array[rows]


Column = Array | Lazy
