"""The tables of a TFLite file, under the schema's names. What graphport has no use for is left out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphport.ir import Array
from graphport.schemas.flatbuffer import (
    BOOL,
    INT8,
    INT32,
    TEXT,
    UINT32,
    UINT64,
    Block,
    Choice,
    ListOf,
    Member,
    Numbers,
    OneOf,
    Record,
    Table,
    slot,
)
from graphport.schemas.tflite.dtypes import TENSOR_TYPE
from graphport.schemas.tflite.operators import BUILTINS, CODES
from graphport.schemas.tflite.options import OPTIONS, union

IDENTIFIER = b"TFL3"
VERSION = 3
ABSENT = -1  # in place of the index of an optional tensor

_INTS = Numbers(INT32)

# The tags of `Quantization.details`. These two name tensors that hold the scales and zero points.
BLOCKWISE = 2
MULTI_AXIS = 3
_DETAILS = OneOf(
    {
        BLOCKWISE: Record(scales=INT32, zero_points=INT32, block_size=INT32, block_shape=_INTS),
        MULTI_AXIS: Record(scales=INT32, zero_points=INT32, block_size=INT32, quantized_dimensions=_INTS),
    }
)
_INDEX_VECTOR = OneOf(
    {1: Record(values=Block(np.int32)), 2: Record(values=Block(np.uint16)), 3: Record(values=Block(np.uint8))}
)


@dataclass
class Quantization:
    """real = scale * (stored - zero_point), with one of each or one for every index along `quantized_dimension`."""

    scale: Array = slot(Block(np.float32), 2)
    zero_point: Array = slot(Block(np.int64))
    details: Member | None = slot(_DETAILS)
    quantized_dimension: int = slot(INT32)


@dataclass
class SparseDimension:
    format: str = slot(Choice(["DENSE", "SPARSE_CSR"]))
    dense_size: int = slot(INT32)
    array_segments: Member | None = slot(_INDEX_VECTOR)
    array_indices: Member | None = slot(_INDEX_VECTOR)


@dataclass
class Sparsity:
    traversal_order: Sequence[int] = slot(_INTS)
    block_map: Sequence[int] = slot(_INTS)
    dim_metadata: Sequence[SparseDimension] = slot(ListOf(Table(SparseDimension)))


@dataclass
class Tensor:
    shape: Sequence[int] = slot(_INTS)  # with 1 for a size that is unknown
    type: str = slot(TENSOR_TYPE)
    buffer: int = slot(UINT32)
    name: str = slot(TEXT)
    quantization: Quantization | None = slot(Table(Quantization))
    is_variable: bool = slot(BOOL)
    sparsity: Sparsity | None = slot(Table(Sparsity))
    shape_signature: Sequence[int] | None = slot(Numbers(INT32, default=None))  # with -1 for such a size
    has_rank: bool = slot(BOOL)
    external_buffer: int = slot(UINT32, 10)


@dataclass
class OperatorCode:
    deprecated_builtin_code: int = slot(INT8)  # all that old files have; it stops at 127
    custom_code: str = slot(TEXT)
    version: int = slot(INT32.defaulting(1))
    builtin_code: int = slot(INT32)

    @classmethod
    def builtin(cls, name: str, version: int = 1) -> OperatorCode:
        code = CODES[name]
        return cls(deprecated_builtin_code=min(code, 127), version=version, builtin_code=code)

    @property
    def is_custom(self) -> bool:
        return max(self.deprecated_builtin_code, self.builtin_code) == CODES["CUSTOM"]

    @property
    def name(self) -> str:
        if self.is_custom:
            return self.custom_code
        code = max(self.deprecated_builtin_code, self.builtin_code)
        return BUILTINS[code] if 0 <= code < len(BUILTINS) else f"BUILTIN_{code}"


@dataclass
class Operator:
    opcode_index: int = slot(UINT32)
    inputs: Sequence[int] = slot(_INTS)
    outputs: Sequence[int] = slot(_INTS)
    builtin_options: Member | None = slot(union("builtin_options"))
    custom_options: Array = slot(Block(np.uint8))
    intermediates: Sequence[int] = slot(_INTS, 8)
    large_custom_options_offset: int = slot(UINT64)
    large_custom_options_size: int = slot(UINT64)
    builtin_options_2: Member | None = slot(union("builtin_options_2"))

    def options(self, name: str) -> dict[str, Any]:
        """All the options of this operator, which is the builtin `name`. LiteRT too ignores another one's."""
        if name not in OPTIONS:
            return {}
        expected = OPTIONS[name]
        member = getattr(self, expected.union)
        if member is None or member.tag != expected.tag:
            return dict(expected.record.defaults)
        return dict(member.value)

    def set_options(self, name: str, options: Mapping[str, Any]) -> None:
        if name in OPTIONS or options:
            setattr(self, OPTIONS[name].union, Member(OPTIONS[name].tag, options))


@dataclass
class Subgraph:
    tensors: Sequence[Tensor] = slot(ListOf(Table(Tensor)))
    inputs: Sequence[int] = slot(_INTS)
    outputs: Sequence[int] = slot(_INTS)
    operators: Sequence[Operator] = slot(ListOf(Table(Operator)))  # in order of execution
    name: str = slot(TEXT)


@dataclass
class Buffer:
    """Either `data`, or `size` bytes at an `offset` above 1 from the start of the file, which may pass 2 GiB."""

    data: Array = slot(Block(np.uint8, alignment=16))
    offset: int = slot(UINT64)
    size: int = slot(UINT64)


@dataclass
class Metadata:
    name: str = slot(TEXT)
    buffer: int = slot(UINT32)


@dataclass
class TensorMap:
    name: str = slot(TEXT)
    tensor_index: int = slot(UINT32)


@dataclass
class Signature:
    inputs: Sequence[TensorMap] = slot(ListOf(Table(TensorMap)))
    outputs: Sequence[TensorMap] = slot(ListOf(Table(TensorMap)))
    signature_key: str = slot(TEXT)
    subgraph_index: int = slot(UINT32, 4)


@dataclass
class Model:
    version: int = slot(UINT32)
    operator_codes: Sequence[OperatorCode] = slot(ListOf(Table(OperatorCode)))
    subgraphs: Sequence[Subgraph] = slot(ListOf(Table(Subgraph)))
    description: str = slot(TEXT)
    buffers: Sequence[Buffer] = slot(ListOf(Table(Buffer)))  # the first is always empty
    metadata: Sequence[Metadata] = slot(ListOf(Table(Metadata)), 6)
    signature_defs: Sequence[Signature] = slot(ListOf(Table(Signature)))


MODEL = Table(Model)
