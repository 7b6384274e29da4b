"""The table of repairs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import onnx_ir as ir

from graphport import backend
from graphport.ir.rewrite import Results, call
from graphport.ir.rules import RuleFunction
from graphport.ir.tensor import builder_of
from graphport.passes.patterns import NodeTest

_Function = TypeVar("_Function", bound=RuleFunction)


@dataclass(frozen=True)
class Repair:
    """Many keep the op and correct its result. Its doc string then says so, in files too, or that would never end."""

    name: str
    is_needed: NodeTest
    replace: Callable[[ir.Node], Results | None]
    for_saturation: bool = False  # only some processors have that fault, and onnxruntime's own ops have it too

    @property
    def mark(self) -> str:
        return f"Part of graphport's repair for onnxruntime: {self.name}"

    def __call__(self, node: ir.Node) -> Results | None:
        results = self.replace(node)
        for added in builder_of(()).added:
            if self in _REPAIRS.get(added.op_type, ()):
                added.doc_string = self.mark
        return results


_REPAIRS: dict[str, list[Repair]] = defaultdict(list)


def repairs(*op_types: str, when: NodeTest) -> Callable[[_Function], _Function]:
    """A decorator for a rule, with the op's signature, that replaces the nodes which pass a test."""

    def register(rule: _Function) -> _Function:
        add_repair(Repair(rule.__name__.strip("_"), when, lambda node: call(rule, node)), *op_types)
        return rule

    return register


def add_repair(repair: Repair, *op_types: str) -> None:
    for op_type in op_types:
        _REPAIRS[op_type].append(repair)


def repair_of(node: ir.Node, portable: bool) -> Repair | None:
    """The first repair that a node needs: on this machine or, if the graph must be `portable`, on any."""
    for repair in _REPAIRS.get(node.op_type, ()):
        if node.doc_string == repair.mark or (node.domain and not repair.for_saturation):
            continue
        if repair.is_needed(node) and (portable or not repair.for_saturation or backend.saturates()):
            return repair
    return None


def input_of(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def gives(*dtypes: ir.DataType) -> NodeTest:
    return lambda node: node.outputs[0].dtype in dtypes
