"""Finds a While's counters, and the number of iterations that their limits allow."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import numpy as np

from graphport.importer.tensorflow.driver import Importer
from graphport.importer.tensorflow.program import Function, Node, Ref
from graphport.importer.tensorflow.values import Reference, Value
from graphport.ir import Tensor, op
from graphport.maths.axes import dimension
from graphport.schemas.tensorflow.opdefs import find_op


class Counting:
    """`counters` has each one's first value, and `tests` the terms of the condition that `trips` does not settle."""

    def __init__(
        self, importer: Importer, node: Node, fixed: Mapping[int, Value], changing: Mapping[int, Value]
    ) -> None:
        self.importer = importer
        self.condition, self.body = node.callees
        self.fixed = fixed
        tensors = {k: start for k, start in changing.items() if isinstance(start, Tensor)}
        self.counters = {k: start for k, start in tensors.items() if self._counts(k, start)}
        self.trips, self.tests = self._split_condition()

    def _counts(self, k: int, start: Tensor) -> bool:
        """Whether variable `k` is an integer that goes up by one."""
        add = self.body.nodes.get(self.body.origin(self.body.results[k])[0])
        if start.dtype not in (np.int32, np.int64) or start.known_shape != ():
            return False
        if add is None or add.op not in ("Add", "AddV2") or len(add.inputs) != 2:
            return False
        steps = [ref for ref in map(self.body.origin, add.inputs) if ref != self.body.params[k]]
        if len(steps) != 1:
            return False
        source = self.body.nodes.get(steps[0][0])  # None for a parameter
        if source is not None and source.op != "Const":
            return False
        step = self._invariant(self.body, steps[0])
        return step is not None and step.const == 1

    def _invariant(self, function: Function, ref: Ref) -> Tensor | None:
        """A scalar of the condition or body, computed out here, if it is the same in every iteration."""
        plan = self.importer.planner.plan(function, [ref], effects=False)
        opdefs = [find_op(step.node.op) for step in plan.steps]
        if any(opdef is None or opdef.is_stateful for opdef in opdefs):
            return None
        if any(k not in self.fixed or isinstance(self.fixed[k], Reference) for k in plan.params):
            return None
        (value,) = self.importer.call(function, self.fixed, [ref], effects=False)
        return value if isinstance(value, Tensor) and value.known_shape == () else None

    def _split_condition(self) -> tuple[Tensor | None, list[Ref]]:
        """The trip count that the counters' limits give, and the terms of the condition that remain."""
        limits: dict[Hashable, Tensor] = {}
        tests = []
        terms = [self.condition.origin(self.condition.results[0])]
        seen = set()
        must_run = self.condition.has_effects or self.condition.has_checks
        for ref in terms:
            node = self.condition.nodes.get(ref[0])
            if ref in seen:
                continue
            seen.add(ref)
            if node is None or node.error is not None or must_run or len(node.inputs) != 2:
                tests.append(ref)
            elif node.op == "LogicalAnd":
                terms += map(self.condition.origin, node.inputs)
            elif (limit := self._limit(node)) is not None:
                size = dimension(limit)  # two tensors that hold the same size are one limit
                limits.setdefault(limit if size is None else size, limit)
            else:
                tests.append(ref)
        if len(limits) > 1:
            return op.Min(*(limit.astype(np.int64) for limit in limits.values())), tests
        return next(iter(limits.values()), None), tests

    def _limit(self, comparison: Node) -> Tensor | None:
        """For how many iterations a comparison of a counter with a bound holds."""
        if comparison.op not in ("Less", "LessEqual", "Greater", "GreaterEqual"):
            return None
        smaller, larger = comparison.inputs
        if comparison.op.startswith("Greater"):
            smaller, larger = larger, smaller
        variable = self.condition.param_numbers.get(self.condition.origin(smaller))
        if variable not in self.counters:
            return None
        start = self.counters[variable]
        bound = self._invariant(self.condition, larger)
        if bound is None:
            return None
        if start.const != 0:
            bound = bound.astype(np.int64) - start.astype(np.int64)
        return bound.astype(np.int64) + 1 if comparison.op.endswith("Equal") else bound
