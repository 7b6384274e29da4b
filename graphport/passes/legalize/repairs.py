"""Nodes that onnxruntime accepts and then gets wrong, for their operands: how to tell each, and what to use instead."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.ir import Tensor, arange, op, values
from graphport.ir.rewrite import attributes_of
from graphport.maths.normalization import training_batch_norm

Repair = Callable[..., Any]

_REPAIRS: dict[str, tuple[Callable[[ir.Node], bool], Repair]] = {}


def repair_of(node: ir.Node) -> Repair | None:
    """The rule that replaces the node, if it needs one."""
    found = None if node.domain else _REPAIRS.get(node.op_type)
    return found[1] if found and found[0](node) else None


def _repair(op_type: str, when: Callable[[ir.Node], bool]) -> Callable[[Repair], Repair]:
    return lambda rule: _REPAIRS.setdefault(op_type, (when, rule))[1]


def _known(value: ir.Value | None, most: int) -> Any:
    is_small = value is not None and value.const_value is not None and value.const_value.size <= most
    return values.known(value) if value is not None and is_small else None


def _reduces(node: ir.Node) -> bool:
    return bool(attributes_of(node).get("reduction", "none") != "none")


@_repair("ScatterND", _reduces)
def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str) -> Tensor:
    """Its threads race where indices repeat."""
    depth = indices.dim(-1)
    count = indices.dims(0, -1).prod()
    outer = x.dims()[:depth]
    width = x.dims()[depth:].prod()
    rows = indices if depth.const == 1 else op.GatherND(arange(outer.prod()).reshape(outer), indices)
    rows = rows.reshape(count, 1).expand(count, width)
    updates = updates.reshape(count, width)
    return op.ScatterElements(x.reshape(outer.prod(), width), rows, updates, reduction=reduction).reshape(x.dims())


def _reduces_halves(node: ir.Node) -> bool:
    return _reduces(node) and node.outputs[0].dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


@_repair("ScatterElements", _reduces_halves)
def _scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, **attributes: Any) -> Tensor:
    """It finds out only as it runs that it cannot."""
    return op.ScatterElements(x.astype(np.float32), indices, updates.astype(np.float32), **attributes).astype(x.dtype)


def _gathers_rows_of_strings(node: ir.Node) -> bool:
    x: Any = node.inputs[0]
    if x.dtype != ir.DataType.STRING:
        return False
    axis = attributes_of(node).get("axis", 0)
    shape = values.shape_of(x)
    return axis != -1 and (shape is None or axis != len(shape) - 1)


@_repair("Gather", _gathers_rows_of_strings)
def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    """It copies only the first string of each row."""
    positions = op.Gather(arange(x.size()).reshape(x.dims()), indices, axis=axis)
    return op.Gather(x.reshape(x.size()), positions, axis=-1)


def _expands_to_nothing(node: ir.Node) -> bool:
    shape = _known(node.inputs[1], values.SMALL)
    return shape is not None and not shape.all()


@_repair("Expand", _expands_to_nothing)
def _expand(x: Tensor, shape: Tensor) -> Tensor:
    """Its optimizer takes going from one element to none for no change."""
    sizes: Any = shape.known
    empty = np.flatnonzero(sizes == 0) - sizes.size
    return op.Slice(op.Expand(x, np.maximum(sizes, 1)), empty * 0, empty * 0, empty)


def _spreads_int8(node: ir.Node) -> bool:
    x: Any = node.inputs[0]
    if x.dtype != ir.DataType.INT8 or x.const_value is not None or _known(node.inputs[1], 1) is None:
        return False
    movers = ("MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
    moved = [user.outputs[0] for user in node.outputs[0].consumers() if user.op_type in movers]
    is_bare = any({user.op_type for user in value.consumers()} != {"QuantizeLinear"} for value in moved)
    return is_bare and node.graph is not None and node.graph.opset_imports.get("", 21) >= 21


@_repair("DequantizeLinear", _spreads_int8)
def _dequantize(x: Tensor, scale: Tensor, zero: Tensor | None = None, *, output_dtype: int = 0) -> Tensor:
    """Its optimizer quantizes again after a Transpose or the like, and from opset 21 on gives that node two types."""
    steps = x.astype(np.float32) if zero is None else x.astype(np.float32) - zero.astype(np.float32).reshape(())
    dtype = ir.DataType(output_dtype).numpy() if output_dtype else scale.dtype
    return (steps * scale.astype(np.float32).reshape(())).astype(dtype)


# It writes the new statistics over the old, even where those are the caller's arrays.
_repair("BatchNormalization", lambda node: bool(attributes_of(node).get("training_mode")))(training_batch_norm)


def _has_nearly(neutral: int) -> Callable[[ir.Node], bool]:
    """Its optimizer drops an operand that is neutral once rounded to float32: x + 1e-50, or x · (1 + 1e-10)."""

    def is_nearly_neutral(value: ir.Value | None) -> bool:
        number = _known(value, 1) if value is not None and value.dtype == ir.DataType.DOUBLE else None
        return (
            number is not None and number.size == 1 and 0 < abs(number.item() - neutral) < (1e-7 if neutral else 1e-44)
        )

    return lambda node: (
        any(map(is_nearly_neutral, node.inputs)) and any(v and v.const_value is None for v in node.inputs)
    )


_repair("Add", _has_nearly(0))(lambda a, b: op.Sum(a, b))
_repair("Sub", _has_nearly(0))(lambda a, b: op.Sum(a, -b))
_repair("Mul", _has_nearly(1))(lambda a, b: -(-a * b) if a.known is not None else -(a * -b))
_repair("Div", _has_nearly(1))(lambda a, b: -(-a / b) if a.known is not None else -(a / -b))
