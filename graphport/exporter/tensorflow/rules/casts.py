"""Changes of type."""

from __future__ import annotations

import ml_dtypes
import numpy as np
import onnx_ir as ir

from graphport.errors import Unsupported
from graphport.exporter.dtypes import DType, wrapped_to_bits
from graphport.exporter.tensorflow.kernels import carrier, dtype_of
from graphport.exporter.tensorflow.ops import tf
from graphport.exporter.tensorflow.registry import rule
from graphport.ir import Tensor, op, values, where


@rule("Cast", ignores=["round_mode"])  # which is for a type that TensorFlow lacks
def cast(x: Tensor, *, to: int, saturate: int = 1) -> Tensor:
    kind = ir.DataType(to)
    source = dtype_of(x.value)
    target = kind.numpy()
    if kind == x.value.dtype:
        return x
    if kind == ir.DataType.STRING:
        return _to_text(x)
    if source == values.STRING:
        is_wide = kind in (ir.DataType.INT64, ir.DataType.UINT64)
        number = tf.StringToNumber(x, out_type=target if is_wide else np.float64)
        return op.Cast(number, to=to, saturate=saturate)
    if kind.is_integer() and kind.bitwidth < 8:
        return wrapped_to_bits(x, kind)
    if carrier(kind) != target:
        raise Unsupported(f"TensorFlow has no {target}")
    if _is_float8(target):
        x = x.astype(np.float32)
        if saturate:
            largest = float(ml_dtypes.finfo(target).max)
            x = op.Clip(x, -largest, largest)
    elif _is_float8(source) and kind != ir.DataType.FLOAT:
        return x.astype(np.float32).astype(target)
    return tf.Cast(x, DstT=target)


def _is_float8(dtype: DType) -> bool:
    return dtype.name.startswith("float8")


def _to_text(x: Tensor) -> Tensor:
    if x.dtype == np.bool_:
        return tf.AsString(x.astype(np.int32))
    if not values.is_float(x.dtype):
        return tf.AsString(x)
    # ONNX leaves the digits open; these are onnxruntime's.
    x = x.astype(np.float64)
    text = tf.AsString(x, shortest=True, precision=8)
    text = where(x.eq(-np.inf), b"-INF", text)
    text = where(x.eq(np.inf), b"INF", text)
    return where(op.IsNaN(x), b"NaN", text)


@rule("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    target = ir.DataType(to).numpy()
    if carrier(ir.DataType(to)) != target or dtype_of(x.value) != x.dtype:
        raise Unsupported(f"TensorFlow cannot read the bits of {x.dtype} as {target}")
    if x.dtype == np.bool_:
        x = x.astype(np.uint8)
    return tf.Bitcast(x, type=np.uint8 if target == np.bool_ else target).astype(target)
