"""The table of rules. One takes the tape, then its op's inputs and attributes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import onnx_ir as ir

from graphport.ir import Array, values
from graphport.runtime.inference.traced import Operand

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Rule(NamedTuple):
    record: Callable[..., Operand | Sequence[Operand]]
    covers: Callable[[ir.Node], bool]


RULES: dict[str, Rule] = {}


def rule(*op_types: str, covers: Callable[[ir.Node], bool] = lambda node: True) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        RULES.update(dict.fromkeys(op_types, Rule(function, covers)))
        return function

    return register


def rank_of(value: ir.Value | None) -> int:
    return 0 if value is None or value.shape is None else len(value.shape)


def constant_input(node: ir.Node, index: int) -> Array | None:
    value = node.inputs[index] if index < len(node.inputs) else None
    return None if value is None else values.known(value)


def has_constant_parameters(node: ir.Node) -> bool:
    return all(value is None or value.const_value is not None for value in node.inputs[1:])
