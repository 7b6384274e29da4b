"""Casts, and the ops that work on the bits of their elements."""

from typing import Any

import ml_dtypes
import numpy as np

from graphport.errors import InvalidModel
from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, constant, dims, op, stack, vector, where
from graphport.ir.values import is_float
from graphport.maths.complex import complex_of, imag, is_complex, part_type, real


@tf_rule("Cast")
def cast(x: Tensor, *, DstT: np.dtype[Any], Truncate: bool) -> Tensor:
    if Truncate and is_float(x.dtype) and is_float(DstT):
        dropped = ml_dtypes.finfo(x.dtype).nmant - ml_dtypes.finfo(DstT).nmant
        if dropped > 0:
            x = where(
                op.IsNaN(x), x, _reinterpret(_shift(_shift(_bits(x), dropped, "RIGHT"), dropped, "LEFT"), x.dtype)
            )
    return x.astype(DstT)


@tf_rule("Bitcast")
def bitcast(x: Tensor, *, type: np.dtype[Any]) -> Tensor:
    """A narrower type adds a last axis, with the lowest bits first; a wider one takes it away."""
    old = x.dtype.itemsize
    new = type.itemsize
    if x.dtype == type:
        return x
    if x.const is not None and (new <= old or x.shape[-1:] == (new // old,)):
        shape = x.const.shape[:-1] if new > old else x.const.shape + (old // new,) * (new < old)
        return constant(np.frombuffer(x.const.tobytes(), type).reshape(shape))
    if x.known_shape is not None and new > old and x.shape[-1:] != (new // old,) and dims.is_static(x.shape[-1:]):
        raise InvalidModel(f"to become {type}, {x} needs a last axis of {new // old}")
    if "c" in (x.dtype.kind, type.kind):
        return _bitcast_complex(x, type)
    if new == old:
        return _reinterpret(x, type)
    if new < old:
        pieces = _shift(_bits(x).unsqueeze(-1), np.arange(0, 8 * old, 8 * new), "RIGHT")
        return _reinterpret(pieces.astype(_unsigned(type)), type)
    pieces = _shift(_bits(x).astype(_unsigned(type)), np.arange(0, 8 * new, 8 * old), "LEFT")
    whole, *others = (op.Gather(pieces, i, axis=-1) for i in range(new // old))
    return _reinterpret(sum(others, whole), type)


def _bitcast_complex(x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """By way of the bytes of the parts."""
    old = x.dtype.itemsize
    new = dtype.itemsize
    part = part_type(dtype)
    shape = x.dims(0, -1) if new > old else vector(x.dims(), [old // new] * (new < old))
    octets = bitcast(stack([real(x), imag(x)], -1) if is_complex(x) else x, type=np.dtype(np.uint8))
    y = bitcast(octets.reshape(octets.size() / part.itemsize, part.itemsize), type=part).reshape(-1)
    return (complex_of(y[::2], y[1::2]) if dtype.kind == "c" else y).reshape(shape)


@tf_rule("LeftShift")
def left_shift(x: Tensor, y: Tensor) -> Tensor:
    return _shift(_bits(x), _distance(y), "LEFT").astype(x.dtype)


@tf_rule("RightShift")
def right_shift(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.kind == "u":
        return _shift(x, _distance(y), "RIGHT")
    sign = -(x < 0).astype(x.dtype)  # flipping a negative number's bits, before and after, shifts ones in
    return _shift(_bits(x ^ sign), _distance(y), "RIGHT").astype(x.dtype) ^ sign


@tf_rule("PopulationCount")
def population_count(x: Tensor) -> Tensor:
    octets = bitcast(x, type=np.dtype(np.uint8)) if x.dtype.itemsize > 1 else _bits(x).unsqueeze(-1)
    counts = constant([octet.bit_count() for octet in range(256)], np.int32)
    return counts[octets].sum(octets.rank - 1).astype(np.uint8)


@tf_rule("NextAfter")
def next_after(x: Tensor, toward: Tensor) -> Tensor:
    bits = _bits(x)
    tiniest = np.finfo(x.dtype).smallest_subnormal
    moved = _reinterpret(where((toward > x) ^ (x < 0), bits + 1, bits - 1), x.dtype)
    moved = where(x.eq(0), op.Sign(toward) * tiniest, moved)
    return where((x < toward) | (x > toward), moved, op.Max(x, toward))


def _unsigned(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"u{dtype.itemsize}")


def _bits(x: Tensor) -> Tensor:
    return _reinterpret(x, _unsigned(x.dtype))


def _reinterpret(x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """The same bits as a type of the same width. Between integers, that is a cast, which needs no recent opset."""
    return op.BitCast(x, to=dtype) if is_float(x.dtype) or is_float(dtype) else x.astype(dtype)


def _shift(bits: Tensor, by: Any, direction: str) -> Tensor:
    return op.BitShift(bits, by if isinstance(by, Tensor) else constant(by, bits.dtype), direction=direction)


def _distance(y: Tensor) -> Tensor:
    """TensorFlow shifts by less than the width, whatever it is asked."""
    return _bits(op.Min(op.Max(y, 0), 8 * y.dtype.itemsize - 1))
