"""Replaces calls by the nodes of the functions that they call."""

from collections.abc import Iterator
from dataclasses import replace

from graphport.importer.tensorflow.program import CALLS, Function, Node, Ref, copy_node


def inline_calls(function: Function) -> Iterator[Node]:
    """Each callee's nodes, and a copy of its results under the call's name.

    Nodes keep their names, which are those that users know, and take the call's as a prefix only to avoid a clash.
    """
    taken = {*function.nodes, *(name for name, _ in function.params)}
    for node in function.nodes.values():
        if node.op in CALLS and node.error is None:
            yield from _inline(node, taken)


def _inline(call: Node, taken: set[str]) -> Iterator[Node]:
    (callee,) = call.callees

    def unique(name: str) -> str:
        if name in taken:
            name = f"{call.name}/{name}"
        while name in taken:
            name += f"_{len(taken)}"
        taken.add(name)
        return name

    names = {name: unique(name) for name in callee.nodes}
    arguments = unique(f"{call.name}:arguments")

    def outer(ref: Ref) -> Ref:
        if ref in callee.param_numbers:
            return arguments, callee.param_numbers[ref]
        return names.get(ref[0]) or unique(ref[0]), ref[1]  # a missing node must not find a namesake out here

    yield copy_node(arguments, *call.inputs, controls=call.controls)
    for node in callee.nodes.values():
        controls = [names[name] for name in node.controls if name in names] + ([] if node.inputs else [arguments])
        yield replace(node, name=names[node.name], inputs=[outer(ref) for ref in node.inputs], controls=controls)
    # Everything is kept in order here. What nobody needs is left out later.
    yield copy_node(call.name, *map(outer, callee.results), controls=[arguments, *names.values()])
