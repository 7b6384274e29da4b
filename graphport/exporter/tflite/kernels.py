"""The types that LiteRT's kernels take, and how a standard node is brought within them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from graphport.errors import Unsupported
from graphport.exporter.dtypes import DType, dtype_set, stand_in
from graphport.exporter.tflite import ranks, sizes
from graphport.exporter.tflite.ops import carrier, lite
from graphport.exporter.tflite.retyping import MOVING, ORDERING, data_inputs, in_other_type
from graphport.ir import Tensor, constant, values
from graphport.ir.rewrite import Results, inputs_of
from graphport.ir.rules import op_set

_FLOAT = dtype_set("float32")
_NUMBERS = dtype_set("float32 int32 int64")
_PLAIN = _NUMBERS | dtype_set("bool")
_WITH_BYTES = _PLAIN | dtype_set("int8 uint8")

# By standard op, the dtypes that its data may have. To the arithmetic kernels, small integers are quantized numbers.
_TABLE = {
    "Acos Asin Atan Ceil Cos Elu Exp Floor Gelu HardSwish IsNaN LeakyRelu Log LogSoftmax Reciprocal": _FLOAT,
    "Round Sigmoid Sin Softmax Sqrt Tanh": _FLOAT,
    "Abs Add BitwiseNot Clip CumSum Div Greater GreaterOrEqual Less LessOrEqual MatMul Max Min Mod Mul": _NUMBERS,
    "Neg Pow PRelu ArgMax ArgMin ReduceMean ReduceProd ReduceSum Relu ScatterND Sign Split Sub TopK Pad": _NUMBERS,
    "Concat Equal Expand ReduceMax ReduceMin Tile Where": _PLAIN,
    "Gather Slice Transpose": _WITH_BYTES,
    "BitShift BitwiseAnd BitwiseOr BitwiseXor": dtype_set("int32"),
}
_KERNELS = {op_type: dtypes for names, dtypes in _TABLE.items() for op_type in names.split()}

_BITWISE = op_set("BitwiseAnd BitwiseOr BitwiseXor")
_WRAPPING = _BITWISE | op_set("Add BitwiseNot CumSum Equal MatMul Mul Neg ReduceProd ReduceSum Sub")


def refuse_strings(node: ir.Node) -> None:
    if any(value is not None and value.dtype == ir.DataType.STRING for value in (*node.inputs, *node.outputs)):
        raise Unsupported("LiteRT does not compute with strings; --inputs and --outputs can cut them off")


def within_limits(node: ir.Node) -> Results | None:
    """The node's results by way of nodes that LiteRT has kernels for. None if it is one of those."""
    if node.domain or any(values.subgraphs(node)):
        return None
    return sizes.narrowed(node) or _widened(node) or ranks.with_fewer_axes(node)


def _widened(node: ir.Node) -> list[Tensor] | None:
    available = _KERNELS.get(node.op_type)
    if available is None:
        return None
    positions = data_inputs(node)
    dtype: DType = inputs_of(node)[positions[0]].dtype
    if carrier(values.data_type(dtype)) in available:
        return None
    needs_only_bits = node.op_type in MOVING or (dtype == np.uint64 and node.op_type in _WRAPPING)
    if dtype.itemsize == 8 and needs_only_bits and np.dtype(np.int64) in available:
        return in_other_type(node, positions, lambda x: same_bits(x, np.int64), lambda y: same_bits(y, dtype))
    if dtype.itemsize == 8 and node.op_type in _BITWISE:
        return in_other_type(node, positions, _as_halves, lambda y: _from_halves(y, dtype))
    if dtype == np.uint64 and node.op_type in ORDERING:
        return in_other_type(node, positions, _as_ordered_int64, _from_ordered_int64)
    wider = stand_in(dtype, available, ignores_sign=node.op_type in _WRAPPING)
    if node.op_type == "BitShift" and dtype.itemsize <= 4:
        return None  # its rule knows the widths
    if wider is None:
        advice = " --float32 would convert it, with less precision." if dtype == np.float64 else ""
        raise Unsupported(f"LiteRT has no {node.op_type} for {values.dtype_name(dtype)}.{advice}")
    return in_other_type(node, positions, lambda x: x.astype(wider), lambda y: y.astype(dtype))


def _as_halves(x: Tensor) -> Tensor:
    """64 bits as two int32 along a further axis."""
    if x.known is not None:
        return constant(np.ascontiguousarray(x.known[..., None]).view(np.int32))
    halves: Tensor = lite.BITCAST(x, dtype=np.int32)
    return halves.assume([*x.shape, 2])


def _from_halves(halves: Tensor, dtype: DType) -> Tensor:
    whole: Tensor = lite.BITCAST(halves, dtype=dtype)
    return whole.assume(halves.shape[:-1])


def _as_ordered_int64(x: Tensor) -> Tensor:
    """Less 2⁶³, which keeps uint64's order."""
    return same_bits(x, np.int64) + np.iinfo(np.int64).min


def _from_ordered_int64(y: Tensor) -> Tensor:
    return same_bits(y + np.iinfo(np.int64).min, np.uint64)


def same_bits(x: Tensor, dtype: DTypeLike) -> Tensor:
    """As another type of the same width."""
    if x.known is not None:
        return constant(x.known.view(dtype))
    result: Tensor = lite.BITCAST(x, dtype=dtype)
    return result.assume(x.known_shape)
