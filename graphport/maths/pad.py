"""Padding a tensor by given amounts: a matrix with a row (before, after) for each axis."""

from __future__ import annotations

from typing import Literal

from graphport.ir import Tensor, arange, full, op, vector
from graphport.maths.axes import Size, entries, scalar
from graphport.maths.windows import folded

# "reflect" mirrors at the centers of the outer cells, and "symmetric" at their edges.
Mode = Literal["edge", "reflect", "symmetric", "wrap"]


def pad_constant(x: Tensor, amounts: Tensor, value: Tensor | None = None) -> Tensor:
    """Pad with one value, by default zero."""
    if x.known_shape == () or (amounts.const is not None and not amounts.const.any()):
        return x
    return op.Pad(x, _onnx_pads(amounts), None if value is None else scalar(value))


def pad_with_copies(x: Tensor, amounts: Tensor, mode: Mode) -> Tensor:
    """Pad with the tensor's own elements. A constant reflection must be shorter than its axis."""
    if amounts.const is not None and amounts.const.any():
        if mode in ("edge", "reflect"):
            return op.Pad(x, _onnx_pads(amounts), mode=mode)
        if mode == "symmetric" and amounts.const.max() == 1:
            return op.Pad(x, _onnx_pads(amounts), mode="edge")
    for axis, before, after in padded_axes(amounts):
        x = op.Gather(x, _sources(x.dim(axis), before, after, mode), axis=axis)
    return x


def pad_with_copies_gradient(g: Tensor, amounts: Tensor, mode: Mode) -> Tensor:
    """Add each element of the padding to the one that it copies."""
    for axis, before, after in padded_axes(amounts):
        rows = g.moveaxis(axis, 0)
        size = g.dim(axis) - before - after
        sources = _sources(size, before, after, mode)[:, None]
        sums = op.ScatterND(full([size, rows.dims(1)], 0, g.dtype), sources, rows, reduction="add")
        g = sums.moveaxis(0, axis)
    return g


def padded_axes(amounts: Tensor) -> list[tuple[int, Size, Size]]:
    """Each axis that may be padded, with the amounts before and after it."""
    flat = entries(amounts)
    pairs = enumerate(zip(flat[::2], flat[1::2]))
    return [(axis, before, after) for axis, (before, after) in pairs if (before, after) != (0, 0)]


def _onnx_pads(amounts: Tensor) -> Tensor:
    """ONNX lists what goes before every axis, then what goes after."""
    if amounts.size().const is None:
        return vector(amounts[:, 0], amounts[:, 1])
    flat = entries(amounts)
    return vector(flat[::2], flat[1::2])


def _sources(size: Tensor, before: Size, after: Size, mode: Mode) -> Tensor:
    """The position that each element of a padded axis copies."""
    return folded(arange(-before, size + after), size, mode)
