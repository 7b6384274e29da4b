"""Reads a gate in the body of a Loop as a sum of matrix products and biases."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import onnx_ir as ir

from graphport.ir import Tensor, constant
from graphport.ir.rewrite import inputs_of, repeat
from graphport.ir.shapes import ELEMENTWISE
from graphport.passes.patterns import (
    before,
    made_by,
    numbers,
    op_of,
    parts_of,
    producer,
    producer_attributes,
    source_of,
)

ACTIVATIONS = ("Sigmoid", "Tanh", "Relu", "HardSigmoid")

_MOVING = {"Concat", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
_REPEATABLE = ELEMENTWISE | _MOVING | {"Constant"}
_DEEPEST = 8  # nodes between a gate and its weights


class Body:
    """A Loop's body: what changes from one iteration to the next, and what does not."""

    def __init__(self, graph: ir.Graph, trips: Tensor) -> None:
        self.graph = graph
        self.trips = trips
        self.step = Tensor(graph.inputs[0])
        self.states = [Tensor(value) for value in graph.inputs[2:]]
        self.results = [before(Tensor(value), "Identity") for value in graph.outputs[1:]]
        self._changing: set[ir.Value | None] = set(graph.inputs)
        for node in graph:
            is_pure = not node.domain and node.op_type in _REPEATABLE
            if not is_pure or not self._changing.isdisjoint(node.inputs):
                self._changing.update(node.outputs)
        self._hoisted: dict[ir.Value, Tensor] = {}

    def is_invariant(self, x: Tensor) -> bool:
        is_own_weight = x.value.is_initializer() and x.value.graph is self.graph
        return x.value not in self._changing and not is_own_weight

    def outside(self, x: Tensor) -> Tensor:
        """An invariant tensor, computed ahead of the Loop."""
        if x.value.graph is not self.graph:
            return x
        if x.known is not None:
            return constant(x.known)
        if x.value not in self._hoisted:
            node = producer(x)
            operands = [None if operand is None else self.outside(operand) for operand in inputs_of(node)]
            self._hoisted.update(zip(node.outputs, repeat(node, operands)))
        return self._hoisted[x.value]

    def sequence_of(self, x: Tensor) -> Tensor | None:
        """The outer tensor of which `x` is this iteration's row, if the Loop goes through all of its rows."""
        rows, index = parts_of(x, 2, "Gather")
        is_this_row = index == self.step and producer_attributes(x).get("axis", 0) == 0
        if not is_this_row or rows.rank != 3 or rows.value.graph is self.graph:
            return None
        trips = self.trips.items
        return rows if trips is not None and trips.tolist() == rows.shape[0] else None


@dataclass(frozen=True)
class Term:
    """A summand of a gate: `source` times part of a matrix or, without a source, part of a bias."""

    source: Tensor | None
    weights: Tensor
    columns: range
    rows: range | None = None

    def part(self, body: Body) -> Tensor:
        """As ONNX's recurrent ops hold it: with the units first."""
        weights = body.outside(self.weights)
        if self.rows is not None:
            return _cut(_cut(weights, self.rows).transpose(), self.columns)
        bias = weights.reshape(-1)
        return bias.expand(len(self.columns)) if bias.shape == (1,) else _cut(bias, self.columns)


Gate = list[Term]


def gate_of(body: Body, y: Tensor) -> Gate:
    """The terms that an activation turns into `y`; empty if it is no such thing."""
    total = source_of(y, *ACTIVATIONS)
    return [] if total is None else terms_of(body, total, columns_of(y))


def columns_of(x: Tensor) -> range:
    """Empty unless their number is known."""
    width = x.shape[-1] if x.rank else None
    return range(width if isinstance(width, int) else 0)


def terms_of(body: Body, y: Tensor, columns: range, depth: int = _DEEPEST) -> Gate:
    """These columns of `y`, as a sum of matrix products and biases; empty if they are none."""
    if body.is_invariant(y):
        is_bias = set(y.shape[:-1]) <= {1} and (not y.rank or bool(columns_of(y)))
        return [Term(None, y, columns)] if is_bias else []
    if y.rank != 2 or not 0 < columns.stop <= len(columns_of(y)) or depth == 0:
        return []
    op_type = op_of(y)
    if op_type == "Add":
        left, right = [terms_of(body, operand, columns, depth - 1) for operand in made_by(y, "Add")]
        return left + right if left and right else []
    if op_type == "MatMul":
        x, weights = made_by(y, "MatMul")
        return _products(x, weights, columns) if body.is_invariant(weights) and weights.rank == 2 else []
    whole = source_of(y, "Split", "Slice")
    if whole is None:
        return []
    offset = _offset(y, whole)
    if offset is None:
        return []
    return terms_of(body, whole, range(columns.start + offset, columns.stop + offset), depth - 1)


def _products(x: Tensor, weights: Tensor, columns: range) -> Gate:
    """Where `x` joins several tensors, each has its own rows of the matrix."""
    is_joined = op_of(x) == "Concat" and producer_attributes(x)["axis"] in (1, -1)
    sources = made_by(x, "Concat") if is_joined else [x]
    widths = [len(columns_of(source)) for source in sources]
    if not all(widths) or sum(widths) != weights.shape[0]:
        return []
    bounds = itertools.pairwise(itertools.accumulate(widths, initial=0))
    return [Term(source, weights, columns, range(start, stop)) for source, (start, stop) in zip(sources, bounds)]


def _offset(y: Tensor, whole: Tensor) -> int | None:
    """The column of `whole` at which its part `y` begins."""
    if op_of(y) == "Split":
        widths = [len(columns_of(Tensor(value))) for value in producer(y).outputs[: y.value.index()]]
        return sum(widths) if producer_attributes(y).get("axis") in (1, -1) and all(widths) else None
    _, *bounds = parts_of(y, 5, "Slice")
    starts, _, axes, steps = map(numbers, bounds)
    is_dense = bounds[3] is None or (steps is not None and (steps == 1).all())
    if starts is None or axes is None or axes.tolist() not in ([1], [-1]) or not is_dense:
        return None
    return columns_of(whole)[starts.item() :].start


def _cut(x: Tensor, rows: range) -> Tensor:
    return x if len(rows) == x.shape[0] else x[rows.start : rows.stop]
