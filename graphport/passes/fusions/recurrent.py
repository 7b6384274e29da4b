"""Turns a Loop whose body is an LSTM, GRU or simple recurrent cell into ONNX's op, with or without a mask."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.ir import Tensor, arange, concat, op, values, where
from graphport.ir.infer import never_stops
from graphport.ir.rewrite import inputs_of
from graphport.passes.fusions.cells import Body, Cell, find_cell
from graphport.passes.patterns import filling, made_by, parts_of, reversed_axis

_LARGEST_BODY = 200  # nodes; no cell needs as many


def fuse_loop(node: ir.Node) -> list[Tensor] | None:
    if (node.domain, node.op_type) != ("", "Loop") or node.inputs[0] is None:
        return None
    graph = node.attributes["body"].as_graph()
    if len(graph) > _LARGEST_BODY or not never_stops(node.inputs[1], graph):
        return None
    if any(not isinstance(v.type, ir.TensorType) or v.shape is None for v in values.values_in(graph)):
        return None
    trips, _, *first = inputs_of(node)
    body = Body(graph, trips)
    cell = find_cell(body)
    if cell is None:
        return None
    updates = {state: result for state, result in zip(body.states, body.results) if state not in cell.states}
    stacked = body.results[len(body.states) :]
    if not all(_is_output(body, cell, result) for result in (*updates.values(), *stacked)):
        return None
    run = _Run(body, cell, first)
    last = run.last | {state: concat([run.start[state][None], run.rows(y)])[-1] for state, y in updates.items()}
    return [*(last[state] for state in body.states), *map(run.rows, stacked)]


def _is_output(body: Body, cell: Cell, y: Tensor) -> bool:
    """Whether `y` is the cell's output, for which a masked step puts the one before or something fixed."""
    if cell.mask is None:
        return y == cell.results[0]

    def fallback(result: Tensor) -> Tensor | None:
        mask, chosen, other = parts_of(result, 3, "Where")
        return other if chosen == cell.results[0] and body.sequence_of(mask) == cell.mask else None

    other = fallback(y)
    if other is None or y.shape[1:] != (cell.size,):
        return False
    if other in body.states:
        return fallback(body.results[body.states.index(other)]) == other
    return body.is_invariant(other) or (filling(other) == 0 and other.shape == cell.results[0].shape)


class _Run:
    """The fused op, and what follows from its results."""

    outputs: Tensor

    def __init__(self, body: Body, cell: Cell, first: list[Tensor]) -> None:
        self.body = body
        self.cell = cell
        x = cell.sequence
        batch = cell.sequence.dims(1, 2)
        for other in (*first, cell.mask):  # any of them may have a batch of 1, which the Loop would broadcast
            if other is not None and other.shape[-2] != x.shape[1]:
                batch = where(batch.eq(1), other.dims(-2, -1), batch)
        x = x.expand(1, batch, 1)
        self.start = {state: value.expand(batch, 1) for state, value in zip(body.states, first)}
        if cell.mask is not None:
            self.live = cell.mask.expand(1, batch, 1)
            self._run_masked(x)
        elif reversed_axis(x) == 0:
            self._run(made_by(x, "Slice")[0], direction="reverse")
            self.outputs = self.outputs[::-1]
        else:
            self._run(x)

    def _run(self, x: Tensor, lengths: Tensor | None = None, **given: Any) -> None:
        cell = self.cell
        initial = [None if filling(self.start[state]) == 0 else self.start[state][None] for state in cell.states]
        inputs = x, *cell.weights(self.body), lengths, *initial
        y, *last = getattr(op, cell.op_type)(*inputs, outputs=1 + len(initial), **cell.attributes, **given)
        self.outputs = y.squeeze(1)
        self.last = {state: value.squeeze(0) for state, value in zip(cell.states, last)}

    def _run_masked(self, x: Tensor) -> None:
        """The op can only skip steps at the end, so each sample's live steps move to the front."""
        ones = self.live.astype(np.int64)
        steps = arange(x.dim(0))[:, None, None]
        self.counts = op.CumSum(ones, 0)
        lengths = ones.sum(0)
        places = where(self.live, self.counts - 1, lengths + steps - self.counts)
        packed = op.ScatterElements(x, places.expand(x.dims()), x, axis=0)
        self._run(packed, op.Max(lengths[:, 0], 1).astype(np.int32))
        self.last = {state: where(lengths > 0, value, self.start[state]) for state, value in self.last.items()}

    def rows(self, y: Tensor) -> Tensor:
        """The value of one of the body's results at every step."""
        if self.cell.mask is None:
            return self.outputs
        other = made_by(y, "Where")[2]
        history = concat([self.start.get(other, self.start[self.cell.states[0]])[None], self.outputs])
        latest = op.GatherElements(history, self.counts.expand(self.outputs.dims()), axis=0)
        if other in self.start:
            return latest
        return where(self.live, latest, self.body.outside(other) if self.body.is_invariant(other) else 0)
