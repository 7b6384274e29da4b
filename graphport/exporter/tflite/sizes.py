"""Arithmetic on sizes, in int32. LiteRT knows its results ahead of a run, unless a CAST lies on the way to them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from graphport.exporter.tflite.ops import narrow_source
from graphport.exporter.tflite.retyping import MOVING, ORDERING, data_inputs, in_other_type
from graphport.ir import Tensor, constant
from graphport.ir.rewrite import attributes_of, inputs_of
from graphport.ir.rules import op_set
from graphport.maths.signs import is_never_negative
from graphport.passes.decompose.facts import gives_size

# These give no integer that lies beyond their inputs' range.
_CONTAINED = MOVING | ORDERING | op_set("Equal Range Reshape Squeeze Unsqueeze")
_ARITHMETIC = op_set("Abs Add Div Mod Mul Neg ReduceProd ReduceSum Sub")
_SHAPE_INPUTS = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1}
_ON_THE_WAY = op_set("Concat Mul Reshape Squeeze Unsqueeze Where")
_REACH = 6  # nodes


def narrowed(node: ir.Node) -> list[Tensor] | None:
    """The results of a node on int64, if its inputs come from int32 and its results are seen to fit."""
    is_contained = node.op_type in _CONTAINED or attributes_of(node).get("reduction") in ("none", "min", "max")
    if not is_contained and node.op_type not in _ARITHMETIC:
        return None
    positions = data_inputs(node)
    data = [inputs_of(node)[index] for index in positions]
    if data[0].dtype != np.int64 or any(_as_narrow(x) is None for x in data):
        return None
    is_division = node.op_type in ("Div", "Mod") and is_never_negative(data[1])
    if not (is_contained or is_division or gives_size(node) or _becomes_a_size(node, _REACH)):
        return None
    return in_other_type(node, positions, _narrow, lambda y: y.astype(np.int64))


def _becomes_a_size(node: ir.Node, depth: int) -> bool:
    """Whether the result, or a multiple of it, goes into the shape of a tensor. Those fit in 32 bits."""
    for reader, index in node.outputs[0].uses():
        if _SHAPE_INPUTS.get(reader.op_type) == index:
            return True
        if depth and reader.op_type in _ON_THE_WAY and _becomes_a_size(reader, depth - 1):
            return True
    return False


def _narrow(x: Tensor) -> Tensor:
    narrow = _as_narrow(x)
    assert narrow is not None
    return narrow


def _as_narrow(x: Tensor) -> Tensor | None:
    if x.const is None:
        return narrow_source(x)
    narrow = x.const.astype(np.int32)
    return constant(narrow) if np.array_equal(narrow, x.const) else None
