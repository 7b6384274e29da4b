"""Changes of type."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from graphport.errors import Unsupported
from graphport.exporter.tensorflow.kernels import carrier, dtype_of
from graphport.exporter.tensorflow.ops import tf
from graphport.exporter.tensorflow.registry import composite, primitive
from graphport.ir import Tensor, op, values, where


@primitive("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1) -> Tensor:
    kind = ir.DataType(to)
    source = dtype_of(x.value)
    if kind == x.value.dtype:
        return x
    if kind == ir.DataType.STRING:
        return _to_text(x)
    if source == values.STRING:
        is_wide = kind in (ir.DataType.INT64, ir.DataType.UINT64)
        return op.Cast(tf.StringToNumber(x, out_type=kind.numpy() if is_wide else np.float64), to=to, saturate=saturate)
    if kind.is_integer() and kind.bitwidth < 8:  # carried in 8 bits, so wrapped round by hand
        low = int(ml_dtypes.iinfo(kind.numpy()).min)
        return ((x.astype(np.int64) - low) % 2**kind.bitwidth + low).astype(carrier(kind))
    if carrier(kind) != kind.numpy():
        raise Unsupported(f"TensorFlow has no {kind.numpy()}")
    if _is_float8(kind.numpy()):
        x = x.astype(np.float32)
        largest = float(ml_dtypes.finfo(kind.numpy()).max)
        x = op.Clip(x, -largest, largest) if saturate else x
    elif _is_float8(source) and kind != ir.DataType.FLOAT:
        return x.astype(np.float32).astype(kind.numpy())
    return tf.Cast(x, DstT=kind.numpy())


def _is_float8(dtype: np.dtype[Any]) -> bool:
    return dtype.name.startswith("float8")


def _to_text(x: Tensor) -> Tensor:
    if not values.is_float(x.dtype):
        return tf.AsString(x.astype(np.int32) if x.dtype == np.bool_ else x)
    x = x.astype(np.float64)  # ONNX leaves the digits open; these are onnxruntime's
    text = tf.AsString(x, shortest=True, precision=8)
    return where(op.IsNaN(x), b"NaN", where(x.eq(np.inf), b"INF", where(x.eq(-np.inf), b"-INF", text)))


@composite("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1) -> Tensor:
    return x if x.dtype == like.dtype else op.Cast(x, to=like.dtype, saturate=saturate)


@primitive("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    target = ir.DataType(to).numpy()
    if carrier(ir.DataType(to)) != target or dtype_of(x.value) != x.dtype:
        raise Unsupported(f"TensorFlow cannot read the bits of {x.dtype} as {target}")
    x = x.astype(np.uint8) if x.dtype == np.bool_ else x
    return tf.Bitcast(x, type=np.uint8 if target == np.bool_ else target).astype(target)
