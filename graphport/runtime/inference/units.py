"""Groups a segment's nodes into the units that are recorded one after another."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from graphport.ir import values
from graphport.ir.rewrite import attributes_of
from graphport.runtime import fusion, steps
from graphport.runtime.inference.partition import PRODUCTS
from graphport.runtime.inference.rules import RULES, elementwise
from graphport.runtime.inference.traced import Operand
from graphport.runtime.kernels.forward.tape import Tape

_ENDINGS = ("Add", "Clip", "Relu")  # that a product's kernel may apply
_MOST_FUSED = 12  # elementwise nodes in one program

Live = dict[ir.Value, Any]  # operands
_Recorder = Callable[[Tape, Live], Sequence[Operand]]


class Unit(NamedTuple):
    """One node, or elementwise nodes that make one program."""

    inputs: list[ir.Value]
    outputs: Sequence[ir.Value]
    shared: list[ir.Value]  # the outputs that several units read, which are stored rather than computed for each
    skips_empty_inputs: bool
    record: _Recorder


def units_of(graph: ir.Graph, settled: Container[str]) -> list[Unit]:
    groups = _groups(graph, settled)
    group_of = {node: last for last, nodes in groups.items() for node in nodes}
    units = []
    for last, nodes in groups.items():
        shared = []
        for value in last.outputs:
            readers = {group_of[user] for user in value.consumers() if user.op_type not in ("Shape", "Size")}
            if len(readers) + value.is_graph_output() > 1:
                shared.append(value)
        read = (value for node in nodes for value in values.reads(node) if value.producer() not in nodes)
        is_settled = all(value.name in settled for value in values.reads(last))
        recorder = _computing(last) if is_settled else _recording(nodes)
        units.append(Unit(list(dict.fromkeys(read)), last.outputs, shared, last.op_type == "Concat", recorder))
    return units


def _groups(graph: ir.Graph, settled: Container[str]) -> dict[ir.Node, list[ir.Node]]:
    """The nodes of each unit, by its last one and in the order of those."""
    endings: set[ir.Node] = set()
    for node in graph:
        if node.op_type in _ENDINGS and any(_is_open_product(value, endings) for value in values.reads(node)):
            endings.add(node)

    groups: dict[ir.Node, list[ir.Node]] = {}
    last_of: dict[ir.Node, ir.Node] = {}  # for the nodes of elementwise groups
    for node in reversed(graph):
        last = node
        if elementwise.is_elementwise(node) and node not in endings and node.outputs[0].name not in settled:
            (result,) = node.outputs
            joined, *others = {last_of.get(user) for user in result.consumers()} or {None}
            if joined is not None and not (others or result.is_graph_output()):
                has_room = len(groups[joined]) < _MOST_FUSED
                last = joined if has_room and fusion.loop_shape(node) == fusion.loop_shape(joined) else node
            last_of[node] = last
        groups.setdefault(last, []).insert(0, node)
    return dict(reversed(groups.items()))


def _is_open_product(value: ir.Value, endings: Container[ir.Node]) -> bool:
    source = value.producer()
    is_product = source is not None and (source.op_type in PRODUCTS or (source in endings and source.op_type == "Add"))
    return is_product and len(value.uses()) == 1


def _computing(node: ir.Node) -> _Recorder:
    run = steps.numpy(node)
    return lambda tape, live: run([live[value] for value in values.reads(node)])


def _recording(nodes: list[ir.Node]) -> _Recorder:
    last = nodes[-1]

    def operands(live: Live) -> list[Operand | None]:
        return [None if value is None else live[value] for value in last.inputs]

    def by_rule(tape: Tape, live: Live) -> Sequence[Operand]:
        results = RULES[last.op_type].record(tape, *operands(live), **attributes_of(last))
        return [results] if isinstance(results, Operand) else results

    if not elementwise.is_elementwise(last):
        return by_rule
    program, inputs = fusion.translate(nodes, last.outputs, values.known)

    def by_program(tape: Tape, live: Live) -> Sequence[Operand]:
        ended = None
        if len(nodes) == 1 and last.op_type in _ENDINGS:
            ended = elementwise.absorbed(tape, last.op_type, operands(live))
        return [ended or elementwise.mapped(tape, program, [live[value] for value in inputs])]

    return by_program
