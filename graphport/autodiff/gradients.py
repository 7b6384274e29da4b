"""`grad`: a model with its gradients as further outputs."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from graphport.autodiff.driver import backward
from graphport.autodiff.pytorch import restore_parameters
from graphport.autodiff.weights import parameters
from graphport.errors import InvalidInput, naming_file
from graphport.ir import Graph, GraphBuilder, Tensor, values
from graphport.ir.graph import require_graph
from graphport.ir.names import listed, resolve
from graphport.passes.pipelines import for_differentiation, optimize


def grad(graph: Graph, of: str | None = None, wrt: str | Iterable[str] | None = None, seed: bool = False) -> Graph:
    """The model with one more output, `<name>_grad`, for each name in `wrt`: the gradient of the sum of `of`.

    `of` names an output or an inner tensor, and may be left out if only one output holds floats. `wrt` names inputs,
    weights or inner tensors; by default, the model's parameters. With `seed`, the incoming gradient is the further
    input `<of>_grad`.
    """
    require_graph(graph)
    with naming_file(graph.source):
        result = differentiable_copy(graph)
        main = result.model.graph
        of = _only_float_output(main) if of is None else of
        tensors = _named(main)
        y = _floats(of, tensors)
        if not seed and _sums_to_a_constant(y):
            logging.getLogger("graphport").warning(
                "%r is a Softmax, whose sum never changes, so the gradients are zero; --seed lets you pick a class", of
            )
        trainable = parameters(result, [y])
        names = trainable if wrt is None else listed(wrt)
        if not names:
            reason = f"{of!r} depends on no trainable weights" if wrt is None else "wrt is empty"
            raise InvalidInput(f"There is nothing to differentiate for: {reason}. Name an input or a tensor in wrt")
        sources = {f"{name}_grad": _floats(name, tensors) for name in names}
        # Fused layers have leaner gradients, but fusing may swallow an inner tensor or a constant.
        if y.value.is_graph_output() and all(x.value.is_graph_input() or x.name in trainable for x in sources.values()):
            optimize(result)
            tensors = _named(main)
            y = _floats(of, tensors)
            sources = {f"{name}_grad": _floats(name, tensors) for name in names}
        outputs = {str(value.name): Tensor(value) for value in main.outputs}
        with GraphBuilder(result) as builder:
            incoming = builder.input(f"{of}_grad", y.dtype, y.known_shape) if seed else None
            gradients = dict(zip(sources, backward({y: incoming}, list(sources.values()))))
            # A second derivative takes the name that the first had, which gets a number.
            taken = {*gradients, *([f"{of}_grad"] if seed else [])}
            kept = {builder.value_names.new(name) if name in taken else name: x for name, x in outputs.items()}
            return builder.build(kept | gradients)


def differentiable_copy(graph: Graph) -> Graph:
    """A copy that is ready for `GraphBuilder` and `backward`."""
    copy = graph.copy()
    restore_parameters(copy)
    for_differentiation(copy)
    return copy


def _sums_to_a_constant(y: Tensor) -> bool:
    node = y.value.producer()
    while node is not None and node.op_type in ("Identity", "Reshape", "Squeeze", "Transpose"):
        node = node.inputs[0].producer()  # type: ignore[union-attr]
    return node is not None and node.op_type == "Softmax"


def _named(main: ir.Graph) -> dict[str, ir.Value]:
    return {value.name: value for value in values.values_in(main) if value.name}


def _only_float_output(main: ir.Graph) -> str:
    names = [str(value.name) for value in main.outputs if value.dtype is None or value.dtype.is_floating_point()]
    if len(names) != 1:
        found = f"{len(names)} float outputs: {', '.join(map(repr, names))}" if names else "no float output"
        raise InvalidInput(f"Say which tensor to differentiate with `of` (--of); the model has {found}")
    return names[0]


def _floats(name: str, tensors: Mapping[str, ir.Value]) -> Tensor:
    if not isinstance(name, str):
        raise InvalidInput(f"Tensors are given by name, not as {type(name).__name__}")
    value = tensors[resolve(name, tensors)]
    if value.type is not None and not (isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()):
        raise InvalidInput(f"Only float tensors have gradients, and {name!r} is {values.describe(value)}")
    return Tensor(value)
