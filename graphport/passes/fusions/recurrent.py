"""Turns a Loop whose body is an LSTM, GRU or simple recurrent cell into ONNX's op, with or without a mask."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.ir import Tensor, arange, concat, op, values, vector, where
from graphport.ir.infer import never_stops
from graphport.ir.rewrite import inputs_of
from graphport.passes.fusions.cells import Body, Cell, find_cell
from graphport.passes.patterns import Rules, made_by, op_of, producer, settings

guards = Rules()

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
    if cell is None or not all(_is_given(body, cell, index) for index in range(len(body.results))):
        return None
    return _fused(body, cell, first)


def _is_given(body: Body, cell: Cell, index: int) -> bool:
    """Whether one of the body's results follows from what the fused op returns."""
    result, state = body.results[index], body.states[index] if index < len(body.states) else None
    if state in cell.states:
        return True
    mask, chosen, other = made_by(result, "Where") or (None, result, None)
    is_held = other in (cell.states[0], state) or result in body.results[: len(body.states)]
    is_zeroed = other is None or body.is_invariant(other)
    is_known = chosen == cell.results[0] and (mask is None) == (cell.mask is None)
    if mask is not None and body.sequence_of(mask) != cell.mask:
        return False
    return is_known and (is_held or is_zeroed) and result.shape[1:] == chosen.shape[1:] and result.rank == 2


def _fused(body: Body, cell: Cell, first: Sequence[Tensor]) -> list[Tensor]:
    x, mask = cell.sequence, cell.mask
    start = dict(zip(body.states, first))
    batch = x.dims(1, 2)
    others = [*first, *([] if mask is None else [mask])]
    for other in others:  # any of them may have a batch of 1, which the Loop would broadcast
        axis = other.rank - 2
        if other.shape[axis] != x.shape[1]:
            batch = where(batch.eq(1), other.dims(axis, axis + 1), batch)
    x = x.expand(1, batch, 1)
    start = {state: value.expand(batch, cell.size) for state, value in start.items()}
    initial = [None if _is_zero(value) else value[None] for value in (start[state] for state in cell.states)]
    weights = cell.weights(body)

    def run(inputs: Tensor, lengths: Tensor | None) -> list[Tensor]:
        fused = getattr(op, cell.op_type)
        y, *last = fused(inputs, *weights, lengths, *initial, outputs=1 + len(initial), **cell.attributes)
        return [y.squeeze(1), *(state.squeeze(0) for state in last)]

    if mask is None:
        y, *last = run(x, None)
        held = lambda before: y  # noqa: E731
    else:
        # The op can only skip steps at the end, so each sample's live steps move to the front, and back afterwards.
        live = mask.expand(1, batch, 1)
        counts, steps = op.CumSum(live.astype(np.int64), 0), arange(x.dim(0))[:, None, None]
        lengths = live.astype(np.int64).sum(0)
        places = where(live, counts - 1, lengths + steps - counts)
        packed, *last = run(op.ScatterElements(x, places.expand(x.dims()), x, axis=0), lengths[:, 0].astype(np.int32))
        last = [where(lengths > 0, value, start[state]) for value, state in zip(last, cell.states)]

        def held(before: Tensor) -> Tensor:
            return op.GatherElements(concat([before[None], packed]), counts.expand(packed.dims()), axis=0)

    def sequence(result: Tensor) -> Tensor:
        other = made_by(result, "Where")[2] if mask is not None else None
        if other is None or other in start:
            return held(start[cell.states[0] if other is None else other])
        return where(live, held(start[cell.states[0]]), body.outside(other))

    finals = dict(zip(cell.states, last))
    for state, result in zip(body.states, body.results):
        if state not in finals:
            finals[state] = concat([start[state][None], sequence(result)])[-1]
    return [*(finals[state] for state in body.states), *map(sequence, body.results[len(body.states) :])]


def _is_zero(x: Tensor) -> bool:
    if op_of(x) == "ConstantOfShape":
        return not np.any(settings(x).get("value", 0))
    return x.const is not None and not x.const.any()


@guards.on("LSTM", "GRU", "RNN")
def _never_empty(y: Tensor, x: Tensor, *rest: Tensor | None, layout: int = 0, **given: Any) -> list[Tensor] | None:
    """onnxruntime aborts the whole process on an empty batch, so one that may be empty gets a spare sample and step."""
    if layout or all(isinstance(dim, int) and dim for dim in x.shape[:2]):
        return None
    sizes, inputs = x.dims(0, 2), [*rest, *[None] * 4][:7]
    spare = sizes.eq(0).astype(np.int64)
    if inputs[3] is not None:
        inputs[3] = op.Pad(inputs[3], vector(0, spare[1:]))
    starts = inputs[4:6]
    inputs[4:6] = [None if start is None else op.Pad(start, vector(0, 0, 0, 0, spare[1:], 0)) for start in starts]
    count = len(producer(y).outputs)
    whole, *last = getattr(op, str(op_of(y)))(op.Pad(x, vector(0, 0, 0, spare, 0)), *inputs, outputs=count, **given)
    last = [
        where(sizes[:1] > 0, state[:, : sizes[1:]], 0 if start is None else start) for state, start in zip(last, starts)
    ]
    return [op.Slice(whole, [0, 0], sizes, [0, 2]), *last]
