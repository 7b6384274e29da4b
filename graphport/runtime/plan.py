"""Runs a graph as a list of steps: onnxruntime segments, and whatever runs between them."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport import backend
from graphport.errors import Unsupported
from graphport.ir import Graph, values
from graphport.ir.own import own
from graphport.runtime import fusion, steps
from graphport.runtime.feeds import as_text
from graphport.runtime.kernels.strided import contiguous
from graphport.runtime.schedule import Kind, schedule
from graphport.runtime.steps import Run, Step

Opener = Callable[[Graph], backend.Program]


class Plan:
    """Runs a legalized graph, or a subgraph with the outer values that it reads as further inputs.

    If `native`, standard ops run on kernels too, and the arrays between steps may be views in any order of axes.
    """

    def __init__(
        self, graph: Graph, body: ir.Graph, outer: Sequence[ir.Value], open_program: Opener, native: bool = False
    ) -> None:
        self._graph = graph
        self._open = open_program
        self._given = {*body.inputs, *outer}
        self.inputs = _names([*body.inputs, *outer])
        self.outputs = _names(body.outputs)
        self._constants: dict[str, Any] = {}
        self._keep(body.outputs)
        groups = list(schedule([node for node in body if not self._is_fixed(node.outputs[0])], graph.opset, native))
        homes = {node: index for index, (_, nodes) in enumerate(groups) for node in nodes}
        needed = set(body.outputs)
        needed.update(v for node in homes for v in values.reads(node) if homes.get(v.producer()) != homes[node])  # type: ignore[arg-type]
        self.steps = [self._step(kind, nodes, needed) for kind, nodes in groups]
        last_use = {name: step for step in self.steps for name in (*step.outputs, *step.inputs)}
        for name, step in last_use.items():
            step.release.append(name)
        made = {name for step in self.steps for name in step.outputs}
        self._given_back = [name for name in self.outputs if name not in made]
        kinds = {node: kind for kind, nodes in groups for node in nodes}
        self._shared = {str(value.name) for value in body.outputs if not _is_unshared(value, kinds)}

    def run(self, arrays: Sequence[Any], seconds: dict[str, float] | None = None) -> Sequence[Any]:
        """The outputs, which share memory with nothing else."""
        results = dict(self.stream(arrays, seconds))
        return [_owned(results[name]) for name in self.outputs]

    def stream(self, arrays: Sequence[Any], seconds: dict[str, float] | None = None) -> Iterator[tuple[str, Any]]:
        """Each output as soon as it exists; read-only if it may share memory. `seconds` gains each step's time."""
        live = self._constants | dict(zip(self.inputs, arrays))
        wanted = set(self.outputs)
        yield from ((name, self._lent(name, live[name])) for name in self._given_back)
        for step in self.steps:
            start = time.perf_counter()
            live.update(zip(step.outputs, step.run([live[name] for name in step.inputs])))
            if seconds is not None:
                seconds[step.label] = seconds.get(step.label, 0) + time.perf_counter() - start
            finished = [(name, self._lent(name, live[name])) for name in step.outputs if name in wanted]
            for name in step.release:
                del live[name]
            while finished:
                yield finished.pop()

    def _lent(self, name: str, result: Any) -> Any:
        return (
            np.broadcast_to(result, result.shape) if name in self._shared and isinstance(result, np.ndarray) else result
        )

    def _is_fixed(self, value: ir.Value) -> bool:
        producer = value.producer()
        is_stored = value.is_initializer() or (producer is not None and producer.op_type == "Constant")
        return is_stored and value.const_value is not None and value not in self._given

    def _keep(self, used: Sequence[ir.Value]) -> None:
        for value in filter(self._is_fixed, used):
            array = values.contents(value.const_value)  # type: ignore[arg-type]
            self._constants[str(value.name)] = as_text(array) if array.dtype == object else array

    def _step(self, kind: Kind, nodes: list[ir.Node], needed: set[ir.Value]) -> Step:
        node = nodes[0]
        outputs = [value for member in nodes for value in member.outputs if value in needed]
        label = "+".join(dict.fromkeys(member.op_type for member in nodes))
        if kind is Kind.SEGMENT:
            part, inputs = self._part(nodes, outputs, self._is_fixed)
            label = "onnxruntime"
            run = steps.segment(self._open(part), _names(inputs))
        elif kind is Kind.FUSED:
            program, inputs = fusion.translate(nodes, outputs)
            run = steps.fused(node, program)
        elif kind is Kind.KERNEL and not own(node):
            inputs = [value for member in nodes for value in values.reads(member) if value.producer() not in nodes]
            run = steps.layer(nodes)
        else:
            inputs = values.reads(node)
            outputs = list(node.outputs)
            run = self._single(kind, node, [value in needed for value in outputs])
        self._keep(inputs)
        return Step(f"{label} {node.name}", _names(inputs), _names(outputs), run)

    def _single(self, kind: Kind, node: ir.Node, wanted: Sequence[bool]) -> Run:
        if kind is Kind.DIRECT:
            return steps.numpy(node)
        if kind is Kind.KERNEL:
            return steps.kernel(node, wanted)
        if own(node):
            return steps.native(node)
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
        part, inputs = self._part([node], node.outputs, lambda value: False)  # these inputs have no repeats
        run = steps.reference(node, part)
        positions = [values.reads(node).index(value) for value in inputs]
        return lambda arrays: run([arrays[position] for position in positions])

    def _part(
        self, nodes: list[ir.Node], outputs: Sequence[ir.Value], embeds: Callable[[ir.Value], bool]
    ) -> tuple[Graph, list[ir.Value]]:
        """A graph of these nodes, and the values that it must be fed."""
        members = set(nodes)
        read = dict.fromkeys(v for node in nodes for v in values.reads(node) if v.producer() not in members)
        inputs = [v for v in read if not embeds(v)]
        fixed = [v for v in read if embeds(v)]
        if untyped := [value.name for value in inputs if value.type is None]:
            raise Unsupported(f"The graph has to be cut at {untyped[0]!r}, whose type cannot be inferred")
        model = self._graph.model
        view = ir.GraphView(
            inputs, outputs, nodes=nodes, initializers=fixed, opset_imports=dict(model.opset_imports), name="part"
        )
        part = ir.Model(view.clone(), ir_version=max(model.ir_version, 4))
        return Graph(part, analyzed=True), inputs


def _names(tensors: Sequence[ir.Value]) -> list[str]:
    return [str(value.name) for value in tensors]


def _is_unshared(output: ir.Value, kinds: Mapping[ir.Node, Kind]) -> bool:
    """Whether a step makes an output's memory for it alone. What NumPy runs may give a view of its first input."""
    value = output
    readers = 0
    while (node := value.producer()) is not None and node in kinds and len(value.uses()) == readers:
        if value.is_graph_output() and value is not output:
            return False
        if kinds[node] is not Kind.DIRECT:
            return kinds[node] is not Kind.FOREIGN
        value, readers = node.inputs[0], 1  # type: ignore[assignment]
    return False


def _owned(result: Any) -> Any:
    if not isinstance(result, np.ndarray):
        return copy.copy(result)
    ordered = contiguous(result)
    return ordered if ordered.flags.writeable else ordered.copy()
