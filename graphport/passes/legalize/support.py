"""Whether ONNX allows, and onnxruntime has a kernel for, an op on given types. The installed onnxruntime is asked."""

from __future__ import annotations

import functools

import onnx_ir as ir

from graphport import backend
from graphport.ir.signatures import has_function, signature

Types = frozenset[tuple[str, ir.DataType]]  # the type that each of the schema's variables has

_UNLOADABLE = {ir.DataType.COMPLEX64, ir.DataType.COMPLEX128}


def runs(node: ir.Node, opset: int) -> bool:
    """Nodes of other domains are left for onnxruntime itself to judge."""
    return bool(node.domain) or accepts(node.op_type, opset, types_of(node, opset))


def types_of(node: ir.Node, opset: int) -> Types:
    found = signature(node.op_type, opset)
    if found is None:
        return frozenset()
    inputs = node.inputs[: found.schema.max_input]  # at an earlier opset, the rest are attributes
    slots = [(found.input_variable(i), value) for i, value in enumerate(inputs) if value is not None]
    slots += [(found.output_variable(i), value) for i, value in enumerate(node.outputs)]
    return frozenset((name, value.type.dtype) for name, value in slots if isinstance(value.type, ir.TensorType))


@functools.cache
def accepts(op_type: str, opset: int, types: Types) -> bool:
    found = signature(op_type, opset)
    if found is None:  # onnxruntime keeps a few extensions in ONNX's own domain
        return bool(backend.kernels("", op_type, opset))
    if any(kind not in found.allowed[name] or kind in _UNLOADABLE for name, kind in types):
        return False
    kernels = backend.kernels("", op_type, found.schema.since_version)
    if op_type == "Constant":
        return True
    if not kernels:  # onnxruntime expands such an op's function, whose body we trust only for the usual type
        return has_function(found.schema) and all(kind in (ir.DataType.FLOAT, ir.DataType.INT64) for _, kind in types)
    # onnxruntime itself computes float16 in float32 where it has to.
    widened = {(name, ir.DataType.FLOAT if kind == ir.DataType.FLOAT16 else kind) for name, kind in types}
    return any(
        all(name not in limits or kind in limits[name] for name, kind in choice)
        for limits in kernels
        for choice in (types, widened)
    )
