"""Ops that rearrange, cut, join, repeat or pad."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphport.autodiff.driver import or_zeros
from graphport.autodiff.registry import Gradients, gradient
from graphport.autodiff.rules.indexing import scatter_add, scatter_back
from graphport.ir import Tensor, arange, concat, constant, op, stack, vector, where, zeros_like
from graphport.maths.axes import Size
from graphport.maths.blocks import space_to_depth_by_transpose


@gradient("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(g: Tensor, out: Tensor, x: Tensor, *_: Tensor) -> Gradients:
    shape = x.known_shape
    if shape is not None and sum(isinstance(dim, str) for dim in shape) == 1 and 0 not in shape:
        # A constant target costs no nodes, and lets x be freed after the forward pass.
        target = [-1 if isinstance(dim, str) else dim for dim in shape]
        return (g if g.known_shape == shape else g.reshape(target),)
    return (g.reshape(x.dims()),)


@gradient("Transpose")
def transpose(g: Tensor, out: Tensor, x: Tensor, *, perm: Sequence[int] | None = None) -> Gradients:
    return (op.Transpose(g) if perm is None else g.transpose(np.argsort(perm)),)


@gradient("Expand", broadcasts=True)
def expand(g: Tensor, out: Tensor, x: Tensor, shape: Tensor) -> Gradients:
    return (g,)


@gradient("Tile")
def tile(g: Tensor, out: Tensor, x: Tensor, repeats: Tensor) -> Gradients:
    times = repeats.const
    copies = [2 * axis for axis in range(x.rank) if times is None or times[axis] != 1]
    interleaved = stack([repeats, x.dims()], 1).reshape(-1)
    return (g.reshape(interleaved).sum(copies).reshape(x.dims()),)


@gradient("Concat")
def concatenate(g: Tensor, out: Tensor, *parts: Tensor, axis: int) -> Gradients:
    return op.Split(g, vector([x.dim(axis) for x in parts]), axis=axis, outputs=len(parts))


@gradient("Split", several=True)
def split(gs: list[Tensor | None], outs: list[Tensor], x: Tensor, *_: Tensor, axis: int = 0) -> Gradients:
    return (concat(or_zeros(gs, outs), axis),)


@gradient("Slice")
def slice_(
    g: Tensor,
    out: Tensor,
    x: Tensor,
    starts: Tensor,
    ends: Tensor,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Gradients:
    chosen = _fixed_axes(axes, starts.shape[0] if starts.known_shape else None)
    if chosen is None or x.known_shape is None:
        return (scatter_back(g, x, lambda positions: op.Slice(positions, starts, ends, axes, steps)),)
    before: list[Size] = [0] * x.rank
    after: list[Size] = [0] * x.rank
    for i, axis in enumerate(chosen):
        step = constant([1]) if steps is None else vector(steps[i])
        size = x.dim(axis)
        if step.const is not None and step.const == 1:
            start = starts[i].astype(np.int64)
            before[axis] = op.Max(op.Min(where(start < 0, start + size, start), size), 0)
            after[axis] = size - before[axis] - out.dim(axis)
        elif step.const is not None and step.const == -1 and out.shape[axis] == x.shape[axis]:
            g = op.Slice(g, [-1], [-np.iinfo(np.int64).max], [axis], [-1])
        else:
            g = scatter_add(g, op.Slice(arange(size), vector(starts[i]), vector(ends[i]), [0], step), axis, size)
    pads = vector(before, after)
    return (g if pads.const is not None and not pads.const.any() else op.Pad(g, pads),)


@gradient("Pad")
def pad(
    g: Tensor,
    out: Tensor,
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Gradients:
    if mode == "constant":
        border = op.Pad(zeros_like(x), pads, 1, axes)
        dvalue = None if value is None else (g * border).sum().reshape(value.dims())
        return op.Pad(g, -pads, None, axes), None, dvalue
    chosen = _fixed_axes(axes, None if x.known_shape is None else x.rank)
    if chosen is None:
        return (scatter_back(g, x, lambda positions: op.Pad(positions, pads, None, axes, mode=mode)),)
    for i, axis in enumerate(chosen):
        ours = pads[[i, i + len(chosen)]]
        if ours.const is None or ours.const.any():
            g = scatter_add(g, op.Pad(arange(x.dim(axis)), ours, mode=mode), axis, x.dim(axis))
    return (g,)


@gradient("Trilu")
def trilu(g: Tensor, out: Tensor, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Gradients:
    return (op.Trilu(g, k, upper=upper),)


@gradient("ReverseSequence")
def reverse_sequence(g: Tensor, out: Tensor, x: Tensor, lengths: Tensor, **axes: object) -> Gradients:
    return (op.ReverseSequence(g, lengths, **axes),)


@gradient("DepthToSpace")
def depth_to_space(g: Tensor, out: Tensor, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Gradients:
    return (space_to_depth_by_transpose(g, blocksize=blocksize, mode=mode),)  # older opsets' op has no mode


@gradient("SpaceToDepth")
def space_to_depth(g: Tensor, out: Tensor, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Gradients:
    return (op.DepthToSpace(g, blocksize=blocksize, mode=mode),)


@gradient("Range")
def range_(g: Tensor, out: Tensor, start: Tensor, limit: Tensor, delta: Tensor) -> Gradients:
    steps_taken = arange(g.dim(0)).astype(g.dtype)
    return g.sum().reshape(start.dims()), None, (g * steps_taken).sum().reshape(delta.dims())


@gradient("OneHot")
def one_hot(g: Tensor, out: Tensor, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Gradients:
    hot = op.OneHot(indices, depth, constant([0, 1], g.dtype), axis=axis)
    return None, None, stack([(g * (1 - hot)).sum(), (g * hot).sum()])


def _fixed_axes(axes: Tensor | None, count: object) -> list[int] | None:
    """An optional `axes` input, which stands for the first `count` axes if it is left out."""
    if axes is None:
        return list(range(count)) if isinstance(count, int) else None
    return None if axes.const is None else axes.const.tolist()
