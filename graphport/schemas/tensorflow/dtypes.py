"""TensorFlow's `DataType` numbers and NumPy dtypes. Strings are object arrays of `bytes`."""

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from graphport.errors import Unsupported

STRING = np.dtype(object)
# Handles have no NumPy type. These stand-ins compare unequal to every real dtype and to each other.
RESOURCE = np.dtype([("resource", np.uint8)])
VARIANT = np.dtype([("variant", np.uint8)])

_REFERENCE_OFFSET = 100

_PLAIN: dict[int, DTypeLike] = {
    1: np.float32,
    2: np.float64,
    3: np.int32,
    4: np.uint8,
    5: np.int16,
    6: np.int8,
    7: STRING,
    8: np.complex64,
    9: np.int64,
    10: np.bool_,
    14: ml_dtypes.bfloat16,
    17: np.uint16,
    18: np.complex128,
    19: np.float16,
    20: RESOURCE,
    21: VARIANT,
    22: np.uint32,
    23: np.uint64,
    24: ml_dtypes.float8_e5m2,
    25: ml_dtypes.float8_e4m3fn,
    26: ml_dtypes.float8_e4m3fnuz,
    28: ml_dtypes.float8_e5m2fnuz,
}
# A quantized tensor holds plain integers; its range travels in other tensors.
_QUANTIZED: dict[int, DTypeLike] = {11: np.int8, 12: np.uint8, 13: np.int32, 15: np.int16, 16: np.uint16}

NUMPY_DTYPES = {number: np.dtype(dtype) for number, dtype in (_PLAIN | _QUANTIZED).items()}
_NUMBERS = {np.dtype(dtype): number for number, dtype in _PLAIN.items()}


def decode_dtype(number: int) -> np.dtype:
    """The NumPy dtype of a `DataType`. A reference has the type of what it refers to."""
    dtype = NUMPY_DTYPES.get(number - _REFERENCE_OFFSET if number > _REFERENCE_OFFSET else number)
    if dtype is None:
        raise Unsupported(f"TensorFlow's data type number {number} is not one that graphport reads")
    return dtype


def encode_dtype(dtype: DTypeLike) -> int:
    """The `DataType` of a NumPy dtype."""
    dtype = np.dtype(dtype)
    number = _NUMBERS.get(STRING if dtype.kind in "SUT" else dtype)
    if number is None:
        raise Unsupported(f"TensorFlow has no data type for {dtype}")
    return number


def dtype_name(dtype: np.dtype) -> str:
    """A name to show to users."""
    if dtype == STRING:
        return "string"
    return dtype.names[0] if dtype.names else dtype.name
