"""Many kernels, and those of older runtimes above all, take five axes at most. Nodes with more get theirs merged."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence

import numpy as np
import onnx_ir as ir

from graphport.errors import Unsupported
from graphport.ir import Tensor, dims, op, vector
from graphport.ir.rewrite import Results, attributes_of, call, inputs_of, outputs_of, repeat
from graphport.ir.rules import RuleTable
from graphport.ir.shapes import ELEMENTWISE
from graphport.ir.tensor import emit
from graphport.passes.decompose.shapes import Slices

HIGHEST = 5
_HIGHEST_BROADCAST = 8  # of BROADCAST_TO

_MERGINGS = RuleTable()  # each is given the node, then its inputs and attributes

Runs = Sequence[range]  # of neighboring axes


def with_fewer_axes(node: ir.Node) -> Results | None:
    merging = _MERGINGS.get(node.op_type)
    tensors = [value for value in (*node.inputs, *node.outputs) if value is not None]
    if merging is None or all(len(value.shape or ()) <= HIGHEST for value in tensors):
        return None
    return call(merging, node, node)


def _runs(keys: Sequence[Hashable]) -> Runs:
    """The axes in runs whose keys are equal."""
    groups = [list(axes) for _, axes in itertools.groupby(range(len(keys)), keys.__getitem__)]
    return [range(axes[0], axes[-1] + 1) for axes in groups]


def _merged(x: Tensor, runs: Runs) -> Tensor:
    return x.reshape([x.dims(run.start, run.stop).prod() for run in runs])


def _around(x: Tensor, axis: int) -> Tensor:
    """With the axes before `axis` as one, and likewise those after it."""
    return x.reshape(x.dims(0, axis).prod(), x.dim(axis), x.dims(axis + 1).prod())


def _restored(y: Tensor, x: Tensor, axis: int) -> Tensor:
    """Undo `_around(x, axis)`, after a change along the axis."""
    return y.reshape(x.dims(0, axis), y.dim(1), x.dims(axis + 1))


@_MERGINGS.on(*ELEMENTWISE - {"Cast", "Clip", "Identity"})
def _elementwise(node: ir.Node, *operands: Tensor) -> Tensor:
    whole = outputs_of(node)[0].shape
    rank = len(whole)
    aligned = [x.unsqueeze(range(rank - x.rank)) if x.rank else x for x in operands]
    tensors = [x for x in aligned if x.rank]
    sizes = [_broadcast_size(tensors, axis, whole[axis]) for axis in range(rank)]
    keys = [tuple(_role(x.shape[axis], whole[axis], axis) for x in tensors) for axis in range(rank)]
    runs = _runs(keys)
    if len(runs) > HIGHEST:
        aligned = [x.expand(sizes) if x.rank else x for x in aligned]
        runs = [range(rank)]
    (y,) = repeat(node, [_merged(x, runs) if x.rank else x for x in aligned])
    return y.reshape(sizes)


def _role(size: dims.Dim, whole: dims.Dim, axis: int) -> Hashable:
    """What an operand's axis does in a broadcast. Where only a run will tell, it is like no other axis."""
    if size == whole:
        return "spans"
    return "repeats" if size == 1 else axis


def _broadcast_size(tensors: Sequence[Tensor], axis: int, whole: dims.Dim) -> Tensor:
    for x in tensors:
        if x.shape[axis] == whole:
            return x.dim(axis)
    size = tensors[0].dim(axis)
    for x in tensors[1:]:
        size = op.Where(size.eq(1), x.dim(axis), size)
    return size


@_MERGINGS.on("Expand")
def _expand(node: ir.Node, x: Tensor, target: Tensor) -> None:
    rank = outputs_of(node)[0].rank
    if rank > _HIGHEST_BROADCAST:
        raise Unsupported(f"LiteRT broadcasts up to {_HIGHEST_BROADCAST} axes, not {rank}")


@_MERGINGS.on("Transpose")
def _transpose(node: ir.Node, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    order = list(perm or reversed(range(x.rank)))
    moving = [axis for axis in order if x.shape[axis] != 1]
    sources = sorted(moving)
    # Axes stay together if each moves as far as its neighbor.
    runs = _runs([moving.index(axis) - place for place, axis in enumerate(sources)])
    y = _merged(x.squeeze([axis for axis in order if axis not in moving]), runs)
    wanted = sorted(range(len(runs)), key=lambda run: moving.index(sources[runs[run].start]))
    y = y.transpose(wanted) if y.rank <= HIGHEST else _transposed_in_steps(y, wanted)
    return y.reshape(x.dims()[order])


def _transposed_in_steps(x: Tensor, order: Sequence[int]) -> Tensor:
    """Bring one axis at a time to its place. The result has the right elements in order, but not their shape."""
    sizes = x.dims()
    remaining = list(range(x.rank))
    for place, axis in enumerate(order):
        index = remaining.index(axis)
        groups = [order[:place], remaining[:index], [axis], remaining[index + 1 :]]
        if index:
            x = x.reshape([sizes[vector(group)].prod() for group in groups]).swapaxes(1, 2)
        remaining.remove(axis)
    return x


@_MERGINGS.on("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")
def _reduce(node: ir.Node, x: Tensor, axes: Tensor, *, keepdims: int = 1) -> Tensor:
    chosen = _known(axes, "axes")
    is_reduced = [axis in chosen for axis in range(x.rank)]
    runs = _runs(is_reduced)
    y = _merged(x, runs)
    reduced = [index for index, run in enumerate(runs) if is_reduced[run.start]]
    if y.rank <= HIGHEST:
        y = y.reduce(node.op_type, reduced, keepdims=True)
    else:
        for axis in reduced:
            y = _restored(_around(y, axis).reduce(node.op_type, 1, keepdims=True), y, axis)
    kept = [axis for axis in range(x.rank) if keepdims or axis not in chosen]
    return y.reshape([1 if axis in chosen else x.dim(axis) for axis in kept])


@_MERGINGS.on("ArgMax", "ArgMin")
def _position(node: ir.Node, x: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.rank
    found: Tensor = emit(node.op_type, _around(x, axis), axis=1, keepdims=0)
    return found.reshape(x.dims(0, axis), x.dims(axis + 1))


@_MERGINGS.on("Concat")
def _concat(node: ir.Node, *xs: Tensor, axis: int) -> Tensor:
    axis %= xs[0].rank
    return _restored(op.Concat(*(_around(x, axis) for x in xs), axis=1), xs[0], axis)


@_MERGINGS.on("Split")
def _split(node: ir.Node, x: Tensor, lengths: Tensor, *, axis: int = 0) -> list[Tensor]:
    axis %= x.rank
    parts = op.Split(_around(x, axis), lengths, axis=1, outputs=len(node.outputs))
    return [_restored(part, x, axis) for part in parts]


@_MERGINGS.on("Softmax", "LogSoftmax")
def _softmax(node: ir.Node, x: Tensor, *, axis: int = -1) -> Tensor:
    axis %= x.rank
    y = emit(node.op_type, _around(x, axis).swapaxes(1, 2), axis=-1)
    return y.swapaxes(1, 2).reshape(x.dims())


@_MERGINGS.on("Slice")
def _slice(
    node: ir.Node, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    slices = Slices.of(x, starts, ends, axes, steps)
    for index, axis in enumerate(_known(slices.axes, "axes")):
        axis %= x.rank
        start, end, step = (bounds[index : index + 1] for bounds in (slices.starts, slices.ends, slices.steps))
        x = _restored(op.Slice(_around(x, axis), start, end, [1], step), x, axis)
    return x


@_MERGINGS.on("Pad")
def _pad(node: ir.Node, x: Tensor, pads: Tensor, value: Tensor | None = None) -> Tensor:
    for axis in range(x.rank):
        amounts = pads[[axis, x.rank + axis]]
        if amounts.const is None or amounts.const.any():
            padded = op.Pad(_around(x, axis), amounts, value, [1], **attributes_of(node))
            x = _restored(padded, x, axis)
    return x


@_MERGINGS.on("MatMul")
def _matmul(node: ir.Node, a: Tensor, b: Tensor) -> Tensor:
    whole = outputs_of(node)[0].shape
    a, b = (x.unsqueeze(range(len(whole) - x.rank)) for x in inputs_of(node))
    batch = vector([_broadcast_size([a, b], axis, size) for axis, size in enumerate(whole[:-2])])
    left, right = (x.expand(batch, 1, 1).reshape(batch.prod(), x.dims(-2)) for x in (a, b))
    return (left @ right).reshape(batch, a.dim(-2), b.dim(-1))


def _known(x: Tensor, what: str) -> list[int]:
    if x.const is None:
        raise Unsupported(f"its {what} are computed, and LiteRT takes up to {HIGHEST} axes")
    return [int(number) for number in np.ravel(x.const)]
