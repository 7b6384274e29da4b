"""The sorted key-value table, in LevelDB's layout, that serves as a checkpoint's index."""

import struct
from collections.abc import Iterable, Iterator, Mapping

import google_crc32c

from graphport.errors import InvalidModel
from graphport.schemas.varint import encode_varints, read_varint, read_varints

_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FOOTER_SIZE = 48
_TRAILER_SIZE = 5  # after each block: its compression, and its checksum
_RAW = 0
_SNAPPY = 1
_ENTRIES_PER_BLOCK = 1024
_MAX_KEY = 1 << 12  # a key can reuse the whole of the last one, so without a limit memory would be quadratic


def mask_crc(crc: int) -> int:
    """A CRC-32C as it is stored."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def read_table(data: bytes) -> dict[bytes, bytes]:
    if len(data) < _FOOTER_SIZE or not data.endswith(_MAGIC):
        raise InvalidModel("it does not end as a checkpoint index does, so it is truncated or another kind of file")
    (_, _, offset, size), _ = read_varints(data, len(data) - _FOOTER_SIZE, 4)
    table: dict[bytes, bytes] = {}
    end = 0
    for _, handle in _entries(_block(data, offset, size)):
        (offset, size), _ = read_varints(handle, 0, 2)
        if offset < end:
            raise InvalidModel(f"the block at byte {offset} overlaps the one before")
        table.update(_entries(_block(data, offset, size)))
        end = offset + size + _TRAILER_SIZE
    return table


def write_table(table: Mapping[bytes, bytes]) -> bytes:
    data = bytearray()

    def append_block(entries: Iterable[tuple[bytes, bytes]]) -> bytes:
        block = bytearray()
        restarts = []
        for key, value in entries:  # every key is whole, so a search may start at any of them
            restarts.append(len(block))
            block += encode_varints(0, len(key), len(value)) + key + value
        restarts = restarts or [0]
        block += struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))
        handle = encode_varints(len(data), len(block))
        block.append(_RAW)
        data.extend(block + struct.pack("<I", mask_crc(google_crc32c.value(bytes(block)))))
        return handle

    entries = sorted(table.items())
    blocks = [entries[start : start + _ENTRIES_PER_BLOCK] for start in range(0, len(entries), _ENTRIES_PER_BLOCK)]
    index = [(block[-1][0], append_block(block)) for block in blocks]
    handles = append_block([]) + append_block(index)
    return bytes(data) + handles.ljust(_FOOTER_SIZE - len(_MAGIC), b"\0") + _MAGIC


def _block(data: bytes, offset: int, size: int) -> bytes:
    end = offset + size
    if end + _TRAILER_SIZE > len(data):
        raise InvalidModel(f"a block of {size} bytes at byte {offset} lies outside the file's {len(data)} bytes")
    compression, crc = struct.unpack_from("<BI", data, end)
    if mask_crc(google_crc32c.value(data[offset : end + 1])) != crc:
        raise InvalidModel(f"the block at byte {offset} fails its checksum")
    if compression not in (_RAW, _SNAPPY):
        raise InvalidModel(f"the block at byte {offset} has the unknown compression {compression}")
    return _decompress(data[offset:end]) if compression == _SNAPPY else data[offset:end]


def _entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)  # the restart offsets only speed up a search
    if end < 0:
        raise InvalidModel("a block is shorter than its list of restart points")
    key = b""
    position = 0
    while position < end:
        (shared, unshared, length), start = read_varints(block, position, 3)
        position = start + unshared + length
        if shared > len(key) or shared + unshared > _MAX_KEY or position > end:
            raise InvalidModel(f"an entry with a key of {shared + unshared} and a value of {length} bytes does not fit")
        key = key[:shared] + block[start : start + unshared]
        yield key, block[start + unshared : position]


def _decompress(data: bytes) -> bytes:
    """Raw Snappy, in which early TensorFlow releases wrote the index: literals, and copies of earlier output."""
    size, position = read_varint(data, 0)
    output = bytearray()
    while position < len(data):
        kind = data[position] & 3
        bits = data[position] >> 2
        width = (max(bits - 59, 0), 1, 2, 4)[kind]
        operand = int.from_bytes(data[position + 1 : position + 1 + width], "little")
        position += 1 + width
        if kind == 0:  # a literal
            length = (operand if width else bits) + 1
            output += data[position : position + length]
            position += length
            continue
        if kind == 1:  # a short copy, whose tag also holds the distance's top three bits
            length = 4 + (bits & 7)
            distance = ((bits >> 3) << 8) | operand
        else:
            length = bits + 1
            distance = operand
        if not 0 < distance <= len(output):
            raise InvalidModel("a compressed block copies from before its start")
        start = len(output) - distance
        output += (output[start : start + length] * length)[:length]  # a copy may overlap its own result
    if len(output) != size:
        raise InvalidModel(f"a compressed block of {size} bytes unpacks to {len(output)}")
    return bytes(output)
