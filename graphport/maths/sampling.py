"""ONNX's ops that read an image at computed positions, as gathers. Each function has its op's signature."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphport.errors import Unsupported
from graphport.ir import Tensor, arange, channels_first, channels_last, constant, ones_like, op, stack, vector, where
from graphport.maths.convolution import sizes, window_of
from graphport.maths.elementary import round_half_away

Taps = tuple[Tensor, Tensor]  # along one axis: the cells that each point reads, and their weights, as [..., tap]

_CUBIC = -0.75


def grid_sample(
    x: Tensor, grid: Tensor, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Tensor:
    taps = []
    for axis in range(2, x.rank):
        size = x.dim(axis)
        normalized = grid[..., x.rank - 1 - axis].astype(x.dtype)
        length = size.astype(x.dtype)
        position = (normalized + 1) * ((length - 1) / 2) if align_corners else ((normalized + 1) * length - 1) / 2
        taps.append(_padded(_taps(position, mode), size, padding_mode, align_corners))
    images = arange(x.dim(0)).unsqueeze(range(1, grid.rank - 1))
    return channels_first(_weighted(x, images, taps).sum(-2))


def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    rank = size.shape[0] - 2 if isinstance(size.shape[0], int) else theta.shape[1]
    coordinates = []
    if not isinstance(rank, int):
        raise Unsupported("it is not known whether the grid has two axes or three")
    for axis in range(rank):
        cells = arange(size[2 + axis]).astype(theta.dtype)
        length = size[2 + axis].astype(theta.dtype)
        line = 2 * cells / op.Max(length - 1, 1) - 1 if align_corners else (2 * cells + 1) / length - 1
        coordinates.append(line.unsqueeze(range(1, rank - axis)).expand(size[2:]))
    points = stack([*coordinates[::-1], ones_like(coordinates[0])], -1).reshape(-1, rank + 1)
    return (points @ theta.swapaxes(1, 2)).reshape(size[0], size[2:], rank)


def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    b: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    offset_group: int = 1,
    **attributes: Any,
) -> Tensor:
    kernel = sizes(w, 2)
    out = offset.dims(2)
    rank = x.rank - 2
    window = window_of(x, kernel, **attributes)
    images = x.dim(0) * offset_group
    shifts = offset.reshape(images, kernel, rank, out)
    taps = []
    for axis in range(rank):
        within = (arange(kernel[axis]) * window.dilations[axis]).unsqueeze(range(1, 2 * rank - axis))
        starts = (arange(out[axis]) * window.strides[axis] - window.pads[axis]).unsqueeze(range(1, rank - axis))
        position = op.Gather(shifts, axis, axis=1 + rank) + (within + starts).astype(x.dtype)
        taps.append(_padded(_taps(position, "linear"), x.dim(2 + axis), "zeros"))
    planes = x.reshape(images, x.dim(1) / offset_group, x.dims(2))
    cells = channels_first(_weighted(planes, arange(images).unsqueeze(range(1, 2 * rank + 1)), taps).sum(-2))
    if mask is not None:
        cells = cells * mask.reshape(images, 1, kernel, out)
    depth = w.dims(1).prod()
    y = w.reshape(window.group, -1, depth) @ cells.reshape(x.dim(0), window.group, depth, out.prod())
    return (y if b is None else y + b.reshape(window.group, -1, 1)).reshape(x.dim(0), w.dim(0), out)


def roi_align(
    x: Tensor,
    rois: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    """Points are laid out as [roi, bin row, bin column, sample row, sample column], as many as any roi needs."""
    is_centered = coordinate_transformation_mode == "half_pixel"
    corners = (rois * spatial_scale - 0.5 * is_centered).unsqueeze(1, 2)
    taps = []
    for axis, bins in ((2, output_height), (3, output_width)):
        start = corners[..., 3 - axis]
        end = corners[..., 5 - axis]
        size = x.dim(axis)
        width = (end - start if is_centered else op.Max(end - start, 1)) / bins
        count = constant([sampling_ratio], x.dtype) if sampling_ratio > 0 else op.Max(op.Ceil(width), 1)
        # A roi with fewer samples repeats its last, which changes no maximum and has no weight in a mean.
        samples = arange(vector(count.reshape(-1), 1).max()).astype(x.dtype)
        position = start + width * (arange(bins).astype(x.dtype)[:, None] + (op.Min(samples, count - 1) + 0.5) / count)
        last = (size - 1).astype(x.dtype)
        counts = (position >= -1) & (position <= last + 1) & ((width > 0) | (sampling_ratio > 0))
        share = counts.astype(x.dtype) if mode == "max" else (counts & (samples < count)).astype(x.dtype) / count
        cells, weights = _padded(_taps(op.Clip(position, 0, last), "linear"), size, "border")
        others = (2, 4) if axis == 2 else (1, 3)
        taps.append((cells.unsqueeze(others), (weights * share.unsqueeze(-1)).unsqueeze(others)))
    weighted = _weighted(x, images.unsqueeze(1, 2, 3, 4), taps)
    return channels_first(weighted.reduce("ReduceMax" if mode == "max" else "ReduceSum", [3, 4, 5]))


def max_roi_pool(x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Tensor:
    corners = round_half_away(rois * spatial_scale)
    taps = []
    for axis, bins in enumerate(pooled_shape, 2):
        start = corners[:, 4 - axis, None]
        end = corners[:, 6 - axis, None]
        size = x.dim(axis)
        edges = arange(bins + 1).astype(x.dtype) * (op.Max(end - start + 1, 1) / bins)
        bounds = op.Floor(edges[:, :-1]), op.Ceil(edges[:, 1:])
        first, stop = (op.Clip((start + bound).astype(np.int64), 0, size).unsqueeze(2) for bound in bounds)
        # A narrower bin repeats its last cell, and an empty one gives zero.
        cells = op.Max(op.Min(first + arange(vector((stop - first).reshape(-1), 1).max()), stop - 1), 0)
        weights = (stop > first).astype(x.dtype).expand(cells.dims())
        taps.append((cells.unsqueeze(4 - axis), weights.unsqueeze(4 - axis)))
    return channels_first(_weighted(x, rois[:, 0].astype(np.int64).unsqueeze(1, 2), taps).max(3))


def _taps(position: Tensor, mode: str) -> Taps:
    if mode == "nearest":
        return op.Round(position).astype(np.int64).unsqueeze(-1), constant([1], position.dtype)
    below = op.Floor(position)
    t = position - below
    cell = below.astype(np.int64).unsqueeze(-1)
    if mode.endswith("linear"):
        return cell + arange(2), stack([1 - t, t], -1)
    near = [((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [(((d - 5) * d + 8) * d - 4) * _CUBIC for d in (1 + t, 2 - t)]
    return cell + arange(-1, 3), stack([far[0], *near, far[1]], -1)


def _padded(taps: Taps, size: Tensor, mode: str, align_corners: int = 0) -> Taps:
    """Bring the cells that lie outside an axis back into it."""
    cells, weights = taps
    if mode == "reflection":
        period = op.Max(2 * (size - align_corners), 1)
        cells = cells % period
        return where(cells < size, cells, period - cells - (1 - align_corners)), weights
    inside = op.Clip(cells, 0, size - 1)
    return inside, weights * inside.eq(cells).astype(weights.dtype) if mode == "zeros" else weights


def _weighted(x: Tensor, images: Tensor, taps: Sequence[Taps]) -> Tensor:
    """Each point's cells in its image, times their weights, as [*points, tap, channel]."""
    rows = images.astype(np.int64).unsqueeze(-1)
    weights = constant([1], x.dtype)
    for axis, (cells, theirs) in enumerate(taps, 2):
        rows = _merged(rows.unsqueeze(-1) * x.dim(axis) + cells.unsqueeze(-2))
        weights = _merged(weights.unsqueeze(-1) * theirs.unsqueeze(-2))
    return op.Gather(op.Flatten(channels_last(x), axis=-1), rows) * weights.unsqueeze(-1)


def _merged(x: Tensor) -> Tensor:
    return x.reshape(x.dims(0, -2), x.dim(-2) * x.dim(-1))
