"""A SameDiff file as a flat `Program`, whose loops are still cycles. Tensors go by the names of their variables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import ml_dtypes
import numpy as np

from graphport import sources
from graphport.errors import GraphportError, InvalidModel, Unsupported
from graphport.importer.program import Node, Program, Stored
from graphport.importer.selection import Selection
from graphport.ir import Array, Port
from graphport.ir.rules import op_set
from graphport.schemas.flatbuffer import Table, decode
from graphport.schemas.nd4j_arrays import ArrayLayout
from graphport.schemas.samediff import FlatArray, FlatGraph, FlatNode, FlatVariable, Heading

_DTYPES: dict[int, np.dtype] = {
    1: np.dtype(bool),
    3: np.dtype(np.float16),
    5: np.dtype(np.float32),
    6: np.dtype(np.float64),
    **{7 + step: np.dtype(f"i{1 << step}") for step in range(4)},
    **{11 + step: np.dtype(f"u{1 << step}") for step in range(4)},
    17: np.dtype(ml_dtypes.bfloat16),
}
_CONTAINER = b"SDNB"
_WITHOUT_RESULTS = op_set("Assert exit noop switch tensorarrayclosev3")
_LOSS_SUFFIXES = ("_loss", "_loss_with_logits")


def program(path: Path, selection: Selection) -> Program:
    graph = _decoded(path)
    names = {(each.id.node, each.id.output): each.name for each in graph.variables if each.id}
    nodes = [_node(node, names) for node in graph.nodes]
    computed = {name for node in nodes for name in node.outputs}
    placeholders = [each for each in graph.variables if each.kind == "placeholder" or each.name in graph.placeholders]
    declared = {each.name: _port(each, each.name in selection.shapes) for each in placeholders}

    stored: dict[str, Stored] = {}
    asked_for = {*(selection.inputs or ()), *(selection.outputs or ())}
    for variable in graph.variables:
        if variable.name not in computed and variable.name not in declared:
            nodes += _store(variable, stored, variable.name in asked_for)
    _add_control_inputs(graph, nodes, {each.name for each in graph.variables})
    outputs = {name: name for name in _results(nodes)}
    return Program({name: name for name in declared}, outputs, nodes, stored, declared)


def _decoded(path: Path) -> FlatGraph:
    try:
        data = memoryview(sources.read(path))
    except OSError as error:
        raise InvalidModel(f"Cannot read the file: {error.strerror}") from None
    if data[: len(_CONTAINER)] == _CONTAINER:
        raise Unsupported("This is SameDiff's .sdnb container. Load it in ND4J and call `asFlatFile` for a .fb")
    if decode(Table(Heading), data).placeholders is None:
        raise Unsupported("This is no SameDiff graph, or one in the early layout, whose ops have no names")
    graph: FlatGraph = decode(Table(FlatGraph), data)
    return graph


def _dtype(number: int) -> np.dtype:
    if number not in _DTYPES:
        kind = "strings" if number == 50 else f"elements of SameDiff's type {number}"
        raise Unsupported(f"it holds {kind}, which graphport does not read from SameDiff")
    return _DTYPES[number]


def _array(flat: FlatArray) -> Array:
    dtype = _dtype(flat.dtype)
    if flat.buffer.size % dtype.itemsize:
        raise InvalidModel(f"its {flat.buffer.size:,} bytes are no whole number of {dtype} elements")
    words = flat.buffer.view(f"{'>' if flat.byte_order == 'big' else '<'}u{dtype.itemsize}")
    arranged = ArrayLayout.parse(flat.shape_buffer).arrange(words)
    return arranged.astype(bool) if dtype == np.bool_ else arranged.view(dtype)


def _port(placeholder: FlatVariable, is_reshaped: bool) -> Port:
    """ND4J does not hold a placeholder to its shape, which may be wrong. So one that the user gives replaces it."""
    shape: tuple[int | None, ...] | None = None
    if placeholder.shape is not None:
        shape = tuple(size if size >= 0 else None for size in placeholder.shape)
    elif placeholder.array is not None:  # what it was last fed
        shape = (None,) * len(ArrayLayout.parse(placeholder.array.shape_buffer).shape)
    try:
        return Port(placeholder.name, _dtype(placeholder.dtype), None if is_reshaped else shape)
    except GraphportError as error:
        raise error.at("placeholder", placeholder.name) from None


def _store(variable: FlatVariable, stored: dict[str, Stored], is_asked_for: bool) -> list[Node]:
    """Enters a variable or a constant. A node stands for one that is unreadable, in a branch or asked for."""
    name = variable.name
    try:
        if variable.array is None:
            raise InvalidModel("the file holds no value for it")
        is_weight = variable.kind == "variable"
        value = Stored(name, _array(variable.array), is_weight, trainable=is_weight or None)
    except GraphportError as error:
        return [Node(name, f"_{variable.kind}", [], [name], error=error)]
    if not variable.control_deps and not is_asked_for:
        stored[name] = value
        return []
    stored[f"{name} (stored)"] = value
    return [Node(name, "_copy", [f"{name} (stored)"], [name])]


def _node(flat: FlatNode, names: Mapping[tuple[int, int], str]) -> Node:
    outputs = list(flat.output_names) or [flat.name]
    node = Node(flat.name or outputs[0], flat.op_name or f"op number {flat.op_number}", [], outputs)
    try:
        if any((pair.node, pair.output) not in names for pair in flat.inputs):
            raise InvalidModel("it reads a tensor that the file does not list")
        node.inputs = [names[pair.node, pair.output] for pair in flat.inputs]
        arguments = {"ints": flat.ints, "floats": flat.floats, "bools": flat.bools}
        node.attributes = {key: numbers for key, numbers in arguments.items() if numbers}
        node.defaults = {
            "count": len(outputs),
            "dimensions": flat.dimensions,
            "dtype": _DTYPES.get(flat.output_types[0]) if flat.output_types else None,
            "flags": {each.name: each.bools[0] for each in flat.properties if len(each.bools) == 1},
            "scalar": None if flat.scalar is None else _array(flat.scalar),
        }
    except GraphportError as error:
        node.error = error
    return node


def _add_control_inputs(graph: FlatGraph, nodes: Sequence[Node], tensors: Collection[str]) -> None:
    """They tell which branch a constant belongs to, and what waits for an assertion. Each names a tensor or a node."""
    first_outputs = {node.name: node.outputs[0] for node in nodes}
    by_output = {variable.name: variable.control_deps for variable in graph.variables}
    by_node = {flat.name: [*flat.control_deps, *flat.variable_control_deps] for flat in graph.nodes}
    for node in nodes:
        named = [*by_node.get(node.name, ()), *by_output.get(node.outputs[0], ())]
        found = [name if name in tensors else first_outputs.get(name) for name in named]
        node.after = [name for name in dict.fromkeys(found) if name is not None]


def _results(nodes: Sequence[Node]) -> list[str]:
    """The file lists no outputs. They are what nothing reads, with a loss's predictions in place of the loss."""
    read = {name for node in nodes for name in node.reads()}
    results = []
    leftovers: dict[str, list[str]] = defaultdict(list)
    for node in nodes:
        if node.op.startswith("_") or not read.isdisjoint(node.outputs):
            continue
        if node.op in _WITHOUT_RESULTS:
            leftovers[node.op] += node.outputs
        elif node.op.endswith(_LOSS_SUFFIXES) and node.inputs:
            results.append(str(node.inputs[1 if node.op.startswith("sparse") else 0]))
        else:
            results += node.outputs
    return results or leftovers["exit"]
