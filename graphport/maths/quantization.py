"""Quantization by a range of real values, both simulated in floats and real.

The order of the arithmetic matters, since it decides which way ties fall. Bounds broadcast against the tensor.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from graphport.errors import InvalidModel
from graphport.ir import Tensor, op, own_op, where
from graphport.maths.elementary import round_half_away

Rounding = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Levels:
    """The integers that quantized values may be. `narrow` leaves out the lowest."""

    first: int
    last: int

    @classmethod
    def of_bits(cls, bits: int, signed: bool, narrow: bool = False) -> Levels:
        lowest = -(2 ** (bits - 1)) if signed else 0
        return cls(lowest + narrow, lowest + 2**bits - 1)

    @classmethod
    def of_type(cls, dtype: np.dtype, narrow: bool = False) -> Levels:
        return cls.of_bits(8 * dtype.itemsize, dtype.kind == "i", narrow)

    @property
    def steps(self) -> int:
        return self.last - self.first


@dataclass(frozen=True)
class Grid:
    """Evenly spaced values from about `least` to `most`, shifted so that 0 is one of them."""

    least: Tensor
    most: Tensor
    step: Tensor
    inverse_step: Tensor

    @classmethod
    def nudged(cls, least: Tensor, most: Tensor, bits: int, narrow: bool) -> Grid:
        if not 2 <= bits <= 16:
            raise InvalidModel(f"its num_bits must be from 2 to 16, not {bits}")
        levels = Levels.of_bits(bits, signed=False, narrow=narrow)
        step = (most - least) / levels.steps
        zero = round_half_away(op.Min(op.Max(levels.first - least / step, levels.first), levels.last))
        return cls((levels.first - zero) * step, (levels.last - zero) * step, step, levels.steps / (most - least))

    def snap(self, x: Tensor) -> Tensor:
        zero = round_half_up(-self.least * self.inverse_step)
        shifted = _clamped(x, self.least, self.most) - self.least
        return floor_through(shifted * self.inverse_step - zero + 0.5) * self.step


def round_half_up(x: Tensor) -> Tensor:
    return op.Floor(x + 0.5)


@own_op()
def floor_through(x: Tensor) -> Tensor:
    """x rounded down, with the gradient of x itself."""
    return op.Floor(x)


@own_op()
def fake_quant(x: Tensor, least: Tensor, most: Tensor, *, bits: int = 8, narrow: bool = False) -> Tensor:
    """x at the nearest of evenly spaced values from about least to most. Gradients pass as if it only clamped x."""
    snapped = Grid.nudged(least, most, bits, narrow).snap(x)
    return where(_is_unset(least, most), 0, snapped)


def fake_quant_gradients(
    g: Tensor, x: Tensor, least: Tensor, most: Tensor, bits: int, narrow: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The straight-through estimate: the gradients of clamping x, as if there were no rounding."""
    grid = Grid.nudged(least, most, bits, narrow)
    is_unset = _is_unset(least, most)
    is_within = is_unset | ((x >= grid.least) & (x <= grid.most))
    is_below = ~is_unset & (x < grid.least)
    is_above = ~is_unset & (x > grid.most)
    dx = g * is_within.astype(g.dtype)
    dleast = g * is_below.astype(g.dtype)
    dmost = g * is_above.astype(g.dtype)
    return dx, dleast.sum_like(least), dmost.sum_like(most)


def fake_quant_symmetric(
    x: Tensor, least: Tensor, most: Tensor, levels: Levels, rounding: Rounding, clamp: bool
) -> Tensor:
    """x at a multiple of the finest step with which the levels span both bounds."""
    scale, least_decides = symmetric_scale(least, most, levels)
    step = where(least_decides, least / levels.first, most / levels.last)
    if clamp:
        low = where(least_decides, least, levels.first * step)
        high = where(least_decides, levels.last * step, most)
        x = _clamped(x, low, high)
    return rounding(x * scale) * step


def symmetric_scale(least: Tensor, most: Tensor, levels: Levels) -> tuple[Tensor, Tensor]:
    """The largest factor that keeps both bounds within the levels, and whether the lower one decides it."""
    unlimited = float(ml_dtypes.finfo(least.dtype).max)
    by_least = where(levels.first * least > 0, levels.first / least, unlimited)
    by_most = where(levels.last * most > 0, levels.last / most, unlimited)
    return op.Min(by_least, by_most), by_least < by_most


def saturate(whole: Tensor, dtype: np.dtype) -> Tensor:
    """Whole numbers as integers of this type, or as its limits."""
    levels = Levels.of_type(dtype)
    return op.Clip(whole.astype(np.int64), levels.first, levels.last).astype(dtype)


def _is_unset(least: Tensor, most: Tensor) -> Tensor:
    """A range from 0 to 0 is one that training has yet to set."""
    return least.eq(0) & most.eq(0)


def _clamped(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return op.Max(op.Min(x, high), low)
