"""Color spaces and adjustments. The channels are on the last axis, and a hue runs from 0 to 1."""

from __future__ import annotations

from graphport.ir import Tensor, concat, constant, op, where


def rgb_to_hsv(rgb: Tensor) -> Tensor:
    """A NaN channel hides those before it from the search for the largest and the smallest."""
    red, green, blue = _channels(rgb)
    value = _larger(_larger(red, green), blue)
    chroma = value + _larger(_larger(-red, -green), -blue)
    hue = _hue(red, green, blue, value, chroma)
    return concat([hue, _saturation(chroma, value), value], -1)


def hsv_to_rgb(hsv: Tensor) -> Tensor:
    hue, saturation, value = _channels(hsv)
    return (1 - saturation + saturation * _pure(hue)) * value


def adjust_hue(rgb: Tensor, delta: Tensor) -> Tensor:
    """A pixel without a hue, as one with a NaN is, becomes its largest channel, its smallest, and NaN."""
    red, green, blue = _channels(rgb)
    # The channels are ordered by comparisons, each of which a NaN fails.
    is_greener = red < green
    high = where(is_greener, green, red)
    low = where(is_greener, red, green)
    largest = where(blue > high, blue, high)
    smallest = where(blue < low, blue, low)
    chroma = largest - smallest
    turned = _hue(red, green, blue, largest, chroma) + delta
    adjusted = largest - chroma * (1 - _pure(turned - op.Floor(turned)))
    has_no_hue = op.IsNaN(red + green + blue) & ~chroma.eq(0)
    return where(has_no_hue, concat([largest, smallest, red + green + blue], -1), adjusted)


def adjust_saturation(rgb: Tensor, scale: Tensor) -> Tensor:
    """A NaN in green or blue makes a pixel gray, at the level that its smallest channel would get."""
    red, green, blue = _channels(rgb)
    value = _larger(_larger(blue, green), red)
    chroma = value + _larger(_larger(-blue, -green), -red)
    saturation = op.Clip(_saturation(chroma, value) * scale, 0, 1)
    pure = where(op.IsNaN(green + blue), 0, _pure(_hue(red, green, blue, value, chroma)))
    return value - saturation * value * (1 - pure)


def adjust_contrast(images: Tensor, factor: Tensor) -> Tensor:
    """Scale the distances from each channel's mean over an image."""
    mean = images.mean([images.rank - 3, images.rank - 2], keepdims=True)
    return (images - mean) * factor + mean


def _hue(red: Tensor, green: Tensor, blue: Tensor, value: Tensor, chroma: Tensor) -> Tensor:
    unless_red = where(green.eq(value), (blue - red) / chroma + 2, (red - green) / chroma + 4)
    hue = where(chroma > 0, where(red.eq(value), (green - blue) / chroma, unless_red), 0) / 6
    return where(hue < 0, hue + 1, hue)


def _larger(a: Tensor, b: Tensor) -> Tensor:
    return where(a > b, a, b)


def _saturation(chroma: Tensor, value: Tensor) -> Tensor:
    return where(value > 0, chroma / value, 0)


def _pure(hue: Tensor) -> Tensor:
    """The red, green and blue of a hue at full saturation and value."""
    distances = abs(hue * 6 - constant([3, 2, 4], hue.dtype))
    return op.Clip(distances * constant([1, -1, -1], hue.dtype) + constant([-1, 2, 2], hue.dtype), 0, 1)


def _channels(x: Tensor) -> tuple[Tensor, ...]:
    return op.Split(x, [1, 1, 1], axis=-1, outputs=3)
