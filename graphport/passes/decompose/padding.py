"""Pad."""

from __future__ import annotations

from graphport.ir import Array, Tensor, arange, op, values, zero
from graphport.maths.signs import is_never_negative
from graphport.maths.windows import folded, pads_for_all_axes
from graphport.passes.decompose.registry import decomposition, plain_form


@plain_form("Pad")
def pad_every_axis_outward(
    x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None, *, mode: str = "constant"
) -> Tensor | None:
    """There is an amount for each side of each axis, and none is negative."""
    if x.known_shape == () or (pads.const is not None and not pads.const.any()):
        return x
    if axes is not None:
        pads = pads_for_all_axes(x, pads, axes)
    elif is_never_negative(pads):
        return None
    outward = op.Max(pads, 0)
    if mode == "constant":  # cropping comes last, since it may reach into the other side's padding
        return _cropped(op.Pad(x, outward, value), pads)
    return op.Pad(_cropped(x, pads), outward, mode=mode)


def _cropped(x: Tensor, pads: Tensor) -> Tensor:
    if is_never_negative(pads):
        return x
    sides = pads.reshape(2, -1)
    return op.Slice(x, op.Max(-sides[0], 0), x.dims() + op.Min(sides[1], 0))


@decomposition("Pad")
def pad_axis_by_axis(x: Tensor, pads: Tensor, value: Tensor | None = None, *, mode: str = "constant") -> Tensor:
    fill = zero(x.dtype) if value is None else value.reshape()
    for axis in range(x.rank):
        before = pads[axis]
        after = pads[x.rank + axis]
        if before.const == 0 and after.const == 0:
            continue
        if mode == "constant":
            x = op.Concat(_slab(x, axis, before, fill), x, _slab(x, axis, after, fill), axis=axis)
        else:
            length = x.dim(axis)
            x = op.Gather(x, folded(arange(-before, length + after), length, mode), axis=axis)
    return x


def _slab(x: Tensor, axis: int, thickness: Tensor, fill: Tensor) -> Tensor:
    return fill.expand(x.dims(0, axis), thickness, x.dims(axis + 1))


def pad_pairs(pads: Tensor) -> Tensor:
    """The amounts with a row for each axis, as most formats take them."""
    return pads.reshape(2, -1).transpose()


def is_zero_fill(value: Tensor | None) -> bool:
    """Whether a constant Pad is seen to add zeros, and not -0.0."""
    if value is None:
        return True
    if value.known is None or value.dtype == values.STRING:
        return False
    return not value.known.tobytes().strip(b"\0")


def mirror_mode(x: Tensor, pairs: Array | None, mode: str) -> str | None:
    """How one mirroring does this Pad, if one is seen to: about the outer cells' centers, or about their edges."""
    if pairs is None:
        return None
    if mode == "edge" and pairs.max() == 1:
        return "SYMMETRIC"
    smallest = [size if isinstance(size, int) else 2 for size in x.shape]  # that could be reflected at all
    if mode == "reflect" and (pairs.max(axis=1) < smallest).all():
        return "REFLECT"
    return None
