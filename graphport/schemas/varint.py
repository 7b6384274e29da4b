"""Protobuf's variable-length integers, which TensorFlow also uses outside protobuf."""

from graphport.errors import InvalidModel
from graphport.sources import Contents


def read_varint(data: Contents, position: int) -> tuple[int, int]:
    """The number at `position`, and the position after it."""
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, position + count + 1
    raise InvalidModel(f"the number at byte {position} is cut short or too long")


def read_varints(data: bytes, position: int, count: int) -> tuple[list[int], int]:
    """`count` numbers from `position` on, and the position after them."""
    values = []
    for _ in range(count):
        value, position = read_varint(data, position)
        values.append(value)
    return values, position


def encode_varints(*values: int) -> bytes:
    encoded = bytearray()
    for value in values:
        while value >= 0x80:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)
