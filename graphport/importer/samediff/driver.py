"""The table of rules, and what a rule may ask for.

ND4J's arguments are positional, and come as three tuples: `ints`, `floats` and `bools`. A node that has one which its
rule does not take is refused. A rule may also name `dimensions`, `scalar`, `count` (of outputs), `dtype` (of the
first) and `flags` (the boolean fields of its Java class). Where a tensor and an argument give the same thing, the
tensor counts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias, TypeVar

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.dataflow import DataflowDriver
from graphport.importer.driver import Value, expect
from graphport.importer.program import Node
from graphport.ir import Tensor
from graphport.ir.rules import Rule, RuleTable
from graphport.maths.checks import checked

Ints: TypeAlias = Sequence[int]
Floats: TypeAlias = Sequence[float]
Bools: TypeAlias = Sequence[bool]
T = TypeVar("T")

RULES = RuleTable()


def padded(given: Sequence[T], *defaults: T) -> list[T]:
    """Arguments, with defaults for those that are left out. Any beyond those could change the result."""
    if len(given) > len(defaults):
        raise Unsupported(f"graphport reads {len(defaults)} of its arguments, but it has {list(given)!s:.200}")
    return [*given, *defaults[len(given) :]]


class SameDiffDriver(DataflowDriver):
    """A last input that is a list holds the assertions that a node waits for."""

    format = "samediff"
    rules = RULES

    def apply(self, node: Node, rule: Rule, inputs: list[Value], keywords: dict[str, object]) -> list[Value]:
        assertions = []
        if inputs and isinstance(inputs[-1], list):
            assertions = expect(inputs.pop(), list)
        results = self.invoke(rule, inputs, keywords)
        if len(results) < len(node.outputs):
            raise InvalidModel(f"it lists {len(node.outputs)} outputs, but has {len(results)}")
        for passed in assertions:
            results = [_waiting(result, passed) for result in results]
        return results


def _waiting(result: Value, passed: Value) -> Value:
    """`passed` fails as it is computed, so it only has to be needed."""
    if not isinstance(result, Tensor) or not isinstance(passed, Tensor):
        raise Unsupported("graphport cannot make a tensor array wait for an assertion")
    return checked(result, passed.size() >= passed.eq(passed).astype("int64").sum(), "an assertion must hold")
