"""LoRA: a frozen weight is trained through the product of two thin matrices, which is added to it in the end."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphport.errors import InvalidInput
from graphport.ir import Array, Graph, GraphBuilder, Tensor, op
from graphport.ir.rewrite import Results, attributes_of, inputs_of, outputs_of, repeat, rewrite
from graphport.ir.rules import op_set
from graphport.training.fresh import fresh_weight, random_stream

_LAYERS = op_set("Conv ConvTranspose Einsum GRU Gemm LSTM MatMul RNN")
_REARRANGING = op_set("Cast Concat Flatten Identity Reshape Slice Split Squeeze Transpose Unsqueeze")


@dataclass(frozen=True)
class Adapter:
    """`down` is [in, rank] and `up` is [rank, out], or the two are convolutions in a row."""

    weight: str
    down: str
    up: str
    scale: float
    outputs_first: bool  # whether the weight is stored as [out, in, ...]

    def merged(self, weight: Array, trained: Mapping[str, Array]) -> Array:
        down = trained[self.down]
        up = trained[self.up]
        if down.ndim > 2:
            change = np.tensordot(up.reshape(up.shape[:2]), down, 1)
        elif self.outputs_first:
            change = (down @ up).T
        else:
            change = (down @ up).reshape(weight.shape)
        return weight + self.scale * change


def add_adapters(graph: Graph, names: Iterable[str], rank: int, alpha: float, seed: int) -> list[Adapter]:
    """Adapt those of these weights that only products, convolutions and recurrent layers read.

    A plain layer gets two thin ones beside it, so that the weight's own gradient is never computed. For any other,
    the thin matrices are multiplied out and added to the weight in each step.
    """
    rng = random_stream(seed)
    scale = alpha / rank
    adapters = []
    beside = dict[ir.Node, tuple[ir.Value, ir.Value]]()
    with GraphBuilder(graph) as builder:
        builder.seek(graph.model.graph[0])
        for name in names:
            weight = Tensor(graph.model.graph.initializers[name])
            shape = [int(size) for size in weight.shape]
            layers = _layers(weight.value, outputs_first=False) or {}
            is_plain = len(set(layers.values())) == 1
            outputs_first = is_plain and any(layers.values())
            if not is_plain:
                shape = _as_matrix(shape)
                if min(shape) == 1 or not _only_feeds_layers(weight.value):
                    continue
            first_down, first_up = _first_values(shape, outputs_first, rank, rng)
            dtype = np.float64 if weight.dtype == np.float64 else np.float32
            down = fresh_weight(builder, f"{name}/lora_down", first_down.astype(dtype))
            up = fresh_weight(builder, f"{name}/lora_up", first_up.astype(dtype))
            adapters.append(Adapter(name, str(down.name), str(up.name), scale, outputs_first))
            if is_plain:
                beside.update(dict.fromkeys(layers, (down.value, up.value)))
            else:
                _add_to(weight, down @ up * scale)
    if not adapters:
        raise InvalidInput("LoRA adapts the weights of products and convolutions, and none of those is trainable")

    def rule(node: ir.Node) -> Results | None:
        if node not in beside:
            return None
        (y,) = repeat(node, inputs_of(node))
        down, up = beside[node]
        change = _through(node, Tensor(down), Tensor(up), scale)
        return y + change.assume(outputs_of(node)[0].known_shape)

    rewrite(graph, rule)
    return adapters


def _add_to(weight: Tensor, change: Tensor) -> None:
    uses = weight.value.uses()
    adapted = weight + change.reshape(weight.shape).astype(weight.dtype)
    for node, slot in uses:
        node.replace_input_with(slot, adapted.value)


def _as_matrix(shape: list[int]) -> list[int]:
    """The most even way to fold the axes into two. In the usual layouts, it parts the inputs from the outputs."""
    folds = [[math.prod(shape[:cut]), math.prod(shape[cut:])] for cut in range(len(shape) + 1)]
    return min(folds, key=sum)


def _only_feeds_layers(value: ir.Value) -> bool:
    """As their matrix or filter. An embedding table or a bias does not."""
    for node, slot in value.uses():
        reorders = node.op_type == "Gather" and inputs_of(node)[1].const is not None
        if reorders or node.op_type in _REARRANGING:
            if not all(map(_only_feeds_layers, node.outputs)):
                return False
        elif node.op_type not in _LAYERS or slot > (2 if node.op_type in ("GRU", "LSTM", "RNN") else 1):
            return False
    return True


def _layers(value: ir.Value, outputs_first: bool) -> dict[ir.Node, bool] | None:
    """The plain layers that read a weight, each with whether its outputs are on axis 0. None if others read it."""
    rank = len(value.shape or ())
    found = dict[ir.Node, bool]()
    for node, slot in value.uses():
        if node.op_type in ("Cast", "Identity"):
            later = _layers(node.outputs[0], outputs_first)
        elif node.op_type == "Transpose" and rank == 2 and node.attributes.get_ints("perm", (1, 0))[0] == 1:
            later = _layers(node.outputs[0], not outputs_first)
        elif node.op_type in ("Gemm", "MatMul") and slot == 1 and rank == 2:
            later = {node: outputs_first != bool(node.attributes.get_int("transB"))}
        elif node.op_type == "Conv" and slot == 1 and node.attributes.get_int("group", 1) == 1:
            later = {node: True}
        else:
            later = None
        if later is None:
            return None
        found |= later
    return found


def _first_values(shape: list[int], outputs_first: bool, rank: int, rng: np.random.RandomState) -> tuple[Array, Array]:
    """As in PEFT: `down` starts as a fresh layer does, and `up` as zeros, so that the model starts unchanged."""
    outputs, *inputs = shape if outputs_first else shape[::-1]
    bound = math.prod(inputs) ** -0.5
    if len(inputs) == 1:
        down_shape = [inputs[0], rank]
        up_shape = [rank, outputs]
    else:
        down_shape = [rank, *inputs]
        up_shape = [outputs, rank] + [1] * (len(inputs) - 1)
    return rng.uniform(-bound, bound, down_shape), np.zeros(up_shape)


def _through(layer: ir.Node, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """What the adapter adds to a layer's result."""
    x = inputs_of(layer)[0]
    attributes = attributes_of(layer)
    scale *= attributes.get("alpha", 1.0)
    down = down.astype(x.dtype)
    up = (up if scale == 1 else up * scale).astype(x.dtype)
    if layer.op_type == "Conv":
        return op.Conv(op.Conv(x, down, **attributes), up)
    rows = x.transpose() if attributes.get("transA") else x
    return rows @ down @ up
