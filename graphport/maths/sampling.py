"""The IR's ops that read an image at computed positions, as gathers. Each function has its op's signature."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphport.errors import Unsupported
from graphport.ir import Tensor, arange, channels_first, channels_last, constant, ones_like, op, stack, vector, where
from graphport.maths.elementary import round_half_away
from graphport.maths.filters import keys_cubic
from graphport.maths.windows import sizes, window_of


class _Taps(NamedTuple):
    """Along one axis: the pixels that each point reads, and their weights, as [..., tap]."""

    pixels: Tensor
    weights: Tensor

    @classmethod
    def around(cls, position: Tensor, mode: str) -> _Taps:
        if mode == "nearest":
            return cls(op.Round(position).astype(np.int64).unsqueeze(-1), constant([1], position.dtype))
        below = op.Floor(position)
        fraction = position - below
        pixel = below.astype(np.int64).unsqueeze(-1)
        if mode.endswith("linear"):
            return cls(pixel + arange(2), stack([1 - fraction, fraction], -1))
        distances = stack([1 + fraction, fraction, 1 - fraction, 2 - fraction], -1)
        return cls(pixel + arange(-1, 3), keys_cubic(distances, -0.75))

    def within(self, size: Tensor, padding: str, align_corners: int = 0) -> _Taps:
        """With the pixels that lie outside the axis brought back into it."""
        if padding == "reflection":
            period = op.Max(2 * (size - align_corners), 1)
            pixels = self.pixels % period
            mirrored = period - pixels - (1 - align_corners)
            return _Taps(where(pixels < size, pixels, mirrored), self.weights)
        inside = op.Clip(self.pixels, 0, size - 1)
        if padding == "zeros":
            return _Taps(inside, self.weights * inside.eq(self.pixels).astype(self.weights.dtype))
        return _Taps(inside, self.weights)

    def unsqueeze(self, *axes: int) -> _Taps:
        return _Taps(self.pixels.unsqueeze(axes), self.weights.unsqueeze(axes))


def grid_sample(
    x: Tensor, grid: Tensor, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Tensor:
    taps = []
    for axis in range(2, x.rank):
        size = x.dim(axis)
        from_edge = grid[..., x.rank - 1 - axis].astype(x.dtype) + 1  # from 0 to 2
        length = size.astype(x.dtype)
        if align_corners:
            position = from_edge * ((length - 1) / 2)
        else:
            position = (from_edge * length - 1) / 2
        taps.append(_Taps.around(position, mode).within(size, padding_mode, align_corners))
    images = arange(x.dim(0)).unsqueeze(range(1, grid.rank - 1))
    return channels_first(_weighted(x, images, taps).sum(-2))


def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    rank = size.shape[0] - 2 if isinstance(size.shape[0], int) else theta.shape[1]
    if not isinstance(rank, int):
        raise Unsupported("it is not known whether the grid has two axes or three")
    coordinates = []
    for axis in range(rank):
        pixels = arange(size[2 + axis]).astype(theta.dtype)
        length = size[2 + axis].astype(theta.dtype)
        if align_corners:
            line = 2 * pixels / op.Max(length - 1, 1) - 1
        else:
            line = (2 * pixels + 1) / length - 1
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
    group: int = 1,
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
    dilations: Sequence[int] = (),
    kernel_shape: Sequence[int] = (),
) -> Tensor:
    """Points are laid out as [image and offset group, *kernel, *output]."""
    kernel = kernel_shape or sizes(w, 2)
    out = offset.dims(2)
    rank = x.rank - 2
    window = window_of(x, kernel, strides=strides, pads=pads, dilations=dilations)
    images = x.dim(0) * offset_group
    shifts = offset.reshape(images, kernel, rank, out)
    taps = []
    for axis in range(rank):
        in_window = (arange(kernel[axis]) * window.dilations[axis]).unsqueeze(range(1, 2 * rank - axis))
        starts = (arange(out[axis]) * window.strides[axis] - window.pads[axis]).unsqueeze(range(1, rank - axis))
        position = op.Gather(shifts, axis, axis=1 + rank) + (in_window + starts).astype(x.dtype)
        taps.append(_Taps.around(position, "linear").within(x.dim(2 + axis), "zeros"))
    planes = x.reshape(images, x.dim(1) / offset_group, x.dims(2))
    numbers = arange(images).unsqueeze(range(1, 2 * rank + 1))
    columns = channels_first(_weighted(planes, numbers, taps).sum(-2))
    if mask is not None:
        columns = columns * mask.reshape(images, 1, kernel, out)
    depth = w.dims(1).prod()
    y = w.reshape(group, -1, depth) @ columns.reshape(x.dim(0), group, depth, out.prod())
    if b is not None:
        y = y + b.reshape(group, -1, 1)
    return y.reshape(x.dim(0), w.dim(0), out)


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

    def taps_along(axis: int, bins: int) -> _Taps:
        start = corners[..., 3 - axis]
        extent = corners[..., 5 - axis] - start
        if not is_centered:
            extent = op.Max(extent, 1)
        bin_size = extent / bins
        count = constant([sampling_ratio], x.dtype) if sampling_ratio > 0 else op.Max(op.Ceil(bin_size), 1)
        # A roi with fewer samples repeats its last, which changes no maximum and has no weight in a mean.
        samples = arange(vector(count.reshape(-1), 1).max()).astype(x.dtype)
        in_bin = (op.Min(samples, count - 1) + 0.5) / count
        position = start + bin_size * (arange(bins).astype(x.dtype)[:, None] + in_bin)
        last = (x.dim(axis) - 1).astype(x.dtype)
        is_read = (position >= -1) & (position <= last + 1) & ((bin_size > 0) | (sampling_ratio > 0))
        if mode == "max":
            share = is_read.astype(x.dtype)
        else:
            share = (is_read & (samples < count)).astype(x.dtype) / count
        taps = _Taps.around(op.Clip(position, 0, last), "linear").within(x.dim(axis), "border")
        return _Taps(taps.pixels, taps.weights * share.unsqueeze(-1))

    rows = taps_along(2, output_height).unsqueeze(2, 4)
    columns = taps_along(3, output_width).unsqueeze(1, 3)
    weighted = _weighted(x, images.unsqueeze(1, 2, 3, 4), [rows, columns])
    reduce = weighted.max if mode == "max" else weighted.sum
    return channels_first(reduce([3, 4, 5]))


def max_roi_pool(x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Tensor:
    corners = round_half_away(rois * spatial_scale)

    def taps_along(axis: int, bins: int) -> _Taps:
        start = corners[:, 4 - axis, None]
        end = corners[:, 6 - axis, None]
        edges = arange(bins + 1).astype(x.dtype) * (op.Max(end - start + 1, 1) / bins)

        def pixel_at(offset: Tensor) -> Tensor:
            return op.Clip((start + offset).astype(np.int64), 0, x.dim(axis)).unsqueeze(2)

        first = pixel_at(op.Floor(edges[:, :-1]))
        stop = pixel_at(op.Ceil(edges[:, 1:]))
        # A narrower bin repeats its last pixel, and an empty one gives zero.
        widest = vector((stop - first).reshape(-1), 1).max()
        pixels = op.Max(op.Min(first + arange(widest), stop - 1), 0)
        return _Taps(pixels, (stop > first).astype(x.dtype).expand(pixels.dims()))

    rows = taps_along(2, pooled_shape[0]).unsqueeze(2)
    columns = taps_along(3, pooled_shape[1]).unsqueeze(1)
    images = rois[:, 0].astype(np.int64).unsqueeze(1, 2)
    return channels_first(_weighted(x, images, [rows, columns]).max(3))


def _weighted(x: Tensor, images: Tensor, taps: Sequence[_Taps]) -> Tensor:
    """Each point's pixels in its image, times their weights, as [*points, tap, channel]."""
    pixels = images.astype(np.int64).unsqueeze(-1)  # numbered through the batch
    weights = constant([1], x.dtype)
    for axis, along in enumerate(taps, 2):
        pixels = _merge_last(pixels.unsqueeze(-1) * x.dim(axis) + along.pixels.unsqueeze(-2))
        weights = _merge_last(weights.unsqueeze(-1) * along.weights.unsqueeze(-2))
    return op.Gather(op.Flatten(channels_last(x), axis=-1), pixels) * weights.unsqueeze(-1)


def _merge_last(x: Tensor) -> Tensor:
    return x.reshape(x.dims(0, -2), x.dim(-2) * x.dim(-1))
