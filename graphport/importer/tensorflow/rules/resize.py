"""Resizing and its gradients. Coordinates are float32 and computed in TensorFlow's order, since they get rounded."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, arange, channels_first, channels_last, constant, dims, full, op, stack, vector, where
from graphport.maths.axes import ranked, single
from graphport.maths.elementary import round_half_away

_CUBIC_STEPS = 1024  # TensorFlow reads its cubic weights from a table
_NEGLIGIBLE = 1000 * float(np.finfo(np.float32).tiny)  # weights that sum to less are not normalized


@dataclass(frozen=True)
class Taps:
    """Along one axis, output cell i is the sum of the input's `cells[i]` times `weights[i]`."""

    cells: Tensor
    weights: Tensor

    def forward(self, x: Tensor, axis: int) -> Tensor:
        return (op.Gather(x, self.cells, axis=axis) * self._factors(x, axis)).sum(axis + 1)

    def backward(self, g: Tensor, axis: int, size: Tensor) -> Tensor:
        shares = g.unsqueeze(axis + 1) * self._factors(g, axis)
        shares = shares.reshape(g.dims(0, axis), self.cells.size(), g.dims(axis + 1))
        return _add_at(shares, self.cells.reshape(-1), axis, size)

    def _factors(self, x: Tensor, axis: int) -> Tensor:
        return self.weights.astype(x.dtype).unsqueeze(range(2, x.rank + 1 - axis))


@dataclass(frozen=True)
class Axis:
    """How the `new` cells of an axis lie over the `old` ones."""

    old: Tensor
    new: Tensor
    align_corners: bool
    half_pixel_centers: bool

    @property
    def scale(self) -> Tensor:
        ends = (self.new > 1).astype(np.int64) if self.align_corners else 0
        return single(self.old - ends) / single(self.new - ends)

    def points(self, center: bool = True) -> Tensor:
        steps = single(arange(self.new))
        if not self.half_pixel_centers:
            return steps * self.scale
        return (steps + 0.5) * self.scale - 0.5 if center else (steps + 0.5) * self.scale

    def nearest(self) -> Tensor:
        points = self.points(center=False)
        return self.clamp(round_half_away(points) if self.align_corners else op.Floor(points))

    def linear(self) -> Taps:
        points = self.points()
        below = op.Floor(points)
        weights = stack([1 - (points - below), points - below], 1)
        return Taps(self.clamp(stack([below, op.Ceil(points)], 1)), weights)

    def cubic(self) -> Taps:
        points = self.points()[:, None]
        a = -0.5 if self.half_pixel_centers else -0.75
        below = op.Floor(points)
        offsets = constant([-1.0, 0.0, 1.0, 2.0])
        distances = abs(op.Round((points - below) * _CUBIC_STEPS) / _CUBIC_STEPS - offsets)
        cells = self.clamp(below + offsets)
        weights = _keys_cubic(distances, a)
        if not self.half_pixel_centers:
            return Taps(cells, weights)
        return Taps(cells, _normalized(where(single(cells).eq(below + offsets), weights, 0)))

    def area(self) -> Taps:
        steps = single(arange(self.new))[:, None]
        start = steps * self.scale
        end = (steps + 1) * self.scale
        cells = op.Floor(start) + single(arange(op.Max((op.Ceil(end) - op.Floor(start)).max(), 1)))
        overlap = op.Max(op.Min(cells + 1, end) - op.Max(cells, start), 0)
        weights = where(self.scale > 0, overlap / self.scale, 1)  # aligned corners on a single cell cover no area
        return Taps(self.clamp(op.Min(cells, op.Ceil(end) - 1)), weights)

    def clamp(self, cells: Tensor) -> Tensor:
        return op.Min(op.Max(cells.astype(np.int64), 0), self.old - 1)


def _axes(old: Tensor, new: Tensor, align_corners: bool, half_pixel_centers: bool = False) -> dict[int, Axis]:
    if align_corners and half_pixel_centers:
        raise InvalidModel("align_corners and half_pixel_centers cannot both be set")
    return {k + 1: Axis(vector(old)[k], vector(new)[k], align_corners, half_pixel_centers) for k in (0, 1)}


@tf_rule("ResizeBilinear")
def bilinear(x: Tensor, size: Tensor, *, align_corners: bool, half_pixel_centers: bool) -> Tensor:
    mode = "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"
    return _resize(single(ranked(x, 4)), size, mode="linear", coordinate_transformation_mode=mode)


@tf_rule("ResizeNearestNeighbor")
def nearest(x: Tensor, size: Tensor, *, align_corners: bool, half_pixel_centers: bool) -> Tensor:
    x = ranked(x, 4)
    axes = _axes(x.dims(1, 3), size, align_corners, half_pixel_centers)
    cells = {axis: along.nearest() for axis, along in axes.items()}
    # ONNX's Resize rounds in its own way, so it serves only where both just repeat each cell.
    factors = _whole_factors(x, size)
    if factors and x.dtype == np.float32 and all(_repeats(cells[k], factors[k - 1], axes[k]) for k in axes):
        return _resize(x, size, mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    return x[:, cells[1]][:, :, cells[2]]


def _repeats(cells: Tensor, factor: int, along: Axis) -> bool:
    if factor.bit_count() > 1 or along.align_corners:
        known = cells.const
        steps = np.arange(0 if cells.const is None else cells.const.size)
        theirs = np.floor(steps.astype(np.float32) / np.float32(factor))
        return known is not None and bool((known == theirs).all())
    return True  # powers of two involve no rounding


def _whole_factors(x: Tensor, size: Tensor) -> list[int] | None:
    wanted = [] if size.items is None else size.items.tolist()
    factors = [new and old and dims.quotient([new], [old]) for new, old in zip(wanted, x.shape[1:3])]
    return factors if len(factors) == 2 and dims.is_static(factors) and min(factors) > 0 else None  # type: ignore[return-value, type-var, operator]


def _resize(x: Tensor, size: Tensor, **attributes: str) -> Tensor:
    factors = _whole_factors(x, size)
    x = channels_first(x)
    if factors:
        y = op.Resize(x, None, np.array([1, 1, *factors], np.float32), **attributes)
    else:
        y = op.Resize(x, None, None, vector(x.dims(0, 2), size.reshape(2)), **attributes)
    return channels_last(y)


@tf_rule("ResizeBicubic", "ResizeArea")
def by_taps(x: Tensor, size: Tensor, *, align_corners: bool, half_pixel_centers: bool = False, op_name: str) -> Tensor:
    y = single(ranked(x, 4))
    for axis, along in _axes(y.dims(1, 3), size, align_corners, half_pixel_centers).items():
        y = (along.area() if op_name == "ResizeArea" else along.cubic()).forward(y, axis)
    return y


@tf_rule("ResizeBilinearGrad", "ResizeBicubicGrad")
def by_taps_grad(g: Tensor, x: Tensor, *, align_corners: bool, half_pixel_centers: bool, op_name: str) -> Tensor:
    g = ranked(g, 4)
    for axis, along in _axes(x.dims(1, 3), g.dims(1, 3), align_corners, half_pixel_centers).items():
        g = (along.cubic() if "cubic" in op_name else along.linear()).backward(g, axis, along.old)
    return g.astype(x.dtype)


@tf_rule("ResizeNearestNeighborGrad")
def nearest_grad(g: Tensor, size: Tensor, *, align_corners: bool, half_pixel_centers: bool) -> Tensor:
    g = ranked(g, 4)
    for axis, along in _axes(size, g.dims(1, 3), align_corners, half_pixel_centers).items():
        g = _add_at(g, along.nearest(), axis, along.old)
    return g


def _add_at(x: Tensor, cells: Tensor, axis: int, size: Tensor) -> Tensor:
    blank = full([x.dims(0, axis), size, x.dims(axis + 1)], 0, x.dtype)
    cells = cells.unsqueeze(range(1, x.rank - axis)).expand(x.dims())
    return op.ScatterElements(blank, cells, x, axis=axis, reduction="add")


@tf_rule("ScaleAndTranslate")
def scale_and_translate(
    x: Tensor, size: Tensor, scale: Tensor, shift: Tensor, *, kernel_type: str, antialias: bool
) -> Tensor:
    y = single(ranked(x, 4))
    for axis, along in _axes(y.dims(1, 3), size, False).items():
        y = _filter_taps(along, scale[axis - 1], shift[axis - 1], kernel_type, antialias).forward(y, axis)
    return y


@tf_rule("ScaleAndTranslateGrad")
def scale_and_translate_grad(
    g: Tensor, x: Tensor, scale: Tensor, shift: Tensor, *, kernel_type: str, antialias: bool
) -> Tensor:
    g = ranked(g, 4)
    for axis, along in _axes(x.dims(1, 3), g.dims(1, 3), False).items():
        g = _filter_taps(along, scale[axis - 1], shift[axis - 1], kernel_type, antialias).backward(g, axis, along.old)
    return g


def _filter_taps(along: Axis, scale: Tensor, shift: Tensor, kernel_type: str, antialias: bool) -> Taps:
    if kernel_type.lower() not in _FILTERS:
        raise Unsupported(f"its kernel_type is {kernel_type!r}, not one of {', '.join(_FILTERS)}")
    radius, profile = _FILTERS[kernel_type.lower()]
    step = 1 / scale
    stretch = op.Max(step, 1) if antialias else constant(1.0)
    points = ((single(arange(along.new)) + 0.5) * step - step * shift)[:, None]
    first = along.clamp(op.Ceil(points - radius * stretch - 0.5))
    last = along.clamp(op.Floor(points + radius * stretch - 0.5))
    cells = first + arange((last - first).max() + 1)
    distances = abs((single(cells) + 0.5 - points) * (1 / stretch))
    counts = (cells <= last) & (distances < radius) & (points >= 0) & (points <= single(along.old))
    return Taps(op.Min(cells, last), _normalized(where(counts, profile(distances), 0)))


def _normalized(weights: Tensor) -> Tensor:
    total = weights.sum(1, keepdims=True)
    return where(abs(total) >= _NEGLIGIBLE, weights / total, 0)


def _keys_cubic(x: Tensor, a: float = -0.5) -> Tensor:
    return where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, ((a * x - 5 * a) * x + 8 * a) * x - 4 * a)


def _mitchell_cubic(x: Tensor) -> Tensor:
    return where(x < 1, (7 / 6 * x - 2) * x * x + 8 / 9, ((-7 / 18 * x + 2) * x - 10 / 3) * x + 16 / 9)


def _lanczos(radius: float) -> tuple[float, Callable[[Tensor], Tensor]]:
    def profile(x: Tensor) -> Tensor:
        angle = math.pi * x
        return where(x <= 1e-3, 1, radius * op.Sin(angle) * op.Sin(angle / radius) / (angle * angle))

    return radius, profile


# Each filter's radius, and its weight at a distance within that.
_FILTERS: dict[str, tuple[float, Callable[[Tensor], Tensor]]] = {
    "lanczos1": _lanczos(1),
    "lanczos3": _lanczos(3),
    "lanczos5": _lanczos(5),
    "gaussian": (1.5, lambda x: op.Exp(-2 * x * x)),
    "box": (1, lambda x: (1 - op.Sign(x - 0.5)) / 2),
    "triangle": (1, lambda x: 1 - x),
    "keyscubic": (2, _keys_cubic),
    "mitchellcubic": (2, _mitchell_cubic),
}
