"""The products of a graph with its weights, each seen as a matrix product."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphport.ir import Array, Graph, values
from graphport.ir.rewrite import attributes_of


@dataclass(frozen=True)
class Layer:
    """A Conv, Gemm or MatMul of the main graph whose float32 weight nothing else reads.

    Its weight is `groups` matrices, each with a row for every input of a unit and a column for every unit.
    """

    node: ir.Node

    @property
    def name(self) -> str:
        """That of its result, which copies and rewrites of the graph keep."""
        return str(self.node.outputs[0].name)

    @property
    def input(self) -> str:
        return str(self.operand(0).name)

    @property
    def is_conv(self) -> bool:
        return self.node.op_type == "Conv"

    @property
    def groups(self) -> int:
        return self.node.attributes.get_int("group", 1)

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[:2] == (self.groups, 1)

    @property
    def channel_axis(self) -> int:
        """Of its input and its result."""
        return 1 if self.is_conv else -1

    @property
    def unit_axis(self) -> int:
        """Of its weight."""
        return 0 if self.is_conv or self.node.attributes.get_int("transB") else 1

    @property
    def weight(self) -> Array:
        return np.asarray(values.known(self.operand(1)))

    @property
    def bias(self) -> Array | None:
        """One number for each unit, if the op itself adds any."""
        if len(self.node.inputs) < 3 or self.node.inputs[2] is None:
            return None
        return np.broadcast_to(np.ravel(np.asarray(values.known(self.operand(2)))), self.weight.shape[self.unit_axis])

    def operand(self, index: int) -> ir.Value:
        value = self.node.inputs[index]
        assert value is not None
        return value

    def matrices(self) -> Array:
        """[groups, inputs, units]."""
        if self.unit_axis == 1:
            return self.weight[None]
        return self.weight.reshape(self.groups, len(self.weight) // self.groups, -1).swapaxes(1, 2)

    def as_weight(self, matrices: Array) -> Array:
        """The inverse of `matrices`."""
        if self.unit_axis == 1:
            return matrices[0]
        return np.ascontiguousarray(matrices.swapaxes(1, 2)).reshape(self.weight.shape)

    def sample_rows(self, x: Array, count: int, rng: np.random.Generator) -> Array:
        """[groups, rows, inputs]: what the matrices multiply, at no more than `count` of the input's positions."""
        if not self.is_conv:
            return sample_positions(x, -1, count, rng)[None]
        windows = self._windows(x)
        rank = x.ndim - 2
        batch, *places = _choose(windows.shape[: rank + 1], count, rng)
        return windows[batch, *places].reshape(len(batch), self.groups, -1).swapaxes(0, 1)

    def _windows(self, x: Array) -> Array:
        """[batch, *positions, channels, *kernel]. Strides are ignored: other positions are as good a sample."""
        attributes = attributes_of(self.node)
        kernel = self.weight.shape[2:]
        dilations = attributes.get("dilations", [1] * len(kernel))
        spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations)]
        pads = [(span // 2, span // 2) for span in spans]
        if "pads" in attributes:
            pads = list(zip(attributes["pads"], attributes["pads"][len(kernel) :]))
        padded = np.pad(x, [(0, 0), (0, 0), *pads]) if np.any(pads) else x
        windows = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(range(2, x.ndim)))
        taps = [slice(None)] * x.ndim + [slice(None, None, dilation) for dilation in dilations]
        return np.moveaxis(windows[tuple(taps)], 1, x.ndim - 1)


def find_layers(graph: Graph) -> list[Layer]:
    return [Layer(node) for node in graph.model.graph if _is_layer(node)]


def _is_layer(node: ir.Node) -> bool:
    if node.domain or node.op_type not in ("Conv", "Gemm", "MatMul"):
        return False
    x, w, *others = node.inputs
    if x is None or w is None or x.const_value is not None or x.dtype != ir.DataType.FLOAT:
        return False
    if not is_compressible(w) or len(w.uses()) > 1 or (node.op_type != "Conv" and len(w.shape or ()) != 2):
        return False
    attributes = attributes_of(node)
    if attributes.get("transA") or attributes.get("alpha", 1) != 1 or attributes.get("beta", 1) != 1:
        return False
    biases = [values.known(bias) for bias in others if bias is not None]
    return all(bias is not None and bias.size == max(bias.shape[-1:], default=1) for bias in biases)


def is_compressible(value: ir.Value) -> bool:
    """A stored float32 tensor whose numbers are all finite."""
    if value.dtype != ir.DataType.FLOAT or not value.is_initializer() or value.is_graph_output():
        return False
    numbers = values.known(value)
    return numbers is not None and numbers.size > 0 and bool(np.isfinite([numbers.min(), numbers.max()]).all())


def sample_positions(x: Array, channel_axis: int, count: int, rng: np.random.Generator) -> Array:
    """[positions, channels], for no more than `count` positions."""
    by_position = np.moveaxis(np.atleast_2d(x), channel_axis, -1)
    return by_position[_choose(by_position.shape[:-1], count, rng)]


def _choose(shape: tuple[int, ...], count: int, rng: np.random.Generator) -> tuple[Array, ...]:
    total = math.prod(shape)
    return np.unravel_index(rng.choice(total, min(count, total), replace=False), shape)
