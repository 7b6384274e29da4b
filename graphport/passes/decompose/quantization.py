"""Quantization in plain integer and float arithmetic, which rounds exactly as ONNX says."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from graphport.ir import Tensor, dims, op, values, where, widened
from graphport.maths.integers import spread
from graphport.passes.decompose.registry import decomposition, fixed

EXACT_IN_FLOAT32 = 256  # products of two bytes take 16 bits, which leaves room for a sum of so many
_DIGIT = 16


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    return spread(fixed(parameter), x, axis, block_size)


def _saturated(steps: Tensor, zero: Tensor | None, dtype: DTypeLike, saturate: int = 1) -> Tensor:
    """A number of steps from the zero point, as the nearest value of the quantized type."""
    is_float = values.is_float(np.dtype(dtype))
    y = steps if is_float else op.Round(steps)
    if zero is not None:
        y = y + zero.astype(y.dtype)
    if is_float:
        return op.Cast(y, to=np.dtype(dtype), saturate=saturate)
    limits = ml_dtypes.iinfo(dtype)
    return op.Clip(y, int(limits.min), int(limits.max)).astype(dtype)


def _centered(x: Tensor, zero: Tensor | None, dtype: DTypeLike) -> Tensor:
    return x.astype(dtype) if zero is None else x.astype(dtype) - zero.astype(dtype)


@decomposition("QuantizeLinear", ignores=["output_dtype"])
def quantize_linear(
    outputs: Sequence[Tensor],
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = ir.DataType(precision).numpy() if precision else scale.dtype
    if not values.is_float(dtype) or dtype.itemsize == 1:
        dtype = np.dtype(np.float32)
    steps = widened(x.astype(dtype) / _spread(scale, x, axis, block_size).astype(dtype))
    if zero is not None:
        zero = _spread(zero, x, axis, block_size)
    return _saturated(steps, zero, outputs[0].dtype, saturate)


@decomposition("DequantizeLinear", ignores=["output_dtype"])
def dequantize_linear(
    outputs: Sequence[Tensor],
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
) -> Tensor:
    if zero is not None:
        zero = _spread(zero, x, axis, block_size)
    y = _centered(x, zero, np.float32) * _spread(scale, x, axis, block_size).astype(np.float32)
    return y.astype(outputs[0].dtype)


@decomposition("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> list[Tensor]:
    low = op.Min(x.min(), 0)
    high = op.Max(x.max(), 0)
    scale = where(high.eq(low), 1, (high - low) / 255)
    zero = _saturated(-low / scale, None, np.uint8)
    return [_saturated(x / scale, zero, np.uint8), scale, zero]


def _by_row(parameter: Tensor) -> Tensor:
    """The left factor's parameters may be a vector with an entry for each row."""
    parameter = fixed(parameter)
    if parameter.rank != 1:
        return parameter
    return parameter.reshape() if parameter.shape == (1,) else parameter.unsqueeze(1)


@decomposition("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    if a_zero is not None:
        a_zero = _by_row(a_zero)
    if b_zero is not None:
        b_zero = fixed(b_zero)
    return _centered(a, a_zero, np.int32) @ _centered(b, b_zero, np.int32)


@decomposition("QLinearMatMul")
def q_linear_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    if values.is_float(a.dtype) or values.is_float(b.dtype):
        sums = _centered(a, _by_row(a_zero), np.float32) @ _centered(b, fixed(b_zero), np.float32)
    else:
        sums = op.MatMulInteger(a, b, a_zero, b_zero).astype(np.float32)
    factor = widened(_by_row(a_scale)) * widened(fixed(b_scale)) / widened(_by_row(scale))
    return _saturated(sums * factor, _by_row(zero), zero.dtype)


@decomposition("ConvInteger")
def conv_integer(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **attributes: Any
) -> Tensor:
    """In floats that hold every sum exactly. For long sums, the factors are taken four bits at a time."""
    terms = dims.static_size(w.shape[1:])
    dtype = np.float32 if terms is not None and terms <= EXACT_IN_FLOAT32 * _DIGIT**2 else np.float64
    if x_zero is not None:
        x_zero = _spread(x_zero, x, 0)
    if w_zero is not None:
        w_zero = _spread(w_zero, w, 0)
    short_sums = terms if dtype == np.float32 and terms is not None else 0
    parts = []
    for x_digit, x_unit in _digits(_centered(x, x_zero, dtype), short_sums > EXACT_IN_FLOAT32 * _DIGIT):
        for w_digit, w_unit in _digits(_centered(w, w_zero, dtype), short_sums > EXACT_IN_FLOAT32):
            sums = op.Conv(x_digit, w_digit, **attributes).astype(np.int32)
            parts.append(sums if x_unit * w_unit == 1 else sums * (x_unit * w_unit))
    return op.Sum(*parts)


def _digits(x: Tensor, is_split: bool) -> list[tuple[Tensor, int]]:
    """Parts of `x`, each with what it counts in."""
    if not is_split:
        return [(x, 1)]
    high = op.Floor(x / _DIGIT)
    return [(high, _DIGIT), (x - high * _DIGIT, 1)]


@decomposition("QLinearConv")
def q_linear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    b: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    sums = conv_integer(x, w, x_zero, w_zero, **attributes)
    if b is not None:
        sums = sums + _spread(b, sums, 1)
    factor = _spread(x_scale, x, 1) * _spread(w_scale, sums, 1) / _spread(scale, sums, 1)
    return _saturated(sums.astype(np.float32) * factor, _spread(zero, sums, 1), zero.dtype)
