"""Reads graphport's own file, the only one that may hold backprop ops."""

from __future__ import annotations

import functools
from pathlib import Path

import google_crc32c
import onnx

from graphport.errors import InvalidModel, Unsupported
from graphport.importer import onnx as onnx_importer
from graphport.importer.onnx.tensors import Files
from graphport.ir import Array, Graph
from graphport.ir.analysis import analyse
from graphport.schemas import gport


class _Itself(Files):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._name = path.name

    def read(self, location: str, offset: int, length: int) -> Array:
        if location != gport.LOCATION:
            raise InvalidModel(f"refers to {location!r}, but a .gport file holds all of its data")
        return super().read(self._name, offset, length)


def read(path: Path) -> Graph:
    graph = onnx_importer.convert(parse(path), _Itself(path), own_ops=True)
    notes = graph.model.metadata_props
    graph.origin = notes.pop(gport.ORIGIN, "gport")
    if notes.pop(gport.ANALYSED, None):
        analyse(graph, trust=True)
    return graph


def parse(path: Path) -> onnx.ModelProto:
    with path.open("rb") as file:
        head = file.read(gport.HEADER.size)
        if not head.startswith(gport.MAGIC):
            raise InvalidModel("This is not a .gport file: it does not start with the format's mark")
        header = gport.Header(*gport.HEADER.unpack(head.ljust(gport.HEADER.size, b"\0")))
        if header.version > gport.VERSION:
            raise Unsupported(
                f"The file has format version {header.version}; upgrade graphport, which reads up to {gport.VERSION}"
            )
        if (size := path.stat().st_size) != header.model_offset + header.model_length:
            raise InvalidModel(
                f"The file is truncated or damaged: it has {size:,} bytes, which its header does not say"
            )
        if functools.reduce(google_crc32c.extend, iter(lambda: file.read(1 << 20), b""), 0) != header.checksum:
            raise InvalidModel("The file is damaged: its checksum is wrong")
        file.seek(header.model_offset)
        return onnx_importer.parse_bytes(file.read())
