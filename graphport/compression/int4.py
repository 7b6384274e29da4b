"""The weights of large products in 4 bits, with a scale for each short block. Other weights are stored in 8 bits."""

from __future__ import annotations

from collections.abc import Collection

import ml_dtypes
import numpy as np
import onnx_ir as ir

from graphport import progress
from graphport.compression.calibration import calibrate
from graphport.compression.examples import Examples
from graphport.compression.layers import Layer, find_layers
from graphport.compression.method import Method, Part
from graphport.compression.rounding import Rounded, block_grid, round_weights
from graphport.compression.stored import round_stored, store
from graphport.ir import Graph, Tensor, op
from graphport.ir.builder import frozen_weight
from graphport.ir.rewrite import inputs_of, rewrite

_BLOCK = 32
_FEWEST = 1024  # weights


class Int4(Method):
    def __init__(self, graph: Graph, examples: Examples) -> None:
        super().__init__(graph, examples)
        layers = [layer for layer in find_layers(graph) if _is_large_product(layer)]
        moments = calibrate(graph, examples.fitting, {}, layers).moments
        self._rounded: dict[str, Rounded] = {}
        for layer in progress.track(layers, "Rounding"):
            grid = block_grid(layer.matrices(), 15, _BLOCK)
            rounded = round_weights(layer.matrices(), grid, moments[layer.name], None, layer.bias is not None)
            self._rounded[layer.name] = rounded
            self.parts[layer.name] = Part(rounded.error, layer.weight.size)
        self._stored = round_stored(graph, taken={layer.operand(1) for layer in layers})
        self.parts |= {name: stored.part for name, stored in self._stored.items()}

    def build(self, exact: Collection[str]) -> Graph:
        graph = self.graph.copy()

        def rule(node: ir.Node) -> Tensor | None:
            name = str(node.outputs[0].name)
            return _product(Layer(node), self._rounded[name]) if name in self._rounded and name not in exact else None

        rewrite(graph, rule)
        store(graph, {name: stored for name, stored in self._stored.items() if name not in exact})
        return graph


def _is_large_product(layer: Layer) -> bool:
    return not layer.is_conv and layer.weight.size >= _FEWEST and layer.matrices().shape[1] >= _BLOCK


def _product(layer: Layer, rounded: Rounded) -> Tensor:
    """In the form that onnxruntime fuses, so that the weights stay packed."""
    stem = layer.operand(1).name
    levels = frozen_weight(f"{stem}/levels", rounded.levels[0].astype(ml_dtypes.uint4))
    scales = frozen_weight(f"{stem}/scales", rounded.grid.scale[0])
    zeros = frozen_weight(f"{stem}/zeros", rounded.grid.zero[0].astype(np.uint8).astype(ml_dtypes.uint4))
    y = inputs_of(layer.node)[0] @ op.DequantizeLinear(levels, scales, zeros, axis=0, block_size=_BLOCK)
    return y if layer.bias is None else y + frozen_weight(f"{stem}/bias", layer.bias + rounded.shift)
