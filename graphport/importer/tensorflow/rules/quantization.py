"""Quantization, real and simulated. The arithmetic is in TensorFlow's order, since it decides which way ties fall."""

import numpy as np

from graphport.errors import InvalidModel
from graphport.importer.tensorflow.registry import Static, tf_rule
from graphport.ir import Tensor, constant, op, where, zeros_like
from graphport.maths import quantization
from graphport.maths.checks import checked
from graphport.maths.elementary import round_half_away
from graphport.maths.quantization import Levels, round_half_up
from graphport.schemas.gradients import straight_through
from graphport.schemas.nd4j import stop_gradient

_ROUNDINGS: dict[str, quantization.Rounding] = {
    "HALF_TO_EVEN": op.Round,
    "HALF_UP": round_half_up,
    "HALF_AWAY_FROM_ZERO": round_half_away,
}


@tf_rule("FakeQuantWithMinMaxArgs")
def fake_quant_args(x: Tensor, *, min: float, max: float, num_bits: int, narrow_range: bool) -> Tensor:
    return fake_quant(x, constant(min), constant(max), num_bits=num_bits, narrow_range=narrow_range)


@tf_rule("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quant(x: Tensor, least: Tensor, most: Tensor, *, num_bits: int, narrow_range: bool) -> Tensor:
    return quantization.fake_quant(x, least, most, bits=num_bits, narrow=narrow_range)


@tf_rule("FakeQuantWithMinMaxArgsGradient")
def fake_quant_args_grad(g: Tensor, x: Tensor, *, min: float, max: float, num_bits: int, narrow_range: bool) -> Tensor:
    return quantization.fake_quant_gradients(g, x, constant(min), constant(max), num_bits, narrow_range)[0]


@tf_rule("FakeQuantWithMinMaxVarsGradient", "FakeQuantWithMinMaxVarsPerChannelGradient")
def fake_quant_grad(
    g: Tensor, x: Tensor, least: Tensor, most: Tensor, *, num_bits: int, narrow_range: bool
) -> tuple[Tensor, Tensor, Tensor]:
    return quantization.fake_quant_gradients(g, x, least, most, num_bits, narrow_range)


@tf_rule("QuantizeAndDequantize")
def round_trip_v1(
    x: Tensor, *, input_min: float, input_max: float, signed_input: bool, num_bits: int, range_given: bool
) -> Tensor:
    least = constant(input_min, x.dtype)
    most = constant(input_max, x.dtype)
    return round_trip(x, least, most, signed_input=signed_input, num_bits=num_bits, range_given=range_given)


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
    op_name: str = "",
) -> Tensor:
    bits = bits or num_bits
    if not 0 < bits < 63:
        raise InvalidModel(f"its num_bits must be from 1 to 62, not {bits}")
    passing = x  # what the gradient goes to
    if op_name.endswith("V4"):
        passing = where(_is_within(x, least, most, axis), x, stop_gradient(x))
    if range_given:
        least = _along(_ordered(least, most), x, axis)
        most = _along(most, x, axis)
    else:
        others = [other for other in range(x.rank) if other != axis]
        least = x.min(others, keepdims=True)
        most = x.max(others, keepdims=True)
    levels = Levels.of_bits(bits, signed_input, narrow=narrow_range and signed_input)
    y = quantization.fake_quant_symmetric(x, least, most, levels, _ROUNDINGS[round_mode], clamp=range_given)
    return straight_through(y, passing)


@tf_rule("QuantizeAndDequantizeV4Grad")
def round_trip_grad(g: Tensor, x: Tensor, least: Tensor, most: Tensor, *, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    return g * _is_within(x, least, most, axis).astype(g.dtype), zeros_like(least), zeros_like(most)


@tf_rule("QuantizeV2")
def quantize(
    x: Tensor,
    least: Tensor,
    most: Tensor,
    *,
    T: np.dtype,
    mode: str,
    round_mode: str,
    narrow_range: bool,
    axis: int,
    ensure_minimum_range: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The levels, and the range that they stand for, which is widened to hold 0."""
    least_width = op.Max(abs(least), abs(most), 1) * ensure_minimum_range
    least = op.Min(_ordered(least, most), 0)
    most = op.Max(most, least + least_width, 0)
    levels = Levels.of_type(T, narrow=narrow_range and mode == "SCALED")
    if mode == "SCALED":
        scale, _ = quantization.symmetric_scale(least, most, levels)
        least = levels.first / scale
        most = levels.last / scale
    else:
        scale = levels.steps / (most - least)
    low = _along(least, x, axis)
    high = _along(most, x, axis)
    scale = _along(scale, x, axis)
    if mode == "MIN_FIRST":
        whole = round_half_away(x * scale) - (round_half_away(low * scale) - levels.first)
    else:
        x = op.Max(op.Min(x, high), low)
        exact = x * scale if mode == "SCALED" else (x - low) * scale + levels.first
        whole = _ROUNDINGS[round_mode](exact)
    return quantization.saturate(whole, T), least, most


@tf_rule("Dequantize")
def dequantize(
    x: Tensor, least: Tensor, most: Tensor, *, mode: str, narrow_range: bool, axis: int, dtype: np.dtype
) -> Tensor:
    levels = Levels.of_type(x.dtype)
    least = _along(least, x, axis)
    most = _along(most, x, axis)
    whole = x.astype(np.float32)
    if mode == "SCALED":
        step = most / levels.last
        if levels.first:
            step = op.Max(least / (levels.first + narrow_range), step)
        return (whole * step).astype(dtype)
    step = (most - least) / levels.steps
    if mode == "MIN_FIRST":
        least = where(step.eq(0), least, round_half_away(least / step) * step)
    return ((whole - levels.first) * step + least).astype(dtype)


def _ordered(least: Tensor, most: Tensor) -> Tensor:
    return checked(least, ~(least > most), "the range must not end before it begins")


def _is_within(x: Tensor, least: Tensor, most: Tensor, axis: int) -> Tensor:
    return (x >= _along(least, x, axis)) & (x <= _along(most, x, axis))


def _along(bound: Tensor, x: Tensor, axis: int) -> Tensor:
    """A bound for the whole tensor if `axis` is -1, else one for each slice."""
    return bound.reshape(()) if axis == -1 else bound.reshape(-1, [1] * (x.rank - 1 - axis))
