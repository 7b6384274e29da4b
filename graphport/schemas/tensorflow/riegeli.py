"""Reads a Riegeli/records file, the container of a chunked SavedModel. Its hashes are not checked."""

from __future__ import annotations

import struct
from collections.abc import Iterator

import brotli

from graphport.errors import InvalidModel, Unsupported
from graphport.schemas.varint import read_varint, read_varints
from graphport.sources import Contents

LARGEST_RATIO = 1000  # of the records' size to the file's, once they pass `_SMALL_ENOUGH`

_SMALL_ENOUGH = 256 << 20
_BLOCK = 1 << 16  # each block starts with a header, which may interrupt anything
_BLOCK_HEADER = 24
_CHUNK_HEADER = struct.Struct("<8xQ8xc7sQ")  # the data's size, its type, the number of records and their size
_SIMPLE = b"r"
_BROTLI = ord("b")


def records(file: Contents) -> Iterator[bytes]:
    starts = range(0, len(file), _BLOCK)
    data = memoryview(b"".join(file[start + _BLOCK_HEADER : start + _BLOCK] for start in starts))
    budget = max(_SMALL_ENOUGH, LARGEST_RATIO * len(file))
    position = 0
    while position < len(data):
        if position + _CHUNK_HEADER.size > len(data):
            raise InvalidModel("it ends inside a chunk")
        size, kind, count_bytes, decoded_size = _CHUNK_HEADER.unpack_from(data, position)
        count = int.from_bytes(count_bytes, "little")
        start = position + _CHUNK_HEADER.size
        if start + size > len(data):
            raise InvalidModel("it ends inside a chunk")
        budget -= decoded_size + 10 * count
        if budget < 0:
            raise InvalidModel(f"it would unpack to over {LARGEST_RATIO} times its size")
        if count and kind != _SIMPLE:
            raise Unsupported("Its records are transposed, which TensorFlow never does")
        if count:
            yield from _simple_chunk(bytes(data[start : start + size]), count, decoded_size)
        position = max(start + size, position + count)  # a chunk is padded to a byte for each record


def _simple_chunk(data: bytes, count: int, decoded_size: int) -> Iterator[bytes]:
    length, start = read_varint(data, 1)
    sizes, _ = read_varints(_unpacked(data[start : start + length], data[0], 10 * count), 0, count)
    contents = _unpacked(data[start + length :], data[0], decoded_size)
    if sum(sizes) != len(contents):
        raise InvalidModel("the sizes of its records do not add up")
    position = 0
    for size in sizes:
        yield contents[position : position + size]
        position += size


def _unpacked(data: bytes, compression: int, limit: int) -> bytes:
    if not compression:
        return data
    if compression != _BROTLI:
        raise Unsupported("Its records are compressed with another method than Brotli, which TensorFlow uses")
    _, start = read_varint(data, 0)
    try:
        unpacked: bytes = brotli.Decompressor().process(data[start:], output_buffer_limit=limit + 1)
    except brotli.error:
        raise InvalidModel("a chunk does not decompress") from None
    return unpacked
