"""NumPy's everyday functions, for tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from graphport.ir import values
from graphport.ir.tensor import Operand, Sizes, Tensor, as_dtype, constant, op, vector


def full(sizes: Sizes, value: object, dtype: DTypeLike) -> Tensor:
    """`sizes` as for `Tensor.reshape`; `value` is a number or a scalar tensor."""
    if isinstance(value, Tensor) or np.dtype(dtype).kind == "O":
        return op.Expand(as_dtype(value, dtype), vector(sizes))
    return op.ConstantOfShape(vector(sizes), value=np.array([value]).astype(dtype))


def zero(dtype: DTypeLike) -> Tensor:
    """A scalar 0, or an empty string."""
    return constant(b"" if np.dtype(dtype).kind == "O" else 0, dtype)


def zeros(sizes: Sizes, dtype: DTypeLike) -> Tensor:
    """Zeros, or empty strings."""
    return full(sizes, b"" if np.dtype(dtype).kind == "O" else 0, dtype)


def zeros_like(x: Tensor) -> Tensor:
    return zeros(x.dims(), x.dtype)


def ones_like(x: Tensor) -> Tensor:
    return full(x.dims(), 1, x.dtype)


def rank_of(x: Tensor) -> Tensor:
    """The rank as an int64 scalar, which is a constant wherever it is known."""
    return x.dims().size()


def arange(start: Operand, stop: Operand | None = None, step: Operand = 1) -> Tensor:
    """An int64 range."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    return op.Range(*(as_dtype(x, np.int64) for x in bounds))


def where(condition: Tensor, x: Operand, y: Operand) -> Tensor:
    return op.Where(condition, x, y)


def any_of(flags: Tensor, axes: Sizes | None = None, keepdims: bool = False) -> Tensor:
    """Whether any is true. As bytes, since onnxruntime refuses to reduce no booleans at all."""
    return flags.astype(np.uint8).max(axes, keepdims).astype(bool)


def concat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else op.Concat(*tensors, axis=axis)


def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    return concat([x.unsqueeze(axis) for x in tensors], axis)


def channels_first(x: Tensor) -> Tensor:
    return x.moveaxis(-1, 1)


def channels_last(x: Tensor) -> Tensor:
    return x.moveaxis(1, -1)


def along_channels(parameter: Tensor, like: Tensor) -> Tensor:
    """A vector with an entry for each channel, made to broadcast against `like`, whose channels come first."""
    return parameter.astype(like.dtype).unsqueeze(range(1, like.rank - 1))


def widened(x: Tensor) -> Tensor:
    """Floats in at least 32 bits: shorter ones cannot hold sums and squares."""
    return x.astype(np.float32) if values.is_float(x.dtype) and x.dtype.itemsize < 4 else x
