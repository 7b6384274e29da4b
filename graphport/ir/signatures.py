"""ONNX's op schemas, read once into the few facts that the builder needs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir

from graphport.ir import attributes

OPSET = 21  # what rules are written in; every later opset only adds to it
NEWEST_OPSET = 28  # that onnxruntime loads


@dataclass(frozen=True, eq=False)
class Signature:
    schema: onnx.defs.OpSchema
    inputs: tuple[str, ...]  # the type variable of each; a variadic's stands for all that follow
    outputs: tuple[str, ...]
    allowed: dict[str, frozenset[ir.DataType]]  # the tensor types that each variable admits
    attributes: dict[str, ir.AttributeType]
    defaults: dict[str, Any]
    required_attributes: tuple[str, ...]
    required_outputs: int

    def input_variable(self, index: int) -> str:
        return self.inputs[min(index, len(self.inputs) - 1)]

    def output_variable(self, index: int) -> str:
        return self.outputs[min(index, len(self.outputs) - 1)]


@functools.cache
def signature(op_type: str, opset: int, domain: str = "") -> Signature | None:
    if not onnx.defs.has(op_type, opset, domain):
        return None
    schema: Any = onnx.defs.get_schema(op_type, opset, domain)  # ONNX's stubs lack much of it
    parameters = [*schema.inputs, *schema.outputs]
    defaults = {name: a.default_value for name, a in schema.attributes.items() if a.default_value.type}
    return Signature(
        schema,
        inputs=tuple(parameter.type_str for parameter in schema.inputs),
        outputs=tuple(parameter.type_str for parameter in schema.outputs),
        allowed={parameter.type_str: tensor_types(list(parameter.types)) for parameter in parameters},
        attributes={name: ir.AttributeType(int(a.type)) for name, a in schema.attributes.items()},
        defaults=attributes.decode({name: ir.serde.deserialize_attribute(a) for name, a in defaults.items()}),
        required_attributes=tuple(name for name, a in schema.attributes.items() if a.required),
        required_outputs=max(schema.min_output, 1),
    )


@functools.cache
def first_opset(op_type: str) -> int | None:
    opsets = range(OPSET, onnx.defs.onnx_opset_version() + 1)
    return next((opset for opset in opsets if onnx.defs.has(op_type, opset)), None)


def has_function(schema: Any) -> bool:
    """Whether ONNX defines the op by others."""
    return bool(schema.has_function or schema.has_context_dependent_function)


def tensor_types(spellings: Sequence[str]) -> frozenset[ir.DataType]:
    """The element types among spellings such as "tensor(float)"."""
    names = [text.removeprefix("tensor(").removesuffix(")") for text in spellings if text.startswith("tensor(")]
    return frozenset(ir.DataType[name.upper()] for name in names)
