"""Spells a graph the way that the native kernels run it fastest. Weights stay as they are."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.ir import Graph, Tensor, concat, op, values
from graphport.ir.rewrite import Results, Rule, call
from graphport.maths import linalg, recurrent
from graphport.maths.normalization import beside_channels, instance_norm, scaled_by_channel, standardized
from graphport.passes.patterns import Rules, either_way, first_of, is_private, made_by, scalar, settings
from graphport.schemas.layers import dot_product_attention, scatter_add

_clearing = Rules()
_before = Rules()
_after = Rules()


def plain_forms(graph: Graph) -> Rule:
    """A rule that clears away what would hide a layer from `cheap_gradient_forms`."""
    return _on_float32(graph, _clearing)


def cheap_gradient_forms(graph: Graph) -> Rule:
    return first_of(_on_float32(graph, _before), _keeping_gates)


def fusible_forms(graph: Graph) -> Rule:
    """A rule that spells out the layers that are elementwise at heart, so that they fuse with their neighbors."""
    return _on_float32(graph, _after)


def _on_float32(graph: Graph, rule: Rule) -> Rule:
    def limited(node: ir.Node) -> Results | None:
        has_one_result = not any(map(values.is_used, node.outputs[1:]))
        is_suited = node.graph is graph.model.graph and node.outputs[0].dtype == ir.DataType.FLOAT and has_one_result
        return rule(node) if is_suited else None

    return limited


def _keeping_gates(node: ir.Node) -> Results | None:
    """onnxruntime's LSTM forgets its gates, so the gradient would have to compute them again."""
    return call(recurrent.fused_lstm, node) if (node.domain, node.op_type) == ("", "LSTM") else None


@_before.on("MaxPool")
def _pool_first(y: Tensor, x: Tensor, **attributes: Any) -> Tensor | None:
    """Relu and a maximum commute, and after the pool there are fewer elements."""
    source = made_by(x, "Relu") if is_private(x) else []
    return op.Relu(op.MaxPool(*source, **attributes)) if source else None


@_clearing.on("Reshape")
def _softmax_in_place(y: Tensor, rows: Tensor, shape: Tensor) -> Tensor | None:
    """Before opset 13, Softmax flattened its input, and ONNX's converter spells that out."""
    for flat in _before_softmax(rows):
        for x in made_by(flat, "Flatten"):
            if x.shape == y.shape and x.shape[-1:] == flat.shape[-1:]:
                return op.Softmax(x)
    return None


@_before.on("MatMul")
def _attention(y: Tensor, weights: Tensor, v: Tensor) -> Tensor | None:
    if not (source := _before_softmax(weights)):
        return None
    for scores, bias in [(source[0], None), *either_way(source[0], "Add")]:
        product, scale = _unscaled(scores)
        if (operands := made_by(product, "MatMul")) and is_private(source[0]) and is_private(product):
            (q, q_scale), (k, k_scale) = map(_unscaled, operands)
            stacks = {x.shape[:-2] for x in (q, k, v, weights)}
            if len(stacks) == 1 and min(q.rank, k.rank, v.rank) > 1 and product.shape == weights.shape:
                inputs = q, k.swapaxes(-1, -2), v, *([] if bias is None else [bias])
                return dot_product_attention(*inputs, scale=scale * q_scale * k_scale).assume(y.shape)
    return None


@_after.on("Gemm")
def _gemm(y: Tensor, *inputs: Tensor, **attributes: Any) -> Tensor:
    return linalg.gemm(*inputs, **attributes)


@_after.on("BatchNormalization")
def _batch_norm(y: Tensor, x: Tensor, *parameters: Tensor, epsilon: float = 1e-5, training_mode: int = 0) -> Any:
    if x.rank < 2 or any(parameter.dtype != np.float32 for parameter in parameters):
        return None
    scale, bias, mean, variance = parameters
    if training_mode:
        return scaled_by_channel(standardized(x, beside_channels(x), epsilon)[0], scale, bias)
    slope = scale / op.Sqrt(variance + epsilon)
    return scaled_by_channel(x, slope, bias - mean * slope)


@_after.on("InstanceNormalization")
def _instance_norm(y: Tensor, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return instance_norm(x, scale, bias, epsilon=epsilon)


@_after.on("GlobalAveragePool")
def _global_average(y: Tensor, x: Tensor) -> Tensor:
    return x.mean(range(2, x.rank), keepdims=True)


@_clearing.on("Dropout")
@_after.on("Dropout")
def _dropout(y: Tensor, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None) -> Tensor | None:
    return x if training is None or training.const == np.False_ else None


@_after.on("ScatterND")
def _add_rows(y: Tensor, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor | None:
    return scatter_add(x, indices.squeeze(-1), updates) if reduction == "add" and indices.shape[-1] == 1 else None


@_after.on("ReduceSum")
def _one_sum(y: Tensor, x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1) -> Tensor | None:
    inner = made_by(x, "ReduceSum") if is_private(x) and not keepdims else []
    if len(inner) < 2 or settings(x).get("keepdims", 1) or axes is None:
        return None
    source, first = inner
    second = axes.const
    if first.const is None or second is None or not (first.const.size and second.size):
        return None
    gone = [axis % source.rank for axis in first.const.tolist()]
    left = [axis for axis in range(source.rank) if axis not in gone]
    return source.sum(sorted(gone + [left[axis] for axis in second.tolist()]))


@_after.on("Add")
def _joined_pads(y: Tensor, *_: Tensor) -> Tensor | None:
    """The gradients of neighboring slices are each padded with zeros and then added. They may simply be joined."""
    for a, b in either_way(y, "Add"):
        first = _padded(a)
        second = _padded(b)
        if first and second and a.shape == b.shape and first[1] == second[1]:
            left, axis, before, _ = first
            right, _, start, after = second
            if before + left.shape[axis] == start:
                pads = np.zeros((2, y.rank), np.int64)
                pads[:, axis] = before, after
                return op.Pad(concat([*_parts(left, axis), *_parts(right, axis)], axis), pads.ravel())
    return None


def _before_softmax(x: Tensor) -> list[Tensor]:
    """The input of the Softmax over the last axis that gives x to one reader, if there is one."""
    source = made_by(x, "Softmax") if is_private(x) else []
    return source if source and settings(x).get("axis", -1) in (-1, x.rank - 1) else []


def _unscaled(x: Tensor) -> tuple[Tensor, float]:
    """A tensor and a constant of which x is the product."""
    for turned in made_by(x, "Transpose"):
        source, number = _unscaled(turned)
        return x if source == turned else op.Transpose(source, **settings(x)), number
    factors = [(a, scalar(b)) for a, b in either_way(x, "Mul")]
    if (operands := made_by(x, "Div")) and (divisor := scalar(operands[1])):
        factors.append((operands[0], 1 / divisor))
    return next(((a, float(number)) for a, number in factors if number and a.shape == x.shape), (x, 1.0))


def _padded(x: Tensor) -> tuple[Any, ...] | None:
    """What was padded to make x, on which single axis, and with how many zeros before and after."""
    inputs = made_by(x, "Pad") if is_private(x) else []
    if len(inputs) != 2 or inputs[1].const is None or settings(x).get("mode", "constant") != "constant":
        return None
    pads = inputs[1].const.reshape(2, -1)
    axes = np.flatnonzero(pads.any(0)).tolist()
    is_plain = len(axes) == 1 and pads.min() >= 0 and isinstance(x.shape[axes[0]], int)
    return (inputs[0], axes[0], *pads[:, axes[0]].tolist()) if is_plain else None


def _parts(x: Tensor, axis: int) -> list[Tensor]:
    parts = made_by(x, "Concat")
    return parts if parts and settings(x)["axis"] == axis else [x]
