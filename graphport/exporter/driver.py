"""Rewrites a graph into a format's own ops, and notes everything that stands in the way.

A format is two tables of rules, of the kind that `passes.decompose` describes. They see each op in its plain form, and
what they lack or decline is decomposed. A format's ops are nodes of the IR, in its own domain, so a rule may mix them
with standard ones: those are translated in their turn.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from graphport.errors import GraphportError, NoOpNameFound, Unsupported
from graphport.ir import Graph, constant, dims, values
from graphport.ir.infer import infer
from graphport.ir.own import DOMAIN as OWN_DOMAIN
from graphport.ir.prune import prune
from graphport.ir.rewrite import Results, Rewriter, as_list, inputs_of, replay, rewrite
from graphport.ir.rules import RuleTable, op_set
from graphport.ir.tensor import builder_of
from graphport.passes.decompose import decomposable_ops, decomposed, in_plain_form
from graphport.passes.decompose.facts import pass_on_facts
from graphport.passes.decompose.registry import apply_rule, qualified_name
from graphport.passes.lower import LOWER_ADVICE

STRUCTURAL = op_set("Constant Identity If Loop")  # every writer takes these as they are


@dataclass(frozen=True)
class Target:
    """A format with ops of its own."""

    domain: str
    title: str
    early_rules: RuleTable  # for ops that fix a layout, which they get from Transposes
    late_rules: RuleTable  # for the ops that `arrange` may still move to another layout
    arrange: Callable[[Graph], None]  # runs between the two
    within_limits: Rewriter = lambda node: None  # tried before a late rule; rewrites what no kernel takes as it is
    screen: Callable[[ir.Node], None] = lambda node: None  # raises for a node that no rewriting can help

    def supported_ops(self) -> list[str]:
        """The ONNX ops that have a form: by a rule of the format, or by a decomposition."""
        names = {*self.early_rules, *self.late_rules, *decomposable_ops(), *STRUCTURAL}
        return sorted({name.rpartition(".")[2] for name in names if not name.startswith(OWN_DOMAIN)})


def translate_ops(graph: Graph, target: Target, backprop: Mapping[str, Sequence[str]]) -> list[GraphportError]:
    """Change a prepared graph in place, and return what is in the way. The `backprop` nodes count as that."""
    driver = _Driver(target)
    rewrite(graph, functools.partial(driver.offer, is_late=False), again=True)
    if not driver.stuck:
        target.arrange(graph)
    rewrite(graph, functools.partial(driver.offer, is_late=True), again=True)
    return [*_missing_ops(target, backprop, driver.unnamed), *driver.faults]


def _missing_ops(
    target: Target, backprop: Mapping[str, Sequence[str]], others: Mapping[str, Sequence[str]]
) -> Iterator[NoOpNameFound]:
    advice = []
    if backprop:
        advice.append(LOWER_ADVICE)
    if others:
        names = ", ".join(sorted(others))
        advice.append(f"graphport has no {target.title} form for {names}; --inputs and --outputs can cut it off.")
    if advice:
        yield NoOpNameFound(target.domain, {**backprop, **others}, " ".join(advice))


class _Driver:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.unnamed: dict[str, list[str]] = defaultdict(list)  # the nodes of each op that has no form
        self.faults: list[GraphportError] = []
        self.stuck: set[ir.Node] = set()

    def offer(self, node: ir.Node, is_late: bool) -> Results | None:
        if node.domain == self.target.domain or node.op_type == "Constant" or node in self.stuck:
            return None
        if not any(map(values.is_used, node.outputs)):
            return None
        try:
            results = self._translate(node, is_late)
        except GraphportError as error:
            self.stuck.add(node)
            follows_missing_op = self.unnamed and any(value.type is None for value in values.reads(node))
            if not follows_missing_op:
                self.faults.append(error.at(node.op_type, node.name))
            return None
        if results is not None:
            for old, new in zip(node.outputs, as_list(results)):
                if new is not None:
                    pass_on_facts(node, old, new.value)
        return results

    def _translate(self, node: ir.Node, is_late: bool) -> Results | None:
        for body in values.subgraphs(node):
            prune(body)  # of the nodes that were just replaced, since a rule may copy it
        _refine(node)
        self.target.screen(node)
        name = qualified_name(node)
        results = _decided(node)
        if results is None:
            results = in_plain_form(node)
        if results is None:
            results = apply_rule(self.target.early_rules, node)
        if results is None and name in self.target.late_rules:
            if not is_late:
                return None
            results = self.target.within_limits(node)
            if results is None:
                results = apply_rule(self.target.late_rules, node)
        if results is not None or name in STRUCTURAL:
            return results
        results = decomposed(node)
        if results is None:
            self._give_up(node)
        return results

    def _give_up(self, node: ir.Node) -> None:
        name = qualified_name(node)
        if name in self.target.early_rules or name in self.target.late_rules:
            operands = ", ".join(map(values.describe, node.inputs))
            raise Unsupported(f"{self.target.title} cannot compute it for ({operands})")
        self.stuck.add(node)
        self.unnamed[node.op_type].append(str(node.name))


def _decided(node: ir.Node) -> Results | None:
    """The results of a node that need not run: they are constants, or it is an If whose branch is known."""
    arrays = [values.const(value) for value in node.outputs]
    if all(array is not None for array in arrays):
        return [constant(array) for array in arrays]
    if qualified_name(node) != "If":
        return None
    condition = inputs_of(node)[0].const
    if condition is None:
        return None
    branch = "then_branch" if condition.all() else "else_branch"
    return replay(node.attributes[branch].as_graph(), [])


def _refine(node: ir.Node) -> None:
    """A rank that was unknown may be known now that the nodes before are expanded and their branches chosen."""
    if node.domain or all(value.shape is not None for value in node.outputs):
        return
    results = infer(node.op_type, node.inputs, node.attributes, len(node.outputs), builder_of(()).opset)
    for output, result in zip(node.outputs, results):
        output.type = output.type or result.type
        output.const_value = result.const_value
        output.meta.update(result.meta)
        values.set_shape(output, dims.both(values.shape_of(output), values.shape_of(result)))
