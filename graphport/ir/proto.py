"""The IR as a ModelProto and back, with large weights kept out of it: protobuf would copy them, and stops at 2 GiB."""

from __future__ import annotations

import contextlib
import copy
import copyreg
from collections.abc import Iterator, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from graphport.errors import InvalidModel
from graphport.ir import dims
from graphport.ir.analysis import analyze
from graphport.ir.graph import Graph, require_graph
from graphport.ir.values import Array

LARGE = 16 * 1024  # bytes

_CARRIER = "graphport.type"  # the domain of opaque types that carry what `onnx_ir` has no class for: maps

Weights = dict[str, ir.TensorProtocol]


def to_proto(graph: Graph) -> tuple[onnx.ModelProto, Weights]:
    """The model, in which the main graph's large initializers have no data, and those tensors by name."""
    main = graph.model.graph
    large = _large_initializers(main)
    with _naming_damage():
        proto = ir.serde.serialize_model(_hollowed(graph.model, large))
    for value, info in zip(main.outputs, proto.graph.output):
        if graph.analyzed and isinstance(value.type, ir.TensorType):
            info.type.CopyFrom(onnx.helper.make_tensor_type_proto(value.type.dtype, graph.public_shape(value)))
    for info in _value_infos(proto.graph):
        if info.type.opaque_type.domain == _CARRIER:
            info.type.ParseFromString(bytes.fromhex(info.type.opaque_type.name))
        if graph.analyzed:
            _clear_generated_names(info.type)
    return proto, large


def _hollowed(model: ir.Model, large: Weights) -> ir.Model:
    """A view of the model without the data of these weights. The model is not touched: other threads may read it."""
    main = model.graph
    initializers = []
    for name, value in main.initializers.items():
        initializers.append(_hollow(value, large[name]) if name in large else value)
    view = copy.copy(model)
    view.graph = ir.GraphView(  # type: ignore[assignment]
        main.inputs,
        main.outputs,
        nodes=main,
        initializers=initializers,
        doc_string=main.doc_string,
        opset_imports=main.opset_imports,
        name=main.name,
        metadata_props=main.metadata_props,
    )
    return view


def _hollow(weight: ir.Value, tensor: ir.TensorProtocol) -> ir.Value:
    shape = ir.Shape(tensor.shape.numpy())
    absent = ir.ExternalTensor("weights", None, None, tensor.dtype, shape=shape, name=str(weight.name))
    absent.doc_string = tensor.doc_string
    absent.metadata_props.update(tensor.metadata_props)
    hollow = ir.Value(name=weight.name, type=weight.type, shape=weight.shape, const_value=absent)
    hollow.doc_string = weight.doc_string
    hollow.metadata_props.update(weight.metadata_props)
    hollow.meta.update(weight.meta)
    return hollow


def _large_initializers(graph: ir.Graph) -> Weights:
    large = {}
    for name, value in graph.initializers.items():
        tensor = value.const_value
        if tensor is not None and tensor.dtype != ir.DataType.STRING and tensor.nbytes >= LARGE:
            large[name] = tensor
    return large


def from_proto(proto: onnx.ModelProto, weights: Weights | None = None) -> ir.Model:
    """The inverse of `to_proto`. The model keeps `proto`, and changes it."""
    for info in _value_infos(proto.graph):
        if info.type.HasField("map_type") or info.type.sequence_type.elem_type.HasField("map_type"):
            carried = onnx.TypeProto.Opaque(domain=_CARRIER, name=info.type.SerializeToString().hex())
            info.type.CopyFrom(onnx.TypeProto(opaque_type=carried))
    with _naming_damage():
        model = ir.serde.deserialize_model(proto)
    for name, tensor in (weights or {}).items():
        model.graph.initializers[name].const_value = tensor
    return model


def _pickle(graph: Graph) -> tuple[Any, ...]:
    """As a ModelProto and arrays: the linked nodes would exceed the recursion limit."""
    require_graph(graph)
    proto, weights = to_proto(graph)
    arrays = {name: tensor.numpy() for name, tensor in weights.items()}
    return _unpickle, (proto.SerializeToString(), arrays, graph.source, graph.origin, graph.analyzed, graph.verbatim)


def _unpickle(
    model: bytes, arrays: dict[str, Array], source: str | None, origin: str, analyzed: bool, verbatim: bool
) -> Graph:
    weights: Weights = {name: ir.Tensor(array) for name, array in arrays.items()}
    graph = Graph(from_proto(onnx.ModelProto.FromString(model), weights), source, origin, verbatim=verbatim)
    if analyzed:
        analyze(graph, trust=True)
    return graph


copyreg.pickle(Graph, _pickle)


def without_weights(proto: onnx.ModelProto, weights: Weights) -> onnx.ModelProto:
    """A copy in which the large weights are inputs, for tools that need only their types."""
    light = copy.deepcopy(proto)
    graph = light.graph
    inputs = {info.name for info in proto.graph.input}
    del graph.initializer[:]
    graph.initializer.extend(tensor for tensor in proto.graph.initializer if tensor.name not in weights)
    for name, tensor in weights.items():
        if name not in inputs:
            graph.input.append(onnx.helper.make_tensor_value_info(name, tensor.dtype, tensor.shape.numpy()))
    return light


def forget_result_shapes(proto: onnx.ModelProto) -> None:
    """Clear the declared shapes of what nodes give. Editors leave stale ones, and onnxruntime folds `Shape` by them."""
    for body in bodies_of(proto):
        for graph in graph_protos(body):
            results = {name for node in graph.node for name in node.output}
            outputs = graph.output if isinstance(graph, onnx.GraphProto) else ()
            for info in (*graph.value_info, *outputs):
                if info.name in results and _tensor_type(info.type).HasField("shape"):
                    _tensor_type(info.type).ClearField("shape")


def bodies_of(model: onnx.ModelProto) -> list[onnx.GraphProto | onnx.FunctionProto]:
    return [model.graph, *model.functions]


def graph_protos(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    """The graph, then all that are nested in it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in subgraph_protos(attribute):
                yield from graph_protos(inner)


def subgraph_protos(attribute: onnx.AttributeProto) -> Sequence[onnx.GraphProto]:
    return [attribute.g] if attribute.HasField("g") else attribute.graphs


def node_protos(*bodies: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    """Their nodes, and those of their subgraphs."""
    for body in bodies:
        for graph in graph_protos(body):
            yield from graph.node


@contextlib.contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise InvalidModel(f"The model is malformed: {str(cause)[:300]}") from None


def _value_infos(root: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    for graph in graph_protos(root):
        assert isinstance(graph, onnx.GraphProto)
        yield from (*graph.input, *graph.output, *graph.value_info)


def _clear_generated_names(kind: onnx.TypeProto) -> None:
    for dim in _tensor_type(kind).shape.dim:
        if dims.is_generated(dim.dim_param):
            dim.ClearField("dim_param")


def _tensor_type(kind: onnx.TypeProto) -> onnx.TypeProto.Tensor:
    """That of a tensor, or of the tensors in a sequence or an optional."""
    field = kind.WhichOneof("value")
    if field in ("sequence_type", "optional_type"):
        return _tensor_type(getattr(kind, field).elem_type)
    return kind.tensor_type
