"""Which tensors are kept outside the nodes, as variables, and in which layout."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from graphport.autodiff.weights import parameters
from graphport.ir import Array, Graph, dims, values
from graphport.ir.rewrite import attributes_of

_LARGEST_CONSTANT = 1 << 20  # bytes; larger ones would count against protobuf's limit
_REARRANGING = ("Transpose", "Reshape", "Squeeze", "Unsqueeze", "Identity")


def fix_defaults(graph: Graph) -> None:
    """A signature has no optional inputs, so an input that has a default becomes a weight."""
    main = graph.model.graph
    fed = [value for value in main.inputs if not value.is_initializer()]
    main.inputs.clear()
    main.inputs.extend(fed)


def mark_trainable(graph: Graph) -> None:
    """For a prepared graph, while its layers can still be told apart."""
    trainable = set(parameters(graph))
    for name, value in graph.model.graph.initializers.items():
        value.metadata_props["trainable"] = "true" if name in trainable else "false"


def rearrange(graph: Graph) -> None:
    """Store each weight as the nodes that use it want it, if they agree: a shared weight must stay one variable."""
    for weight in graph.model.graph.initializers.values():
        while not weight.is_graph_output() and (users := [use.node for use in weight.uses()]):
            moves = {_move(node, weight) for node in users}
            if len(moves) > 1 or (move := moves.pop()) is None:
                break
            perm, shape = move
            weight.const_value = _rearranged(weight.const_value, perm, shape)  # type: ignore[arg-type]
            weight.shape = ir.Shape(shape)
            for node in users:
                node.outputs[0].replace_all_uses_with(weight)
                node.graph.remove(node, safe=True)  # type: ignore[union-attr]


def stored(graph: Graph) -> list[ir.Value]:
    """Weights and large constants. A scalar counts only if it is trainable: files keep every ε as an initializer."""
    main = graph.model.graph
    weights = [v for v in main.initializers.values() if values.is_weight(v) and (v.shape or is_trainable(v))]
    constants = [node.outputs[0] for node in main if node.op_type == "Constant"]
    large = [v for v in constants if v.const_value and v.const_value.nbytes > _LARGEST_CONSTANT and _is_dense(v)]
    return weights + large


def is_trainable(value: ir.Value) -> bool:
    return value.metadata_props.get("trainable") == "true"


def _is_dense(value: ir.Value) -> bool:
    return any(values.contents(value.const_value).strides)  # type: ignore[arg-type]


def _move(node: ir.Node, weight: ir.Value) -> tuple[tuple[int, ...] | None, tuple[int, ...]] | None:
    """The order and shape in which a node puts the weight, if that is all that it does."""
    if node.domain or node.op_type not in _REARRANGING or weight in node.inputs[1:]:
        return None
    shape = values.shape_of(node.outputs[0])
    if shape is None or not dims.is_static(shape) or node.outputs[0].is_graph_output() or not (shape and weight.shape):
        return None
    if weight.dtype == ir.DataType.STRING:
        return None
    perm = attributes_of(node).get("perm", range(len(shape))[::-1]) if node.op_type == "Transpose" else None
    return perm and tuple(perm), shape  # type: ignore[return-value]


def _rearranged(tensor: ir.TensorProtocol, perm: tuple[int, ...] | None, shape: tuple[int, ...]) -> ir.TensorProtocol:
    """Nothing is read, let alone copied, until the weight is written."""
    move: Callable[[Array], Array] = (lambda x: x.transpose(perm)) if perm else (lambda x: np.reshape(x, shape))
    return ir.LazyTensor(lambda: ir.Tensor(move(tensor.numpy())), tensor.dtype, ir.Shape(shape))
