"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphport.autodiff import paths
from graphport.autodiff.driver import or_zeros, pullback, sweep, zeros
from graphport.autodiff.registry import Gradients, Incoming, definition, gradient
from graphport.autodiff.rules.indexing import scatter_add
from graphport.autodiff.tape import Tape
from graphport.errors import Unsupported
from graphport.ir import Iteration, Tensor, cond, loop, op, values, vector
from graphport.ir.rewrite import inputs_of, replay
from graphport.ir.tensor import builder_of
from graphport.maths.scan import scan
from graphport.passes.patterns import producer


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
            return or_zeros(pullback(lambda: replay(branch, []), incoming, sources), sources)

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
    count = len(body.inputs) - 2
    captured = paths.operands(node)[len(node.inputs) :]
    outer = [value for value, is_wanted in zip(captured, wanted[len(node.inputs) :]) if value and is_wanted]
    carried, outer = _active(body, wanted[2 : 2 + count], outer, [g is not None for g in gs])
    if not carried and not outer:
        return ()
    states = [Tensor(body.inputs[2 + k]) for k in carried]
    next_states = [body.outputs[1 + k] for k in carried]
    stacked = [(y, g) for y, g in zip(body.outputs[1 + count :], gs[count:]) if g is not None]
    tape = Tape(node)
    deferred = [use for value in outer for use in _deferrable_uses(value, body, tape)]
    deferred_values = {use.outer.value for use in deferred}
    summed = [Tensor(value) for value in outer if value not in deferred_values]

    def step(j: Tensor, *running: Tensor) -> Iteration:
        i = tape.count - 1 - j
        seeds = [(Tensor(y), _as(g, y)) for y, g in zip(next_states, running)]
        seeds += [(Tensor(y), _as(g[i], y)) for y, g in stacked]
        seeds += zip(summed, running[len(states) :])
        wrt = [*states, *summed, *(use.result for use in deferred)]
        gradients = or_zeros(sweep(list(body), seeds, wrt), wrt)
        to_stack = [*gradients[len(running) :], *(use.partner for use in deferred)]
        return None, gradients[: len(running)], to_stack

    of_final_states = or_zeros([gs[k] for k in carried], [outs[k] for k in carried])
    results = loop(step, [*of_final_states, *map(zeros, summed)], trips=tape.count)
    tape.supply(producer(results[0]).attributes["body"].value)

    remaining = iter(results)
    of_first_states = dict(zip(carried, remaining))
    totals: dict[ir.Value | None, Tensor] = {x.value: total for x, total in zip(summed, remaining)}
    stacked_gradients = [next(remaining) for _ in deferred]
    for use, g, partners in zip(deferred, stacked_gradients, remaining):
        part = use.gradient(g, partners)
        source = use.outer.value
        totals[source] = totals[source] + part if source in totals else part
    return [None, None, *map(of_first_states.get, range(count)), *map(totals.get, captured)]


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
        more = {k for k in range(len(formal)) if results[k] in varied} - changing
        if not more:
            break
        changing |= more
    useful = {k for k, has in enumerate(has_gradient) if has}
    while True:
        _, reached = paths.leading_to(nodes, [results[k] for k in useful], varied)
        more = {k for k in changing if formal[k] in reached} - useful
        if not more:
            break
        useful |= more
    return sorted(changing & useful), [value for value in outer if value in reached]


@dataclass(frozen=True)
class _Use:
    """An iteration takes a row of an outer tensor, or multiplies by it as a weight matrix."""

    outer: Tensor
    partner: Tensor  # the row's index, or the other factor
    result: Tensor
    takes_row: bool

    def gradient(self, g: Tensor, partners: Tensor) -> Tensor:
        """From all iterations at once. The reshapes also mend the stacks of a loop that never ran."""
        x = self.outer
        if self.takes_row:
            rows = _as_rows(g, partners.size(), x.dims(1))
            return scatter_add(rows, op.Reshape(partners, [-1]), 0, x.dim(0))
        count = g.size() / op.Max(x.dim(1), 1)
        return op.Gemm(_as_rows(partners, count, x.dim(0)), _as_rows(g, count, x.dim(1)), transA=1)


def _deferrable_uses(value: ir.Value, body: ir.Graph, tape: Tape) -> list[_Use]:
    """All uses of an outer tensor, or none. Its whole gradient in each iteration would cost more than the iteration."""
    inside = set(values.graphs_in(body))
    uses = []
    for node, slot in value.uses():
        if node.graph not in inside:
            continue
        takes_row = (node.op_type, slot) == ("Gather", 0) and node.attributes.get_int("axis", 0) == 0
        multiplies = (node.op_type, slot) == ("MatMul", 1) and len(values.shape_of(value) or ()) == 2
        if not (takes_row or multiplies) or node.graph is not body or node.inputs[0] is node.inputs[1]:
            return []
        if not all(each and tape.is_stackable(each) for each in (*node.inputs, *node.outputs)):
            return []
        uses.append(_Use(Tensor(value), inputs_of(node)[1 - slot], Tensor(node.outputs[0]), takes_row))
    return uses


def _as_rows(stacked: Tensor, count: Tensor, row: Tensor) -> Tensor:
    return op.Reshape(stacked, vector(count, row), allowzero=1)


def _as(g: Tensor, value: ir.Value) -> Tensor:
    """`g` with the shape that `value` has in this branch or iteration, which need not hold elsewhere."""
    if g.known_shape == values.shape_of(value) or g.const is not None:
        return g
    copy = op.Identity(g)
    values.set_shape(copy.value, values.shape_of(value))
    return copy
