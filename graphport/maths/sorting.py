"""Order statistics, searches and distinct values. Indices and counts are int64."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphport.ir import Iteration, Tensor, any_of, arange, concat, constant, full, loop, op, vector, where
from graphport.ir.values import is_float
from graphport.maths.axes import index, ranked, scalar
from graphport.maths.rows import positions

_FEW = 32  # entries; comparing with each of so few is quicker than bisecting


def top_k(x: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """The largest along the last axis, in order, and their indices."""
    if k.const == 0:  # which ONNX refuses
        return x[..., :0], full([x.dims(0, -1), 0], 0, np.int64)
    return op.TopK(x, vector(k))


def nth_element(x: Tensor, n: Tensor, largest: bool = False) -> Tensor:
    """What would stand at place `n` of the last axis, if that were sorted."""
    leading, _ = op.TopK(x, vector(n + 1), largest=largest)
    return op.Gather(leading, -1, axis=-1)


def in_top_k(scores: Tensor, targets: Tensor, k: Tensor) -> Tensor:
    """Ties are all in. A target out of range, or a row with anything that is not finite, is out."""
    scores = ranked(scores, 2)
    is_target = index(ranked(targets, 1))[:, None].eq(arange(scores.dim(1)))
    own = where(is_target, scores, 0).sum(1, keepdims=True)
    ahead = (scores > own).astype(np.int64).sum(1)
    is_in = (ahead < index(scalar(k))) & any_of(is_target, 1)
    is_finite = abs(scores) < np.inf
    return is_in & ~any_of(~is_finite, 1)


def search(table: Tensor, values: Tensor, *, right: bool) -> Tensor:
    """As NumPy's `searchsorted`, along the last axis of both."""

    def is_before(entry: Tensor, value: Tensor) -> Tensor:
        return ~(value < entry) if right else entry < value

    size = table.dim(-1)
    if size.const is not None and size.const <= _FEW:
        return is_before(table.unsqueeze(-2), values.unsqueeze(-1)).astype(np.int64).sum(values.rank)

    def halve(_: Tensor, first: Tensor, span: Tensor) -> Iteration:
        half = (span + 1) / 2
        probed = op.GatherElements(table, first + (half - 1), axis=-1)
        first = where(is_before(probed, values), first + (span - span / 2), first)
        return span > 1, [op.Min(first, size - span / 2).assume(values.shape), span / 2], []

    return loop(halve, [full(values.dims(), 0, np.int64), size], condition=size > 0)[0]


def bucketize(x: Tensor, boundaries: Sequence[float]) -> Tensor:
    """How many of the ascending boundaries each element reaches. NaN reaches all."""
    if not is_float(x.dtype):
        x = x.astype(np.float32)
    return search(constant(boundaries, x.dtype), x.reshape(x.size()), right=True).reshape(x.dims())


class Unique(NamedTuple):
    found: Tensor  # in the order in which they first occur
    inverse: Tensor  # where each of the original is among them
    counts: Tensor


def unique(x: Tensor) -> Unique:
    """The different elements of a vector. Each NaN differs."""
    x = ranked(x, 1)
    _, firsts, inverse, counts = op.Unique(_keys(x), sorted=0, outputs=4)
    return Unique(x[firsts], inverse.assume(x.shape), counts)


def unique_slices(x: Tensor, axis: int) -> Unique:
    keys = _ranks(_keys(x.reshape(x.size()))).reshape(x.dims()).moveaxis(axis, 0)
    rows = keys.reshape(x.dim(axis), keys.dims(1).prod())
    # onnxruntime aborts on an empty matrix, so add a column, and a last row that is like no other.
    rows = op.Pad(op.Pad(rows, [0, 0, 0, 1]), [0, 0, 1, 0], 1)
    _, firsts, inverse, counts = op.Unique(rows, axis=0, sorted=0, outputs=4)
    return Unique(op.Gather(x, firsts[:-1], axis=axis), inverse[:-1], counts[:-1])


def absent_from(x: Tensor, y: Tensor) -> Tensor:
    """The places of the elements of the vector `x` that the vector `y` lacks."""
    if x.const is not None and y.const is not None:  # the axes of a tensordot, which must fold
        return constant(np.flatnonzero(~np.isin(x.const, y.const)))
    _, firsts, inverse = op.Unique(_keys(concat([y, x])), outputs=3)
    return positions(firsts[inverse[y.size() :]] >= y.size())


def _keys(x: Tensor) -> Tensor:
    """A vector whose elements are equal where those of `x` are. Each NaN differs, and none reaches onnxruntime."""
    if not is_float(x.dtype):
        return x
    is_nan = op.IsNaN(x)
    return where(is_nan, -1 - arange(x.size()), _ranks(where(is_nan, 0, x)))


def _ranks(x: Tensor) -> Tensor:
    _, _, inverse = op.Unique(x, outputs=3)
    return inverse.assume(x.shape)
