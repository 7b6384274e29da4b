"""Recognizes the body of a Loop as one step of an LSTM, a GRU or a simple recurrent cell."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from graphport.ir import Tensor, concat, constant
from graphport.maths.arithmetic import sum_of
from graphport.passes.fusions.gates import ACTIVATIONS, Body, Gate, columns_of, gate_of, terms_of
from graphport.passes.patterns import either_way, op_of, parts_of, producer_attributes, scalar, source_of

Attributes = dict[str, object]


@dataclass
class Cell:
    op_type: str
    states: list[Tensor]  # the hidden state, then an LSTM's memory
    results: list[Tensor]  # their next values, before any masking
    gates: list[Gate]  # in ONNX's order
    attributes: Attributes
    recurrent_bias: Gate = field(default_factory=list)  # of a GRU's last gate, where the reset gate scales it
    sequence: Tensor = field(init=False)
    mask: Tensor | None = field(init=False)

    @property
    def size(self) -> int:
        return len(columns_of(self.results[0]))

    def weights(self, body: Body) -> list[Tensor]:
        """ONNX's W, R and B."""
        hidden = self.states[0]

        def total(terms: Gate, *shape: int) -> Tensor:
            parts = [term.part(body) for term in terms]
            return sum_of(*parts) if parts else constant(np.zeros(shape, np.float32))

        features = len(columns_of(self.sequence))
        w = []
        for gate in self.gates:
            of_inputs = [term for term in gate if term.source not in (None, hidden)]
            w.append(total(of_inputs, self.size, features))
        r = [total(_from(gate, hidden), self.size, self.size) for gate in self.gates]
        input_biases = [_from(gate, None) for gate in self.gates]
        recurrent_biases: list[Gate] = [[] for _ in self.gates[:-1]] + [self.recurrent_bias]
        b = [total(terms, self.size) for terms in input_biases + recurrent_biases]
        return [concat(parts)[None] for parts in (w, r, b)]


class _Update(NamedTuple):
    state: Tensor
    result: Tensor  # its next value
    mask: Tensor | None  # the sequence of flags under which that is taken


def find_cell(body: Body) -> Cell | None:
    if not all(state.dtype == np.float32 and state.rank == 2 and columns_of(state) for state in body.states):
        return None
    updates = [_update(body, state, result) for state, result in zip(body.states, body.results)]
    for cell in itertools.chain(_lstms(body, updates), _grus(body, updates), _simple_cells(body, updates)):
        terms = list(itertools.chain(*cell.gates))
        sources = [term.source for term in terms if term.source is not None and term.source != cell.states[0]]
        sequences = {body.sequence_of(source) for source in sources}
        masks = {update.mask for update in updates if update.state in cell.states}
        widths = {x.shape[1] for x in (*cell.states, *cell.results)} | {len(term.columns) for term in terms}
        if not len(sequences) == len(masks) == len(widths) == 1:
            continue
        (sequence,) = sequences
        if sequence is not None:
            cell.sequence = sequence
            (cell.mask,) = masks
            cell.attributes["hidden_size"] = cell.size
            return cell
    return None


def _update(body: Body, state: Tensor, result: Tensor) -> _Update:
    is_live, chosen, other = parts_of(result, 3, "Where")
    mask = body.sequence_of(is_live) if other == state else None
    if mask is not None and mask.shape[2] == 1:
        return _Update(state, chosen, mask)
    return _Update(state, result, None)


def _lstms(body: Body, updates: list[_Update]) -> Iterator[Cell]:
    """c' = f · c + i · g, h' = o · act(c')."""
    for hidden, memory in itertools.permutations(updates, 2):
        for o, squashed in either_way(hidden.result, "Mul"):
            if source_of(squashed, *ACTIVATIONS) != memory.result:
                continue
            for f, i, g in _blends(memory):
                gates = [gate_of(body, gate) for gate in (i, o, f, g)]
                if all(gates) and _activations(i) == _activations(o) == _activations(f):
                    states = [hidden.state, memory.state]
                    yield Cell("LSTM", states, [hidden.result, memory.result], gates, _activations(i, g, squashed))


def _grus(body: Body, updates: list[_Update]) -> Iterator[Cell]:
    """h' = z · h + (1 - z) · g, where a reset gate scales h's part in g, before or after its weights."""
    for hidden in updates:
        for z, complement, g in _blends(hidden):
            one, subtracted = parts_of(complement, 2, "Sub")
            total = source_of(g, *ACTIVATIONS)
            update_gate = gate_of(body, z)
            if scalar(one) != 1 or subtracted != z or total is None or not update_gate:
                continue
            for reset in _resets(body, total, hidden.state):
                reset_gate = gate_of(body, reset.r)
                if reset_gate and _activations(reset.r) == _activations(z):
                    gates = [update_gate, reset_gate, reset.others]
                    attributes = _activations(z, g) | {"linear_before_reset": reset.follows_weights}
                    yield Cell("GRU", [hidden.state], [hidden.result], gates, attributes, reset.bias)


def _simple_cells(body: Body, updates: list[_Update]) -> Iterator[Cell]:
    for hidden in updates:
        gate = gate_of(body, hidden.result)
        if gate:
            yield Cell("RNN", [hidden.state], [hidden.result], [gate], _activations(hidden.result))


def _blends(update: _Update) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The a, b and c for which the next value is a · state + b · c."""
    for kept, added in either_way(update.result, "Add"):
        for a in _cofactors(kept, update.state):
            for b, c in either_way(added, "Mul"):
                yield a, b, c


class _Reset(NamedTuple):
    r: Tensor
    others: Gate  # the terms of the sum, as if r were 1
    bias: Gate  # that r scales
    follows_weights: bool


def _resets(body: Body, total: Tensor, h: Tensor) -> Iterator[_Reset]:
    """The ways in which a reset gate may be at work in a sum."""
    columns = columns_of(total)
    terms = terms_of(body, total, columns)
    sources = dict.fromkeys(term.source for term in terms if term.source is not None)
    for scaled in () if h in sources else sources:
        for r in _cofactors(scaled, h):
            unscaled = [replace(term, source=h) if term.source == scaled else term for term in terms]
            yield _Reset(r, unscaled, [], follows_weights=False)

    for plain, scaled in either_way(total, "Add"):
        of_inputs = terms_of(body, plain, columns)
        for r, recurrent in either_way(scaled, "Mul"):
            of_state = terms_of(body, recurrent, columns)
            is_recurrent = bool(of_state) and all(term.source in (h, None) for term in of_state)
            if of_inputs and not _from(of_inputs, h) and is_recurrent:
                yield _Reset(r, of_inputs + _from(of_state, h), _from(of_state, None), follows_weights=True)


def _activations(*results: Tensor) -> Attributes:
    """The attributes that name the activations which gave these."""
    attributes: Attributes = {"activations": [op_of(y) for y in results]}
    lines = [producer_attributes(y) for y in results if op_of(y) == "HardSigmoid"]
    if lines:
        attributes["activation_alpha"] = [line.get("alpha", 0.2) for line in lines]
        attributes["activation_beta"] = [line.get("beta", 0.5) for line in lines]
    return attributes


def _cofactors(product: Tensor, factor: Tensor) -> list[Tensor]:
    return [other for other, known in either_way(product, "Mul") if known == factor]


def _from(gate: Gate, source: Tensor | None) -> Gate:
    """With None, the biases."""
    return [term for term in gate if term.source == source]
