"""Whether ONNX allows, and onnxruntime has a kernel for, an op on given types. The installed onnxruntime is asked."""

from __future__ import annotations

import functools

import onnx_ir as ir

from graphport import backend
from graphport.ir.signatures import has_function, signature

Types = frozenset[tuple[str, ir.DataType]]  # the type that each of the schema's variables has

_UNLOADABLE = {ir.DataType.COMPLEX64, ir.DataType.COMPLEX128}
_USUAL = {ir.DataType.FLOAT, ir.DataType.INT64}
_WIDENED = {ir.DataType.FLOAT16: ir.DataType.FLOAT}

_verdicts: dict[tuple[object, ...], bool] = {}  # every node is asked about several times


def runs(node: ir.Node, opset: int) -> bool:
    """Nodes of other domains are left for onnxruntime itself to judge."""
    if node.domain:
        return True
    key = (node.op_type, opset, len(node.inputs), *[_element_type(value) for value in (*node.inputs, *node.outputs)])
    if key not in _verdicts:
        _verdicts[key] = accepts(node.op_type, opset, types_of(node, opset))
    return _verdicts[key]


def _element_type(value: ir.Value | None) -> ir.DataType | None:
    return value.dtype if value is not None and type(value.type) is ir.TensorType else None


def types_of(node: ir.Node, opset: int) -> Types:
    found = signature(node.op_type, opset)
    if found is None:
        return frozenset()
    inputs = node.inputs[: found.schema.max_input]  # at an earlier opset, the rest are attributes
    typed = [(found.input_variable(index), value) for index, value in enumerate(inputs) if value is not None]
    typed += [(found.output_variable(index), value) for index, value in enumerate(node.outputs)]
    return frozenset((variable, value.type.dtype) for variable, value in typed if isinstance(value.type, ir.TensorType))


@functools.cache
def accepts(op_type: str, opset: int, types: Types) -> bool:
    found = signature(op_type, opset)
    if found is None:  # onnxruntime keeps a few extensions in ONNX's own domain
        return bool(backend.kernels("", op_type, opset))
    if any(dtype not in found.allowed[variable] or dtype in _UNLOADABLE for variable, dtype in types):
        return False
    if op_type == "Constant":
        return True
    kernels = backend.kernels("", op_type, found.schema.since_version)
    if not kernels:  # onnxruntime expands such an op's function, whose body we trust only for the usual types
        return has_function(found.schema) and all(dtype in _USUAL for _, dtype in types)
    # onnxruntime itself computes float16 in float32 where it has to.
    widened = frozenset((variable, _WIDENED.get(dtype, dtype)) for variable, dtype in types)
    return any(_takes(limits, types) or _takes(limits, widened) for limits in kernels)


def _takes(limits: backend.TypeLimits, types: Types) -> bool:
    return all(variable not in limits or dtype in limits[variable] for variable, dtype in types)
