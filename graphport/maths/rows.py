"""Rows of different lengths laid end to end, as in ragged tensors, sparse tensors and strings. All is int64."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from graphport.ir import Tensor, arange, concat, constant, full, op, stack, vector, where
from graphport.maths.axes import Size


@dataclass(frozen=True)
class Rows:
    """How a flat vector's elements fall into rows."""

    lengths: Tensor

    @staticmethod
    def from_splits(splits: Tensor) -> Rows:
        splits = vector(splits)
        return Rows(splits[1:] - splits[:-1])

    @staticmethod
    def from_ids(ids: Tensor, count: Size) -> Rows:
        """From the row of each element."""
        return Rows(totals(full(ids.dims(), 1, np.int64), ids, count))

    @property
    def count(self) -> Tensor:
        return self.lengths.dim(0)

    @property
    def widest(self) -> Tensor:
        return vector(0, self.lengths).max()

    @cached_property
    def splits(self) -> Tensor:
        """Where each row starts, and then the number of elements."""
        return op.CumSum(vector(0, self.lengths), constant(0))

    @cached_property
    def starts(self) -> Tensor:
        return self.splits[:-1].assume(self.lengths.shape)

    @cached_property
    def ids(self) -> Tensor:
        """The row of each element."""
        endings = Rows.from_ids(self.splits[1:], self.splits[-1] + 1).lengths
        return op.CumSum(endings, constant(0))[:-1]

    @cached_property
    def columns(self) -> Tensor:
        """The place of each element in its row."""
        return arange(self.ids.dim(0)) - self.starts[self.ids]

    def sums(self, x: Tensor) -> Tensor:
        running = op.CumSum(vector(0, x), constant(0))[self.splits]
        return (running[1:] - running[:-1]).assume(self.lengths.shape)

    def running(self, x: Tensor) -> Tensor:
        """Each element plus those before it in its row."""
        sums = op.CumSum(vector(0, x), constant(0))
        return sums[1:] - sums[self.starts][self.ids]

    def counting_from(self, firsts: Tensor) -> Tensor:
        """Each row filled with consecutive numbers, from its own first."""
        return arange(self.ids.dim(0)) + (firsts - self.starts)[self.ids]

    def sparse(self) -> tuple[Tensor, Tensor]:
        """The indices and shape of the same rows as a sparse matrix."""
        return stack([self.ids, self.columns], 1), vector(self.count, self.widest)

    def padded(self, x: Tensor, fill: Tensor, width: Tensor) -> Tensor:
        """The rows as a matrix."""
        steps = arange(width)
        filled = concat([x, fill[None]])
        is_inside = steps < self.lengths[:, None]
        return filled[where(is_inside, self.starts[:, None] + steps, -1)]


def totals(x: Tensor, ids: Tensor, count: Size) -> Tensor:
    """The sum of the vector's elements for each id."""
    return op.ScatterElements(full(count, 0, x.dtype), ids, x, reduction="add")


def positions(mask: Tensor) -> Tensor:
    """Where a vector is true."""
    if mask.const is not None:
        return constant(np.flatnonzero(mask.const))
    return op.NonZero(mask)[0]


def stable_order(keys: Tensor) -> Tensor:
    """The order that sorts integers, in which equal ones keep theirs."""
    keys = vector(keys, np.iinfo(np.int64).max)  # TopK takes no empty vector
    return op.TopK(keys, keys.dims(), axis=0, largest=0)[1][:-1]


def inverse_permutation(order: Tensor) -> Tensor:
    return op.ScatterElements(order, order, arange(order.dim(0)))


def distinct(x: Tensor) -> tuple[Tensor, Tensor]:
    """The different elements of a vector, or rows of a matrix, in order; and where each of `x` is among them."""
    found, _, places = op.Unique(x, axis=0 if x.rank > 1 else None, outputs=3)
    return found.assume([None, *x.shape[1:]]), places.assume(x.shape[:1])
