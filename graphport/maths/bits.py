"""Operations on the bits of a tensor's elements."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from graphport.errors import InvalidModel
from graphport.ir import Array, Tensor, constant, dims, op, stack, vector, where
from graphport.ir.values import is_float
from graphport.maths.complex import complex_of, imag, is_complex, part_type, real

_BYTE = np.dtype(np.uint8)


def bitcast(x: Tensor, dtype: np.dtype) -> Tensor:
    """A narrower type adds a last axis, with the lowest bits first; a wider one takes it away."""
    if x.dtype == dtype:
        return x
    old = x.dtype.itemsize
    new = dtype.itemsize
    if new > old and x.known_shape is not None and not dims.may_equal(x.shape[-1:], [new // old]):
        raise InvalidModel(f"to become {dtype}, {x} needs a last axis of {new // old}")
    if x.const is not None:
        shape = x.const.shape[:-1] if new > old else [*x.const.shape, *_added_axis(old, new)]
        return constant(np.frombuffer(x.const.tobytes(), dtype).reshape(shape))
    if is_complex(x) or dtype.kind == "c":
        return _bitcast_complex(x, dtype)
    if new == old:
        return _reinterpret(x, dtype)
    if new < old:
        pieces = _shift(_bits(x).unsqueeze(-1), np.arange(0, 8 * old, 8 * new), "RIGHT")
        return _reinterpret(pieces.astype(_unsigned(dtype)), dtype)
    pieces = _shift(_bits(x).astype(_unsigned(dtype)), np.arange(0, 8 * new, 8 * old), "LEFT")
    lowest, *others = (op.Gather(pieces, i, axis=-1) for i in range(new // old))
    return _reinterpret(sum(others, lowest), dtype)


def truncate_mantissa(x: Tensor, dtype: np.dtype) -> Tensor:
    """Floats without the bits that a shorter float type lacks, so that a cast to it rounds toward 0."""
    dropped = ml_dtypes.finfo(x.dtype).nmant - ml_dtypes.finfo(dtype).nmant
    if dropped <= 0:
        return x
    is_nan = op.IsNaN(x)
    kept = _shift(_shift(_bits(x), dropped, "RIGHT"), dropped, "LEFT")
    return where(is_nan, x, _reinterpret(kept, x.dtype))


def shift_left(x: Tensor, distance: Tensor) -> Tensor:
    """`distance` is from 0 to one less than the width."""
    return _shift(_bits(x), _bits(distance), "LEFT").astype(x.dtype)


def shift_right(x: Tensor, distance: Tensor) -> Tensor:
    """Signed integers keep their sign. `distance` is from 0 to one less than the width."""
    if x.dtype.kind == "u":
        return _shift(x, _bits(distance), "RIGHT")
    sign = -(x < 0).astype(x.dtype)  # flipping a negative number's bits, before and after, shifts ones in
    return _shift(_bits(x ^ sign), _bits(distance), "RIGHT").astype(x.dtype) ^ sign


def population_count(x: Tensor) -> Tensor:
    """How many bits of each element are set, as int32."""
    octets = bitcast(x, _BYTE) if x.dtype.itemsize > 1 else _bits(x).unsqueeze(-1)
    counts = constant([octet.bit_count() for octet in range(256)], np.int32)
    return counts[octets].sum(octets.rank - 1)


def next_after(x: Tensor, toward: Tensor) -> Tensor:
    bits = _bits(x)
    grows = (toward > x) ^ (x < 0)
    moved = _reinterpret(where(grows, bits + 1, bits - 1), x.dtype)
    moved = where(x.eq(0), op.Sign(toward) * np.finfo(x.dtype).smallest_subnormal, moved)
    differ = (x < toward) | (x > toward)
    return where(differ, moved, op.Max(x, toward))  # which is NaN if either is


def _bitcast_complex(x: Tensor, dtype: np.dtype) -> Tensor:
    """By way of the bytes of the parts."""
    old = x.dtype.itemsize
    new = dtype.itemsize
    shape = x.dims(0, -1) if new > old else vector(x.dims(), _added_axis(old, new))
    if is_complex(x):
        x = stack([real(x), imag(x)], -1)
    octets = bitcast(x, _BYTE)
    part = part_type(dtype)
    y = bitcast(octets.reshape(octets.size() / part.itemsize, part.itemsize), part).reshape(-1)
    if dtype.kind == "c":
        y = complex_of(y[::2], y[1::2])
    return y.reshape(shape)


def _added_axis(old_width: int, new_width: int) -> list[int]:
    return [old_width // new_width] if new_width < old_width else []


def _unsigned(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{dtype.itemsize}")


def _bits(x: Tensor) -> Tensor:
    return _reinterpret(x, _unsigned(x.dtype))


def _reinterpret(x: Tensor, dtype: np.dtype) -> Tensor:
    """The same bits as a type of the same width. Between integers, that is a cast, which needs no recent opset."""
    if is_float(x.dtype) or is_float(dtype):
        return op.BitCast(x, to=dtype)
    return x.astype(dtype)


def _shift(bits: Tensor, by: Tensor | Array | int, direction: str) -> Tensor:
    if not isinstance(by, Tensor):
        by = constant(by, bits.dtype)
    return op.BitShift(bits, by, direction=direction)
