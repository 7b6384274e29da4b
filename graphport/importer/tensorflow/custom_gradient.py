"""Imports a node whose gradient the model's author replaced."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from graphport.errors import GraphportError
from graphport.importer.driver import Failed, Value, as_tensors, expect
from graphport.importer.tensorflow.driver import STRUCTURES, Findings, Importer
from graphport.importer.tensorflow.gradients import is_varying_float
from graphport.importer.tensorflow.program import CUSTOM_GRADIENT, Backward, Node
from graphport.importer.tensorflow.values import Restart, resolved
from graphport.importer.tensorflow.variables import Variable
from graphport.ir import GraphBuilder, Tensor, zeros_like
from graphport.passes.patterns import either_way, made_by
from graphport.schemas.gradients import custom_gradient, pack_backward, prevent_gradient


@STRUCTURES.on(CUSTOM_GRADIENT)
def import_custom_gradient(
    importer: Importer, node: Node, inputs: Mapping[int, Value], wanted: frozenset[int]
) -> dict[int, Value]:
    """The node's inputs, passed on. Where their gradient cannot be had, differentiating through them is refused."""
    outputs = {number: inputs[number] for number in wanted if number in inputs}
    floats = {number: value for number, value in outputs.items() if is_varying_float(value)}
    if len(floats) == 1:
        ((number, y),) = floats.items()
        if _is_swish(y):
            return outputs
        if node.backward is not None:
            with contextlib.suppress(Failed, GraphportError, Restart):  # the forward pass can do without it
                return outputs | {number: _with_backward(importer, inputs, number, node.backward)}
    return outputs | {number: prevent_gradient(y) for number, y in floats.items()}


def _with_backward(outer: Importer, inputs: Mapping[int, Value], result: int, backward: Backward) -> Tensor:
    order = [result, *(position for position in inputs if position != result)]
    operands = {position: _as_tensor(inputs[position]) for position in order}
    with GraphBuilder() as builder:
        importer = Importer(outer.source, builder, Findings())
        g = builder.input("g", operands[result].dtype, operands[result].known_shape)
        fed = {position: builder.input(f"x{position}", x.dtype, x.known_shape) for position, x in operands.items()}
        arguments: dict[int, Value] = {}
        for position, x in fed.items():
            given = inputs[position]
            if position == result:
                arguments[position] = g
            elif position < backward.count:
                arguments[position] = zeros_like(x)  # TensorFlow's gradient for what is not used
            elif isinstance(given, Variable):
                variable = Variable(importer.store, "", x.dtype, given.shape)
                variable.set(x)
                arguments[position] = variable
            else:
                arguments[position] = x
        gradients = as_tensors(importer.call(backward.function, arguments, backward.function.results))
        names = [str(order.index(position)) for position in backward.positions]
        packed = pack_backward(builder.build(dict(zip(names, gradients))))
    marked: Tensor = custom_gradient(*operands.values(), backward=packed)
    return marked


def _as_tensor(value: Value) -> Tensor:
    return value.get() if isinstance(value, Variable) else expect(resolved(value), Tensor)


def _is_swish(y: Tensor) -> bool:
    """`tf.nn.silu` has a custom gradient only to save memory. Left plain, it can be fused."""
    for x, gate in either_way(y, "Mul"):
        for argument in made_by(gate, "Sigmoid"):
            if argument == x or any(factor == x for factor, _ in either_way(argument, "Mul")):
                return True
    return False
