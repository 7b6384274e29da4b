"""Reads ONNX files. The model keeps its opset, functions and metadata; external weights are mapped, not read."""

from __future__ import annotations

import re
from pathlib import Path

import onnx
import onnx.parser
import onnx_ir as ir
from google.protobuf.message import DecodeError

from graphport.errors import InvalidModel, Unsupported, raise_all
from graphport.importer.onnx import structure, tensors
from graphport.ir import Graph
from graphport.ir.proto import from_proto

_DEEPEST_TEXT = 64  # nested brackets; ONNX's text parser recurses without a limit


def read(path: Path) -> Graph:
    return convert(parse(path), tensors.Files(path))


def from_memory(proto: onnx.ModelProto) -> Graph:
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    return convert(copy, None)


def parse(path: Path) -> onnx.ModelProto:
    if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
        raise InvalidModel("The file is larger than 2 GiB, which no ONNX file can be; larger models use external data")
    return _parse_text(path) if path.suffix.lower() == ".onnxtxt" else parse_bytes(path.read_bytes())


def parse_bytes(data: bytes) -> onnx.ModelProto:
    try:
        proto = onnx.ModelProto.FromString(data)
    except DecodeError:
        raise InvalidModel("This is not an ONNX model, or it is truncated, damaged or nested too deeply") from None
    if not proto.HasField("graph") or not proto.graph.output:
        raise InvalidModel("This is not an ONNX model, or it is truncated: it has no graph with outputs")
    return proto


def convert(proto: onnx.ModelProto, files: tensors.Files | None, *, own_ops: bool = False) -> Graph:
    """Check the model and take it into the IR. Everything that is wrong with it is reported together."""
    if proto.training_info:
        raise Unsupported("The model carries training_info, which graphport would lose")
    faults = [structure.unknown_ops(proto, own_ops), *structure.faults(proto), *tensors.faults(proto, files)]
    raise_all(faults)
    tensors.densify(proto)
    try:
        model = from_proto(proto)
    except ir.serde.SerdeError as error:
        while error.__cause__ is not None:
            error = error.__cause__  # type: ignore[assignment]
        raise InvalidModel(f"The model is malformed: {error}") from None
    if files is not None:
        tensors.attach(model, files)
    structure.sort(model)
    return Graph(model, origin="onnx")


def _parse_text(path: Path) -> onnx.ModelProto:
    try:
        text = path.read_text("utf-8-sig")
        depth = 0
        for bracket in re.findall(r"[{}()]", text):
            depth += 1 if bracket in "{(" else -1
            if depth > _DEEPEST_TEXT:
                raise InvalidModel(f"The text is nested more than {_DEEPEST_TEXT} deep")
        return onnx.parser.parse_model(text)
    except (UnicodeDecodeError, onnx.parser.ParseError, DecodeError, ValueError, IndexError, RuntimeError) as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        raise InvalidModel(
            f"This is not a model in ONNX's text syntax (UTF-8): {' '.join(cause.split())[:300]}"
        ) from None
