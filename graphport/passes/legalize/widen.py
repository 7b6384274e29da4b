"""Runs an op in a wider type that onnxruntime has, where that gives the very same result."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from graphport.ir import Tensor, constant, values
from graphport.ir.rewrite import attributes_of, inputs_of, repeat
from graphport.ir.rules import op_set
from graphport.ir.signatures import Signature, signature
from graphport.passes.legalize.support import accepts, types_of

# Ops that only move or test elements, that also order them, and whose integer results wrap around.
_MOVING = op_set(
    "CenterCropPad Col2Im Compress Concat DepthToSpace Equal Expand Gather GatherElements GatherND NonZero OneHot Pad "
    "ReverseSequence ScatterElements ScatterND SpaceToDepth Split Tile Trilu Where"
)
_ORDERING = op_set(
    "ArgMax ArgMin Clip Greater GreaterOrEqual Hardmax Less LessOrEqual Max MaxPool Min ReduceMax ReduceMin TopK Unique"
)
_WRAPPING = op_set("Add BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CumProd CumSum Einsum Gemm MatMul Mul Neg Sub Sum")
_BY_VALUE = op_set("Abs Ceil Floor IsInf IsNaN Relu Round Sign")  # exact in any type that holds the input
_DIVIDING = op_set("Div Mod Pow Range")

_INTEGERS = [np.dtype(name) for name in ("uint8", "int32", "int64")]
_FLOATS = [np.dtype(name) for name in ("float32", "float64")]


def widen(node: ir.Node, opset: int) -> list[Tensor] | None:
    found = signature(node.op_type, opset)
    if found is None or next(values.subgraphs(node), None):
        return None
    types = types_of(node, opset)
    for variable, narrow in sorted(types):
        positions = _positions_of(variable, node, found)
        others = types - {(variable, narrow)}
        for wider in _exact_stand_ins(node, narrow.numpy()) if positions else ():
            if accepts(node.op_type, opset, others | {(variable, values.data_type(wider))}):
                return _in_type(node, found, variable, narrow.numpy(), wider)
    return None


def _positions_of(variable: str, node: ir.Node, found: Signature) -> list[int]:
    """The inputs whose type is this one of the schema's variables."""
    given = enumerate(node.inputs[: found.schema.max_input])
    return [position for position, value in given if value is not None and found.input_variable(position) == variable]


def _in_type(node: ir.Node, found: Signature, variable: str, narrow: np.dtype, wider: np.dtype) -> list[Tensor]:
    def reordered(x: Tensor) -> Tensor:
        """Shifting by 2⁶³ puts uint64 in int64's order, and back."""
        if narrow == np.uint64 and node.op_type in _ORDERING:
            return x ^ constant(np.iinfo(np.int64).min)
        return x

    inputs = inputs_of(node)
    for position in _positions_of(variable, node, found):
        inputs[position] = reordered(inputs[position].astype(wider))
    results = repeat(node, inputs)
    for position, y in enumerate(results):
        if found.output_variable(position) == variable:
            results[position] = reordered(y).astype(narrow)
    return results


def _exact_stand_ins(node: ir.Node, dtype: np.dtype) -> list[np.dtype]:
    op_type = node.op_type
    floats = [wider for wider in _FLOATS if wider.itemsize > dtype.itemsize]
    if values.is_float(dtype):
        return [] if op_type == "BitCast" else floats
    if dtype.kind in "cO":
        return []
    reduction = attributes_of(node).get("reduction")
    if dtype == np.uint64 and op_type in _MOVING | _ORDERING | _WRAPPING:
        return [] if reduction in ("max", "min") else [np.dtype(np.int64)]
    integers = [wider for wider in _INTEGERS if wider != dtype and np.can_cast(dtype, wider)]
    accumulates = reduction in ("add", "mul") or op_type == "Col2Im"
    if op_type in _WRAPPING | _DIVIDING or accumulates:
        return integers
    if op_type in _MOVING | _ORDERING | _BY_VALUE:
        return integers + floats
    return []
