"""An operator's options as attributes. Custom operators each keep theirs in a form of their own."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import NamedTuple

from graphport.errors import InvalidModel
from graphport.importer.tflite.driver import FLEX, RULES
from graphport.importer.tflite.file import File
from graphport.schemas import flatbuffer
from graphport.schemas.tflite import tables
from graphport.schemas.tflite.operators import CODES
from graphport.schemas.tflite.options import OPTIONS

# MediaPipe's older operators hold a C struct of ints, which begins with these fields.
_STRIDED = ("padding", "stride_w", "stride_h")
_POOLED = (*_STRIDED, "filter_width", "filter_height", "fused_activation_function")
_STRUCTS = {"Convolution2DTransposeBias": _STRIDED, "MaxPoolingWithArgmax2D": _POOLED, "MaxUnpooling2D": _POOLED}
_ENUMS = {
    "padding": {1: "SAME", 2: "VALID"},
    "fused_activation_function": {0: "NONE", 1: "RELU", 2: "RELU_N1_TO_1", 3: "RELU6"},
}
_MAPS = (
    "AudioSpectrogram",
    "Mfcc",
    "TFLite_Detection_PostProcess",
    "Landmarks2TransformMatrix",
    "TransformTensorBilinear",
)
_FLEX_TABLES = {
    "FlexHashTableV2": "HASHTABLE",
    "FlexInitializeTableV2": "HASHTABLE_IMPORT",
    "FlexLookupTableFindV2": "HASHTABLE_FIND",
    "FlexLookupTableImportV2": "HASHTABLE_IMPORT",
}


class Described(NamedTuple):
    op: str  # the name of its rule
    attributes: dict[str, object]
    defaults: Mapping[str, object]


def describe(operator: tables.Operator, code: tables.OperatorCode, file: File) -> Described:
    if code.is_custom:
        return _custom(code, file.custom_options(operator))
    options = operator.options(code.name)
    if options.pop("kernel_type", None) == "BASIC":
        return Described("_BASIC_LSTM", options, OPTIONS["LSTM"].record.defaults)
    return Described(code.name, options, OPTIONS[code.name].record.defaults if code.name in OPTIONS else {})


def _custom(code: tables.OperatorCode, data: bytes) -> Described:
    name = code.name
    if name in CODES or name.startswith("_") or not name:  # it must not pass for a builtin
        return Described(f"CUSTOM {name}", {}, {})
    if name.startswith(FLEX):
        return _flex(name, _node_def(data))
    if name in _STRUCTS:
        return Described(name, _from_struct(_STRUCTS[name], data), {})
    attributes = _from_map(data) if name in _MAPS else {}
    return Described(name, attributes | {"version": code.version}, {"version": 1})


def _node_def(data: bytes) -> bytes:
    match flatbuffer.decode_flexible(data):
        case [_, bytes(node_def)]:
            return node_def
    raise InvalidModel("its options do not hold a TensorFlow node")


def _flex(name: str, node_def: bytes) -> Described:
    """Those on tables and lists have rules here, which need some of the node's attributes."""
    if name not in RULES and name not in _FLEX_TABLES:
        return Described(name, {"node_def": node_def}, {})
    from graphport.importer.tensorflow.embedded import EmbeddedNode  # few models need that whole reader

    node = EmbeddedNode(node_def)
    if name == "FlexHashTableV2":
        return Described("HASHTABLE", {"table_id": node.attribute("shared_name") or node_def}, {})
    if name in _FLEX_TABLES:
        return Described(_FLEX_TABLES[name], {}, {})
    wanted = RULES[name].keywords
    return Described(name, {key: node.attribute(key) for key in wanted}, {})


def _from_struct(names: tuple[str, ...], data: bytes) -> dict[str, object]:
    try:
        fields = dict(zip(names, struct.unpack_from(f"<{len(names)}i", data)))
        return {name: _ENUMS[name][number] if name in _ENUMS else number for name, number in fields.items()}
    except (struct.error, KeyError):
        raise InvalidModel("its options are damaged, or not those of MediaPipe's operator of this name") from None


def _from_map(data: bytes) -> dict[str, object]:
    options = flatbuffer.decode_flexible(data)
    if not isinstance(options, dict):
        raise InvalidModel("its options are not a map")
    return {str(name): value for name, value in options.items()}
