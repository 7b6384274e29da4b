"""Recognizes the body of a Loop as one step of an LSTM, a GRU or a simple recurrent cell."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.ir import Tensor, concat, constant
from graphport.ir.rewrite import inputs_of, repeat
from graphport.ir.shapes import ELEMENTWISE
from graphport.passes.patterns import either_way, made_by, op_of, parts_of, producer, scalar, settings

_ACTIVATIONS = ("Sigmoid", "Tanh", "Relu", "HardSigmoid")
_REPEATABLE = ELEMENTWISE | {"Concat", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
_DEEPEST = 8  # nodes between a gate and its weights


class Body:
    """A Loop's body: what changes from one iteration to the next, and what does not."""

    def __init__(self, graph: ir.Graph, trips: Tensor) -> None:
        self.graph = graph
        self.trips = trips
        self.step, _, *self.states = map(Tensor, graph.inputs)
        self.results = [next(iter(made_by(y, "Identity")), y) for y in map(Tensor, graph.outputs[1:])]
        self._changing = set[ir.Value | None](graph.inputs)
        for node in graph:
            is_pure = not node.domain and node.op_type in _REPEATABLE | {"Constant"}
            if not is_pure or not self._changing.isdisjoint(node.inputs):
                self._changing.update(node.outputs)
        self._hoisted: dict[Tensor, Tensor] = {}

    def is_invariant(self, x: Tensor) -> bool:
        return x.value not in self._changing and not (x.value.is_initializer() and x.value.graph is self.graph)

    def outside(self, x: Any) -> Any:
        """An invariant tensor, computed ahead of the Loop."""
        if x is None or x.value.graph is not self.graph:
            return x
        if x.value.const_value is not None:
            return constant(x.known)
        if x not in self._hoisted:
            node = producer(x)
            self._hoisted.update(zip(map(Tensor, node.outputs), repeat(node, list(map(self.outside, inputs_of(node))))))
        return self._hoisted[x]

    def sequence_of(self, x: Tensor) -> Tensor | None:
        """The outer tensor of which `x` is this iteration's row, if the Loop goes through all of its rows."""
        rows, index = parts_of(x, 2, "Gather")
        if index != self.step or settings(x).get("axis", 0) or rows.rank != 3 or rows.value.graph is self.graph:
            return None
        return rows if self.trips.items is not None and self.trips.items.tolist() == rows.shape[0] else None


@dataclass(frozen=True)
class Term:
    """A summand of a gate: `source` times part of a matrix or, without a source, part of a bias."""

    source: Tensor | None
    weights: Tensor
    columns: range
    rows: range | None = None

    def part(self, body: Body) -> Tensor:
        weights = body.outside(self.weights)
        if self.rows is None:
            weights = weights.reshape(-1)
            return weights.expand(len(self.columns)) if weights.shape == (1,) else _cut(weights, self.columns)
        return _cut(_cut(weights, self.rows).transpose(), self.columns)


def _cut(x: Tensor, rows: range) -> Tensor:
    return x if len(rows) == x.shape[0] else x[rows.start : rows.stop]


Gate = list[Term]


@dataclass
class Cell:
    op_type: str
    states: list[Tensor]  # the hidden state, then an LSTM's memory
    results: list[Tensor]  # their next values, before any masking
    gates: list[Gate]  # in ONNX's order
    attributes: dict[str, Any]
    recurrent_bias: Gate = field(default_factory=list)  # of a GRU's last gate, where the reset gate scales it
    sequence: Tensor = field(init=False)
    mask: Tensor | None = field(init=False)

    @property
    def size(self) -> Any:
        return self.results[0].shape[1]

    def weights(self, body: Body) -> list[Tensor]:
        """ONNX's W, R and B."""

        def total(terms: Sequence[Term], *shape: Any) -> Tensor:
            parts = [term.part(body) for term in terms]
            return functools.reduce(operator.add, parts) if parts else constant(np.zeros(shape, np.float32))

        def inputs(gate: Gate) -> Gate:
            return [term for term in gate if term.source is not None and term.source != self.states[0]]

        w = [total(inputs(gate), self.size, self.sequence.shape[2]) for gate in self.gates]
        r = [total([t for t in gate if t.source == self.states[0]], self.size, self.size) for gate in self.gates]
        biases = [[term for term in gate if term.source is None] for gate in self.gates]
        b = [total(terms, self.size) for terms in (*biases, *[[]] * (len(biases) - 1), self.recurrent_bias)]
        return [concat(parts)[None] for parts in (w, r, b)]


def find_cell(body: Body) -> Cell | None:
    updates = {}
    masks = set()
    for state, result in zip(body.states, body.results):
        if state.dtype != np.float32 or state.rank != 2 or not isinstance(state.shape[1], int):
            return None
        mask, chosen, other = parts_of(result, 3, "Where")
        is_masked = other == state and (rows := body.sequence_of(mask)) is not None and rows.shape[2] == 1
        updates[state] = (chosen, rows) if is_masked else (result, None)
    for cell in itertools.chain.from_iterable(find(body, updates) for find in (_lstms, _grus, _simple_cells)):
        sources = {term.source for gate in cell.gates for term in gate} - {None, cell.states[0]}
        sequences = {body.sequence_of(source) for source in sources if source is not None}
        masks = {updates[state][1] for state in cell.states}
        widths = {x.shape[1] for x in (*cell.states, *cell.results)} | {len(t.columns) for g in cell.gates for t in g}
        if len(sequences) == len(masks) == len(widths) == 1 and None not in sequences and cell.size:
            (cell.sequence,), (cell.mask,) = sequences, masks  # type: ignore[assignment]
            cell.attributes["hidden_size"] = cell.size
            return cell
    return None


Updates = dict[Tensor, tuple[Tensor, Tensor | None]]  # each state's next value, and the mask under which it is taken


def _lstms(body: Body, updates: Updates) -> Iterator[Cell]:
    """c' = f · c + i · g, h' = o · act(c')."""
    for (h, (hidden, _)), (c, (memory, _)) in itertools.permutations(updates.items(), 2):
        outputs = [
            (o, squashed) for o, squashed in either_way(hidden, "Mul") if made_by(squashed, *_ACTIVATIONS) == [memory]
        ]
        for (o, squashed), (kept, added) in itertools.product(outputs, either_way(memory, "Add")):
            for f, (i, g) in itertools.product(_cofactors(kept, c), either_way(added, "Mul")):
                gates = [_gate(body, gate) for gate in (i, o, f, g)]
                if _activations(i) == _activations(o) == _activations(f) and None not in gates:
                    yield Cell("LSTM", [h, c], [hidden, memory], gates, _activations(i, g, squashed))  # type: ignore[arg-type]


def _grus(body: Body, updates: Updates) -> Iterator[Cell]:
    """h' = z · h + (1 - z) · g, where a reset gate scales h's part in g, before or after its weights."""
    for h, (hidden, _) in updates.items():
        for kept, added in either_way(hidden, "Add"):
            for z, (rest, g) in itertools.product(_cofactors(kept, h), either_way(added, "Mul")):
                one, same = parts_of(rest, 2, "Sub")
                if scalar(one) != 1 or same != z or not made_by(g, *_ACTIVATIONS) or not (update := _gate(body, z)):
                    continue
                for r, gate, bias, is_late in _resets(body, made_by(g, *_ACTIVATIONS)[0], h):
                    if _activations(r) == _activations(z) and (reset := _gate(body, r)):
                        given = _activations(z, g) | {"linear_before_reset": is_late}
                        yield Cell("GRU", [h], [hidden], [update, reset, gate], given, bias)


def _resets(body: Body, total: Tensor, h: Tensor) -> Iterator[tuple[Tensor, Gate, Gate, bool]]:
    """The reset gate; the terms of `total` without it; the bias that it scales; whether it comes after the weights."""
    columns = _columns(total)
    if terms := _terms(body, total, columns):
        for scaled in {term.source for term in terms if term.source is not None and term.source != h}:
            for r in _cofactors(scaled, h) if all(term.source != h for term in terms) else ():
                yield r, [replace(term, source=h) if term.source == scaled else term for term in terms], [], False
    for plain, scaled in either_way(total, "Add"):
        for r, recurrent in either_way(scaled, "Mul"):
            ours = _terms(body, plain, columns)
            theirs = _terms(body, recurrent, columns)
            if ours and theirs and all(t.source != h for t in ours) and all(t.source in (h, None) for t in theirs):
                bias = [term for term in theirs if term.source is None]
                yield r, ours + [term for term in theirs if term.source is not None], bias, True


def _simple_cells(body: Body, updates: Updates) -> Iterator[Cell]:
    for h, (hidden, _) in updates.items():
        if gate := _gate(body, hidden):
            yield Cell("RNN", [h], [hidden], [gate], _activations(hidden))


def _activations(*results: Tensor) -> dict[str, object]:
    """The attributes that name the activations which gave these."""
    attributes: dict[str, object] = {"activations": [op_of(y) for y in results]}
    lines = [settings(y) for y in results if op_of(y) == "HardSigmoid"]
    if lines:
        attributes["activation_alpha"] = [line.get("alpha", 0.2) for line in lines]
        attributes["activation_beta"] = [line.get("beta", 0.5) for line in lines]
    return attributes


def _cofactors(product: Tensor, factor: Tensor) -> list[Tensor]:
    return [other for other, known in either_way(product, "Mul") if known == factor]


def _columns(x: Tensor) -> range:
    return range(x.shape[-1] if x.rank and isinstance(x.shape[-1], int) else 0)


def _gate(body: Body, y: Tensor) -> Gate | None:
    operands = made_by(y, *_ACTIVATIONS)
    return _terms(body, operands[0], _columns(y)) if operands else None


def _terms(body: Body, y: Tensor, columns: range, depth: int = _DEEPEST) -> Gate | None:
    """These columns of `y`, as a sum of matrix products and biases."""
    kind = op_of(y)
    if body.is_invariant(y):
        return [Term(None, y, columns)] if set(y.shape[:-1]) <= {1} and (not y.rank or _columns(y)) else None
    if kind is None or y.rank != 2 or not 0 < columns.stop <= len(_columns(y)) or depth == 0:
        return None
    first, *others = made_by(y, kind) or [y]
    if kind == "Add":
        parts = [_terms(body, operand, columns, depth - 1) for operand in (first, *others)]
        return None if None in parts else [term for part in parts for term in part or ()]
    if kind == "MatMul" and body.is_invariant(others[0]) and others[0].rank == 2:
        joined = op_of(first) == "Concat" and settings(first)["axis"] in (1, -1)
        sources = made_by(first, "Concat") if joined else [first]
        ends = list(itertools.accumulate(len(_columns(source)) for source in sources))
        terms = [Term(x, others[0], columns, range(end - len(_columns(x)), end)) for x, end in zip(sources, ends)]
        return terms if all(term.rows for term in terms) and ends[-1] == others[0].shape[0] else None
    offset = _offset(y, first, *others) if kind in ("Split", "Slice") else None
    if offset is None:
        return None
    return _terms(body, first, range(columns.start + offset, columns.stop + offset), depth - 1)


def _offset(y: Tensor, whole: Tensor, *bounds: Tensor | None) -> int | None:
    """The column of `whole` at which its part `y` begins."""
    if op_of(y) == "Split":
        before = [_columns(Tensor(value)) for value in producer(y).outputs[: y.value.index()]]
        return sum(map(len, before)) if settings(y).get("axis") in (1, -1) and all(before) else None
    starts, _, axes, steps = (None if x is None else x.const for x in (*bounds, None, None)[:4])
    is_dense = len(bounds) < 4 or (steps is not None and (steps == 1).all())
    if starts is None or axes is None or axes.tolist() not in ([1], [-1]) or not is_dense:
        return None
    return _columns(whole)[starts.item() :].start
