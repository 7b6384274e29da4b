"""Quantization in plain integer and float arithmetic. TensorFlow's own quantized ops round and range differently."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from graphport.exporter.tensorflow.registry import composite, setting
from graphport.ir import Tensor, arange, dims, op, values, where, widened


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point for the whole tensor, for each index along an axis, or for each block of them."""
    parameter = setting(parameter)
    if dims.static_size(parameter.known_shape) == 1:
        return parameter.reshape()
    if block_size:
        return op.Gather(parameter, arange(x.dim(axis)) / block_size, axis=axis)
    return parameter.unsqueeze(range(1, x.rank - axis % x.rank))


def _saturated(steps: Tensor, zero: Tensor | None, dtype: Any, saturate: int = 1) -> Tensor:
    is_float = values.is_float(dtype)
    y = steps if is_float else op.Round(steps)
    y = y if zero is None else y + zero.astype(y.dtype)
    if is_float:
        return op.Cast(y, to=dtype, saturate=saturate)
    return op.Clip(y, int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)).astype(dtype)


@composite("QuantizeLinear")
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
    dtype = dtype if values.is_float(dtype) and dtype.itemsize > 1 else np.dtype(np.float32)
    steps = widened(x.astype(dtype) / _spread(scale, x, axis, block_size).astype(dtype))
    return _saturated(steps, None if zero is None else _spread(zero, x, axis, block_size), outputs[0].dtype, saturate)


@composite("DequantizeLinear")
def dequantize_linear(
    outputs: Sequence[Tensor],
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
) -> Tensor:
    y = x.astype(np.float32)
    y = y if zero is None else y - _spread(zero, x, axis, block_size).astype(np.float32)
    return (y * _spread(scale, x, axis, block_size).astype(np.float32)).astype(outputs[0].dtype)


@composite("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low = op.Min(x.min(), 0)
    high = op.Max(x.max(), 0)
    scale = where(high.eq(low), 1, (high - low) / 255)
    zero = _saturated(-low / scale, None, np.dtype(np.uint8))
    return _saturated(x / scale, zero, zero.dtype), scale, zero


def _by_row(parameter: Tensor) -> Tensor:
    """The left factor's parameters may be a vector with an entry for each row."""
    parameter = setting(parameter)
    if parameter.rank != 1:
        return parameter
    return parameter.reshape() if parameter.shape == (1,) else parameter.unsqueeze(1)


@composite("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    a = a.astype(np.int32) if a_zero is None else a.astype(np.int32) - _by_row(a_zero).astype(np.int32)
    return a @ (b.astype(np.int32) if b_zero is None else b.astype(np.int32) - setting(b_zero).astype(np.int32))


@composite("QLinearMatMul")
def q_linear_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    if values.is_float(a.dtype) or values.is_float(b.dtype):
        sums = (widened(a) - widened(_by_row(a_zero))) @ (widened(b) - widened(setting(b_zero)))
    else:
        sums = matmul_integer(a, b, a_zero, b_zero).astype(np.float32)
    factor = widened(_by_row(a_scale)) * widened(setting(b_scale)) / widened(_by_row(scale))
    return _saturated(sums * factor, _by_row(zero), zero.dtype)


@composite("ConvInteger")
def conv_integer(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **attributes: Any
) -> Tensor:
    """In floats that hold every sum exactly: a product takes 16 bits, which leaves float32 room for 256 of them."""
    terms = dims.static_size(w.shape[1:])
    dtype = np.float32 if terms is not None and terms <= 256 else np.float64
    centered = [
        y.astype(dtype) - (0 if z is None else _spread(z, y, 0).astype(dtype)) for y, z in ((x, x_zero), (w, w_zero))
    ]
    return op.Conv(*centered, **attributes).astype(np.int32)


@composite("QLinearConv")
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
    sums = sums if b is None else sums + _spread(b, sums, 1)
    factor = _spread(x_scale, x, 1) * _spread(w_scale, sums, 1) / _spread(scale, sums, 1)
    return _saturated(sums.astype(np.float32) * factor, _spread(zero, sums, 1), zero.dtype)
