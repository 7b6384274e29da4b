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
from graphport.training.selection import FRESH


@dataclass(frozen=True)
class Adapter:
    """For a product, `down` is [in, rank] and `up` is [rank, out]. For a convolution, they are two in a row."""

    weight: str
    down: str
    up: str
    scale: float
    outputs_first: bool  # whether the weight is stored as [out, in, ...]

    def merged(self, weight: Array, trained: Mapping[str, Array]) -> Array:
        down = trained[self.down]
        up = trained[self.up]
        if weight.ndim > 2:
            change = np.tensordot(up.reshape(up.shape[:2]), down, 1)
        else:
            change = (down @ up).T if self.outputs_first else down @ up
        return weight + self.scale * change


def add_adapters(graph: Graph, names: Iterable[str], rank: int, alpha: float, seed: int) -> list[Adapter]:
    """Adapt those of these weights that only products and convolutions read."""
    rng = np.random.RandomState([*divmod(seed, 1 << 32)])
    builder = GraphBuilder(graph)
    adapters = []
    thin = dict[ir.Node, tuple[ir.Value, ir.Value]]()
    for name in names:
        weight = Tensor(graph.model.graph.initializers[name])
        layers = _layers(weight.value, outputs_first=False)
        if not layers or len(set(layers.values())) > 1:
            continue
        outputs_first = any(layers.values())
        down, up = _first_values(weight, outputs_first, rank, rng)
        pair = _fresh(builder, f"{name}/lora_down", down), _fresh(builder, f"{name}/lora_up", up)
        thin.update(dict.fromkeys(layers, pair))
        adapters.append(Adapter(name, str(pair[0].name), str(pair[1].name), alpha / rank, outputs_first))
    if not adapters:
        raise InvalidInput("LoRA adapts the weights of products and convolutions, and none of those is trainable")

    def rule(node: ir.Node) -> Results | None:
        if node not in thin:
            return None
        (y,) = repeat(node, inputs_of(node))
        down, up = thin[node]
        change = _through(node, Tensor(down), Tensor(up), alpha / rank)
        return y + change.assume(outputs_of(node)[0].known_shape)

    rewrite(graph, rule)
    return adapters


def _layers(value: ir.Value, outputs_first: bool) -> dict[ir.Node, bool] | None:
    """The layers that read a weight, each with whether it takes the first axis for its outputs. None if others do."""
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


def _first_values(weight: Tensor, outputs_first: bool, rank: int, rng: np.random.RandomState) -> tuple[Array, Array]:
    """As in PEFT: `down` starts as a fresh layer does, and `up` as zeros, so that the model starts unchanged."""
    shape = [int(size) for size in weight.shape]
    outputs, *inputs = shape if outputs_first else shape[::-1]
    bound = math.prod(inputs) ** -0.5
    if len(inputs) == 1:
        down_shape = [inputs[0], rank]
        up_shape = [rank, outputs]
    else:
        down_shape = [rank, *inputs]
        up_shape = [outputs, rank] + [1] * (len(inputs) - 1)
    dtype = np.float64 if weight.dtype == np.float64 else np.float32
    return rng.uniform(-bound, bound, down_shape).astype(dtype), np.zeros(up_shape, dtype)


def _fresh(builder: GraphBuilder, name: str, array: Array) -> ir.Value:
    weight = builder.weight(name, array).value
    weight.metadata_props[FRESH] = "true"
    return weight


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
