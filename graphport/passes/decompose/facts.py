"""What is known of a graph's integers, kept on the values so that it outlives the nodes that show it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from graphport.ir import Tensor, values
from graphport.ir.rules import op_set
from graphport.maths.checks import assume_never_negative, is_never_negative

_SIZE = "is_size"  # in a value's `meta`
_LARGEST_FACTOR = 2**12
_LARGEST_TERM = 2**24

_MOVING = op_set("Expand Gather Identity Reshape Slice Split Squeeze Transpose Unsqueeze")
_ADDING = op_set("Abs Add Cast Clip Concat Div Max Min Mod Neg Range Sub")


def pass_on_facts(node: ir.Node, old: ir.Value, new: ir.Value) -> None:
    """Tell `new`, which is about to replace the node's output `old`, what is known of that."""
    if new.const_value is not None or old.dtype not in (ir.DataType.INT32, ir.DataType.INT64):
        return
    if "items" in old.meta:
        new.meta.setdefault("items", old.meta["items"])
    if is_never_negative(Tensor(old)):
        assume_never_negative(Tensor(new))
    if old.meta.get(_SIZE) or _gives_sizes(node):
        new.meta[_SIZE] = True


def is_size(x: Tensor) -> bool:
    """Whether `x` is worked out from the lengths of axes, none multiplied by another, and so fits in 32 bits."""
    return bool(x.value.meta.get(_SIZE)) or _is_below(x.value, _LARGEST_TERM)


def _gives_sizes(node: ir.Node) -> bool:
    operands = [value for value in node.inputs if value is not None]
    if node.op_type == "Mul" and not any(_is_below(value, _LARGEST_FACTOR) for value in operands):
        return False
    if node.op_type in _MOVING:
        return is_size(Tensor(operands[0]))
    if node.op_type in _ADDING or node.op_type == "Mul":
        return all(is_size(Tensor(value)) for value in operands)
    return node.op_type == "Shape"


def _is_below(value: ir.Value, limit: int) -> bool:
    array = values.const(value)
    return array is not None and array.dtype.kind in "iu" and bool((np.abs(array.astype(np.float64)) < limit).all())
