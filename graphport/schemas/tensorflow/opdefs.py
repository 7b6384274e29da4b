"""The signature of every op that TensorFlow registers: its arguments, attributes and defaults.

Files leave out attributes that have their default, and number a node's outputs across all its output
arguments, so a graph cannot be read without this table.
"""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from graphport.errors import InvalidModel
from graphport.schemas.tensorflow import messages
from graphport.schemas.tensorflow.attributes import decode_attribute
from graphport.schemas.tensorflow.dtypes import NUMPY_DTYPES, decode_dtype
from graphport.schemas.tensorflow.messages import Message

_MAX_LIST = 1 << 16  # tensors in one argument: a single number in a file sets it


@dataclass(frozen=True, slots=True)
class Arg:
    """An input or output: one tensor, or a list whose length or types an attribute gives."""

    name: str
    type: int
    type_attr: str
    number_attr: str
    type_list_attr: str
    is_ref: bool

    @property
    def is_list(self) -> bool:
        return bool(self.number_attr or self.type_list_attr)

    def count(self, attrs: Mapping[str, Any]) -> int:
        """The number of tensors, given a node's decoded attributes."""
        if self.type_list_attr:
            return len(attrs[self.type_list_attr])
        count = attrs[self.number_attr] if self.number_attr else 1
        if not 0 <= count <= _MAX_LIST:
            raise InvalidModel(f"attribute {self.number_attr!r} is {count}, but must be from 0 to {_MAX_LIST}")
        return count

    def dtypes(self, attrs: Mapping[str, Any]) -> list[np.dtype]:
        """The dtype of each tensor, given a node's decoded attributes."""
        if self.type_list_attr:
            return attrs[self.type_list_attr]
        return [attrs[self.type_attr] if self.type_attr else decode_dtype(self.type)] * self.count(attrs)


@dataclass(frozen=True, slots=True)
class Attr:
    kind: str  # "int", "list(type)", ...
    default: Message | None  # an AttrValue
    allowed: frozenset[Any] | None  # dtypes or strings; None if any value will do


@dataclass(frozen=True, slots=True)
class OpDef:
    name: str
    inputs: tuple[Arg, ...]
    outputs: tuple[Arg, ...]
    attrs: dict[str, Attr]
    is_stateful: bool

    @classmethod
    def decode(cls, proto: Message) -> "OpDef":
        """From an `OpDef` message: an entry of the table, or a library function's signature."""
        attrs = {
            attr.name: Attr(attr.type, attr.default_value if attr.HasField("default_value") else None, _allowed(attr))
            for attr in proto.attr
        }
        return cls(proto.name, _args(proto.input_arg), _args(proto.output_arg), attrs, proto.is_stateful)

    def output_dtypes(self, attrs: Mapping[str, Any]) -> list[np.dtype]:
        """The dtype of each of a node's outputs, given its decoded attributes."""
        return [dtype for arg in self.outputs for dtype in arg.dtypes(attrs)]

    def defaults(self) -> dict[str, object]:
        """The decoded value of each attribute that has a default."""
        return {name: decode_attribute(a.default, a.kind) for name, a in self.attrs.items() if a.default is not None}


@cache
def find_op(name: str) -> OpDef | None:
    """The signature of a built-in op, or None if TensorFlow has no op of this name."""
    return OpDef.decode(_table()[name]) if name in _table() else None


@cache
def _table() -> dict[str, Message]:
    data = zlib.decompress(Path(__file__).with_name("opdefs.pb.zlib").read_bytes())
    return {op.name: op for op in messages.OpList.FromString(data).op}


def _args(protos: Iterable[Message]) -> tuple[Arg, ...]:
    return tuple(Arg(a.name, a.type, a.type_attr, a.number_attr, a.type_list_attr, a.is_ref) for a in protos)


def _allowed(attr: Message) -> frozenset[Any] | None:
    values = attr.allowed_values.list
    dtypes = [NUMPY_DTYPES[number] for number in values.type if number in NUMPY_DTYPES]
    return frozenset([*dtypes, *(text.decode(errors="replace") for text in values.s)]) or None
