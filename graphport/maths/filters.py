"""Interpolation filters: how much a sample counts at some distance, in pixels, from the point that is wanted."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from graphport.ir import Tensor, op, where


@dataclass(frozen=True)
class Filter:
    radius: float
    weight: Callable[[Tensor], Tensor]  # at a distance within the radius


def keys_cubic(distance: Tensor, a: float = -0.5) -> Tensor:
    """The cubic convolution kernel, whose slope at a distance of 1 is `a`. It holds up to a distance of 2."""
    is_near = distance < 1
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return where(is_near, near, far)


def _mitchell_cubic(distance: Tensor) -> Tensor:
    near = (7 / 6 * distance - 2) * distance * distance + 8 / 9
    far = ((-7 / 18 * distance + 2) * distance - 10 / 3) * distance + 16 / 9
    return where(distance < 1, near, far)


def lanczos(radius: float) -> Filter:
    def weight(distance: Tensor) -> Tensor:
        angle = math.pi * distance
        return where(distance <= 1e-3, 1, radius * op.Sin(angle) * op.Sin(angle / radius) / (angle * angle))

    return Filter(radius, weight)


BOX = Filter(1, lambda distance: (1 - op.Sign(distance - 0.5)) / 2)
GAUSSIAN = Filter(1.5, lambda distance: op.Exp(-2 * distance * distance))
KEYS_CUBIC = Filter(2, keys_cubic)
MITCHELL_CUBIC = Filter(2, _mitchell_cubic)
TRIANGLE = Filter(1, lambda distance: 1 - distance)
