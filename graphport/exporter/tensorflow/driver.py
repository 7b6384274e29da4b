"""Rewrites a graph into TensorFlow's ops, and notes everything that stands in the way."""

from __future__ import annotations

import functools
from collections import defaultdict

import onnx_ir as ir

from graphport.errors import GraphportError, Unsupported
from graphport.exporter.tensorflow import ops, rules, weights  # noqa: F401  (importing the rules registers them)
from graphport.exporter.tensorflow.nodes import STRUCTURAL
from graphport.exporter.tensorflow.registry import COMPOSITES, PRIMITIVES, Rule, is_function
from graphport.ir import Graph, Tensor, constant, dims, values
from graphport.ir.infer import infer
from graphport.ir.own import own
from graphport.ir.prune import prune
from graphport.ir.rewrite import Results, as_list, attributes_of, call, expand, inputs_of, outputs_of, replay, rewrite
from graphport.ir.tensor import builder_of
from graphport.passes.layout import cancel_transposes


class Driver:
    def __init__(self) -> None:
        self.unnamed: dict[str, list[str]] = defaultdict(list)  # the nodes of each op that has no TensorFlow form
        self.faults: list[GraphportError] = []
        self._stuck: set[ir.Node] = set()

    def run(self, graph: Graph) -> None:
        """For a prepared graph."""
        rewrite(graph, functools.partial(self._offer, last=False), again=True)
        if not self._stuck:
            cancel_transposes(graph)
            weights.rearrange(graph)
        rewrite(graph, functools.partial(self._offer, last=True), again=True)

    def _offer(self, node: ir.Node, last: bool) -> Results | None:
        if node.domain == ops.DOMAIN or node.op_type == "Constant" or node in self._stuck:
            return None
        if not any(map(values.is_used, node.outputs)):
            return None
        try:
            return self._translate(node, last)
        except GraphportError as error:
            self._stuck.add(node)
            if not (self.unnamed and any(value.type is None for value in values.reads(node))):  # a mere consequence
                self.faults.append(error.at(node.op_type, node.name))
            return None

    def _translate(self, node: ir.Node, last: bool) -> Results | None:
        for body in values.subgraphs(node):
            prune(body)  # of the nodes that were just replaced, since a rule may copy it
        _refine(node)
        known = [values.const(value) for value in node.outputs]
        if all(array is not None for array in known):
            return [constant(array) for array in known]
        key = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        if key == "If" and (condition := inputs_of(node)[0].const) is not None:
            return replay(node.attributes["then_branch" if condition.all() else "else_branch"].as_graph(), [])
        if key in STRUCTURAL or (key in PRIMITIVES and not last):
            return None
        if (declared := own(node)) and declared.tensorflow:
            return _as_declared(node, declared.tensorflow) if last else None
        rule = COMPOSITES.get(key) or PRIMITIVES.get(key)
        results = None if rule is None else _apply(rule, node)
        results = expand(node) if results is None else results
        if results is None and is_function(node.op_type) and not node.domain:
            raise Unsupported("ONNX's definition of it needs more of its inputs' shapes; --shape gives them")
        if results is None:
            self._stuck.add(node)
            self.unnamed[node.op_type].append(str(node.name))
            return None
        for old, new in zip(node.outputs, as_list(results)):
            if new is not None and new.value.const_value is None and "items" in old.meta:
                new.value.meta.setdefault("items", old.meta["items"])
        return results


def _apply(rule: Rule, node: ir.Node) -> Results | None:
    code = getattr(getattr(rule, "function", rule), "__code__", None)
    wants_outputs = code is not None and code.co_varnames[:1] == ("outputs",)
    return call(rule, node, *[outputs_of(node)] * wants_outputs)


def _as_declared(node: ir.Node, op_type: str) -> Results:
    """One of graphport's own ops, as the TensorFlow op that takes the same inputs."""
    found = ops.signature(op_type)
    given = {name: value for name, value in attributes_of(node).items() if name in found.attrs and value is not None}
    types = {arg.type_attr: Tensor(value).dtype for arg, value in zip(found.outputs, node.outputs) if arg.type_attr}
    for arg in found.inputs:
        types.pop(arg.type_attr, None)
    return ops.emit(op_type, *inputs_of(node), **types | given)


def _refine(node: ir.Node) -> None:
    """A rank that was unknown may be known now that the nodes before are expanded and their branches chosen."""
    if not node.domain and any(value.shape is None for value in node.outputs):
        results = infer(node.op_type, node.inputs, node.attributes, len(node.outputs), builder_of(()).opset)
        for output, result in zip(node.outputs, results):
            output.type = output.type or result.type
            output.const_value = result.const_value
            output.meta.update(result.meta)
            values.set_shape(output, dims.both(values.shape_of(output), values.shape_of(result)))
