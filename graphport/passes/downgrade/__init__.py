"""Takes a prepared graph to another opset, exactly. ONNX's own converter is unreliable downwards.

First everything that the target lacks is rewritten, still in today's ops; then the nodes are respelled in place.
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from graphport import backend
from graphport.errors import Unsupported
from graphport.ir import Graph, attributes, values
from graphport.ir.rewrite import Results, attributes_of, call, expand, inputs_of, rewrite
from graphport.ir.shapes import REDUCTIONS
from graphport.ir.signatures import OPSET, signature
from graphport.passes.downgrade.rules import RULES
from graphport.passes.legalize import rules as legalizing
from graphport.passes.legalize.repairs.registry import input_of
from graphport.passes.legalize.repairs.windows import may_drop_a_window, with_plain_padding
from graphport.passes.legalize.support import runs, types_of
from graphport.passes.legalize.widen import widen

__all__ = ["move_to_opset"]

_NEEDLESS = ("saturate", "round_mode", "stash_type", "num_outputs", "noop_with_empty_axes")  # once the rules have run
_RENAMED_MODES = {"linear": "bilinear", "cubic": "bicubic"}


def move_to_opset(graph: Graph, opset: int) -> None:
    """Raises for every node in the way, and then leaves the graph valid at its own opset."""
    current = graph.opset
    rewrite(graph, _Mover(current, opset, set(graph.nodes())), again=True)
    if opset < current:
        for node in graph.nodes():
            _respell(node, opset)
    graph.model.opset_imports[""] = opset


@dataclass(frozen=True)
class _Mover:
    """A rule that rewrites what the `target` opset lacks."""

    current: int
    target: int
    original: set[ir.Node]  # the nodes that no rule here has added

    def __call__(self, node: ir.Node) -> Results | None:
        if node.domain:
            return None
        results = self._by_rule(node)
        if results is not None:
            return results
        if self.target > self.current and _is_new_function(node, self.current):
            return expand(node)
        lack = _lack(node, self.current, self.target)
        if lack is None and self._has_unfit_types(node):
            results = self._in_other_types(node)
            dtypes = sorted({str(dtype.numpy()) for _, dtype in types_of(node, self.target)})
            lack = f"{node.op_type} for {', '.join(dtypes)}"
        if lack is None or results is not None:
            return results
        results = expand(node)
        if results is None:
            raise Unsupported(f"opset {self.target} has no {lack}; choose a later --opset")
        return results

    def _by_rule(self, node: ir.Node) -> Results | None:
        for since, table in sorted(RULES.items()):
            if self.target < since <= self.current and node.op_type in table:
                results: Results | None = call(table[node.op_type], node)
                if results is not None:
                    return results
        if self.target < 22 <= self.current and may_drop_a_window(node):
            return with_plain_padding(node)
        return None

    def _has_unfit_types(self, node: ir.Node) -> bool:
        """A node of the source that never ran in onnxruntime is not ours to mend, unless its types were valid."""
        if runs(node, self.target):
            return False
        if node not in self.original or runs(node, self.current):
            return True
        return _is_valid(node, self.current) and not _is_valid(node, self.target)

    def _in_other_types(self, node: ir.Node) -> Results | None:
        widened = widen(node, self.target)
        if widened is None and node.op_type in legalizing.RULES:
            return call(legalizing.RULES[node.op_type], node)
        return widened


def _lack(node: ir.Node, current: int, target: int) -> str | None:
    """What the node uses that the `target` opset does not have."""
    ours = signature(node.op_type, current)
    if ours is None:
        return None
    theirs = signature(node.op_type, target)
    if theirs is None or theirs.schema.deprecated:
        return node.op_type
    for name, value in attributes_of(node).items():
        if name not in theirs.attributes and value != ours.defaults.get(name) and not _is_implied(node, name, value):
            return f"{node.op_type} with {name}={value}"
    extra = [value for value in node.inputs[theirs.schema.max_input :] if value is not None]
    was_an_attribute = node.op_type in REDUCTIONS or node.op_type == "DFT"
    if extra and not (was_an_attribute and values.known(extra[0]) is not None):
        return f"{node.op_type} with a variable {ours.schema.inputs[theirs.schema.max_input].name!r}"
    if len(node.outputs) > theirs.schema.max_output:
        return f"{node.op_type} with {len(node.outputs)} outputs"
    return None


def _is_new_function(node: ir.Node, current: int) -> bool:
    """onnxruntime has only the function of such an op, and will not use that once an op in it has a later version."""
    found = signature(node.op_type, current)
    if found is None or signature(node.op_type, OPSET) is not None:
        return False
    return not backend.kernels("", node.op_type, found.schema.since_version)


def _is_implied(node: ir.Node, name: str, value: object) -> bool:
    """Whether the older op behaves as this attribute says."""
    if name == "dilations":
        return set(node.attributes.get_ints(name, ())) == {1}
    return name in _NEEDLESS or (node.op_type, value) == ("RoiAlign", "output_half_pixel")


def _is_valid(node: ir.Node, opset: int) -> bool:
    found = signature(node.op_type, opset)
    return found is not None and all(dtype in found.allowed[variable] for variable, dtype in types_of(node, opset))


def _respell(node: ir.Node, opset: int) -> None:
    """In place: an input that was an attribute becomes one again, and newer attributes go."""
    found = None if node.domain else signature(node.op_type, opset)
    if found is None:
        return
    count = found.schema.max_input
    extra = input_of(node, count)
    moved = None if extra is None else values.known(extra)
    if node.op_type == "DFT" and opset < 20:
        axis = -2 if moved is None else moved.item()
        node.attributes["axis"] = ir.AttrInt64("axis", axis % inputs_of(node)[0].rank)
    elif moved is not None and moved.size:
        node.attributes["axes"] = attributes.encode("axes", moved.tolist())
    if node.op_type == "GridSample" and opset < 20:
        mode = node.attributes.get_string("mode")
        if mode in _RENAMED_MODES:
            node.attributes["mode"] = ir.AttrString("mode", _RENAMED_MODES[mode])
    node.resize_inputs(min(count, len(node.inputs)))
    for name in node.attributes.keys() - found.attributes.keys():
        del node.attributes[name]
