"""Cuts a forward graph into segments that take turns on onnxruntime and on a tape of kernel calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Sequence

import onnx_ir as ir

from graphport.ir import values
from graphport.runtime import direct
from graphport.runtime.engines import Engine
from graphport.runtime.schedule import Group

PRODUCTS = ("Conv", "ConvTranspose", "MatMul")  # only these are worth a change of engine

# A tape serves one set of shapes, so it cannot follow an op whose result's shape depends on the data.
_SHAPED_BY_DATA = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
_SHAPED_BY_OPERANDS = ("Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Tile", "TopK")
_SHAPED_BY_ALL_INPUTS = ("ConstantOfShape", "Range")


def partition(nodes: Sequence[ir.Node], has_rule: Callable[[ir.Node], bool]) -> list[Group]:
    """Even stages are onnxruntime's, and odd ones a tape's. The nodes that both can run go with their neighbors."""
    able = _able_to_record(nodes, has_rule)
    stages: dict[ir.Node, int] = {}
    for node in nodes:
        ready = max((stages.get(source, 0) for source in _sources(node)), default=0)
        if node not in able:
            ready += ready % 2
        elif node.op_type in PRODUCTS:
            ready += 1 - ready % 2
        stages[node] = ready
    for node in reversed(nodes):
        first_use = min((stages[user] for user in _users(node, stages)), default=0)
        if node in able and stages[node] % 2 == 0 and first_use == stages[node] + 1 and not _is_captured(node, stages):
            stages[node] = first_use

    members = defaultdict(list)
    for node, stage in stages.items():
        members[stage].append(node)
    return [Group(Engine.TAPE if stage % 2 else Engine.ONNXRUNTIME, members[stage]) for stage in sorted(members)]


def _sources(node: ir.Node) -> list[ir.Node]:
    return [source for value in values.reads(node) if (source := value.producer()) is not None]


def _users(node: ir.Node, among: Container[ir.Node]) -> list[ir.Node]:
    return [user for value in node.outputs for user in value.consumers() if user in among]


def _is_captured(node: ir.Node, main: Container[ir.Node]) -> bool:
    """Whether a subgraph reads a result of the node."""
    return any(user not in main for value in node.outputs for user in value.consumers())


def settled_values(nodes: Sequence[ir.Node]) -> set[ir.Value]:
    """The constants, and what follows from them and from shapes alone. A tape computes these as it is recorded."""
    read = [value for node in nodes for value in values.reads(node)]
    settled = {value for value in read if value.const_value is not None and not value.is_graph_input()}
    for node in nodes:
        if node.op_type in ("Shape", "Size") or settled.issuperset(values.reads(node)):
            settled.update(node.outputs)
    return settled


def _able_to_record(nodes: Sequence[ir.Node], has_rule: Callable[[ir.Node], bool]) -> set[ir.Node]:
    able = set()
    settled = settled_values(nodes)
    unsteady: set[ir.Value] = set()  # the values whose shapes depend on the data
    for node in nodes:
        inputs = values.reads(node)
        if not unsteady.isdisjoint(inputs) or _is_shaped_by_data(node, settled):
            unsteady.update(node.outputs)
        elif settled.issuperset(inputs):
            if direct.find(node) is not None:
                able.add(node)
        elif all(value in settled or _fits_on_tape(value) for value in (*inputs, *node.outputs)) and has_rule(node):
            able.add(node)
    return able


def _fits_on_tape(value: ir.Value) -> bool:
    """Truths are held there as the numbers 0 and 1."""
    has_rank = isinstance(value.type, ir.TensorType) and value.shape is not None
    return has_rank and value.dtype in (ir.DataType.FLOAT, ir.DataType.BOOL)


def _is_shaped_by_data(node: ir.Node, settled: Container[ir.Value]) -> bool:
    if node.op_type in _SHAPED_BY_DATA or next(values.subgraphs(node), None) is not None:
        return True
    shaping: Sequence[ir.Value | None] = ()
    if node.op_type in _SHAPED_BY_OPERANDS:
        shaping = node.inputs[1:]
    elif node.op_type in _SHAPED_BY_ALL_INPUTS:
        shaping = node.inputs
    return not all(value is None or value in settled for value in shaping)
