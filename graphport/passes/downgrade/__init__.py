"""Takes a prepared graph to another opset, exactly. ONNX's own converter is unreliable downwards.

First everything that the target lacks is rewritten, still in today's ops; then the nodes are respelled in place.
"""

from __future__ import annotations

import onnx_ir as ir

from graphport import backend
from graphport.errors import Unsupported
from graphport.ir import Graph, attributes, values
from graphport.ir.rewrite import Results, attributes_of, call, expand, inputs_of, rewrite
from graphport.ir.shapes import REDUCTIONS
from graphport.ir.signatures import OPSET, signature
from graphport.passes.downgrade.rules import RULES
from graphport.passes.legalize import rules as legalizing
from graphport.passes.legalize.repairs.windows import may_drop_a_window, with_plain_padding
from graphport.passes.legalize.support import runs, types_of
from graphport.passes.legalize.widen import widen

__all__ = ["move_to_opset"]

_NEEDLESS = ("saturate", "round_mode", "stash_type", "num_outputs", "noop_with_empty_axes")  # once the rules have run
_RENAMED_MODES = {"linear": "bilinear", "cubic": "bicubic"}


def move_to_opset(graph: Graph, opset: int) -> None:
    """Raises for every node in the way, and then leaves the graph valid at its own opset."""
    current = graph.opset
    original = set(graph.nodes())

    def rule(node: ir.Node) -> Results | None:
        if node.domain:
            return None
        for since, function in RULES.get(node.op_type, ()):
            if opset < since <= current and (results := call(function, node)) is not None:
                return results
        if opset < 22 <= current and may_drop_a_window(node):
            return with_plain_padding(node)
        if opset > current and _is_new_function(node, current):
            return expand(node)
        lack = _lack(node, current, opset)
        if lack is None and not runs(node, opset) and (node not in original or _loses_types(node, current, opset)):
            if (widened := widen(node, opset)) is not None:
                return widened
            if node.op_type in legalizing.RULES and (results := call(legalizing.RULES[node.op_type], node)) is not None:
                return results
            lack = f"{node.op_type} for {', '.join(sorted({str(kind.numpy()) for _, kind in types_of(node, opset)}))}"
        if lack is not None and (results := expand(node)) is None:
            raise Unsupported(f"opset {opset} has no {lack}; choose a later --opset")
        return None if lack is None else results

    rewrite(graph, rule, again=True)
    for node in graph.nodes():
        if not node.domain and opset < current:
            _respell(node, opset)
    graph.model.opset_imports[""] = opset


def _lack(node: ir.Node, current: int, opset: int) -> str | None:
    """What the node uses that `opset` does not have."""
    ours = signature(node.op_type, current)
    theirs = signature(node.op_type, opset)
    if ours is None or theirs is None or theirs.schema.deprecated:
        return None if ours is None else node.op_type
    for name, value in attributes_of(node).items():
        if name not in theirs.attributes and value != ours.defaults.get(name) and not _is_implied(node, name, value):
            return f"{node.op_type} with {name}={value}"
    extra = [value for value in node.inputs[theirs.schema.max_input :] if value is not None]
    if extra and not ((node.op_type in REDUCTIONS or node.op_type == "DFT") and values.known(extra[0]) is not None):
        return f"{node.op_type} with a variable {ours.schema.inputs[theirs.schema.max_input].name!r}"
    if len(node.outputs) > theirs.schema.max_output:
        return f"{node.op_type} with {len(node.outputs)} outputs"
    return None


def _is_new_function(node: ir.Node, current: int) -> bool:
    """onnxruntime has only the function of such an op, and will not use that once an op in it has a later version."""
    found = signature(node.op_type, current)
    is_new = found is not None and signature(node.op_type, OPSET) is None
    return is_new and not backend.kernels("", node.op_type, found.schema.since_version)  # type: ignore[union-attr]


def _is_implied(node: ir.Node, name: str, value: object) -> bool:
    """Whether the older op behaves as this attribute says."""
    if name == "dilations":
        return set(value) == {1}  # type: ignore[call-overload]
    return name in _NEEDLESS or (node.op_type, value) == ("RoiAlign", "output_half_pixel")


def _loses_types(node: ir.Node, current: int, opset: int) -> bool:
    def is_valid(version: int) -> bool:
        found = signature(node.op_type, version)
        return found is not None and all(kind in found.allowed[name] for name, kind in types_of(node, version))

    return runs(node, current) or (is_valid(current) and not is_valid(opset))


def _respell(node: ir.Node, opset: int) -> None:
    found = signature(node.op_type, opset)
    if found is None:
        return
    last = found.schema.max_input
    moved = values.known(node.inputs[last]) if node.inputs[last:] and node.inputs[last] else None  # type: ignore[arg-type]
    if node.op_type == "DFT" and opset < 20:
        axis = -2 if moved is None else moved.item()
        node.attributes["axis"] = ir.AttrInt64("axis", axis % inputs_of(node)[0].rank)
    elif moved is not None and moved.size:
        node.attributes["axes"] = attributes.encode("axes", moved.tolist())
    if node.op_type == "GridSample" and opset < 20 and (mode := node.attributes.get_string("mode")) in _RENAMED_MODES:
        node.attributes["mode"] = ir.AttrString("mode", _RENAMED_MODES[mode])
    node.resize_inputs(min(last, len(node.inputs)))
    for name in node.attributes.keys() - found.attributes.keys():
        del node.attributes[name]
