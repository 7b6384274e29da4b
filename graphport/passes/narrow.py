"""Turns every float64 of a graph into float32."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from graphport.errors import Unsupported
from graphport.ir import Graph, values
from graphport.ir.analysis import analyze
from graphport.ir.own import own
from graphport.passes.lower import is_backprop, lower
from graphport.passes.prepare import prepare, prepared

_NARROWER = {ir.DataType.DOUBLE: ir.DataType.FLOAT, ir.DataType.COMPLEX128: ir.DataType.COMPLEX64}
_NAMING_A_TYPE = ("to", "dtype", "output_datatype", "stash_type")  # attributes


def narrow_to_float32(graph: Graph) -> None:
    """A graph that has no float64 stays as it is."""
    typed = graph if graph.analyzed else prepared(graph)
    if next(_wide_values(typed), None) is None:
        return
    prepare(graph)
    lower(graph, keep=is_backprop)
    for node in graph.nodes():
        _narrow_attributes(node)
    for value in list(_wide_values(graph)):
        assert value.type is not None
        value.type = _narrowed_type(value.type)
        if value.is_initializer() and value.const_value is not None:
            value.const_value = _narrowed(value.const_value)
    analyze(graph, trust=True)


def _narrow_attributes(node: ir.Node) -> None:
    is_bitwise = node.op_type == "BitCast" and any(map(_is_wide, (*node.inputs, *node.outputs)))
    if is_bitwise or node.outputs[0].meta.get("needs_float64"):
        raise Unsupported("it needs every bit of a float64, so it cannot be narrowed", op=node.op_type, node=node.name)
    for name, attribute in list(node.attributes.items()):
        if attribute.type == ir.AttributeType.TENSOR and not own(node):
            node.attributes[name] = ir.AttrTensor(name, _narrowed(attribute.value))
        elif attribute.type == ir.AttributeType.INT and name in _NAMING_A_TYPE:
            node.attributes[name] = ir.AttrInt64(name, int(_NARROWER.get(attribute.value, attribute.value)))


def _wide_values(graph: Graph) -> Iterator[ir.Value]:
    for body in values.graphs_in(graph.model.graph):
        yield from filter(_is_wide, values.values_in(body))


def _is_wide(value: ir.Value | None) -> bool:
    return value is not None and value.dtype in _NARROWER


def _narrowed_type(wide: ir.TypeProtocol) -> ir.TypeProtocol:
    if isinstance(wide, ir.SequenceType | ir.OptionalType):
        return type(wide)(_narrowed_type(wide.elem_type))
    assert wide.dtype is not None
    return ir.TensorType(_NARROWER[wide.dtype])


def _narrowed(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A finite number stays finite: the largest float64, as a bound or a mask, becomes the largest float32."""
    if tensor.dtype not in _NARROWER:
        return tensor
    array = tensor.numpy()
    largest = np.finfo(np.float32).max
    if tensor.dtype == ir.DataType.DOUBLE:
        array = np.where(np.isinf(array), array, array.clip(-largest, largest))
    return values.stored(array.astype(_NARROWER[tensor.dtype].numpy()))
