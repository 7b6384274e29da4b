"""Changes a model's interface as its user asks: layouts, names and precision."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from enum import Enum

import onnx_ir as ir

from graphport.errors import InvalidInput, naming_file
from graphport.ir import Graph, GraphBuilder, Tensor, values
from graphport.ir.emitter import Emitter
from graphport.ir.graph import require_graph
from graphport.ir.names import listed, resolve
from graphport.passes.layout import cancel_transposes
from graphport.passes.narrow import narrow_to_float32
from graphport.passes.prepare import prepare


class _Channels(Enum):
    """Where a port's channels are wanted."""

    FIRST = "channels-first"
    LAST = "channels-last"

    def order(self, rank: int) -> list[int]:
        """The old axis that each new one is."""
        if self is _Channels.FIRST:
            return [0, rank - 1, *range(1, rank - 1)]
        return [0, *range(2, rank), 1]


def adapt(
    graph: Graph,
    inputs_as_nchw: Sequence[str] = (),
    outputs_as_nchw: Sequence[str] = (),
    rename_inputs: Sequence[str] = (),
    rename_outputs: Sequence[str] = (),
    float32: bool = False,
    inputs_as_nhwc: Sequence[str] = (),
    outputs_as_nhwc: Sequence[str] = (),
) -> Graph:
    """A new graph. Tensors are picked by their old names; a renaming lists every new name in order, or `old=new`."""
    require_graph(graph)
    graph = graph.copy()
    with naming_file(graph.source):
        inputs = [port.name for port in graph.inputs]
        outputs = [port.name for port in graph.outputs]
        input_names = _renamings(listed(rename_inputs), inputs, "input")
        output_names = _renamings(listed(rename_outputs), outputs, "output")
        input_layouts = _layouts(listed(inputs_as_nchw), listed(inputs_as_nhwc), inputs, "input")
        output_layouts = _layouts(listed(outputs_as_nchw), listed(outputs_as_nhwc), outputs, "output")
        if float32:
            narrow_to_float32(graph)
        if input_layouts or output_layouts:
            _change_layouts(graph, input_layouts, output_layouts)
        if input_names or output_names:
            _rename(graph, input_names, output_names)
    return graph


def _renamings(given: Sequence[str], names: list[str], what: str) -> dict[str, str]:
    pairs = [entry.split("=", 1) for entry in given if "=" in entry]
    if 0 < len(pairs) < len(given):
        raise InvalidInput(f"Rename the {what}s either all in order or as old=new, not both: {', '.join(given)}")
    if given and not pairs and len(given) != len(names):
        raise InvalidInput(
            f"The model has {len(names)} {what}s ({', '.join(map(repr, names))}), but the new names are "
            f"{', '.join(map(repr, given))}; old=new renames only some"
        )
    found = {resolve(old, names, what): new for old, new in pairs} or dict(zip(names, given))
    if len(found) < len(given) or not all(found.values()):
        raise InvalidInput(f"Each {what} takes one new name, which cannot be empty: {', '.join(map(repr, given))}")
    return {old: new for old, new in found.items() if old != new}


def _rename(graph: Graph, inputs: dict[str, str], outputs: dict[str, str]) -> None:
    main = graph.model.graph
    emitter = Emitter(graph.model)
    wanted = {value: inputs.get(str(value.name), str(value.name)) for value in main.inputs}
    for index, value in enumerate(list(main.outputs)):
        name = outputs.get(str(value.name), str(value.name))
        if wanted.get(value, name) != name:  # an input that is also an output
            value = emitter.claim(value)
            main.outputs[index] = value
        wanted[value] = name

    counts = Counter(wanted.values())
    repeated = [name for name, count in counts.items() if count > 1]
    if repeated:
        raise InvalidInput(f"More than one input or output would be called {', '.join(map(repr, repeated))}")

    emitter.value_names.taken.update(counts)
    for body in values.graphs_in(main):
        for value in list(values.values_in(body)):
            if value.name in counts and wanted.get(value) != value.name:
                value.name = emitter.value_names.new(str(value.name))
    for value, name in wanted.items():
        value.name = name
    graph.declared = {outputs.get(name, name): shape for name, shape in graph.declared.items()}


def _layouts(first: Sequence[str], last: Sequence[str], names: list[str], what: str) -> dict[str, _Channels]:
    layouts = {resolve(name, names, what): _Channels.FIRST for name in first}
    for name in last:
        if layouts.setdefault(resolve(name, names, what), _Channels.LAST) is _Channels.FIRST:
            raise InvalidInput(f"The {what} {name!r} cannot become both channels-first and channels-last")
    return layouts


def _change_layouts(graph: Graph, inputs: dict[str, _Channels], outputs: dict[str, _Channels]) -> None:
    prepare(graph)
    main = graph.model.graph
    with GraphBuilder(graph) as builder:
        results = {str(value.name): value for value in main.outputs}
        builder.seek(next(iter(main), None))
        for index, old in enumerate(list(main.inputs)):
            name = str(old.name)
            if name not in inputs:
                continue
            order = _order(old, inputs[name])
            new = ir.Value(name=name, type=old.type, shape=ir.Shape([Tensor(old).shape[axis] for axis in order]))
            main.inputs[index] = new
            as_before = Tensor(new).transpose([order.index(axis) for axis in range(len(order))]).value
            old.replace_all_uses_with(as_before, replace_graph_outputs=True)
            if name in results:  # an input that is also an output has one layout
                results[name] = new if outputs.pop(name, None) is inputs[name] else as_before

        builder.seek(None)
        for name, channels in outputs.items():
            order = _order(results[name], channels)
            results[name] = Tensor(results[name]).transpose(order).value
            declared = graph.declared.pop(name, None)
            if declared is not None and len(declared) == len(order):
                graph.declared[name] = ir.Shape([declared[axis] for axis in order])
        builder.set_outputs(results)
    if graph.verbatim:  # others are optimized as a whole when they are written or run
        cancel_transposes(graph)


def _order(value: ir.Value, channels: _Channels) -> list[int]:
    if not isinstance(value.type, ir.TensorType) or value.shape is None or len(value.shape) < 3:
        raise InvalidInput(
            f"{value.name!r} is {values.describe(value)}; to become {channels.value} it needs a batch axis, "
            "at least one spatial axis and channels"
        )
    return channels.order(len(value.shape))
