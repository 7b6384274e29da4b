"""Gathers SameDiff's control flow, which is TensorFlow 1's, into nodes that hold programs.

A loop variable comes in through `enter`, goes round through `merge`, `switch` and `next_iteration`, and leaves through
`exit`. A conditional is some switches on one predicate, whose two sides meet again at a merge.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from graphport.errors import GraphportError, InvalidModel, Unsupported
from graphport.importer.limits import DEEPEST
from graphport.importer.program import Node, Program
from graphport.ir.rules import op_set

_PASSING = op_set("identity loop_cond")
_INPUT_COUNTS = {"enter": 1, "exit": 1, "identity": 1, "loop_cond": 1, "merge": 2, "next_iteration": 1, "switch": 2}


@dataclass(frozen=True)
class _Variable:
    """The nodes that carry one value round a loop."""

    enter: Node
    merge: Node
    following: str  # its value for the next iteration


@dataclass(frozen=True)
class _Region:
    """What some tensors need, back to a border."""

    nodes: list[Node]
    border: list[Node]  # the nodes at which the search stopped
    placeholders: list[str]


def structured(flat: Program) -> Program:
    """The same tensors, without cycles. Those inside a loop or a branch can no longer be asked for."""
    frames = _Frames(flat)
    nodes = [frames.outside(node) for node in flat.nodes]
    return replace(flat, nodes=[*nodes, *frames.loops.values()])


class _Frames:
    def __init__(self, flat: Program) -> None:
        self.flat = flat
        self.loops: dict[str, Node] = {}  # by their predicates
        self._gathered: dict[Node, Node] = {}
        self._depth = 0
        for node in flat.nodes:
            if node.error is None and len(node.inputs) != _INPUT_COUNTS.get(node.op, len(node.inputs)):
                raise InvalidModel(f"it has {len(node.inputs)} inputs", op=node.op, node=node.name)
            if node.op == "switch" and len(node.outputs) != 2:
                raise InvalidModel(f"it has {len(node.outputs)} outputs", op=node.op, node=node.name)
        self._variables = {node: found for node in flat.nodes if (found := self._variable(node))}
        self._loop_switches: dict[str, list[Node]] = defaultdict(list)
        for node in flat.nodes:
            if node.op == "switch" and node.error is None and self._source(node, 0) in self._variables:
                self._loop_switches[self._predicate(node)].append(node)
        self._asserting = self._after_assertions()

    def outside(self, node: Node) -> Node:
        """What stands for a node in the main program."""
        if node in self._variables or node.op in ("enter", "next_iteration", "switch"):
            error = Unsupported("it is inside a loop or a branch, so it has no single value")
            return Node(node.name, node.op, [], node.outputs, error=node.error or error)
        return self._gather(node)

    def _gather(self, node: Node) -> Node:
        """An exit becomes a result of its loop, and a merge a conditional."""
        if node.error is not None or node.op not in ("exit", "merge"):
            return self._guarded(node)
        if node not in self._gathered:
            self._gathered[node] = _refused(node, InvalidModel("it is part of a cycle"))
            self._depth += 1
            try:
                if self._depth > DEEPEST:
                    raise Unsupported(f"branches or loops are nested more than {DEEPEST} deep")
                self._gathered[node] = self._exit(node) if node.op == "exit" else self._conditional(node)
            except GraphportError as error:
                self._gathered[node] = _refused(node, error)
            self._depth -= 1
        return self._gathered[node]

    # Loops

    def _variable(self, merge: Node) -> _Variable | None:
        if merge.op != "merge" or merge.error:
            return None
        sources = {node.op: node for node in (self._source(merge, 0), self._source(merge, 1))}
        if sources.keys() != {"enter", "next_iteration"}:
            return None
        return _Variable(sources["enter"], merge, sources["next_iteration"].outputs[0])

    def _exit(self, node: Node) -> Node:
        switch = self._source(node, 0)
        if switch.op != "switch" or self._source(switch, 0) not in self._variables:
            raise InvalidModel("it does not come from a loop variable")
        predicate = self._predicate(switch)
        if predicate not in self.loops:
            self.loops[predicate] = self._loop(predicate)
        return Node(node.name, "_copy", [_last(self._variables[self._source(switch, 0)])], node.outputs)

    def _loop(self, predicate: str) -> Node:
        switches = self._loop_switches[predicate]
        merges = dict.fromkeys(self._source(switch, 0) for switch in switches)
        variables = [self._variables[merge] for merge in merges]
        following = [variable.following for variable in variables]
        region = self._region([predicate, *following], lambda node: node.op == "enter" or node in self._variables)
        if any(node.op == "merge" and node not in merges for node in region.border):
            raise InvalidModel("its loop has a variable that does not pass the loop's condition")

        own = set(switches)
        nodes = [_passing(node) if node in own else node for node in region.nodes]
        entered = [node for node in region.border if node.op == "enter"]
        inside = [*(each.merge.outputs[0] for each in variables), *(node.outputs[0] for node in entered)]
        outside = [*(each.enter.inputs[0] for each in variables), *(node.inputs[0] for node in entered)]
        parameters = [*inside, *region.placeholders]
        programs = {
            "condition": self._program(parameters, [predicate], nodes),
            "body": self._program(parameters, following, nodes),
        }
        results = [_last(variable) for variable in variables]
        return Node(f"{predicate} (loop)", "_while", [*outside, *region.placeholders], results, programs)

    # Conditionals

    def _conditional(self, merge: Node) -> Node:
        results = [str(name) for name in merge.inputs]
        regions = [self._region([result], lambda node: node.op == "switch") for result in results]
        switches = list(dict.fromkeys(switch for region in regions for switch in region.border))
        sides = [_sides(region, result) for region, result in zip(regions, results)]
        if len({self._predicate(switch) for switch in switches}) != 1 or sides[0] & sides[1]:
            raise Unsupported("the file does not tell which of its inputs belongs to which side of one switch")
        if 1 in sides[0] or 0 in sides[1]:
            if 0 in sides[0] or 1 in sides[1]:
                raise InvalidModel("one of its inputs comes from both sides of a switch")
            results.reverse()
            regions.reverse()

        placeholders = list(dict.fromkeys(name for region in regions for name in region.placeholders))
        programs = {}
        for side, key in enumerate(("otherwise", "then")):
            parameters = [*(switch.outputs[side] for switch in switches), *placeholders]
            programs[key] = self._program(parameters, [results[side]], regions[side].nodes)
        inputs = [switches[0].inputs[1], *(switch.inputs[0] for switch in switches), *placeholders]
        return Node(merge.name, "_if", inputs, merge.outputs[:1], programs)

    # Assertions

    def _after_assertions(self) -> set[str]:
        """The tensors that come after an assertion only to say that it has passed."""
        readers = defaultdict(list)
        for node in self.flat.nodes:
            if node.op in ("identity", "merge", "noop"):
                for name in node.reads():
                    readers[name].append(node.outputs[0])
        pending = [node.outputs[0] for node in self.flat.nodes if node.op == "Assert"]
        found = set(pending)
        while pending:
            further = set(readers[pending.pop()]) - found
            found |= further
            pending += further
        return found

    def _guarded(self, node: Node) -> Node:
        """A node that waits for assertions gets them as operands, so that they stay in the graph."""
        assertions = [name for name in node.after if name in self._asserting]
        return replace(node, inputs=[*node.inputs, [*assertions]]) if assertions else node

    # Searching

    def _region(self, wanted: Sequence[str], is_border: Callable[[Node], bool]) -> _Region:
        region = _Region([], [], [])
        pending = list(wanted)
        seen = set[Node | str]()
        while pending:
            name = pending.pop()
            node = self.flat.producers.get(name)
            if (node or name) in seen:
                continue
            seen.add(node or name)
            if node is None:
                if name in self.flat.inputs:
                    region.placeholders.append(name)
            elif node.error is None and is_border(node):
                region.border.append(node)
            else:
                gathered = self._gather(node)
                loop = self._loop_behind(node, gathered)
                if loop is not None and loop not in seen:
                    seen.add(loop)
                    region.nodes.append(loop)
                    pending += loop.reads()
                region.nodes.append(gathered)
                pending += gathered.reads()
        return region

    def _loop_behind(self, node: Node, gathered: Node) -> Node | None:
        if node.op != "exit" or gathered.error is not None:
            return None
        return self.loops[self._predicate(self._source(node, 0))]

    def _program(self, parameters: Sequence[str], results: Sequence[str], nodes: Sequence[Node]) -> Program:
        return Program(_numbered(parameters), _numbered(results), nodes, self.flat.stored)

    def _source(self, node: Node, position: int) -> Node:
        """The node that computes an input. If that is damaged, or there is none, a node of no kind."""
        name = str(node.inputs[position])
        source = self.flat.producers.get(name)
        return Node(name, "", [], [name]) if source is None or source.error else source

    def _predicate(self, switch: Node) -> str:
        """A switch's predicate, before any copies were made of it."""
        node = self._source(switch, 1)
        name = str(switch.inputs[1])
        seen = set()
        while node.op in _PASSING and node not in seen:
            seen.add(node)
            name = str(node.inputs[0])
            node = self._source(node, 0)
        return name


def _sides(region: _Region, result: str) -> set[int]:
    """Which outputs of its switches a region reads: 0 for false, and 1 for true."""
    read = {result, *(name for node in region.nodes for name in node.reads())}
    return {side for switch in region.border for side, name in enumerate(switch.outputs) if name in read}


def _passing(switch: Node) -> Node:
    """Inside a loop's body, its switches have all gone one way."""
    return Node(switch.name, "_copy", switch.inputs[:1], switch.outputs[1:])


def _last(variable: _Variable) -> str:
    return f"{variable.merge.outputs[0]} (last)"


def _refused(node: Node, error: GraphportError) -> Node:
    return Node(node.name, node.op, [], node.outputs, error=error)


def _numbered(names: Iterable[str]) -> dict[str, str]:
    return {str(number): name for number, name in enumerate(names)}
