"""Makes two models comparable: pairs their inputs and outputs, and aligns their layouts and random numbers."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from graphport.errors import InvalidInput
from graphport.ir import Graph, Port, values


def pair(wanted: Sequence[str], offered: Sequence[str], kind: str, *, partly: bool) -> dict[str, str]:
    """Map each wanted name to its namesake, or else by position. With `partly`, offered names may be left over."""
    pairs = _namesakes(wanted, offered)
    unpaired = [name for name in wanted if name not in pairs]
    taken = set(pairs.values())
    spare = [name for name in offered if name not in taken]
    works_out = len(unpaired) == len(spare) or (partly and not unpaired)
    has_nothing_to_compare = kind == "outputs" and not wanted
    if has_nothing_to_compare or not works_out:
        raise InvalidInput(f"The {kind} do not pair up: {list(wanted)} and {list(offered)}; --{kind} picks among them")
    pairs |= zip(unpaired, spare)
    return {name: pairs[name] for name in wanted}


def _namesakes(wanted: Sequence[str], offered: Sequence[str]) -> dict[str, str]:
    """`x` and `x:0` are one name."""
    spellings = {name.removesuffix(":0"): name for name in offered} | {name: name for name in offered}
    found = {}
    for name in wanted:
        namesake = spellings.get(name) or spellings.get(name.removesuffix(":0"))
        if namesake:
            found[name] = namesake
    return found


def in_layouts_of(first: Graph, second: Graph) -> Graph:
    """The second model, taking and giving its images with the channels where the first has them."""
    inputs = _layout_changes(first.inputs, second.inputs, "inputs")
    outputs = _layout_changes(first.outputs, second.outputs, "outputs")
    if not (inputs or outputs):
        return second
    from graphport.passes.adapt import adapt

    names = ", ".join(map(repr, inputs | outputs))
    logging.getLogger("graphport").info("The channels of %s are moved to where the first model has them", names)
    return adapt(
        second,
        inputs_as_nchw=_having(inputs, "nchw"),
        inputs_as_nhwc=_having(inputs, "nhwc"),
        outputs_as_nchw=_having(outputs, "nchw"),
        outputs_as_nhwc=_having(outputs, "nhwc"),
    )


def _layout_changes(ours: Sequence[Port], theirs: Sequence[Port], kind: str) -> dict[str, str]:
    """By name, the layout in which one of `theirs` would have the sizes of its partner among `ours`."""
    if len(ours) != len(theirs) or not ours:
        return {}
    our_sizes = {port.name: _image_sizes(port) for port in ours}
    partners = pair([port.name for port in theirs], list(our_sizes), kind, partly=False)
    changes = {}
    for port in theirs:
        sizes = _image_sizes(port)
        wanted = our_sizes[partners[port.name]]
        if sizes == wanted:
            continue
        if sizes[-1:] + sizes[:-1] == wanted:
            changes[port.name] = "nchw"
        elif sizes[1:] + sizes[:1] == wanted:
            changes[port.name] = "nhwc"
    return changes


def _image_sizes(port: Port) -> list[int | None]:
    """Those after the batch's, with None for an open one. Empty unless there are at least two spatial axes."""
    if port.shape is None or len(port.shape) < 4:
        return []
    return [size if isinstance(size, int) else None for size in port.shape[1:]]


def _having(changes: Mapping[str, str], layout: str) -> list[str]:
    return [name for name, wanted in changes.items() if wanted == layout]


def seeded(graph: Graph, seed: int) -> Graph:
    """The model with a seed on each random node that lacks one, by its place, so that two models draw alike."""
    if not random_nodes(graph):
        return graph
    graph = graph.copy()
    for place, node in enumerate(random_nodes(graph)):
        number = (seed * 1000 + place) % 2**24  # which a float32 holds
        attribute = ir.AttrInt64("seed", number) if node.op_type == "Dropout" else ir.AttrFloat32("seed", float(number))
        node.attributes.setdefault("seed", attribute)
    return graph


def random_nodes(graph: Graph) -> list[ir.Node]:
    return [node for node in graph.nodes() if node.op_type in (*values.RANDOM, "Dropout") and values.is_random(node)]
