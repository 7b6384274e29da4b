"""What TensorFlow's CPU build can run, which is less than its op signatures allow."""

from __future__ import annotations

import onnx_ir as ir

from graphport.errors import Unsupported
from graphport.exporter.dtypes import DType, carrier_among, dtype_set, stand_in
from graphport.ir.rules import op_set
from graphport.schemas.tensorflow.dtypes import VARIANT, dtype_name
from graphport.schemas.tensorflow.opdefs import OpDef

_WIDE = dtype_set("float32 float64")
_FLOATS = _WIDE | dtype_set("float16 bfloat16")
_COMPLEX = dtype_set("complex64 complex128")
_INDICES = dtype_set("int32 int64")
_SIGNED = _INDICES | dtype_set("int8 int16")
_INTEGERS = _SIGNED | dtype_set("uint8 uint16 uint32 uint64")
_REAL = _FLOATS | _INTEGERS
_PLAIN = _REAL | _COMPLEX | dtype_set("bool object")

# The dtypes that `T` may have. Ops that add up many terms leave out the 16-bit floats, in which the CPU kernels would
# also keep the running total.
_TABLE = {
    "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Sin Sinh Tan Tanh": _FLOATS | _COMPLEX,
    "DivNoNan Exp Expm1 Log Log1p RealDiv Reciprocal Sigmoid Sqrt": _FLOATS | _COMPLEX,
    "Ceil Elu Erf Erfc Floor IsNan LeakyRelu Round Softplus Softsign": _FLOATS,
    "AddV2 Mul Square Sub": _REAL | _COMPLEX,
    "ArgMax ArgMin FloorMod Greater GreaterEqual Less LessEqual Max Maximum Min Minimum Relu Relu6 TopKV2": _REAL,
    "MaxPool TensorScatterMax TensorScatterMin": _REAL,
    "Abs": _FLOATS | _SIGNED,
    "Neg Pow Sign": _FLOATS | _SIGNED | _COMPLEX,
    "SquaredDifference": _FLOATS | _INDICES | _COMPLEX,
    "Cumprod Cumsum Prod Sum TensorScatterAdd UnsortedSegmentProd": _WIDE | _INTEGERS | _COMPLEX,
    "Mean": _WIDE | _COMPLEX,
    "BatchMatMulV2 Einsum MatMul": _WIDE | _INDICES | _COMPLEX,
    "Conv2D Conv2DBackpropInput Conv3D Conv3DBackpropInputV2 DepthwiseConv2dNative LogSoftmax Softmax": _WIDE,
    "MatrixDeterminant": _WIDE | _COMPLEX,
    "AvgPool AvgPool3D FusedBatchNormV3 LRN MaxPool3D NonMaxSuppressionV3": dtype_set("float32"),
    "DepthToSpace Equal Fill OneHot ReverseSequence SelectV2 SpaceToDepth TensorScatterUpdate": _PLAIN,
    "MirrorPad Pad PadV2": _PLAIN,
    "Tile": _PLAIN - dtype_set("uint16"),
    "UniqueV2": _PLAIN - _COMPLEX,
    "AsString": _WIDE | _INTEGERS,
}
KERNELS = {op_type: dtypes for names, dtypes in _TABLE.items() for op_type in names.split()}

HIGHEST_RANKS = {"ArgMax": 7, "ArgMin": 7, "SelectV2": 8, "StridedSlice": 8, "Tile": 8}

# These give the same bits for uint64 as for int64.
_WRAPPING = op_set("BatchMatMulV2 Einsum MatMul Neg SquaredDifference")

_KNOWN = _PLAIN | dtype_set("float8_e4m3fn float8_e5m2")


def carrier(kind: ir.DataType) -> DType:
    """The dtype that holds this type's values inside a TensorFlow graph: itself, unless TensorFlow lacks it."""
    return carrier_among(kind, _KNOWN)


def dtype_of(value: ir.Value) -> DType:
    """Sequences and optionals are variants."""
    if value.type is None:
        raise Unsupported(f"the type of {value.name!r} cannot be inferred")
    return carrier(value.type.dtype) if isinstance(value.type, ir.TensorType) else VARIANT


def runnable(op: OpDef, dtype: DType) -> DType:
    """`dtype` if the op has a kernel for it, or else a wider one that gives the same result."""
    available = KERNELS.get(op.name) or op.attrs["T"].allowed
    found = dtype if available is None else stand_in(dtype, available, op.name in _WRAPPING)
    if found is None:
        raise Unsupported(f"TensorFlow has no {op.name} for {dtype_name(dtype)} on the CPU")
    return found
