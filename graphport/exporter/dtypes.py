"""Types that stand in for those that a format, or one of its kernels, lacks."""

from __future__ import annotations

from collections.abc import Collection

import ml_dtypes
import numpy as np
import onnx_ir as ir

from graphport.ir import Tensor, values

DType = np.dtype[np.generic]

_INTEGERS: list[DType] = [np.dtype(np.int32), np.dtype(np.int64)]
_BYTES = {
    ir.DataType.INT2: np.int8,
    ir.DataType.INT4: np.int8,
    ir.DataType.UINT2: np.uint8,
    ir.DataType.UINT4: np.uint8,
}


def dtype_set(names: str) -> frozenset[DType]:
    """The dtypes named in a string, between spaces."""
    return frozenset(map(np.dtype, names.split()))


def carrier_among(kind: ir.DataType, known: Collection[DType]) -> DType:
    """The dtype that holds this type's values in a format that has only the `known` ones: itself, if it is one."""
    dtype: DType = np.dtype(_BYTES.get(kind) or kind.numpy())
    return dtype if dtype in known else np.dtype(np.float32)


def wrapped_to_bits(x: Tensor, kind: ir.DataType) -> Tensor:
    """A cast to an integer type of under 8 bits, whose values a byte carries."""
    lowest = int(ml_dtypes.iinfo(kind.numpy()).min)
    wrapped = (x.astype(np.int64) - lowest) % 2**kind.bitwidth + lowest
    return wrapped.astype(_BYTES[kind])


def stand_in(dtype: DType, available: Collection[DType], ignores_sign: bool) -> DType | None:
    """`dtype` if it is available, or else one that holds all its values. With `ignores_sign`, all its bits will do."""
    candidates = [dtype]
    if not values.is_float(dtype):
        candidates += [wide for wide in _INTEGERS if np.can_cast(dtype, wide)]
    elif dtype.itemsize < 4:
        candidates.append(np.dtype(np.float32))
    if ignores_sign and dtype.kind == "u":
        candidates += [signed for signed in _INTEGERS if signed.itemsize == dtype.itemsize]
    return next((candidate for candidate in candidates if candidate in available), None)
