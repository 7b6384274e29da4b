"""What the optimizing rules share: looking at how a tensor was made, and tables of patterns by op."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from graphport.ir import Array, Tensor, rules, values
from graphport.ir.own import DOMAIN
from graphport.ir.rewrite import Results, Rewriter, attributes_of, call, inputs_of
from graphport.ir.shapes import COPYING
from graphport.ir.tensor import builder_of

NodeTest = Callable[[ir.Node], bool]
_Function = TypeVar("_Function", bound=rules.RuleFunction)

_FAR_START = -(2**31 - 1)  # a slice that goes backward to here goes all the way


class Patterns:
    """A rule that tries several for each op, in turn. Each takes a node's first result, then its inputs and attributes.

    Only nodes whose tensors all have known ranks are tried.
    """

    def __init__(self) -> None:
        self._rules: dict[str, list[rules.Rule]] = defaultdict(list)

    def on(self, *op_types: str) -> Callable[[_Function], _Function]:
        def register(function: _Function) -> _Function:
            for op_type in op_types:
                self._rules[op_type].append(rules.Rule(function))
            return function

        return register

    def __call__(self, node: ir.Node) -> Results | None:
        candidates = self._rules.get(node.op_type)
        if not candidates or node.domain not in ("", DOMAIN):
            return None
        for value in (*node.inputs, node.outputs[0]):
            if value is not None and (value.shape is None or type(value.type) is not ir.TensorType):
                return None
        for candidate in candidates:
            results: Results | None = call(candidate, node, Tensor(node.outputs[0]))
            if results is not None:
                return results
        return None


def first_of(*alternatives: Rewriter) -> Rewriter:
    def first(node: ir.Node) -> Results | None:
        for rule in alternatives:
            results = rule(node)
            if results is not None:
                return results
        return None

    return first


# How a tensor was made


def producer(x: Tensor) -> ir.Node:
    node = x.value.producer()
    assert node is not None
    return node


def op_of(x: Tensor) -> str | None:
    """The op that gives `x`, if that is a standard or own op on tensors of known rank."""
    node = x.value.producer()
    if node is None or node.domain not in ("", DOMAIN):
        return None
    has_ranks = all(value is None or value.shape is not None for value in node.inputs)
    return node.op_type if has_ranks else None


def made_by(x: Tensor | None, *op_types: str) -> list[Tensor]:
    """The inputs from which one of these ops makes `x`, up to the first that is left out; empty if another op does."""
    operands = []
    for operand in _inputs_behind(x, op_types):
        if operand is None:
            break
        operands.append(operand)
    return operands


def parts_of(x: Tensor | None, count: int, *op_types: str) -> list[Any]:
    """The first `count` inputs from which one of these ops makes `x`, with None for those that are not there."""
    return [*_inputs_behind(x, op_types), *[None] * count][:count]


def source_of(x: Tensor | None, *op_types: str) -> Tensor | None:
    """The first input from which one of these ops makes `x`."""
    return next(iter(_inputs_behind(x, op_types)), None)


def before(x: Tensor, *op_types: str) -> Tensor:
    """`x`, or its source if one of these ops makes it."""
    source = source_of(x, *op_types)
    return x if source is None else source


def copied_from(x: Tensor, op_types: Collection[str] = COPYING) -> Tensor:
    """The first tensor whose elements `x` holds, by way of any number of these ops."""
    while op_of(x) in op_types:
        x = inputs_of(producer(x))[0]
    return x


def either_way(x: Tensor, op_type: str) -> list[tuple[Tensor, Tensor]]:
    """The operands of a commutative op, in both orders."""
    operands = made_by(x, op_type)
    if len(operands) != 2:
        return []
    a, b = operands
    return [(a, b), (b, a)]


def producer_attributes(x: Tensor) -> dict[str, Any]:
    """The attributes of the node that gives `x`."""
    return attributes_of(producer(x))


def _inputs_behind(x: Tensor | None, op_types: tuple[str, ...]) -> list[Tensor | None]:
    node = None if x is None else x.value.producer()
    if x is None or node is None or node.op_type not in op_types or op_of(x) is None:
        return []
    return inputs_of(node)


# What a tensor holds


def numbers(x: Tensor | None) -> Array | None:
    """The contents of a constant that may have been left out."""
    return None if x is None else x.const


def small_constant(value: ir.Value | None, most: int = values.SMALL) -> Array | None:
    """The contents of a constant or a weight that has no more than `most` elements."""
    if value is None or value.const_value is None or value.const_value.size > most:
        return None
    return values.known(value)


def scalar(x: Tensor | None) -> float | None:
    """The number that a constant of one element holds."""
    if x is None or x.value.const_value is None or x.value.const_value.size != 1:
        return None
    array = x.const
    return array.item() if array is not None and array.dtype.kind in "iuf" else None


def filling(x: Tensor) -> float | None:
    """The number in every element of a tensor that is no weight, if one is."""
    x = before(x, "Unsqueeze")
    array = np.asarray(producer_attributes(x).get("value", 0)) if op_of(x) == "ConstantOfShape" else x.const
    if array is None or not array.size or array.dtype.kind not in "biuf":
        return None
    first = array.flat[0]
    return first.item() if (array == first).all() else None


def is_about(number: float | None, expected: float) -> bool:
    """Equal but for float32's rounding."""
    return number is not None and math.isclose(number, expected, rel_tol=3e-7)


def reversed_axis(y: Tensor) -> int | None:
    """The axis along which `y` is another tensor in reverse, if it is."""
    start, end, axis, step = map(scalar, parts_of(y, 5, "Slice")[1:])
    if axis is None or end is None or not (start == step == -1 and end <= _FAR_START):
        return None
    return int(axis) % y.rank


# What a rule may do with a tensor


def is_private(x: Tensor) -> bool:
    """Whether `x` is made in the current graph for just one reader, so that its node may be changed."""
    value = x.value
    return len(value.uses()) == 1 and not value.is_graph_output() and value.graph is builder_of(()).scope


def renamed(x: Tensor) -> Tensor:
    """`x`, which will take the name of the tensor that it stands for, as a new one would."""
    builder_of(()).unnamed.add(x.value)
    return x
