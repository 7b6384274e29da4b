"""Parses a large graph file without copying its weights.

Protobuf would hold every constant twice more. So the large ones are cut out before parsing, and `content_span` says
where in the file each one lies.
"""

from google.protobuf.descriptor import Descriptor

from graphport.errors import InvalidModel
from graphport.schemas.tensorflow import messages
from graphport.schemas.varint import encode_varints, read_varint
from graphport.sources import Contents

_LARGE = 1 << 16  # bytes
_MAX_DEPTH = 12  # of messages, from a SavedModel down to a constant in one of its functions
_VARINT = 0
_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}


def without_large_tensors(data: Contents, descriptor: Descriptor) -> bytes:
    """The serialized message in `data`, with a span in place of each large `tensor_content`."""
    return _strip(data, 0, len(data), descriptor, _MAX_DEPTH)


def _strip(data: Contents, position: int, end: int, descriptor: Descriptor, depth: int) -> bytes:
    pieces: list[bytes] = []
    copied = position
    while position < end:
        begin = position
        tag, position = read_varint(data, position)
        number = tag >> 3
        wire_type = tag & 7
        if wire_type in _FIXED_SIZES:
            position += _FIXED_SIZES[wire_type]
            continue
        size, position = read_varint(data, position)
        if wire_type == _VARINT:
            continue
        start = position
        position = position + size
        if wire_type != _DELIMITED or position > end:
            raise InvalidModel(f"the field at byte {begin} is malformed, or runs past the end")
        field = descriptor.fields_by_number.get(number) if size >= _LARGE and depth else None
        if field is not None and field.name == "tensor_content":
            pieces += data[copied:begin], messages.TensorProto(content_span=[start, size]).SerializeToString()
            copied = position
        elif field is not None and field.message_type is not None:
            inner = _strip(data, start, position, field.message_type, depth - 1)
            pieces += data[copied:begin], encode_varints(tag, len(inner)), inner
            copied = position
    return b"".join([*pieces, data[copied:end]])
