"""Color spaces and adjustments. The channels are on the last axis."""

import numpy as np

from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, concat, constant, op, where


@tf_rule("RGBToHSV")
def rgb_to_hsv(rgb: Tensor) -> Tensor:
    hue, spread, value = _polar(rgb)
    return concat([hue, where(value > 0, spread / value, 0), value], -1)


@tf_rule("HSVToRGB")
def hsv_to_rgb(hsv: Tensor) -> Tensor:
    hue, saturation, value = _channels(hsv)
    return (1 - saturation + saturation * _pure(hue)) * value


@tf_rule("AdjustHue")
def adjust_hue(rgb: Tensor, delta: Tensor) -> Tensor:
    hue, spread, value = _polar(rgb.astype(np.float32))
    turned = hue + delta
    return (value - spread * (1 - _pure(turned - op.Floor(turned)))).astype(rgb.dtype)


@tf_rule("AdjustSaturation")
def adjust_saturation(rgb: Tensor, scale: Tensor) -> Tensor:
    hue, spread, value = _polar(rgb.astype(np.float32))
    saturation = op.Clip(where(value > 0, spread / value, 0) * scale, 0, 1)
    return (value - saturation * value * (1 - _pure(hue))).astype(rgb.dtype)


@tf_rule("AdjustContrastv2")
def adjust_contrast(images: Tensor, factor: Tensor) -> Tensor:
    x = images.astype(np.float32)
    mean = x.mean([x.rank - 3, x.rank - 2], keepdims=True)
    return ((x - mean) * factor + mean).astype(images.dtype)


def _polar(rgb: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The hue, from 0 to 1; the largest channel less the smallest; and the largest."""
    red, green, blue = _channels(rgb)
    value = op.Max(red, green, blue)
    spread = value - op.Min(red, green, blue)
    sector = where(green.eq(value), (blue - red) / spread + 2, (red - green) / spread + 4)
    hue = where(spread > 0, where(red.eq(value), (green - blue) / spread, sector), 0) / 6
    return where(hue < 0, hue + 1, hue), spread, value


def _pure(hue: Tensor) -> Tensor:
    """The red, green and blue of a hue at full saturation and value."""
    distances = abs(hue * 6 - constant([3, 2, 4], hue.dtype))
    return op.Clip(distances * constant([1, -1, -1], hue.dtype) + constant([-1, 2, 2], hue.dtype), 0, 1)


def _channels(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return op.Split(x, [1, 1, 1], axis=-1, outputs=3)
