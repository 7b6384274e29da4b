"""Spells a graph the way that the native kernels run it fastest. Weights stay as they are."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphport.ir import Graph, Tensor, arange, concat, dims, op, values, vector
from graphport.ir.own import own
from graphport.ir.rewrite import Results, Rewriter, attributes_of, call, inputs_of
from graphport.ir.rules import RuleFunction
from graphport.maths import linalg, recurrent
from graphport.maths.normalization import beside_channels, instance_norm, scaled_by_channel, standardized
from graphport.passes.patterns import (
    Patterns,
    before,
    either_way,
    first_of,
    is_private,
    made_by,
    numbers,
    op_of,
    parts_of,
    producer,
    producer_attributes,
    scalar,
    source_of,
)
from graphport.passes.simplify import idle_dropout
from graphport.schemas.layers import CONVOLUTION_BP, dot_product_attention, resample_axis, scatter_add

_FUSED_LAYERS: dict[str, RuleFunction] = {
    "LSTM": recurrent.fused_lstm,
    "GRU": recurrent.fused_gru,
    "RNN": recurrent.fused_rnn,
}

_MOST_JOINED = 8
_USUAL_BATCH = 8
_USUAL_PIXELS = 256

_cheap_gradient = Patterns()
_fusible = Patterns()


def cheap_gradient_forms(graph: Graph) -> Rewriter:
    return first_of(_on_float32(graph, _cheap_gradient), _keeping_gates)


def fusible_forms(graph: Graph) -> Rewriter:
    """A rule that spells out the layers that are elementwise at heart, so that they fuse with their neighbors."""
    return first_of(_on_float32(graph, _fusible), _bias_sum_apart)


def _on_float32(graph: Graph, rule: Rewriter) -> Rewriter:
    """`rule`, for the nodes of the main graph that give one float32 tensor."""

    def limited(node: ir.Node) -> Results | None:
        has_one_result = not any(map(values.is_used, node.outputs[1:]))
        is_suited = node.graph is graph.model.graph and node.outputs[0].dtype == ir.DataType.FLOAT and has_one_result
        return rule(node) if is_suited else None

    return limited


def _before_softmax(x: Tensor) -> Tensor | None:
    """The input of the Softmax over the last axis that gives x to one reader, if there is one."""
    source = source_of(x, "Softmax")
    if source is None or not is_private(x) or producer_attributes(x).get("axis", -1) not in (-1, x.rank - 1):
        return None
    return source


# Forms whose gradients cost less


def _keeping_gates(node: ir.Node) -> Results | None:
    """onnxruntime's recurrent layers forget their gates, so the gradient would have to compute them again."""
    if node.domain or node.op_type not in _FUSED_LAYERS:
        return None
    return call(_FUSED_LAYERS[node.op_type], node)


@_cheap_gradient.on("MaxPool")
def _pool_first(y: Tensor, x: Tensor) -> Tensor | None:
    """Relu and a maximum commute, and after the pool there are fewer elements."""
    source = source_of(x, "Relu")
    return op.Relu(op.MaxPool(source, **producer_attributes(y))) if source is not None and is_private(x) else None


@_cheap_gradient.on("BatchNormalization")
def _scaled_filters(
    y: Tensor, x: Tensor, *parameters: Tensor, epsilon: float = 1e-5, training_mode: int = 0
) -> Tensor | None:
    """A norm with stored statistics may scale the filters before it, if they are trained anyway, and not each pixel."""
    image, w, b = parts_of(x, 3, "Conv")
    if w is None or training_mode or not is_private(x) or any(each.dtype != np.float32 for each in parameters):
        return None
    is_trained = before(w, "Transpose", "Reshape").value.is_graph_input()
    filter_size = dims.static_size(w.shape[1:])
    pixels = dims.static_size(x.shape[2:]) or _USUAL_PIXELS
    if not is_trained or filter_size is None or filter_size > _USUAL_BATCH * pixels // 2:
        return None
    scale, bias, mean, variance = parameters
    slope = scale * (1 / op.Sqrt(variance + epsilon))
    shift = bias + slope * (-mean if b is None else b - mean)
    return op.Conv(image, w * slope.unsqueeze(range(1, w.rank)), shift, **producer_attributes(x))


@_cheap_gradient.on("Resize")
def _axis_by_axis(
    y: Tensor,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
) -> Tensor | None:
    """Resizing the numbers 0, 1, 2... tells where each new pixel lies among the old ones, whatever the convention."""
    attributes = producer_attributes(y)
    mode = attributes.get("mode", "nearest")
    is_plain = (
        mode in ("nearest", "linear")
        and attributes.get("coordinate_transformation_mode") != "tf_crop_and_resize"
        and attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        and not attributes.get("antialias")
    )
    if not is_plain:
        return None
    is_scaled = sizes is None or sizes.shape == (0,)
    factors = numbers(scales) if is_scaled else None
    if is_scaled and factors is None:
        return None
    axes = [axis % x.rank for axis in attributes.pop("axes", range(x.rank))]
    resized = x
    for number, axis in reversed(list(enumerate(axes))):
        if x.shape[axis] == y.shape[axis] if factors is None else factors[number] == 1:
            continue
        old = x.dim(axis)
        ramp = arange(old).astype(np.float32)[None]
        # The row is doubled, or onnxruntime would simply copy one whose length happens to stay the same.
        if factors is None:
            assert sizes is not None
            places = op.Resize(ramp, None, None, vector(2, sizes[number]), **attributes)
        else:
            places = op.Resize(ramp, None, np.array([2, factors[number]], np.float32), **attributes)
        places = places[0].reshape(-1, 1).assume([y.shape[axis], 1])
        resized = resample_axis(resized, *_taps(places, old, mode), axis=axis)
    return None if resized is x else resized.assume(y.shape)


def _taps(places: Tensor, size: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """The pixels around each place in a column, and their weights."""
    if mode == "nearest":
        return places.astype(np.int64), places * 0 + 1
    below = op.Floor(places)
    pixels = op.Min(concat([below, op.Ceil(places)], 1).astype(np.int64), size - 1)
    return pixels, concat([1 - (places - below), places - below], 1)


@_cheap_gradient.on("MatMul")
def _attention(y: Tensor, weights: Tensor, v: Tensor) -> Tensor | None:
    logits = _before_softmax(weights)
    if logits is None or not is_private(logits):
        return None
    for scores, *bias in [(logits,), *either_way(logits, "Add")]:
        product, scale = _unscaled(scores)
        if op_of(product) != "MatMul" or not is_private(product) or product.shape != weights.shape:
            continue
        left, right = made_by(product, "MatMul")
        q, q_scale = _unscaled(left)
        k, k_scale = _unscaled(right)
        stacks = {x.shape[:-2] for x in (q, k, v, weights)}
        if len(stacks) == 1 and min(q.rank, k.rank, v.rank) > 1:
            fused = dot_product_attention(q, k.swapaxes(-1, -2), v, *bias, scale=scale * q_scale * k_scale)
            return fused.assume(y.shape)
    return None


def _unscaled(x: Tensor) -> tuple[Tensor, float]:
    """A tensor and a constant of which x is the product."""
    untransposed = source_of(x, "Transpose")
    if untransposed is not None:
        source, number = _unscaled(untransposed)
        return (x if source == untransposed else op.Transpose(source, **producer_attributes(x))), number
    factors = [(a, scalar(b)) for a, b in either_way(x, "Mul")]
    dividend, divisor = parts_of(x, 2, "Div")
    divisor = scalar(divisor)
    if divisor:
        factors.append((dividend, 1 / divisor))
    for source, factor in factors:
        if factor and source.shape == x.shape:
            return source, float(factor)
    return x, 1.0


# Forms that fuse


def _bias_sum_apart(node: ir.Node) -> Results | None:
    """The gradient of a convolution's bias is summed by the loop that makes g, if one does."""
    if own(node) not in CONVOLUTION_BP.values() or len(node.outputs) < 3 or not values.is_used(node.outputs[2]):
        return None
    *_, b, g = inputs_of(node)
    if g.dtype != np.float32 or op_of(g) not in ("Add", "Mul", "Where"):
        return None
    channels = g.rank - 1 if attributes_of(node)["data_format"].endswith("C") else 1
    total = g.sum([axis for axis in range(g.rank) if axis != channels])
    return None, None, total if b.rank == 1 else total.reshape(b.dims())


_fusible.on("Dropout")(idle_dropout)


@_fusible.on("Gemm")
def _gemm(y: Tensor, *_: Tensor | None) -> Tensor:
    return call(linalg.gemm, producer(y))


@_fusible.on("BatchNormalization")
def _batch_norm(
    y: Tensor, x: Tensor, *parameters: Tensor, epsilon: float = 1e-5, training_mode: int = 0
) -> Tensor | None:
    if x.rank < 2 or any(parameter.dtype != np.float32 for parameter in parameters):
        return None
    scale, bias, mean, variance = parameters
    if training_mode:
        return scaled_by_channel(standardized(x, beside_channels(x), epsilon)[0], scale, bias)
    slope = scale / op.Sqrt(variance + epsilon)
    return scaled_by_channel(x, slope, bias - mean * slope)


@_fusible.on("InstanceNormalization")
def _instance_norm(y: Tensor, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return instance_norm(x, scale, bias, epsilon=epsilon)


@_fusible.on("GlobalAveragePool")
def _global_average(y: Tensor, x: Tensor) -> Tensor:
    return x.mean(range(2, x.rank), keepdims=True)


@_fusible.on("ScatterND")
def _add_rows(y: Tensor, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor | None:
    return scatter_add(x, indices.squeeze(-1), updates) if reduction == "add" and indices.shape[-1] == 1 else None


@_fusible.on("ReduceSum")
def _one_sum(y: Tensor, x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1) -> Tensor | None:
    source, earlier_axes = parts_of(x, 2, "ReduceSum")
    if source is None or keepdims or producer_attributes(x).get("keepdims", 1) or not is_private(x):
        return None
    first = numbers(earlier_axes)
    second = numbers(axes)
    if first is None or second is None or not (first.size and second.size):
        return None
    gone = [axis % source.rank for axis in first.tolist()]
    left = [axis for axis in range(source.rank) if axis not in gone]
    return source.sum(sorted(gone + [left[axis] for axis in second.tolist()]))


class _Padding(NamedTuple):
    """Zeros along one axis."""

    source: Tensor
    axis: int
    before: int
    after: int

    @classmethod
    def of(cls, x: Tensor) -> _Padding | None:
        operands = made_by(x, "Pad")
        if len(operands) != 2 or len(producer(x).inputs) != 2 or not is_private(x):
            return None
        source, given = operands
        if given.const is None or producer_attributes(x).get("mode", "constant") != "constant":
            return None
        pads = given.const.reshape(2, -1)
        axes = np.flatnonzero(pads.any(0)).tolist()
        if len(axes) != 1 or pads.min() < 0 or not isinstance(x.shape[axes[0]], int):
            return None
        return cls(source, axes[0], *pads[:, axes[0]].tolist())

    def parts(self) -> list[Tensor]:
        joined = made_by(self.source, "Concat")
        return joined if joined and producer_attributes(self.source)["axis"] == self.axis else [self.source]


@_fusible.on("Add")
def _joined_pads(y: Tensor, *_: Tensor) -> Tensor | None:
    """The gradients of neighboring slices are each padded with zeros and then added. They may simply be joined."""
    terms = _terms(y)
    paddings = [padding for padding in map(_Padding.of, terms) if padding is not None]
    if len(paddings) < len(terms) or any(term.shape != y.shape for term in terms):
        return None
    paddings.sort(key=lambda padding: padding.before)
    for left, right in pairwise(paddings):
        if left.axis != right.axis or left.source.shape[left.axis] != right.before - left.before:
            return None
    axis = paddings[0].axis
    joined = concat([part for padding in paddings for part in padding.parts()], axis)
    pads = np.zeros((2, y.rank), np.int64)
    pads[:, axis] = paddings[0].before, paddings[-1].after
    return op.Pad(joined, pads.ravel()) if pads.any() else joined


def _terms(total: Tensor) -> list[Tensor]:
    """What some Adds sum up. A long chain is cut short, as each of its links is tried in turn."""
    terms = made_by(total, "Add")
    while len(terms) < _MOST_JOINED:
        partial_sum = next((term for term in terms if op_of(term) == "Add" and is_private(term)), None)
        if partial_sum is None:
            break
        terms = [term for term in terms if term is not partial_sum] + made_by(partial_sum, "Add")
    return terms
