"""Brings the other spellings of quantized layers to the one that `int8` knows, in standard ops."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport import formats
from graphport.exporter.tflite import int8
from graphport.exporter.tflite.ops import lite
from graphport.ir import Array, Graph, Tensor, dims, op
from graphport.ir.metadata import COMPRESSION
from graphport.ir.rewrite import outputs_of
from graphport.passes.freeze import derived
from graphport.passes.patterns import Patterns, either_way, made_by, parts_of, producer, producer_attributes

operators = Patterns()
stored_weights = Patterns()  # for after the layout pass


def levels_from(x: Tensor, scale: Tensor, zero: Tensor | None, axis: int = 1) -> int8.Levels | None:
    """The levels that a node gives `x`, if a file can state them."""
    scales = scale.known
    zero_points = np.zeros((), np.int8) if zero is None else zero.known
    if scales is None or zero_points is None or scales.dtype != np.float32 or scales.ndim > 1:
        return None
    if not (np.isfinite(scales) & (scales > 0)).all() or not scales.size:
        return None
    each_zero = np.broadcast_to(zero_points.ravel(), [scales.size])
    along = axis % x.rank if scales.size > 1 else 0
    return int8.Levels(tuple(scales.ravel().tolist()), tuple(map(int, each_zero)), along)


def signed(array: Array, levels: int8.Levels) -> tuple[Array, int8.Levels]:
    """The same reals in int8, which is the type of LiteRT's quantized kernels."""
    if array.dtype == np.int8:
        return array, levels
    return (array ^ 0x80).view(np.int8), levels.shifted(-128)


@operators.on("QLinearConv")
def _q_linear_conv(y: Tensor, *inputs: Tensor | None, **attributes: Any) -> Tensor | None:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = (x for x in inputs if x is not None)
    if any(each.known is None for each in (x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias)):
        return None
    real_x = op.DequantizeLinear(x, x_scale, x_zero)
    real_w = op.DequantizeLinear(w, w_scale, w_zero, axis=0)
    real_bias = [b.astype(np.float32) * (x_scale * w_scale) for b in bias]
    return op.QuantizeLinear(op.Conv(real_x, real_w, *real_bias, **attributes), scale, zero)


@operators.on("QLinearMatMul")
def _q_linear_matmul(y: Tensor, *inputs: Tensor) -> Tensor | None:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    if any(x.known is None for x in inputs[1:]) or a_scale.size().const != 1 or scale.size().const != 1:
        return None
    if b_scale.rank > 1 or b_scale.dtype != np.float32:
        return None
    product = op.DequantizeLinear(a, a_scale, a_zero) @ op.DequantizeLinear(b, b_scale, b_zero, axis=-1)
    return op.QuantizeLinear(product, scale, zero)


@operators.on("Mul")
def _dynamic_product(y: Tensor, *_: Tensor) -> Tensor | None:
    """A product whose input is quantized on each run. LiteRT does that within FULLY_CONNECTED, and row by row."""
    for sums, scales in either_way(y, "Mul"):
        integers = made_by(sums, "Cast")
        if integers and made_by(integers[0], "MatMulInteger"):
            return _scaled_product(y, integers[0], scales)
    return None


def _scaled_product(y: Tensor, product: Tensor, scales: Tensor) -> Tensor | None:
    q, w, q_zero, w_zero = parts_of(product, 4, "MatMulInteger")
    sources = made_by(q, "DynamicQuantizeLinear")
    if not sources or w.known is None or w.rank != 2:
        return None
    _, own_scale, own_zero = outputs_of(producer(q))
    w_scales = [other for factor, other in either_way(scales, "Mul") if factor == own_scale]
    if not w_scales or q_zero != own_zero:
        return None
    levels = levels_from(w, w_scales[0], w_zero)
    return None if levels is None else _hybrid(sources[0], w, levels, y)


@operators.on("hybrid_matmul")
def _hybrid_matmul(y: Tensor, x: Tensor, w: Tensor, scale: Tensor, *, symmetric: bool = False) -> Tensor | None:
    levels = levels_from(w, scale, None)
    return None if levels is None or w.known is None else _hybrid(x, w, levels, y, symmetric)


def _hybrid(x: Tensor, w: Tensor, levels: int8.Levels, y: Tensor, symmetric: bool = False) -> Tensor | None:
    array, levels = signed(np.asarray(w.known), levels)
    if any(levels.zero_points) or x.rank < 2:
        return None
    weights = int8.stored(w.name, array.T, int8.Levels(levels.scales, levels.zero_points))
    product = lite.FULLY_CONNECTED(x, weights, None, keep_num_dims=x.rank > 2, asymmetric_quantize_inputs=not symmetric)
    return product.assume(y.shape)


def report_unpacking(graph: Graph) -> None:
    """A model that came with 4-bit weights is written larger than it was. One that was just given them is refused."""
    packed = [node.inputs[0] for node in graph.nodes() if node.op_type == "DequantizeLinear" and _is_packed(node)]
    size = sum(value.const_value.size for value in packed if value is not None and value.const_value is not None)
    if size:
        formats.require_compression("tflite", graph.model.graph.meta.get(COMPRESSION))
        logging.getLogger("graphport").info(
            "LiteRT's float layers take no 4-bit or blockwise weights, so %s of them are stored as float32; "
            "--quantize dynamic gives a smaller file",
            f"{size:,}",
        )


def _is_packed(node: ir.Node) -> bool:
    stored = node.inputs[0]
    is_narrow = stored is not None and stored.dtype is not None and stored.dtype.bitwidth < 8
    return is_narrow or bool(node.attributes.get_int("block_size", 0))


@stored_weights.on("DequantizeLinear")
def _unpacked(
    y: Tensor, q: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0
) -> Tensor | None:
    """Weights that a file cannot keep quantized are stored as floats."""
    given = [x for x in (q, scale, zero) if x is not None]
    if any(x.known is None for x in given):
        return None
    if q.dtype in (np.int8, np.uint8) and not block_size and levels_from(q, scale, zero, axis) is not None:
        return None
    stored, scales, *zeros = (_spread(np.asarray(x.known), q, axis, block_size) for x in given)
    real = (stored - sum(zeros)) * scales
    return derived(real.astype(y.dtype), [q.value])


def _spread(array: Array, q: Tensor, axis: int, block_size: int) -> Array:
    """A tensor or one of its parameters as floats that broadcast against it."""
    wide = array.astype(np.float32)
    if wide.shape == q.shape or wide.size == 1:
        return wide
    if block_size:
        return wide.take(np.arange(int(q.shape[axis])) // block_size, axis)
    return wide.reshape([-1] + [1] * (q.rank - 1 - axis % q.rank))


@stored_weights.on("Transpose", "Reshape", "Squeeze", "Unsqueeze")
def _rearranged(y: Tensor, w: Tensor, *_: Tensor | None, perm: Sequence[int] | None = None) -> Tensor | None:
    """Quantized weights are rearranged as they are stored."""
    q, scale, zero = parts_of(w, 3, "DequantizeLinear")
    if q is None or q.known is None or producer_attributes(w).get("block_size") or not dims.is_static(y.shape):
        return None
    axis = producer_attributes(w).get("axis", 1) % max(q.rank, 1)
    if producer(y).op_type == "Transpose":
        order = list(perm or reversed(range(q.rank)))
        array = q.known.transpose(order)
        moved_to: int | None = order.index(axis)
    else:
        array = q.known.reshape([int(size) for size in y.shape])
        moved_to = 0 if scale.size().const == 1 else _same_axis(q.known.shape, array.shape, axis)
    if moved_to is None:
        return None
    return op.DequantizeLinear(derived(array, [q.value]), scale, zero, axis=moved_to)


def _same_axis(old: Sequence[int], new: Sequence[int], axis: int) -> int | None:
    """Where an axis is after a reshape, if it is left whole."""
    before = np.prod(old[:axis])
    places = [place for place, size in enumerate(new) if size == old[axis] and np.prod(new[:place]) == before]
    return next(iter(places), None)
