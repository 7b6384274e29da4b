"""Which tensors are a model's inputs and outputs, and what the file says of them."""

from collections.abc import Mapping

from graphport.errors import GraphportError, InvalidInput, InvalidModel
from graphport.importer.tensorflow.frames import FRAME_OPS
from graphport.importer.tensorflow.program import PLACEHOLDERS, Attributes, Ref, parse_ref, recorded_shapes, tensor_name
from graphport.importer.tensorflow.source import VARIABLE_OPS, Endpoint, Source
from graphport.schemas.tensorflow.dtypes import RESOURCE, VARIANT, decode_dtype
from graphport.schemas.tensorflow.messages import Message
from graphport.schemas.tensorflow.opdefs import find_op

_NOT_RESULTS = FRAME_OPS | PLACEHOLDERS | VARIABLE_OPS | {"NoOp", "Assert"}
_SCALAR_PLACEHOLDERS_SINCE = 22  # before this graph version, a shape without dimensions meant an unknown one


def describe_tensor(source: Source, proto: Message, index: int) -> Endpoint:
    """An output of a node, with the dtype and shape that the file declares for it."""
    ref = (proto.name, index)
    shape = recorded_shapes(proto).get(index)
    opdef = find_op(proto.op)
    if opdef is None:
        declared = source.library.definitions.get(proto.op)
        types = [] if declared is None else [arg.type for arg in declared.signature.output_arg]
        return Endpoint(ref, decode_dtype(types[index]) if index < len(types) else None, shape)
    attrs = Attributes(proto, opdef)
    try:
        dtypes = opdef.output_dtypes(attrs)
        if shape is None and "output_shapes" in opdef.attrs:  # such as IteratorGetNext, where a graph is often cut
            shape = dict(enumerate(attrs["output_shapes"])).get(index)
        if proto.op.startswith("Placeholder") and attrs["shape"] is not None:
            is_old = 0 < source.graph.versions.producer < _SCALAR_PLACEHOLDERS_SINCE and proto.op == "Placeholder"
            if attrs["shape"] or not is_old:
                shape = attrs["shape"]
    except InvalidModel as error:
        raise error.at(proto.op, proto.name) from None
    if index >= len(dtypes):
        raise InvalidInput(f"There is no tensor {tensor_name(ref)!r}: that {proto.op} node has {len(dtypes)} outputs")
    return Endpoint(ref, dtypes[index], shape)


def final_tensors(source: Source) -> list[Ref]:
    """A guess at the outputs of a graph that names none: what nothing reads, bar training, saving and logging."""
    nodes: Mapping[str, Message] = source.library.nodes
    readers = _readers(nodes)
    trains = any("Apply" in proto.op for proto in nodes.values())
    final = []
    for name, proto in nodes.items():
        is_unread = all(reader.op == "NoOp" and not readers[reader.name] for reader in readers[name])
        is_gradient = trains and "gradients" in name
        if is_unread and not is_gradient and _computes_something(proto, nodes):
            final.append(proto)

    reached = _reached_from_inputs(nodes, readers)
    fed = [proto for proto in final if proto.name in reached]
    last_node = list(nodes.values())[-1:]
    chosen = fed or final or last_node
    return [(proto.name, index) for proto in chosen for index in _tensor_outputs(proto)]


def _readers(nodes: Mapping[str, Message]) -> dict[str, list[Message]]:
    """For each node, those that read it or wait for it."""
    readers: dict[str, list[Message]] = {name: [] for name in nodes}
    for proto in nodes.values():
        for text in proto.input:
            name, _ = parse_ref(text.removeprefix("^"))
            if name in readers:
                readers[name].append(proto)
    return readers


def _reached_from_inputs(nodes: Mapping[str, Message], readers: Mapping[str, list[Message]]) -> set[str]:
    pending = [name for name, proto in nodes.items() if proto.op in PLACEHOLDERS and proto.name != "saver_filename"]
    reached = set(pending)
    while pending:
        new = {reader.name for reader in readers[pending.pop()]} - reached
        reached |= new
        pending += new
    return reached


def _computes_something(proto: Message, nodes: Mapping[str, Message]) -> bool:
    source = nodes.get(parse_ref(proto.input[0])[0]) if proto.op == "Identity" and proto.input else None
    if source is not None and source.op in _NOT_RESULTS - {"Merge", "Exit", *PLACEHOLDERS}:
        return False  # the unused side of a Switch, or a variable's snapshot
    is_housekeeping = any(word in proto.op for word in ("Assign", "Apply", "Summary", "Restore", "Initialized"))
    return proto.op not in _NOT_RESULTS - {"Merge"} and not is_housekeeping


def _tensor_outputs(proto: Message) -> list[int]:
    opdef = find_op(proto.op)
    if opdef is None or proto.op.startswith(("FusedBatchNorm", "Merge")):  # their further outputs are by-products
        return [0]
    try:
        dtypes = opdef.output_dtypes(Attributes(proto, opdef))
    except GraphportError:
        return [0]  # importing it reports this, along with everything else
    return [index for index, dtype in enumerate(dtypes) if dtype not in (RESOURCE, VARIANT)]
