"""Finds the nodes and arguments that some of a function's results need, through branches and loops."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from graphport.importer.tensorflow.program import IDENTITIES, WHILES, Function, Node, Ref


@dataclass(frozen=True, slots=True)
class Step:
    node: Node
    inputs: Iterable[int]  # those that it needs
    outputs: frozenset[int]  # those that are needed


@dataclass(frozen=True)
class Plan:
    steps: list[Step]
    params: frozenset[int]


class Planner:
    """A node is needed for its data, or because it changes state or checks something. Logging is not."""

    def __init__(self, keeps_checks: bool = True) -> None:
        self._keeps_checks = keeps_checks
        self._plans: dict[tuple[Function, frozenset[Ref], bool], Plan] = {}

    def plan(self, function: Function, wanted: Iterable[Ref], effects: bool = True) -> Plan:
        key = function, frozenset(wanted), effects
        if key not in self._plans:
            self._plans[key] = self._plan(*key)
        return self._plans[key]

    def params(self, function: Function, results: Iterable[int]) -> frozenset[int]:
        """The arguments that these results need."""
        return self.plan(function, (function.results[k] for k in results if k < len(function.results))).params

    def loop_variables(self, loop: Node, wanted: frozenset[int]) -> frozenset[int]:
        """The variables that a loop must keep up, so as to stop in time and give those that are wanted."""
        condition, body = loop.callees
        live = frozenset(k for k in wanted if k < len(body.params)) | self.params(condition, [0])
        while not live >= self.params(body, live):
            live |= self.params(body, live)
        return live

    def _plan(self, function: Function, wanted: frozenset[Ref], effects: bool) -> Plan:
        params: set[int] = set()
        outputs: dict[str, set[int]] = defaultdict(set)

        def need(refs: Iterable[Ref]) -> None:
            for ref in refs:
                if ref in function.param_numbers:
                    params.add(function.param_numbers[ref])
                else:
                    outputs[ref[0]].add(ref[1])

        need(wanted)
        steps = []
        for node in reversed(list(function.nodes.values())):
            must_run = node.has_effects or (self._keeps_checks and node.has_checks)
            if node.name in outputs or (effects and must_run):
                live = frozenset(outputs.pop(node.name, ()))
                steps.append(Step(node, self._inputs(node, live), live))
                need(node.inputs[k] for k in steps[-1].inputs)
        return Plan(steps[::-1], frozenset(params))

    def _inputs(self, node: Node, outputs: frozenset[int]) -> Iterable[int]:
        if node.op in IDENTITIES:
            return [k for k in sorted(outputs) if 0 <= k < len(node.inputs)]
        if not node.callees:
            return range(len(node.inputs))
        if node.op in WHILES:
            return sorted(self.loop_variables(node, outputs))
        params = sorted(frozenset().union(*(self.params(callee, outputs) for callee in node.callees)))
        return [0, *(k + 1 for k in params)]
