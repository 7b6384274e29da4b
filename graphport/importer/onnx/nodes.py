"""Checks each standard node against its op's schema, so that no later step meets a malformed one."""

from __future__ import annotations

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from graphport import backend
from graphport.errors import GraphportError, InvalidModel, Unsupported
from graphport.ir import values
from graphport.ir.signatures import Signature, signature

_REQUIRED = onnx.defs.OpSchema.FormalParameterOption.Single


def faults(model: ir.Model) -> Iterator[GraphportError]:
    newest = onnx.defs.onnx_opset_version()
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        if not 0 < root.opset_imports.get("", 1) <= newest:
            yield Unsupported(f"The model has opset {root.opset_imports['']}; the installed onnx knows 1 to {newest}")
            continue
        for graph in values.graphs_in(root):
            for node in graph:
                for cause in _causes(node, root.opset_imports.get(node.domain)):
                    yield InvalidModel(cause, op=node.op_type, node=_label(node))


def _label(node: ir.Node) -> str | None:
    if node.name:
        return node.name
    return node.outputs[0].name if node.outputs else ""


def _causes(node: ir.Node, opset: int | None) -> Iterator[str]:
    is_text = isinstance(node.op_type, str) and isinstance(node.domain, str)
    if not is_text or not onnx.defs.has(node.op_type, node.domain):
        return  # a call, an extension or an unknown op
    if opset is None or not 0 < opset < 2**31:
        yield f"the model names no opset for the domain {node.domain or 'ai.onnx'!r}"
    elif found := signature(node.op_type, opset, node.domain):
        yield from _miscounts(node, found)
        for name, attribute in node.attributes.items():
            if attribute.type != found.attributes.get(name) and not str(name).startswith("__"):
                yield f"{node.op_type} has no attribute {name!r} of type {attribute.type.name.lower()} at opset {opset}"
        for name in found.required_attributes:
            if name not in node.attributes:
                yield f"it lacks the attribute {name!r}"
    elif not backend.kernels(node.domain, node.op_type, opset):  # onnxruntime had some ops before ONNX did
        yield f"{node.op_type} does not exist yet at the model's opset, {opset}"


def _miscounts(node: ir.Node, found: Signature) -> Iterator[str]:
    schema = found.schema
    if not schema.min_input <= len(node.inputs) <= schema.max_input:
        yield f"{node.op_type} cannot take {len(node.inputs)} inputs"
    if not max(schema.min_output, 1) <= len(node.outputs) <= schema.max_output:
        yield f"{node.op_type} cannot give {len(node.outputs)} outputs"
    if None in node.inputs:
        for formal, value in zip(schema.inputs, node.inputs):
            if value is None and formal.option == _REQUIRED:
                yield f"it lacks the input {formal.name}"
    body = next(values.subgraphs(node), None)
    if node.op_type == "Loop" and body is not None:
        if (len(body.inputs), len(body.outputs)) != (len(node.inputs), len(node.outputs) + 1):
            yield f"its body has {len(body.inputs)} inputs and {len(body.outputs)} outputs, which does not fit it"
    elif node.op_type == "If" and any(len(body.outputs) != len(node.outputs) for body in values.subgraphs(node)):
        yield f"both branches must give its {len(node.outputs)} outputs"
