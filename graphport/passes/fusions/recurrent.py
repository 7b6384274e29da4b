"""Turns a Loop whose body is an LSTM, GRU or simple recurrent cell into ONNX's op, with or without a mask."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from graphport.ir import Tensor, arange, concat, op, values, where
from graphport.ir.infer import never_stops
from graphport.ir.rewrite import inputs_of
from graphport.ir.tensor import emit
from graphport.passes.fusions.cells import Cell, find_cell
from graphport.passes.fusions.gates import Body
from graphport.passes.patterns import filling, made_by, parts_of, reversed_axis

_LARGEST_BODY = 200  # nodes; no cell needs as many


def fuse_loop(node: ir.Node) -> list[Tensor] | None:
    if not _is_counted_loop(node):
        return None
    trips, _, *first_states = inputs_of(node)
    body = Body(node.attributes["body"].as_graph(), trips)
    cell = find_cell(body)
    if cell is None:
        return None
    other_updates = {state: result for state, result in zip(body.states, body.results) if state not in cell.states}
    stacked = body.results[len(body.states) :]
    if not all(_is_output(body, cell, result) for result in (*other_updates.values(), *stacked)):
        return None

    run = _Run(body, cell, first_states)
    last = dict(run.last)
    for state, result in other_updates.items():
        last[state] = concat([run.start[state][None], run.at_every_step(result)])[-1]
    return [last[state] for state in body.states] + [run.at_every_step(result) for result in stacked]


def _is_counted_loop(node: ir.Node) -> bool:
    """A small one, whose tensors all have known ranks."""
    if node.domain or node.op_type != "Loop" or node.inputs[0] is None:
        return False
    body = node.attributes["body"].as_graph()
    if len(body) > _LARGEST_BODY or not never_stops(node.inputs[1], body):
        return False
    return all(isinstance(value.type, ir.TensorType) and value.shape is not None for value in values.values_in(body))


def _is_output(body: Body, cell: Cell, y: Tensor) -> bool:
    """Whether `y` is the cell's output, for which a masked step puts the one before or something fixed."""
    hidden = cell.results[0]
    if cell.mask is None:
        return y == hidden

    def when_masked(result: Tensor) -> Tensor | None:
        mask, chosen, other = parts_of(result, 3, "Where")
        return other if chosen == hidden and body.sequence_of(mask) == cell.mask else None

    other = when_masked(y)
    if other is None or y.shape[1:] != (cell.size,):
        return False
    if other in body.states:
        return when_masked(body.results[body.states.index(other)]) == other
    return body.is_invariant(other) or (filling(other) == 0 and other.shape == hidden.shape)


class _Run:
    """The fused op, and what follows from its results."""

    last: dict[Tensor, Tensor]  # by state
    _outputs: Tensor  # [steps, batch, units]

    def __init__(self, body: Body, cell: Cell, first_states: list[Tensor]) -> None:
        self._body = body
        self._cell = cell
        batch = _batch_size(cell, first_states)
        x = cell.sequence.expand(1, batch, 1)
        self.start = {state: value.expand(batch, 1) for state, value in zip(body.states, first_states)}
        if cell.mask is not None:
            self._live = cell.mask.expand(1, batch, 1)
            self._run_masked(x)
        elif reversed_axis(x) == 0:
            self._run(made_by(x, "Slice")[0], direction="reverse")
            self._outputs = self._outputs[::-1]
        else:
            self._run(x)

    def at_every_step(self, y: Tensor) -> Tensor:
        """One of the body's results, stacked."""
        if self._cell.mask is None:
            return self._outputs
        when_masked = made_by(y, "Where")[2]
        first = self.start.get(when_masked, self.start[self._cell.states[0]])
        history = concat([first[None], self._outputs])
        latest = op.GatherElements(history, self._live_so_far.expand(self._outputs.dims()), axis=0)
        if when_masked in self.start:
            return latest
        filler = self._body.outside(when_masked) if self._body.is_invariant(when_masked) else 0
        return where(self._live, latest, filler)

    def _run(self, x: Tensor, lengths: Tensor | None = None, direction: str | None = None) -> None:
        cell = self._cell
        firsts = [self.start[state] for state in cell.states]
        starts = [None if filling(first) == 0 else first[None] for first in firsts]
        inputs = [x, *cell.weights(self._body), lengths, *starts]
        y, *last = emit(cell.op_type, *inputs, outputs=1 + len(starts), **cell.attributes, direction=direction)
        self._outputs = y.squeeze(1)
        self.last = {state: value.squeeze(0) for state, value in zip(cell.states, last)}

    def _run_masked(self, x: Tensor) -> None:
        """The op can only skip steps at the end, so each sample's live steps move to the front."""
        ones = self._live.astype(np.int64)
        steps = arange(x.dim(0))[:, None, None]
        self._live_so_far = op.CumSum(ones, 0)
        lengths = ones.sum(0)
        places = where(self._live, self._live_so_far - 1, lengths + steps - self._live_so_far)
        packed = op.ScatterElements(x, places.expand(x.dims()), x, axis=0)
        self._run(packed, op.Max(lengths[:, 0], 1).astype(np.int32))
        self.last = {state: where(lengths > 0, value, self.start[state]) for state, value in self.last.items()}


def _batch_size(cell: Cell, first_states: list[Tensor]) -> Tensor:
    """Any of the operands may have a batch of 1, which the Loop would broadcast."""
    batch = cell.sequence.dims(1, 2)
    for other in (*first_states, cell.mask):
        if other is not None and other.shape[-2] != cell.sequence.shape[1]:
            batch = where(batch.eq(1), other.dims(-2, -1), batch)
    return batch
