"""Cancels Transposes across the whole graph, by running the ops between them in another layout.

It favors no layout. Ops that cannot move (a Conv, an exporter's channels-last op, the graph's inputs and outputs) fix
theirs, and the rest go wherever the fewest elements are transposed: a backward sweep finds what each tensor's readers
wish for, and the forward sweep here weighs that against the layouts in which each node's inputs are to be had.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import onnx_ir as ir

from graphport.ir import Graph, Tensor, attributes, dims, op
from graphport.ir.rewrite import Results, attributes_of, inputs_of, rewrite
from graphport.ir.tensor import builder_of
from graphport.passes.layout.moves import Move, move_of
from graphport.passes.layout.orders import (
    RELABELING,
    Layout,
    effort,
    inverse,
    is_plain,
    lift,
    permuted,
    plain,
    project,
    typical_size,
)
from graphport.passes.layout.wishes import Wishes, is_transpose, operand, perm_of, reads_only_the_shape, shape_of

__all__ = ["cancel_transposes"]


def cancel_transposes(graph: Graph, elementwise: Collection[str] = ()) -> None:
    """For a prepared graph. `elementwise` names further ops, of any domain, that broadcast and work elementwise.

    A tensor called `x` that is now stored as `x.transpose(0, 3, 1, 2)` is called `x@0,3,1,2`.
    """
    if any(map(is_transpose, graph.nodes())):
        rewrite(graph, _Placer(Wishes(graph.model.graph, elementwise), elementwise))


class _View(NamedTuple):
    """`root.transpose(perm)`."""

    root: ir.Value
    perm: Layout

    @classmethod
    def of(cls, value: ir.Value, graph: ir.Graph | None) -> _View:
        """It stops at the graph's edge, so that no work moves into a loop."""
        perm = plain(len(value.shape or ()))
        node = value.producer()
        while node is not None and node.graph is graph and is_transpose(node):
            value = operand(node, 0)
            perm = permuted(perm_of(node), perm)
            node = value.producer()
        return cls(value, perm)

    def transposed(self, layout: Layout) -> _View:
        return _View(self.root, permuted(self.perm, layout))


class _Placer:
    """A rule that puts each node in its cheapest layout."""

    def __init__(self, wishes: Wishes, elementwise: Collection[str]) -> None:
        self._wishes = wishes
        self._elementwise = elementwise
        self._copies: dict[tuple[ir.Graph | None, _View], Tensor] = {}
        self._paid: set[_View] = set()  # those that something already reads

    def __call__(self, node: ir.Node) -> Results | None:
        if is_transpose(node):
            view = _View.of(node.outputs[0], node.graph)
            if view.root is node.inputs[0] and not is_plain(view.perm):
                return self._copies.setdefault((node.graph, view), Tensor(node.outputs[0]))
            return self._copy(node, view)
        if reads_only_the_shape(node):
            return _measured_at_root(node)
        move = move_of(node, self._elementwise)
        if move is not None:
            layout = min(self._candidates(node, move), key=lambda layout: self._cost(node, move, layout))
            if not is_plain(layout):
                return self._moved(node, move, layout)
        self._paid.update(_View.of(value, node.graph) for value in node.inputs if value is not None)
        return None

    def _candidates(self, node: ir.Node, move: Move) -> list[Layout]:
        """The plain layout, those that are wished for, and those in which the inputs are stored."""
        layouts = [layout for layout, _ in self._wishes.for_frame(node, move)]
        for index, groups in move.operands.items():
            stored = inverse(_View.of(operand(node, index), node.graph).perm)
            if len(stored) == len(groups):
                layouts.append(lift(groups, stored, move.rank))
        others = [layout for layout in dict.fromkeys(layouts) if not is_plain(layout) and move.works_in(layout)]
        return [plain(move.rank), *others]

    def _cost(self, node: ir.Node, move: Move, layout: Layout) -> tuple[int, int]:
        """Elements transposed, in all and ahead of the node: on a tie an activation stays with its convolution."""
        before = 0
        for index, groups in move.operands.items():
            before += self._cost_to_fetch(node, operand(node, index), project(groups, layout) or ())
        after = 0
        order = project(move.results, layout) or ()
        for output in node.outputs:
            for wish, regret in self._wishes.of(output).items():
                after += min(regret, effort(shape_of(output), order, wish))
        if move.innermost not in (None, layout[-1]):
            after += typical_size(shape_of(node.outputs[0]))
        return before + after, before

    def _cost_to_fetch(self, node: ir.Node, value: ir.Value, layout: Layout) -> int:
        view = _View.of(value, node.graph)
        if view.root.const_value is not None:
            return 0
        missing = len(layout) - len(view.perm)
        if missing > 0:
            return effort((1,) * missing + shape_of(value), plain(len(layout)), layout)
        if view.transposed(layout) in self._paid:
            return 0
        return effort(shape_of(value), inverse(view.perm), layout)

    def _moved(self, node: ir.Node, move: Move, layout: Layout) -> list[Tensor]:
        inputs = dict(enumerate(inputs_of(node)))
        for index, groups in move.operands.items():
            inputs[index] = self._fetch(node, inputs[index], project(groups, layout) or ())
        changes = move.changes(layout)
        inputs |= changes.inputs
        encoded = dict(node.attributes)
        encoded |= {name: attributes.encode(name, value) for name, value in changes.attributes.items()}

        order = project(move.results, layout) or ()
        results = []
        for old in node.outputs:
            results.append(ir.Value(type=old.type, shape=ir.Shape([shape_of(old)[axis] for axis in order])))
        builder = builder_of(())
        operands = [None if x is None else x.value for x in inputs.values()]
        builder.add(node.domain, node.op_type, operands, encoded, results)
        if not is_plain(order):
            for old, new in zip(node.outputs, results):
                new.name = builder.value_names.new(f"{old.name}@{','.join(map(str, order))}")
        return [self._copy(node, _View(result, inverse(order))) for result in results]

    def _fetch(self, node: ir.Node, x: Tensor, layout: Layout) -> Tensor:
        """`x` in a layout, which may have more axes for it to broadcast along."""
        view = _View.of(x.value, node.graph)
        if len(view.perm) == len(layout):
            self._paid.add(view.transposed(layout))
            return self._copy(node, view.transposed(layout))
        missing = len(layout) - x.rank
        shape = (1,) * missing + x.shape
        if not dims.is_static(shape) or effort(shape, plain(len(shape)), layout) > RELABELING:
            return x.unsqueeze(range(missing)).transpose(layout)
        sizes = [int(shape[axis]) for axis in layout]
        while len(sizes) > x.rank and sizes[0] == 1:
            del sizes[0]
        return x.reshape(sizes)

    def _copy(self, node: ir.Node, view: _View) -> Tensor:
        if is_plain(view.perm):
            return Tensor(view.root)
        key = (node.graph, view)
        if key not in self._copies:
            self._copies[key] = op.Transpose(Tensor(view.root), perm=view.perm)
        return self._copies[key]


def _measured_at_root(node: ir.Node) -> Tensor | None:
    """A Shape or a Size need not wait for a Transpose."""
    root, perm = _View.of(operand(node, 0), node.graph)
    if root is node.inputs[0]:
        return None
    if node.op_type == "Size":
        return Tensor(root).size()
    bounds = attributes_of(node)
    return Tensor(root).dims()[list(perm[bounds.get("start") : bounds.get("end")])]
