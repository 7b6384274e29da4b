"""Finds GELU, hard sigmoid, hard swish and layer normalization, however their arithmetic is spelled.

Each has a telltale op, such as Erf. The arithmetic that follows one is multiplied out, and compared with the formula.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from graphport.ir import Tensor, op
from graphport.ir.rewrite import Results
from graphport.passes.fusions import layer_norm
from graphport.passes.fusions.polynomials import ARITHMETIC, Polynomial, equals, expanded, term
from graphport.passes.patterns import (
    Patterns,
    either_way,
    first_of,
    is_about,
    made_by,
    op_of,
    producer_attributes,
    scalar,
)

Formula = Callable[[Tensor], Tensor | None]  # gives the fused op if a tensor is the formula's result

_REACH = 6  # nodes from the telltale op to the formula's result
_ARGUMENT_DEPTH = 3  # nodes from the formula's variable to the telltale op

_extensions = Patterns()  # of an op that is already fused


class _Suspicion(NamedTuple):
    formula: Formula
    distance: int  # from its telltale op


class Formulas:
    """A rule. It takes only float32, since ONNX's attributes could not hold the constants of float64."""

    def __init__(self) -> None:
        self._suspicions: dict[ir.Value | None, _Suspicion] = {}
        self._extend = first_of(_extensions, layer_norm.extensions)

    def __call__(self, node: ir.Node) -> Results | None:
        y = Tensor(node.outputs[0])
        if y.value.dtype != ir.DataType.FLOAT:
            return None
        formula = _suspected_at(y)
        if formula is not None:
            self._suspicions[y.value] = _Suspicion(formula, 0)
        elif node.op_type in ARITHMETIC and y.known_shape is not None:
            inherited = [self._suspicions[value] for value in node.inputs if value in self._suspicions]
            for formula, distance in sorted(inherited, key=lambda suspicion: -suspicion.distance):
                fused = formula(y)
                if fused is not None:
                    return fused
                if distance < _REACH:
                    self._suspicions[y.value] = _Suspicion(formula, distance + 1)
        return self._extend(node)


def _suspected_at(y: Tensor) -> Formula | None:
    node = y.value.producer()
    if node is None or node.op_type not in _TELLTALES or op_of(y) is None or y.known_shape is None:
        return None
    return _TELLTALES[node.op_type](y, made_by(y, node.op_type)[0])


def _variable(argument: Tensor, formula: Callable[[Tensor], Polynomial]) -> Tensor | None:
    """The x of which `argument` is this polynomial."""
    level = [argument]
    upstream: list[Tensor] = []
    for _ in range(_ARGUMENT_DEPTH):
        level = [x for y in dict.fromkeys(level) for x in made_by(y, *ARITHMETIC)]
        upstream += level
    candidates = [x for x in upstream if scalar(x) is None]
    if len(candidates) == len(upstream):  # every formula has a coefficient, and expanding is slow
        return None
    for x in dict.fromkeys(candidates):
        if equals(expanded(argument, [x]), formula(x)):
            return x
    return None


def _formula(x: Tensor, telltale: Tensor, expected: Polynomial, fuse: Callable[[], Tensor]) -> Formula:
    def match(y: Tensor) -> Tensor | None:
        return fuse() if y.shape == x.shape and equals(expanded(y, [x, telltale]), expected) else None

    return match


def _gelu(erf: Tensor, argument: Tensor) -> Formula | None:
    x = _variable(argument, lambda x: {term(x): math.sqrt(0.5)})
    if x is None:
        return None
    return _formula(x, erf, {term(x): 0.5, term(x, erf): 0.5}, lambda: op.Gelu(x))


def _gelu_by_erfc(erfc: Tensor, argument: Tensor) -> Formula | None:
    x = _variable(argument, lambda x: {term(x): -math.sqrt(0.5)})
    if x is None:
        return None
    return _formula(x, erfc, {term(x, erfc): 0.5}, lambda: op.Gelu(x))


def _approximate_gelu(tanh: Tensor, argument: Tensor) -> Formula | None:
    slope = math.sqrt(2 / math.pi)
    x = _variable(argument, lambda x: {term(x): slope, term(x, x, x): slope * 0.044715})
    if x is None:
        return None
    return _formula(x, tanh, {term(x): 0.5, term(x, tanh): 0.5}, lambda: op.Gelu(x, approximate="tanh"))


def _hard_sigmoid_or_swish(clip: Tensor, argument: Tensor) -> Formula | None:
    if [scalar(bound) for bound in made_by(clip, "Clip")[1:]] != [0, 6]:
        return None
    x = _variable(argument, lambda x: {term(x): 1, term(): 3})
    if x is None:
        return None
    sigmoid = _formula(x, clip, {term(clip): 1 / 6}, lambda: op.HardSigmoid(x, alpha=1 / 6))
    swish = _formula(x, clip, {term(x, clip): 1 / 6}, lambda: op.HardSwish(x))

    def match(y: Tensor) -> Tensor | None:
        fused = sigmoid(y)
        return swish(y) if fused is None else fused

    return match


# Each takes the telltale op's result and its first input.
_TELLTALES: dict[str, Callable[[Tensor, Tensor], Formula | None]] = {
    "Clip": _hard_sigmoid_or_swish,
    "Erf": _gelu,
    "erfc": _gelu_by_erfc,
    "Sqrt": layer_norm.suspect,
    "Tanh": _approximate_gelu,
}


@_extensions.on("Mul")
def _hard_swish(y: Tensor, *_: Tensor) -> Tensor | None:
    for x, gate in either_way(y, "Mul"):
        if made_by(gate, "HardSigmoid") != [x]:
            continue
        attributes = producer_attributes(gate)
        if is_about(attributes.get("alpha"), 1 / 6) and attributes.get("beta", 0.5) == 0.5:
            return op.HardSwish(x)
    return None
