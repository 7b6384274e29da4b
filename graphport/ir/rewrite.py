"""Rewriting: a rule looks at one node and returns tensors to stand for its outputs; the driver does the wiring."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from graphport import progress
from graphport.errors import GraphportError, raise_all
from graphport.ir import attributes, dims, rules, values
from graphport.ir.builder import GraphBuilder, weight
from graphport.ir.control import Iteration, cond, loop, subgraph, type_scan_inputs
from graphport.ir.graph import Graph
from graphport.ir.own import own
from graphport.ir.prune import detach, prune
from graphport.ir.signatures import signature
from graphport.ir.tensor import Tensor, builder_of, constant, emit

Results = Tensor | Sequence[Tensor | None]
Rewriter = Callable[[ir.Node], Results | None]


def rewrite(graph: Graph, rule: Rewriter, *, again: bool = False) -> None:
    """Offer every node to `rule` once, in order, subgraphs first; None keeps the node. Changes `graph` in place.

    New tensors take over the old ones' names. With `again`, the nodes that a rule adds are offered too.
    A refusal does not stop the sweep: all are raised together at its end.
    """
    builder = GraphBuilder(graph)
    faults: list[GraphportError] = []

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
            added = [new for new in builder.added if new.graph is node.graph]
            for new in added:
                # A new scope forgets the constants placed so far, which may come after this node.
                with builder.within(node.graph):
                    offer(new)

    def sweep(body: ir.Graph) -> None:
        with builder.within(body):
            nodes = list(body)
            tracked = progress.track(nodes, "Rewriting") if body is graph.model.graph else nodes
            for node in tracked:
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
            if node_name is not None:  # the first new node to take over an output inherits it
                new.producer().name = node_name  # type: ignore[union-attr]
                node.name = None
                node_name = None
        old.replace_all_uses_with(builder.place(new), replace_graph_outputs=True)
    if not any(map(values.is_used, node.outputs)):
        detach(node)  # now, so that later rules see who still reads a tensor


def as_list(results: Results) -> list[Any]:
    return [results] if isinstance(results, Tensor) else list(results)


def inputs_of(node: ir.Node) -> list[Any]:
    """The node's inputs as tensors, with None for those left out."""
    return [None if value is None else Tensor(value) for value in node.inputs]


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
    scope: dict[ir.Value, Any] = dict(outer or {})
    scope.update(zip(graph.inputs, inputs))
    for name, value in graph.initializers.items():
        if value in scope:
            continue
        if value.const_value is not None and values.is_weight(value):
            scope[value] = weight(name, value.const_value)
        else:
            scope[value] = constant(values.known(value))
    for node in graph:
        operands = [None if value is None else scope.get(value, Tensor(value)) for value in node.inputs]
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

        def body(i: Tensor, *state: Tensor) -> Iteration:
            go_on, *results = replay(given["body"].value, [i, constant(True), *state], outer)
            return go_on, results[: len(state)], results[len(state) :]

        return loop(body, inputs[2:], trips=inputs[0], condition=inputs[1])
    for name, attribute in node.attributes.items():
        if attribute.type == ir.AttributeType.GRAPH:
            given[name] = ir.AttrGraph(name, _repeat_body(node, name, inputs, outer))
    if not node.domain and signature(node.op_type, builder.opset):
        return list(emit(node.op_type, *inputs, outputs=len(node.outputs), **given))
    results = [ir.Value(type=value.type, shape=value.shape) for value in node.outputs]
    operands = [None if x is None else x.value for x in inputs]
    builder.add(node.domain, node.op_type, operands, given, results)
    return [Tensor(result, builder) for result in results]


def _repeat_body(
    node: ir.Node, name: str, inputs: Sequence[Tensor], outer: Mapping[ir.Value, Tensor] | None
) -> ir.Graph:
    """A copy of the subgraph in the attribute `name`, for a node like `node` on `inputs`."""
    builder = builder_of(inputs)
    body = node.attributes[name].as_graph()
    formal = [ir.Value(name=builder.new_name("item"), type=value.type, shape=value.shape) for value in body.inputs]
    if (node.domain, node.op_type) == ("", "Scan"):  # in a function, its body is not typed
        type_scan_inputs(node, [x.value for x in inputs], formal)
    return subgraph(builder, name, formal, lambda *arguments: replay(body, arguments, outer))


def expand(node: ir.Node) -> list[Any] | None:
    """Add the standard ops by which ONNX defines this node's op, if it is defined as a function."""
    opset = builder_of(()).opset
    found = None if node.domain else signature(node.op_type, opset)
    if found is None:
        return None
    function = _definition(found.schema, node, opset)
    if function is None:
        return None
    names = list(function.output)
    made = {name for step in function.node for name in step.output}
    function.output[:] = [name for name in names if name in made]  # a body leaves out what the node does not ask for
    body = ir.serde.deserialize_function(function).graph
    defaults = {name: attributes.encode(name, value, found.attributes[name]) for name, value in found.defaults.items()}
    _resolve(body, {**defaults, **node.attributes})
    left_out = [None] * (len(body.inputs) - len(node.inputs))
    results = dict(zip(function.output, replay(body, inputs_of(node) + left_out)))
    return [results.get(name) for name in names]


def _definition(schema: Any, node: ir.Node, opset: int) -> onnx.FunctionProto | None:
    """The newest function for an op that `opset` admits. Some are made to fit the node's attributes and types."""
    fitted = [version for version in schema.context_dependent_function_opset_versions if version <= opset]
    fixed = [version for version in schema.function_opset_versions if version <= opset]
    if fitted:
        call_site = ir.serde.serialize_node(node).SerializeToString()
        types = [_type_proto(value).SerializeToString() for value in node.inputs]
        serialized = schema.get_context_dependent_function_with_opset_version(max(fitted), call_site, types)
    elif fixed:
        serialized = schema.get_function_with_opset_version(max(fixed))
    else:
        return None
    return onnx.FunctionProto.FromString(serialized) if serialized else None


def _type_proto(value: ir.Value | None) -> onnx.TypeProto:
    return onnx.TypeProto() if value is None else ir.serde.serialize_value(value).type


def _resolve(body: ir.Graph, given: Mapping[str, ir.Attr]) -> None:
    """Put the caller's attributes in place of a function body's references to them."""
    for node in itertools.chain.from_iterable(values.graphs_in(body)):
        for name, attribute in list(node.attributes.items()):
            if attribute.is_ref():
                del node.attributes[name]
                if actual := given.get(str(attribute.ref_attr_name)):
                    node.attributes[name] = ir.Attr(name, actual.type, actual.value)
