"""int8 products whose inputs get their ranges as the model runs. Other weights are only stored in 8 bits."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphport import progress
from graphport.compression.calibration import Spread, calibrate
from graphport.compression.examples import Examples
from graphport.compression.layers import find_layers
from graphport.compression.method import Method
from graphport.compression.products import IntegerLayer, integer_layer, outliers_of, outlying_channels, readers_of
from graphport.compression.ranges import Range
from graphport.compression.stored import large_weights, round_stored, store
from graphport.ir import Array, Graph, Tensor, op
from graphport.ir.rewrite import inputs_of, rewrite

_SMOOTHING = 0.5
_MOST_GAIN = 8


@dataclass(frozen=True)
class _Input:
    """What happens to a tensor on its way into integer products."""

    outliers: Array
    gains: Array | None  # the outliers have to be masked out, and that multiplication may as well even the rest out

    @classmethod
    def suited_to(cls, spread: Spread) -> _Input:
        outliers = outliers_of(spread)
        if not outliers.size:
            return cls(outliers, None)
        fullness = spread.reach / max(spread.without(outliers).reach.max(), 1e-30)
        return cls(outliers, np.clip(fullness, 1 / _MOST_GAIN, 1) ** np.float32(-_SMOOTHING))

    def expected_range(self, spread: Spread) -> Range:
        rest = spread.without(self.outliers)
        gains = 1 if self.gains is None else self.gains
        return Range(float((rest.low * gains).min()), float((rest.high * gains).max()))

    def quantized(self, x: Tensor) -> Sequence[Tensor]:
        if self.gains is not None:
            mask = self.gains.astype(np.float32)
            mask[self.outliers] = 0
            x = x * mask
        return op.DynamicQuantizeLinear(x)


class Dynamic(Method):
    def __init__(self, graph: Graph, examples: Examples) -> None:
        super().__init__(graph, examples)
        large = set(large_weights(graph))
        # onnxruntime's ConvInteger is slower than its Conv.
        layers = [layer for layer in find_layers(graph) if not layer.is_conv and layer.operand(1) in large]
        calibration = calibrate(graph, examples.fitting, dict.fromkeys(readers_of(layers), -1), layers)
        self._inputs = {name: _Input.suited_to(spread) for name, spread in calibration.spreads.items()}
        self._layers: dict[str, IntegerLayer] = {}
        for layer in progress.track(layers, "Rounding"):
            given = self._inputs[layer.input]
            expected = given.expected_range(calibration.spreads[layer.input])
            self._layers[layer.name] = integer_layer(layer, calibration, expected, given.outliers, given.gains)
        self._stored = round_stored(graph, taken={layer.operand(1) for layer in layers})
        self.parts = {name: each.part for name, each in (self._layers | self._stored).items()}

    def exact_by_default(self) -> list[str]:
        return self.most_harmful()

    def build(self, exact: Collection[str]) -> Graph:
        graph = self.graph.copy()
        quantized: dict[str, Sequence[Tensor]] = {}
        outlying: dict[str, Tensor] = {}

        def rule(node: ir.Node) -> Tensor | None:
            integer = self._layers.get(str(node.outputs[0].name))
            if integer is None or integer.layer.name in exact:
                return None
            x = inputs_of(node)[0]
            source = integer.layer.input
            if source not in quantized:
                quantized[source] = self._inputs[source].quantized(x)
                outlying[source] = outlying_channels(x, integer.outliers)
            return _product(integer, quantized[source], outlying[source])

        rewrite(graph, rule)
        store(graph, {name: stored for name, stored in self._stored.items() if name not in exact})
        return graph


def _product(integer: IntegerLayer, quantized: Sequence[Tensor], outlying: Tensor) -> Tensor:
    """In the form that onnxruntime fuses."""
    levels, scale, zero = quantized
    sums = op.MatMulInteger(levels, integer.weight("levels", integer.rounded.levels[0]), zero)
    y = sums.astype(np.float32) * (scale * integer.weight("scales", integer.scales))
    if integer.bias is not None:
        y = y + integer.weight("bias", integer.bias)
    return integer.plus_outliers(y, outlying) if integer.outliers.size else y
