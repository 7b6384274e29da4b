"""Resize: by TensorFlow's image ops where they do exactly the same, and else by gathers, one axis at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphport.exporter.tensorflow.ops import emit
from graphport.exporter.tensorflow.registry import composite, setting
from graphport.ir import Tensor, arange, constant, op, values, vector, where
from graphport.maths.convolution import folded

_ROUNDINGS = {
    "round_prefer_floor": lambda positions: op.Ceil(positions - 0.5),
    "round_prefer_ceil": lambda positions: op.Floor(positions + 0.5),
    "floor": op.Floor,
    "ceil": op.Ceil,
}
_CONVENTIONS = {"asymmetric": {}, "align_corners": {"align_corners": True}, "half_pixel": {"half_pixel_centers": True}}
_EXACT_FACTORS = (1, 2, 4, 8, 16, 32)  # by others, TensorFlow's reciprocal may round a position to the wrong cell


@dataclass(frozen=True)
class _Stretch:
    """What happens to one axis. Positions are float32, as in onnxruntime, so that ties are rounded alike."""

    axis: int
    old: Tensor
    new: Tensor
    scale: Tensor
    region: tuple[Tensor, Tensor] | None
    is_by_size: bool  # whether the scale is just new / old

    def positions(self, mode: str) -> Tensor:
        """Where each new cell lies among the old ones."""
        cells, old, new = (x.astype(np.float32) for x in (arange(self.new), self.old, self.new))
        if mode == "asymmetric":
            return cells / self.scale
        if mode == "align_corners":
            return cells * (old - 1) / op.Max(new - 1, 1)
        if self.region is not None:
            start, end = self.region
            spread = start * (old - 1) + cells * (end - start) * (old - 1) / op.Max(new - 1, 1)
            return where(new > 1, spread, (start + end) / 2 * (old - 1))
        if mode == "tf_half_pixel_for_nn":  # of opset 11, which ONNX's converter leaves as it is
            return (cells + 0.5) / self.scale
        centers = (cells + 0.5) / self.scale - 0.5
        if mode == "half_pixel_symmetric":
            return old / 2 * (1 - new / (self.scale * old)) + centers
        return where(new > 1, centers, 0) if mode == "pytorch_half_pixel" else centers


@composite("Resize")
def resize(x: Tensor, *inputs: Tensor | None, **attributes: Any) -> Tensor:
    stretches = sorted(_stretches(x, *inputs, **attributes), key=lambda stretch: stretch.axis)
    native = x.rank == 4 and x.dtype == np.float32 and len(stretches) == 2 and _native(stretches, **attributes)
    if not native:
        return _gathered(x, *inputs, **attributes)
    op_type, convention = native
    spatial = [stretch.axis for stretch in stretches]
    batch, channels = (axis for axis in range(4) if axis not in spatial)
    order = [batch, *spatial, channels]
    target = vector([stretch.new for stretch in stretches])
    y = emit(op_type, x.transpose(order), target, **convention)
    return y.assume([x.shape[batch], *target.items, x.shape[channels]]).transpose(np.argsort(order))  # type: ignore[misc]


def _native(
    stretches: Sequence[_Stretch],
    *,
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    coordinate_transformation_mode: str = "half_pixel",
    antialias: int = 0,
    **_: object,
) -> tuple[str, dict[str, bool]] | None:
    factors = [stretch.scale.const for stretch in stretches]
    transformation = coordinate_transformation_mode
    if mode == "nearest":
        repeats = (transformation, nearest_mode) == ("asymmetric", "floor")
        return ("ResizeNearestNeighbor", {}) if repeats and all(f in _EXACT_FACTORS for f in factors) else None
    enlarges = all(factor is not None and factor > 1 and factor % 1 == 0 for factor in factors)
    if transformation == "pytorch_half_pixel" and (enlarges or all((s.new.const or 0) > 1 for s in stretches)):
        transformation = "half_pixel"
    # TensorFlow takes the scale from the two sizes.
    fits = enlarges or all(stretch.is_by_size for stretch in stretches)
    if mode == "linear" and not antialias and fits and transformation in _CONVENTIONS:
        return "ResizeBilinear", _CONVENTIONS[transformation]
    return None


def _stretches(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    keep_aspect_ratio_policy: str = "stretch",
    **_: object,
) -> list[_Stretch]:
    """Those of the axes that are not seen to stay as they are."""
    chosen = [axis % x.rank for axis in axes or range(x.rank)]
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    found = []
    if sizes is not None and sizes.known_shape == (0,):
        sizes = None
    is_by_size = sizes is not None and keep_aspect_ratio_policy == "stretch"
    for i, axis in enumerate(chosen):
        old = x.dim(axis)
        if sizes is None:
            assert scales is not None
            scale = _fixed(scales)[i]
            new = op.Floor(old.astype(np.float32) * scale).astype(np.int64)
            stays = scale.const == 1
        elif is_by_size:
            new = sizes[i]
            scale = new.astype(np.float32) / old.astype(np.float32)
            stays = new.items == x.shape[axis]
        else:
            ratios = sizes.astype(np.float32) / x.dims()[chosen].astype(np.float32)
            scale = ratios.min() if keep_aspect_ratio_policy == "not_larger" else ratios.max()
            new = op.Floor(old.astype(np.float32) * scale + 0.5).astype(np.int64)
            stays = False
        region = (_fixed(roi)[i], _fixed(roi)[len(chosen) + i]) if crops and roi is not None else None
        if not stays or (region is not None and [end.const for end in region] != [0, 1]):
            found.append(_Stretch(axis, old, new, scale, region, is_by_size))
    return found


def _fixed(x: Tensor) -> Tensor:
    return setting(x).astype(np.float32)


def _gathered(
    x: Tensor,
    *inputs: Tensor | None,
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    extrapolation_value: float = 0.0,
    **attributes: Any,
) -> Tensor:
    transformation = attributes.get("coordinate_transformation_mode", "half_pixel")
    y = x if mode == "nearest" else x.astype(np.promote_types(x.dtype, np.float32))
    outside = []
    for stretch in _stretches(x, *inputs, **attributes):
        positions = stretch.positions(transformation)
        if mode == "nearest":
            cells = _ROUNDINGS[nearest_mode](positions).astype(np.int64)
            y = op.Gather(y, folded(cells, stretch.old, "edge"), axis=stretch.axis)
        else:
            y = _interpolated(y, stretch, positions, mode, **attributes)
        if stretch.region is not None:
            beyond = (positions < 0) | (positions > (stretch.old - 1).astype(np.float32))
            outside.append(beyond.unsqueeze(range(1, x.rank - stretch.axis)))
    for mask in outside:
        y = where(mask, constant(extrapolation_value).astype(y.dtype), y)
    if y.dtype != x.dtype and not values.is_float(x.dtype):
        y = op.Clip(op.Round(y), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return y.astype(x.dtype)


def _interpolated(
    x: Tensor,
    stretch: _Stretch,
    positions: Tensor,
    mode: str,
    *,
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    **_: object,
) -> Tensor:
    # Against aliasing, the filter widens by as much as the axis shrinks.
    widening = op.Max(1 / stretch.scale, 1) if antialias else constant(1.0)
    radius = op.Ceil(widening * (1 if mode == "linear" else 2))
    below = op.Floor(positions).unsqueeze(1)
    offsets = arange(1 - radius, radius + 1)
    fractions = (positions.unsqueeze(1) - below).astype(x.dtype)
    distance = abs(offsets.astype(x.dtype) - fractions) / widening.astype(x.dtype)
    weights = op.Max(1 - distance, 0) if mode == "linear" else _cubic(distance, cubic_coeff_a)
    wanted = below.astype(np.int64) + offsets
    cells = folded(wanted, stretch.old, "edge")
    weights = where(cells.eq(wanted), weights, 0) if exclude_outside else weights
    if antialias or exclude_outside:
        total = weights.sum(1, keepdims=True)
        weights = weights / where(total.eq(0), 1, total)
    weights = weights.unsqueeze(range(2, x.rank - stretch.axis + 1))
    return (op.Gather(x, cells, axis=stretch.axis) * weights).sum(stretch.axis + 1)


def _cubic(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return where(distance <= 1, near, where(distance < 2, far, 0))
