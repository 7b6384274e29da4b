"""The ops that can work on transposed tensors, and what each must change to do so.

A tensor is in layout `p` when what is stored is `tensor.transpose(p)`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.ir import Shape, Tensor, constant, dims, shapes, values
from graphport.ir.rewrite import call, inputs_of, outputs_of
from graphport.ir.rules import RuleTable

Layout = tuple[int, ...]
Groups = tuple[tuple[int, ...], ...]  # for each axis of a tensor, the axes of the node's frame that make it up
Changes = dict[int | str, Any]  # new inputs by position, and new attributes by name


@dataclass(frozen=True)
class Move:
    """How a node works in any layout of its frame: the axes of its tensor of the highest rank."""

    rank: int
    operands: dict[int, Groups]  # the inputs that follow the layout; one with too few axes broadcasts
    results: Groups
    changes: Callable[[Layout], Changes] = lambda layout: {}
    allows: Callable[[Layout], bool] = lambda layout: True
    innermost: int | None = None  # an axis on which the op is slow unless it comes last


def move_of(node: ir.Node, elementwise: Collection[str]) -> Move | None:
    pointwise = node.op_type in elementwise or (not node.domain and node.op_type in shapes.ELEMENTWISE)
    if not pointwise and (node.domain or node.op_type not in _RULES):
        return None
    tensors = [value for value in (*node.inputs, *node.outputs) if value is not None]
    if not all(isinstance(value.type, ir.TensorType) and value.shape is not None for value in tensors):
        return None
    if max(len(value.shape) for value in tensors) < 2:  # type: ignore[arg-type]
        return None
    results = outputs_of(node)
    return _elementwise(inputs_of(node), results) if pointwise else call(_RULES[node.op_type], node, results[0])


def project(groups: Groups, layout: Layout) -> Layout | None:
    """A tensor's layout when the frame is in `layout`; None if that would tear one of its axes apart."""
    order = tuple(sorted(range(len(groups)), key=lambda axis: layout.index(groups[axis][0])))
    parts = [part for axis in order for part in groups[axis]]
    return order if parts == [axis for axis in layout if axis in parts] else None


def lift(groups: Groups, order: Layout, rank: int) -> Layout:
    """A layout of the frame that puts a tensor in layout `order`."""
    parts = [part for axis in order for part in groups[axis]]
    following = iter(parts)
    return tuple(next(following) if axis in parts else axis for axis in range(rank))


_RULES = RuleTable()


def _axes(rank: int, without: Collection[int] = ()) -> Groups:
    return tuple((axis,) for axis in range(rank) if axis not in without)


def _same_axes(x: Tensor, changes: Callable[[Layout], Changes], **more: Any) -> Move:
    return Move(x.rank, {0: _axes(x.rank)}, _axes(x.rank), changes, **more)


def _moved(axes: Iterable[int], layout: Layout) -> list[int]:
    return [layout.index(axis % len(layout)) for axis in axes]


def _listed(axes: Tensor | None, rank: int) -> list[int] | None:
    found = None if axes is None else axes.const
    return None if found is None else [int(axis) % rank for axis in found.flat]


def _ints(numbers: Iterable[int], dtype: Any = np.int64) -> Tensor:
    return constant(list(numbers), dtype)


def _elementwise(inputs: list[Tensor | None], results: list[Tensor]) -> Move | None:
    rank = results[0].rank
    if any(result.rank != rank for result in results):
        return None
    return Move(rank, {i: _axes(rank) for i, x in enumerate(inputs) if x is not None and x.rank}, _axes(rank))


@_RULES.on("Concat")
def _concat(y: Tensor, *parts: Tensor, axis: int) -> Move:
    operands = dict.fromkeys(range(len(parts)), _axes(y.rank))
    return Move(y.rank, operands, _axes(y.rank), lambda layout: {"axis": layout.index(axis % y.rank)})


@_RULES.on("Split")
def _split(y: Tensor, x: Tensor, *_: Tensor | None, axis: int = 0) -> Move:
    return _same_axes(x, lambda layout: {"axis": layout.index(axis % x.rank)})


@_RULES.on("Softmax", "LogSoftmax", "Hardmax", "LpNormalization")
def _softmax(y: Tensor, x: Tensor, *, axis: int = -1) -> Move:
    return _same_axes(x, lambda layout: {"axis": layout.index(axis % x.rank)}, innermost=axis % x.rank)


@_RULES.on("QuantizeLinear", "DequantizeLinear")
def _quantize(y: Tensor, x: Tensor, scale: Tensor, *_: Tensor | None, block_size: int = 0) -> Move | None:
    return None if block_size or scale.rank else _same_axes(x, lambda layout: {})


@_RULES.on("CumSum", "CumProd")
def _cumulative(y: Tensor, x: Tensor, axis: Tensor) -> Move | None:
    chosen = _listed(axis, x.rank)
    return _same_axes(x, lambda layout: {1: constant(layout.index(chosen[0]), np.int64)}) if chosen else None


@_RULES.on("Slice")
def _slice(y: Tensor, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, *_: Any) -> Move | None:
    chosen = _listed(axes, x.rank)
    if axes is None and isinstance(starts.shape[0], int):
        chosen = list(range(starts.shape[0]))
    return _same_axes(x, lambda layout: {3: _ints(_moved(chosen, layout), starts.dtype)}) if chosen else None


@_RULES.on("Pad")
def _pad(y: Tensor, x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None) -> Move | None:
    if axes is None:
        return _same_axes(x, lambda layout: {1: pads[[*layout, *(x.rank + axis for axis in layout)]]})
    chosen = _listed(axes, x.rank)
    return _same_axes(x, lambda layout: {3: _ints(_moved(chosen, layout))}) if chosen else None


@_RULES.on("Tile")
def _tile(y: Tensor, x: Tensor, repeats: Tensor) -> Move:
    return _same_axes(x, lambda layout: {1: repeats[list(layout)]})


@_RULES.on("Expand")
def _expand(y: Tensor, x: Tensor, shape: Tensor) -> Move | None:
    operands = {0: _axes(y.rank)} if x.rank else {}
    move = Move(y.rank, operands, _axes(y.rank), lambda layout: {1: shape[list(layout)]})
    return move if shape.shape == (y.rank,) else None


@_RULES.on("ConstantOfShape")
def _constant_of_shape(y: Tensor, shape: Tensor) -> Move:
    return Move(y.rank, {}, _axes(y.rank), lambda layout: {0: shape[list(layout)]})


@_RULES.on("Gather")
def _gather(y: Tensor, x: Tensor, indices: Tensor, *, axis: int = 0) -> Move | None:
    axis %= x.rank
    if indices.rank > 1 or x.known is not None:  # looking rows up in a table is only fast as it is stored
        return None
    results = _axes(x.rank, [] if indices.rank else [axis])
    return Move(x.rank, {0: _axes(x.rank)}, results, lambda layout: {"axis": layout.index(axis)})


@_RULES.on("Resize")
def _resize(
    y: Tensor, x: Tensor, roi: Tensor | None = None, *amounts: Tensor | None, mode: str = "nearest", axes: Any = None
) -> Move | None:
    def changes(layout: Layout) -> Changes:
        if axes is not None:
            return {"axes": _moved(axes, layout)}
        return {i: v[list(layout)] for i, v in enumerate(amounts, 2) if v is not None and v.shape != (0,)}

    def allows(layout: Layout) -> bool:
        """onnxruntime interpolates only along the axes after the first two, in their own order."""
        kept = all(x.shape[axis] == y.shape[axis] for axis in layout[:2]) and list(layout[2:]) == sorted(layout[2:])
        return mode == "nearest" or (x.rank > 3 and kept)

    return _same_axes(x, changes, allows=allows) if roi is None or roi.shape == (0,) else None


@_RULES.on(*shapes.REDUCTIONS)
def _reduce(y: Tensor, x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1) -> Move | None:
    chosen = list(range(x.rank)) if axes is None else _listed(axes, x.rank)
    if not chosen or y.rank != x.rank - (0 if keepdims else len(chosen)):
        return None

    def changes(layout: Layout) -> Changes:
        return {} if axes is None else {1: _ints(sorted(_moved(chosen, layout)))}

    return Move(x.rank, {0: _axes(x.rank)}, _axes(x.rank, [] if keepdims else chosen), changes)


@_RULES.on("ArgMax", "ArgMin")
def _arg_extreme(y: Tensor, x: Tensor, *, axis: int = 0, keepdims: int = 1) -> Move:
    results = _axes(x.rank, [] if keepdims else [axis % x.rank])
    return Move(x.rank, {0: _axes(x.rank)}, results, lambda layout: {"axis": layout.index(axis % x.rank)})


@_RULES.on("Squeeze", "Unsqueeze")
def _squeeze(y: Tensor, x: Tensor, axes: Tensor | None = None) -> Move | None:
    rank = max(x.rank, y.rank)
    if not (chosen := _listed(axes, rank)):
        return None
    source, target = (_axes(rank, chosen if tensor.rank < rank else []) for tensor in (x, y))
    return Move(rank, {0: source}, target, lambda layout: {1: _ints(sorted(_moved(chosen, layout)))})


@_RULES.on("Reshape")
def _reshape(y: Tensor, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Move | None:
    """One that only splits axes, or only merges them."""
    narrow, wide = sorted((x.shape, y.shape), key=len)
    groups = _parts(narrow, wide)
    sizes = values.const(shape.value)
    if groups is None or not (allowzero or (sizes is not None and sizes.all())):  # a 0 refers to an axis by position
        return None
    source, target = (groups, _axes(len(wide))) if narrow == x.shape else (_axes(len(wide)), groups)
    return Move(len(wide), {0: source}, target, lambda layout: {1: shape[list(project(target, layout) or ())]})


def _parts(narrow: Shape, wide: Shape) -> Groups | None:
    groups = []
    position = 0
    for dim in narrow:
        while dim != 1 and wide[position : position + 1] == (1,):
            position += 1
        ends = (end for end in range(position + 1, len(wide) + 1) if dims.product(wide[position:end]) == dim)
        if dim == 0 or (end := next(ends, None)) is None:
            return None
        groups.append(tuple(range(position, end)))
        position = end
    return tuple(groups) if groups and set(wide[position:]) <= {1} else None
