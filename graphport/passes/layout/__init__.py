"""Cancels Transposes across the whole graph, by running the ops between them in another layout.

It favors no layout. Ops that cannot move (a Conv, an exporter's channels-last op, the graph's inputs and outputs) fix
theirs, and the rest go wherever the fewest elements are transposed: a backward sweep finds what each tensor's readers
wish for, and a forward sweep weighs that against the layouts in which each node's inputs are to be had.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator

import onnx_ir as ir

from graphport.ir import Graph, Shape, Tensor, attributes, dims, op, values
from graphport.ir.rewrite import Results, attributes_of, inputs_of, rewrite
from graphport.ir.tensor import builder_of
from graphport.passes.layout.moves import Layout, Move, lift, move_of, project

__all__ = ["cancel_transposes"]

_TYPICAL_SIZE = 32  # of a dimension that is not known
_RELABELLING = 1  # the cost of moving only axes of size 1


def cancel_transposes(graph: Graph, elementwise: Collection[str] = ()) -> None:
    """For a prepared graph. `elementwise` names further ops, of any domain, that broadcast and work cell by cell.

    A tensor called `x` that is now stored as `x.transpose(0, 3, 1, 2)` is called `x@0,3,1,2`.
    """
    if any(map(_is_transpose, graph.nodes())):
        sweeps = _Sweeps(elementwise)
        for body in values.graphs_in(graph.model.graph):
            sweeps.gather_wishes(body)
        rewrite(graph, sweeps.place)


class _Sweeps:
    def __init__(self, elementwise: Collection[str]) -> None:
        self.elementwise = elementwise
        self.wishes: dict[ir.Value, dict[Layout, int]] = defaultdict(dict)  # what it costs to disappoint each
        self.copies: dict[tuple[ir.Graph | None, ir.Value, Layout], Tensor] = {}
        self.paid: set[tuple[ir.Value, Layout]] = set()  # the copies that something already reads

    def gather_wishes(self, graph: ir.Graph) -> None:
        for value in graph.outputs:
            self._insist(value)
        for node in reversed(graph):
            if _is_transpose(node):
                source = _operand(node, 0)
                perm = _perm(node)
                for layout, regret in self.wishes[node.outputs[0]].items():
                    self._wish(source, _permuted(perm, layout), regret)
            elif move := move_of(node, self.elementwise):
                for layout, regret in self._wishes_for(node, move):
                    for index, groups in move.operands.items():
                        value = _operand(node, index)
                        order = project(groups, layout)
                        if order is not None and len(_shape(value)) == len(order):
                            self._wish(value, order, regret)
            elif not _reads_only_the_shape(node):
                for value in values.reads(node):
                    self._insist(value)

    def place(self, node: ir.Node) -> Results | None:
        if _is_transpose(node):
            root, order = _origin(node.outputs[0], node.graph)
            if root is node.inputs[0] and order != _plain(len(order)):
                return self.copies.setdefault((node.graph, root, order), Tensor(node.outputs[0]))
            return self._copy(node, root, order)
        if _reads_only_the_shape(node):
            return _measured_at_origin(node)
        move = move_of(node, self.elementwise)
        if move is not None:
            layout = min(self._candidates(node, move), key=lambda layout: self._cost(node, move, layout))
            if layout != _plain(move.rank):
                return self._moved(node, move, layout)
        self.paid.update(_origin(value, node.graph) for value in node.inputs if value is not None)
        return None

    def _insist(self, value: ir.Value) -> None:
        self._wish(value, _plain(len(_shape(value))), math.inf)

    def _wish(self, value: ir.Value, layout: Layout, regret: float) -> None:
        """One Transpose serves all who wish for the same layout, so no disappointment costs more than that."""
        if len(layout) > 1:
            wishes = self.wishes[value]
            wishes[layout] = int(min(wishes.get(layout, 0) + regret, _size(_shape(value))))

    def _wishes_for(self, node: ir.Node, move: Move) -> Iterator[tuple[Layout, int]]:
        for output in node.outputs:
            for order, regret in self.wishes[output].items():
                yield lift(move.results, order, move.rank), regret

    def _candidates(self, node: ir.Node, move: Move) -> list[Layout]:
        layouts = [layout for layout, _ in self._wishes_for(node, move)]
        for index, groups in move.operands.items():
            stored = _inverse(_origin(_operand(node, index), node.graph)[1])
            if len(stored) == len(groups):
                layouts.append(lift(groups, stored, move.rank))
        plain = _plain(move.rank)
        tensors = {move.results, *move.operands.values()}
        others = [layout for layout in dict.fromkeys(layouts) if layout != plain and move.allows(layout)]
        return [plain, *(layout for layout in others if all(project(g, layout) is not None for g in tensors))]

    def _cost(self, node: ir.Node, move: Move, layout: Layout) -> tuple[int, int]:
        """Elements transposed, in all and ahead of the node: on a tie an activation stays with its convolution."""
        before = 0
        for index, groups in move.operands.items():
            value = _operand(node, index)
            order = project(groups, layout) or ()
            root, perm = _origin(value, node.graph)
            if root.const_value is not None:
                continue
            if len(perm) < len(order):
                before += _effort((1,) * (len(order) - len(perm)) + _shape(value), _plain(len(order)), order)
            elif (root, _permuted(perm, order)) not in self.paid:
                before += _effort(_shape(value), _inverse(perm), order)
        order = project(move.results, layout) or ()
        after = sum(
            min(regret, _effort(_shape(output), order, wish))
            for output in node.outputs
            for wish, regret in self.wishes[output].items()
        )
        if move.innermost not in (None, layout[-1]):
            after += _size(_shape(node.outputs[0]))
        return before + after, before

    def _moved(self, node: ir.Node, move: Move, layout: Layout) -> list[Tensor]:
        inputs = dict(enumerate(inputs_of(node)))
        given = dict(node.attributes)
        for index, groups in move.operands.items():
            inputs[index] = self._fetch(node, inputs[index], project(groups, layout) or ())
        for key, change in move.changes(layout).items():
            if isinstance(key, str):
                given[key] = attributes.encode(key, change)
            else:
                inputs[key] = change
        order = project(move.results, layout) or ()
        builder = builder_of(())
        results = [ir.Value(type=old.type, shape=ir.Shape([_shape(old)[i] for i in order])) for old in node.outputs]
        operands = [None if x is None else x.value for x in inputs.values()]
        builder.add(node.domain, node.op_type, operands, given, results)
        if order != _plain(len(order)):
            for old, new in zip(node.outputs, results):
                new.name = builder.value_names.new(f"{old.name}@{','.join(map(str, order))}")
        return [self._copy(node, result, _inverse(order)) for result in results]

    def _fetch(self, node: ir.Node, x: Tensor, layout: Layout) -> Tensor:
        root, perm = _origin(x.value, node.graph)
        if len(perm) == len(layout):
            self.paid.add((root, _permuted(perm, layout)))
            return self._copy(node, root, _permuted(perm, layout))
        missing = len(layout) - x.rank
        shape = (1,) * missing + x.shape
        if not dims.is_static(shape) or _effort(shape, _plain(len(shape)), layout) > _RELABELLING:
            return x.unsqueeze(range(missing)).transpose(layout)
        sizes = [shape[axis] for axis in layout]
        while len(sizes) > x.rank and sizes[0] == 1:
            del sizes[0]
        return x.reshape(sizes)

    def _copy(self, node: ir.Node, root: ir.Value, perm: Layout) -> Tensor:
        if perm == _plain(len(perm)):
            return Tensor(root)
        key = (node.graph, root, perm)
        if key not in self.copies:
            self.copies[key] = op.Transpose(Tensor(root), perm=perm)
        return self.copies[key]


def _is_transpose(node: ir.Node) -> bool:
    return node.op_type == "Transpose" and not node.domain and _operand(node, 0).shape is not None


def _reads_only_the_shape(node: ir.Node) -> bool:
    return node.op_type in ("Shape", "Size") and not node.domain


def _measured_at_origin(node: ir.Node) -> Tensor | None:
    root, perm = _origin(_operand(node, 0), node.graph)
    if root is node.inputs[0]:
        return None
    given = attributes_of(node)
    return (
        Tensor(root).size()
        if node.op_type == "Size"
        else Tensor(root).dims()[list(perm[given.get("start") : given.get("end")])]
    )


def _origin(value: ir.Value, graph: ir.Graph | None) -> tuple[ir.Value, Layout]:
    """What `value` is a transpose of, and by what. It stops at the graph's edge, so that no work moves into a loop."""
    perm = _plain(len(value.shape or ()))
    while (node := value.producer()) is not None and node.graph is graph and _is_transpose(node):
        value = _operand(node, 0)
        perm = _permuted(_perm(node), perm)
    return value, perm


def _effort(shape: Shape, source: Layout, target: Layout) -> int:
    if source == target:
        return 0
    same_memory = [axis for axis in source if shape[axis] != 1] == [axis for axis in target if shape[axis] != 1]
    return _RELABELLING if same_memory else _size(shape)


def _size(shape: Shape) -> int:
    return math.prod(dim if isinstance(dim, int) else _TYPICAL_SIZE for dim in shape)


def _shape(value: ir.Value) -> Shape:
    return values.shape_of(value) or ()


def _operand(node: ir.Node, index: int) -> ir.Value:
    return node.inputs[index]  # type: ignore[return-value]


def _perm(node: ir.Node) -> Layout:
    return tuple(node.attributes.get_ints("perm") or _plain(len(_shape(node.outputs[0])))[::-1])


def _plain(rank: int) -> Layout:
    return tuple(range(rank))


def _permuted(perm: Layout, layout: Layout) -> Layout:
    """The one permutation that does `perm` and then `layout`."""
    return tuple(perm[axis] for axis in layout)


def _inverse(perm: Layout) -> Layout:
    return tuple(map(perm.index, range(len(perm))))
