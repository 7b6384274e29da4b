"""int8 layers whose inputs get their ranges from examples, as QuantizeLinear and DequantizeLinear around float ops."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from graphport import progress
from graphport.compression.calibration import Spread, calibrate
from graphport.compression.equalization import equalize
from graphport.compression.examples import Examples
from graphport.compression.layers import Layer, find_layers
from graphport.compression.method import Method
from graphport.compression.products import IntegerLayer, integer_layer, outliers_of, outlying_channels
from graphport.compression.ranges import Range, best_range
from graphport.compression.regions import MOVING, Regions, data_inputs, find_regions, limits_of, swish_of
from graphport.compression.stored import round_stored, store
from graphport.ir import Array, Graph, Tensor, op, values
from graphport.ir.rewrite import inputs_of, repeat, rewrite

_COARSEST_SWISH = 0.2  # a step
_SHORTEST_RUN = 4
_FEW_WEIGHTS = 0.003  # as a share


class Static(Method):
    def __init__(self, graph: Graph, examples: Examples) -> None:
        graph = graph.copy()
        equalize(graph, examples.fitting)
        super().__init__(graph, examples)
        layers = [layer for layer in find_layers(graph) if not _is_gate(layer)]
        widest = find_regions(graph, layers)
        tensors = widest.entering | widest.held
        channel_axes = dict.fromkeys(tensors, 1) | {layer.input: layer.channel_axis for layer in layers}
        calibration = calibrate(graph, examples.fitting, channel_axes, layers)

        self._ranges: dict[str, Range] = {}
        for name, value in tensors.items():
            self._ranges[name] = self._inherited_range(value, widest) or _fitted(calibration.spreads[name], value)
        layers = [layer for layer in layers if not self._blurs_a_swish(layer)]
        self._layers: dict[str, IntegerLayer] = {}
        self._input_ranges: dict[str, Range] = {}  # by layer
        for layer in progress.track(layers, "Rounding"):
            outliers = self._choose_input_range(layer, calibration.spreads[layer.input], widest)
            self._layers[layer.name] = integer_layer(layer, calibration, self._input_ranges[layer.name], outliers)
        self._stored = round_stored(graph, taken={layer.operand(1) for layer in layers})

        self.parts = {name: each.part for name, each in (self._layers | self._stored).items()}
        for name, held in widest.results.items():
            if name in self.parts:
                part = self.parts[name]
                self.parts[name] = dataclasses.replace(part, noise=part.noise + self._ranges[held].noise)

    def exact_by_default(self) -> list[str]:
        """A few integer convolutions between float ones would spend more on changing layouts than they save."""
        exact = self.most_harmful()
        convolutions = [name for name, integer in self._layers.items() if integer.layer.is_conv]
        places = [index for index, name in enumerate(convolutions) if name in exact]
        for before, after in itertools.pairwise(places):
            between = convolutions[before + 1 : after]
            if len(between) <= _SHORTEST_RUN and sum(self.shares[name][0] for name in between) < _FEW_WEIGHTS:
                exact += between
        return exact

    def build(self, exact: Collection[str]) -> Graph:
        layers = {name: integer for name, integer in self._layers.items() if name not in exact}
        regions = find_regions(self.graph, [integer.layer for integer in layers.values()])
        graph = self.graph.copy()
        rewrite(graph, _Writer(regions, layers, self._ranges, self._input_ranges))
        store(graph, {name: stored for name, stored in self._stored.items() if name not in exact})
        return graph

    def _blurs_a_swish(self, layer: Layer) -> bool:
        """Most of a swish's results lie in its dip to -0.28. A coarse step shifts them all, and the errors add up."""
        if not layer.is_conv or swish_of(layer.node.outputs[0]) is None:
            return False
        return bool(self._ranges[layer.name].scale > _COARSEST_SWISH)

    def _inherited_range(self, value: ir.Value, regions: Regions) -> Range | None:
        node = value.producer()
        if node is None or node.op_type not in MOVING or value.name not in regions.held:
            return None
        return self._ranges[str(data_inputs(node)[0].name)]

    def _choose_input_range(self, layer: Layer, spread: Spread, regions: Regions) -> Array:
        """Returns the channels that the range leaves out."""
        if layer.is_conv or layer.input in regions.held:
            self._input_ranges[layer.name] = self._ranges[layer.input]
            return np.zeros(0, np.int64)
        outliers = outliers_of(spread)
        self._input_ranges[layer.name] = _fitted(spread.without(outliers), layer.operand(0))
        return outliers


def _is_gate(layer: Layer) -> bool:
    """A convolution of one pixel, as in squeeze-and-excite, does too little work to gain from integers."""
    shape = values.shape_of(layer.operand(0))
    return layer.is_conv and shape is not None and set(shape[2:]) == {1}


def _fitted(spread: Spread, value: ir.Value) -> Range:
    return best_range(spread.samples, spread.extent, limits_of(value), spread.volatility)


class _Writer:
    """A rule that puts the quantizing and dequantizing nodes in."""

    def __init__(
        self, regions: Regions, layers: dict[str, IntegerLayer], ranges: dict[str, Range], inputs: dict[str, Range]
    ) -> None:
        self._regions = regions
        self._layers = layers
        self._ranges = ranges
        self._input_ranges = inputs
        self._copies: dict[tuple[Tensor, Range], Tensor] = {}
        self._outlying: dict[Tensor, Tensor] = {}

    def __call__(self, node: ir.Node) -> Tensor | None:
        name = str(node.outputs[0].name)
        inputs = inputs_of(node)
        if name in self._layers:
            y = self._layer(node, self._layers[name], inputs[0])
        elif name in self._regions.operators:
            count = len(data_inputs(node))
            quantized = [self._quantized(x, self._ranges[str(x.name)]) for x in inputs[:count]]
            (y,) = repeat(node, quantized + inputs[count:])
        elif name in self._regions.absorbed:
            y = inputs[0]
        else:
            return None
        return self._ranges[name].applied_to(y) if name in self._regions.held else y

    def _quantized(self, x: Tensor, extent: Range) -> Tensor:
        if x.name in self._regions.held:
            return x
        if (x, extent) not in self._copies:
            self._copies[x, extent] = extent.applied_to(x)
        return self._copies[x, extent]

    def _layer(self, node: ir.Node, integer: IntegerLayer, x: Tensor) -> Tensor:
        extent = self._input_ranges[integer.layer.name]
        levels = integer.layer.as_weight(integer.rounded.levels)
        operands = [self._quantized(x, extent), _dequantized(integer, "levels", levels, integer.scales)]
        if integer.bias is not None:
            steps = integer.scales * extent.scale
            operands.append(_dequantized(integer, "bias", np.rint(integer.bias / steps).astype(np.int32), steps))
        (y,) = repeat(node, operands)
        if not integer.outliers.size:
            return y
        if x not in self._outlying:  # they saturate in the integer product, where their weights are 0
            self._outlying[x] = outlying_channels(x, integer.outliers)
        return integer.plus_outliers(y, self._outlying[x])


def _dequantized(integer: IntegerLayer, role: str, levels: Array, scales: Array) -> Tensor:
    axis = integer.layer.unit_axis if levels.ndim > 1 else 0
    zeros = np.zeros(len(scales), np.int8) if levels.dtype == np.int8 else None  # onnxruntime's fusion wants them
    stored = integer.weight(role, levels)
    return op.DequantizeLinear(stored, integer.weight(f"{role}/scales", scales), zeros, axis=axis)
