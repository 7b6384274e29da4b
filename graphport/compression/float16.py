"""Weights and arithmetic in float16, wherever that cannot overflow.

Products compute in float16. From their results it spreads through the ops that are safe in it, and stops at any other:
sums over axes, exponentials, divisions, sizes and indices keep float32. So does a node whose numbers were seen to come
near float16's largest, or whose constants it cannot hold.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from graphport.compression.calibration import inner_tensors
from graphport.compression.examples import Examples
from graphport.compression.method import Method, Part
from graphport.compression.stored import large_weights
from graphport.ir import Array, Graph, GraphBuilder, Tensor, constant, values, weight
from graphport.ir.prune import prune
from graphport.ir.rewrite import inputs_of, repeat, rewrite
from graphport.ir.rules import op_set

_PRODUCTS = op_set("Conv ConvTranspose Einsum GRU Gemm LSTM MatMul RNN")
_SAFE = op_set(
    "Abs Add AveragePool BatchNormalization Clip Concat DepthToSpace Dropout Elu Erf Expand Flatten Gather Gelu "
    "GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish LayerNormalization LeakyRelu Max MaxPool Min Mul Neg PRelu "
    "Pad Relu Reshape Resize Sigmoid Slice Softmax SpaceToDepth Split Squeeze Sub Tanh Tile Transpose Unsqueeze Where"
)

_LARGEST = float(np.finfo(np.float16).max) / 4  # other data will reach further than the examples
_SMALLEST = float(np.finfo(np.float16).smallest_normal) * 16  # a tensor that stays below this loses its digits
_NOISE = 2.0**-22 / 3  # the mean square of a rounding error, relative to the number


class Float16(Method):
    def __init__(self, graph: Graph, examples: Examples) -> None:
        super().__init__(graph, examples)
        candidates = [node for node in graph.model.graph if _is_candidate(node)]
        watched = {str(value.name) for node in candidates for value in _floats(node) if value.const_value is None}
        peaks = dict.fromkeys(watched, 0.0)
        squares = dict.fromkeys(watched, 0.0)
        for tensors in inner_tensors(graph, watched, examples.fitting):
            for name, x in tensors.items():
                peaks[name] = max(peaks[name], _peak(x))
                if peaks[name] <= _LARGEST:
                    squares[name] = float(np.square(np.nan_to_num(x, posinf=0, neginf=0)).sum()) / max(x.size, 1)

        def fits(value: ir.Value) -> bool:
            numbers = values.known(value)
            peak = peaks.get(str(value.name), 0.0) if numbers is None else _peak(numbers)
            return peak == 0 or _SMALLEST <= peak <= _LARGEST

        self._able = {str(node.outputs[0].name) for node in candidates if all(map(fits, _floats(node)))}
        self._weights = [str(value.name) for value in large_weights(graph) if fits(value)]
        for node in filter(_starts, candidates):
            name = str(node.outputs[0].name)
            if name in self._able:
                size = sum(value.const_value.size for value in _floats(node) if value.const_value is not None)
                self.parts[name] = Part(_NOISE * squares.get(name, 0), size)

    def build(self, exact: Collection[str]) -> Graph:
        graph = self.graph.copy()
        halver = _Halver(self._able - set(exact))
        rewrite(graph, halver)
        if not exact:
            _store_halved(graph, self._weights)
        return graph


def _is_candidate(node: ir.Node) -> bool:
    if node.domain or node.op_type not in _PRODUCTS | _SAFE or node.outputs[0].dtype != ir.DataType.FLOAT:
        return False
    is_square = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
    return not is_square and not node.attributes.get_int("training_mode")


def _starts(node: ir.Node) -> bool:
    """Whether the node computes in float16 even when none of its inputs is in it yet."""
    table = node.inputs[0] if node.op_type == "Gather" else None
    return node.op_type in _PRODUCTS or (table is not None and values.is_weight(table) and len(table.shape or ()) > 1)


def _operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that have the result's type. Resize's others are float32 in any case."""
    inputs = node.inputs[:1] if node.op_type == "Resize" else node.inputs
    return [value for value in inputs if value is not None and value.dtype == ir.DataType.FLOAT]


def _floats(node: ir.Node) -> list[ir.Value]:
    return _operands(node) + [value for value in node.outputs if value.dtype == ir.DataType.FLOAT and value.name]


def _peak(x: Array) -> float:
    """The largest finite magnitude."""
    peak = max(float(x.max(initial=0)), -float(x.min(initial=0)))
    return peak if np.isfinite(peak) else float(np.abs(x[np.isfinite(x)]).max(initial=0))


class _Halver:
    """A rule. Each result is cast back to float32 for whoever needs that, and unread casts are pruned."""

    def __init__(self, able: set[str]) -> None:
        self._able = able
        self._results: dict[ir.Value, Tensor] = {}  # those that were computed in float16
        self._copies: dict[ir.Value, Tensor] = {}

    def __call__(self, node: ir.Node) -> list[Tensor] | None:
        inputs = inputs_of(node)
        if node.op_type == "Shape" and node.inputs[0] in self._results and node.graph is inputs[0].value.graph:
            return repeat(node, [self._halved(inputs[0].value)])
        if node.outputs[0].name not in self._able:
            return None
        operands = _operands(node)
        varying = [value for value in operands if values.known(value) is None]
        if not _starts(node) and not (varying and all(value in self._results for value in varying)):
            return None
        halved = [self._halved(x.value) if x is not None and x.value in operands else x for x in inputs]
        results = []
        for y in repeat(node, halved):
            results.append(y.astype(np.float32) if y.dtype == np.float16 else y)
            self._results[results[-1].value] = y
        return results

    def _halved(self, value: ir.Value) -> Tensor:
        if value in self._results:
            return self._results[value]
        if value not in self._copies:
            self._copies[value] = _halved_copy(value)
        return self._copies[value]


def _halved_copy(value: ir.Value) -> Tensor:
    numbers = values.known(value)
    if numbers is None:
        return Tensor(value).astype(np.float16)
    if not values.is_weight(value):
        return constant(numbers.astype(np.float16))
    halved = weight(f"{value.name}/float16", numbers.astype(np.float16))
    halved.value.metadata_props.update(value.metadata_props)
    return halved


def _store_halved(graph: Graph, names: Collection[str]) -> None:
    """The large weights that float32 nodes still read, such as those in loops, are at least stored in float16."""
    main = graph.model.graph
    with GraphBuilder(graph) as builder:
        builder.seek(main[0])
        for old in [main.initializers[name] for name in names if name in main.initializers]:
            shared = main.initializers.get(f"{old.name}/float16")
            halved = _halved_copy(old) if shared is None else Tensor(shared)
            old.replace_all_uses_with(halved.astype(np.float32).value)
    prune(main)
