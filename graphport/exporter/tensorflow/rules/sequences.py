"""Sequences as TensorLists, optionals as TensorFlow's own, and Scan as a Loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.exporter.tensorflow.kernels import carrier, dtype_of
from graphport.exporter.tensorflow.nodes import element_shape, static_shape
from graphport.exporter.tensorflow.ops import tf
from graphport.exporter.tensorflow.registry import composite, primitive
from graphport.exporter.tensorflow.rules.indexing import from_the_front
from graphport.exporter.tensorflow.rules.shapes import swapping
from graphport.ir import Tensor, arange, cond, constant, loop, op, vector, where
from graphport.maths.scan import scan

_ANY_SHAPE = element_shape(None)  # a sequence's elements need not even have one rank


def _element_dtype(items: Tensor) -> Any:
    return carrier(ir.DataType.from_numpy(items.dtype)) if items.dtype.kind != "O" else items.dtype


def _listed(count: Tensor, element: Callable[[Tensor], Tensor], dtype: Any) -> Tensor:
    """The sequence of `element(i)` for each i below `count`."""
    empty = op.SequenceEmpty(dtype=dtype)
    return loop(lambda i, items: (None, [op.SequenceInsert(items, element(i))], []), [empty], trips=count)[0]


@primitive("SequenceEmpty")
def sequence_empty(outputs: Sequence[Tensor]) -> Tensor:
    return tf.EmptyTensorList(_ANY_SHAPE, -1, element_dtype=_element_dtype(outputs[0]))


@composite("SequenceConstruct")
def sequence_construct(*xs: Tensor) -> Tensor:
    items = op.SequenceEmpty(dtype=xs[0].dtype)
    for x in xs:
        items = op.SequenceInsert(items, x)
    return items


@primitive("SequenceLength")
def sequence_length(items: Tensor) -> Tensor:
    return tf.TensorListLength(items).astype(np.int64)


@primitive("SequenceAt")
def sequence_at(items: Tensor, position: Tensor) -> Tensor:
    index = from_the_front(position.reshape(), op.SequenceLength(items))
    return tf.TensorListGetItem(items, index, _ANY_SHAPE, element_dtype=_element_dtype(items))


@primitive("SequenceInsert")
def sequence_insert(items: Tensor, x: Tensor, position: Tensor | None = None) -> Tensor:
    if position is None:
        return tf.TensorListPushBack(items, x)
    count = op.SequenceLength(items)
    place = from_the_front(position.reshape().astype(np.int64), count)

    def element(i: Tensor) -> Tensor:
        return cond(i.eq(place), lambda: [x], lambda: [op.SequenceAt(items, where(i > place, i - 1, i))])[0]

    return _listed(count + 1, element, items.dtype)


@primitive("SequenceErase")
def sequence_erase(items: Tensor, position: Tensor | None = None) -> Tensor:
    if position is None:
        return tf.TensorListPopBack(items, _ANY_SHAPE, element_dtype=_element_dtype(items))[0]
    count = op.SequenceLength(items)
    place = from_the_front(position.reshape().astype(np.int64), count)
    return _listed(count - 1, lambda i: op.SequenceAt(items, where(i < place, i, i + 1)), items.dtype)


@composite("SplitToSequence")
def split_to_sequence(x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> Tensor:
    if split is None:
        return _listed(x.dim(axis), lambda i: op.Gather(x, i.unsqueeze(0) if keepdims else i, axis=axis), x.dtype)
    split = split.astype(np.int64)
    edges = vector(0, op.CumSum(split, 0)) if split.rank else arange(0, x.dim(axis) + split, split)
    return _listed(edges.size() - 1, lambda i: op.Slice(x, vector(edges[i]), vector(edges[i + 1]), [axis]), x.dtype)


@primitive("ConcatFromSequence")
def concat_from_sequence(items: Tensor, *, axis: int, new_axis: int = 0) -> Tensor:
    """TensorFlow joins a list only along the first axis."""
    dtype = _element_dtype(items)
    rank = op.SequenceAt(items, 0).dims().size() + new_axis
    if new_axis:
        stacked = tf.TensorListStack(items, _ANY_SHAPE, element_dtype=dtype)
        axes = arange(rank)
        place = axis % rank
        moved = where(axes.eq(place), 0, where(axes < place, axes + 1, axes))
        return stacked if axis == 0 else tf.Transpose(stacked, moved)
    if axis == 0:
        return tf.TensorListConcatV2(items, _ANY_SHAPE, vector(), element_dtype=dtype)[0]
    order = swapping(rank, 0, axis % rank)
    swapped = _listed(op.SequenceLength(items), lambda i: tf.Transpose(op.SequenceAt(items, i), order), items.dtype)
    return tf.Transpose(op.ConcatFromSequence(swapped, axis=0), order)


@primitive("Optional")
def optional(outputs: Sequence[Tensor], x: Tensor | None = None) -> Tensor:
    result = tf.OptionalNone() if x is None else tf.OptionalFromValue([x])
    result.value.type = outputs[0].value.type
    return result


def _is_optional(x: Tensor | None) -> bool:
    return x is not None and isinstance(x.value.type, ir.OptionalType)


@primitive("OptionalHasElement")
def optional_has_element(x: Tensor | None = None) -> Tensor:
    return tf.OptionalHasValue(x) if _is_optional(x) else constant(x is not None)


@primitive("OptionalGetElement")
def optional_get_element(outputs: Sequence[Tensor], x: Tensor) -> Tensor:
    if not _is_optional(x):
        return x
    element = outputs[0].value
    (result,) = tf.OptionalGetValue(x, output_types=[dtype_of(element)], output_shapes=[static_shape(element)])
    result.value.type = element.type
    return result


def _row(x: Tensor, i: Tensor) -> Tensor:
    """An iteration's number is never negative, which a Gather would check for."""
    return tf.GatherV2(x, i, 0).assume(x.known_shape and x.shape[1:])


composite("Scan")(functools.partial(scan, row=_row))
