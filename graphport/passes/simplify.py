"""Drops what is computed twice or to no effect."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.ir import Tensor, constant, dims, op, values
from graphport.ir.rewrite import Results, Rule, outputs_of, repeat
from graphport.passes.patterns import (
    Rules,
    either_way,
    filling,
    is_private,
    made_by,
    op_of,
    parts_of,
    producer,
    renamed,
    reversed_axis,
    scalar,
)

redundant = Rules()


def sharing(rule: Rule) -> Rule:
    """`rule`, but a node that repeats an earlier one of its graph gets that one's results."""
    seen: dict[Hashable, Results] = {}

    def shared(node: ir.Node) -> Results | None:
        key = _identity_of(node)
        if key in seen:
            return seen[key]
        results = _constants(node) or rule(node)
        if key is not None:
            seen[key] = outputs_of(node) if results is None else results
        if isinstance(results, Tensor) and node.outputs[0].is_graph_output():
            return _as_output(results, node)
        return results

    return shared


def _as_output(x: Tensor, node: ir.Node) -> Tensor | None:
    """An inner tensor takes the output's name, where otherwise an Identity would carry it."""
    if op_of(x) not in (None, "Constant") and not x.value.is_graph_output() and x.value.graph is node.graph:
        return renamed(x)
    return None if node.op_type == "Identity" else x


def _identity_of(node: ir.Node) -> Hashable | None:
    # Subgraphs and other domains may hide randomness; an Identity is there for its name or for its shape.
    if node.domain or node.op_type in (*values.RANDOM, "Dropout", "Identity"):
        return None
    given = []
    for name, attribute in node.attributes.data.items():
        value = attribute.value
        if (
            attribute.type == ir.AttributeType.TENSOR
            and value.size <= values.SMALL
            and value.dtype.is_string() is False
        ):
            value = value.dtype, value.shape.numpy(), value.tobytes()
        elif attribute.type.name not in ("INT", "INTS", "FLOAT", "FLOATS", "STRING", "STRINGS"):
            return None
        given.append((name, repr(value)))
    outputs = [(bool(output.name), None if output.shape is None else output.shape.rank()) for output in node.outputs]
    return node.graph, node.op_type, *node.inputs, frozenset(given), *outputs


def _constants(node: ir.Node) -> list[Tensor] | None:
    """The results of a node of which analysis found them out."""
    if node.op_type == "Constant" or any(output.const_value is None for output in node.outputs):
        return None
    return [constant(values.known(output)) for output in node.outputs]


@redundant.on("Identity")
def _identity(y: Tensor, x: Tensor) -> Tensor | None:
    return x if x.shape == y.shape or y.value.is_graph_output() else None


@redundant.on("Cast", "CastLike")
def _cast(y: Tensor, x: Tensor, like: Tensor | None = None) -> Tensor | None:
    if x.dtype == y.dtype:
        return x
    if not (values.is_plain(x.dtype) and values.is_plain(y.dtype)):
        return None
    for source in made_by(x, "Cast"):
        if source.dtype.kind in ("b", x.dtype.kind) and np.can_cast(source.dtype, x.dtype):
            return source.astype(y.dtype)
    return None if like is None else x.astype(y.dtype)


@redundant.on("Mul", "Div", "Pow")
def _by_one(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    for x, factor in [(a, b), (b, a)][: 2 if op_of(y) == "Mul" else 1]:
        if x.shape == y.shape and filling(factor) == 1:
            return x
    return None


@redundant.on("Add", "Sub")
def _by_zero(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    """-0.0 + 0.0 is 0.0, so adding a float zero does something."""
    is_subtracted = op_of(y) == "Sub" and b.value.const_value is not None
    is_neutral = filling(b) == 0 and (y.dtype.kind in "iu" or (is_subtracted and not np.signbit(b.const).any()))  # type: ignore[arg-type]
    return a if is_neutral and a.shape == y.shape else None


@redundant.on("Not", "Neg")
def _twice(y: Tensor, x: Tensor) -> Tensor | None:
    return next(iter(made_by(x, str(op_of(y)))), None)


@redundant.on("Slice")
def _reversed_twice(y: Tensor, x: Tensor, *_: Tensor | None) -> Tensor | None:
    axis = reversed_axis(y)
    return made_by(x, "Slice")[0] if axis is not None and axis == reversed_axis(x) else None


@redundant.on("Gather")
def _only_row(y: Tensor, rows: Tensor, index: Tensor, *, axis: int = 0) -> Tensor | None:
    x, axes = parts_of(rows, 2, "Unsqueeze")
    return x if x is not None and scalar(axes) == axis and not index.rank and scalar(index) in (0, -1) else None


@redundant.on("Expand")
def _expand(y: Tensor, x: Tensor, shape: Tensor) -> Tensor | None:
    return x if x.shape == y.shape and shape.items is not None and None not in shape.items else None


@redundant.on("And")
def _and_true(y: Tensor, *_: Tensor) -> Tensor | None:
    for mask, other in either_way(y, "And"):
        if made_by(other, "ConstantOfShape") and filling(other):
            return mask.expand(*made_by(other, "ConstantOfShape"))
    return None


@redundant.on("Add", "Div", "Mul", "Sub", "Where")
def _broadcast_anyway(y: Tensor, *operands: Tensor) -> Tensor | None:
    """An Expand is needless where the other operands have its sizes."""
    for index, operand in enumerate(operands):
        source, shape = parts_of(operand, 2, "Expand")
        if source is not None and shape.items is not None and None not in shape.items:
            fewer = [*operands[:index], source, *operands[index + 1 :]]
            if dims.broadcast(*(x.shape for x in fewer)) == y.shape:
                return repeat(producer(y), fewer)[0]
    return None


@redundant.on("Tile")
def _tile(y: Tensor, x: Tensor, repeats: Tensor) -> Tensor | None:
    return x if filling(repeats) == 1 else None


@redundant.on("Pad")
def _pad(y: Tensor, x: Tensor, pads: Tensor, *_: Any) -> Tensor | None:
    return x if filling(pads) == 0 else None


@redundant.on("Concat", "Sum", "Max", "Min")
def _of_one(y: Tensor, *parts: Tensor) -> Tensor | None:
    return parts[0] if len(parts) == 1 else None


@redundant.on("Clip")
def _clipped_relu(y: Tensor, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor | None:
    inner = made_by(x, "Relu")
    return op.Clip(inner[0], low, high) if inner and scalar(low) == 0 and is_private(x) else None
