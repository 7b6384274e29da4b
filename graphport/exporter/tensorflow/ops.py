"""`tf`: TensorFlow's ops as nodes of the IR, so that rules can mix them with standard ones.

`tf.Conv2D(x, w, strides=...)` takes what `tf.raw_ops` takes, but reads types and counts off the inputs. The dtypes of
its results come from the op's signature. Their shapes are unknown until they replace a node or are `assume`d.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.errors import Unsupported
from graphport.exporter.tensorflow import kernels
from graphport.exporter.tensorflow.kernels import DType, dtype_of
from graphport.ir import Tensor, constant, values
from graphport.ir.tensor import builder_of
from graphport.schemas.tensorflow.attributes import encode_attribute
from graphport.schemas.tensorflow.dtypes import VARIANT, decode_dtype
from graphport.schemas.tensorflow.opdefs import Arg, OpDef, find_op

DOMAIN = "tensorflow"

_INT32 = np.dtype(np.int32)
_INT64 = np.dtype(np.int64)


def signature(op_type: str) -> OpDef:
    found = find_op(op_type)
    assert found is not None, f"TensorFlow has no op {op_type}"
    return found


def encode(op: OpDef, attributes: Mapping[str, Any]) -> dict[str, bytes]:
    """Serialized `AttrValue`s, after a check against the op's signature."""
    missing = [name for name, attr in op.attrs.items() if attr.default is None and name not in attributes]
    assert not missing, f"{op.name} needs {missing}"
    return {
        name: (_encoded_once if isinstance(value, np.dtype | int | str) else _encoded)(op.name, name, value)
        for name, value in attributes.items()
    }


def _encoded(op_type: str, name: str, value: Any) -> bytes:
    attr = signature(op_type).attrs[name]
    if attr.allowed is not None and attr.kind in ("type", "string") and value not in attr.allowed:
        raise Unsupported(f"TensorFlow's {op_type} does not take {name}={value}")
    return bytes(encode_attribute(value, attr.kind).SerializeToString(deterministic=True))


_encoded_once = functools.lru_cache(maxsize=4096)(_encoded)


def emit(op_type: str, *inputs: Any, **given: Any) -> Any:
    """Add a TensorFlow op. Returns a tensor, or a list if it may have several."""
    op = signature(op_type)
    groups = [list(x) if arg.is_list else [x] for arg, x in zip(op.inputs, inputs, strict=True)]
    attributes = {k: np.dtype(v) if op.attrs[k].kind == "type" else v for k, v in given.items()}
    for arg, group in zip(op.inputs, groups):
        if arg.number_attr:
            attributes[arg.number_attr] = len(group)
        if arg.type_list_attr:
            attributes[arg.type_list_attr] = [dtype_of(x.value) for x in group]
        elif arg.type_attr and arg.type_attr not in attributes:
            peers = [x for other, xs in zip(op.inputs, groups) if other.type_attr == arg.type_attr for x in xs]
            attributes[arg.type_attr] = _common_dtype(op, arg.type_attr, peers)
    narrow = attributes.get("T")
    if isinstance(narrow, np.dtype):
        attributes["T"] = kernels.runnable(op, narrow)
    operands = [_operand(x, arg, attributes) for arg, group in zip(op.inputs, groups) for x in group]
    _check_rank(op_type, operands)
    complete = _defaults(op_type) | attributes
    slots = [(arg, dtype) for arg in op.outputs for dtype in arg.dtypes(complete)]
    results = [ir.Value(type=_type(dtype, complete)) for _, dtype in slots]
    encoded = {k: ir.Attr(k, ir.AttributeType.STRING, v) for k, v in encode(op, attributes).items()}
    builder_of(()).add(DOMAIN, op_type, operands, encoded, results)
    tensors = [Tensor(result) for result in results]
    if isinstance(narrow, np.dtype) and narrow != attributes["T"]:
        tensors = [emit("Cast", y, DstT=narrow) if arg.type_attr == "T" else y for y, (arg, _) in zip(tensors, slots)]
    return tensors if len(op.outputs) > 1 or op.outputs[0].is_list else tensors[0]


class _Ops:
    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(emit, op_type)


tf = _Ops()


@functools.cache
def _defaults(op_type: str) -> dict[str, Any]:
    return signature(op_type).defaults()


def _common_dtype(op: OpDef, variable: str, peers: list[Any]) -> DType:
    """That of the first tensor. Axes, sizes and indices are int32 where they are seen to fit."""
    allowed = op.attrs[variable].allowed
    indexes = allowed and _INT64 in allowed and all(dtype.kind in "iu" for dtype in allowed)
    if not indexes or any(arg.type_attr == variable for arg in op.outputs):
        return dtype_of(next(x for x in peers if isinstance(x, Tensor)).value)
    return _INT32 if all(map(_fits_int32, peers)) else _INT64


def _fits_int32(x: Any) -> bool:
    if isinstance(x, Tensor) and x.dtype == _INT32:
        return True
    array = x.const if isinstance(x, Tensor) else np.asarray(x)
    return array is not None and bool(((array > -(2**31)) & (array < 2**31 - 1)).all())


def _operand(x: Any, arg: Arg, attributes: Mapping[str, Any]) -> ir.Value:
    if arg.type_list_attr:
        return x.value
    dtype = attributes[arg.type_attr] if arg.type_attr else decode_dtype(arg.type)
    if not isinstance(x, Tensor):
        return constant(x, dtype).value
    return x.value if dtype_of(x.value) == dtype else x.astype(dtype).value


def _check_rank(op_type: str, operands: list[ir.Value]) -> None:
    if limit := kernels.HIGHEST_RANKS.get(op_type):
        rank = max(len(value.shape or ()) for value in operands)
        if rank > limit:
            raise Unsupported(f"TensorFlow's {op_type} takes up to {limit} axes, not {rank}")


def _type(dtype: DType, attributes: Mapping[str, Any]) -> ir.TypeProtocol:
    if dtype != VARIANT:
        return ir.TensorType(values.data_type(dtype))
    return ir.SequenceType(ir.TensorType(values.data_type(attributes.get("element_dtype", np.float32))))
