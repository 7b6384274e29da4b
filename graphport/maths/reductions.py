"""Reductions.

`axes` is a sequence or a vector, which may be computed as the graph runs. An empty one reduces nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphport.ir import Tensor, any_of, op, rank_of, vector, where
from graphport.ir.values import is_float
from graphport.maths.axes import from_front
from graphport.maths.checks import checked
from graphport.maths.complex import squared_modulus
from graphport.maths.signs import is_never_negative

Axes = Tensor | Sequence[int]


def total(x: Tensor, axes: Axes, keepdims: bool = False) -> Tensor:
    return x.sum(_counted_from_front(x, axes), keepdims)


def mean(x: Tensor, axes: Axes, keepdims: bool = False) -> Tensor:
    """That of integers is rounded toward 0. That of no floats is NaN."""
    axes = _counted_from_front(x, axes)
    count = x.dims()[axes].prod()
    if x.dtype.kind in "iu":
        wide = np.dtype(f"{x.dtype.kind}8")
        wide_total = total(x.astype(wide), axes, keepdims)
        return (wide_total / op.Max(count, 1).astype(wide)).astype(x.dtype)
    found = x.mean(axes, keepdims)
    if count.const:
        return found
    return found / op.Min(count, 1).astype(x.dtype)  # onnxruntime's mean of nothing is 0


def product(x: Tensor, axes: Axes, keepdims: bool = False) -> Tensor:
    return x.prod(_counted_from_front(x, axes), keepdims)


def maximum(x: Tensor, axes: Axes, keepdims: bool = False) -> Tensor:
    return x.max(_counted_from_front(x, axes), keepdims)


def minimum(x: Tensor, axes: Axes, keepdims: bool = False) -> Tensor:
    return x.min(_counted_from_front(x, axes), keepdims)


def any_true(x: Tensor, axes: Axes, keepdims: bool = False) -> Tensor:
    return any_of(x, _counted_from_front(x, axes), keepdims)


def all_true(x: Tensor, axes: Axes, keepdims: bool = False) -> Tensor:
    axes = _counted_from_front(x, axes)
    return ~any_of(~x, axes, keepdims)


def euclidean_norm(x: Tensor, axes: Axes, keepdims: bool = False) -> Tensor:
    squares = total(squared_modulus(x), axes, keepdims)
    if x.dtype.kind in "iu":
        squares = squares.astype(np.float64)
    return op.Sqrt(squares).astype(x.dtype)


def argmax(x: Tensor, axis: int) -> Tensor:
    """The first of the largest elements, NaNs aside."""
    return op.ArgMax(_without_nan(x, -np.inf), axis=axis, keepdims=0)


def argmin(x: Tensor, axis: int) -> Tensor:
    """The first of the smallest elements, NaNs aside."""
    return op.ArgMin(_without_nan(x, np.inf), axis=axis, keepdims=0)


def _without_nan(x: Tensor, replacement: float) -> Tensor:
    """onnxruntime's search stops at a NaN that comes first."""
    return where(op.IsNaN(x), replacement, x) if is_float(x.dtype) else x


def _counted_from_front(x: Tensor, axes: Axes) -> Tensor:
    """Each of the axes once, as far as they are known."""
    if not isinstance(axes, Tensor):
        axes = vector(axes)
    if axes.const is None or (x.known_shape is None and not is_never_negative(axes)):
        axes = vector(axes)
        rank = rank_of(x)
        if axes.const is None:
            axes = checked(axes, (axes >= -rank) & (axes < rank), "the axes must be in range").assume(axes.shape)
        return axes % op.Max(rank, 1)
    return vector(sorted({from_front(int(axis), x) for axis in axes.const.flat}))
