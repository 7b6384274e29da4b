"""Quantization, real and simulated. The arithmetic is in TensorFlow's order, since it decides which way ties fall."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from graphport.errors import InvalidModel
from graphport.importer.tensorflow.registry import Static, tf_rule
from graphport.ir import Tensor, constant, op, where, zeros_like
from graphport.maths.elementary import round_half_away


@dataclass(frozen=True)
class Grid:
    """Evenly spaced levels from about `least` to `most`, shifted so that 0 is one of them."""

    least: Tensor
    most: Tensor
    step: Tensor
    inverse: Tensor

    @classmethod
    def nudged(cls, least: Tensor, most: Tensor, bits: int, narrow: bool) -> "Grid":
        if not 2 <= bits <= 16:
            raise InvalidModel(f"its num_bits must be from 2 to 16, not {bits}")
        first = int(narrow)
        last = 2**bits - 1
        step = (most - least) / (last - first)
        zero = round_half_away(op.Min(op.Max(first - least / step, first), last))
        return cls((first - zero) * step, (last - zero) * step, step, (last - first) / (most - least))

    def snap(self, x: Tensor) -> Tensor:
        zero = op.Floor(-self.least * self.inverse + 0.5)
        shifted = op.Max(op.Min(x, self.most), self.least) - self.least
        return op.Floor(shifted * self.inverse - zero + 0.5) * self.step


@tf_rule("FakeQuantWithMinMaxArgs")
def fake_quant_args(x: Tensor, *, min: float, max: float, num_bits: int, narrow_range: bool) -> Tensor:
    return Grid.nudged(constant(min), constant(max), num_bits, narrow_range).snap(x)


@tf_rule("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quant(x: Tensor, least: Tensor, most: Tensor, *, num_bits: int, narrow_range: bool) -> Tensor:
    return where(least.eq(0) & most.eq(0), 0, Grid.nudged(least, most, num_bits, narrow_range).snap(x))


@tf_rule("FakeQuantWithMinMaxArgsGradient")
def fake_quant_args_grad(g: Tensor, x: Tensor, *, min: float, max: float, num_bits: int, narrow_range: bool) -> Tensor:
    return fake_quant_grad(g, x, constant(min), constant(max), num_bits=num_bits, narrow_range=narrow_range)[0]


@tf_rule("FakeQuantWithMinMaxVarsGradient", "FakeQuantWithMinMaxVarsPerChannelGradient")
def fake_quant_grad(
    g: Tensor, x: Tensor, least: Tensor, most: Tensor, *, num_bits: int, narrow_range: bool
) -> tuple[Tensor, Tensor, Tensor]:
    grid = Grid.nudged(least, most, num_bits, narrow_range)
    is_off = least.eq(0) & most.eq(0)
    masks = is_off | ((x >= grid.least) & (x <= grid.most)), ~is_off & (x < grid.least), ~is_off & (x > grid.most)
    within, below, above = (g * mask.astype(g.dtype) for mask in masks)
    return within, below.sum_like(least), above.sum_like(most)


@tf_rule("QuantizeAndDequantize")
def round_trip_v1(
    x: Tensor, *, input_min: float, input_max: float, signed_input: bool, num_bits: int, range_given: bool
) -> Tensor:
    bounds = constant(input_min, x.dtype), constant(input_max, x.dtype)
    return round_trip(x, *bounds, signed_input=signed_input, num_bits=num_bits, range_given=range_given)


@tf_rule("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV3", "QuantizeAndDequantizeV4")
def round_trip(
    x: Tensor,
    least: Tensor,
    most: Tensor,
    bits: Static[int] = 0,
    *,
    signed_input: bool,
    range_given: bool,
    num_bits: int = 0,
    round_mode: str = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
) -> Tensor:
    bits = bits or num_bits
    if not 0 < bits < 63:
        raise InvalidModel(f"its num_bits must be from 1 to 62, not {bits}")
    if range_given:
        least = _along(least, x, axis)
        most = _along(most, x, axis)
    else:
        others = [other for other in range(x.rank) if other != axis]
        least = x.min(others, keepdims=True)
        most = x.max(others, keepdims=True)
    first, last = (narrow_range - 2 ** (bits - 1), 2 ** (bits - 1) - 1) if signed_input else (0, 2**bits - 1)
    scale, by_least = _symmetric_scale(least, most, first, last)
    step = where(by_least, least / first, most / last)
    if range_given:
        x = op.Max(op.Min(x, where(by_least, last * step, most)), where(by_least, least, first * step))
    return (op.Round(x * scale) if round_mode == "HALF_TO_EVEN" else op.Floor(x * scale + 0.5)) * step


@tf_rule("QuantizeAndDequantizeV4Grad")
def round_trip_grad(g: Tensor, x: Tensor, least: Tensor, most: Tensor, *, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    within = (x >= _along(least, x, axis)) & (x <= _along(most, x, axis))
    return g * within.astype(g.dtype), zeros_like(least), zeros_like(most)


@tf_rule("QuantizeV2")
def quantize(
    x: Tensor,
    least: Tensor,
    most: Tensor,
    *,
    T: np.dtype[Any],
    mode: str,
    round_mode: str,
    narrow_range: bool,
    axis: int,
    ensure_minimum_range: float,
) -> tuple[Tensor, Tensor, Tensor]:
    first = np.iinfo(T).min
    last = np.iinfo(T).max
    width = op.Max(abs(least), abs(most), 1) * ensure_minimum_range
    least = op.Min(least, 0)
    most = op.Max(most, least + width, 0)
    if mode == "SCALED":
        scale = _symmetric_scale(least, most, first + narrow_range, last)[0]
        least = (first + narrow_range) / scale
        most = last / scale
    else:
        scale = (last - first) / (most - least)
    low, high, scale = (_along(bound, x, axis) for bound in (least, most, scale))
    if mode == "MIN_FIRST":
        levels = round_half_away(x * scale) - (round_half_away(low * scale) - first)
    else:
        x = op.Max(op.Min(x, high), low)
        levels = x * scale if mode == "SCALED" else (x - low) * scale + first
        levels = op.Round(levels) if round_mode == "HALF_TO_EVEN" else round_half_away(levels)
    return op.Clip(levels.astype(np.int64), first, last).astype(T), least, most


@tf_rule("Dequantize")
def dequantize(
    x: Tensor, least: Tensor, most: Tensor, *, mode: str, narrow_range: bool, axis: int, dtype: np.dtype[Any]
) -> Tensor:
    first = np.iinfo(x.dtype).min
    last = np.iinfo(x.dtype).max
    least = _along(least, x, axis)
    most = _along(most, x, axis)
    levels = x.astype(np.float32)
    if mode == "SCALED":
        return (levels * (op.Max(least / (first + narrow_range), most / last) if first else most / last)).astype(dtype)
    step = (most - least) / (last - first)
    if mode == "MIN_FIRST":
        least = where(step.eq(0), least, round_half_away(least / step) * step)
    return ((levels - first) * step + least).astype(dtype)


def _symmetric_scale(least: Tensor, most: Tensor, first: int, last: int) -> tuple[Tensor, Tensor]:
    """The largest factor that keeps both bounds within the levels, and whether the lower one decides it."""
    unlimited = float(ml_dtypes.finfo(least.dtype).max)
    low, high = (where(level * bound > 0, level / bound, unlimited) for level, bound in ((first, least), (last, most)))
    return op.Min(low, high), low < high


def _along(bound: Tensor, x: Tensor, axis: int) -> Tensor:
    """A bound for the whole tensor if `axis` is -1, else one for each slice."""
    return bound.reshape(()) if axis == -1 else bound.reshape(-1, [1] * (x.rank - 1 - axis))
