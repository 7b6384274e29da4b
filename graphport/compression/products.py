"""Layers whose weights are 8-bit integers, and what is done to their inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphport.compression.calibration import Calibration, Spread
from graphport.compression.layers import Layer
from graphport.compression.method import Part
from graphport.compression.ranges import Range
from graphport.compression.rounding import Rounded, round_weights, symmetric_grid
from graphport.ir import Array, Tensor, op
from graphport.ir.builder import frozen_weight
from graphport.passes.legalize.repairs.quantized import SAFE_WEIGHT

_OUTLIERS = 16  # one vector of AVX-512
_FEWEST_CHANNELS = 16 * _OUTLIERS  # below this, the outliers' product would be much of the work
_LEAST_NARROWING = 1.3  # of the range, for that product to be worth its time
_FEW_CHANNELS = 8
_LARGEST_BIAS = 2**30  # steps, so that the sums fit in int32 beside it


def readers_of(layers: Sequence[Layer]) -> dict[str, list[Layer]]:
    readers = defaultdict(list)
    for layer in layers:
        readers[layer.input].append(layer)
    return readers


def outliers_of(spread: Spread) -> Array:
    """A transformer's activations have a few channels that are far larger than the rest, and would set the step.

    Those go through a thin float32 product of their own, beside the integer one.
    """
    outliers = np.sort(np.argsort(-spread.reach, kind="stable")[:_OUTLIERS])
    if len(spread.reach) >= _FEWEST_CHANNELS:
        rest = spread.without(outliers).extent
        if spread.extent.high - spread.extent.low > _LEAST_NARROWING * (rest.high - rest.low):
            return outliers
    return outliers[:0]


@dataclass(frozen=True)
class IntegerLayer:
    layer: Layer
    rounded: Rounded
    outliers: Array  # input channels, whose integer weights are 0
    part: Part

    @property
    def scales(self) -> Array:
        return self.rounded.grid.scale.ravel()

    @property
    def bias(self) -> Array | None:
        return None if self.layer.bias is None else self.layer.bias + self.rounded.shift

    def weight(self, role: str, numbers: Array) -> Tensor:
        return frozen_weight(f"{self.layer.operand(1).name}/{role}", numbers)

    def plus_outliers(self, y: Tensor, outlying: Tensor) -> Tensor:
        """`outlying` is those channels of the input."""
        return y + outlying @ self.weight("outliers", self.layer.matrices()[0, self.outliers])


def integer_layer(
    layer: Layer, calibration: Calibration, input_range: Range, outliers: Array, gains: Array | None = None
) -> IntegerLayer:
    """The input is multiplied by `gains`, if there are any, before it is quantized to `input_range`."""
    matrices = layer.matrices().copy() if gains is None else layer.matrices() / gains[:, None]
    gains = np.ones(matrices.shape[1], np.float32) if gains is None else gains.copy()
    matrices[:, outliers] = 0
    gains[outliers] = 0

    largest = 127 if layer.is_depthwise else SAFE_WEIGHT
    bias = np.zeros(1) if layer.bias is None else layer.bias.reshape(layer.groups, 1, -1)
    grid = symmetric_grid(matrices, largest, least_scale=np.abs(bias) / input_range.scale / _LARGEST_BIAS)
    rounded = round_weights(matrices, grid, calibration.moments[layer.name], gains, layer.bias is not None)

    spread = calibration.spreads[layer.input]
    input_noise = input_range.noise * float(np.square(matrices).sum(1).mean())
    strides = np.prod(layer.node.attributes.get_ints("strides", [1]))
    work = layer.weight.size * spread.size / len(spread.reach) / strides
    if layer.is_conv and len(spread.reach) < _FEW_CHANNELS:
        work /= 4  # integers speed a network's first convolution up much less
    return IntegerLayer(layer, rounded, outliers, Part(rounded.error + input_noise, layer.weight.size, float(work)))


def outlying_channels(x: Tensor, outliers: Array) -> Tensor:
    return op.Gather(x, outliers, axis=-1)
