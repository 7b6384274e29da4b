"""What Java's DataOutputStream writes, and ND4J's arrays in it. All is big-endian."""

from __future__ import annotations

import math
import struct
from typing import IO, Any, NamedTuple

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.ir import Array
from graphport.schemas.nd4j_arrays import ArrayLayout

DTYPES: dict[str, np.dtype] = {
    "HALF": np.dtype(np.float16),
    "FLOAT": np.dtype(np.float32),
    "DOUBLE": np.dtype(np.float64),
    "INT": np.dtype(np.int32),
    "LONG": np.dtype(np.int64),
}

_MODES_WITH_LONG_COUNTS = ("LONG_SHAPE", "MIXED_DATA_TYPES")
_LONGEST_SHAPE_BUFFER = 128
_CHUNK = 1 << 20  # elements


class Buffer(NamedTuple):
    """What comes before a buffer's elements."""

    length: int
    dtype: np.dtype


class JavaStream:
    def __init__(self, name: str, stream: IO[bytes], size: int) -> None:
        self.name = name
        self._stream = stream
        self._left = size

    def number(self, code: str) -> Any:
        """`code` is one of `struct`'s letters."""
        layout = struct.Struct(f">{code}")
        return layout.unpack(self._take(layout.size))[0]

    def text(self) -> str:
        return self._take(self.number("H")).decode(errors="replace")

    def array(self) -> Array:
        layout, buffer = self.array_header()
        return layout.arrange(self._elements(buffer.length, buffer.dtype))

    def array_header(self) -> tuple[ArrayLayout, Buffer]:
        """All of an array but its elements, which are seen to be there."""
        shape_buffer = self._buffer()
        if shape_buffer.length > _LONGEST_SHAPE_BUFFER or shape_buffer.dtype.kind != "i":
            raise InvalidModel(f"{self.name} is damaged: an array does not begin with its shape")
        layout = ArrayLayout.parse(self._elements(*shape_buffer).tolist())
        return layout, self._buffer()

    def fill(self, target: Array, stored_as: np.dtype) -> None:
        """Read the elements of an array, which may be a transposed view, without a second copy in memory."""
        row_size = math.prod(target.shape[1:])
        rows = max(_CHUNK // max(row_size, 1), 1)
        for start in range(0, len(target), rows):
            part = target[start : start + rows]
            with np.errstate(over="ignore", invalid="ignore"):
                part[...] = self._elements(part.size, stored_as).reshape(part.shape)

    def finish(self) -> None:
        """Read to the end, where the zip file's checksum is tested."""
        while self._left:
            self._take(min(self._left, _CHUNK))

    def _buffer(self) -> Buffer:
        mode = self.text()
        length = self.number("q" if mode in _MODES_WITH_LONG_COUNTS else "i")
        kind = self.text()
        if kind not in DTYPES:
            raise Unsupported(f"{self.name} is damaged, or holds elements of a type that is not read: {kind!r:.40}")
        self._require(length * DTYPES[kind].itemsize)
        return Buffer(length, DTYPES[kind])

    def _elements(self, count: int, dtype: np.dtype) -> Array:
        return np.frombuffer(self._take(count * dtype.itemsize), dtype.newbyteorder(">"))

    def _take(self, size: int) -> bytes:
        self._require(size)
        data = self._stream.read(size)
        if len(data) < size:
            raise InvalidModel(f"{self.name} is truncated")
        self._left -= size
        return data

    def _require(self, size: int) -> None:
        if not 0 <= size <= self._left:
            raise InvalidModel(f"{self.name} is truncated or damaged: {size:,} bytes are due, and {self._left:,} left")
