"""Asks ONNX's own inference about one node."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx
import onnx_ir as ir

from graphport.ir import values
from graphport.ir.dims import Dim, Shape
from graphport.ir.shapes import Guess
from graphport.ir.signatures import OPSET, Signature

Type = ir.DataType | ir.TypeProtocol  # a tensor's is just its element type, which is quick to hash

# What `ask_onnx` raises for a node that is not valid.
MISFITS = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    ir.serde.SerdeError,  # an attribute that 64 bits cannot hold
    ValueError,
    IndexError,
)

_SIZED_BY_FLOATS = ("OneHot", "Range", "Resize", "Upsample")
_COMPLEX = (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128)


class Operand(NamedTuple):
    """All of an input on which the results' types and shapes can depend."""

    type: Type
    shape: Shape | None
    data: bytes | None = None  # of a constant that may spell a shape, axes or scales
    items: tuple[Dim | None, ...] = ()  # of a vector of sizes that is known in part

    @classmethod
    def of(cls, value: ir.Value, reader: Signature) -> Operand:
        kind = value.type
        assert kind is not None
        shape = values.shape_of(value)
        if type(kind) is not ir.TensorType:
            return cls(kind, shape)
        items = values.tracked_items(value)
        return cls(kind.dtype, shape, _telling_data(value, reader), () if items is None else tuple(items.flat))


def _telling_data(value: ir.Value, reader: Signature) -> bytes | None:
    tensor = value.const_value
    if tensor is None or value.is_graph_input() or len(tensor.shape) > 1 or tensor.size > values.SMALL:
        return None
    may_be_scales = tensor.dtype.is_floating_point() and reader.schema.name in _SIZED_BY_FLOATS
    return tensor.tobytes() if tensor.dtype.is_integer() or may_be_scales else None


def ask_onnx(
    found: Signature, operands: Sequence[Operand | None], given: Mapping[str, ir.Attr], count: int, opset: int
) -> list[tuple[Type | None, Guess]]:
    """The type and shape of each of `count` results.

    The IR lets any op take any numeric type, and `legalize` widens it later. ONNX is shown a stand-in that it admits.
    """
    replaced: dict[str, Type] = {}  # the true type of each of the schema's variables that has a stand-in
    shown: list[Operand | None] = []
    for index, operand in enumerate(operands):
        if operand is not None:
            variable = found.input_variable(index) if found.inputs else ""
            stand_in = _stand_in(operand.type, found.allowed.get(variable, frozenset()))
            if stand_in and replaced.setdefault(variable, operand.type) == operand.type:
                operand = Operand(stand_in, operand.shape)
            operand = _as_onnx_can_take(operand, found.schema.name, index, opset)
        shown.append(operand)
    asked = _asked_type(found, given)
    if asked is not None and asked in _COMPLEX:
        replaced["T2"] = asked
        given = {"to": ir.AttrInt64("to", ir.DataType.FLOAT)} if "to" in given else {}

    results = []
    for index, proto in enumerate(_inferred(found, shown, given, count, opset)):
        kind, shape = _type_and_shape(proto)
        results.append((replaced.get(found.output_variable(index), kind), shape))
    return results


def _stand_in(kind: Type, allowed: frozenset[ir.DataType]) -> ir.DataType | None:
    if not isinstance(kind, ir.DataType) or kind in allowed or kind == ir.DataType.STRING:
        return None
    return next((candidate for candidate in (ir.DataType.FLOAT, ir.DataType.INT32) if candidate in allowed), None)


def _as_onnx_can_take(operand: Operand, op_type: str, index: int, opset: int) -> Operand:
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


def _inferred(
    found: Signature, operands: Sequence[Operand | None], given: Mapping[str, ir.Attr], count: int, opset: int
) -> list[onnx.TypeProto]:
    op_type = found.schema.name
    domain = found.schema.domain
    inputs = [f"input {i}" if operand else "" for i, operand in enumerate(operands)]
    outputs = [f"output {i}" for i in range(count)]
    node = onnx.NodeProto(op_type=op_type, domain=domain, input=inputs, output=outputs)
    node.attribute.extend(map(ir.serde.serialize_attribute, given.values()))
    present = {name: operand for name, operand in zip(inputs, operands) if operand}
    types = {name: _type_proto(operand) for name, operand in present.items()}
    data = {name: _tensor_proto(operand) for name, operand in present.items() if operand.data is not None}
    opsets = [onnx.helper.make_opsetid(domain, opset)]
    schema = onnx.defs.get_schema(op_type, opset, domain)
    inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=opsets)
    return [inferred.get(name, onnx.TypeProto()) for name in outputs]


def _type_proto(operand: Operand) -> onnx.TypeProto:
    if isinstance(operand.type, ir.DataType):
        return onnx.helper.make_tensor_type_proto(operand.type, operand.shape)
    proto = ir.serde.serialize_type(operand.type)
    if operand.shape is not None:
        ir.serde.serialize_shape_into(proto, ir.Shape(operand.shape))
    return proto


def _tensor_proto(operand: Operand) -> onnx.TensorProto:
    return onnx.TensorProto(data_type=int(operand.type), dims=operand.shape, raw_data=operand.data)  # type: ignore[arg-type]


def _type_and_shape(proto: onnx.TypeProto) -> tuple[Type | None, Guess]:
    if proto.HasField("map_type") or proto.sequence_type.elem_type.HasField("map_type"):
        return None, None  # `onnx_ir` has no class for maps
    stated = ir.serde.deserialize_type_proto_for_shape(proto)
    shape = None if stated is None else [values.plain_dim(dim) for dim in stated]
    if not proto.HasField("tensor_type"):
        return ir.serde.deserialize_type_proto_for_type(proto), shape
    element = proto.tensor_type.elem_type
    return ir.DataType(element) if element else None, shape
