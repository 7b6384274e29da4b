"""Brings a function's assertions to one plain form: an Assert node that reads its condition and knows its message."""

from collections.abc import Iterator
from dataclasses import replace

from graphport.importer.tensorflow.program import IFS, PLACEHOLDERS, Function, Node, Ref, copy_node

_LONGEST_MESSAGE = 200


def plain_assertions(function: Function) -> Iterator[Node]:
    """Replacements for the Assert nodes, and for the conditionals that TensorFlow wraps them in."""
    for node in function.nodes.values():
        if node.error is not None or not node.inputs:
            continue
        if node.op == "Assert" and node.proto is not None:
            cause = _message(function, node.inputs[1:])
            yield Node(node.name, node.op, node.inputs[:1], node.controls, cause=cause)
        elif node.op in IFS:
            yield from _unwrapped(function, node)


def _message(function: Function, data: list[Ref]) -> str:
    """The constant text among what a failed Assert prints, up to the first value that it quotes."""
    pieces = []
    for ref in data:
        text = _constant_text(function, ref)
        if text is None:
            break
        if not text.rstrip().endswith("="):  # as in "x (name:0) = "
            pieces.append(text)
    message = " ".join(" ".join(pieces).split())
    return message[:_LONGEST_MESSAGE].rstrip(":") or "an assertion failed"


def _constant_text(function: Function, ref: Ref) -> str | None:
    source = function.nodes.get(function.origin(ref)[0])
    if source is None or source.op != "Const" or "value" not in source.stored.attr:
        return None
    tensor = source.stored.attr["value"].tensor
    if tensor.tensor_shape.dim or len(tensor.string_val) != 1:
        return None
    return str(tensor.string_val[0].decode(errors="replace"))


def _unwrapped(function: Function, node: Node) -> Iterator[Node]:
    """To spare computing its message, an Assert sits in the else branch of an If on its own condition."""
    then, otherwise = node.callees
    checking = [inner for inner in otherwise.nodes.values() if inner.has_checks]
    if node.has_effects or then.has_checks or len(checking) != 1 or checking[0].op != "Assert":
        return

    def outer(branch: Function, ref: Ref) -> Ref | None:
        number = branch.param_numbers.get(branch.origin(ref))
        return None if number is None else function.origin(node.inputs[1 + number])

    condition = function.origin(node.inputs[0])
    passed_on = [outer(branch, ref) for branch in node.callees for ref in branch.results]
    asserted = [outer(otherwise, ref) for ref in checking[0].inputs]
    if asserted == [condition] and all(ref == condition for ref in passed_on):
        name = f"{node.name}:assertion"
        yield Node(name, "Assert", [condition], node.controls, cause=checking[0].cause)
        yield copy_node(node.name, *[condition] * len(then.results), controls=[name])


def without_unfed_checks(function: Function) -> Function:
    """For a graph that is cut at other inputs: checks on what the cut leaves out go with it."""
    unfed: set[str] = set()
    for node in function.nodes.values():
        sources = [ref[0] for ref in node.inputs if ref not in function.param_numbers]
        if node.op in PLACEHOLDERS or not unfed.isdisjoint(sources):
            unfed.add(node.name)
    nodes = dict(function.nodes)
    for name in unfed:
        if nodes[name].has_checks:
            nodes[name] = replace(nodes[name], is_cut_off=True)
    return Function(function.name, function.params, nodes, function.results)
