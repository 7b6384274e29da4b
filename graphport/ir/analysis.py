"""Infers every value of a graph that was not made by the builder."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from graphport.errors import GraphportError, InvalidModel, raise_all
from graphport.ir import dims, values
from graphport.ir.control import loosen, type_scan_inputs
from graphport.ir.dims import Shape
from graphport.ir.graph import Graph
from graphport.ir.infer import infer
from graphport.ir.own import own
from graphport.ir.signatures import signature


def analyze(graph: Graph, *, trust: bool = False, trust_names: bool = False) -> None:
    """Type the graph in place, from its inputs on.

    Files often keep inner shapes that an edit made stale, so unless told to `trust` them we take only their ranks.
    Nor do equal names among their inputs mean equal sizes, unless the caller will check that and so can `trust_names`.
    """
    main = graph.model.graph
    if not graph.analyzed:
        graph.declared = {str(value.name): value.shape for value in main.outputs if value.shape is not None}
    for value in main.inputs:
        values.set_shape(value, values.shape_of(value))
    if not (graph.analyzed or trust or trust_names):
        _tell_names_apart(main.inputs)
    analysis = _Analysis(graph.model.opset_imports, trust, strict=not (trust or graph.analyzed))
    analysis.sweep(main)
    raise_all(analysis.faults.values())
    graph.analyzed = True


def _tell_names_apart(inputs: Iterable[ir.Value]) -> None:
    counts: Counter[str] = Counter()
    for value in inputs:
        if value.shape is None:
            continue
        shape = list(values.shape_of(value) or ())
        for axis, dim in enumerate(shape):
            if isinstance(dim, str):
                counts[dim] += 1
                shape[axis] = dims.repeated(dim, counts[dim])
        values.set_shape(value, tuple(shape))


class _Analysis:
    def __init__(self, opsets: dict[str, int], trust: bool, strict: bool) -> None:
        self.opsets = opsets
        self.trust = trust
        self.strict = strict  # a file must keep to ONNX's type rules; the IR itself need not
        self.faults: dict[ir.Node, GraphportError] = {}
        self.as_read: dict[ir.Value, Shape | None] = {}  # a loop's body is swept more than once

    def sweep(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            if value.const_value is not None and not value.is_graph_input():
                value.type = ir.TensorType(value.const_value.dtype)
                value.shape = ir.Shape(value.const_value.shape.numpy())
        for node in graph:
            self.faults.pop(node, None)
            try:
                self._enter(node)
                results = self._infer(node)
            except Exception as error:
                # The rules assume valid attributes and constants, which a file need not have.
                cause = error.problems[0].message if isinstance(error, GraphportError) else f"it is malformed: {error}"
                name = node.name or next((output.name for output in node.outputs), "")
                self.faults[node] = InvalidModel(cause, op=node.op_type, node=name)
                results = [ir.Value() for _ in node.outputs]
            for output, result in zip(node.outputs, results):
                self._adopt(output, result)

    def _infer(self, node: ir.Node) -> list[ir.Value]:
        declared = own(node)
        if declared is None:
            opset = self.opsets.get(node.domain, 1)
            results = infer(node.op_type, node.inputs, node.attributes, len(node.outputs), opset, node.domain)
            if self.strict:
                _check_types(node, results, opset)
            return results
        results = declared.infer(node.inputs, node.attributes)
        if len(results) != len(node.outputs):
            raise InvalidModel(f"it has {len(node.outputs)} outputs, not {len(results)}")
        return results

    def _adopt(self, output: ir.Value, result: ir.Value) -> None:
        stated = self.as_read.setdefault(output, values.shape_of(output))
        inferred = values.shape_of(result)
        if self.trust:
            inferred = dims.both(inferred, stated)
        elif inferred is None and stated is not None and not _is_last_branching(output):
            inferred = dims.named([None] * len(stated))
        output.type = result.type or output.type
        output.const_value = result.const_value
        values.track_items(output, values.tracked_items(result))
        values.set_shape(output, inferred)

    def _enter(self, node: ir.Node) -> None:
        for body in values.subgraphs(node):
            if node.op_type == "Loop":
                for value, kind in zip(body.inputs, (ir.DataType.INT64, ir.DataType.BOOL)):
                    value.type = ir.TensorType(kind)
                    values.set_shape(value, values.shape_of(value) or ())
                initial = [value for value in node.inputs[2:] if value is not None]
                self._iterate(body, initial, body.inputs[2:], body.outputs[1:])
            elif node.op_type == "Scan":
                inputs = [value for value in node.inputs if value is not None]
                count = len(inputs) - node.attributes.get_int("num_scan_inputs", 0)
                type_scan_inputs(node, inputs, body.inputs)
                self._iterate(body, inputs[:count], body.inputs[:count], body.outputs)
            else:
                self.sweep(body)

    def _iterate(
        self, body: ir.Graph, first: Sequence[ir.Value], states: Sequence[ir.Value], results: Sequence[ir.Value]
    ) -> None:
        shapes = [values.shape_of(value) for value in first]
        while True:
            for state, source, shape in zip(states, first, shapes):
                state.type = source.type or state.type
                values.set_shape(state, shape)
            self.sweep(body)
            if not loosen(shapes, first, results):
                return


def _is_last_branching(output: ir.Value) -> bool:
    """Where the branches differ in rank, exporters declare that of one. If no node needs it, it is better unknown."""
    node = output.producer()
    return node is not None and node.op_type == "If" and not output.uses()


def _check_types(node: ir.Node, results: Sequence[ir.Value], opset: int) -> None:
    found = signature(node.op_type, opset, node.domain)
    if found is not None and found.inputs:
        for index, value in enumerate(node.inputs):
            allowed = found.allowed[found.input_variable(index)]
            if value is not None and isinstance(value.type, ir.TensorType) and value.dtype not in allowed:
                raise InvalidModel(f"types clash: {node.op_type} cannot take {values.describe(value)} as input {index}")
    for output, result in zip(node.outputs, results):
        if output.dtype and result.dtype and output.dtype != result.dtype:
            stated = values.describe(output)
            found_type = values.describe(result)
            raise InvalidModel(f"types clash: {output.name!r} is declared as {stated}, but the node gives {found_type}")
