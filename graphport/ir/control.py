"""If and Loop, built from Python functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from graphport.errors import InvalidModel
from graphport.ir import dims, values
from graphport.ir.builder import placeholder
from graphport.ir.dims import Shape
from graphport.ir.emitter import Emitter
from graphport.ir.prune import detach, prune
from graphport.ir.tensor import Operand, Tensor, as_dtype, builder_of, constant, op

Branch = Callable[[], Sequence[Tensor]]
Iteration = tuple[Tensor | None, Sequence[Tensor], Sequence[Tensor]]  # whether to go on, the state, what to stack
Body = Callable[..., Iteration]


def cond(condition: Tensor, then: Branch, otherwise: Branch) -> list[Tensor]:
    """The results of one branch or the other. Branches use outer tensors freely."""
    if condition.const is not None:
        return list(then() if condition.const.all() else otherwise())
    builder = builder_of([condition])
    then_graph = subgraph(builder, "then", [], then)
    else_graph = subgraph(builder, "else", [], otherwise)
    if not then_graph.outputs:
        return []
    return list(op.If(condition, then_branch=then_graph, else_branch=else_graph, outputs=len(then_graph.outputs)))


def loop(
    body: Body, state: Sequence[Tensor], *, trips: Operand | None = None, condition: Tensor | None = None
) -> list[Tensor]:
    """Run `body(i, *state) -> (go_on, state, stacked)` up to `trips` times, while `condition`, then `go_on`, holds.

    `go_on` may be None. Returns the last state, then each of `stacked` with the iterations as a new first axis.
    `body` is called again, with less known about the state, until the shapes that it is given hold for every iteration.
    """
    builder = builder_of([*state, trips, condition])
    shapes = [tensor.known_shape for tensor in state]

    def trace(i: Tensor, going: Tensor, *current: Tensor) -> list[Tensor]:
        go_on, following, stacked = body(i, *current)
        if [x.value.type for x in following] != [x.value.type for x in current]:
            raise InvalidModel(f"a loop turns {list(current)} into {list(following)}")
        return [going if go_on is None else go_on, *following, *stacked]

    while True:
        inputs = [placeholder(builder.new_name("i"), np.int64, ()), placeholder(builder.new_name("going"), bool, ())]
        for tensor, shape in zip(state, shapes):
            inputs.append(ir.Value(name=builder.new_name("state"), type=tensor.value.type))
            values.set_shape(inputs[-1], shape)
        graph = subgraph(builder, "body", inputs, trace)
        if not loosen(shapes, [tensor.value for tensor in state], graph.outputs[1:]):
            break
        for node in graph:
            detach(node)
    with builder:
        if trips is not None:
            trips = as_dtype(trips, np.int64)
        going = constant(True) if condition is None else condition
        return list(op.Loop(trips, going, *state, body=graph, outputs=len(graph.outputs) - 1))


def subgraph(
    builder: Emitter, name: str, inputs: Sequence[ir.Value], body: Callable[..., Sequence[Tensor]]
) -> ir.Graph:
    graph = ir.Graph(inputs, [], nodes=[], name=builder.node_names.new(name))
    with builder.within(graph):
        results = body(*(Tensor(value, builder) for value in inputs))
        graph.outputs.extend([builder.claim(tensor.value) for tensor in results])
    prune(graph)
    return graph


def type_scan_inputs(node: ir.Node, sources: Sequence[ir.Value], formal: Sequence[ir.Value]) -> None:
    """Type the inputs of a Scan's body: a state is like its source, and the rest lack the axis that is scanned."""
    state_count = len(sources) - node.attributes.get_int("num_scan_inputs", 0)
    axes: list[int | None] = [None] * state_count
    axes += node.attributes.get_ints("scan_input_axes", [0] * len(sources))
    for value, source, axis in zip(formal, sources, axes):
        value.type = source.type
        shape = values.shape_of(source)
        if shape and axis is not None:
            shape = tuple(dim for i, dim in enumerate(shape) if i != axis % len(shape))
        values.set_shape(value, shape)


def loosen(shapes: list[Shape | None], first: Sequence[ir.Value], results: Sequence[ir.Value]) -> bool:
    """Forget what an iteration does not preserve of each state's shape; say whether there was any such thing."""
    changed = False
    for index, (shape, start, result) in enumerate(zip(shapes, first, results)):
        after = values.shape_of(result)
        if shape is None:
            continue
        if after is None or len(after) != len(shape):
            shapes[index] = None
            changed = True
            continue
        # A dimension that differs from the first state's is already a name that promises nothing.
        broken = [a != b and a == initial for a, b, initial in zip(shape, after, values.shape_of(start) or ())]
        if any(broken):
            shapes[index] = tuple(dims.fresh() if gone else dim for dim, gone in zip(shape, broken))
            changed = True
    return changed
