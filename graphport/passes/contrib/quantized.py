"""onnxruntime's own quantized ops, as standard ones between DequantizeLinear and QuantizeLinear.

Each function has its op's signature, in which a quantized tensor is followed by its scale and its zero point.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from graphport.ir import Array, Tensor, constant, op, where
from graphport.ir.rules import RuleFunction
from graphport.maths.integers import bias_scale, dequantized
from graphport.maths.windows import Layout
from graphport.passes.contrib.attention import attention
from graphport.passes.contrib.layers import plus
from graphport.passes.freeze import derived


def _between(function: Callable[..., Tensor], count: int, /, *inputs: Any, **attributes: Any) -> Tensor:
    """An op on `count` quantized tensors, after which come the scale and zero point of its result."""
    operands = [dequantized(*inputs[start : start + 3]) for start in range(0, 3 * count, 3)]
    scale, *rest = inputs[3 * count :]
    zero_point = rest[0] if rest else None
    if zero_point is None:
        zero_point = constant(0, inputs[0].dtype)
    return op.QuantizeLinear(function(*operands, **attributes), scale, zero_point)


def _pool(op_type: str, x: Tensor, *, channels_last: int = 0, **attributes: object) -> Tensor:
    layout = Layout.CHANNELS_LAST if channels_last else Layout.CHANNELS_FIRST
    return layout.leave(getattr(op, op_type)(layout.enter(x), **attributes))


def _softmax(x: Tensor, *, axis: int = -1, opset: int = 13) -> Tensor:
    if opset >= 13:
        return op.Softmax(x, axis=axis)
    return op.Softmax(op.Flatten(x, axis=axis), axis=1).reshape(x.dims())


def concat(scale: Tensor, zero_point: Tensor, *parts: Tensor, axis: int) -> Tensor:
    return _between(op.Concat, len(parts) // 3, *parts, scale, zero_point, axis=axis)


def select(condition: Tensor, *inputs: Tensor) -> Tensor:
    return _between(partial(where, condition), 2, *inputs)


def gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if bias is not None:
        bias = dequantized(bias, bias_scale(a_scale, b_scale) * alpha)
    w = dequantized(b, b_scale, b_zero, axis=0 if transB else 1)
    y = op.Gemm(dequantized(a, a_scale, a_zero), w, bias, alpha=alpha, transA=transA, transB=transB)
    return y if scale is None else op.QuantizeLinear(y, scale, zero_point)


def dynamic_matmul(
    x: Tensor, w: Tensor, scale: Tensor, zero_point: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    return plus(dequantized(*op.DynamicQuantizeLinear(x)) @ dequantized(w, scale, zero_point), bias)


def matmul_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    return plus(dequantized(a, a_scale, a_zero, axis=-2) @ dequantized(b, b_scale, b_zero), bias)


def quantized_attention(
    x: Tensor,
    w: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    past: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor | None] | None:
    return attention(dequantized(x, x_scale, x_zero), dequantized(w, w_scale, w_zero), bias, mask, past, **attributes)


def lstm(x: Tensor, w: Tensor, r: Tensor, *more: Any, **attributes: Any) -> tuple[Tensor, ...]:
    """Its weights are transposed, and have parameters for each direction or each of its columns."""
    *usual, w_scale, w_zero, r_scale, r_zero = more

    def weights(stored: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        rows = stored.swapaxes(1, 2)

        def by_row(parameter: Tensor) -> Tensor:
            return parameter.reshape(rows.dim(0), -1).expand(rows.dims(0, 2)).reshape(-1)

        matrix = dequantized(rows.reshape(-1, rows.dim(2)), by_row(scale), by_row(zero_point), axis=0)
        return matrix.reshape(rows.dims())

    return op.LSTM(x, weights(w, w_scale, w_zero), weights(r, r_scale, r_zero), *usual, outputs=3, **attributes)


def matmul_n_bits(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
) -> Tensor | None:
    """The weights are [N, blocks, bytes], and the zero points are packed like them unless they are floats."""
    if packed.known is None or groups is not None or (zero_points is not None and zero_points.known is None):
        return None
    blocks = -(-K // block_size)
    stored = derived(_unpacked(packed.known.reshape(N, -1), bits)[:, :K].T, [packed.value])
    scales = scales.reshape(N, blocks).transpose()
    if zero_points is None or zero_points.dtype == np.uint8:
        zeros = _zero_points(zero_points, (N, blocks), bits).T
        return plus(x @ op.DequantizeLinear(stored, scales, zeros, axis=0, block_size=block_size), bias)
    offsets = (zero_points.reshape(N, blocks).transpose() * scales)[np.arange(K) // block_size]
    return plus(x @ (op.DequantizeLinear(stored, scales, axis=0, block_size=block_size) - offsets), bias)


def gather_blocks(
    table: Tensor,
    ids: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Tensor | None:
    if table.dtype == np.uint8:  # packed along the last axis
        if table.known is None or (zero_points is not None and zero_points.known is None):
            return None
        table = derived(_unpacked(table.known, bits), [table.value])
        zero_points = constant(_zero_points(zero_points, scales.shape, bits))
    rows = op.DequantizeLinear(table, scales, zero_points, axis=quantize_axis, block_size=block_size)
    return op.Gather(rows, ids, axis=gather_axis)


def _unpacked(packed: Array, bits: int) -> Array:
    """The numbers in the bytes along the last axis, the lowest bits first."""
    fields = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & ((1 << bits) - 1)
    return fields.reshape(*packed.shape[:-1], -1).view(ml_dtypes.uint4 if bits <= 4 else np.uint8)


def _zero_points(packed: Tensor | None, shape: Any, bits: int) -> Array:
    """Without any, they lie in the middle of the range."""
    if packed is None or packed.known is None:
        return np.full(shape, 1 << (bits - 1), ml_dtypes.uint4 if bits <= 4 else np.uint8)
    return _unpacked(packed.known.reshape(*shape[:-1], -1), bits)[..., : shape[-1]]


EXPANSIONS: dict[str, RuleFunction] = {
    "DequantizeLinear": lambda *inputs, axis=1: op.DequantizeLinear(*inputs, axis=axis),
    "DynamicQuantizeLSTM": lstm,
    "DynamicQuantizeMatMul": dynamic_matmul,
    "GatherBlockQuantized": gather_blocks,
    "MatMulIntegerToFloat": matmul_to_float,
    "MatMulNBits": matmul_n_bits,
    "QAttention": quantized_attention,
    "QGemm": gemm,
    "QLinearAdd": partial(_between, op.Add, 2),
    "QLinearAveragePool": partial(_between, partial(_pool, "AveragePool"), 1),
    "QLinearConcat": concat,
    "QLinearGlobalAveragePool": partial(_between, partial(_pool, "GlobalAveragePool"), 1),
    "QLinearLeakyRelu": partial(_between, op.LeakyRelu, 1),
    "QLinearMul": partial(_between, op.Mul, 2),
    "QLinearSigmoid": partial(_between, op.Sigmoid, 1),
    "QLinearSoftmax": partial(_between, _softmax, 1),
    "QLinearWhere": select,
    "QuantizeLinear": lambda *inputs, axis=1: op.QuantizeLinear(*inputs, axis=axis),
}
