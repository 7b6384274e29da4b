"""What is in a TensorFlow model, in TensorFlow's own terms. Nothing is imported, so unknown ops do no harm."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from graphport.errors import GraphportError
from graphport.importer.selection import Selection
from graphport.importer.summary import NodeSummary, Summary
from graphport.importer.tensorflow.endpoints import describe_tensor
from graphport.importer.tensorflow.program import (
    PLACEHOLDERS,
    Function,
    Node,
    Ref,
    parse_ref,
    recorded_shapes,
    sort_nodes,
    tensor_name,
)
from graphport.importer.tensorflow.reader import Reader
from graphport.importer.tensorflow.source import VARIABLE_OPS, Endpoint, Source
from graphport.ir import Port
from graphport.ir.values import is_float
from graphport.schemas.tensorflow.dtypes import NUMPY_DTYPES
from graphport.schemas.tensorflow.messages import Message
from graphport.schemas.tensorflow.tensors import decode_shape


def summarize_source(source: Source, selection: Selection) -> Summary:
    everything = list(source.graph.node)
    for definition in source.library.definitions.values():
        everything += definition.node_def
    keys = source.signature_keys or list(_callable_functions(source))
    signatures = {key: (_ports(source.signature(key).inputs), _ports(source.signature(key).outputs)) for key in keys}
    ops = _count_ops(everything, source)
    tags = list(source.meta.meta_info_def.tags)
    whole = Summary([], [], ops, *_count_parameters(everything, source), [], signatures, tags)
    if selection.signature is None and source.names_no_outputs and source.default_signature not in keys:
        return whole
    if selection.signature is None and keys and source.default_signature is None:
        selection = replace(selection, signature=keys[0])

    reader = Reader(source, selection)
    protos = list(_protos(source, reader))
    inputs = dict(reader.inputs)
    if selection.inputs is None:
        unfed = [(p.name, 0) for p in protos if p.op in PLACEHOLDERS and (p.name, 0) not in reader.inputs.values()]
        inputs |= {tensor_name(ref): ref for ref in unfed}
    fed = [NodeSummary(ref[0], "Placeholder", [], _endpoint(reader, ref).shape, None) for ref in reader.inputs.values()]
    is_whole = not keys and selection.inputs is None and selection.outputs is None
    return Summary(
        _ports_at(reader, inputs),
        _ports_at(reader, reader.outputs),
        ops if is_whole else _count_ops(protos, source),
        *_count_parameters(protos, source),
        [*fed, *_nodes(reader.main(), {}, None)],
        signatures,
        tags,
    )


def _callable_functions(source: Source) -> Iterator[str]:
    """Those that `--signature` can take as they are."""
    for name in source.functions:
        with contextlib.suppress(GraphportError):
            source.choose_signature(name)
            yield name


def _count_ops(protos: list[Message], source: Source) -> Counter[str]:
    return Counter(proto.op for proto in protos if proto.op not in source.library.definitions)


def _count_parameters(protos: list[Message], source: Source) -> tuple[int, int]:
    """Their number, and their size in bytes."""
    found = [_parameter_size(proto, source) for proto in protos]
    sizes = [size for size in found if size is not None]
    return sum(count for count, _ in sizes), sum(count * itemsize for count, itemsize in sizes)


def _ports(endpoints: Mapping[str, Endpoint]) -> list[Port]:
    return [Port(name, endpoint.dtype, endpoint.shape) for name, endpoint in endpoints.items()]


def _ports_at(reader: Reader, refs: Mapping[str, Ref]) -> list[Port]:
    return _ports({name: _endpoint(reader, ref) for name, ref in refs.items()})


def _endpoint(reader: Reader, ref: Ref) -> Endpoint:
    for endpoint in (*reader.signature.inputs.values(), *reader.signature.outputs.values()):
        if endpoint.ref == ref and endpoint.dtype is not None:
            return endpoint
    try:
        return describe_tensor(reader.source, reader.proto(ref), ref[1])
    except GraphportError:
        return Endpoint(ref, None, None)


def _protos(source: Source, reader: Reader) -> Iterator[Message]:
    """The nodes that the outputs depend on, and those of the functions that they run."""
    library = source.library

    def find(name: str) -> Node | None:
        proto = library.nodes.get(name)
        if proto is None:
            return None
        inputs = [parse_ref(text.removeprefix("^")) for text in proto.input]
        return Node(name, proto.op, inputs, proto=proto)

    fetches = list(reader.outputs.values())
    if reader.inlined:
        fetches += [endpoint.ref for endpoint in reader.signature.outputs.values()]
    roots = [name for name, _ in fetches]
    pending = [node.stored for node in sort_nodes(find, roots, set(reader.inputs.values())).values()]
    unseen = dict(library.definitions)
    for proto in pending:
        yield proto
        for name in library.callee_names(proto):
            if name in unseen:
                pending += unseen.pop(name).node_def


def _parameter_size(proto: Message, source: Source) -> tuple[int, int] | None:
    """The number of elements and the size of each, for a variable or for a frozen graph's weight."""
    if proto.op in VARIABLE_OPS:
        number = proto.attr["dtype"].type
        shape = decode_shape(proto.attr["shape"].shape)
    elif proto.op == "Const" and not source.has_variables:
        tensor = proto.attr["value"].tensor
        number = tensor.dtype
        shape = decode_shape(tensor.tensor_shape) or None
    else:
        return None
    dtype = NUMPY_DTYPES.get(number)
    if dtype is None or shape is None or not is_float(dtype):
        return None
    return math.prod(size or 0 for size in shape), dtype.itemsize


def _nodes(
    function: Function, arguments: Mapping[Ref, str], parent: str | None, branch: int = 0
) -> Iterator[NodeSummary]:
    """`arguments` names the node outside that each parameter comes from."""
    prefix = "" if parent is None else f"{parent}/{branch}/"
    sources: dict[Ref, str] = {}  # looks through the copies that stand for nothing in the file

    def source(ref: Ref) -> str:
        return sources.get(ref) or arguments.get(ref) or prefix + ref[0]

    for node in function.nodes.values():
        inputs = [source(ref) for ref in node.inputs]
        if node.proto is None and node.op == "IdentityN":
            sources |= {(node.name, k): name for k, name in enumerate(inputs)}
        elif node.op != "NoOp":
            shape = None if node.proto is None else recorded_shapes(node.proto).get(0)
            yield NodeSummary(prefix + node.name, node.op, inputs, shape, parent)
        for number, callee in enumerate(node.callees):
            given = dict(zip(callee.params, inputs[len(inputs) - len(callee.params) :]))
            yield from _nodes(callee, given, prefix + node.name, number)
