"""FlatBuffers, read and written from a declaration.

A table is a dataclass whose fields are declared with `slot`, in the schema's order, or a `Record`, which gives a dict:

    @dataclass
    class Layer:
        name: str = slot(TEXT)
        sizes: tuple[int, ...] = slot(Numbers(INT32))
        weights: Array = slot(Block(np.float32))

    layer = decode(Table(Layer), data)

Writing is the `flatbuffers` package's. Reading is done here, because that package checks no offset.
"""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from flatbuffers import flexbuffers, number_types
from numpy.typing import DTypeLike

from graphport.errors import InvalidModel, Unsupported
from graphport.ir import Array

# Offsets may point at the same bytes again and again, so reading is charged for: a number costs 1, and a table as
# many bytes as the smallest one takes. A buffer may cost twice its size, up to this limit.
_MAX_COST = 1 << 24
_TABLE_COST = 8
_OFFSET = struct.Struct("<I")
_VTABLE_OFFSET = struct.Struct("<i")
_VTABLE_SIZE = struct.Struct("<H")


class _Source:
    """The bytes being read. Every access is checked."""

    def __init__(self, data: memoryview) -> None:
        self.data = data
        self._budget = min(2 * len(data), _MAX_COST)

    def require(self, position: int, size: int) -> None:
        if position < 0 or position + size > len(self.data):
            raise InvalidModel(
                f"The file is truncated or damaged: it refers to {size:,} bytes at offset {position:,}, "
                f"but has {len(self.data):,} in all"
            )

    def charge(self, cost: int) -> None:
        self._budget -= cost
        if self._budget < 0:
            raise InvalidModel("The file is damaged: it describes more tables and lists than it has room for")

    def number(self, format: struct.Struct, position: int) -> Any:
        self.require(position, format.size)
        return format.unpack_from(self.data, position)[0]

    def follow(self, position: int) -> int:
        return position + self.number(_OFFSET, position)

    def vector(self, position: int, item_size: int) -> tuple[int, int]:
        """Where the items start, and their number."""
        header = self.follow(position)
        count = self.number(_OFFSET, header)
        start = header + _OFFSET.size
        self.require(start, count * item_size)
        return start, count

    def field_positions(self, table: int) -> dict[int, int]:
        """Where each field that is present lies, by its number."""
        vtable = table - self.number(_VTABLE_OFFSET, table)
        count = max(self.number(_VTABLE_SIZE, vtable) // 2 - 2, 0)
        self.require(vtable + 4, 2 * count)
        offsets = struct.unpack_from(f"<{count}H", self.data, vtable + 4)
        self.charge(_TABLE_COST + count // _TABLE_COST)
        return {number: table + offset for number, offset in enumerate(offsets) if offset}


class Kind:
    """The type of a field. One that is absent from the file has the value `default`."""

    default: Any = None

    def read(self, source: _Source, position: int) -> Any:
        raise NotImplementedError

    def write(self, builder: flatbuffers.Builder, value: Any) -> int:
        """Write what lies outside the table, and return what the table is to hold."""
        raise NotImplementedError

    def place(self, builder: flatbuffers.Builder, number: int, written: Any) -> None:
        builder.PrependUOffsetTRelativeSlot(number, written, 0)

    def is_default(self, value: Any) -> bool:
        return value is None


class Scalar(Kind):
    def __init__(self, flags: Any, default: float = 0) -> None:
        self.flags = flags
        self.format: struct.Struct = flags.packer_type
        self.default = flags.py_type(default)

    def defaulting(self, default: float) -> Scalar:
        return Scalar(self.flags, default)

    def read(self, source: _Source, position: int) -> Any:
        return source.number(self.format, position)

    def write(self, builder: flatbuffers.Builder, value: Any) -> int:
        return self.flags.py_type(value)

    def place(self, builder: flatbuffers.Builder, number: int, written: Any) -> None:
        builder.PrependSlot(self.flags, number, written, None)

    def is_default(self, value: Any) -> bool:
        return value == self.default


BOOL = Scalar(number_types.BoolFlags)
INT8 = Scalar(number_types.Int8Flags)
INT32 = Scalar(number_types.Int32Flags)
INT64 = Scalar(number_types.Int64Flags)
UINT8 = Scalar(number_types.Uint8Flags)
UINT32 = Scalar(number_types.Uint32Flags)
UINT64 = Scalar(number_types.Uint64Flags)
FLOAT32 = Scalar(number_types.Float32Flags)
FLOAT64 = Scalar(number_types.Float64Flags)


class Choice(Scalar):
    """An enum that counts from 0, as the names of its values."""

    def __init__(self, names: Sequence[str], storage: Scalar = INT8, default: str | None = None) -> None:
        super().__init__(storage.flags)
        self.names = names
        self.default = default or names[0]

    def read(self, source: _Source, position: int) -> str:
        index = super().read(source, position)
        if not 0 <= index < len(self.names):
            raise Unsupported(
                f"The file is damaged or too new: it has the number {index} for one of {', '.join(self.names)}"
            )
        return self.names[index]

    def write(self, builder: flatbuffers.Builder, value: str) -> int:
        return self.names.index(value)


class _Text(Kind):
    default = ""

    def read(self, source: _Source, position: int) -> str:
        start, size = source.vector(position, 1)
        source.charge(size // _TABLE_COST)
        return str(source.data[start : start + size], "utf-8", "replace")

    def write(self, builder: flatbuffers.Builder, value: str) -> int:
        return builder.CreateString(value)

    def is_default(self, value: str) -> bool:
        return not value


TEXT = _Text()


class Numbers(Kind):
    """A short vector of numbers, as a tuple. One that is absent is `default`; make it None to tell it from ()."""

    def __init__(self, item: Scalar, default: tuple[()] | None = ()) -> None:
        self.dtype = np.dtype(item.format.format)
        self.code = item.format.format[-1]
        self.default = default

    def read(self, source: _Source, position: int) -> tuple[Any, ...]:
        start, count = source.vector(position, self.dtype.itemsize)
        source.charge(count)
        return struct.unpack_from(f"<{count}{self.code}", source.data, start)

    def write(self, builder: flatbuffers.Builder, value: Sequence[Any]) -> int:
        return builder.CreateNumpyVector(np.array(value, self.dtype))


class Block(Kind):
    """A long vector of numbers, as an array that shares the file's memory."""

    def __init__(self, dtype: DTypeLike, alignment: int = 4) -> None:
        self.dtype = np.dtype(dtype)
        self.alignment = alignment
        self.default = np.frombuffer(b"", dtype)

    def read(self, source: _Source, position: int) -> Array:
        start, count = source.vector(position, self.dtype.itemsize)
        return np.frombuffer(source.data, self.dtype, count, start)

    def write(self, builder: flatbuffers.Builder, value: Array) -> int:
        items = np.asarray(value, self.dtype).ravel()
        builder.Prep(self.alignment, items.nbytes)
        return builder.CreateNumpyVector(items)

    def is_default(self, value: Array) -> bool:
        return np.size(value) == 0


class ListOf(Kind):
    """A vector of tables or of strings."""

    default = ()

    def __init__(self, item: Kind) -> None:
        self.item = item

    def read(self, source: _Source, position: int) -> list[Any]:
        start, count = source.vector(position, _OFFSET.size)
        source.charge(count // 2)
        return [self.item.read(source, start + index * _OFFSET.size) for index in range(count)]

    def write(self, builder: flatbuffers.Builder, value: Sequence[Any]) -> int:
        offsets = [self.item.write(builder, item) for item in value]
        builder.StartVector(_OFFSET.size, len(offsets), _OFFSET.size)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()


class Member(NamedTuple):
    """The value of a union."""

    tag: int
    value: Any


class OneOf(Kind):
    """A union. It takes two of its table's field numbers: one for the tag, then one for the member."""

    def __init__(self, members: Mapping[int, Kind]) -> None:
        self.members = members

    def read_member(self, source: _Source, tag_position: int | None, position: int) -> Member | None:
        tag = 0 if tag_position is None else UINT8.read(source, tag_position)
        if tag == 0:
            return None
        return Member(tag, self.members.get(tag, Record()).read(source, position))

    def write(self, builder: flatbuffers.Builder, value: Member) -> Any:
        return Member(value.tag, self.members[value.tag].write(builder, value.value))

    def place(self, builder: flatbuffers.Builder, number: int, written: Member) -> None:
        UINT8.place(builder, number - 1, written.tag)
        super().place(builder, number, written.value)


class _Field(NamedTuple):
    name: str
    number: int
    kind: Kind


class _Fields(Kind):
    """What the two forms of a table share."""

    def __init__(self, fields: Sequence[tuple[str, Kind, int | None]]) -> None:
        self.fields: list[_Field] = []
        following = 0
        for name, kind, number in fields:
            if number is None:
                number = following + isinstance(kind, OneOf)
            self.fields.append(_Field(name, number, kind))
            following = number + 1
        self.count = following

    def read_fields(self, source: _Source, positions: Mapping[int, int]) -> dict[str, Any]:
        found = {}
        for name, number, kind in self.fields:
            if number not in positions:
                found[name] = kind.default
            elif isinstance(kind, OneOf):
                found[name] = kind.read_member(source, positions.get(number - 1), positions[number])
            else:
                found[name] = kind.read(source, positions[number])
        return found

    def write_fields(self, builder: flatbuffers.Builder, values: Mapping[str, Any]) -> int:
        present = [field for field in self.fields if field.name in values]
        present = [field for field in present if not field.kind.is_default(values[field.name])]
        written = [field.kind.write(builder, values[field.name]) for field in present]
        builder.StartObject(self.count)
        for field, content in zip(present, written):
            field.kind.place(builder, field.number, content)
        return builder.EndObject()


class Table(_Fields):
    """A table, as a dataclass of `slot`s. Fields that it does not declare are skipped."""

    def __init__(self, cls: type) -> None:
        slots = dataclasses.fields(cls)
        super().__init__([(field.name, field.metadata["kind"], field.metadata["number"]) for field in slots])
        self.cls = cls

    def read(self, source: _Source, position: int) -> Any:
        positions = source.field_positions(source.follow(position))
        return self.cls(**self.read_fields(source, positions))

    def write(self, builder: flatbuffers.Builder, value: Any) -> int:
        return self.write_fields(builder, vars(value))


class Record(_Fields):
    """A table, as a dict. A field from a later schema shows as `field_N: True`, so that it can be refused."""

    def __init__(self, **kinds: Kind) -> None:
        super().__init__([(name, kind, None) for name, kind in kinds.items()])
        self.defaults = {name: kind.default for name, kind in kinds.items()}

    def read(self, source: _Source, position: int) -> dict[str, Any]:
        positions = source.field_positions(source.follow(position))
        unknown = {f"field_{number}": True for number in positions if number >= self.count}
        return self.read_fields(source, positions) | unknown

    def write(self, builder: flatbuffers.Builder, value: Mapping[str, Any]) -> int:
        unknown = value.keys() - self.defaults.keys()
        assert not unknown, f"the table has no fields {sorted(unknown)}"
        return self.write_fields(builder, value)


def slot(kind: Kind, number: int | None = None) -> Any:
    """Declare a field of a dataclass. Without a `number`, it follows the one before."""
    return dataclasses.field(default_factory=lambda: kind.default, metadata={"kind": kind, "number": number})


def decode(root: Kind, data: bytes | memoryview) -> Any:
    return root.read(_Source(memoryview(data)), 0)


def encode(root: Kind, value: Any, identifier: bytes | None = None, capacity: int = 1024) -> memoryview:
    """The buffer of `value`. A `capacity` that is large enough saves copying as the buffer grows."""
    builder = flatbuffers.Builder(capacity)
    builder.Finish(root.write(builder, value), identifier)
    return memoryview(builder.Bytes)[builder.Head() :]


def decode_flexible(data: bytes) -> Any:
    """A FlexBuffer: a value that needs no schema, made of dicts, lists, strings and numbers."""
    budget = len(data)

    def plain(reference: flexbuffers.Ref) -> Any:
        nonlocal budget
        budget -= 1
        if budget < 0:
            raise ValueError("it describes more values than it has room for")
        if reference.IsMap:
            entries = reference.AsMap
            return {plain(key): plain(value) for key, value in zip(entries.Keys, entries.Values)}
        if reference.IsVector:
            return [plain(item) for item in reference.AsVector]
        if reference.IsTypedVector:
            return [plain(item) for item in reference.AsTypedVector]
        value = reference.AsStringBytes if reference.IsString else reference.Value
        if isinstance(value, str | bytes):
            budget -= len(value) // _TABLE_COST
        return value

    try:
        return plain(flexbuffers.GetRoot(data))
    except (ArithmeticError, AssertionError, LookupError, RecursionError, TypeError, ValueError, struct.error) as error:
        raise InvalidModel(f"its options are not a sound FlexBuffer: {error}") from None
