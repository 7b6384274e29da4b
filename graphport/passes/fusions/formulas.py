"""Finds GELU, hard sigmoid, hard swish and layer normalization, however their arithmetic is spelled.

Each has a telltale op, such as Erf. The arithmetic that follows one is multiplied out, and compared with the formula.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.ir import Shape, Tensor, constant, dims, op
from graphport.ir.rewrite import Results
from graphport.passes.patterns import (
    Rules,
    either_way,
    filling,
    is_about,
    is_private,
    made_by,
    op_of,
    parts_of,
    scalar,
    settings,
)

Monomial = frozenset[tuple[Tensor, int]]  # factors with their powers
Polynomial = dict[Monomial, float]
Formula = Callable[[Tensor], Tensor | None]  # gives the fused op if a tensor is the formula's result

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Reciprocal", "Pow", "cube")
_REACH = 6  # nodes from the telltale op to the formula's result
_MOST_TERMS = 4

_telltales = Rules()
_extensions = Rules()


class Formulas:
    """A rule. It takes only float32, since ONNX's attributes could not hold the constants of float64."""

    def __init__(self) -> None:
        self._suspected: dict[ir.Value | None, tuple[Formula, int]] = {}

    def __call__(self, node: ir.Node) -> Results | None:
        y = Tensor(node.outputs[0])
        if y.value.dtype != ir.DataType.FLOAT:
            return None
        if formula := _telltales(node):
            self._suspected[y.value] = formula, 0  # type: ignore[assignment]
        elif node.op_type in _ARITHMETIC and y.known_shape is not None:
            suspects = [self._suspected[value] for value in node.inputs if value in self._suspected]
            for suspect, distance in sorted(suspects, key=lambda pair: -pair[1]):
                if (fused := suspect(y)) is not None:
                    return fused
                if distance < _REACH:
                    self._suspected[y.value] = suspect, distance + 1
        return _extensions(node)


def _term(*factors: Tensor, over: Iterable[Tensor] = ()) -> Monomial:
    powers = Counter(factors)
    powers.subtract(over)
    return frozenset(powers.items())


def _expanded(y: Tensor, atoms: Collection[Tensor], depth: int = _REACH + 2) -> Polynomial:
    """`y` as a polynomial in `atoms`, and in whatever else is not arithmetic."""
    kind = op_of(y)
    whole = {_term(y): 1.0}
    if y not in atoms and (number := scalar(y)) is not None:
        return {_term(): number}
    if y in atoms or kind not in _ARITHMETIC or depth == 0:
        return whole
    operands = made_by(y, kind)
    if kind in ("Pow", "cube"):
        power = 3 if kind == "cube" else scalar(operands[1])
        parts = [_expanded(operands[0], atoms, depth - 1)] * int(power) if power in (2, 3) else [whole]
    else:
        parts = [_expanded(operand, atoms, depth - 1) for operand in operands]
    if kind in ("Sub", "Neg"):
        parts[-1] = {term: -factor for term, factor in parts[-1].items()}
    if kind in ("Div", "Reciprocal"):
        (term, factor), *others = parts[-1].items()
        if others or factor == 0:
            return whole
        parts[-1] = {frozenset((x, -power) for x, power in term): 1 / factor}
    result = parts[0]
    for part in parts[1:]:
        result = _sum([*result.items(), *part.items()]) if kind in ("Add", "Sub") else _product(result, part)
    return result if len(result) <= _MOST_TERMS else whole


def _sum(terms: Iterable[tuple[Monomial, float]]) -> Polynomial:
    total: Polynomial = defaultdict(float)
    for term, factor in terms:
        total[term] += factor
    return total


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    def times(ours: Monomial, theirs: Monomial) -> Monomial:
        powers = Counter(dict(ours))
        powers.update(dict(theirs))
        return frozenset(powers.items())  # x / x keeps its power of 0, as it is not always 1

    return _sum((times(ours, theirs), p * q) for ours, p in a.items() for theirs, q in b.items())


def _equals(found: Polynomial, expected: Polynomial) -> bool:
    return found.keys() == expected.keys() and all(is_about(found[term], expected[term]) for term in found)


def _variable(argument: Tensor, formula: Callable[[Tensor], Polynomial]) -> Tensor | None:
    """The x of which `argument` is this polynomial."""
    level = [argument]
    upstream: list[Tensor] = []
    for _ in range(3):
        level = [x for y in dict.fromkeys(level) for x in made_by(y, *_ARITHMETIC)]
        upstream += level
    candidates = [x for x in upstream if scalar(x) is None]
    if len(candidates) == len(upstream):  # every formula has a coefficient, and expanding is slow
        return None
    return next((x for x in dict.fromkeys(candidates) if _equals(_expanded(argument, [x]), formula(x))), None)


def _formula(x: Tensor, telltale: Tensor, expected: Polynomial, fused: Callable[[], Tensor]) -> Formula:
    return lambda y: fused() if y.shape == x.shape and _equals(_expanded(y, [x, telltale]), expected) else None


@_telltales.on("Erf")
def _gelu(erf: Tensor, argument: Tensor) -> Formula | None:
    x = _variable(argument, lambda x: {_term(x): math.sqrt(0.5)})
    return None if x is None else _formula(x, erf, {_term(x): 0.5, _term(x, erf): 0.5}, lambda: op.Gelu(x))


@_telltales.on("erfc")
def _gelu_by_erfc(erfc: Tensor, argument: Tensor) -> Formula | None:
    x = _variable(argument, lambda x: {_term(x): -math.sqrt(0.5)})
    return None if x is None else _formula(x, erfc, {_term(x, erfc): 0.5}, lambda: op.Gelu(x))


@_telltales.on("Tanh")
def _approximate_gelu(tanh: Tensor, argument: Tensor) -> Formula | None:
    slope = math.sqrt(2 / math.pi)
    x = _variable(argument, lambda x: {_term(x): slope, _term(x, x, x): slope * 0.044715})
    if x is None:
        return None
    return _formula(x, tanh, {_term(x): 0.5, _term(x, tanh): 0.5}, lambda: op.Gelu(x, approximate="tanh"))


@_telltales.on("Clip")
def _hard(clip: Tensor, argument: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Formula | None:
    x = _variable(argument, lambda x: {_term(x): 1, _term(): 3}) if (scalar(low), scalar(high)) == (0, 6) else None
    if x is None:
        return None
    sigmoid = _formula(x, clip, {_term(clip): 1 / 6}, lambda: op.HardSigmoid(x, alpha=1 / 6))
    swish = _formula(x, clip, {_term(x, clip): 1 / 6}, lambda: op.HardSwish(x))
    return lambda y: swish(y) if (fused := sigmoid(y)) is None else fused


@_extensions.on("Mul")
def _hard_swish(y: Tensor, *_: Tensor) -> Tensor | None:
    for x, gate in either_way(y, "Mul"):
        is_gate = made_by(gate, "HardSigmoid") == [x] and settings(gate).get("beta", 0.5) == 0.5
        if is_gate and is_about(settings(gate).get("alpha"), 1 / 6):
            return op.HardSwish(x)
    return None


@_telltales.on("Sqrt")
def _layer_normalization(deviation: Tensor, argument: Tensor) -> Formula | None:
    for variance, epsilon in either_way(argument, "Add"):
        for x, mean in _moments(variance) if scalar(epsilon) is not None else ():
            mean = next(iter(made_by(mean, "stop_gradient")), mean)  # the variance's slope along the mean is 0 anyway
            source, axis = _mean_of(mean)
            if source == x and variance.shape == mean.shape:
                return functools.partial(_normalized, x, mean, deviation, axis, scalar(epsilon))
    return None


def _moments(variance: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Guesses at x and its mean, from E[(x - mean)²], or from E[u²] - E[u]² where u is x or x - mean."""
    variance = next((rest for rest, floor in either_way(variance, "Max") if scalar(floor) == 0), variance)
    second, correction = made_by(variance, "Sub") or (variance, None)
    squares, axis = _mean_of(second)
    if squares is None:
        return []
    if (u := _root(squares)) is None:
        return either_way(squares, "squaredsubtract") if correction is None else []
    if correction is None:
        return either_way(u, "Sub")
    first = _root(correction)
    return [*either_way(u, "Sub"), (u, first)] if first is not None and _mean_of(first) == (u, axis) else []


def _root(square: Tensor) -> Tensor | None:
    base, other = parts_of(square, 2, "Mul", "Pow")
    return base if (other == base if op_of(square) == "Mul" else scalar(other) == 2) else None


def _mean_of(y: Tensor) -> tuple[Tensor | None, int]:
    """The tensor whose last axes, all of known sizes, `y` averages and keeps; and the first of them from the end."""
    x, axes = parts_of(y, 2, "ReduceMean")
    if axes is None or axes.const is None or not axes.const.size or not settings(y).get("keepdims", 1):
        return None, 0
    axis = -axes.const.size
    is_last = sorted(axes.const % x.rank - x.rank) == list(range(axis, 0))
    return (x, axis) if is_last and all(isinstance(dim, int) and dim for dim in x.shape[axis:]) else (None, 0)


def _normalized(x: Tensor, mean: Tensor, deviation: Tensor, axis: int, epsilon: Any, y: Tensor) -> Tensor | None:
    """If `y` is (x - mean) / deviation · scale + bias, with or without the last two."""
    atoms = [x, mean, deviation]
    sizes = x.shape[axis:]
    found = _expanded(y, atoms)
    others = {factor for term in found for factor, _ in term if factor not in atoms}
    bias = [factor for factor in others if _term(factor) in found]
    scale = [factor for factor in others if factor not in bias]
    expected = {_term(x, *scale, over=[deviation]): 1.0, _term(mean, *scale, over=[deviation]): -1.0}
    if max(len(bias), len(scale)) > 1 or y.shape != x.shape or not all(_spans(p, sizes) for p in others):
        return None
    if not _equals(found, expected | {_term(factor): 1.0 for factor in bias}):
        return None
    parameters = [p.reshape(sizes) for p in (*(scale or [_ones(x, axis)]), *bias)]
    return op.LayerNormalization(x, *parameters, axis=axis, epsilon=epsilon)


def _ones(x: Tensor, axis: int) -> Tensor:
    return constant(np.ones(list(map(int, x.shape[axis:])), x.dtype))


def _spans(parameter: Tensor, sizes: Shape) -> bool:
    shape = parameter.known_shape
    return shape is not None and shape == (1,) * (len(shape) - len(sizes)) + sizes


@_extensions.on("Reshape")
def _rows_as_channels(y: Tensor, shifted: Tensor, shape: Tensor) -> Tensor | None:
    """Keras 2 makes each row a channel of one image, and gives that a batch norm with ones and zeros."""
    normal, zeros = parts_of(shifted, 2, "Add")
    if normal is None or op_of(normal) != "LayerNormalization" or filling(zeros) != 0:
        return None
    image, scale, bias = parts_of(normal, 3, "LayerNormalization")
    (x,) = parts_of(image, 1, "Reshape")
    given = settings(normal)
    if x is None or x.shape != y.shape or shifted.shape != image.shape or filling(scale) != 1 or bias is not None:
        return None
    size = dims.static_size(image.shape[given.get("axis", -1) :])
    axis = next((axis for axis in range(-1, -x.rank - 1, -1) if dims.product(x.shape[axis:]) == size), None)
    return None if axis is None else op.LayerNormalization(x, _ones(x, axis), **given | {"axis": axis})


@_extensions.on("Mul", "Add")
def _scaled_or_shifted(y: Tensor, *_: Tensor) -> Tensor | None:
    for normal, parameter in either_way(y, str(op_of(y))):
        x, scale, bias = parts_of(normal, 3, "LayerNormalization")
        if x is None or bias is not None or not is_private(normal) or y.shape != x.shape:
            continue
        sizes = x.shape[settings(normal).get("axis", -1) :]
        if not dims.is_static(sizes) or not _spans(parameter, sizes):
            continue
        if op_of(y) == "Add":
            return op.LayerNormalization(x, scale, parameter.reshape(sizes), **settings(normal))
        if filling(scale) == 1:
            return op.LayerNormalization(x, parameter.reshape(sizes), **settings(normal))
    return None
