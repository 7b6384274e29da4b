"""Cuts a graph into as few onnxruntime segments as it can, with the nodes that it does not run between them."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from graphport import backend
from graphport.errors import Unsupported
from graphport.ir import Graph, dims, values
from graphport.ir.own import DOMAIN, own
from graphport.passes import legalize
from graphport.passes.lower import lower
from graphport.runtime import kernels, steps
from graphport.runtime.feeds import as_text
from graphport.runtime.steps import Run, Step

Opener = Callable[[Graph], backend.Program]


def deserves_kernel(node: ir.Node) -> bool:
    """Whether an own op may be better off on its compiled kernel than as its lowering inside a segment."""
    declared, found = own(node), kernels.find(node.op_type)
    floats = {value.dtype for value in node.inputs if value and value.dtype and not value.dtype.is_integer()}
    if declared is None or found is None or floats not in ({ir.DataType.FLOAT}, {ir.DataType.DOUBLE}):
        return False
    shapes = [value and values.shape_of(value) for value in node.inputs]
    if not all(dims.is_static(shape) for shape, value in zip(shapes, node.inputs) if value):
        return True
    return found.worthwhile(*shapes, **declared.attributes(node))


def is_foreign(node: ir.Node, opset: int) -> bool:
    """Whether a node, or one nested in it, is beyond onnxruntime."""
    inner = (child for body in values.subgraphs(node) for child in body)
    return node.domain == DOMAIN or not legalize.runs(node, opset) or any(is_foreign(child, opset) for child in inner)


class Plan:
    """Runs a legalized graph, or a subgraph with the outer values that it reads as further inputs."""

    def __init__(self, graph: Graph, body: ir.Graph, outer: Sequence[ir.Value], open_program: Opener) -> None:
        self._graph, self._open = graph, open_program
        self._given = {*body.inputs, *outer}
        self.inputs = [str(value.name) for value in (*body.inputs, *outer)]
        self.outputs = [str(value.name) for value in body.outputs]
        self._constants: dict[str, Any] = {}
        self._keep(body.outputs)
        self.steps = [self._step(nodes, needed) for nodes, needed in self._schedule(body)]
        last_use = {name: step for step in self.steps for name in (*step.outputs, *step.inputs)}
        for name in last_use.keys() - self.outputs:
            last_use[name].release.append(name)
        self._borrowed = {*self.inputs, *self._constants}

    def run(self, arrays: Sequence[Any], seconds: dict[str, float] | None = None) -> Sequence[Any]:
        """If `seconds` is given, the time of each step is added to it."""
        live = self._constants | dict(zip(self.inputs, arrays))
        for step in self.steps:
            start = time.perf_counter()
            live.update(zip(step.outputs, step.run([live[name] for name in step.inputs])))
            for name in step.release:
                del live[name]
            if seconds is not None:
                seconds[step.label] = seconds.get(step.label, 0) + time.perf_counter() - start
        return [live[name].copy() if name in self._borrowed else live[name] for name in self.outputs]

    def _is_fixed(self, value: ir.Value) -> bool:
        producer = value.producer()
        is_stored = value.is_initializer() or (producer is not None and producer.op_type == "Constant")
        return is_stored and value.const_value is not None and value not in self._given

    def _keep(self, used: Sequence[ir.Value]) -> None:
        for value in filter(self._is_fixed, used):
            array = values.contents(value.const_value)  # type: ignore[arg-type]
            self._constants[str(value.name)] = as_text(array) if array.dtype == object else array

    def _schedule(self, body: ir.Graph) -> list[tuple[list[ir.Node], set[ir.Value]]]:
        """Groups of nodes in order of execution, each with the values that something outside it needs."""
        # Even stages are segments; odd ones hold the foreign nodes that come between.
        stages: dict[ir.Node | None, int] = {}
        groups: dict[tuple[int, int], list[ir.Node]] = defaultdict(list)
        for index, node in enumerate(body):
            if not self._is_fixed(node.outputs[0]):
                foreign = is_foreign(node, self._graph.opset)
                earliest = max((stages.get(value.producer(), 0) for value in values.reads(node)), default=0)
                stages[node] = stage = earliest + (earliest % 2 != foreign)
                groups[stage, index * foreign].append(node)
        homes = {node: key for key, nodes in groups.items() for node in nodes}
        needed = set(body.outputs)
        needed.update(v for node in homes for v in values.reads(node) if homes.get(v.producer()) != homes[node])  # type: ignore[arg-type]
        return [(groups[key], needed) for key in sorted(groups)]

    def _step(self, nodes: list[ir.Node], needed: set[ir.Value]) -> Step:
        node = nodes[0]
        if is_foreign(node, self._graph.opset):
            inputs, outputs = values.reads(node), list(node.outputs)
            label, run = f"{node.op_type} {node.name}", self._foreign(node)
            self._keep(inputs)
        else:
            outputs = [value for member in nodes for value in member.outputs if value in needed]
            part, inputs = self._part(nodes, outputs, self._is_fixed)
            label, run = f"onnxruntime {node.name}", steps.segment(self._open(part), _names(inputs))
        return Step(label, _names(inputs), _names(outputs), run)

    def _foreign(self, node: ir.Node) -> Run:
        declared = own(node)
        if declared is not None and declared.compute is not None:
            return steps.native(node)
        if declared is not None and (found := kernels.find(node.op_type)):
            return steps.kernel(node, found, lambda: self._alone(node, self._lowered))
        outer = values.reads(node)[sum(value is not None for value in node.inputs) :]
        bodies = {
            k: Plan(self._graph, a.value, outer, self._open).run
            for k, a in node.attributes.items()
            if isinstance(a.value, ir.Graph)
        }
        if node.op_type == "If":
            return steps.branch(bodies["then_branch"], bodies["else_branch"])
        if node.op_type == "Loop":
            return steps.loop(node, bodies["body"])
        return self._alone(node, lambda part: steps.reference(node, part))

    def _lowered(self, part: Graph) -> Run:
        lower(part)
        legalize.legalize(part)
        return Plan(part, part.model.graph, [], self._open).run

    def _alone(self, node: ir.Node, make: Callable[[Graph], Run]) -> Run:
        """Run a node as a graph of its own, whose inputs are the node's without repeats."""
        part, inputs = self._part([node], node.outputs, lambda value: False)
        run, positions = make(part), [values.reads(node).index(value) for value in inputs]
        return lambda arrays: run([arrays[position] for position in positions])

    def _part(
        self, nodes: list[ir.Node], outputs: Sequence[ir.Value], embeds: Callable[[ir.Value], bool]
    ) -> tuple[Graph, list[ir.Value]]:
        """A graph of these nodes, and the values that it must be fed."""
        members = set(nodes)
        read = dict.fromkeys(v for node in nodes for v in values.reads(node) if v.producer() not in members)
        inputs, fixed = [v for v in read if not embeds(v)], [v for v in read if embeds(v)]
        if untyped := [value.name for value in inputs if value.type is None]:
            raise Unsupported(f"The graph has to be cut at {untyped[0]!r}, whose type cannot be inferred")
        model = self._graph.model
        view = ir.GraphView(
            inputs, outputs, nodes=nodes, initializers=fixed, opset_imports=dict(model.opset_imports), name="part"
        )
        part = ir.Model(view.clone(), ir_version=max(model.ir_version, 4))
        return Graph(part, origin=self._graph.origin, analysed=True), inputs


def _names(tensors: Sequence[ir.Value]) -> list[str]:
    return [str(value.name) for value in tensors]
