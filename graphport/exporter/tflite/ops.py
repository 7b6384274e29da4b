"""`lite`: LiteRT's builtin operators as nodes of the IR, so that rules can mix them with standard ops.

`lite.CONV_2D(x, w, b, padding="SAME", ...)` takes the schema's inputs and options. Python numbers become int32
constants. The result has the first input's dtype unless `dtype` says otherwise, and no shape until it replaces a node
or is `assume`d.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from graphport.exporter.dtypes import DType, carrier_among, dtype_set
from graphport.ir import Tensor, attributes, constant, values
from graphport.ir.rewrite import inputs_of
from graphport.ir.tensor import OpNamespace, builder_of

DOMAIN = "tflite"

_KNOWN = dtype_set("bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64")

Operand = Tensor | int | Sequence[int] | None


def carrier(kind: ir.DataType) -> DType:
    """The dtype that holds this type's values inside a file: itself, unless LiteRT's kernels lack it."""
    return carrier_among(kind, _KNOWN)


def emit_several(
    op_type: str, inputs: Sequence[Operand], dtypes: Sequence[DTypeLike], **options: object
) -> list[Tensor]:
    operands = [_value_of(x) for x in inputs]
    encoded = {name: _attribute(name, option) for name, option in options.items()}
    results = [ir.Value(type=ir.TensorType(values.data_type(dtype))) for dtype in dtypes]
    builder_of(()).add(DOMAIN, op_type, operands, encoded, results)
    return [Tensor(result) for result in results]


def emit(op_type: str, *inputs: Operand, dtype: DTypeLike | None = None, **options: object) -> Tensor:
    if dtype is None:
        assert isinstance(inputs[0], Tensor)
        dtype = inputs[0].dtype
    (result,) = emit_several(op_type, inputs, [dtype], **options)
    return result


lite = OpNamespace(emit)


def _value_of(x: Operand) -> ir.Value | None:
    if x is None:
        return None
    return x.value if isinstance(x, Tensor) else constant(x, np.int32).value


def _attribute(name: str, option: object) -> ir.Attr:
    if isinstance(option, str):
        return ir.AttrString(name, option)  # `encode` would take a type's name for the type
    return attributes.encode(name, option)


def operator_of(x: Tensor) -> str | None:
    """The builtin operator that gives `x`, if one in the current graph does."""
    node = x.value.producer()
    if node is None or node.domain != DOMAIN or node.graph is not builder_of(()).scope:
        return None
    return node.op_type


def options_of(node: ir.Node) -> dict[str, Any]:
    return attributes.decode(node.attributes)


def again(x: Tensor, inputs: Sequence[Operand], dtype: DTypeLike | None = None, **changes: object) -> Tensor:
    """The operator that gives `x` once more, on other inputs or with other options."""
    node = x.value.producer()
    assert node is not None
    options = options_of(node) | changes
    return emit(node.op_type, *inputs, dtype=dtype or x.dtype, **options).assume(x.known_shape)


def operands_of(x: Tensor) -> list[Any]:
    """The inputs of the node that gives `x`: tensors, and None for those left out."""
    node = x.value.producer()
    assert node is not None
    return inputs_of(node)


def narrow_source(x: Tensor) -> Tensor | None:
    """The int32 tensor of which `x` is only a wider copy, if there is one."""
    node = x.value.producer()
    if node is None or node.op_type not in ("CAST", "Cast") or x.value.dtype != ir.DataType.INT64:
        return None
    source: Tensor = operands_of(x)[0]
    return source if source.dtype == np.int32 else None


def as_int32(x: Tensor) -> Tensor:
    """Sizes, axes and bounds, as the operators take them."""
    source = narrow_source(x)
    return x.astype(np.int32) if source is None else source
