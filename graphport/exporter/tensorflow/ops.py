"""`tf`: TensorFlow's ops as nodes of the IR, so that rules can mix them with standard ones.

`tf.Conv2D(x, w, strides=...)` takes what `tf.raw_ops` takes, but reads types and counts off the inputs. The dtypes of
its results come from the op's signature. Their shapes are unknown until they replace a node or are `assume`d.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphport.errors import Unsupported
from graphport.exporter.dtypes import DType
from graphport.exporter.tensorflow import kernels
from graphport.exporter.tensorflow.kernels import dtype_of
from graphport.ir import Tensor, constant, values
from graphport.ir.tensor import OpNamespace, builder_of
from graphport.schemas.tensorflow.attributes import encode_attribute
from graphport.schemas.tensorflow.dtypes import RESOURCE, VARIANT, decode_dtype
from graphport.schemas.tensorflow.opdefs import Arg, OpDef, find_op

DOMAIN = "tensorflow"

Attributes = Mapping[str, Any]  # of whatever kinds an op's signature gives them

_INT32 = np.dtype(np.int32)
_INT64 = np.dtype(np.int64)
_OPAQUE = ir.OptionalType(ir.TensorType(ir.DataType.BOOL))  # stands for the type of tokens and of resource handles


class _Input(NamedTuple):
    """One tensor, or a Python value that stands for one, and the argument that it is given for."""

    arg: Arg
    given: object


def signature(op_type: str) -> OpDef:
    found = find_op(op_type)
    assert found is not None, f"TensorFlow has no op {op_type}"
    return found


def encode(op: OpDef, attributes: Attributes) -> dict[str, bytes]:
    """Serialized `AttrValue`s, after a check against the op's signature."""
    missing = [name for name, attr in op.attrs.items() if attr.default is None and name not in attributes]
    assert not missing, f"{op.name} needs {missing}"
    encoded = {}
    for name, value in attributes.items():
        is_hashable = isinstance(value, np.dtype | int | str)
        encoded[name] = _encoded_once(op.name, name, value) if is_hashable else _encoded(op.name, name, value)
    return encoded


def _encoded(op_type: str, name: str, value: object) -> bytes:
    attr = signature(op_type).attrs[name]
    if attr.allowed is not None and attr.kind in ("type", "string") and value not in attr.allowed:
        raise Unsupported(f"TensorFlow's {op_type} does not take {name}={value}")
    return bytes(encode_attribute(value, attr.kind).SerializeToString(deterministic=True))


_encoded_once = functools.lru_cache(maxsize=4096)(_encoded)


def emit(op_type: str, *arguments: Any, **given: Any) -> Any:
    """Add a TensorFlow op. Returns a tensor, a list if it may have several, or if it has none a token for `after`."""
    op = signature(op_type)
    inputs = _flattened(op, arguments)
    attributes = _with_implied(op, inputs, given)
    wanted = attributes.get("T")
    if isinstance(wanted, np.dtype):
        attributes["T"] = kernels.runnable(op, wanted)
    operands = [_operand(each, attributes) for each in inputs]
    _check_rank(op_type, operands)
    complete = _defaults(op_type) | attributes
    slots = [(arg, dtype) for arg in op.outputs for dtype in arg.dtypes(complete)]
    results = [ir.Value(type=_type(dtype, complete)) for _, dtype in slots] or [ir.Value(type=_OPAQUE)]
    _add(op_type, operands, encode(op, attributes), results)
    tensors = [Tensor(result) for result in results]
    if isinstance(wanted, np.dtype) and wanted != attributes["T"]:
        for index, (arg, _) in enumerate(slots):
            if arg.type_attr == "T":
                tensors[index] = emit("Cast", tensors[index], DstT=wanted)
    may_have_several = len(op.outputs) > 1 or any(arg.is_list for arg in op.outputs)
    return tensors if may_have_several else tensors[0]


tf = OpNamespace(emit)


def after(token: Tensor, x: Tensor) -> Tensor:
    """`x`, once the op that gave `token` has run."""
    result = ir.Value(type=x.value.type, shape=x.value.shape)
    _add("Identity", [x.value, token.value], encode(signature("Identity"), {"T": dtype_of(x.value)}), [result])
    return Tensor(result)


def _add(op_type: str, operands: Sequence[ir.Value], encoded: Mapping[str, bytes], results: Sequence[ir.Value]) -> None:
    attributes = {name: ir.Attr(name, ir.AttributeType.STRING, data) for name, data in encoded.items()}
    builder_of(()).add(DOMAIN, op_type, operands, attributes, results)


@functools.cache
def _defaults(op_type: str) -> dict[str, object]:
    return signature(op_type).defaults()


def _flattened(op: OpDef, arguments: Sequence[Any]) -> list[_Input]:
    inputs = []
    for arg, argument in zip(op.inputs, arguments, strict=True):
        inputs += [_Input(arg, item) for item in argument] if arg.is_list else [_Input(arg, argument)]
    return inputs


def _with_implied(op: OpDef, inputs: Sequence[_Input], given: Attributes) -> dict[str, Any]:
    """The given attributes, and the counts and types that the inputs imply."""
    attributes = {name: np.dtype(value) if op.attrs[name].kind == "type" else value for name, value in given.items()}
    for arg in op.inputs:
        items = [each.given for each in inputs if each.arg is arg]
        if arg.number_attr:
            attributes[arg.number_attr] = len(items)
        if arg.type_list_attr:
            attributes[arg.type_list_attr] = [dtype_of(x.value) for x in items if isinstance(x, Tensor)]
        elif arg.type_attr and arg.type_attr not in attributes:
            peers = [each.given for each in inputs if each.arg.type_attr == arg.type_attr]
            attributes[arg.type_attr] = _common_dtype(op, arg.type_attr, peers)
    return attributes


def _common_dtype(op: OpDef, variable: str, peers: Sequence[object]) -> DType:
    """That of the first tensor. Axes, sizes and indices are int32 where they are seen to fit."""
    allowed = op.attrs[variable].allowed
    is_index = allowed and _INT64 in allowed and all(dtype.kind in "iu" for dtype in allowed)
    if is_index and not any(arg.type_attr == variable for arg in op.outputs):
        return _INT32 if all(map(_fits_int32, peers)) else _INT64
    first = next(x for x in peers if isinstance(x, Tensor))
    return dtype_of(first.value)


def _fits_int32(x: object) -> bool:
    if isinstance(x, Tensor) and x.dtype == _INT32:
        return True
    array = x.const if isinstance(x, Tensor) else np.asarray(x)
    return array is not None and bool(((array > -(2**31)) & (array < 2**31 - 1)).all())


def _operand(each: _Input, attributes: Attributes) -> ir.Value:
    arg, x = each
    if isinstance(x, Tensor) and (arg.type_list_attr or x.value.type is _OPAQUE):
        return x.value
    dtype = attributes[arg.type_attr] if arg.type_attr else decode_dtype(arg.type)
    if not isinstance(x, Tensor):
        return constant(x, dtype).value
    return x.value if dtype_of(x.value) == dtype else x.astype(dtype).value


def _check_rank(op_type: str, operands: Sequence[ir.Value]) -> None:
    limit = kernels.HIGHEST_RANKS.get(op_type)
    rank = max((len(value.shape or ()) for value in operands), default=0)
    if limit is not None and rank > limit:
        raise Unsupported(f"TensorFlow's {op_type} takes up to {limit} axes, not {rank}")


def _type(dtype: DType, attributes: Attributes) -> ir.TypeProtocol:
    if dtype == RESOURCE:
        return _OPAQUE
    if dtype != VARIANT:
        return ir.TensorType(values.data_type(dtype))
    element = attributes.get("element_dtype", np.float32)
    return ir.SequenceType(ir.TensorType(values.data_type(element)))
