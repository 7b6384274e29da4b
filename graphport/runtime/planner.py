"""Makes a `Plan` of a graph: asks for each node's engine, schedules the nodes, and turns each group into a step."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence

import onnx_ir as ir

from graphport import backend
from graphport.errors import Unsupported
from graphport.ir import Array, Graph, values
from graphport.ir.own import own
from graphport.runtime import fusion, steps
from graphport.runtime.binary import byte_movers, escaped
from graphport.runtime.engines import Engine, engine_for
from graphport.runtime.plan import Plan, Step
from graphport.runtime.replay import RepeatedPlan
from graphport.runtime.schedule import Group, schedule
from graphport.runtime.steps import Run

Opener = Callable[[Graph], backend.Program]


class Planner:
    """For the main graph of a legalized model, or for a subgraph, with the outer values that it reads as `outer`."""

    def __init__(self, graph: Graph, body: ir.Graph, open_segment: Opener, outer: Sequence[ir.Value] = ()) -> None:
        self._graph = graph
        self._body = body
        self._open_segment = open_segment
        self._inputs = [*body.inputs, *outer]
        self._fed = set(self._inputs)
        self._constants: dict[str, Array] = {}

    def plan(self, native: bool = False) -> Plan:
        movers = byte_movers(self._graph)
        engines = {node: engine_for(node, self._graph.opset, native, movers) for node in self.nodes()}
        return self.plan_of(list(schedule(engines)))

    def nodes(self) -> list[ir.Node]:
        """Those that have to be run."""
        return [node for node in self._body if not self._is_constant(node.outputs[0])]

    def plan_of(self, groups: Sequence[Group], open_tape: Callable[[Graph], Run] | None = None) -> Plan:
        """`open_tape` makes the step for a group of `Engine.TAPE`."""
        handed_on = _crossing(groups) | set(self._body.outputs)
        sequence = [self._step(group, handed_on, open_tape) for group in groups]
        _release_after_last_use(sequence)
        self._keep_constants(self._body.outputs)

        outputs = _names(self._body.outputs)
        made = {name for step in sequence for name in step.outputs}
        engines = {node: group.engine for group in groups for node in group.nodes}
        return RepeatedPlan(
            inputs=_names(self._inputs),
            outputs=outputs,
            constants=self._constants,
            steps=sequence,
            passed_through=[name for name in outputs if name not in made],
            shared={str(value.name) for value in self._body.outputs if _may_share_memory(value, engines)},
        )

    def _step(self, group: Group, handed_on: Container[ir.Value], open_tape: Callable[[Graph], Run] | None) -> Step:
        engine, nodes = group
        first = nodes[0]
        label = "+".join(dict.fromkeys(node.op_type for node in nodes))
        outputs = [value for node in nodes for value in node.outputs if value in handed_on]
        if engine is Engine.ONNXRUNTIME:
            label = "onnxruntime"
            inputs = [value for value in _read_by(nodes) if not self._is_constant(value)]
            run = steps.segment(self._open_segment(self._part(nodes, inputs, outputs)), _names(inputs))
        elif engine is Engine.TAPE and open_tape is not None:
            label = "kernels"
            inputs = [value for value in _read_by(nodes) if not self._is_constant(value)]
            run = open_tape(self._part(nodes, inputs, outputs))
        elif engine is Engine.FUSED:
            program, inputs = fusion.translate(nodes, outputs)
            run = steps.fused(first, program)
        elif engine is Engine.KERNEL and own(first) is None:
            inputs = [value for node in nodes for value in values.reads(node) if value.producer() not in nodes]
            run = steps.standard_kernel(nodes)
        elif engine is Engine.REFERENCE:
            inputs = _read_by(nodes)
            outputs = list(first.outputs)
            run = steps.reference(first, self._part(nodes, inputs, outputs))
        else:
            inputs = values.reads(first)
            outputs = list(first.outputs)
            run = self._single(engine, first, handed_on)
        self._keep_constants(inputs)
        reads_values = engine is not Engine.NUMPY or first.op_type not in ("Shape", "Size")
        is_random = any(map(values.is_random, nodes))
        return Step(f"{label} {first.name}", _names(inputs), _names(outputs), run, engine, reads_values, is_random)

    def _single(self, engine: Engine, node: ir.Node, handed_on: Container[ir.Value]) -> Run:
        """For an engine that takes all that one node reads, in order, and gives all of its outputs."""
        if engine in (Engine.NUMPY, Engine.BYTES):
            return steps.numpy(node)
        if engine is Engine.KERNEL:
            return steps.own_kernel(node, wanted=[value in handed_on for value in node.outputs])
        if engine is Engine.OWN_FUNCTION:
            return steps.own_function(node)
        if node.op_type == "If":
            return steps.branch(self._subgraph(node, "then_branch"), self._subgraph(node, "else_branch"))
        return steps.loop(node, self._subgraph(node, "body"))

    def _subgraph(self, node: ir.Node, attribute: str) -> Run:
        own_inputs = sum(value is not None for value in node.inputs)
        outer = values.reads(node)[own_inputs:]
        return Planner(self._graph, node.attributes[attribute].as_graph(), self._open_segment, outer).plan().run

    def _part(self, nodes: list[ir.Node], inputs: list[ir.Value], outputs: list[ir.Value]) -> Graph:
        """A graph of these nodes. It holds as constants whatever they read besides `inputs`."""
        for value in inputs:
            if value.type is None:
                raise Unsupported(f"The graph has to be cut at {value.name!r}, whose type cannot be inferred")
        fed = set(inputs)
        constants = [value for value in _read_by(nodes) if value not in fed]
        model = self._graph.model
        opsets = dict(model.opset_imports)
        view = ir.GraphView(inputs, outputs, nodes=nodes, initializers=constants, opset_imports=opsets, name="part")
        return Graph(ir.Model(view.clone(), ir_version=max(model.ir_version, 4)), analyzed=True)

    def _is_constant(self, value: ir.Value) -> bool:
        producer = value.producer()
        is_stored = value.is_initializer() or (producer is not None and producer.op_type == "Constant")
        return is_stored and value.const_value is not None and value not in self._fed

    def _keep_constants(self, used: Iterable[ir.Value]) -> None:
        for value in used:
            if value.const_value is not None and self._is_constant(value):
                array = values.contents(value.const_value)
                self._constants[str(value.name)] = escaped(array) if array.dtype == values.STRING else array


def _names(tensors: Iterable[ir.Value]) -> list[str]:
    return [str(value.name) for value in tensors]


def _read_by(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    """What the nodes read from outside themselves, each once."""
    members = set(nodes)
    read = (value for node in nodes for value in values.reads(node))
    return [value for value in dict.fromkeys(read) if value.producer() not in members]


def _crossing(groups: Iterable[Group]) -> set[ir.Value]:
    """The values that go from one step to another."""
    return {value for group in groups for value in _read_by(group.nodes)}


def _release_after_last_use(sequence: Iterable[Step]) -> None:
    last_users: dict[str, Step] = {}
    for step in sequence:
        last_users.update(dict.fromkeys(step.outputs + step.inputs, step))
    for name, step in last_users.items():
        step.release.append(name)


def _may_share_memory(output: ir.Value, engines: dict[ir.Node, Engine]) -> bool:
    """False only if a step makes the output's memory for it alone. NumPy may give a view of a node's first input."""
    if output.uses():
        return True
    node = output.producer()
    while node is not None and engines.get(node) is Engine.NUMPY:
        viewed = node.inputs[0]
        if viewed is None or len(viewed.uses()) > 1 or viewed.is_graph_output():
            return True
        node = viewed.producer()
    return node is None or engines.get(node) not in (Engine.ONNXRUNTIME, Engine.TAPE, Engine.KERNEL, Engine.FUSED)
