"""What is known about an `onnx_ir.Value`: its dtype, its shape and, in whole or in part, its contents."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike, NDArray

from graphport.ir import dims
from graphport.ir.dims import Shape

Array = NDArray[Any]

STRING = np.dtype(object)  # elements are bytes
SMALL = 1024  # elements; beyond this, contents take no part in inference
TRAINABLE = "trainable"  # in the metadata of a weight whose source says whether training may change it
IN_SIGNATURE = "in_signature"  # in the metadata of an input that has a default, and that callers feed all the same

RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")

_ITEMS = "items"  # in a value's `meta`
_MOST_ITEMS = 64  # no shape is longer
_SIZE_TYPES = (ir.DataType.INT64, ir.DataType.INT32)
_INDEX_TYPES = (*_SIZE_TYPES, ir.DataType.BOOL)


def data_type(dtype: DTypeLike) -> ir.DataType:
    dtype = np.dtype(dtype)
    return ir.DataType.STRING if dtype.kind in "OSU" else ir.DataType.from_numpy(dtype)


def dtype_name(dtype: DTypeLike) -> str:
    return "string" if np.dtype(dtype).kind in "OSU" else np.dtype(dtype).name


def is_float(dtype: np.dtype[Any]) -> bool:
    """True for bfloat16 and the 8-bit floats too, which NumPy does not count."""
    return dtype.kind == "f" or "float" in dtype.name


def is_extension(dtype: np.dtype[Any]) -> bool:
    """Whether this is one of the types that `ml_dtypes` adds to NumPy, such as bfloat16 and int4."""
    return dtype.isbuiltin == 2


def is_plain(dtype: np.dtype[Any]) -> bool:
    """Whether this is a bool, an integer or a float of NumPy's own, with which NumPy computes as ONNX does."""
    return dtype.kind in "biuf" and not is_extension(dtype)  # the kind of float8_e5m2 is "f" too


def as_bytes(array: Array) -> Array:
    encoded = [item.encode() if isinstance(item, str) else bytes(item) for item in array.flat]
    return np.array(encoded, STRING).reshape(array.shape)


def stored(array: Array) -> ir.TensorProtocol:
    """Wrap an array without copying it."""
    return ir.StringTensor(as_bytes(array)) if array.dtype.kind in "OSU" else ir.Tensor(array)


def contents(tensor: ir.TensorProtocol) -> Array:
    if tensor.dtype == ir.DataType.STRING:  # not `numpy()`, whose fixed-width strings drop trailing NULs
        return np.array(list(tensor.string_data()), STRING).reshape(tensor.shape.numpy())  # type: ignore[attr-defined]
    return tensor.numpy()


class _SharedShape(ir.Shape):
    """A frozen shape that keeps its plain form at hand. Graphs have few distinct shapes, and read them very often."""

    __slots__ = ("plain",)

    def __init__(self, plain: Shape) -> None:
        super().__init__(plain, frozen=True)
        self.plain = plain

    def copy(self, frozen: bool = False) -> ir.Shape:
        """Cloning a graph copies every shape. Shapes are only ever replaced, so the clone may share this one."""
        return self


_shared_shape = functools.lru_cache(4096)(_SharedShape)


def holding(tensor: ir.TensorProtocol, name: str | None = None) -> ir.Value:
    shape = _shared_shape(tensor.shape.numpy())
    return ir.Value(name=name, const_value=tensor, type=ir.TensorType(tensor.dtype), shape=shape)


def shape_of(value: ir.Value) -> Shape | None:
    """The value's shape, or that of its elements if it is a sequence."""
    shape = value.shape
    if shape is None:
        return None
    if type(shape) is _SharedShape:
        return shape.plain
    return dims.named(map(plain_dim, shape.dims))


def plain_dim(dim: int | ir.SymbolicDim) -> dims.Dim | None:
    return dim if isinstance(dim, int) else dim.value


def set_shape(value: ir.Value, shape: Iterable[dims.Dim | None] | None) -> None:
    value.shape = None if shape is None else _shared_shape(dims.named(shape))


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def is_weight(value: ir.Value) -> bool:
    """Initializers are weights, except for the small integer ones that spell shapes and axes."""
    tensor = value.const_value
    if tensor is None or not value.is_initializer():
        return False
    return tensor.dtype not in _INDEX_TYPES or tensor.size > SMALL


def set_trainable(weight: ir.Value, trainable: bool) -> None:
    weight.metadata_props[TRAINABLE] = "true" if trainable else "false"


def stated_trainable(weight: ir.Value) -> bool | None:
    """Whether training may change the weight. None if its source does not say."""
    return {"true": True, "false": False}.get(weight.metadata_props.get(TRAINABLE, ""))


def known(value: ir.Value) -> Array | None:
    """The contents of a constant or a weight. An initializer that is also an input is only a default."""
    return None if value.const_value is None or value.is_graph_input() else contents(value.const_value)


def const(value: ir.Value) -> Array | None:
    """The contents of a constant: what may be folded."""
    return None if is_weight(value) else known(value)


def items(value: ir.Value) -> Array | None:
    """The elements of a short integer scalar or vector, each an int, a dimension's name or None."""
    if value.dtype not in _SIZE_TYPES:
        return None
    tracked = tracked_items(value)
    if tracked is not None:
        return tracked
    if value.shape is None or len(value.shape) > 1 or not value.shape.is_static():
        return None
    shape = value.shape.numpy()
    if shape and shape[0] > _MOST_ITEMS:
        return None
    array = const(value)
    return np.full(shape, None, object) if array is None else array.astype(object)


def tracked_items(value: ir.Value) -> Array | None:
    """The `items` that inference followed through shape arithmetic, where they are no constant."""
    return value.meta.get(_ITEMS) if value.dtype in _SIZE_TYPES else None


def track_items(value: ir.Value, items: Array | None) -> None:
    """Record them, or with None forget them."""
    if value.dtype not in _SIZE_TYPES:
        return
    if items is None:
        value.meta.pop(_ITEMS, None)
    else:
        value.meta[_ITEMS] = items


def describe(value: ir.Value | None) -> str:
    if value is None:
        return "nothing"
    if value.dtype is None:
        return "unknown"
    tensor = dtype_name(value.dtype.numpy()) + dims.show(shape_of(value))
    if isinstance(value.type, ir.TensorType):
        return tensor
    container = type(value.type).__name__.removesuffix("Type").lower()
    return f"{container} of {tensor}"


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.data.values():  # the plain dict, since every sweep asks this of every node
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS and not attribute.is_ref():
            yield from attribute.as_graphs()


def graphs_in(graph: ir.Graph) -> Iterator[ir.Graph]:
    """The graph, then all that are nested in it."""
    yield graph
    for node in graph:
        if node.attributes.data:
            for subgraph in subgraphs(node):
                yield from graphs_in(subgraph)


def graphs_of(model: ir.Model) -> Iterator[ir.Graph]:
    """The main graph and the functions' bodies, each followed by those nested in it."""
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        yield from graphs_in(root)


def values_in(graph: ir.Graph) -> Iterator[ir.Value]:
    """The values that this graph itself defines."""
    yield from graph.inputs
    yield from (value for value in graph.initializers.values() if not value.is_graph_input())
    for node in graph:
        yield from node.outputs


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and the outer values that its subgraphs use."""
    used = [value for value in node.inputs if value is not None]
    for subgraph in subgraphs(node):
        inner = [value for child in subgraph for value in reads(child)]
        inner.extend(subgraph.outputs)
        local = set(values_in(subgraph))
        used += [value for value in dict.fromkeys(inner) if value not in local]
    return used


def is_random(node: ir.Node) -> bool:
    """Whether running the node again could give other results."""
    if node.op_type == "Dropout" and len(node.inputs) > 2 and node.inputs[2] is not None:
        training = const(node.inputs[2])
        return training is None or bool(training)
    return node.op_type in RANDOM or any(is_random(child) for body in subgraphs(node) for child in body)


def captures(node: ir.Node) -> list[ir.Value]:
    """The outer values that the node's subgraphs use, each once."""
    input_count = sum(value is not None for value in node.inputs)
    return list(dict.fromkeys(reads(node)[input_count:]))
