"""Gathers, scatters and other ops that move elements."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from graphport.ir import Tensor, dims, op, values
from graphport.ir.rewrite import inputs_of, repeat
from graphport.ir.shapes import REDUCTIONS
from graphport.maths.arithmetic import only_nans
from graphport.maths.axes import numbered
from graphport.passes.legalize.repairs.floats import gives_floats
from graphport.passes.legalize.repairs.registry import Repair, add_repair, input_of, repairs
from graphport.passes.legalize.rules import pad
from graphport.passes.patterns import small_constant


def _reduction(node: ir.Node) -> str:
    return node.attributes.get_string("reduction", "none")


@repairs("ScatterND", when=lambda node: _reduction(node) != "none")
def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str) -> Tensor:
    """Its threads race where indices repeat."""
    depth = indices.dim(-1)
    count = indices.dims(0, -1).prod()
    outer = x.dims()[:depth]
    width = x.dims()[depth:].prod()
    rows = indices if depth.const == 1 else op.GatherND(numbered(outer), indices)
    rows = rows.reshape(count, 1).expand(count, width)
    updates = updates.reshape(count, width)
    return op.ScatterElements(x.reshape(outer.prod(), width), rows, updates, reduction=reduction).reshape(x.dims())


def _reduces_halves(node: ir.Node) -> bool:
    return _reduction(node) != "none" and node.outputs[0].dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


@repairs("ScatterElements", when=_reduces_halves)
def _scatter_halves(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str, axis: int = 0) -> Tensor:
    """It finds out only as it runs that it cannot."""
    wide = op.ScatterElements(x.astype(np.float32), indices, updates.astype(np.float32), axis=axis, reduction=reduction)
    return wide.astype(x.dtype)


@repairs("ScatterElements", when=lambda node: _reduction(node) in ("max", "min") and gives_floats(node))
def _scatter_extremes(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str, axis: int = 0) -> Tensor:
    """The next update overwrites a NaN. A sum keeps it."""
    extremes = op.ScatterElements(x, indices, updates, axis=axis, reduction=reduction)
    nans = op.ScatterElements(only_nans(x), indices, only_nans(updates), axis=axis, reduction="add")
    return extremes - nans


def _gathers_rows_of_strings(node: ir.Node) -> bool:
    x = node.inputs[0]
    if x is None or x.dtype != ir.DataType.STRING:
        return False
    axis = node.attributes.get_int("axis", 0)
    shape = values.shape_of(x)
    return axis != -1 and (shape is None or axis != len(shape) - 1)


@repairs("Gather", when=_gathers_rows_of_strings)
def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    """It copies only the first string of each row."""
    positions = op.Gather(numbered(x.dims()), indices, axis=axis)
    return op.Gather(x.reshape(x.size()), positions, axis=-1)


def _expands_to_nothing(node: ir.Node) -> bool:
    shape = small_constant(node.inputs[1])
    return shape is not None and not shape.all()


@repairs("Expand", when=_expands_to_nothing)
def _expand(x: Tensor, shape: Tensor) -> Tensor:
    """Its optimizer takes going from one element to none for no change."""
    sizes = np.asarray(shape.known)
    empty_axes = np.flatnonzero(sizes == 0) - sizes.size
    zeros = np.zeros_like(empty_axes)
    return op.Slice(op.Expand(x, np.maximum(sizes, 1)), zeros, zeros, empty_axes)


@repairs("Range", when=lambda node: any(value is not None and value.shape for value in node.inputs))
def _range(*bounds: Tensor, **attributes: object) -> Tensor:
    """It takes a vector of one for a scalar, as exporters do, unless all of the bounds are constants."""
    return op.Range(*(bound.reshape([]) for bound in bounds), **attributes)


def _counts_axes_from_the_end(node: ir.Node) -> bool:
    x = node.inputs[0]
    axes = small_constant(input_of(node, 1))
    shape = None if x is None else values.shape_of(x)
    if shape is None or axes is None or not (axes < 0).any():
        return False
    reduced = tuple(shape[axis] for axis in axes.flat)
    is_harmless = node.attributes.get_int("keepdims", 1) and not node.outputs[0].is_graph_output()  # it broadcasts
    return not dims.static_size(reduced if is_harmless else shape)


def _reduce_from_the_front(node: ir.Node) -> list[Tensor]:
    """It ignores the negative axes of an empty tensor."""
    x, axes = inputs_of(node)
    return repeat(node, [x, np.asarray(axes.known) % x.rank])


add_repair(Repair("axes", _counts_axes_from_the_end, _reduce_from_the_front), *sorted(REDUCTIONS))

# Its optimizer moves a Transpose across a Pad without regard to `axes`.
repairs("Pad", when=lambda node: input_of(node, 3) is not None)(pad)
