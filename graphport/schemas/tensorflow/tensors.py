"""`TensorProto` and `TensorShapeProto`, to and from NumPy arrays and tuples."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.schemas.tensorflow import messages
from graphport.schemas.tensorflow.dtypes import RESOURCE, STRING, VARIANT, decode_dtype, dtype_name, encode_dtype
from graphport.schemas.tensorflow.messages import Message
from graphport.schemas.varint import read_varints
from graphport.sources import Contents

Shape = tuple[int | None, ...] | None  # None for an unknown size, or an unknown rank

# Missing values repeat the last one, so a few bytes can declare any size. No whole protobuf is larger than this.
MAX_CONSTANT_BYTES = 2**31
_MAX_PADDING = 2**26  # bytes added to several values, which unlike a single one cannot be a view
_MAX_RANK = 64  # NumPy's limit

# The typed field that holds each dtype, and the NumPy type of that field's items. The rest are in `int_val`.
_FIELDS = {
    "float32": ("float_val", "float32"),
    "float64": ("double_val", "float64"),
    "int64": ("int64_val", "int64"),
    "uint32": ("uint32_val", "uint32"),
    "uint64": ("uint64_val", "uint64"),
    "bool": ("bool_val", "bool"),
    "complex64": ("scomplex_val", "float32"),
    "complex128": ("dcomplex_val", "float64"),
}


def decode_shape(proto: Message) -> Shape:
    if proto.unknown_rank:
        return None
    return tuple(dim.size if dim.size >= 0 else None for dim in proto.dim)


def encode_shape(shape: Sequence[object] | None) -> Message:
    """Any dimension that is not an integer, such as a name, is written as unknown."""
    if shape is None:
        return messages.TensorShapeProto(unknown_rank=True)
    return messages.TensorShapeProto(dim=[{"size": d if isinstance(d, int | np.integer) else -1} for d in shape])


def stored_shape(proto: Message) -> tuple[int, ...]:
    """The shape of stored data, which must be fully known and one that an array can have."""
    shape = tuple(dim.size for dim in proto.dim)
    if len(shape) > _MAX_RANK:
        raise InvalidModel(f"a tensor has {len(shape)} dimensions; the limit is {_MAX_RANK}")
    if proto.unknown_rank or min(shape, default=0) < 0:
        raise InvalidModel(f"a stored tensor has the unknown shape {list(shape)}")
    if math.prod(filter(None, shape)) >= 2**58:
        raise InvalidModel(f"a tensor declares the impossible shape {list(shape)}")
    return shape


def stored_dtype(number: int) -> np.dtype:
    """The dtype of stored data, which cannot be a handle."""
    dtype = decode_dtype(number)
    if dtype in (RESOURCE, VARIANT):
        raise Unsupported(f"a stored tensor of type {dtype_name(dtype)} cannot be read")
    return dtype


def decode_tensor(proto: Message, file: Contents | None = None) -> np.ndarray:
    """The values of a `TensorProto`. One value repeated comes as a broadcast view, which takes no memory.

    `file` is the one that the message was parsed from, if `mapped.py` left its large tensors there.
    """
    dtype = stored_dtype(proto.dtype)
    shape = stored_shape(proto.tensor_shape)
    size = math.prod(shape)
    if size * dtype.itemsize > MAX_CONSTANT_BYTES:
        raise InvalidModel(
            f"a {dtype_name(dtype)} constant of shape {list(shape)} declares {size * dtype.itemsize:,} bytes; "
            f"the limit is {MAX_CONSTANT_BYTES:,}"
        )
    if proto.content_span:
        start = proto.content_span[0]
        length = proto.content_span[-1]
        return _from_content(memoryview(file or b"")[start : start + length], dtype, shape)
    if content := proto.tensor_content:
        return _from_content(content, dtype, shape)
    values = _typed_values(proto, dtype)[:size]
    if len(values) == size:
        return values.reshape(shape)
    if len(values) == 0:
        values = np.array([b""], STRING) if dtype == STRING else np.zeros(1, dtype)
    if len(values) == 1:
        return np.broadcast_to(values.reshape(()), shape)
    if (size - len(values)) * dtype.itemsize > _MAX_PADDING:
        raise InvalidModel(f"a constant of shape {list(shape)} holds only {len(values)} values")
    return np.pad(values, (0, size - len(values)), "edge").reshape(shape)


def encode_tensor(array: np.ndarray) -> Message:
    proto = messages.TensorProto(dtype=encode_dtype(array.dtype), tensor_shape=encode_shape(array.shape))
    if array.dtype.kind in "OSUT":
        proto.string_val.extend(byte_strings(array))
    else:
        proto.tensor_content = array.tobytes()
    return proto


def byte_strings(array: np.ndarray) -> list[bytes]:
    """The items of any kind of string array, flattened and in UTF-8."""
    return [item.encode() if isinstance(item, str) else item for item in array.ravel().tolist()]


def split_strings(data: bytes, start: int, lengths: Sequence[int], shape: tuple[int, ...]) -> np.ndarray:
    """The strings that fill `data` from `start` to its end."""
    if start + sum(lengths) != len(data):
        raise InvalidModel(f"strings of {sum(lengths)} bytes in all are stored in {len(data) - start} bytes")
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=start))
    return np.array([data[begin:end] for begin, end in bounds], STRING).reshape(shape)


def from_bytes(data: Contents | memoryview, dtype: np.dtype, shape: tuple[int, ...], offset: int = 0) -> np.ndarray:
    """A view of a buffer of numbers."""
    array = np.ndarray(shape, dtype, data, offset)
    return array.view(np.uint8) != 0 if dtype == np.bool_ else array  # NumPy trusts a bool's byte to be 0 or 1


def _from_content(content: bytes | memoryview, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    size = math.prod(shape)
    if dtype == STRING:
        content = bytes(content)
        lengths, start = read_varints(content, 0, size)
        return split_strings(content, start, lengths, shape)
    if len(content) != size * dtype.itemsize:
        raise InvalidModel(
            f"a {dtype} tensor of shape {list(shape)} needs {size * dtype.itemsize} bytes, but holds {len(content)}"
        )
    return from_bytes(content, dtype, shape)


def _typed_values(proto: Message, dtype: np.dtype) -> np.ndarray:
    if dtype == STRING:
        return np.array(list(proto.string_val), STRING)
    if dtype.name in ("float16", "bfloat16"):
        return np.array(proto.half_val, np.int32).astype(np.uint16).view(dtype)
    if dtype.name.startswith("float8"):
        return np.frombuffer(proto.float8_val, dtype)
    field, item = _FIELDS.get(dtype.name, ("int_val", "int32"))
    values = np.array(getattr(proto, field), item)
    if dtype.kind == "c":  # real and imaginary parts alternate
        pairs = len(values) // 2
        return values[: 2 * pairs].view(dtype)
    return values.astype(dtype, copy=False)
