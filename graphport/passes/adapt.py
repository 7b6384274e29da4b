"""Changes a model's interface as its user asks: layouts, names and precision."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphport.errors import InvalidInput, Unsupported, naming_file
from graphport.ir import Graph, GraphBuilder, Tensor, channels_first, channels_last, values
from graphport.ir.analysis import analyze
from graphport.ir.emitter import Emitter
from graphport.ir.graph import require_graph
from graphport.ir.names import listed, resolve
from graphport.ir.own import own
from graphport.passes.layout import cancel_transposes
from graphport.passes.lower import lower
from graphport.passes.prepare import prepare

_NARROWER = {ir.DataType.DOUBLE: ir.DataType.FLOAT, ir.DataType.COMPLEX128: ir.DataType.COMPLEX64}


def adapt(
    graph: Graph,
    inputs_as_nchw: Sequence[str] = (),
    outputs_as_nchw: Sequence[str] = (),
    rename_inputs: Sequence[str] = (),
    rename_outputs: Sequence[str] = (),
    float32: bool = False,
) -> Graph:
    """A new graph. Tensors are picked by their old names; a renaming lists every new name in order, or `old=new`."""
    require_graph(graph)
    graph = graph.copy()
    with naming_file(graph.source):
        inputs, outputs = ([port.name for port in ports] for ports in (graph.inputs, graph.outputs))
        renamed = (
            _renamings(listed(rename_inputs), inputs, "input"),
            _renamings(listed(rename_outputs), outputs, "output"),
        )
        if float32:
            _narrow(graph)
        if inputs_as_nchw or outputs_as_nchw:
            _put_channels_first(
                graph,
                {resolve(name, inputs, "input") for name in listed(inputs_as_nchw)},
                {resolve(name, outputs, "output") for name in listed(outputs_as_nchw)},
            )
        if any(renamed):
            _rename(graph, *renamed)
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
            main.outputs[index] = value = emitter.claim(value)
        wanted[value] = name
    if repeated := [name for name, count in Counter(wanted.values()).items() if count > 1]:
        raise InvalidInput(f"More than one input or output would be called {', '.join(map(repr, repeated))}")
    taken = set(wanted.values())
    emitter.value_names.taken.update(taken)
    for value in [value for body in values.graphs_in(main) for value in values.values_in(body)]:
        if value.name in taken and wanted.get(value) != value.name:
            value.name = emitter.value_names.new(str(value.name))
    for value, name in wanted.items():
        value.name = name
    graph.declared = {outputs.get(name, name): shape for name, shape in graph.declared.items()}


def _put_channels_first(graph: Graph, inputs: set[str], outputs: set[str]) -> None:
    prepare(graph)
    main = graph.model.graph
    results = {str(value.name): value for value in main.outputs}
    with GraphBuilder(graph) as builder:
        builder.seek(next(iter(main), None))
        for index, old in [(index, value) for index, value in enumerate(main.inputs) if value.name in inputs]:
            shape = _image_shape(old)
            main.inputs[index] = new = ir.Value(name=old.name, type=old.type, shape=ir.Shape(_channels_second(shape)))
            as_before = channels_last(Tensor(new)).value
            old.replace_all_uses_with(as_before, replace_graph_outputs=True)
            if old.name in results:
                results[str(old.name)] = new if old.name in outputs else as_before
                outputs = outputs - {str(old.name)}
        builder.seek(None)
        for name in [name for name in results if name in outputs]:
            _image_shape(results[name])
            results[name] = channels_first(Tensor(results[name])).value
            if declared := graph.declared.get(name):
                graph.declared[name] = ir.Shape(_channels_second(declared))
        builder.set_outputs(results)
    if graph.verbatim:  # others are optimized as a whole when they are written or run
        cancel_transposes(graph)


def _image_shape(value: ir.Value) -> ir.Shape:
    if not isinstance(value.type, ir.TensorType) or value.shape is None or len(value.shape) < 3:
        raise InvalidInput(
            f"{value.name!r} is {values.describe(value)}; to become channels-first it needs a batch axis, "
            "at least one spatial axis and channels"
        )
    return value.shape


def _channels_second(shape: ir.Shape) -> list[int | ir.SymbolicDim]:
    return [shape[0], shape[-1], *shape[1:-1]]


def _narrow(graph: Graph) -> None:
    if not graph.analyzed:
        typed = graph.copy()
        prepare(typed)
        if not any(map(_is_wide, _all_values(typed))):
            return
    prepare(graph)
    lower(graph, keep=lambda node: own(node).backprop)  # type: ignore[union-attr]
    for node in graph.nodes():
        is_bitwise = node.op_type == "BitCast" and any(map(_is_wide, (*node.inputs, *node.outputs)))
        if is_bitwise or node.outputs[0].meta.get("needs_float64"):
            raise Unsupported(
                "it needs every bit of a float64, so it cannot be narrowed", op=node.op_type, node=node.name
            )
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR and not own(node):
                node.attributes[name] = ir.AttrTensor(name, _narrowed(attribute.value))
            elif attribute.type == ir.AttributeType.INT and name in ("to", "dtype", "output_datatype", "stash_type"):
                node.attributes[name] = ir.AttrInt64(name, int(_NARROWER.get(attribute.value, attribute.value)))
    for value in filter(_is_wide, _all_values(graph)):
        value.type = _narrowed_type(value.type)  # type: ignore[arg-type]
        if value.is_initializer():
            value.const_value = _narrowed(value.const_value)  # type: ignore[arg-type]
    analyze(graph, trust=True)


def _all_values(graph: Graph) -> list[ir.Value]:
    return [value for body in values.graphs_in(graph.model.graph) for value in values.values_in(body)]


def _is_wide(value: ir.Value | None) -> bool:
    return value is not None and value.dtype in _NARROWER


def _narrowed_type(kind: ir.TypeProtocol) -> ir.TypeProtocol:
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return type(kind)(_narrowed_type(kind.elem_type))
    return ir.TensorType(_NARROWER[kind.dtype])  # type: ignore[index]


def _narrowed(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A finite number stays finite: the largest float64, as a bound or a mask, becomes the largest float32."""
    if tensor.dtype not in _NARROWER:
        return tensor
    array = tensor.numpy()
    largest = np.finfo(np.float32).max
    if tensor.dtype == ir.DataType.DOUBLE:
        array = np.where(np.isinf(array), array, array.clip(-largest, largest))
    return values.stored(array.astype(_NARROWER[tensor.dtype].numpy()))
