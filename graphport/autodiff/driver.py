"""The backward sweep: finds the path, calls the rules, and does their chores."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from graphport.autodiff import paths
from graphport.autodiff.registry import (
    BROADCASTING_OPS,
    DEFINITIONS,
    RULES,
    SEVERAL_OUTPUTS,
    Gradients,
    Incoming,
    Update,
)
from graphport.errors import GraphportError, NotDifferentiable
from graphport.ir import Iteration, Tensor, arange, dims, full, loop, op, rank_of, values, vector, where, zeros_like
from graphport.ir.own import OWN_OPS, own
from graphport.ir.rewrite import Results, as_list, call, expand, outputs_of
from graphport.ir.tensor import builder_of
from graphport.schemas.nd4j import gradientbackwards

Seeds = Iterable[tuple[Tensor, Tensor | None]]

_BACKPROP_ADVICE = "A backprop op has none; lower the graph first (`gp.lower`, or --lower) to get higher orders."
_ADVICE = "Differentiate for tensors that lie after these nodes, or cut them off with --inputs or --outputs."


def backward(seeds: Mapping[Tensor, Tensor | None], wrt: Sequence[Tensor]) -> list[Tensor]:
    """Add the gradients for `wrt` to the open `GraphBuilder`. They are zeros where nothing leads to a seed.

    `seeds` maps each result to its incoming gradient; None differentiates the result's sum.
    """
    builder = builder_of([*seeds, *wrt])
    with builder:
        nodes = list(builder.model.graph)
        _require_derivatives(nodes, seeds, wrt)  # before anything asks for the types that an unknown op hides
        with builder.labeled("gradient"):
            started = [(y, _start(y, g)) for y, g in seeds.items()]
        return or_zeros(sweep(nodes, started, wrt), wrt)


def sweep(nodes: Sequence[ir.Node], seeds: Seeds, wrt: Sequence[Tensor]) -> list[Tensor | None]:
    """Carry `seeds` back through `nodes`, adding to the current scope. None stands for zero."""
    builder = builder_of(())
    given = [(y, g) for y, g in seeds if g is not None]
    path, wanted = _require_derivatives(nodes, [y for y, _ in given], wrt)
    screened = paths.screened(nodes)
    totals = _Totals()
    for y, g in given:
        totals.add(y, g)
    for node in path:
        incoming = [totals.get(value) for value in node.outputs]
        if all(g is None for g in incoming):
            continue
        sources = [Tensor(value) if value in wanted else None for value in paths.operands(node)]
        try:
            with builder.labeled(f"{node.name or node.outputs[0].name}/gradient"):
                gradients = _differentiate(node, incoming, sources, node in screened)
                for x, gradient in zip(sources, gradients):
                    if x is not None and gradient is not None:
                        totals.add(x, gradient)
        except GraphportError as error:
            raise error.at(node.op_type, node.name) from None
    return [totals.get(x.value) for x in wrt]


class _Totals(dict[ir.Value, Tensor]):
    """The gradient of each value so far."""

    def add(self, x: Tensor, g: Tensor | Update) -> None:
        before = self.get(x.value)
        if not isinstance(g, Tensor):
            self[x.value] = _shaped_like(g(before), x)
        elif before is None:
            self[x.value] = _shaped_like(g, x)
        else:
            self[x.value] = add(before, _shaped_like(g, x))


def pullback(forward: Callable[[], Results], incoming: Incoming, wrt: Incoming) -> list[Tensor | None]:
    """Differentiate the nodes that `forward` adds. Those that the gradients do not need are pruned later."""
    builder = builder_of(())
    start = len(builder.added)
    results = as_list(forward())
    nodes = [node for node in builder.added[start:] if node.graph is builder.scope]
    distinct = [x for x in dict.fromkeys(wrt) if x is not None]
    gradients = sweep(nodes, zip(results, incoming), distinct)
    found: dict[Tensor | None, Tensor | None] = dict(zip(distinct, gradients))
    return [found.pop(x, None) for x in wrt]  # an input given twice is counted once


def or_zeros(gradients: Incoming, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [zeros(x) if g is None else g for g, x in zip(gradients, tensors)]


def is_sequence(x: Tensor) -> bool:
    return isinstance(x.value.type, ir.SequenceType)


def zeros(x: Tensor) -> Tensor:
    """A gradient of nothing. That of a sequence is a sequence as long, in which a scalar stands for any shape."""
    return zero_sequence(op.SequenceLength(x), x) if is_sequence(x) else zeros_like(x)


def zero_sequence(length: Tensor, like: Tensor) -> Tensor:
    return _of_any_shape(op.SplitToSequence(full(length, 0, like.dtype), keepdims=0))


def add(a: Tensor, b: Tensor) -> Tensor:
    if not is_sequence(a):
        return a + b

    def append(i: Tensor, total: Tensor) -> Iteration:
        return None, [op.SequenceInsert(total, op.SequenceAt(a, i) + op.SequenceAt(b, i))], []

    return loop(append, [op.SequenceEmpty(dtype=a.dtype)], trips=op.SequenceLength(a))[0]


def unbroadcast(g: Tensor, x: Tensor) -> Tensor:
    """`g.sum_like(x)`, for unknown ranks too."""
    if g.known_shape is not None and x.known_shape is not None:
        return g.sum_like(x)
    rank = rank_of(g)
    padded = vector(full(rank - rank_of(x), 1, np.int64), x.dims())
    broadcast_axes = op.Compress(arange(rank), padded.eq(1), axis=0)
    return g.sum(broadcast_axes, keepdims=True).reshape(x.dims())


def _start(y: Tensor, g: Tensor | None) -> Tensor:
    one = gradientbackwards(y).astype(y.dtype)
    return one.expand(y.dims()) if g is None else g * one


def _require_derivatives(
    nodes: Sequence[ir.Node], outputs: Iterable[Tensor], wrt: Sequence[Tensor]
) -> tuple[list[ir.Node], set[ir.Value]]:
    opset = builder_of(()).opset
    varied = paths.varying(nodes, [x.value for x in wrt], opset)
    path, reached = paths.leading_to(nodes, [y.value for y in outputs], varied)
    if missing := paths.obstacles(path, varied, opset):
        raise NotDifferentiable(missing, _advice(missing))
    return path, reached


def _advice(op_types: Collection[str]) -> str:
    backprop_ops = [name for name in op_types if name in OWN_OPS and OWN_OPS[name].backprop]
    advice = []
    if len(backprop_ops) < len(op_types):
        advice.append(_ADVICE)
    if backprop_ops:
        advice.append(_BACKPROP_ADVICE)
    return " ".join(advice)


def _differentiate(node: ir.Node, incoming: Incoming, sources: Incoming, is_screened: bool) -> Gradients:
    """`sources` has each operand that needs a gradient, and None for the others."""
    rule = RULES.get(node.op_type)
    takes_lists = node.op_type in SEVERAL_OUTPUTS
    uses_later_outputs = any(g is not None for g in incoming[1:])
    if rule is None or (uses_later_outputs and not takes_lists):
        return pullback(lambda: _define(node), incoming, sources)
    offered = {"wanted": [x is not None for x in sources], "node": node}
    extras = {name: extra for name, extra in offered.items() if name in rule.keywords}
    if takes_lists:
        gradients = call(rule.function, node, incoming, outputs_of(node), **extras)
    else:
        gradients = call(rule.function, node, incoming[0], outputs_of(node)[0], **extras)
    if is_screened and incoming[0] is not None:
        gradients = [_without_dropped_nans(g, incoming[0]) for g in gradients]
    if node.op_type in BROADCASTING_OPS:
        gradients = [_summed_back(g, x) for g, x in zip(gradients, sources)]
    return gradients


def _without_dropped_nans(g: Tensor | Update | None, incoming: Tensor) -> Tensor | Update | None:
    if not isinstance(g, Tensor):
        return g
    return where(op.IsNaN(g) & incoming.eq(0), 0, g)


def _summed_back(g: Tensor | Update | None, x: Tensor | None) -> Tensor | None:
    if x is None or not isinstance(g, Tensor):
        return None
    return unbroadcast(g, x)


def _define(node: ir.Node) -> Results:
    """Add the node's computation again, in simpler ops."""
    if declared := own(node):
        results = call(declared.body, node)
    elif node.op_type in DEFINITIONS:
        results = call(DEFINITIONS[node.op_type].function, node)
    else:
        results = expand(node)
    if results is None:
        raise NotDifferentiable({node.op_type: [str(node.name)]}, _ADVICE)
    return results


def _shaped_like(g: Tensor, x: Tensor) -> Tensor:
    """A gradient has its tensor's shape. Saying so, in the same names, spares later rules their run-time checks."""
    if is_sequence(g):
        return _of_any_shape(g)
    if g.value.const_value is None and g.known_shape != x.known_shape:
        values.set_shape(g.value, dims.both(x.known_shape, g.known_shape))
    return g


def _of_any_shape(sequence: Tensor) -> Tensor:
    values.set_shape(sequence.value, None)
    return sequence
