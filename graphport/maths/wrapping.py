"""Sums and products of integers that are exact and wrap around. onnxruntime reduces in doubles, and saturates."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphport.ir import Tensor, arange, full, op


def total(x: Tensor, axes: Any, keepdims: bool) -> Tensor:
    wide = x.astype(np.int64)
    if x.dtype.itemsize < 8:
        return wide.sum(axes, keepdims).astype(x.dtype)
    low = wide % 2**32 - 2**31
    high = (wide - low) / 2**31
    return (high.sum(axes, keepdims) * 2**31 + low.sum(axes, keepdims)).astype(x.dtype)


def product(x: Tensor, axes: Any, keepdims: bool) -> Tensor:
    """Scattering, unlike reducing, multiplies integers as they are."""
    wide = x.astype(np.int64)
    kept = wide.prod(axes, keepdims=True).dims()
    groups = arange(kept.prod()).reshape(kept).expand(x.dims())
    ones = full(kept.prod(), 1, np.int64)
    products = op.ScatterElements(ones, groups.reshape(x.size()), wide.reshape(x.size()), reduction="mul")
    return products.reshape(wide.prod(axes, keepdims).dims()).astype(x.dtype)
