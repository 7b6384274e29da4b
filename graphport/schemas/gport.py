"""The layout of a `.gport` file: a header, the weights, then a ModelProto that refers to them as external data."""

from __future__ import annotations

import struct
from typing import NamedTuple

MAGIC = b"\x89GPORT\r\n"
VERSION = 1

LOCATION = "."  # what external data calls the file itself
ORIGIN = "graphport.origin"  # keys in the model's metadata
ANALYZED = "graphport.analysed"  # as version 1 spells it


class Header(NamedTuple):
    magic: bytes
    version: int
    checksum: int  # CRC-32C of everything after the header
    model_offset: int
    model_length: int


HEADER = struct.Struct("<8sIIQQ")
