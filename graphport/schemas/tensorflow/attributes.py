"""`AttrValue`, to and from Python values. Kinds are named as in an OpDef: "int", "list(type)", ...

| kind | Python |
|---|---|
| string | `str`; bytes that are not UTF-8 survive as surrogates (see `encoded`) |
| int, float, bool | the same |
| type | a NumPy dtype |
| shape | a tuple with None for an unknown size, or None for an unknown rank |
| tensor | a NumPy array |
| func | a `FunctionRef` |
| list(...) | a list of those |
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from graphport.errors import InvalidModel
from graphport.maths.text.strings import encoded
from graphport.schemas.tensorflow import messages
from graphport.schemas.tensorflow.dtypes import decode_dtype, encode_dtype
from graphport.schemas.tensorflow.messages import Message
from graphport.schemas.tensorflow.tensors import decode_shape, decode_tensor, encode_shape, encode_tensor


@dataclass(frozen=True)
class FunctionRef:
    """A library function, with the `AttrValue`s that fill its placeholders."""

    name: str
    attrs: Mapping[str, Message] = field(default_factory=dict)


class _Codec(NamedTuple):
    field: str
    decode: Callable[[Any], Any]
    encode: Callable[[Any], Any]


_CODECS = {
    "string": _Codec("s", lambda data: data.decode(errors="surrogateescape"), encoded),
    "int": _Codec("i", int, int),
    "float": _Codec("f", float, float),
    "bool": _Codec("b", bool, bool),
    "type": _Codec("type", decode_dtype, encode_dtype),
    "shape": _Codec("shape", decode_shape, encode_shape),
    "tensor": _Codec("tensor", decode_tensor, encode_tensor),
    "func": _Codec(
        "func",
        lambda func: FunctionRef(func.name, func.attr),
        lambda func: messages.NameAttrList(name=func.name, attr=func.attrs),
    ),
}
_CODECS |= {f"list({kind})": codec for kind, codec in _CODECS.items()}


def decode_attribute(proto: Message, kind: str) -> Any:
    codec = _CODECS.get(kind)
    found = proto.WhichOneof("value")
    if codec is not None:
        if kind.startswith("list"):
            if found in ("list", None):  # old files leave an empty list unset
                return [codec.decode(item) for item in getattr(proto.list, codec.field)]
        elif found == codec.field:
            return codec.decode(getattr(proto, found))
    raise InvalidModel(f"expected a value of type {kind}, but the field {found!r} is set")


def encode_attribute(value: Any, kind: str) -> Message:
    codec = _CODECS[kind]
    if kind.startswith("list"):
        return messages.AttrValue(list={codec.field: [codec.encode(item) for item in value]})
    return messages.AttrValue(**{codec.field: codec.encode(value)})
