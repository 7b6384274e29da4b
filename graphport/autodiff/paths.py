"""Which nodes lie between the tensors that vary and the ones to differentiate."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import onnx
import onnx_ir as ir

from graphport.autodiff.registry import DEFINITIONS, FLAT, RULES
from graphport.ir import values
from graphport.ir.own import OWN_OPS, own
from graphport.ir.rules import op_set
from graphport.ir.shapes import ELEMENTWISE
from graphport.ir.signatures import has_function, signature

_QUANTIZED = frozenset(kind for kind in ir.DataType if kind.is_integer() and kind.bitwidth <= 16)
_DISCRETE = frozenset({ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64, ir.DataType.STRING})
_SINGULAR = op_set("Acos Acosh Asin Atanh Cosh Div Exp Log Pow Reciprocal Sinh Softmax Sqrt")
_PASSING = ("Add", "Cast", "Identity", "Neg", "Sub", "Sum", "Where")  # their gradients do not depend on their inputs


def varying(nodes: Iterable[ir.Node], sources: Iterable[ir.Value], opset: int) -> set[ir.Value]:
    """`sources`, and the values that change smoothly with them."""
    found = set(sources)
    dependent = set(found)  # smoothly or not
    for node in nodes:
        if node.op_type not in ("Shape", "Size") and not dependent.isdisjoint(operands(node)):
            dependent.update(node.outputs)
            if node.op_type == "prevent_gradient":  # the gradient that it hides may well lead around a rounding
                found.update(value for value in node.inputs if value is not None)
        if not _is_flat(node, opset) and not found.isdisjoint(operands(node)):
            found.update(value for value in node.outputs if _carries(node, value))
    return found


def leading_to(
    nodes: Sequence[ir.Node], outputs: Iterable[ir.Value], varied: Collection[ir.Value]
) -> tuple[list[ir.Node], set[ir.Value]]:
    """The nodes and the varied values that a gradient passes on its way back from `outputs`, last node first."""
    path = []
    reached = {value for value in outputs if value in varied}
    for node in reversed(nodes):
        if reached.isdisjoint(node.outputs):
            continue
        sources = [value for value in operands(node) if value is not None and value in varied]
        if sources:
            path.append(node)
            reached.update(sources)
    return path, reached


def operands(node: ir.Node) -> list[ir.Value | None]:
    """The node's inputs, then the outer values that its subgraphs use: what a rule gives gradients for."""
    if node.op_type == "CastLike":
        return [node.inputs[0]]
    return [*node.inputs, *values.captures(node)]


def screened(nodes: Sequence[ir.Node]) -> set[ir.Node]:
    """The nodes that may give NaN or infinity in cells that a Where then drops, as in where(x > 0, sqrt(x), 0).

    Their gradient in those cells is zero, but would come out as 0 · NaN.
    """
    cellwise = [node for node in nodes if node.op_type in ELEMENTWISE or node.op_type in _SINGULAR]
    suspect: set[ir.Value | None] = set()
    dropped: set[ir.Value | None] = set()
    found: set[ir.Node] = set()
    for node in cellwise:
        if _is_singular(node) or not suspect.isdisjoint(node.inputs):
            suspect.update(node.outputs)
    for node in reversed(cellwise):
        if node.outputs[0] in dropped and node.outputs[0] in suspect and node.op_type not in _PASSING:
            found.add(node)
        if node.outputs[0] in dropped or node.op_type == "Where":
            dropped.update(node.inputs)
    return found


def obstacles(path: Iterable[ir.Node], varied: Collection[ir.Value], opset: int) -> dict[str, list[str]]:
    """The names of the nodes that have no derivative, by op and in the graph's order, subgraphs included."""
    found = defaultdict[str, list[str]](list)
    for node in reversed(list(path)):
        if not _has_derivative(node, opset):
            found[node.op_type].append(str(node.name))
        for body in values.subgraphs(node):
            formal = [value for value in body.inputs if _carries(node, value)]
            outer = [value for value in values.reads(node) if value in varied]
            varied_inside = varying(body, [*formal, *outer], opset)
            inner_path, _ = leading_to(list(body), body.outputs, varied_inside)
            for op_type, names in obstacles(inner_path, varied_inside, opset).items():
                found[op_type] += names
    return found


def differentiable_ops() -> list[str]:
    """The ops that a gradient can pass through, with those whose derivative is zero."""
    functions = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain and _is_function(schema)}
    lowered = {name for name, declared in OWN_OPS.items() if not declared.backprop and declared.compute is None}
    return sorted({*RULES, *DEFINITIONS, *FLAT, *functions, *lowered})


def _is_function(schema: onnx.defs.OpSchema) -> bool:
    return has_function(schema) and "Quantize" not in schema.name


def _has_derivative(node: ir.Node, opset: int) -> bool:
    if any(value is not None and value.dtype and value.dtype.numpy().kind == "c" for value in node.inputs):
        return False
    if declared := own(node):
        return not declared.backprop and (declared.compute is None or node.op_type in RULES)
    found = signature(node.op_type, opset)
    if node.domain or found is None:
        return False
    return node.op_type in RULES or node.op_type in DEFINITIONS or _is_function(found.schema)


def _is_singular(node: ir.Node) -> bool:
    divisor = node.inputs[1] if node.op_type == "Div" else None
    return node.op_type in _SINGULAR and (divisor is None or divisor.const_value is None)


def _is_flat(node: ir.Node, opset: int) -> bool:
    if node.domain:
        return own(node) is not None and node.op_type in FLAT
    if node.op_type in FLAT:
        return True
    # An op may be known to give no floats even where its inputs, and so its outputs, have no type.
    found = signature(node.op_type, opset)
    if found is None:
        return False
    dtypes = set[ir.DataType]().union(*(found.allowed[name] for name in found.outputs))
    return bool(dtypes) and dtypes <= _DISCRETE


def _carries(node: ir.Node, value: ir.Value) -> bool:
    """Quantized integers count, so that a quantized model is refused rather than given a gradient of zero."""
    if value.dtype is None or value.dtype.is_floating_point() or value.dtype.numpy().kind == "c":
        return True
    if value.dtype not in _QUANTIZED or node.op_type in ("Cast", "CastLike", "If", "Loop", "Scan"):
        return False
    return own(node) is None
