"""Runs an op in a wider type that onnxruntime has, where that gives the very same result."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.ir import Tensor, constant, values
from graphport.ir.rewrite import attributes_of, inputs_of, repeat
from graphport.ir.rules import op_set
from graphport.ir.signatures import signature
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
    types = types_of(node, opset)
    if found is None or next(values.subgraphs(node), None):
        return None
    for variable, kind in sorted(types):
        for wider in _exact_stand_ins(node, kind.numpy()):
            if accepts(node.op_type, opset, (types - {(variable, kind)}) | {(variable, values.data_type(wider))}):
                inputs = inputs_of(node)
                chosen = [
                    x is not None and i < found.schema.max_input and found.input_variable(i) == variable
                    for i, x in enumerate(inputs)
                ]
                if not any(chosen):
                    break
                # Shifting by 2⁶³ puts uint64 in int64's order.
                shift = kind == ir.DataType.UINT64 and node.op_type in _ORDERING
                results = repeat(node, [_shifted(x.astype(wider), shift) if c else x for x, c in zip(inputs, chosen)])
                return [
                    _shifted(y, shift).astype(kind.numpy()) if found.output_variable(i) == variable else y
                    for i, y in enumerate(results)
                ]
    return None


def _exact_stand_ins(node: ir.Node, dtype: np.dtype[Any]) -> list[np.dtype[Any]]:
    op_type = node.op_type
    if values.is_float(dtype):
        return [wider for wider in _FLOATS if wider.itemsize > dtype.itemsize and op_type != "BitCast"]
    if dtype.kind in "cO":
        return []
    accumulates = attributes_of(node).get("reduction") in ("add", "mul") or op_type == "Col2Im"
    integers = [wider for wider in _INTEGERS if wider != dtype and np.can_cast(dtype, wider)]
    if dtype == np.uint64 and op_type in _MOVING | _ORDERING | _WRAPPING:
        return [np.dtype("int64")] if attributes_of(node).get("reduction") not in ("max", "min") else []
    if op_type in _WRAPPING | _DIVIDING or accumulates:
        return integers
    if op_type in _MOVING | _ORDERING | _BY_VALUE:
        return integers + [wider for wider in _FLOATS if wider.itemsize > dtype.itemsize]
    return []


def _shifted(x: Tensor, shift: bool) -> Tensor:
    return x ^ constant(np.iinfo(np.int64).min) if shift else x
