"""Proves that integers are not negative, which spares indices their checks and divisions their corrections."""

from __future__ import annotations

import onnx_ir as ir

from graphport.ir import Dim, Tensor
from graphport.ir.own import DOMAIN
from graphport.ir.rules import op_set
from graphport.ir.shapes import COPYING

_NEVER_NEGATIVE = "never_negative"  # in a value's `meta`

_COUNTING = op_set("Abs ArgMax ArgMin NonMaxSuppression NonZero Shape Size")
_INDEXING = op_set("TopK Unique")  # all outputs but the first
_SIGNED_AS_THE_FIRST = COPYING | op_set("ReduceProd ReduceSum check")
_SIGNED_AS_ALL = op_set("Add Cast Concat CumSum Div Min Mul Sum")


def is_never_negative(x: Tensor, depth: int = 10) -> bool:
    """Whether constants, or the ops that make these integers, rule out a negative one. Overflow is not considered."""
    if x.dtype.kind in "bu":
        return True
    if x.dtype.kind != "i":
        return False
    if x.known is not None:
        return bool((x.known >= 0).all())
    if x.items is not None and all(map(_is_size, x.items.flat)):
        return True
    if depth == 0:
        return False
    if x.value.meta.get(_NEVER_NEGATIVE):
        return True
    node = x.value.producer()
    if node is None or node.domain not in ("", DOMAIN):
        return False
    if node.op_type in _COUNTING or (node.op_type in _INDEXING and x.value is not node.outputs[0]):
        return True
    operands = [Tensor(value) for value in node.inputs if value is not None]
    if node.op_type == "Max":
        return any(is_never_negative(operand, depth - 1) for operand in operands)
    deciding = _deciding(node, operands)
    return bool(deciding) and all(is_never_negative(operand, depth - 1) for operand in deciding)


def assume_never_negative(x: Tensor) -> Tensor:
    """Record what the caller knows of these integers, beyond what their ops show."""
    x.value.meta[_NEVER_NEGATIVE] = True
    return x


def _deciding(node: ir.Node, operands: list[Tensor]) -> list[Tensor]:
    """The operands of which one must be negative for the result to be. Empty if the op gives no such promise."""
    if node.op_type == "Mod" and not node.attributes.get_int("fmod"):
        return operands[1:]  # the result has the divisor's sign
    if node.op_type == "Where":
        return operands[1:]
    if node.op_type == "Range":
        return operands[::2]  # the start and the step
    if node.op_type in _SIGNED_AS_THE_FIRST:
        return operands[:1]
    return operands if node.op_type in _SIGNED_AS_ALL else []


def _is_size(item: Dim | None) -> bool:
    return isinstance(item, str) or (item is not None and item >= 0)
