"""Makes the plan that runs a forward graph on the kernels, with onnxruntime for the parts that they lack."""

from __future__ import annotations

from graphport import backend
from graphport.ir import Graph, values
from graphport.passes import pipelines
from graphport.passes.prepare import prepared
from graphport.runtime.engines import Engine, engine_for
from graphport.runtime.inference import background
from graphport.runtime.inference.partition import partition, settled_values
from graphport.runtime.inference.rules import has_rule
from graphport.runtime.inference.segment import Office, Segment
from graphport.runtime.plan import Plan
from graphport.runtime.planner import Planner


def plan_for(source: Graph, thread_count: int) -> Plan | None:
    """None if the kernels would have nothing to do. Inputs that have a default are taken to keep it."""
    background.stop_if_asked()
    graph = prepared(source)
    main = graph.model.graph
    for value in [value for value in main.inputs if value.is_initializer()]:
        main.inputs.remove(value)
    pipelines.for_forward_kernels(graph)
    background.stop_if_asked()

    planner = Planner(graph, graph.model.graph, lambda part: backend.Program(part, thread_count, alone=False))
    nodes = planner.nodes()
    if any(values.is_random(node) or engine_for(node, graph.opset, False) is not Engine.ONNXRUNTIME for node in nodes):
        return None
    groups = partition(nodes, has_rule)
    if all(group.engine is Engine.ONNXRUNTIME for group in groups):
        return None
    settled = {str(value.name) for value in settled_values(nodes)}
    office = Office(thread_count)
    return planner.plan_of(groups, lambda part: Segment(part, settled, office))
