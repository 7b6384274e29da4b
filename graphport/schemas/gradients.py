"""Own ops that pass a tensor on unchanged, and say what its gradient is to be."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from graphport.errors import InvalidModel
from graphport.ir import Array, Graph, GraphBuilder, Tensor, own_op
from graphport.ir.proto import from_proto
from graphport.ir.rewrite import replay


@own_op(tensorflow="PreventGradient")
def prevent_gradient(x: Tensor) -> Tensor:
    """x, whose gradient is unknown: differentiating through it is refused."""
    return x


@own_op()
def custom_gradient(y: Tensor, *others: Tensor, backward: Array) -> Tensor:
    """y, whose gradient the model `backward` computes in place of the ops that made y."""
    result: Tensor = prevent_gradient(y)  # no other format can hold `backward`
    return result


def straight_through(y: Tensor, x: Tensor) -> Tensor:
    """y, whose gradient goes to x unchanged."""
    with GraphBuilder() as builder:
        g = builder.input("g", y.dtype, y.known_shape)
        backward = pack_backward(builder.build({"1": g}))
    result: Tensor = custom_gradient(y, x, backward=backward)
    return result


def pack_backward(graph: Graph) -> Array:
    """A graph as an attribute that passes leave alone.

    It takes the incoming gradient and then the op's inputs. The output called `i` is the gradient for input i.
    """
    return np.frombuffer(ir.serde.serialize_model(graph.model).SerializeToString(), np.uint8)


def apply_backward(backward: Array, g: Tensor, inputs: Sequence[Tensor]) -> list[Tensor | None]:
    try:
        body = from_proto(onnx.ModelProto.FromString(backward.tobytes())).graph
    except DecodeError:
        raise InvalidModel("its gradient function is damaged") from None
    results = replay(body, [g, *inputs])
    by_name = {value.name: result for value, result in zip(body.outputs, results)}
    return [by_name.get(str(position)) for position in range(len(inputs))]
