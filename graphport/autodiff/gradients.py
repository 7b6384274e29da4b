"""`grad`: a model with its gradients as further outputs."""

from __future__ import annotations

import logging
from collections.abc import Iterable

import onnx_ir as ir

from graphport.autodiff.driver import backward
from graphport.autodiff.pytorch import restore_parameters
from graphport.autodiff.weights import parameters
from graphport.errors import InvalidInput, naming_file
from graphport.ir import Graph, GraphBuilder, Tensor, values
from graphport.ir.graph import require_graph
from graphport.ir.names import listed, resolve
from graphport.passes.patterns import copied_from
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
        if of is None:
            of = _only_float_output(result.model.graph)
        (y,) = _float_tensors(result, [of])
        if not seed and _sums_to_a_constant(y):
            logging.getLogger("graphport").warning(
                "%r is a Softmax, whose sum never changes, so the gradients are zero; --seed lets you pick a class", of
            )
        trainable = parameters(result, [y])
        names = trainable if wrt is None else listed(wrt)
        if not names:
            reason = f"{of!r} depends on no trainable weights" if wrt is None else "wrt is empty"
            raise InvalidInput(f"There is nothing to differentiate for: {reason}. Name an input or a tensor in wrt")
        # Fused layers have leaner gradients, but fusing may swallow an inner tensor or a constant.
        sources = _float_tensors(result, names)
        if y.value.is_graph_output() and all(x.value.is_graph_input() or x.name in trainable for x in sources):
            optimize(result)
        return _with_gradients(result, of, list(dict.fromkeys(names)), seed)


def differentiable_copy(graph: Graph, *, trust_names: bool = False) -> Graph:
    """A copy that is ready for `GraphBuilder` and `backward`. `trust_names` is as for `prepare`."""
    copy = graph.copy()
    restore_parameters(copy)
    for_differentiation(copy, trust_names=trust_names)
    return copy


def _with_gradients(graph: Graph, of: str, names: list[str], seed: bool) -> Graph:
    y, *sources = _float_tensors(graph, [of, *names])
    earlier = {str(value.name): Tensor(value) for value in graph.model.graph.outputs}
    new_names = [f"{name}_grad" for name in names]
    taken = set(new_names)
    with GraphBuilder(graph) as builder:
        incoming = None
        if seed:
            incoming = builder.input(f"{of}_grad", y.dtype, y.known_shape)
            taken.add(f"{of}_grad")
        gradients = backward({y: incoming}, sources)
        # A second derivative takes the name that the first had, which gets a number.
        kept = {builder.value_names.new(name) if name in taken else name: x for name, x in earlier.items()}
        return builder.build(kept | dict(zip(new_names, gradients)))


def _sums_to_a_constant(y: Tensor) -> bool:
    node = copied_from(y, ("Identity", "Reshape", "Squeeze", "Transpose")).value.producer()
    return node is not None and node.op_type == "Softmax"


def _only_float_output(main: ir.Graph) -> str:
    names = [str(value.name) for value in main.outputs if value.dtype is None or value.dtype.is_floating_point()]
    if len(names) != 1:
        found = f"{len(names)} float outputs: {', '.join(map(repr, names))}" if names else "no float output"
        raise InvalidInput(f"Say which tensor to differentiate with `of` (--of); the model has {found}")
    return names[0]


def _float_tensors(graph: Graph, names: Iterable[str]) -> list[Tensor]:
    by_name = {value.name: value for value in values.values_in(graph.model.graph) if value.name}
    found = []
    for name in names:
        if not isinstance(name, str):
            raise InvalidInput(f"Tensors are given by name, not as {type(name).__name__}")
        value = by_name[resolve(name, by_name)]
        holds_floats = isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()
        if value.type is not None and not holds_floats:
            raise InvalidInput(f"Only float tensors have gradients, and {name!r} is {values.describe(value)}")
        found.append(Tensor(value))
    return found
