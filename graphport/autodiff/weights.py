"""Tells a model's parameters from the statistics and constants that files store in the same way.

A weight is judged by what it does: it is followed through the arithmetic that involves no input, up to the nodes that
combine it with data. It is a parameter if it gets to one of those in a parameter's role.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from graphport.autodiff import paths
from graphport.ir import Array, Graph, Tensor, values
from graphport.ir.rules import op_set

_REARRANGING = op_set(
    "Cast CastLike Concat Expand Flatten Identity Reshape Slice Split Squeeze Tile Transpose Unsqueeze"
)
_LAYERS = op_set(
    "BatchNormalization Conv ConvTranspose DeformConv Einsum GRU Gemm GroupNormalization InstanceNormalization LSTM "
    "LayerNormalization MatMul PRelu RMSNormalization RNN"
)
# For these ops, the inputs from this position on configure the op or are statistics.
_SETTINGS = {
    **dict.fromkeys(["Clip", "DequantizeLinear", "Dropout", "Pad", "Pow", "QuantizeLinear", "Resize"], 1),
    **dict.fromkeys(["RotaryEmbedding", "STFT"], 1),
    **dict.fromkeys(["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"], 2),
    **dict.fromkeys(["Attention", "BatchNormalization"], 3),
    **dict.fromkeys(["OneHot", "Range"], 0),
}
_BUFFER_NAMES = re.compile(r"(running|moving)_(mean|var)|inv_freq|(cos|sin)_cache")
_PARAMETER_NAMES = re.compile(r"(^|[./])(weight|bias|gamma|logit_scale)(:0)?$")
_MASKED = 1e4  # what models add to the scores that they hide, at the least


def parameters(graph: Graph, of: Iterable[Tensor] | None = None) -> list[str]:
    """The names of the trainable weights that `of`, by default the outputs, depend on. For a prepared graph."""
    main = graph.model.graph
    data = _data(main)
    return [name for name in influential(graph, of) if _is_parameter(main.initializers[name], data)]


def influential(graph: Graph, of: Iterable[Tensor] | None = None) -> list[str]:
    """Likewise, for all float weights: statistics and constants too."""
    main = graph.model.graph
    weights = filter(values.is_weight, main.initializers.values())
    floats = [weight for weight in weights if weight.dtype and weight.dtype.is_floating_point()]
    results = list(main.outputs) if of is None else [y.value for y in of]
    _, reached = paths.leading_to(list(main), results, paths.varying(main, floats, graph.opset))
    return [str(weight.name) for weight in floats if weight in reached]


def _data(main: ir.Graph) -> set[ir.Value]:
    """The values that hold something of an input, other than its shape."""
    found = {value for value in main.inputs if not value.is_initializer()}
    for graph in values.graphs_in(main):
        if graph is not main:
            found.update(graph.inputs)
        for node in graph:
            if node.op_type not in ("Shape", "Size") and not found.isdisjoint(paths.operands(node)):
                found.update(node.outputs)
    return found


def _is_parameter(weight: ir.Value, data: set[ir.Value]) -> bool:
    assert weight.const_value is not None
    stated = values.stated_trainable(weight)
    name = str(weight.name)
    is_statistic = any(node.op_type == "BatchNormalization" and slot > 2 for node, slot in weight.uses())
    if stated is False or is_statistic or _BUFFER_NAMES.search(name) or not weight.const_value.size:
        return False
    if stated:
        return True
    array = values.contents(weight.const_value)
    roles = list(_roles(weight, data, is_per_channel=array.size == max(array.shape, default=1)))
    if any(node.op_type in _LAYERS for node in roles):
        return True
    if array.size == 1:
        is_named_as_one = bool(roles and _PARAMETER_NAMES.search(name))
        return is_named_as_one or (array.ndim > 0 and any(map(_is_bias_of_one, roles)))
    return bool(roles) and not _is_table(array, roles)


def _roles(weight: ir.Value, data: set[ir.Value], is_per_channel: bool) -> Iterator[ir.Node]:
    """The nodes at which a weight meets data, or leaves the graph, as a parameter would."""
    # With each value go the kinds of arithmetic that led to it.
    pending = [(weight, frozenset[str]())]
    seen: set[tuple[ir.Value, frozenset[str]]] = set()
    while pending:
        value, history = pending.pop()
        for node, slot in value.uses():
            if slot >= _SETTINGS.get(node.op_type, len(node.inputs)) or node.op_type in ("Shape", "Size"):
                continue
            if is_per_channel and _is_statistic(node, slot, history):
                continue
            if any(output in data or output.is_graph_output() for output in node.outputs):
                yield node
                continue
            longer = history if node.op_type in _REARRANGING else history | {node.op_type}
            following = {(output, longer) for output in node.outputs} - seen
            seen |= following
            pending += following


def _is_statistic(node: ir.Node, slot: int, history: frozenset[str]) -> bool:
    """In (x - mean) / sqrt(variance + epsilon), however arranged, a mean is subtracted and a variance divides."""
    if node.op_type == "Neg" or (node.op_type, slot) == ("Sub", 1):
        return history <= {"Mul", "Div"}
    if node.op_type in ("Sqrt", "Pow", "Reciprocal") or (node.op_type, slot) == ("Div", 1):
        return history <= {"Add", "Max"}
    return False


def _is_bias_of_one(node: ir.Node) -> bool:
    """Whether a node adds a single number to a layer with a single output. Other single numbers are constants."""
    shape = values.shape_of(node.outputs[0])
    if node.op_type != "Add" or (shape is not None and 1 not in shape):
        return False
    return any(map(_comes_from_layer, node.inputs))


def _comes_from_layer(value: ir.Value | None) -> bool:
    node = None if value is None else value.producer()
    if node is not None and node.op_type in _REARRANGING:
        return _comes_from_layer(node.inputs[0])
    return node is not None and node.op_type in _LAYERS


def _is_table(array: Array, roles: Sequence[ir.Node]) -> bool:
    """Masks, which hold two values, and tables of sines and cosines, whose first position holds zeros and ones."""
    low = array.min()
    high = array.max()
    rows = array.squeeze()
    if low <= -_MASKED:
        return True
    if low == high:
        return False
    if rows.ndim > 1 and np.isin(rows[0], (0, 1)).all() and rows[0].any():
        return True
    # An untrained LSTM's bias is a vector of zeros and ones too.
    is_used_as_mask = rows.ndim > 1 or all(node.op_type == "Mul" for node in roles)
    has_two_values = bool(((array == low) | (array == high)).all())
    return is_used_as_mask and has_two_values and 0 in (low, high)
