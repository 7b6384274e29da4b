"""ONNX's text syntax, as in a `.onnxtxt` file.

It has no place for a node's doc string or a weight's metadata, which say where gradients stop and what is frozen. So
those travel in the model's own metadata.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import onnx
import onnx.parser
import onnx.printer
from google.protobuf.message import DecodeError

from graphport.errors import InvalidModel, Unsupported
from graphport.ir.proto import bodies_of, node_protos
from graphport.ir.values import TRAINABLE

DEEPEST = 64  # nested brackets; ONNX's parser recurses without a limit

_NOTE = "graphport.note "
_TRAINABLE = "graphport.trainable "


def to_text(model: onnx.ModelProto) -> str:
    """Text that is seen to load again. The model is changed."""
    for node in _nodes(model):
        for attribute in node.attribute:
            if attribute.HasField("t"):
                attribute.t.ClearField("name")  # the printer would quote it, and the parser takes no quotes there
        if node.op_type == "Identity" and node.doc_string:
            model.metadata_props.add(key=_NOTE + node.output[0], value=node.doc_string)
    for weight in _described(model):
        for entry in weight.metadata_props:
            if entry.key == TRAINABLE:
                model.metadata_props.add(key=_TRAINABLE + weight.name, value=entry.value)
    try:
        text = onnx.printer.to_text(model)
        from_text(text)
    except (InvalidModel, UnicodeError):
        raise Unsupported(
            "ONNX's text syntax cannot hold this model: it has no form for 4-bit, complex or sparse tensors, "
            "or for bytes that are not UTF-8. Write a .onnx file"
        ) from None
    return text


def from_text(text: str) -> onnx.ModelProto:
    _require_shallow(text)
    try:
        model = onnx.parser.parse_model(text)
    except (onnx.parser.ParseError, DecodeError, ValueError, IndexError, RuntimeError) as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        raise InvalidModel(f"This is not a model in ONNX's text syntax: {' '.join(cause.split())[:300]}") from None
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    for node in _nodes(model):
        note = metadata.pop(_NOTE + node.output[0], None) if node.output else None
        if note:
            node.doc_string = note
    for weight in _described(model):
        if stated := metadata.pop(_TRAINABLE + weight.name, None):
            weight.metadata_props.add(key=TRAINABLE, value=stated)
    onnx.helper.set_model_props(model, metadata)
    return model


def _nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return node_protos(*bodies_of(model))


def _described(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    return [*model.graph.input, *model.graph.value_info]


def _require_shallow(text: str) -> None:
    code = re.sub(r'"(?:\\.|[^"\\])*"|#.*', "", text)  # without strings and comments
    depth = 0
    for bracket in re.findall(r"[{}()]", code):
        depth += 1 if bracket in "{(" else -1
        if depth > DEEPEST:
            raise InvalidModel(f"The text is nested more than {DEEPEST} deep")
