"""What TensorFlow's CPU build can run, which is less than its op signatures allow."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.errors import Unsupported
from graphport.ir import values
from graphport.schemas.tensorflow.dtypes import VARIANT, dtype_name
from graphport.schemas.tensorflow.opdefs import OpDef

DType = np.dtype[Any]


def _dtypes(names: str) -> frozenset[DType]:
    return frozenset(map(np.dtype, names.split()))


_WIDE = _dtypes("float32 float64")
_FLOATS = _WIDE | _dtypes("float16 bfloat16")
_COMPLEX = _dtypes("complex64 complex128")
_INDICES = _dtypes("int32 int64")
_SIGNED = _INDICES | _dtypes("int8 int16")
_INTEGERS = _SIGNED | _dtypes("uint8 uint16 uint32 uint64")
_REAL = _FLOATS | _INTEGERS
_PLAIN = _REAL | _COMPLEX | _dtypes("bool object")

# The dtypes that `T` may have. Ops that add up many terms leave out the 16-bit floats, in which the CPU kernels would
# also keep the running total.
_TABLE = {
    "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Sin Sinh Tan Tanh": _FLOATS | _COMPLEX,
    "DivNoNan Exp Expm1 Log Log1p RealDiv Reciprocal Sigmoid Sqrt": _FLOATS | _COMPLEX,
    "Ceil Elu Erf Erfc Floor IsInf IsNan LeakyRelu Round Softplus Softsign": _FLOATS,
    "AddV2 Mul Square Sub": _REAL | _COMPLEX,
    "ArgMax ArgMin FloorMod Greater GreaterEqual Less LessEqual Max Maximum Min Minimum Relu Relu6 TopKV2": _REAL,
    "MaxPool TensorScatterMax TensorScatterMin": _REAL,
    "Abs": _FLOATS | _SIGNED,
    "Neg Pow Sign": _FLOATS | _SIGNED | _COMPLEX,
    "SquaredDifference": _FLOATS | _INDICES | _COMPLEX,
    "Mod": _INDICES,
    "Cumprod Cumsum Prod Sum TensorScatterAdd UnsortedSegmentProd": _WIDE | _INTEGERS | _COMPLEX,
    "Mean": _WIDE | _COMPLEX,
    "BatchMatMulV2 Einsum MatMul": _WIDE | _INDICES | _COMPLEX,
    "Conv2D Conv2DBackpropInput Conv3D Conv3DBackpropInputV2 DepthwiseConv2dNative LogSoftmax Softmax": _WIDE,
    "MatrixDeterminant": _WIDE | _COMPLEX,
    "AvgPool AvgPool3D FusedBatchNormV3 LRN MaxPool3D NonMaxSuppressionV3": _dtypes("float32"),
    "DepthToSpace Equal Fill OneHot ReverseSequence SelectV2 SpaceToDepth TensorScatterUpdate": _PLAIN,
    "MirrorPad Pad PadV2": _PLAIN,
    "Tile": _PLAIN - _dtypes("uint16"),
    "UniqueV2": _PLAIN - _COMPLEX,
    "AsString": _WIDE | _INTEGERS,
}
KERNELS = {op_type: dtypes for names, dtypes in _TABLE.items() for op_type in names.split()}

HIGHEST_RANKS = {"ArgMax": 7, "ArgMin": 7, "SelectV2": 8, "StridedSlice": 8, "Tile": 8}

# These give the same bits for uint64 as for int64.
_WRAPPING = frozenset({"BatchMatMulV2", "Einsum", "MatMul", "Neg", "SquaredDifference"})

_CARRIERS = {
    **dict.fromkeys((ir.DataType.INT4, ir.DataType.INT2), ir.DataType.INT8),
    **dict.fromkeys((ir.DataType.UINT4, ir.DataType.UINT2), ir.DataType.UINT8),
}


def carrier(kind: ir.DataType) -> DType:
    """The dtype that holds this type's values inside a TensorFlow graph: itself, unless TensorFlow lacks it."""
    dtype = _CARRIERS.get(kind, kind).numpy()
    is_known = dtype in _PLAIN or kind in (ir.DataType.FLOAT8E4M3FN, ir.DataType.FLOAT8E5M2)
    return dtype if is_known else np.dtype(np.float32)


def dtype_of(value: ir.Value) -> DType:
    """Sequences and optionals are variants."""
    if value.type is None:
        raise Unsupported(f"the type of {value.name!r} cannot be inferred")
    return carrier(value.type.dtype) if isinstance(value.type, ir.TensorType) else VARIANT


def runnable(op: OpDef, dtype: DType) -> DType:
    """`dtype` if the op has a kernel for it, or else a wider one that gives the same result."""
    available = KERNELS.get(op.name) or op.attrs["T"].allowed
    if available is None or dtype in available:
        return dtype
    wider: list[DType]
    if values.is_float(dtype):
        wider = [np.dtype(np.float32)] if dtype.itemsize < 4 else []
    else:
        wider = [np.dtype(name) for name in ("int32", "int64") if np.can_cast(dtype, name)]
        wider += [np.dtype(np.int64)] if dtype == np.uint64 and op.name in _WRAPPING else []
    for candidate in wider:
        if candidate in available:
            return candidate
    raise Unsupported(f"TensorFlow has no {op.name} for {dtype_name(dtype)} on the CPU")
