"""What the optimizing rules share: looking at how a tensor was made, and tables of rules by op."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.ir import Tensor
from graphport.ir.own import DOMAIN
from graphport.ir.rewrite import Results, Rule, attributes_of, call, inputs_of
from graphport.ir.tensor import builder_of

Function = Callable[..., Any]
NodeTest = Callable[[ir.Node], bool]


class Rules:
    """A rule made of functions that take a node's first result, then its inputs and attributes. The first hit wins."""

    def __init__(self) -> None:
        self._functions: dict[str, list[Function]] = defaultdict(list)

    def on(self, *op_types: str) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            for op_type in op_types:
                self._functions[op_type].append(function)
            return function

        return register

    def __call__(self, node: ir.Node) -> Results | None:
        functions = self._functions.get(node.op_type)
        if not functions or node.domain not in ("", DOMAIN):
            return None
        for value in (*node.inputs, node.outputs[0]):
            if value is not None and (value.shape is None or type(value.type) is not ir.TensorType):
                return None
        for function in functions:
            if (results := call(function, node, Tensor(node.outputs[0]))) is not None:
                return results
        return None


def first_of(*rules: Rule) -> Rule:
    def first(node: ir.Node) -> Results | None:
        for rule in rules:
            if (results := rule(node)) is not None:
                return results
        return None

    return first


def op_of(x: Tensor) -> str | None:
    """The op that gives `x`, if that is a standard or own op on tensors of known rank."""
    node = x.value.producer()
    if node is None or node.domain not in ("", DOMAIN):
        return None
    return node.op_type if all(value is None or value.shape is not None for value in node.inputs) else None


def made_by(x: Tensor, *op_types: str) -> list[Any]:
    """The inputs from which one of these ops makes `x`; empty if another op does."""
    node = x.value.producer()
    if node is None or node.op_type not in op_types or op_of(x) is None:
        return []
    return inputs_of(node)


def parts_of(x: Tensor, count: int, *op_types: str) -> list[Any]:
    """As `made_by`, but exactly `count` of them, with None for those that are not there."""
    return [*made_by(x, *op_types), *[None] * count][:count]


def either_way(x: Tensor, op_type: str) -> list[tuple[Tensor, Tensor]]:
    """The operands of a commutative op, in both orders."""
    operands = made_by(x, op_type)
    return [(operands[0], operands[1]), (operands[1], operands[0])] if len(operands) == 2 else []


def producer(x: Tensor) -> ir.Node:
    node = x.value.producer()
    assert node is not None
    return node


def settings(x: Tensor) -> dict[str, Any]:
    """The attributes of the node that gives `x`."""
    return attributes_of(producer(x))


def scalar(x: Tensor | None) -> float | None:
    """The number that a constant of one element holds."""
    tensor = None if x is None else x.value.const_value
    array = x.const if x is not None and tensor is not None and tensor.size == 1 else None
    return array.item() if array is not None and array.dtype.kind in "iuf" else None


def filling(x: Tensor) -> float | None:
    """The number in every cell of a tensor that is no weight, if one is."""
    (x,) = made_by(x, "Unsqueeze")[:1] or [x]
    array = np.asarray(settings(x).get("value", 0)) if op_of(x) == "ConstantOfShape" else x.const
    if array is None or not array.size or array.dtype.kind not in "biuf":
        return None
    return array.flat[0].item() if (array == array.flat[0]).all() else None


def is_about(number: float | None, expected: float) -> bool:
    """Equal but for float32's rounding."""
    return number is not None and math.isclose(number, expected, rel_tol=3e-7)


def reversed_axis(y: Tensor) -> int | None:
    """The axis along which `y` is another tensor in reverse, if it is."""
    start, end, axis, step = map(scalar, parts_of(y, 5, "Slice")[1:])
    is_whole = start == step == -1 and end is not None and end <= -(2**31 - 1)
    return int(axis) % y.rank if is_whole and axis is not None else None


def is_private(x: Tensor) -> bool:
    """Whether `x` is made in the current graph for just one reader, so that its node may be changed."""
    value = x.value
    return len(value.uses()) == 1 and not value.is_graph_output() and value.graph is builder_of(()).scope


def renamed(x: Tensor) -> Tensor:
    """`x`, which will take the name of the tensor that it stands for, as a new one would."""
    builder_of(()).unnamed.add(x.value)
    return x
