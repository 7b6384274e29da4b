"""A graph model: a GraphDef as JSON, whose constants lie in the shards."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Mapping
from pathlib import Path

from google.protobuf import json_format

from graphport.errors import InvalidModel
from graphport.importer.keras.values import MOST_NESTING, Config, expect
from graphport.importer.selection import Selection
from graphport.importer.summary import Summary
from graphport.importer.tensorflow.endpoints import final_tensors
from graphport.importer.tensorflow.program import parse_ref
from graphport.importer.tensorflow.reader import Reader
from graphport.importer.tensorflow.source import Source
from graphport.importer.tensorflow.summary import summarize_source
from graphport.importer.tfjs.fusions import unfuse
from graphport.ir import Array, Graph
from graphport.schemas.tensorflow import messages
from graphport.schemas.tensorflow.messages import Message
from graphport.schemas.tensorflow.tensors import encode_tensor, stored_dtype

_INITIALIZER = "initializer/"  # goes before the names of the nodes that fill the tables
_FILLING_OPS = ("InitializeTable", "LookupTableImport")


def read(index: Path, model: Config, weights: Mapping[str, Array], selection: Selection) -> Graph:
    return Reader(_as_source(index, model, weights), selection).read()


def summarize(index: Path, model: Config, weights: Mapping[str, Array], selection: Selection) -> Summary:
    return summarize_source(_as_source(index, model, weights), selection)


def _as_source(index: Path, model: Config, weights: Mapping[str, Array]) -> Source:
    graph = _read_graph(model["modelTopology"], weights)
    metadata = model.get("userDefinedMetadata")
    signature = model.get("signature") or (metadata.get("signature") if isinstance(metadata, dict) else None)
    signature = expect(signature or {}, dict, "The signature")
    meta = messages.MetaGraphDef()
    serving = meta.signature_def["serving_default"]
    for side, ports in (("inputs", serving.inputs), ("outputs", serving.outputs)):
        for key, port in _ports(signature, side):
            if "resourceId" not in port:
                _parse(port, ports[key.removesuffix(":0")])
    if not serving.inputs and not signature.get("inputs"):
        for node in graph.node:
            if node.op == "Placeholder":
                serving.inputs[node.name].name = node.name
    if not serving.outputs:
        for name, output in final_tensors(Source(graph, b"", index)):
            serving.outputs[f"{name}:{output}".removesuffix(":0")].name = f"{name}:{output}"
    if "modelInitializer" in model:
        _add_initializer(graph, _read_graph(model["modelInitializer"], weights), signature, model)
        fillers = [node.name for node in graph.node if node.op.startswith(_FILLING_OPS)]
        meta.collection_def["table_initializer"].node_list.value.extend(fillers)
    return Source(graph, b"", index, meta, prefix=index)  # with no prefix, it would guess which nodes fill tables


def _ports(signature: object, side: str) -> Iterator[tuple[str, Config]]:
    ports = expect(signature, dict, "A signature").get(side) or {}
    for key, port in expect(ports, dict, f"The signature's {side}").items():
        yield key, expect(port, dict, f"The signature's {key!r}")


def _read_graph(topology: object, weights: Mapping[str, Array]) -> Message:
    graph = _parse(topology, messages.GraphDef())
    for nodes in (graph.node, *(function.node_def for function in graph.library.function)):
        for node in nodes:
            if node.op == "Const":
                _fill_constant(node, weights)
    unfuse(graph)
    return graph


def _fill_constant(node: Message, weights: Mapping[str, Array]) -> None:
    """The shards hold 64-bit numbers in 32 bits, so the node has the say on the type."""
    if node.name not in weights:
        raise InvalidModel(f"The weightsManifest lacks the constant {node.name!r}")
    array = weights[node.name]
    tensor = node.attr["value"].tensor
    dtype = stored_dtype(node.attr["dtype"].type or tensor.dtype)
    if (dtype.kind == "O") != (array.dtype.kind == "O"):
        raise InvalidModel(f"The constant {node.name!r} is of type {dtype}, but its weight of type {array.dtype}")
    tensor.CopyFrom(encode_tensor(array.astype(dtype, copy=False)))


def _add_initializer(graph: Message, initializer: Message, signature: object, model: Config) -> None:
    """A second graph fills the lookup tables. The main one gets them as inputs or, in older files, by name."""
    handles = {
        str(port.get("resourceId")): str(port.get("name"))
        for _, port in _ports(model.get("initializerSignature") or {}, "outputs")
    }
    nodes = {node.name: node for node in graph.node}
    prefix = _INITIALIZER if handles else ""
    for node in initializer.node:
        node.name = prefix + node.name
        node.input[:] = [f"^{prefix}{name[1:]}" if name.startswith("^") else prefix + name for name in node.input]
        if node.name not in nodes:
            graph.node.append(node)
    for key, port in _ports(signature, "inputs"):
        if "resourceId" in port:
            placeholder = nodes.get(parse_ref(str(port.get("name")))[0])
            if placeholder is None or str(port["resourceId"]) not in handles:
                raise InvalidModel(f"Nothing initializes the resource {key!r}")
            placeholder.op = "Identity"
            placeholder.input.append(_table_behind(handles[str(port["resourceId"])], initializer, prefix))
            placeholder.attr["T"].type = placeholder.attr["dtype"].type
            for attribute in set(placeholder.attr) - {"T"}:
                del placeholder.attr[attribute]


def _table_behind(handle: str, initializer: Message, prefix: str) -> str:
    """The node that makes a table. The Identity nodes after it wait for its filling, which is not to run each time."""
    passing = {node.name: node.input[0] for node in initializer.node if node.op == "Identity" and node.input}
    name = parse_ref(prefix + handle)[0]
    while name in passing:
        name = parse_ref(passing.pop(name))[0]
    return name


def _parse(value: object, message: Message) -> Message:
    try:
        fields = {key: _with_base64(item, 1) for key, item in expect(value, dict, "A graph").items()}
        return json_format.ParseDict(fields, message, ignore_unknown_fields=True, descriptor_pool=messages.pool())
    except (json_format.ParseError, ValueError, TypeError) as error:
        raise InvalidModel(f"The graph is not a GraphDef in JSON: {str(error)[:300]}") from None


def _with_base64(value: object, depth: int, is_string: bool = False) -> object:
    """The converter of TensorFlow.js 1.0 wrote a string attribute as a list of bytes."""
    if depth > MOST_NESTING:
        raise ValueError(f"it is nested more than {MOST_NESTING} deep")
    if isinstance(value, dict):
        return {key: _with_base64(item, depth + 1, key == "s") for key, item in value.items()}
    if not isinstance(value, list):
        return value
    if is_string and value and isinstance(value[0], int):
        return base64.b64encode(bytes(value)).decode()
    return [_with_base64(item, depth + 1, is_string) for item in value]
