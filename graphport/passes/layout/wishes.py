"""The backward sweep: the layouts in which each tensor's readers would like to have it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator

import onnx_ir as ir

from graphport.ir import Shape, values
from graphport.passes.layout.moves import Move, move_of
from graphport.passes.layout.orders import Layout, lift, permuted, plain, project, typical_size


class Wishes:
    """Each wish has a regret: what it costs to disappoint it."""

    def __init__(self, main: ir.Graph, elementwise: Collection[str]) -> None:
        self._regrets: dict[ir.Value, dict[Layout, int]] = defaultdict(dict)
        for graph in values.graphs_in(main):
            for value in graph.outputs:
                self._insist(value)
            for node in reversed(graph):
                self._pass_back(node, elementwise)

    def of(self, value: ir.Value) -> dict[Layout, int]:
        return self._regrets[value]

    def for_frame(self, node: ir.Node, move: Move) -> Iterator[tuple[Layout, int]]:
        """The wishes for a node's results, as layouts of its frame."""
        for output in node.outputs:
            for order, regret in self.of(output).items():
                yield lift(move.results, order, move.rank), regret

    def _pass_back(self, node: ir.Node, elementwise: Collection[str]) -> None:
        if is_transpose(node):
            for layout, regret in self.of(node.outputs[0]).items():
                self._wish(operand(node, 0), permuted(perm_of(node), layout), regret)
            return
        move = move_of(node, elementwise)
        if move is not None:
            self._pass_through(node, move)
        elif not reads_only_the_shape(node):
            for value in values.reads(node):
                self._insist(value)

    def _pass_through(self, node: ir.Node, move: Move) -> None:
        for layout, regret in self.for_frame(node, move):
            for index, groups in move.operands.items():
                value = operand(node, index)
                order = project(groups, layout)
                if order is not None and len(shape_of(value)) == len(order):
                    self._wish(value, order, regret)

    def _insist(self, value: ir.Value) -> None:
        self._wish(value, plain(len(shape_of(value))), math.inf)

    def _wish(self, value: ir.Value, layout: Layout, regret: float) -> None:
        """One Transpose serves all who wish for the same layout, so no disappointment costs more than that."""
        if len(layout) > 1:
            regrets = self._regrets[value]
            regrets[layout] = int(min(regrets.get(layout, 0) + regret, typical_size(shape_of(value))))


def is_transpose(node: ir.Node) -> bool:
    return node.op_type == "Transpose" and not node.domain and operand(node, 0).shape is not None


def reads_only_the_shape(node: ir.Node) -> bool:
    return node.op_type in ("Shape", "Size") and not node.domain


def perm_of(transpose: ir.Node) -> Layout:
    given = transpose.attributes.get_ints("perm")
    return tuple(given) if given else plain(len(shape_of(transpose.outputs[0])))[::-1]


def operand(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def shape_of(value: ir.Value) -> Shape:
    return values.shape_of(value) or ()
