"""Which tensors are kept outside the nodes, as variables, and in which layout."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from graphport.autodiff.weights import parameters
from graphport.ir import Graph, values
from graphport.ir.rules import op_set

_LARGEST_CONSTANT = 1 << 20  # bytes; larger ones would count against protobuf's limit
_REARRANGING = op_set("Identity Reshape Squeeze Transpose Unsqueeze")


class _Arrangement(NamedTuple):
    """A weight's axes in another order, or with None its elements in the same order, in this shape."""

    order: tuple[int, ...] | None
    shape: tuple[int, ...]

    def applied_to(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """Nothing is read, let alone copied, until the weight is written."""

        def read() -> ir.Tensor:
            array = tensor.numpy()
            return ir.Tensor(array.reshape(self.shape) if self.order is None else array.transpose(self.order))

        return ir.LazyTensor(read, tensor.dtype, ir.Shape(self.shape))


def mark_trainable(graph: Graph) -> None:
    """For a prepared graph, while its layers can still be told apart."""
    trainable = set(parameters(graph))
    for name, value in graph.model.graph.initializers.items():
        values.set_trainable(value, name in trainable)


def is_trainable(value: ir.Value) -> bool:
    return values.stated_trainable(value) is True


def stored(graph: Graph) -> list[ir.Value]:
    """Weights and large constants."""
    main = graph.model.graph
    weights = [value for value in main.initializers.values() if values.is_weight(value) and not value.is_graph_input()]
    constants = [node.outputs[0] for node in main if node.op_type == "Constant"]
    return [*weights, *filter(_is_large, constants)]


def _is_large(constant: ir.Value) -> bool:
    """One value that is repeated takes no room."""
    tensor = constant.const_value
    return tensor is not None and tensor.nbytes > _LARGEST_CONSTANT and any(values.contents(tensor).strides)


def rearrange(graph: Graph) -> None:
    """Store each weight as the nodes that use it want it, if they agree: a shared weight must stay one variable."""
    for weight in graph.model.graph.initializers.values():
        if not (weight.is_graph_input() or weight.is_graph_output() or weight.dtype == ir.DataType.STRING):
            _absorb_readers(weight)


def _absorb_readers(weight: ir.Value) -> None:
    while weight.shape and weight.const_value is not None:
        readers = [use.node for use in weight.uses()]
        wanted = {_arrangement_by(node, weight) for node in readers}
        arrangement = wanted.pop() if len(wanted) == 1 else None
        if arrangement is None:
            return
        weight.const_value = arrangement.applied_to(weight.const_value)
        weight.shape = ir.Shape(arrangement.shape)
        for node in readers:
            assert node.graph is not None
            node.outputs[0].replace_all_uses_with(weight)
            node.graph.remove(node, safe=True)


def _arrangement_by(node: ir.Node, weight: ir.Value) -> _Arrangement | None:
    """How a node arranges the weight, if that is all that it does."""
    if node.domain or node.op_type not in _REARRANGING or weight in node.inputs[1:]:
        return None
    result = node.outputs[0]
    if not result.shape or not result.shape.is_static() or result.is_graph_output():
        return None
    shape = result.shape.numpy()
    if node.op_type != "Transpose":
        return _Arrangement(None, shape)
    order = node.attributes.get_ints("perm") or reversed(range(len(shape)))
    return _Arrangement(tuple(order), shape)
