"""Node attributes to and from plain Python values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.ir import values

_Type = ir.AttributeType


def encode(name: str, value: Any, declared: ir.AttributeType | None = None) -> ir.Attr:
    """Make an attribute of the schema's type or, for ops without a schema, of the type that the value suggests."""
    if isinstance(value, ir.Attr):
        return value
    kind = declared or _suggested(value)
    match kind:
        case _Type.INT:
            value = values.data_type(value) if isinstance(value, np.dtype | type | str) else value
            return ir.AttrInt64(name, int(value))
        case _Type.FLOAT:
            return ir.AttrFloat32(name, float(value))
        case _Type.INTS:
            return ir.AttrInt64s(name, [int(item) for item in value])
        case _Type.FLOATS:
            return ir.AttrFloat32s(name, [float(item) for item in value])
        case _Type.TENSOR if isinstance(value, np.ndarray | np.generic):
            return ir.AttrTensor(name, values.stored(np.asarray(value)))
    return ir.Attr(name, kind, value)


def decode(attributes: Mapping[str, ir.Attr]) -> dict[str, Any]:
    """Lists become tuples and tensors arrays; subgraphs stay as they are."""
    return {name: _decoded(attributes[name]) for name in attributes}


def _decoded(attribute: ir.Attr) -> object:
    if attribute.type == _Type.TENSOR:
        return values.contents(attribute.value)
    return tuple(attribute.value) if isinstance(attribute.value, list | tuple) else attribute.value


def _suggested(value: object) -> ir.AttributeType:
    if isinstance(value, list | tuple):
        of_item = _suggested(value[0]) if value else _Type.INT
        return ir.AttributeType[of_item.name + "S"]
    if isinstance(value, np.ndarray):
        return _Type.TENSOR
    if isinstance(value, str | bytes):
        return _Type.STRING
    if isinstance(value, ir.Graph):
        return _Type.GRAPH
    return _Type.FLOAT if isinstance(value, float | np.floating) else _Type.INT
