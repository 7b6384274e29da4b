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
    hue, chroma, value = _hue_chroma_value(rgb)
    turned = hue + delta
    return value - chroma * (1 - _pure(turned - op.Floor(turned)))


def adjust_saturation(rgb: Tensor, scale: Tensor) -> Tensor:
    hue, chroma, value = _hue_chroma_value(rgb)
    saturation = op.Clip(_saturation(chroma, value) * scale, 0, 1)
    return value - saturation * value * (1 - _pure(hue))


def adjust_contrast(images: Tensor, factor: Tensor) -> Tensor:
    """Scale the distances from each channel's mean over an image."""
    mean = images.mean([images.rank - 3, images.rank - 2], keepdims=True)
    return (images - mean) * factor + mean


def _hue_chroma_value(rgb: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The value is the largest channel, and the chroma is that less the smallest."""
    red, green, blue = _channels(rgb)
    value = op.Max(red, green, blue)
    chroma = value - op.Min(red, green, blue)
    return _hue(red, green, blue, value, chroma), chroma, value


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


def _channels(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return op.Split(x, [1, 1, 1], axis=-1, outputs=3)
