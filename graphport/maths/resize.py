"""Resizing of images, [batch, height, width, channels], and its gradients. A `size` is the new height and width.

Coordinates are float32, and the order of their arithmetic matters, since they get rounded.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from graphport.errors import InvalidModel
from graphport.ir import Tensor, arange, channels_first, channels_last, constant, dims, full, op, stack, vector, where
from graphport.maths.axes import along_axis, single
from graphport.maths.checks import checked
from graphport.maths.elementary import lerp, round_half_away
from graphport.maths.filters import Filter, keys_cubic
from graphport.maths.provenance import may_mark_gaps

_CUBIC_STEPS = 1024  # between two pixels: image libraries read their cubic weights from a table
_NEGLIGIBLE = 1000 * float(np.finfo(np.float32).tiny)  # weights that sum to less are not normalized


class Alignment(enum.Enum):
    """How the new pixels lie over the old ones. The values are the names that the IR's Resize has for it."""

    HALF_PIXEL = "half_pixel"  # the images' edges meet
    CORNERS = "align_corners"  # the centers of their corner pixels meet
    ASYMMETRIC = "asymmetric"  # the centers of their first pixels meet

    @classmethod
    def of(cls, align_corners: bool, half_pixel_centers: bool = False) -> Alignment:
        if align_corners and half_pixel_centers:
            raise InvalidModel("align_corners and half_pixel_centers cannot both be set")
        if align_corners:
            return cls.CORNERS
        return cls.HALF_PIXEL if half_pixel_centers else cls.ASYMMETRIC


@dataclass(frozen=True)
class Taps:
    """Along one axis, new pixel i is the sum of the old `pixels[i]` times `weights[i]`."""

    pixels: Tensor
    weights: Tensor

    def forward(self, x: Tensor, axis: int) -> Tensor:
        return (op.Gather(x, self.pixels, axis=axis) * self._factors(x, axis)).sum(axis + 1)

    def backward(self, g: Tensor, axis: int, size: Tensor) -> Tensor:
        shares = g.unsqueeze(axis + 1) * self._factors(g, axis)
        shares = shares.reshape(g.dims(0, axis), self.pixels.size(), g.dims(axis + 1))
        return _add_at(shares, self.pixels.reshape(-1), axis, size)

    def _factors(self, x: Tensor, axis: int) -> Tensor:
        return self.weights.astype(x.dtype).unsqueeze(range(2, x.rank + 1 - axis))


@dataclass(frozen=True)
class Stretch:
    """One axis of an image, as it goes from `old` pixels to `new` ones."""

    axis: int
    old: Tensor
    new: Tensor
    alignment: Alignment

    @property
    def step(self) -> Tensor:
        """The distance between new pixels, in old ones."""
        ends = (self.new > 1).astype(np.int64) if self.alignment is Alignment.CORNERS else 0
        return single(self.old - ends) / single(self.new - ends)

    def centers(self) -> Tensor:
        """Where the new pixels lie, if the old ones lie at 0, 1, 2..."""
        points = self._points()
        return points - 0.5 if self.alignment is Alignment.HALF_PIXEL else points

    def neighbors(self) -> tuple[Tensor, Tensor, Tensor]:
        """The old pixels before and after each new one, and how far it lies from the first."""
        centers = self.centers()
        below = op.Floor(centers)
        return self.clamp(below), self.clamp(op.Ceil(centers)), centers - below

    def nearest(self) -> Tensor:
        rounded = round_half_away if self.alignment is Alignment.CORNERS else op.Floor
        return self.clamp(rounded(self._points()))

    def clamp(self, pixels: Tensor) -> Tensor:
        inside = op.Min(op.Max(pixels.astype(np.int64), 0), self.old - 1)
        return checked(inside, self.new > 0, "the new size must be positive")

    def _points(self) -> Tensor:
        counted = single(arange(self.new))
        if self.alignment is Alignment.HALF_PIXEL:
            counted = counted + 0.5
        return counted * self.step


Method = Callable[[Stretch], Taps]


def bilinear(x: Tensor, size: Tensor, alignment: Alignment) -> Tensor:
    # Where a new pixel lies right on an old one, the IR's Resize reads the next one too, and 0 · NaN is NaN.
    if may_mark_gaps(x) and any(map(_may_hit_a_pixel, _stretches(x.dims(1, 3), size, alignment))):
        return exact_bilinear(x, size, alignment)
    return _resize_op(x, size, mode="linear", coordinate_transformation_mode=alignment.value)


def exact_bilinear(x: Tensor, size: Tensor, alignment: Alignment) -> Tensor:
    """Slower than the IR's Resize, but even areas keep their value to the last bit."""
    rows, columns = _stretches(x.dims(1, 3), size, alignment)

    def across(image: Tensor) -> Tensor:
        left, right, fraction = columns.neighbors()
        return lerp(image[:, :, left], image[:, :, right], fraction[:, None].astype(x.dtype))

    top, bottom, fraction = rows.neighbors()
    fraction = fraction[:, None, None].astype(x.dtype)
    if (rows.old < 2 * rows.new).const:  # then fewer rows are interpolated before they are picked than after
        x = across(x)
        return lerp(x[:, top], x[:, bottom], fraction)
    return lerp(across(x[:, top]), across(x[:, bottom]), fraction)


def nearest(x: Tensor, size: Tensor, alignment: Alignment) -> Tensor:
    stretches = _stretches(x.dims(1, 3), size, alignment)
    rows, columns = (stretch.nearest() for stretch in stretches)
    # The IR's Resize rounds in its own way, so it serves only where both just repeat each pixel.
    factors = _whole_factors(x, size)
    if factors and x.dtype == np.float32:
        repeats = _repeats(rows, factors[0], alignment) and _repeats(columns, factors[1], alignment)
        if repeats:
            return _resize_op(
                x, size, mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"
            )
    return x[:, rows][:, :, columns]


def nearest_gradient(g: Tensor, old_size: Tensor, alignment: Alignment) -> Tensor:
    for stretch in _stretches(old_size, g.dims(1, 3), alignment):
        g = _add_at(g, stretch.nearest(), stretch.axis, stretch.old)
    return g


def area(x: Tensor, size: Tensor, alignment: Alignment = Alignment.HALF_PIXEL) -> Tensor:
    """Each new pixel is the mean of what it covers."""
    rows, columns = _stretches(x.dims(1, 3), size, alignment)
    totals = _overlaps(rows).forward(_overlaps(columns).forward(x, columns.axis), rows.axis)
    height = where(rows.step > 0, rows.step, 1)
    width = where(columns.step > 0, columns.step, 1)
    return totals * (1 / (height * width)).astype(x.dtype)


def resample(x: Tensor, size: Tensor, method: Method, alignment: Alignment = Alignment.HALF_PIXEL) -> Tensor:
    """`method` is `linear`, `cubic` or a result of `filtered`."""
    for stretch in _stretches(x.dims(1, 3), size, alignment):
        x = method(stretch).forward(x, stretch.axis)
    return x


def resample_gradient(
    g: Tensor, old_size: Tensor, method: Method, alignment: Alignment = Alignment.HALF_PIXEL
) -> Tensor:
    for stretch in _stretches(old_size, g.dims(1, 3), alignment):
        g = method(stretch).backward(g, stretch.axis, stretch.old)
    return g


def linear(stretch: Stretch) -> Taps:
    before, after, fraction = stretch.neighbors()
    return Taps(stack([before, after], 1), stack([1 - fraction, fraction], 1))


def cubic(stretch: Stretch) -> Taps:
    """With half-pixel centers, pixels beyond the edge are left out. Otherwise the edge repeats."""
    is_half_pixel = stretch.alignment is Alignment.HALF_PIXEL
    centers = stretch.centers()[:, None]
    below = op.Floor(centers)
    offsets = constant([-1.0, 0.0, 1.0, 2.0])
    fraction = op.Round((centers - below) * _CUBIC_STEPS) / _CUBIC_STEPS
    distances = abs(fraction - offsets).astype(np.float64)
    pixels = stretch.clamp(below + offsets)
    if not is_half_pixel:
        return Taps(pixels, single(keys_cubic(distances, -0.75)))
    weights = single(keys_cubic(distances, -0.5))
    is_inside = single(pixels).eq(below + offsets)
    return Taps(pixels, _normalized(where(is_inside, weights, 0)))


def filtered(kernel: Filter, antialias: bool, scale: Tensor | None = None, shift: Tensor | None = None) -> Method:
    """The image is scaled, by default to the new size, and then shifted; each has an entry for height and width.

    With `antialias`, the filter widens by as much as the image shrinks. What comes from outside the image is 0.
    """

    def taps(stretch: Stretch) -> Taps:
        factor = single(stretch.new) / single(stretch.old) if scale is None else scale[stretch.axis - 1]
        step = 1 / checked(factor, factor > 0, "the scale must be positive")
        widening = op.Max(step, 1) if antialias else constant(1.0)
        points = (single(arange(stretch.new)) + 0.5) * step
        if shift is not None:
            points = points - step * shift[stretch.axis - 1]
        points = points[:, None]
        first = stretch.clamp(op.Ceil(points - kernel.radius * widening - 0.5))
        last = stretch.clamp(op.Floor(points + kernel.radius * widening - 0.5))
        pixels = first + arange((last - first).max() + 1)
        distances = abs((single(pixels) + 0.5 - points) * (1 / widening))
        counts = (pixels <= last) & (distances < kernel.radius) & (points >= 0) & (points <= single(stretch.old))
        return Taps(op.Min(pixels, last), _normalized(where(counts, kernel.weight(distances), 0)))

    return taps


def _overlaps(stretch: Stretch) -> Taps:
    """How much of each old pixel a new one covers."""
    counted = single(arange(stretch.new))[:, None]
    start = counted * stretch.step
    end = (counted + 1) * stretch.step
    first = op.Floor(start)
    widest = op.Max((op.Ceil(end) - first).max(), 1)
    pixels = first + single(arange(widest))
    overlap = op.Max(op.Min(pixels + 1, end) - op.Max(pixels, start), 0)
    overlap = where((pixels < start) & (pixels + 1 > end), stretch.step, overlap)  # end - start would be rounded
    overlap = where(stretch.step > 0, overlap, 1)  # aligned corners on a single pixel cover no area
    return Taps(stretch.clamp(op.Min(pixels, op.Ceil(end) - 1)), overlap)


def _stretches(old_size: Tensor, new_size: Tensor, alignment: Alignment) -> list[Stretch]:
    return [Stretch(i + 1, vector(old_size)[i], vector(new_size)[i], alignment) for i in (0, 1)]


def _may_hit_a_pixel(stretch: Stretch) -> bool:
    centers = stretch.centers().const
    return centers is None or bool(((centers < 0) | (centers % 1 == 0)).any())


def _repeats(pixels: Tensor, factor: int, alignment: Alignment) -> bool:
    """Whether these are the old pixels that the IR's Resize picks too."""
    if factor.bit_count() == 1 and alignment is not Alignment.CORNERS:
        return True  # powers of two involve no rounding
    if pixels.const is None:
        return False
    theirs = np.floor(np.arange(pixels.const.size, dtype=np.float32) / np.float32(factor))
    return bool((pixels.const == theirs).all())


def _whole_factors(x: Tensor, size: Tensor) -> Sequence[int] | None:
    """By how much the height and the width grow, if both are known whole numbers."""
    if size.items is None or size.items.size != 2:
        return None
    factors = []
    for new, old in zip(size.items.tolist(), x.shape[1:3]):
        factor = dims.quotient([new], [old]) if new else None
        if not isinstance(factor, int) or factor < 1:
            return None
        factors.append(factor)
    return factors


def _resize_op(x: Tensor, size: Tensor, **attributes: str) -> Tensor:
    factors = _whole_factors(x, size)
    x = channels_first(x)
    if factors:
        y = op.Resize(x, None, np.array([1, 1, *factors], np.float32), **attributes)
    else:
        y = op.Resize(x, None, None, vector(x.dims(0, 2), size.reshape(2)), **attributes)
    return channels_last(y)


def _add_at(x: Tensor, pixels: Tensor, axis: int, size: Tensor) -> Tensor:
    blank = full([x.dims(0, axis), size, x.dims(axis + 1)], 0, x.dtype)
    pixels = along_axis(pixels, x, axis).expand(x.dims())
    return op.ScatterElements(blank, pixels, x, axis=axis, reduction="add")


def _normalized(weights: Tensor) -> Tensor:
    total = weights.sum(1, keepdims=True)
    return where(abs(total) >= _NEGLIGIBLE, weights * (1 / total), 0)
