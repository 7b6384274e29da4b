"""Turns TensorFlow 1's control flow into nodes that call functions, as TensorFlow 2 writes it.

A loop is a frame: values come in through Enter, go round through Merge, Switch and NextIteration, and leave
through Exit. A conditional is a set of Switches on one predicate, whose two sides meet again at Merges.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from graphport.errors import GraphportError, InvalidModel, Unsupported
from graphport.importer.limits import DEEPEST
from graphport.importer.tensorflow.assertions import plain_assertions
from graphport.importer.tensorflow.inlining import inline_calls
from graphport.importer.tensorflow.program import (
    CALLS,
    IDENTITIES,
    IFS,
    Function,
    Node,
    Ref,
    copy_node,
    sort_nodes,
)

_ENTERS = {"Enter", "RefEnter"}
_EXITS = {"Exit", "RefExit"}
_NEXTS = {"NextIteration", "RefNextIteration"}
_SWITCHES = {"Switch", "RefSwitch", "_SwitchN"}
_MERGES = {"Merge", "RefMerge"}
FRAME_OPS = frozenset(_ENTERS | _EXITS | _NEXTS | _SWITCHES | _MERGES | {"LoopCond"})

_MOST_SIDES = 1024  # of one Switch

Side = tuple[Ref, int]  # a predicate, and an output of the Switches on it
Guard = frozenset[Side]  # the sides that must all be taken for a node to run


class _Place(NamedTuple):
    """Where in the nest of loops a tensor is."""

    level: int = 0  # 0 is outside all loops
    frame: str = ""  # the outermost loop around it


class _Merge(NamedTuple):
    """What a Merge that closes a conditional joins."""

    predicate: Ref
    inputs: dict[int, Ref]  # by side


def make_function(
    name: str,
    params: Sequence[Ref],
    find: Callable[[str], Node | None],
    results: Sequence[Ref],
    targets: Iterable[str] = (),
    depth: int = 0,
) -> Function:
    """The function that computes `results` and runs the nodes in `targets`, with no frames, Switches or calls."""
    given = set(params)
    roots = [*(ref[0] for ref in results if ref not in given), *targets]
    function = Function(name, params, sort_nodes(find, roots, given), results)
    for ops, rewrite in (
        (_ENTERS, partial(_collapse_loops, depth=depth + 1)),
        (_SWITCHES | _MERGES, partial(_collapse_conditionals, depth=depth + 1)),
        (CALLS, inline_calls),
        ({"Assert"} | IFS, plain_assertions),
    ):
        if any(node.op in ops for node in function.nodes.values()):
            check_depth(depth)
            nodes = {**function.nodes, **{node.name: node for node in rewrite(function)}}
            function = Function(name, params, sort_nodes(nodes.get, roots, given), results)
    check_depth(function.depth)
    return function


def check_depth(depth: int) -> None:
    if depth > DEEPEST:
        raise InvalidModel(f"calls, branches and loops are nested more than {DEEPEST} deep")


def _refused(node: Node, error: GraphportError) -> Node:
    return Node(node.name, node.op, [], error=error)


def _outside(nodes: dict[str, Node], results: Iterable[Ref]) -> tuple[list[Ref], list[str]]:
    """The tensors and the control inputs that a group of nodes takes from the rest of the graph."""
    refs = [ref for node in nodes.values() for ref in node.inputs]
    refs += results
    controls = [name for node in nodes.values() for name in node.controls]
    return (
        list(dict.fromkeys(ref for ref in refs if ref[0] not in nodes or ref[1] < 0)),
        list(dict.fromkeys(name for name in controls if name not in nodes)),
    )


def _collapse_loops(function: Function, depth: int) -> Iterable[Node]:
    """A While node for each outermost frame, and replacements for the frame's nodes."""
    frames: dict[str, list[tuple[Node, int]]] = defaultdict(list)
    places: dict[str, _Place] = {}  # of each node's outputs
    for node in function.nodes.values():
        sources = [places[name] for name in node.dependencies(function.param_numbers) if name in places]
        level, frame = max([_Place(), *sources])
        if node.op in _ENTERS and node.proto is not None:
            if level == 0:
                frame = node.proto.attr["frame_name"].s.decode(errors="replace")
            level += 1
        if level:
            frames[frame].append((node, level))
            places[node.name] = _Place(level - 1 if node.op in _EXITS else level, frame)
    for frame, members in frames.items():
        own = [node for node, level in members if level == 1]
        inside = Unsupported(f"it is inside the loop {frame!r}, so it has no single value")
        yield from (_refused(node, inside) for node, _ in members)
        try:
            yield from _collapse_loop(function, frame, {node.name: node for node, _ in members}, own, depth)
        except GraphportError as error:
            yield from (_refused(node, error) for node in own if node.op in _EXITS)


def _collapse_loop(function: Function, frame: str, nodes: dict[str, Node], own: list[Node], depth: int) -> list[Node]:
    def producer(ref: Ref) -> Node:
        return function.nodes.get(function.origin(ref)[0]) or Node("", "", [])

    conditions = [node for node in own if node.op == "LoopCond"]
    if len(conditions) != 1:
        raise InvalidModel(f"the loop {frame!r} has {len(conditions)} LoopCond nodes, not one")
    for node in nodes.values():
        if node.error is not None:
            raise node.error.at(node.op, node.name)
        needed = 2 if node.op in _SWITCHES else 1
        if node.op in FRAME_OPS and len(node.inputs) < needed:
            raise InvalidModel("an input is missing", op=node.op, node=node.name)

    variables: dict[str, int] = {}  # by the name of the variable's Merge
    firsts = []
    nexts = []
    for node in own:
        if node.op in _MERGES and any(producer(ref).op in _NEXTS for ref in node.inputs):
            first, *others = sorted(map(producer, node.inputs), key=lambda source: source.op in _NEXTS)
            if first.op not in _ENTERS or len(others) != 1:
                raise InvalidModel("it must join one Enter and one NextIteration", op=node.op, node=node.name)
            variables[node.name] = len(variables)
            firsts.append(first.inputs[0])
            nexts.append((others[0].name, 0))

    name = frame.removesuffix("/while_context") + ":loop"  # no node of the file has a colon in its name
    exits = []
    for node in own:
        if node.op in _EXITS:
            switch = producer(node.inputs[0])
            if switch.op not in _SWITCHES or producer(switch.inputs[0]).name not in variables:
                raise InvalidModel("it does not come from a loop variable", op=node.op, node=node.name)
            exits.append(copy_node(node.name, (name, variables[producer(switch.inputs[0]).name])))
        elif node.op in _SWITCHES and producer(node.inputs[1]) is conditions[0]:
            nodes[node.name] = copy_node(node.name, node.inputs[0], node.inputs[0], controls=node.controls)
        elif node.op in _ENTERS | _NEXTS | {"LoopCond"}:
            nodes[node.name] = copy_node(node.name, node.inputs[0], controls=node.controls)

    captured, controls = _outside(nodes, ())
    params = [*((merge, 0) for merge in variables), *captured]
    find = {name: node for name, node in nodes.items() if name not in variables}.get
    callees = (
        make_function(f"{frame}/cond", params, find, [(conditions[0].name, 0)], depth=depth),
        make_function(f"{frame}/body", params, find, [*nexts, *captured], depth=depth),
    )
    return [Node(name, "While", [*firsts, *captured], controls, callees=callees), *exits]


def _collapse_conditionals(function: Function, depth: int) -> Iterable[Node]:
    """An If or Case node for each outermost conditional, and replacements for its Switches and Merges."""
    guards = _Guards(function)
    groups, inner = _group_merges(function, guards)
    for node in function.nodes.values():
        if node.name in guards.switches:
            # Whoever reads one of these outside a conditional gets the value whichever side is taken.
            count = 1 + guards.last_side.get(node.name, 0)
            yield copy_node(node.name, *node.inputs[:1] * count, controls=node.controls)
        elif node.op in _MERGES and len(node.inputs) == 1:
            yield copy_node(node.name, *node.inputs, controls=node.controls)
        elif node.op in _MERGES and node.name not in guards.merges:
            yield _refused(node, Unsupported("its inputs do not come from the different sides of one Switch"))
        elif guards.of[node.name] and node.name not in inner and node.has_effects:
            yield Node(node.name, node.op, [], error=Unsupported("it changes state in a branch that no Merge closes"))

    for merges in groups:
        conditional = _conditional(guards, merges, depth)
        yield conditional
        for number, merge in enumerate(merges):
            yield copy_node(merge.name, (conditional.name, number))


class _Guards:
    """Under which conditions each node of a function runs."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.of: dict[str, Guard] = {}
        self.switches: dict[str, Ref] = {}  # each one's predicate
        self.last_side: dict[str, int] = {}  # the highest output in use, by Switch
        self.first_switch: dict[Ref, Node] = {}  # by predicate
        self.merges: dict[str, _Merge] = {}
        for node in function.nodes.values():
            inputs = [self._of_tensor(ref) for ref in node.inputs]
            if node.op in _MERGES and inputs:
                self._match_sides(node, inputs)
                guard = frozenset.intersection(*inputs)
            else:
                guard = frozenset().union(*inputs, *(self.of.get(name, ()) for name in node.controls))
            check_depth(len(guard))
            self.of[node.name] = guard
            if node.op in _SWITCHES and len(node.inputs) == 2 and node.error is None:
                predicate = function.origin(node.inputs[1])
                self.switches[node.name] = predicate
                self.first_switch.setdefault(predicate, node)
        for ref in function.results:
            self._of_tensor(ref)

    def branch(self, side: Side, results: list[Ref]) -> dict[str, Node]:
        """The nodes that run on one side only, as far as `results` depend on them."""

        def find(name: str) -> Node | None:
            return self.function.nodes[name] if side in self.of.get(name, ()) else None

        given = self.function.param_numbers
        return sort_nodes(find, (ref[0] for ref in results if ref not in given), given)

    def _of_tensor(self, ref: Ref) -> Guard:
        name, side = ref
        if ref in self.function.param_numbers or name not in self.of:
            return frozenset()
        if name not in self.switches or side > _MOST_SIDES:
            return self.of[name]
        self.last_side[name] = max(side, self.last_side.get(name, 0))
        return self.of[name] | {(self.switches[name], side)}

    def _match_sides(self, merge: Node, inputs: list[Guard]) -> None:
        taken = [dict(sorted(guard)) for guard in inputs]
        for predicate in taken[0]:
            sides = {guard.get(predicate, -1): ref for guard, ref in zip(taken, merge.inputs)}
            count = len(inputs) if self.first_switch[predicate].op == "_SwitchN" else 2
            if len(inputs) == count > 1 and sorted(sides) == list(range(count)):
                self.merges[merge.name] = _Merge(predicate, sides)


def _conditional(guards: _Guards, merges: list[Node], depth: int) -> Node:
    """The If or Case whose outputs are those of these Merges."""
    predicate = guards.merges[merges[0].name].predicate
    sides = []
    captured: list[Ref] = []
    controls: list[str] = []
    for side in range(len(merges[0].inputs)):
        results = [guards.merges[merge.name].inputs[side] for merge in merges]
        body = guards.branch((predicate, side), results)
        sides.append((body, results))
        outer_tensors, outer_controls = _outside(body, results)
        captured += outer_tensors
        controls += outer_controls
    captured = list(dict.fromkeys(captured))

    name = merges[0].name + ":branches"
    branches = [make_function(name, captured, body.get, results, depth=depth) for body, results in sides]
    switch = guards.first_switch[predicate]
    inputs = [switch.inputs[1], *captured]
    if switch.op == "_SwitchN":
        return Node(name, "Case", inputs, controls, callees=branches)
    otherwise, then = branches  # a Switch's first output is for false
    return Node(name, "If", inputs, controls, callees=[then, otherwise])


def _group_merges(function: Function, guards: _Guards) -> tuple[list[list[Node]], set[str]]:
    """The outermost Merges, grouped where their branches share work, and the names of the nodes in the branches.

    A predicate alone does not make a group: one conditional's result may feed the next on the same predicate.
    """
    leaders: dict[str, str] = {}  # a union-find forest over Merges
    owners: dict[str, str] = {}  # the Merge from which each node was first reached

    def leader(name: str) -> str:
        while leaders[name] != name:
            leaders[name] = leaders[leaders[name]]
            name = leaders[name]
        return name

    for merge in reversed(list(function.nodes.values())):
        if merge.name not in guards.merges or merge.name in owners:
            continue
        leaders[merge.name] = merge.name
        predicate, sides = guards.merges[merge.name]
        for side, ref in sides.items():
            stack = [ref[0]]
            seen = set()
            while stack:
                name = stack.pop()
                if name in seen or (predicate, side) not in guards.of.get(name, ()):
                    continue
                seen.add(name)
                node = function.nodes[name]
                owner = owners.setdefault(name, merge.name)
                if owner == merge.name or node.op in IDENTITIES or node.op in ("Const", "NoOp"):
                    stack.extend(node.dependencies(function.param_numbers))
                elif guards.merges[owner].predicate == predicate:
                    leaders[leader(merge.name)] = leader(owner)
    groups = defaultdict(list)
    for name in reversed(leaders):
        groups[leader(name)].append(function.nodes[name])
    return list(groups.values()), set(owners)
