"""The types of TFLite's tensors."""

from typing import Any

import ml_dtypes
import numpy as np

from graphport.schemas.flatbuffer import Choice

# In the order of the schema's enum. Resources and variants hold no numbers.
_TYPES: dict[str, Any] = {
    "FLOAT32": np.float32,
    "FLOAT16": np.float16,
    "INT32": np.int32,
    "UINT8": np.uint8,
    "INT64": np.int64,
    "STRING": object,
    "BOOL": np.bool_,
    "INT16": np.int16,
    "COMPLEX64": np.complex64,
    "INT8": np.int8,
    "FLOAT64": np.float64,
    "COMPLEX128": np.complex128,
    "UINT64": np.uint64,
    "RESOURCE": None,
    "VARIANT": None,
    "UINT32": np.uint32,
    "UINT16": np.uint16,
    "INT4": ml_dtypes.int4,
    "BFLOAT16": ml_dtypes.bfloat16,
    "INT2": ml_dtypes.int2,
    "UINT4": ml_dtypes.uint4,
    "FLOAT8_E4M3FN": ml_dtypes.float8_e4m3fn,
    "FLOAT8_E5M2": ml_dtypes.float8_e5m2,
}

TENSOR_TYPE = Choice(list(_TYPES))
DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(kind) for name, kind in _TYPES.items() if kind is not None}
TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

# These are stored several to a byte, the first in the lowest bits.
PACKED_BITS = {"INT4": 4, "UINT4": 4, "INT2": 2}
