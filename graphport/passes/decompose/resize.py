"""Resize, by gathers, one axis at a time; and the cases that the image ops of channels-last formats do exactly."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphport.ir import Tensor, arange, constant, op, values, vector, where
from graphport.maths.axes import along_axis
from graphport.maths.filters import keys_cubic
from graphport.maths.windows import folded
from graphport.passes.decompose.registry import decomposition, fixed

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda positions: op.Ceil(positions - 0.5),
    "round_prefer_ceil": lambda positions: op.Floor(positions + 0.5),
    "floor": op.Floor,
    "ceil": op.Ceil,
}
_EXACT_FACTORS = (1, 2, 4, 8, 16, 32)  # by others, an image op's reciprocal may round a position to the wrong cell


@dataclass(frozen=True)
class Options:
    """The attributes of a Resize."""

    mode: str = "nearest"
    nearest_mode: str = "round_prefer_floor"
    coordinate_transformation_mode: str = "half_pixel"
    keep_aspect_ratio_policy: str = "stretch"
    axes: Sequence[int] | None = None
    antialias: int = 0
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    extrapolation_value: float = 0.0


@dataclass(frozen=True)
class Stretch:
    """What happens to one axis. Positions are float32, as in onnxruntime, so that ties are rounded alike."""

    axis: int
    old: Tensor
    new: Tensor
    scale: Tensor
    region: tuple[Tensor, Tensor] | None
    is_by_size: bool  # whether the scale is just new / old

    def positions(self, transformation: str) -> Tensor:
        """Where each new cell lies among the old ones."""
        cells = arange(self.new).astype(np.float32)
        old = self.old.astype(np.float32)
        new = self.new.astype(np.float32)
        if transformation == "asymmetric":
            return cells / self.scale
        if transformation == "align_corners":
            return cells * (old - 1) / op.Max(new - 1, 1)
        if self.region is not None:
            start, end = self.region
            spread = start * (old - 1) + cells * (end - start) * (old - 1) / op.Max(new - 1, 1)
            return where(new > 1, spread, (start + end) / 2 * (old - 1))
        if transformation == "tf_half_pixel_for_nn":  # of opset 11, which ONNX's converter leaves as it is
            return (cells + 0.5) / self.scale
        centers = (cells + 0.5) / self.scale - 0.5
        if transformation == "half_pixel_symmetric":
            return old / 2 * (1 - new / (self.scale * old)) + centers
        if transformation == "pytorch_half_pixel":
            return where(new > 1, centers, 0)
        return centers

    @property
    def is_whole_enlargement(self) -> bool:
        factor = self.scale.const
        return factor is not None and bool(factor > 1 and factor % 1 == 0)


def _stretches(
    x: Tensor, options: Options, roi: Tensor | None = None, scales: Tensor | None = None, sizes: Tensor | None = None
) -> list[Stretch]:
    """Those of the axes that are not seen to stay as they are."""
    axes = [axis % x.rank for axis in options.axes or range(x.rank)]
    if sizes is not None and sizes.known_shape == (0,):
        sizes = None
    is_by_size = sizes is not None and options.keep_aspect_ratio_policy == "stretch"
    found = []
    for index, axis in enumerate(axes):
        old = x.dim(axis)
        if sizes is None:
            assert scales is not None
            scale = fixed(scales).astype(np.float32)[index]
            new = op.Floor(old.astype(np.float32) * scale).astype(np.int64)
            stays = scale.const == 1
        elif is_by_size:
            new = sizes[index]
            scale = new.astype(np.float32) / old.astype(np.float32)
            stays = new.items == x.shape[axis]
        else:
            ratios = sizes.astype(np.float32) / x.dims()[axes].astype(np.float32)
            scale = ratios.min() if options.keep_aspect_ratio_policy == "not_larger" else ratios.max()
            new = op.Floor(old.astype(np.float32) * scale + 0.5).astype(np.int64)
            stays = False
        region = None
        if roi is not None and options.coordinate_transformation_mode == "tf_crop_and_resize":
            bounds = fixed(roi).astype(np.float32)
            region = bounds[index], bounds[len(axes) + index]
            stays = stays and [bound.const for bound in region] == [0, 1]
        if not stays:
            found.append(Stretch(axis, old, new, scale, region, is_by_size))
    return found


@dataclass(frozen=True)
class ImageResize:
    """A Resize that is a nearest or a bilinear resizing of [batch, height, width, channels], as TensorFlow has them."""

    is_bilinear: bool
    align_corners: bool
    half_pixel_centers: bool
    order: Sequence[int]  # of the axes, to make images of the input
    size: Tensor

    def apply(self, x: Tensor, resize_images: Callable[[Tensor], Tensor]) -> Tensor:
        images = x.transpose(self.order)
        batch, _, _, channels = images.shape
        assert self.size.items is not None
        resized = resize_images(images).assume([batch, *self.size.items, channels])
        return resized.transpose(np.argsort(self.order))


def as_image_resize(x: Tensor, inputs: Sequence[Tensor | None], options: Options) -> ImageResize | None:
    stretches = sorted(_stretches(x, options, *inputs), key=lambda stretch: stretch.axis)
    if x.rank != 4 or x.dtype != np.float32 or len(stretches) != 2:
        return None
    if options.mode == "nearest":
        transformation = "asymmetric" if _repeats_cells(stretches, options) else None
    else:
        transformation = _bilinear_transformation(stretches, options)
    if transformation is None:
        return None
    spatial = [stretch.axis for stretch in stretches]
    batch, channels = (axis for axis in range(4) if axis not in spatial)
    return ImageResize(
        is_bilinear=options.mode == "linear",
        align_corners=transformation == "align_corners",
        half_pixel_centers=transformation == "half_pixel",
        order=[batch, *spatial, channels],
        size=vector([stretch.new for stretch in stretches]),
    )


def _repeats_cells(stretches: Sequence[Stretch], options: Options) -> bool:
    if not all(stretch.scale.const in _EXACT_FACTORS for stretch in stretches):
        return False
    if options.coordinate_transformation_mode == "asymmetric":
        return options.nearest_mode == "floor"
    return options.coordinate_transformation_mode == "half_pixel" and options.nearest_mode.startswith("round")


def _bilinear_transformation(stretches: Sequence[Stretch], options: Options) -> str | None:
    if options.mode != "linear" or options.antialias:
        return None
    enlarges = all(stretch.is_whole_enlargement for stretch in stretches)
    if not enlarges and not all(stretch.is_by_size for stretch in stretches):
        return None  # image ops take the scale from the two sizes
    transformation = options.coordinate_transformation_mode
    if transformation == "pytorch_half_pixel":
        has_several_cells = enlarges or all((stretch.new.const or 0) > 1 for stretch in stretches)
        return "half_pixel" if has_several_cells else None
    return transformation if transformation in ("asymmetric", "align_corners", "half_pixel") else None


@decomposition("Resize")
def resize(x: Tensor, *inputs: Tensor | None, **attributes: Any) -> Tensor:
    options = Options(**attributes)
    y = x
    if options.mode != "nearest":
        y = x.astype(np.promote_types(x.dtype, np.float32))
    outside = []
    for stretch in _stretches(x, options, *inputs):
        positions = stretch.positions(options.coordinate_transformation_mode)
        if options.mode == "nearest":
            cells = _ROUNDINGS[options.nearest_mode](positions).astype(np.int64)
            y = op.Gather(y, folded(cells, stretch.old, "edge"), axis=stretch.axis)
        else:
            y = _interpolated(y, stretch, positions, options)
        if stretch.region is not None:
            is_beyond = (positions < 0) | (positions > (stretch.old - 1).astype(np.float32))
            outside.append(along_axis(is_beyond, x, stretch.axis))
    for mask in outside:
        y = where(mask, constant(options.extrapolation_value).astype(y.dtype), y)
    if y.dtype != x.dtype and not values.is_float(x.dtype):
        y = op.Clip(op.Round(y), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return y.astype(x.dtype)


def _interpolated(x: Tensor, stretch: Stretch, positions: Tensor, options: Options) -> Tensor:
    is_linear = options.mode == "linear"
    # Against aliasing, the filter widens by as much as the axis shrinks.
    widening = op.Max(1 / stretch.scale, 1) if options.antialias else constant(1.0)
    radius = op.Ceil(widening * (1 if is_linear else 2))
    below = op.Floor(positions).unsqueeze(1)
    offsets = arange(1 - radius, radius + 1)
    fractions = (positions.unsqueeze(1) - below).astype(x.dtype)
    distance = abs(offsets.astype(x.dtype) - fractions) / widening.astype(x.dtype)
    if is_linear:
        weights = op.Max(1 - distance, 0)
    else:
        weights = where(distance < 2, keys_cubic(distance, options.cubic_coeff_a), 0)
    wanted = below.astype(np.int64) + offsets
    cells = folded(wanted, stretch.old, "edge")
    if options.exclude_outside:
        weights = where(cells.eq(wanted), weights, 0)
    if options.antialias or options.exclude_outside:
        total = weights.sum(1, keepdims=True)
        weights = weights / where(total.eq(0), 1, total)
    weights = weights.unsqueeze(range(2, x.rank - stretch.axis + 1))
    return (op.Gather(x, cells, axis=stretch.axis) * weights).sum(stretch.axis + 1)
