"""Sums, products and powers of integers that are exact and wrap around, where onnxruntime goes through doubles."""

from __future__ import annotations

import numpy as np

from graphport.ir import Iteration, Tensor, any_of, constant, full, loop, op
from graphport.ir.tensor import Sizes
from graphport.maths.axes import numbered


def total(x: Tensor, axes: Sizes | None, keepdims: bool) -> Tensor:
    wide = x.astype(np.int64)
    if x.dtype.itemsize < 8:
        return wide.sum(axes, keepdims).astype(x.dtype)
    low = wide % 2**32 - 2**31
    high = (wide - low) / 2**31
    return (high.sum(axes, keepdims) * 2**31 + low.sum(axes, keepdims)).astype(x.dtype)


def product(x: Tensor, axes: Sizes | None, keepdims: bool) -> Tensor:
    """Scattering, unlike reducing, multiplies integers as they are."""
    wide = x.astype(np.int64)
    kept = wide.prod(axes, keepdims=True).dims()
    groups = numbered(kept).expand(x.dims())
    ones = full(kept.prod(), 1, np.int64)
    products = op.ScatterElements(ones, groups.reshape(x.size()), wide.reshape(x.size()), reduction="mul")
    return products.reshape(wide.prod(axes, keepdims).dims()).astype(x.dtype)


def power(x: Tensor, exponent: Tensor) -> Tensor:
    """By squaring and multiplying. The exponent holds whole numbers that are not negative."""

    def step(_: Tensor | None, result: Tensor, base: Tensor, bits: Tensor) -> Iteration:
        factor = 1 + (base - 1) * (bits % 2).astype(base.dtype)
        higher = bits / 2
        return any_of(higher > 0), [result * factor, base * base, higher], []

    known = exponent.known
    if known is not None and known.ndim == 0 and known >= 1:
        return _power_of_number(x, int(known))
    bits = exponent.astype(np.int64) if known is None else constant(known, np.int64)
    state = [full(x.dims(), 1, x.dtype).expand(bits.dims()), x, bits]
    if known is None:
        return loop(step, state)[0]
    for _ in range(int(known.max(initial=0)).bit_length()):
        state = list(step(None, *state)[1])
    return state[0]


def _power_of_number(x: Tensor, exponent: int) -> Tensor:
    if exponent == 1:
        return x
    even_part = _power_of_number(x * x, exponent // 2)
    return even_part * x if exponent % 2 else even_part
