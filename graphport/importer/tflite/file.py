"""A TFLite file: its tables, checked against one another, and the arrays in its buffers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from graphport import sources
from graphport.errors import InvalidModel, Unsupported
from graphport.importer.tflite.sparsity import densified
from graphport.ir import Array
from graphport.maths.integers import Quantization
from graphport.schemas import flatbuffer
from graphport.schemas.tflite import dtypes, tables
from graphport.schemas.tflite.dtypes import PACKED_BITS

T = TypeVar("T")

DTYPES = dtypes.DTYPES | {"INT2": dtypes.DTYPES["INT4"]}  # ONNX has two bits only from opset 25

_MAX_RANK = 32
_MAX_ELEMENTS = 1 << 40
# Tensors may be sparse, and may share their bytes. In all they may stand for this many, and more for each in the file.
_DECODED_BYTES = 1 << 26
_DECODED_BYTES_PER_BYTE = 200


class File:
    def __init__(self, path: Path) -> None:
        try:
            self.data = memoryview(sources.read(path))
        except OSError as error:
            raise InvalidModel(f"Cannot read the file: {error.strerror}") from None
        if self.data[4:8] != tables.IDENTIFIER:
            raise InvalidModel("This is not a TFLite model: it lacks the mark TFL3 at its fifth byte")
        self.model: tables.Model = flatbuffer.decode(tables.MODEL, self.data)
        if self.model.version != tables.VERSION:
            raise Unsupported(f"The file has version {self.model.version} of TFLite's schema, not {tables.VERSION}")
        self._bytes_left = _DECODED_BYTES + _DECODED_BYTES_PER_BYTE * len(self.data)
        self._records_ranks = any(tensor.has_rank for graph in self.model.subgraphs for tensor in graph.tensors)
        for buffer in self.model.buffers:
            self._contents(buffer)  # so that a truncated file is refused whichever part is asked for

    def subgraph(self, index: int) -> tables.Subgraph:
        return numbered(self.model.subgraphs, index, "subgraph")

    def code(self, operator: tables.Operator) -> tables.OperatorCode:
        return numbered(self.model.operator_codes, operator.opcode_index, "operator code")

    def custom_options(self, operator: tables.Operator) -> bytes:
        if operator.large_custom_options_offset > 1:
            return self._span(operator.large_custom_options_offset, operator.large_custom_options_size).tobytes()
        return operator.custom_options.tobytes()

    def buffer(self, index: int) -> Array:
        if index == 0:
            return np.empty(0, np.uint8)
        return self._contents(numbered(self.model.buffers, index, "buffer"))

    def array(self, tensor: tables.Tensor) -> Array:
        """The contents of a constant. They share the file's memory unless they are packed, sparse or unaligned."""
        if tensor.external_buffer:
            raise Unsupported(f"the tensor {tensor.name!r} is stored in another file")
        if tensor.type not in DTYPES:
            raise Unsupported(f"the constant {tensor.name!r} is a {tensor.type.lower()}")
        count = element_count(tensor)
        data = self.buffer(tensor.buffer)
        self._spend(data.nbytes)
        if tensor.sparsity is not None and tensor.sparsity.dim_metadata:
            self._spend(count * DTYPES[tensor.type].itemsize)
            return densified(_elements(data, tensor), tensor)
        elements = _elements(data, tensor)
        if len(elements) < count:
            raise InvalidModel(f"the tensor {tensor.name!r} needs {count:,} elements, but has {len(elements):,}")
        return elements[:count].reshape(tensor.shape)

    def shape(self, tensor: tables.Tensor, is_port: bool) -> tuple[int | None, ...] | None:
        """With None for a size that may vary, or for an unknown rank. Old files do not tell that from a scalar's."""
        sizes = tensor.shape_signature or tensor.shape
        if not sizes and not tensor.has_rank and (self._records_ranks or not is_port):
            return None
        _require_plausible([1 if size == -1 else size for size in sizes], tensor.name)
        return tuple(None if size == -1 else size for size in sizes)

    def quantization(self, tensor: tables.Tensor, subgraph: tables.Subgraph) -> Quantization | None:
        """None for a tensor whose numbers stand for themselves."""
        given = tensor.quantization
        if given is None or "INT" not in tensor.type:
            return None
        if given.details is not None:
            return self._blockwise(tensor, given.details, subgraph)
        self._spend(given.scale.nbytes + given.zero_point.nbytes)
        if not given.scale.any():
            return None
        zero_point = given.zero_point if given.zero_point.size else np.zeros(1, np.int64)
        if given.scale.size == 1:
            return _checked(tensor, given.scale.reshape(()), zero_point[:1].reshape(()))
        axis = 0 if len(tensor.shape) == 1 else given.quantized_dimension  # old files give a bias its filter's axis
        if not 0 <= axis < len(tensor.shape) or tensor.shape[axis] != given.scale.size:
            raise InvalidModel(f"the tensor {tensor.name!r} has {given.scale.size} scales, which fit none of its axes")
        return _checked(tensor, given.scale, zero_point, axis)

    def _blockwise(self, tensor: tables.Tensor, details: flatbuffer.Member, subgraph: tables.Subgraph) -> Quantization:
        if details.tag != tables.BLOCKWISE or math.prod(details.value["block_shape"][:-1]) != 1:
            raise Unsupported(f"the tensor {tensor.name!r} is quantized neither by tensor, channel nor block of a row")
        block_size = details.value["block_size"] or math.prod(details.value["block_shape"])
        scale = self.array(numbered(subgraph.tensors, details.value["scales"], "tensor")).ravel()
        zero_point = np.zeros(1, np.int64)
        if details.value["zero_points"] >= 0:
            zero_point = self.array(numbered(subgraph.tensors, details.value["zero_points"], "tensor")).ravel()
        is_numeric = scale.dtype.kind in "fV" and zero_point.dtype.kind in "iuV"
        fits = bool(tensor.shape) and block_size > 0 and tensor.shape[-1] % block_size == 0
        if not is_numeric or not fits or scale.size * block_size != element_count(tensor) or not scale.size:
            raise InvalidModel(f"the scales of the tensor {tensor.name!r} do not fit its blocks of {block_size}")
        blocks = scale.astype(np.float32).reshape(*tensor.shape[:-1], -1)
        return _checked(tensor, blocks, zero_point.astype(np.int64), len(tensor.shape) - 1, block_size)

    def _contents(self, buffer: tables.Buffer) -> Array:
        return self._span(buffer.offset, buffer.size) if buffer.offset > 1 else buffer.data

    def _span(self, offset: int, size: int) -> Array:
        if offset + size > len(self.data):
            raise InvalidModel(
                f"The file is truncated or damaged: it has {len(self.data):,} bytes, "
                f"but refers to {size:,} at offset {offset:,}"
            )
        return np.frombuffer(self.data, np.uint8, size, offset)

    def _spend(self, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise InvalidModel(f"the tensors would take over {_DECODED_BYTES_PER_BYTE} times the file's size")


def numbered(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise InvalidModel(f"The file is damaged: it refers to {what} {index}, but has only {len(items)}")
    return items[index]


def element_count(tensor: tables.Tensor) -> int:
    _require_plausible(tensor.shape, tensor.name)
    return math.prod(tensor.shape)


def _require_plausible(sizes: Sequence[int], name: str) -> None:
    if len(sizes) > _MAX_RANK or min(sizes, default=0) < 0 or math.prod(filter(None, sizes)) > _MAX_ELEMENTS:
        raise InvalidModel(f"the tensor {name!r} cannot have the shape {list(sizes[:_MAX_RANK])}")


def _checked(
    tensor: tables.Tensor, scale: Array, zero_point: Array, axis: int | None = None, block_size: int | None = None
) -> Quantization:
    if zero_point.size not in (1, scale.size):
        raise InvalidModel(f"the tensor {tensor.name!r} has {scale.size} scales but {zero_point.size} zero points")
    if not np.isfinite(scale).all():
        raise InvalidModel(f"the tensor {tensor.name!r} has a scale that is not finite")
    stored = zero_point.astype(DTYPES[tensor.type])
    if (stored.astype(np.int64) != zero_point).any():
        raise InvalidModel(f"the zero point of the tensor {tensor.name!r} is out of range for {tensor.type.lower()}")
    return Quantization(scale, np.resize(stored, scale.shape), axis, block_size)


def _elements(data: Array, tensor: tables.Tensor) -> Array:
    """All that a buffer holds, as a vector."""
    dtype = DTYPES[tensor.type]
    if tensor.type == "STRING":
        return _strings(data, tensor.name)
    if tensor.type == "BOOL":
        return data != 0
    if tensor.type in PACKED_BITS:
        bits = PACKED_BITS[tensor.type]
        fields = data[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)
        fields &= (1 << bits) - 1
        return fields.ravel().view(dtypes.DTYPES[tensor.type]).astype(dtype, copy=False)
    whole = data[: data.size - data.size % dtype.itemsize]
    return np.require(whole.view(dtype), requirements=["ALIGNED"])


def _strings(data: Array, name: str) -> Array:
    """The buffer holds a count, an offset for each string and one for the end, and then the strings."""
    if not data.size:
        return np.empty(0, object)
    words = data[: data.size // 4 * 4].view(np.uint32)
    count = int(words[0]) if words.size else 0
    offsets = words[1 : count + 2].astype(np.int64)
    if len(offsets) != count + 1 or (np.diff(offsets) < 0).any() or offsets[-1] > data.size:
        raise InvalidModel(f"the strings of the tensor {name!r} are damaged")
    text = data.tobytes()
    return np.array([text[start:end] for start, end in itertools.pairwise(offsets)], object)
