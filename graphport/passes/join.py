"""Feeds one model's outputs to another, as one graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from graphport.errors import InvalidInput, raise_all
from graphport.ir import Graph, GraphBuilder, Tensor, dims, values
from graphport.ir.analysis import analyze
from graphport.ir.graph import require_graph
from graphport.ir.metadata import LABELS, PREPARATION
from graphport.ir.names import resolve
from graphport.maths.checks import checked
from graphport.passes.prepare import prepared

Values = dict[str, ir.Value]


def join(first: Graph, second: Graph, connect: Mapping[str, str] | None = None) -> Graph:
    """One graph that runs `first` and then `second`. `connect` maps outputs of the one to inputs of the other.

    By default those with equal names are connected or, if there are none, all of them in order. An input that both
    models have is shared. The outputs are those of `second`, then those of `first` that feed nothing.
    """
    require_graph(first)
    require_graph(second)
    front = prepared(first)
    back = prepared(second)
    offered = _by_name(front.model.graph.outputs)
    needed = _by_name(back.model.graph.inputs)
    results = _by_name(back.model.graph.outputs)
    feeders = _feeders(offered, needed, connect)
    shared = {name: value for name, value in _by_name(front.model.graph.inputs).items() if name in needed}
    sources = shared | {name: offered[output] for name, output in feeders.items()}
    raise_all(_misfit(source, needed[name]) for name, source in sources.items())
    spare = {name: value for name, value in offered.items() if name not in feeders.values()}
    if clash := spare.keys() & results.keys():
        raise InvalidInput(f"Both models have the output {min(clash)!r}; connect it, or rename one with `convert`")

    with GraphBuilder(front) as builder:
        back.model.graph.outputs.clear()
        back.model.graph.inputs.clear()
        front.model.graph.outputs.clear()
        for name, value in needed.items():
            if name in sources:
                replacement = _conformed(Tensor(sources[name]), value)
            else:
                replacement = _new_input(builder, name, value)
            back.model.graph.initializers.pop(name, None)
            value.replace_all_uses_with(replacement.value)
            results = {key: replacement.value if result is value else result for key, result in results.items()}
        _move(back, builder)
        builder.build({name: Tensor(value) for name, value in (results | spare).items()})
    front.declared = {name: shape for name, shape in front.declared.items() if name in spare}
    front.verbatim = front.verbatim or back.verbatim
    _merge_metadata(front.model.metadata_props, back.model.metadata_props)
    analyze(front)
    return front


def _merge_metadata(front: dict[str, str], back: Mapping[str, str]) -> None:
    """Data is prepared for the first model, and the classes are those of the second."""
    front.pop(LABELS, None)
    front.update({key: text for key, text in back.items() if key != PREPARATION})


def _by_name(ports: Iterable[ir.Value]) -> Values:
    return {str(value.name): value for value in ports}


def _feeders(offered: Values, needed: Values, connect: Mapping[str, str] | None) -> dict[str, str]:
    """For each input that is connected, the output that feeds it."""
    if connect:
        return {resolve(to, needed, "input"): resolve(output, offered, "output") for output, to in connect.items()}
    plain = {name.removesuffix(":0"): name for name in offered}
    namesakes = {name: plain[name.removesuffix(":0")] for name in needed if name.removesuffix(":0") in plain}
    required = [name for name, value in needed.items() if not value.is_initializer()]
    if namesakes:
        return namesakes
    if len(offered) == len(required):
        return dict(zip(required, offered))
    raise InvalidInput(f"The outputs {list(offered)} and the inputs {required} do not pair up; use --connect")


def _misfit(source: ir.Value, target: ir.Value) -> InvalidInput | None:
    ours = values.shape_of(source)
    theirs = values.shape_of(target)
    if source.type == target.type and (ours is None or theirs is None or dims.may_equal(ours, theirs)):
        return None
    return InvalidInput(
        f"{source.name!r} is {values.describe(source)}, but the input {target.name!r} takes {values.describe(target)}"
    )


def _conformed(x: Tensor, target: ir.Value) -> Tensor:
    """A model with a fixed size may have it among its constants, so a size that could differ is checked."""
    shape = values.shape_of(target) if isinstance(target.type, ir.TensorType) else None
    for axis, size in enumerate(shape or ()):
        if isinstance(size, int) and (x.known_shape is None or x.shape[axis] != size):
            x = checked(x, x.dim(axis).eq(size), f"axis {axis} of {target.name} must have the size {size}")
    return x


def _new_input(builder: GraphBuilder, name: str, value: ir.Value) -> Tensor:
    """Its dimensions keep their names for users, but are not taken to equal the first model's."""
    taken = {dim for other in builder.model.graph.inputs for dim in values.shape_of(other) or ()}

    def distinct(dim: dims.Dim) -> dims.Dim:
        count = 1
        candidate = dim
        while isinstance(dim, str) and candidate in taken:
            count += 1
            candidate = dims.repeated(dim, count)
        return candidate

    shape = values.shape_of(value)
    fed = builder.input(name, Tensor(value).dtype, None if shape is None else map(distinct, shape))
    fed.value.type = value.type
    if value.is_initializer():
        fed.value.const_value = value.const_value
        fed.value.metadata_props.update(value.metadata_props)
        builder.model.graph.register_initializer(fed.value)
    return fed


def _move(source: Graph, builder: GraphBuilder) -> None:
    """Hand over all nodes and weights. They keep their names, with a number where one is taken."""
    main = source.model.graph
    weights = list(main.initializers.values())
    nodes = list(main)
    tensors = [value for graph in values.graphs_in(main) for value in values.values_in(graph) if value.name]
    main.initializers.clear()
    for node in source.nodes():
        node.name = builder.node_names.new(str(node.name))
    for value in tensors:
        value.name = builder.value_names.new(str(value.name))
    main.remove(nodes)
    builder.model.graph.extend(nodes)
    for weight in weights:
        builder.model.graph.register_initializer(weight)
    opsets = builder.model.opset_imports
    for domain, version in source.model.opset_imports.items():
        opsets[domain] = max(version, opsets.get(domain, 0))
    builder.model.ir_version = max(builder.model.ir_version, source.model.ir_version)
