"""Cuts a graph down to the part between chosen tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from graphport.errors import InvalidInput
from graphport.ir import Graph, dims, values
from graphport.ir.analysis import analyze
from graphport.ir.names import resolve
from graphport.ir.prune import prune
from graphport.passes.prepare import inline_functions

Sizes = Sequence[int | str | None]


def extract(
    graph: Graph, inputs: Sequence[str] | None, outputs: Sequence[str] | None, shapes: Mapping[str, Sizes]
) -> None:
    """None keeps the graph's own inputs or outputs. The opset stays as it is."""
    inline_functions(graph)
    main = graph.model.graph
    was_analyzed = graph.analyzed
    tensors = {str(value.name): value for value in values.values_in(main)}

    def find(names: Sequence[str]) -> list[ir.Value]:
        return list(dict.fromkeys(tensors[resolve(name, tensors)] for name in names))

    own_inputs = list(main.inputs)
    wanted_shapes = {tensors[resolve(name, tensors)]: shape for name, shape in shapes.items()}
    for value in own_inputs:
        if value in wanted_shapes:
            fix_shape(value, wanted_shapes.pop(value))
    analyze(graph, trust=was_analyzed)

    if outputs is not None:
        main.outputs.clear()
        main.outputs.extend(find(outputs))
    starts = []
    for value in find(inputs or ()):
        starts.append(value if value in own_inputs else _cut(value, wanted_shapes.pop(value, None)))
    if wanted_shapes:
        names = ", ".join(repr(value.name) for value in wanted_shapes)
        raise InvalidInput(f"--shape names {names}, which is not an input")

    prune(main)
    needed = [value for value in own_inputs if values.is_used(value)]
    missing = [str(value.name) for value in needed if value not in starts and not value.is_initializer()]
    if inputs is not None and missing:
        raise InvalidInput(f"The outputs also depend on {', '.join(map(repr, missing))}; add that to --inputs")
    if inputs is not None or outputs is not None:
        main.inputs.clear()
        main.inputs.extend(dict.fromkeys([*starts, *needed]))
        prune(main)
    if starts:
        analyze(graph)
    if not was_analyzed:
        graph.forget_analysis()


def _cut(value: ir.Value, shape: Sizes | None) -> ir.Value:
    """A new input in place of an inner tensor."""
    if value.type is None:
        raise InvalidInput(f"{value.name!r} cannot become an input, since its type cannot be inferred")
    name = value.name
    new = ir.Value(type=value.type, shape=value.shape)
    value.replace_all_uses_with(new, replace_graph_outputs=True)
    value.name = f"{name}/before_the_cut"
    new.name = name
    if shape is not None:
        fix_shape(new, shape)
    return new


def fix_shape(value: ir.Value, shape: Sizes) -> None:
    """A "?" leaves a name alone. A size stays too: constants may hold it, so that is for `free_batch`."""
    old = values.shape_of(value)
    if old is not None:
        if not dims.may_equal(old, shape):
            raise InvalidInput(f"{value.name!r} has the shape {dims.show(old)}, which {dims.show(shape)} does not fit")
        shape = [ours if wish is None or isinstance(ours, int) else wish for ours, wish in zip(old, shape)]
    values.set_shape(value, dims.named(shape))
