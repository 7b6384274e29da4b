"""From files to a ModelProto, and to the data that lies outside it."""

from __future__ import annotations

import functools
from pathlib import Path

import google_crc32c
import numpy as np
import onnx
from google.protobuf.message import DecodeError

from graphport import formats, sources
from graphport.errors import InvalidModel, Unsupported
from graphport.importer.folder import stays_beside
from graphport.ir import Array
from graphport.schemas import gport, onnx_text


def parse(path: Path, format: str) -> onnx.ModelProto:
    if format == "gport":
        return _parse_bytes(_model_in_gport(path))
    if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
        raise InvalidModel("The file is larger than 2 GiB, which no ONNX file can be; larger models use external data")
    return _parse_text(path) if path.suffix.lower() == ".onnxtxt" else _parse_bytes(path.read_bytes())


class Data:
    """The external data of one model. Each file is read once, and must lie in the model's folder."""

    def __init__(self, model: Path, format: str) -> None:
        self._model = model
        self._itself = format == "gport"
        self._maps: dict[str, Array] = {}

    def read(self, location: str, offset: int, length: int) -> Array:
        if location not in self._maps:
            try:
                self._maps[location] = np.frombuffer(sources.read(self._find(location)), np.uint8)
            except (OSError, ValueError, RuntimeError) as error:
                raise InvalidModel(f"keeps its external data in {location!r}, which cannot be read: {error}") from None
        data = self._maps[location]
        if offset + length > data.size:
            raise InvalidModel(
                f"lies beyond the end of its external data {location!r}, which is truncated at {data.size:,} bytes"
            )
        return data[offset : offset + length]

    def _find(self, location: str) -> Path:
        if self._itself:
            if location != gport.LOCATION:
                raise InvalidModel(f"refers to {location!r}, but a .gport file holds all of its data")
            return self._model
        path = self._model.parent / location
        claim = f"keeps its external data in {location!r}, which is"
        if Path(location).is_absolute() or ".." in Path(location).parts or not stays_beside(self._model, path):
            raise InvalidModel(f"{claim} outside the model's folder")
        if not path.is_file():
            raise InvalidModel(f"{claim} missing from the model's folder")
        if path.stat().st_size < 200 and path.read_bytes().startswith(formats.LFS_POINTER):
            raise InvalidModel(f"{claim} a Git LFS pointer; run `git lfs pull`")
        return path


def _parse_bytes(data: bytes) -> onnx.ModelProto:
    try:
        proto = onnx.ModelProto.FromString(data)
    except DecodeError:
        raise InvalidModel("This is not an ONNX model, or it is truncated, damaged or nested too deeply") from None
    if not proto.HasField("graph"):
        raise InvalidModel("This is not an ONNX model, or it is truncated: it has no graph")
    return proto


def _parse_text(path: Path) -> onnx.ModelProto:
    try:
        return onnx_text.from_text(path.read_text("utf-8-sig"))
    except UnicodeError:
        raise InvalidModel("This is not a model in ONNX's text syntax, which is UTF-8") from None


def _model_in_gport(path: Path) -> bytes:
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
                f"The file is truncated or damaged: it has {size:,} bytes, and its header says otherwise"
            )
        if functools.reduce(google_crc32c.extend, iter(lambda: file.read(1 << 20), b""), 0) != header.checksum:
            raise InvalidModel("The file is damaged: its checksum is wrong")
        file.seek(header.model_offset)
        return file.read()
