"""Rewriting: a rule looks at one node and returns tensors to stand for its outputs; the driver does the wiring."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from graphport import progress
from graphport.errors import GraphportError, raise_all
from graphport.ir import attributes, dims, rules, values
from graphport.ir.builder import GraphBuilder, weight
from graphport.ir.control import cond, loop, subgraph, type_scan_inputs
from graphport.ir.graph import Graph
from graphport.ir.own import own
from graphport.ir.prune import detach, prune
from graphport.ir.signatures import signature
from graphport.ir.tensor import Tensor, builder_of, constant, emit

Results = Tensor | Sequence[Tensor | None]
Rule = Callable[[ir.Node], Results | None]


def rewrite(graph: Graph, rule: Rule, *, again: bool = False) -> None:
    """Offer every node to `rule` once, in order, subgraphs first; None keeps the node. Changes `graph` in place.

    New tensors take over the old ones' names. With `again`, the nodes that a rule adds are offered too.
    A refusal does not stop the sweep: all are raised together at its end.
    """
    builder = GraphBuilder(graph)
    faults = list[GraphportError]()

    def offer(node: ir.Node) -> None:
        for body in values.subgraphs(node):
            sweep(body)
            prune(body)  # replaced nodes have lost their inputs, so a rule could not replay them
        builder.seek(node)
        builder.unnamed.clear()
        builder.added.clear()
        builder.label = node.name or node.outputs[0].name
        try:
            results = rule(node)
            if results is not None:
                _splice(builder, node, as_list(results))
        except GraphportError as error:
            faults.append(error.at(node.op_type, node.name))
            return
        if again and results is not None and node.graph is not None:
            for new in [new for new in builder.added if new.graph is node.graph]:
                with builder.within(node.graph):  # a scope of its own, as constants placed since lie further on
                    offer(new)

    def sweep(body: ir.Graph) -> None:
        with builder.within(body):
            nodes = list(body)
            for node in progress.track(nodes, "Rewriting") if body is graph.model.graph else nodes:
                offer(node)

    sweep(graph.model.graph)
    raise_all(faults)
    prune(graph.model.graph)


def _splice(builder: GraphBuilder, node: ir.Node, results: Sequence[Tensor | None]) -> None:
    node_name = node.name
    for old, tensor in zip(node.outputs, results):
        if tensor is None or tensor.value is old:
            continue
        new = tensor.value
        if old.is_graph_output() or (new in builder.unnamed and new.graph is old.graph):
            new = builder.claim(new)
            new.name = old.name
            old.name = None
            new.metadata_props.update(old.metadata_props)
            # Later nodes were typed with the old tensor's dimension names.
            values.set_shape(new, dims.both(values.shape_of(old), values.shape_of(new)))
            if node_name is not None:
                new.producer().name, node.name, node_name = node_name, None, None  # type: ignore[union-attr]
        old.replace_all_uses_with(builder.place(new), replace_graph_outputs=True)
    if not any(map(values.is_used, node.outputs)):
        detach(node)  # now, so that later rules see who still reads a tensor


def as_list(results: Results) -> list[Any]:
    return [results] if isinstance(results, Tensor) else list(results)


def inputs_of(node: ir.Node) -> list[Any]:
    """The node's inputs as tensors, with None for those left out."""
    return [value and Tensor(value) for value in node.inputs]


def outputs_of(node: ir.Node) -> list[Tensor]:
    return [Tensor(value) for value in node.outputs]


def attributes_of(node: ir.Node) -> dict[str, Any]:
    """The node's attributes as Python values, without the schema's defaults."""
    declared = own(node)
    return declared.attributes(node) if declared else attributes.decode(node.attributes)


def call(function: rules.RuleFunction, node: ir.Node, /, *leading: object, **extra: object) -> Any:
    """Call a rule whose signature is the op's: `leading`, the inputs, then those attributes that it names."""
    rule = _as_rule(function)
    return rule(*leading, *inputs_of(node), **rule.select(attributes_of(node)), **extra)


@functools.cache
def _as_rule(function: rules.RuleFunction) -> rules.Rule:
    return function if isinstance(function, rules.Rule) else rules.Rule(function)


def replay(
    graph: ir.Graph, inputs: Sequence[Tensor | None], outer: Mapping[ir.Value, Tensor] | None = None
) -> list[Tensor]:
    """Add a copy of a subgraph's nodes, fed by `inputs`. Outer values stand for themselves, or as `outer` says."""
    scope: dict[ir.Value, Any] = {**(outer or {}), **dict(zip(graph.inputs, inputs))}
    for name, value in graph.initializers.items():
        if value in scope:
            continue
        if value.const_value is not None and values.is_weight(value):
            scope[value] = weight(name, value.const_value)
        else:
            scope[value] = constant(values.known(value))
    for node in graph:
        operands = [value and scope.get(value, Tensor(value)) for value in node.inputs]
        scope.update(zip(node.outputs, repeat(node, operands, scope)))
    return [scope.get(value, Tensor(value)) for value in graph.outputs]


def repeat(node: ir.Node, inputs: Sequence[Any], outer: Mapping[ir.Value, Tensor] | None = None) -> list[Tensor]:
    """Add a node like `node`, on other inputs."""
    if declared := own(node):
        return as_list(declared(*inputs, **declared.attributes(node)))
    builder = builder_of(inputs)
    given = dict(node.attributes)
    if (node.domain, node.op_type) == ("", "If"):
        then = given["then_branch"].value
        otherwise = given["else_branch"].value
        return cond(inputs[0], lambda: replay(then, [], outer), lambda: replay(otherwise, [], outer))
    if (node.domain, node.op_type) == ("", "Loop"):

        def body(i: Tensor, *state: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
            go_on, *results = replay(given["body"].value, [i, constant(True), *state], outer)
            return go_on, results[: len(state)], results[len(state) :]

        return loop(body, inputs[2:], trips=inputs[0], condition=inputs[1])
    for name, attribute in node.attributes.items():
        if attribute.type == ir.AttributeType.GRAPH:
            old = attribute.as_graph()
            formal = [ir.Value(name=builder.new_name("item"), type=v.type, shape=v.shape) for v in old.inputs]
            if (node.domain, node.op_type) == ("", "Scan"):  # in a function, its body is not typed
                type_scan_inputs(node, [x.value for x in inputs], formal)
            given[name] = ir.AttrGraph(
                name, subgraph(builder, name, formal, lambda *xs, old=old: replay(old, xs, outer))
            )
    if not node.domain and signature(node.op_type, builder.opset):
        return list(emit(node.op_type, *inputs, outputs=len(node.outputs), **given))
    results = [ir.Value(type=value.type, shape=value.shape) for value in node.outputs]
    builder.add(node.domain, node.op_type, [None if x is None else x.value for x in inputs], given, results)
    return [Tensor(result, builder) for result in results]


def expand(node: ir.Node) -> list[Any] | None:
    """Add the standard ops by which ONNX defines this node's op, if it is defined as a function."""
    opset = builder_of(()).opset
    found = None if node.domain else signature(node.op_type, opset)
    if found is None:
        return None
    schema: Any = found.schema
    proto = ir.serde.serialize_node(node)
    if versions := [v for v in schema.context_dependent_function_opset_versions if v <= opset]:
        types = [(ir.serde.serialize_value(v).type if v else onnx.TypeProto()).SerializeToString() for v in node.inputs]
        text = schema.get_context_dependent_function_with_opset_version(max(versions), proto.SerializeToString(), types)
    elif versions := [v for v in schema.function_opset_versions if v <= opset]:
        text = schema.get_function_with_opset_version(max(versions))
    if not versions or not text:
        return None
    function = onnx.FunctionProto.FromString(text)
    names = list(function.output)
    made = {name for step in function.node for name in step.output}
    function.output[:] = [name for name in names if name in made]  # a body leaves out what the node does not ask for
    body = ir.serde.deserialize_function(function).graph
    defaults = {k: attributes.encode(k, v, found.attributes[k]) for k, v in found.defaults.items()}
    _resolve(body, {**defaults, **node.attributes})
    results = dict(zip(function.output, replay(body, [*inputs_of(node), *[None] * len(body.inputs)])))
    return [results.get(name) for name in names]


def _resolve(body: ir.Graph, given: Mapping[str, ir.Attr]) -> None:
    """Put the caller's attributes in place of a function body's references to them."""
    for node in (node for graph in values.graphs_in(body) for node in graph):
        for name, attribute in list(node.attributes.items()):
            if attribute.is_ref():
                del node.attributes[name]
                if actual := given.get(str(attribute.ref_attr_name)):
                    node.attributes[name] = ir.Attr(name, actual.type, actual.value)
