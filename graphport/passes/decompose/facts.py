"""What is known of a graph's integers, kept on the values so that it outlives the nodes that show it."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from graphport.ir import Tensor, values
from graphport.ir.rules import op_set
from graphport.ir.shapes import COPYING
from graphport.maths.signs import assume_never_negative, is_never_negative

_MULTIPLE = "multiple_of_an_axis"  # in a value's `meta`: at most so many times the length of an axis
_LARGEST_MULTIPLE = 8
_LARGEST_TERM = 2**24

_NOT_GROWING = op_set("Abs Cast Clip Concat Div Max Min Mod Neg Range")


def pass_on_facts(node: ir.Node, old: ir.Value, new: ir.Value) -> None:
    """Tell `new`, which is about to replace the node's output `old`, what is known of that."""
    if new.const_value is not None or old.dtype not in (ir.DataType.INT32, ir.DataType.INT64):
        return
    if values.tracked_items(new) is None:
        values.track_items(new, values.tracked_items(old))
    if is_never_negative(Tensor(old)):
        assume_never_negative(Tensor(new))
    multiple = min(_multiple_in(old), _multiple_from(node))
    if multiple <= _LARGEST_MULTIPLE:
        new.meta[_MULTIPLE] = multiple


def is_size(x: Tensor) -> bool:
    """Whether `x` is no more than a few times the length of an axis, and so fits in 32 bits."""
    return _multiple_in(x.value) <= _LARGEST_MULTIPLE


def gives_size(node: ir.Node) -> bool:
    """The same for a node's result."""
    return _multiple_from(node) <= _LARGEST_MULTIPLE


def _multiple_in(value: ir.Value) -> float:
    if _magnitude(value) < _LARGEST_TERM:
        return 1
    multiple: float = value.meta.get(_MULTIPLE, math.inf)
    return multiple


def _multiple_from(node: ir.Node) -> float:
    operands = [value for value in node.inputs if value is not None]
    if node.op_type == "Shape":
        return 1
    if node.op_type in COPYING:
        return _multiple_in(operands[0])
    if node.op_type in _NOT_GROWING:
        return max(map(_multiple_in, operands))
    if node.op_type in ("Add", "Sub"):
        return sum(map(_multiple_in, operands))
    if node.op_type == "Mul":
        a, b = operands
        return min(_multiple_in(a) * _magnitude(b), _multiple_in(b) * _magnitude(a))
    return math.inf


def _magnitude(value: ir.Value) -> float:
    """A bound on constant integers, which is at least 1."""
    array = values.const(value)
    if array is None or array.dtype.kind not in "iu":
        return math.inf
    return float(np.abs(array.astype(np.float64)).max(initial=1))
