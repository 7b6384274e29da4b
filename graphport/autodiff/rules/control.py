"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from graphport.autodiff import paths
from graphport.autodiff.driver import pullback, sweep, zeros
from graphport.autodiff.registry import Gradients, definition, gradient
from graphport.autodiff.rules.indexing import scatter_add
from graphport.autodiff.tape import Tape
from graphport.errors import Unsupported
from graphport.ir import Tensor, cond, loop, op, values, vector
from graphport.ir.rewrite import replay
from graphport.ir.tensor import builder_of
from graphport.maths.scan import scan

Incoming = Sequence[Tensor | None]


@gradient("If", several=True)
def if_(
    gs: Incoming,
    outs: list[Tensor],
    condition: Tensor,
    *,
    then_branch: ir.Graph,
    else_branch: ir.Graph,
    node: ir.Node,
    wanted: Sequence[bool],
) -> Gradients:
    """The branch that was taken is computed again, as far as its gradient needs it."""
    sources = [Tensor(value) for value, is_wanted in zip(paths.operands(node), wanted) if value and is_wanted]

    def through(branch: ir.Graph) -> Callable[[], list[Tensor]]:
        def gradients() -> list[Tensor]:
            incoming = [None if g is None else _as(g, result) for g, result in zip(gs, branch.outputs)]
            return _or_zeros(pullback(lambda: replay(branch, []), incoming, sources), sources)

        return gradients

    start = len(builder_of(()).added)
    results = iter(cond(condition, through(then_branch), through(else_branch)))
    if any(new.graph is not None and values.is_random(new) for new in builder_of(()).added[start:]):
        raise Unsupported("its gradient needs the random numbers that a branch drew, which are not kept")
    return [next(results) if is_wanted else None for is_wanted in wanted]


@gradient("Loop", several=True)
def loop_(
    gs: Incoming, outs: list[Tensor], *_: Tensor | None, body: ir.Graph, node: ir.Node, wanted: Sequence[bool]
) -> Gradients:
    """A second loop runs the iterations backwards. It carries the states' gradients and sums those of outer tensors."""
    operands = paths.operands(node)
    count = len(body.inputs) - 2
    formal = list(body.inputs[2:])
    results = list(body.outputs[1:])
    outer = [value for value, is_wanted in list(zip(operands, wanted))[len(node.inputs) :] if value and is_wanted]
    carried, outer = _active(body, wanted[2 : 2 + count], outer, [g is not None for g in gs])
    if not carried and not outer:
        return ()
    tape = Tape(node)
    deferred = {value: uses for value in outer if (uses := _deferrable_uses(value, body, tape))}
    summed = [Tensor(value) for value in outer if value not in deferred]
    sources = [*(Tensor(formal[k]) for k in carried), *summed]
    products = [Tensor(use.outputs[0]) for uses in deferred.values() for use in uses]
    partners = [Tensor(use.inputs[use.op_type == "Gather"]) for uses in deferred.values() for use in uses]  # type: ignore[arg-type]

    def step(j: Tensor, *state: Tensor) -> tuple[None, list[Tensor], list[Tensor]]:
        i = tape.count - 1 - j
        seeds = [(Tensor(results[k]), _as(g, results[k])) for k, g in zip(carried, state)]
        seeds += [(Tensor(y), _as(g[i], y)) for y, g in zip(results[count:], gs[count:]) if g is not None]
        seeds += zip(summed, state[len(carried) :])
        found = _or_zeros(sweep(list(body), seeds, [*sources, *products]), [*sources, *products])
        return None, found[: len(sources)], [*found[len(sources) :], *partners]

    first = [*_or_zeros([gs[k] for k in carried], [outs[k] for k in carried]), *map(zeros, summed)]
    last = loop(step, first, trips=tape.count)
    tape.supply(last[0].value.producer().attributes["body"].value)  # type: ignore[union-attr]
    totals = {x.value: total for x, total in zip(summed, last[len(carried) :])}
    stacks = zip(last[len(sources) :], last[len(sources) + len(products) :])
    for value, uses in deferred.items():
        parts = [_all_at_once(use, Tensor(value), *next(stacks)) for use in uses]
        totals[value] = sum(parts[1:], parts[0])
    initial = dict(zip(carried, last))
    return [None, None, *map(initial.get, range(count)), *map(totals.get, operands[2 + count :])]  # type: ignore[arg-type]


definition("Scan")(scan)


def _active(
    body: ir.Graph, starts_varied: Sequence[bool], outer: Collection[ir.Value], has_gradient: Sequence[bool]
) -> tuple[list[int], list[ir.Value]]:
    """The states and outer tensors through which a gradient passes in some iteration."""
    formal = body.inputs[2:]
    results = body.outputs[1:]
    nodes = list(body)
    changing = {k for k, is_varied in enumerate(starts_varied) if is_varied}
    while True:
        varied = paths.varying(nodes, [*outer, *(formal[k] for k in changing)], builder_of(()).opset)
        if not (more := {k for k in range(len(formal)) if results[k] in varied} - changing):
            break
        changing |= more
    useful = {k for k, has in enumerate(has_gradient) if has}
    while True:
        _, reached = paths.leading_to(nodes, [results[k] for k in useful], varied)
        if not (more := {k for k in changing if formal[k] in reached} - useful):
            break
        useful |= more
    return sorted(changing & useful), [value for value in outer if value in reached]


def _deferrable_uses(value: ir.Value, body: ir.Graph, tape: Tape) -> list[ir.Node]:
    """The uses of an outer tensor, if each takes a row of it or multiplies by it as a weight matrix.

    A gradient of the whole tensor in each iteration would then cost more than the iteration itself.
    """
    inside = set(values.graphs_in(body))
    uses = [(node, slot) for node, slot in value.uses() if node.graph in inside]
    for node, slot in uses:
        takes_row = (node.op_type, slot) == ("Gather", 0) and node.attributes.get_int("axis", 0) == 0
        multiplies = (node.op_type, slot) == ("MatMul", 1) and len(values.shape_of(value) or ()) == 2
        if not (takes_row or multiplies) or node.graph is not body or node.inputs[0] is node.inputs[1]:
            return []
        if not all(each and tape.is_stackable(each) for each in (*node.inputs, *node.outputs)):
            return []
    return [node for node, _ in uses]


def _all_at_once(use: ir.Node, x: Tensor, g: Tensor, partner: Tensor) -> Tensor:
    """The gradient of x from one use in all iterations. The reshapes also mend the stacks of a loop that never ran."""

    def rows(stacked: Tensor, number: Tensor, rest: Tensor) -> Tensor:
        return op.Reshape(stacked, vector(number, rest), allowzero=1)

    if use.op_type == "Gather":
        return scatter_add(rows(g, partner.size(), x.dims(1)), op.Reshape(partner, [-1]), 0, x.dim(0))
    number = g.size() / op.Max(x.dim(1), 1)
    return op.Gemm(rows(partner, number, x.dim(0)), rows(g, number, x.dim(1)), transA=1)


def _as(g: Tensor, value: ir.Value) -> Tensor:
    """`g` with the shape that `value` has in this branch or iteration, which need not hold elsewhere."""
    if g.known_shape == values.shape_of(value) or g.const is not None:
        return g
    copy = op.Identity(g)
    values.set_shape(copy.value, values.shape_of(value))
    return copy


def _or_zeros(gradients: Incoming, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [zeros(x) if g is None else g for g, x in zip(gradients, tensors)]
