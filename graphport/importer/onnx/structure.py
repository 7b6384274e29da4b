"""Checks an ONNX model's wiring: its ops, the names that nodes read and write, and calls between functions."""

from __future__ import annotations

import graphlib
from collections import ChainMap, defaultdict
from collections.abc import Iterator

import onnx
import onnx_ir as ir

from graphport import backend
from graphport.errors import GraphportError, InvalidModel, NoOpNameFound
from graphport.ir import values
from graphport.ir.own import DOMAIN, OWN_OPS
from graphport.ir.proto import bodies_of, node_protos, subgraph_protos

DEEPEST_CALL = 64
MOST_NODES = 2_000_000  # once functions are expanded

_Body = onnx.GraphProto | onnx.FunctionProto
_OpId = tuple[str, str, str]  # domain, name and overload


def unknown_ops(model: onnx.ModelProto, own_ops: bool) -> NoOpNameFound | None:
    """Ops that neither ONNX, onnxruntime nor the model's functions define."""
    functions = {(function.domain, function.name) for function in model.functions}
    nodes = defaultdict(list)
    for node in node_protos(*bodies_of(model)):
        nodes[_domain(node.domain), node.op_type].append(label(node))
    found: dict[str, list[str]] = defaultdict(list)
    for (domain, op_type), names in nodes.items():
        if not isinstance(domain, str) or not isinstance(op_type, str):  # protobuf gives bytes for what is not UTF-8
            known = False
        elif op_type in OWN_OPS and (domain == DOMAIN or OWN_OPS[op_type].backprop):
            known = own_ops and domain == DOMAIN
        else:
            known = (domain, op_type) in functions or onnx.defs.has(op_type, domain) or backend.has_op(domain, op_type)
        if not known:
            found[str(op_type)] += names
    advice = "Neither ONNX nor onnxruntime defines it: export without it, or cut it off with --inputs or --outputs."
    if any(op_type in OWN_OPS for op_type in found):
        advice = "ONNX has no name for graphport's own ops: keep them in a .gport file, or export them with --lower."
    return NoOpNameFound("onnx", found, advice) if found else None


def faults(model: onnx.ModelProto) -> Iterator[GraphportError]:
    if not model.opset_import:
        yield InvalidModel("The model names no opset; it may be truncated")
    for body in bodies_of(model):
        yield from _wiring(body, ChainMap())
    yield from _calls(model)


def sort(model: ir.Model) -> None:
    """Put nodes in order of execution, as some editors do not. A cycle is refused."""
    for graph in values.graphs_of(model):
        position = {node: index for index, node in enumerate(graph)}
        needs = {node: _sources(node) for node in graph}
        if all(position[source] < position[node] for node in graph for source in needs[node]):
            continue
        try:
            order = list(graphlib.TopologicalSorter(needs).static_order())
        except graphlib.CycleError as error:
            cycle = error.args[1]
            path = " -> ".join(repr(node.name) for node in cycle[:10])
            if len(cycle) > 10:
                path += " ..."
            raise InvalidModel(f"the graph has a cycle: {path}", op=cycle[0].op_type, node=cycle[0].name) from None
        graph.remove(order)
        graph.extend(order)


def _sources(node: ir.Node) -> list[ir.Node]:
    """The nodes of the same graph whose results `node` reads."""
    producers = [value.producer() for value in values.reads(node)]
    return [producer for producer in producers if producer is not None and producer.graph is node.graph]


def label(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), ""))


def _domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def _wiring(body: _Body, outer: ChainMap[str, None]) -> Iterator[GraphportError]:
    if isinstance(body, onnx.GraphProto):
        stored = [*body.initializer, *(sparse.values for sparse in body.sparse_initializer)]
        given = [info.name for info in body.input] + [tensor.name for tensor in stored]
        results = [info.name for info in body.output]
    else:
        given = list(body.input)
        results = list(body.output)
    local = dict.fromkeys(given)
    for node in body.node:
        for name in filter(None, node.output):
            if name in local:
                yield InvalidModel(f"it writes {name!r}, which is already defined", op=node.op_type, node=label(node))
            local[name] = None
    node_names = [node.name for node in body.node]
    if not all(isinstance(name, str) for name in (*local, *node_names)):
        yield InvalidModel("A name in the model is not UTF-8 text; the file is damaged")
    scope = outer.new_child(local)
    for node in body.node:
        for name in node.input:
            if name and name not in local and name not in outer:
                message = f"its input {name!r} is dangling: no node, input or weight has that name"
                yield InvalidModel(message, op=node.op_type, node=label(node))
        for attribute in node.attribute:
            for inner in subgraph_protos(attribute):
                yield from _wiring(inner, scope)
    for name in results:
        if name not in scope:
            yield InvalidModel(f"The output {name!r} is dangling: no node, input or weight has that name")


def _calls(model: onnx.ModelProto) -> Iterator[GraphportError]:
    """Refuse recursion, and a few bytes of functions that would expand to billions of nodes."""
    bodies: dict[_OpId, _Body] = {(f.domain, f.name, f.overload): f for f in model.functions}
    if not bodies:
        return
    bodies["", "", "main"] = model.graph
    ops: dict[_OpId, list[_OpId]] = {}
    calls: dict[_OpId, list[_OpId]] = {}
    for key, body in bodies.items():
        ops[key] = [(node.domain, node.op_type, node.overload) for node in node_protos(body)]
        calls[key] = [used for used in ops[key] if used in bodies]
    sizes: dict[_OpId, int] = {}
    depths: dict[_OpId, int] = {}
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            sizes[key] = min(sum(sizes.get(used, 1) for used in ops[key]), MOST_NODES + 1)
            depths[key] = 1 + max((depths[callee] for callee in calls[key]), default=0)
    except graphlib.CycleError as error:
        yield InvalidModel(f"Functions are recursive: {' -> '.join(str(key[1]) for key in error.args[1][:10])}")
        return
    if max(depths.values()) > DEEPEST_CALL:
        yield InvalidModel(f"Function calls are nested more than {DEEPEST_CALL} deep")
    if max(sizes.values()) > MOST_NODES:
        yield InvalidModel(f"The functions expand to more than {MOST_NODES:,} nodes")
