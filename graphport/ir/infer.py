"""The types, shapes and known contents of one node's outputs."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from graphport.errors import InvalidModel
from graphport.ir import attributes, dims, shapes, values
from graphport.ir.dims import Shape
from graphport.ir.fold import fold
from graphport.ir.signatures import OPSET, Signature, signature

Type = ir.DataType | ir.TypeProtocol  # a tensor's is just its element type, which is quick to hash
Inputs = Sequence[ir.Value | None]


_Typed = list[tuple[ir.DataType, Shape]]

_MAY_HOLD_SIZES = (ir.DataType.INT32, ir.DataType.INT64)
_PLAIN_ATTRIBUTES = (ir.AttributeType.INT, ir.AttributeType.INTS, ir.AttributeType.FLOAT, ir.AttributeType.STRING)
_MISFITS = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    ir.serde.SerdeError,  # an attribute that 64 bits cannot hold
    ValueError,
    IndexError,
)
_CACHE_SIZE = 4096
_cache: dict[Hashable, _Typed] = {}  # a deep model repeats the same few ops on the same few shapes


class _Operand(NamedTuple):
    type: Type
    shape: Shape | None
    data: bytes | None


def infer(
    op_type: str, inputs: Inputs, given: Mapping[str, ir.Attr], count: int, opset: int, domain: str = ""
) -> list[ir.Value]:
    """Describe the `count` outputs of an op as new values. What cannot be inferred is left unset."""
    operands_key = _cache_key(inputs, given)
    if operands_key is None:
        return _infer(op_type, inputs, given, count, opset, domain)
    key = (op_type, count, opset, domain, operands_key)
    if cached := _cache.get(key):
        return [values.typed(dtype, shape) for dtype, shape in cached]
    outputs = _infer(op_type, inputs, given, count, opset, domain)
    if types := _reusable_types(inputs, outputs):
        if len(_cache) >= _CACHE_SIZE:
            _cache.clear()
        _cache[key] = types
    return outputs


def _cache_key(inputs: Inputs, given: Mapping[str, ir.Attr]) -> Hashable | None:
    """All that a node's inference depends on, if that is no more than types, shapes and plain attributes."""
    parts: list[Hashable] = []
    for value in inputs:
        if value is None or value.const_value is not None or type(value.type) is not ir.TensorType:
            return None
        if value.dtype in _MAY_HOLD_SIZES:
            return None
        parts += (value.dtype, values.shape_of(value))
    for name in given:
        if given[name].type not in _PLAIN_ATTRIBUTES:
            return None
        parts += (name, _hashable(given[name]))
    return tuple(parts)


def _reusable_types(inputs: Inputs, outputs: Sequence[ir.Value]) -> _Typed | None:
    """The outputs' types, unless they hold for this node alone: a name that was made up for a size is not shared."""
    known: set[dims.Dim] = set()
    for value in inputs:
        if value is not None:
            known.update(values.shape_of(value) or ())
    types = []
    for output in outputs:
        shape = values.shape_of(output)
        if type(output.type) is not ir.TensorType or shape is None or output.type.dtype in _MAY_HOLD_SIZES:
            return None
        if output.const_value is not None or not all(isinstance(dim, int) or dim in known for dim in shape):
            return None
        types.append((output.type.dtype, shape))
    return types


def _infer(
    op_type: str, inputs: Inputs, given: Mapping[str, ir.Attr], count: int, opset: int, domain: str
) -> list[ir.Value]:
    outputs = [ir.Value() for _ in range(count)]
    found = signature(op_type, opset, domain)
    if found is None or any(value is not None and value.type is None for value in inputs):
        return outputs
    plain = attributes.decode(given)
    if op_type == "Constant":
        return [values.holding(_constant(given))]
    if op_type in _CONTROL:
        _CONTROL[op_type](inputs, outputs, **plain)
        return outputs
    if plain.get("ceil_mode") and not domain:
        opset = max(opset, 22)  # earlier ones count a window that starts in the padding, which runtimes drop
    _ask_onnx(found, inputs, given, outputs, opset)
    if opset >= OPSET and not domain:  # our own rules are written for today's signatures
        if rule := shapes.RULES.get(op_type):
            guess = rule(*inputs, **plain)
            for output in outputs:
                values.set_shape(output, _merged(output, guess))
        fold(op_type, inputs, plain, outputs)
    for output in outputs:
        values.set_shape(output, values.shape_of(output))  # names what is still unknown
    return outputs


def _merged(output: ir.Value, guess: shapes.Guess) -> Shape | None:
    """The sizes that ONNX inferred; elsewhere what our own rule says, and failing that ONNX's names."""
    if guess is None:
        return values.shape_of(output)
    if output.shape is None:
        return dims.named(guess)
    if len(output.shape) != len(guess):
        return values.shape_of(output)
    inferred = map(values.plain_dim, output.shape)
    return dims.named(
        theirs if isinstance(theirs, int) or ours is None else ours for theirs, ours in zip(inferred, guess)
    )


def _constant(given: Mapping[str, ir.Attr]) -> ir.TensorProtocol:
    if len(given) != 1:
        raise InvalidModel(f"a Constant needs exactly one value, not {len(given)}")
    ((name, attribute),) = given.items()
    if name == "value":
        return attribute.value
    dtypes = {"value_float": np.float32, "value_int": np.int64, "value_string": object}
    return values.stored(np.array(attribute.value, dtypes[name.rstrip("s")]))


def _ask_onnx(
    found: Signature, inputs: Inputs, given: Mapping[str, ir.Attr], outputs: list[ir.Value], opset: int
) -> None:
    # The IR lets any op take any numeric type, and `legalize` widens it later. Until then, a stand-in takes its place.
    replaced: dict[str, Type] = {}
    operands: list[_Operand | None] = []
    for index, value in enumerate(inputs):
        if value is None:
            operands.append(None)
            continue
        operand = _operand(value)
        variable = found.input_variable(index) if found.inputs else ""
        stand_in = _stand_in(operand.type, found.allowed.get(variable, frozenset()))
        if stand_in and replaced.setdefault(variable, operand.type) == operand.type:
            operand = _Operand(stand_in, operand.shape, None)
        operands.append(_as_onnx_can_take(operand, found.schema.name, index, opset))
    asked = _asked_type(found, given)
    if asked is not None and asked in (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128):
        replaced["T2"] = asked
        given = {"to": ir.AttrInt64("to", ir.DataType.FLOAT)} if "to" in given else {}
    key = tuple((name, a.type, _hashable(a)) for name, a in given.items())
    schema = found.schema
    try:
        # A sequence's type is hashable, though the protocol that it is declared as does not say so.
        results = _infer_cached(schema.name, schema.domain, opset, key, len(outputs), *operands)  # type: ignore[arg-type]
    except _MISFITS as error:
        cause = re.sub(r"\[\w+Error\] ", "", str(error)).strip()
        described = ", ".join(map(values.describe, inputs))
        raise InvalidModel(f"{schema.name} cannot take ({described}): {cause}") from None
    for index, (output, (kind, shape)) in enumerate(zip(outputs, results)):
        kind = replaced.get(found.output_variable(index), kind)
        output.type = ir.TensorType(kind) if isinstance(kind, ir.DataType) else kind
        output.shape = None if shape is None else shape.copy()


def _as_onnx_can_take(operand: _Operand, op_type: str, index: int, opset: int) -> _Operand:
    match op_type, index:
        case "Pad", 3 if operand.type == ir.DataType.INT32:
            return operand._replace(data=None)  # ONNX admits int32 axes, but can read only int64 ones
        case "Resize", 2 if operand.data and opset >= OPSET:
            return operand._replace(data=None)  # ONNX scales in double precision, so that 10 × 0.7 is 6
        case "STFT", 0 if operand.shape and len(operand.shape) == 2:
            return operand._replace(shape=(*operand.shape, 1))  # PyTorch leaves out a real signal's last axis
    return operand


def _asked_type(found: Signature, given: Mapping[str, ir.Attr]) -> ir.DataType | None:
    """The result's type, for the ops whose attribute sets it."""
    if found.schema.name == "Cast" and "to" in given:
        code = given["to"].value
        return ir.DataType(code) if code in tuple(ir.DataType) else None
    if found.schema.name == "ConstantOfShape" and "value" in given:
        return given["value"].value.dtype
    return None


def _stand_in(kind: Type, allowed: frozenset[ir.DataType]) -> ir.DataType | None:
    if not isinstance(kind, ir.DataType) or kind in allowed or kind == ir.DataType.STRING:
        return None
    return next((candidate for candidate in (ir.DataType.FLOAT, ir.DataType.INT32) if candidate in allowed), None)


def _operand(value: ir.Value) -> _Operand:
    assert value.type is not None
    if not isinstance(value.type, ir.TensorType):
        return _Operand(value.type, values.shape_of(value), None)
    return _Operand(value.type.dtype, values.shape_of(value), _data_for_inference(value))


def _data_for_inference(value: ir.Value) -> bytes | None:
    """The contents of a constant that may spell a shape, axes or scales."""
    tensor = value.const_value
    if tensor is None or value.is_graph_input() or len(tensor.shape) > 1:
        return None
    may_be_sizes = tensor.dtype.is_integer() and tensor.size <= values.SMALL
    may_be_scales = tensor.dtype.is_floating_point() and tensor.size <= 8
    return tensor.tobytes() if may_be_sizes or may_be_scales else None


def _hashable(attribute: ir.Attr) -> Hashable:
    if attribute.type == ir.AttributeType.INTS:
        return tuple(attribute.value)
    if attribute.type in _PLAIN_ATTRIBUTES:
        return attribute.value
    return (ir.serde.serialize_attribute(attribute).SerializeToString(),)


@functools.lru_cache(maxsize=4096)
def _infer_cached(
    op_type: str,
    domain: str,
    opset: int,
    given: tuple[tuple[str, ir.AttributeType, Any], ...],
    count: int,
    *operands: _Operand | None,
) -> list[tuple[Type | None, ir.Shape | None]]:
    names = [f"input {i}" if operand else "" for i, operand in enumerate(operands)]
    node = onnx.NodeProto(op_type=op_type, domain=domain, input=names, output=[f"output {i}" for i in range(count)])
    for name, kind, value in given:
        if isinstance(value, tuple) and kind != ir.AttributeType.INTS:
            node.attribute.add().ParseFromString(value[0])
        else:
            ir.serde.serialize_attribute_into(node.attribute.add(), ir.Attr(name, kind, value))
    present = {name: operand for name, operand in zip(names, operands) if operand}
    types = {name: _type_proto(operand) for name, operand in present.items()}
    data = {
        name: onnx.TensorProto(data_type=int(operand.type), dims=operand.shape, raw_data=operand.data)  # type: ignore[arg-type]
        for name, operand in present.items()
        if operand.data is not None
    }
    opsets = [onnx.helper.make_opsetid(domain, opset)]
    schema = onnx.defs.get_schema(op_type, opset, domain)
    inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=opsets)
    protos = [inferred.get(name, onnx.TypeProto()) for name in node.output]
    return [_type_and_shape(proto) for proto in protos]


def _type_proto(operand: _Operand) -> onnx.TypeProto:
    if isinstance(operand.type, ir.DataType):
        return onnx.helper.make_tensor_type_proto(operand.type, operand.shape)
    proto = ir.serde.serialize_type(operand.type)
    if operand.shape is not None:
        ir.serde.serialize_shape_into(proto, ir.Shape(operand.shape))
    return proto


def _type_and_shape(proto: onnx.TypeProto) -> tuple[Type | None, ir.Shape | None]:
    if proto.HasField("map_type") or proto.sequence_type.elem_type.HasField("map_type"):
        return None, None  # `onnx_ir` has no class for maps
    shape = ir.serde.deserialize_type_proto_for_shape(proto)
    if not proto.HasField("tensor_type"):
        return ir.serde.deserialize_type_proto_for_type(proto), shape
    element = proto.tensor_type.elem_type
    return ir.DataType(element) if element else None, shape


# Subgraphs are typed before their node is, so these rules only read the bodies' inputs and outputs.


def _if(inputs: Inputs, outputs: list[ir.Value], then_branch: ir.Graph, else_branch: ir.Graph) -> None:
    condition = None if inputs[0] is None else values.const(inputs[0])
    for output, a, b in zip(outputs, then_branch.outputs, else_branch.outputs):
        if a.dtype != b.dtype and a.type and b.type:
            raise InvalidModel(f"the branches give {values.describe(a)} and {values.describe(b)}")
        output.type = a.type
        if condition is None:
            values.set_shape(output, dims.either(values.shape_of(a), values.shape_of(b)))
        else:
            values.set_shape(output, values.shape_of(a if condition.all() else b))


def _loop(inputs: Inputs, outputs: list[ir.Value], body: ir.Graph) -> None:
    _iterate(outputs, body.inputs[2:], body.outputs[1:], _trip_count(inputs[0], inputs[1], body), ())
    for output, first in zip(outputs, inputs[2:]):  # a size that changes is not the same after the loop as within it
        initial = None if first is None else values.shape_of(first)
        values.set_shape(output, dims.either(initial, values.shape_of(output)))


def _trip_count(limit: ir.Value | None, condition: ir.Value | None, body: ir.Graph) -> dims.Dim | None:
    trips = None if limit is None else values.items(limit)
    if trips is None or trips.size != 1 or not never_stops(condition, body):
        return None
    count = trips.item()
    return max(count, 0) if isinstance(count, int) else count


def never_stops(condition: ir.Value | None, body: ir.Graph) -> bool:
    """Whether a Loop's condition is true at first and stays so, which leaves only the trip count to end it."""
    if condition is not None and not _is_true(condition):
        return False
    before = body.inputs[1]
    after = body.outputs[0]
    source = after.producer()
    is_copied = source is not None and source.op_type == "Identity" and source.inputs[0] is before
    return after is before or is_copied or _is_true(after)


def _is_true(value: ir.Value) -> bool:
    array = values.const(value)
    return array is not None and bool(array.all())


def _scan(
    inputs: Inputs,
    outputs: list[ir.Value],
    body: ir.Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (0,),
    scan_output_axes: Sequence[int] = (),
    **_: object,
) -> None:
    states = len(inputs) - num_scan_inputs
    shape = values.shape_of(inputs[states])  # type: ignore[arg-type]
    length = shape[scan_input_axes[0]] if shape else None
    _iterate(outputs, body.inputs[:states], body.outputs, length, scan_output_axes)


def _iterate(
    outputs: list[ir.Value],
    states: Sequence[ir.Value],
    results: Sequence[ir.Value],
    length: dims.Dim | None,
    axes: Sequence[int],
) -> None:
    for output, state in zip(outputs, states):
        output.type = state.type
        values.set_shape(output, values.shape_of(state))
    length = dims.fresh() if length is None else length
    for index, (output, element) in enumerate(zip(outputs[len(states) :], results[len(states) :])):
        output.type = element.type
        shape = values.shape_of(element)
        if shape is not None:
            axis = axes[index] % (len(shape) + 1) if axes else 0
            values.set_shape(output, (*shape[:axis], length, *shape[axis:]))


_CONTROL: dict[str, Callable[..., None]] = {"If": _if, "Loop": _loop, "Scan": _scan}
