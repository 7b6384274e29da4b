"""Drops what is computed twice or to no effect."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from graphport.ir import Array, Tensor, constant, dims, op, values
from graphport.ir.rewrite import Results, Rewriter, inputs_of, outputs_of, repeat, replay
from graphport.ir.tensor import emit
from graphport.maths.axes import is_known
from graphport.passes.patterns import (
    Patterns,
    copied_from,
    either_way,
    filling,
    is_private,
    numbers,
    op_of,
    parts_of,
    producer,
    producer_attributes,
    renamed,
    reversed_axis,
    scalar,
    source_of,
)

redundant = Patterns()

_PLAIN_ATTRIBUTES = {ir.AttributeType[name] for name in ("INT", "INTS", "FLOAT", "FLOATS", "STRING", "STRINGS")}
# Dropout may be random, and an Identity is there for its name or for its shape.
_NEVER_SHARED = {*values.RANDOM, "Dropout", "Identity"}


def sharing(rule: Rewriter) -> Rewriter:
    """`rule`, but a node that repeats an earlier one of its graph gets that one's results."""
    seen: dict[Hashable, Results] = {}

    def shared(node: ir.Node) -> Results | None:
        key = _identity_of(node)
        if key in seen:
            return seen[key]
        results = _inferred_constants(node) or rule(node)
        if key is not None:
            seen[key] = outputs_of(node) if results is None else results
        if isinstance(results, Tensor) and node.outputs[0].is_graph_output():
            return _as_output(results, node)
        return results

    return shared


def _as_output(x: Tensor, node: ir.Node) -> Tensor | None:
    """An inner tensor takes the output's name, where otherwise an Identity would carry it."""
    is_inner = op_of(x) not in (None, "Constant") and not x.value.is_graph_output()
    if is_inner and x.value.graph is node.graph:
        return renamed(x)
    return None if node.op_type == "Identity" else x


def _identity_of(node: ir.Node) -> Hashable | None:
    """What is equal for nodes that give the same results. Subgraphs and other domains may hide randomness."""
    if node.domain or node.op_type in _NEVER_SHARED:
        return None
    attributes = []
    for name, attribute in node.attributes.data.items():
        value = attribute.value
        if attribute.type == ir.AttributeType.TENSOR and value.size <= values.SMALL and not value.dtype.is_string():
            value = value.dtype, value.shape.numpy(), value.tobytes()
        elif attribute.type not in _PLAIN_ATTRIBUTES:
            return None
        attributes.append((name, repr(value)))
    outputs = [(bool(output.name), None if output.shape is None else output.shape.rank()) for output in node.outputs]
    return node.graph, node.op_type, *node.inputs, frozenset(attributes), *outputs


def _inferred_constants(node: ir.Node) -> list[Tensor] | None:
    if node.op_type == "Constant" or any(output.const_value is None for output in node.outputs):
        return None
    return [constant(np.asarray(values.known(output))) for output in node.outputs]


def chosen_branch(node: ir.Node) -> Results | None:
    """A rule that puts the branch in place of an If whose condition is known."""
    condition = inputs_of(node)[0].const if (node.domain, node.op_type) == ("", "If") else None
    if condition is None:
        return None
    return replay(node.attributes["then_branch" if condition.all() else "else_branch"].as_graph(), [])


@redundant.on("Identity")
def _identity(y: Tensor, x: Tensor) -> Tensor | None:
    return x if x.shape == y.shape or y.value.is_graph_output() else None


@redundant.on("Cast", "CastLike")
def _cast(y: Tensor, x: Tensor, like: Tensor | None = None) -> Tensor | None:
    if x.dtype == y.dtype:
        return x
    if not (values.is_plain(x.dtype) and values.is_plain(y.dtype)):
        return None
    source = source_of(x, "Cast")
    if source is not None and source.dtype.kind in ("b", x.dtype.kind) and np.can_cast(source.dtype, x.dtype):
        return source.astype(y.dtype)  # the first cast lost nothing
    return None if like is None else x.astype(y.dtype)


@redundant.on("Mul", "Div", "Pow")
def _by_one(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    if a.shape == y.shape and filling(b) == 1:
        return a
    if op_of(y) == "Mul" and b.shape == y.shape and filling(a) == 1:
        return b
    return None


@redundant.on("Add", "Sub")
def _by_zero(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """-0.0 + 0.0 is 0.0, so adding a float zero does something."""
    if a.shape != y.shape or filling(b) != 0:
        return None
    subtracts_plus_zero = op_of(y) == "Sub" and b.const is not None and not np.signbit(b.const).any()
    return a if y.dtype.kind in "iu" or subtracts_plus_zero else None


@redundant.on("Not", "Neg")
def _twice(y: Tensor, x: Tensor) -> Tensor | None:
    return source_of(x, producer(y).op_type)


@redundant.on("Slice")
def _reversed_twice(y: Tensor, x: Tensor, *_: Tensor | None) -> Tensor | None:
    axis = reversed_axis(y)
    return source_of(x, "Slice") if axis is not None and axis == reversed_axis(x) else None


@redundant.on("Gather")
def _only_row(y: Tensor, rows: Tensor, index: Tensor, *, axis: int = 0) -> Tensor | None:
    x, axes = parts_of(rows, 2, "Unsqueeze")
    takes_it_back = scalar(axes) == axis and not index.rank and scalar(index) in (0, -1)
    return x if takes_it_back else None


@redundant.on("Expand")
def _expand(y: Tensor, x: Tensor, shape: Tensor) -> Tensor | None:
    return x if x.shape == y.shape and is_known(shape) else None


@redundant.on("And")
def _and_true(y: Tensor, *_: Tensor) -> Tensor | None:
    for mask, other in either_way(y, "And"):
        shape = source_of(other, "ConstantOfShape")
        if shape is not None and filling(other):
            return mask.expand(shape)
    return None


@redundant.on("Add", "Div", "Mul", "Sub", "Where")
def _broadcast_anyway(y: Tensor, *operands: Tensor) -> Tensor | None:
    """An Expand is needless where the other operands have its sizes."""
    for index, operand in enumerate(operands):
        source, shape = parts_of(operand, 2, "Expand")
        if source is None or not is_known(shape):
            continue
        smaller = [*operands[:index], source, *operands[index + 1 :]]
        if dims.broadcast(*(x.shape for x in smaller)) == y.shape:
            return repeat(producer(y), smaller)[0]
    return None


@redundant.on("Tile")
def _tile(y: Tensor, x: Tensor, repeats: Tensor) -> Tensor | None:
    return x if filling(repeats) == 1 else None


@redundant.on("Pad")
def _pad(y: Tensor, x: Tensor, pads: Tensor, *_: Tensor | None) -> Tensor | None:
    return x if filling(pads) == 0 else None


@redundant.on("Concat", "Sum", "Max", "Min")
def _of_one(y: Tensor, *parts: Tensor) -> Tensor | None:
    return parts[0] if len(parts) == 1 else None


@redundant.on("Clip")
def _clipped_relu(y: Tensor, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor | None:
    source = source_of(x, "Relu")
    return op.Clip(source, low, high) if source is not None and scalar(low) == 0 and is_private(x) else None


@redundant.on("GRU", "LSTM", "RNN")
def _zero_start(y: Tensor, *operands: Tensor | None) -> Results | None:
    """A first state of zeros is the default, and need not be built."""
    inputs = list(operands)
    for position, start in enumerate(operands[5:7], 5):
        if start is not None and filling(copied_from(start)) == 0:
            inputs[position] = None
    return None if inputs == list(operands) else repeat(producer(y), inputs)


@redundant.on("Dropout")
def idle_dropout(y: Tensor, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None) -> Tensor | None:
    is_mask_read = any(map(values.is_used, producer(y).outputs[1:]))
    return None if is_mask_read or values.is_random(producer(y)) else x


@redundant.on("Reshape")
def _softmax_in_place(y: Tensor, rows: Tensor, shape: Tensor) -> Tensor | None:
    """Before opset 13, Softmax flattened its input, and ONNX's converter spells that out."""
    flat = source_of(rows, "Softmax", "LogSoftmax")
    x = source_of(flat, "Flatten")
    if flat is None or x is None or producer_attributes(rows).get("axis", -1) not in (-1, 1) or not is_private(rows):
        return None
    if x.shape != y.shape or x.shape[-1:] != flat.shape[-1:]:
        return None
    return emit(producer(rows).op_type, x)


@redundant.on("Slice")
def _one_slice(y: Tensor, x: Tensor, *_: Tensor | None) -> Tensor | None:
    """Two slices along different axes."""
    outer = _bounds(y)
    inner = _bounds(x) if is_private(x) else None
    if outer is None or inner is None or set(outer[2]) & set(inner[2]):
        return None
    return op.Slice(source_of(x, "Slice"), *np.concatenate([inner, outer], 1))


def _bounds(y: Tensor) -> Array | None:
    """The starts, ends, axes and steps of the Slice that gives `y`, as rows."""
    _, *given = parts_of(y, 5, "Slice")
    starts, ends, axes, steps = map(numbers, given)
    if starts is None or ends is None or axes is None or (steps is None and given[3] is not None):
        return None
    return np.array([starts, ends, axes % y.rank, np.ones_like(starts) if steps is None else steps], np.int64)
