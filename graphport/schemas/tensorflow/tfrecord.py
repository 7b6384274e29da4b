"""TFRecord files: each record is its length, a checksum of that, its bytes, and a checksum of those."""

from __future__ import annotations

import struct

import google_crc32c

from graphport.errors import InvalidInput
from graphport.schemas.tensorflow.table import mask_crc

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")


def read_records(data: bytes) -> list[bytes]:
    records: list[bytes] = []
    offset = 0
    while offset < len(data):
        start = offset + _HEADER.size
        try:
            length, _ = _HEADER.unpack_from(data, offset)
            (checksum,) = _FOOTER.unpack_from(data, start + length)
        except (struct.error, OverflowError):
            raise InvalidInput(f"Record {len(records)} is cut short, or the file is no plain TFRecord") from None
        record = data[start : start + length]
        if mask_crc(google_crc32c.value(record)) != checksum:
            raise InvalidInput(f"Record {len(records)} is damaged")
        records.append(record)
        offset = start + length + _FOOTER.size
    return records
