"""The ops that can work on transposed tensors, and what each must change to do so."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from graphport.ir import Shape, Tensor, constant, dims, shapes
from graphport.ir.rewrite import call, inputs_of, outputs_of
from graphport.ir.rules import RuleTable
from graphport.passes.layout.orders import Groups, Layout, project
from graphport.passes.patterns import numbers

_RULES = RuleTable()


@dataclass(frozen=True)
class Changes:
    inputs: dict[int, Tensor] = field(default_factory=dict)  # by position
    attributes: dict[str, int | list[int]] = field(default_factory=dict)


Changer = Callable[[Layout], Changes]


def _no_changes(layout: Layout) -> Changes:
    return Changes()


@dataclass(frozen=True)
class Move:
    """How a node works in any layout of its frame."""

    rank: int
    operands: dict[int, Groups]  # the inputs that follow the layout; one with too few axes broadcasts
    results: Groups
    changes: Changer = _no_changes
    allows: Callable[[Layout], bool] | None = None
    innermost: int | None = None  # an axis on which the op is slow unless it comes last

    def works_in(self, layout: Layout) -> bool:
        if self.allows is not None and not self.allows(layout):
            return False
        return all(project(groups, layout) is not None for groups in {self.results, *self.operands.values()})


def move_of(node: ir.Node, elementwise: Collection[str]) -> Move | None:
    is_elementwise = node.op_type in elementwise or (not node.domain and node.op_type in shapes.ELEMENTWISE)
    if not is_elementwise and (node.domain or node.op_type not in _RULES):
        return None
    highest_rank = 0
    for value in (*node.inputs, *node.outputs):
        if value is None:
            continue
        if not isinstance(value.type, ir.TensorType) or value.shape is None:
            return None
        highest_rank = max(highest_rank, len(value.shape))
    if highest_rank < 2:
        return None
    results = outputs_of(node)
    if is_elementwise:
        return _elementwise(inputs_of(node), results)
    return call(_RULES[node.op_type], node, results[0])


def _axes(rank: int, without: Collection[int] = ()) -> Groups:
    return tuple((axis,) for axis in range(rank) if axis not in without)


def _keeping_axes(x: Tensor, changes: Changer = _no_changes) -> Move:
    return Move(x.rank, {0: _axes(x.rank)}, _axes(x.rank), changes)


def _moved(axes: Iterable[int], layout: Layout) -> list[int]:
    return [layout.index(axis % len(layout)) for axis in axes]


def _listed(axes: Tensor | None, rank: int) -> list[int]:
    """Empty unless they are constant."""
    found = numbers(axes)
    return [] if found is None else [int(axis) % rank for axis in found.flat]


# What changes with the layout


def _axis_attribute(axis: int) -> Changer:
    return lambda layout: Changes(attributes={"axis": layout.index(axis % len(layout))})


def _axes_input(position: int, axes: Sequence[int], like: Tensor | None = None) -> Changer:
    dtype = np.int64 if like is None else like.dtype
    return lambda layout: Changes({position: constant(_moved(axes, layout), dtype)})


def _sorted_axes_input(axes: Sequence[int]) -> Changer:
    return lambda layout: Changes({1: constant(sorted(_moved(axes, layout)), np.int64)})


def _input_by_axis(position: int, vector: Tensor) -> Changer:
    return lambda layout: Changes({position: vector[list(layout)]})


# The ops


def _elementwise(inputs: list[Tensor | None], results: list[Tensor]) -> Move | None:
    rank = results[0].rank
    if any(result.rank != rank for result in results):
        return None
    operands = {index: _axes(rank) for index, x in enumerate(inputs) if x is not None and x.rank}
    return Move(rank, operands, _axes(rank))


@_RULES.on("Concat")
def _concat(y: Tensor, *parts: Tensor, axis: int) -> Move:
    operands = dict.fromkeys(range(len(parts)), _axes(y.rank))
    return Move(y.rank, operands, _axes(y.rank), _axis_attribute(axis))


@_RULES.on("Split")
def _split(y: Tensor, x: Tensor, *_: Tensor | None, axis: int = 0) -> Move:
    return _keeping_axes(x, _axis_attribute(axis))


@_RULES.on("Softmax", "LogSoftmax", "Hardmax", "LpNormalization")
def _softmax(y: Tensor, x: Tensor, *, axis: int = -1) -> Move:
    return Move(x.rank, {0: _axes(x.rank)}, _axes(x.rank), _axis_attribute(axis), innermost=axis % x.rank)


@_RULES.on("QuantizeLinear", "DequantizeLinear")
def _quantize(y: Tensor, x: Tensor, scale: Tensor, *_: Tensor | None, block_size: int = 0) -> Move | None:
    return None if block_size or scale.rank else _keeping_axes(x)


@_RULES.on("CumSum", "CumProd")
def _cumulative(y: Tensor, x: Tensor, axis: Tensor) -> Move | None:
    chosen = _listed(axis, x.rank)
    if not chosen:
        return None
    return _keeping_axes(x, lambda layout: Changes({1: constant(layout.index(chosen[0]), np.int64)}))


@_RULES.on("Slice")
def _slice(
    y: Tensor, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Move | None:
    chosen = _listed(axes, x.rank)
    if axes is None and isinstance(starts.shape[0], int):
        chosen = list(range(starts.shape[0]))
    return _keeping_axes(x, _axes_input(3, chosen, like=starts)) if chosen else None


@_RULES.on("Pad")
def _pad(y: Tensor, x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None) -> Move | None:
    def reordered_pads(layout: Layout) -> Changes:
        ends = [x.rank + axis for axis in layout]
        return Changes({1: pads[[*layout, *ends]]})

    if axes is None:
        return _keeping_axes(x, reordered_pads)
    chosen = _listed(axes, x.rank)
    return _keeping_axes(x, _axes_input(3, chosen)) if chosen else None


@_RULES.on("Tile")
def _tile(y: Tensor, x: Tensor, repeats: Tensor) -> Move:
    return _keeping_axes(x, _input_by_axis(1, repeats))


@_RULES.on("Expand")
def _expand(y: Tensor, x: Tensor, shape: Tensor) -> Move | None:
    if shape.shape != (y.rank,):
        return None
    operands = {0: _axes(y.rank)} if x.rank else {}
    return Move(y.rank, operands, _axes(y.rank), _input_by_axis(1, shape))


@_RULES.on("ConstantOfShape")
def _constant_of_shape(y: Tensor, shape: Tensor) -> Move:
    return Move(y.rank, {}, _axes(y.rank), _input_by_axis(0, shape))


@_RULES.on("Gather")
def _gather(y: Tensor, x: Tensor, indices: Tensor, *, axis: int = 0) -> Move | None:
    if indices.rank > 1 or x.known is not None:  # looking rows up in a table is only fast as it is stored
        return None
    dropped = [] if indices.rank else [axis % x.rank]
    return Move(x.rank, {0: _axes(x.rank)}, _axes(x.rank, dropped), _axis_attribute(axis))


@_RULES.on("Resize")
def _resize(
    y: Tensor,
    x: Tensor,
    roi: Tensor | None = None,
    *amounts: Tensor | None,
    mode: str = "nearest",
    axes: Sequence[int] | None = None,
) -> Move | None:
    def changes(layout: Layout) -> Changes:
        if axes is not None:
            return Changes(attributes={"axes": _moved(axes, layout)})
        given = {position: each for position, each in enumerate(amounts, 2) if each is not None and each.shape != (0,)}
        return Changes({position: each[list(layout)] for position, each in given.items()})

    def allows(layout: Layout) -> bool:
        """onnxruntime interpolates only along the axes after the first two, in their own order."""
        keeps_the_first_two = all(x.shape[axis] == y.shape[axis] for axis in layout[:2])
        is_in_order = list(layout[2:]) == sorted(layout[2:])
        return mode == "nearest" or (x.rank > 3 and keeps_the_first_two and is_in_order)

    if roi is not None and roi.shape != (0,):
        return None
    return Move(x.rank, {0: _axes(x.rank)}, _axes(x.rank), changes, allows)


@_RULES.on(*shapes.REDUCTIONS)
def _reduce(y: Tensor, x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1) -> Move | None:
    chosen = list(range(x.rank)) if axes is None else _listed(axes, x.rank)
    dropped = [] if keepdims else chosen
    if not chosen or y.rank != x.rank - len(dropped):
        return None
    changes = _no_changes if axes is None else _sorted_axes_input(chosen)
    return Move(x.rank, {0: _axes(x.rank)}, _axes(x.rank, dropped), changes)


@_RULES.on("ArgMax", "ArgMin")
def _arg_extreme(y: Tensor, x: Tensor, *, axis: int = 0, keepdims: int = 1) -> Move:
    dropped = [] if keepdims else [axis % x.rank]
    return Move(x.rank, {0: _axes(x.rank)}, _axes(x.rank, dropped), _axis_attribute(axis))


@_RULES.on("Squeeze", "Unsqueeze")
def _squeeze(y: Tensor, x: Tensor, axes: Tensor | None = None) -> Move | None:
    rank = max(x.rank, y.rank)
    chosen = _listed(axes, rank)
    if not chosen:
        return None
    source = _axes(rank, chosen if x.rank < rank else [])
    target = _axes(rank, chosen if y.rank < rank else [])
    return Move(rank, {0: source}, target, _sorted_axes_input(chosen))


@_RULES.on("Reshape")
def _reshape(y: Tensor, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Move | None:
    """One that only splits axes, or only merges them."""
    if not (allowzero or (shape.const is not None and shape.const.all())):  # a 0 refers to an axis by position
        return None
    narrow, wide = sorted((x.shape, y.shape), key=len)
    groups = _parts(narrow, wide)
    if groups is None:
        return None
    splits = narrow == x.shape
    source = groups if splits else _axes(len(wide))
    target = _axes(len(wide)) if splits else groups

    def reordered_shape(layout: Layout) -> Changes:
        order = project(target, layout) or ()
        return Changes({1: shape[list(order)]})

    return Move(len(wide), {0: source}, target, reordered_shape)


def _parts(narrow: Shape, wide: Shape) -> Groups | None:
    """For each axis of `narrow`, the run of axes of `wide` into which it splits."""
    groups = []
    start = 0
    for dim in narrow:
        while dim != 1 and wide[start : start + 1] == (1,):
            start += 1
        ends = [end for end in range(start + 1, len(wide) + 1) if dims.product(wide[start:end]) == dim]
        if dim == 0 or not ends:
            return None
        groups.append(tuple(range(start, ends[0])))
        start = ends[0]
    return tuple(groups) if groups and set(wide[start:]) <= {1} else None
