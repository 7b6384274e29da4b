"""Sequences as TensorLists, and optionals as TensorFlow's own."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphport.exporter.dtypes import DType
from graphport.exporter.tensorflow.kernels import carrier, dtype_of
from graphport.exporter.tensorflow.nodes import element_shape, static_shape
from graphport.exporter.tensorflow.ops import tf
from graphport.exporter.tensorflow.registry import rule
from graphport.ir import Tensor, arange, constant, op, values, vector, where
from graphport.passes.decompose.indexing import from_the_front
from graphport.passes.decompose.sequences import sequence_of
from graphport.passes.decompose.shapes import swapping

_ANY_SHAPE = element_shape(None)  # a sequence's elements need not even have one rank


def _element_dtype(items: Tensor) -> DType:
    return carrier(values.data_type(items.dtype))


@rule("SequenceEmpty", ignores=["dtype"])
def sequence_empty(outputs: Sequence[Tensor]) -> Tensor:
    return tf.EmptyTensorList(_ANY_SHAPE, -1, element_dtype=_element_dtype(outputs[0]))


@rule("SequenceLength")
def sequence_length(items: Tensor) -> Tensor:
    return tf.TensorListLength(items).astype(np.int64)


@rule("SequenceAt")
def sequence_at(items: Tensor, position: Tensor) -> Tensor:
    index = from_the_front(position.reshape(), op.SequenceLength(items))
    return tf.TensorListGetItem(items, index, _ANY_SHAPE, element_dtype=_element_dtype(items))


@rule("SequenceInsert")
def sequence_insert(items: Tensor, x: Tensor, position: None = None) -> Tensor:
    return tf.TensorListPushBack(items, x)


@rule("SequenceErase")
def sequence_erase(items: Tensor, position: None = None) -> Tensor:
    rest, _ = tf.TensorListPopBack(items, _ANY_SHAPE, element_dtype=_element_dtype(items))
    return rest


@rule("ConcatFromSequence")
def concat_from_sequence(items: Tensor, *, axis: int, new_axis: int = 0) -> Tensor:
    """TensorFlow joins a list only along the first axis."""
    dtype = _element_dtype(items)
    rank = op.SequenceAt(items, 0).dims().size() + new_axis
    if new_axis:
        stacked = tf.TensorListStack(items, _ANY_SHAPE, element_dtype=dtype)
        return stacked if axis == 0 else tf.Transpose(stacked, _moving_first(rank, axis % rank))
    if axis == 0:
        joined, _ = tf.TensorListConcatV2(items, _ANY_SHAPE, vector(), element_dtype=dtype)
        return joined
    order = swapping(rank, 0, axis % rank)
    swapped = sequence_of(op.SequenceLength(items), lambda i: tf.Transpose(op.SequenceAt(items, i), order), items.dtype)
    return tf.Transpose(op.ConcatFromSequence(swapped, axis=0), order)


def _moving_first(rank: Tensor, place: Tensor) -> Tensor:
    """The order of axes in which the first has moved to `place`."""
    axes = arange(rank)
    others = where(axes < place, axes + 1, axes)
    return where(axes.eq(place), 0, others)


@rule("Optional", ignores=["type"])
def optional(outputs: Sequence[Tensor], x: Tensor | None = None) -> Tensor:
    result: Tensor = tf.OptionalNone() if x is None else tf.OptionalFromValue([x])
    result.value.type = outputs[0].value.type
    return result


def _is_optional(x: Tensor | None) -> bool:
    return x is not None and isinstance(x.value.type, ir.OptionalType)


@rule("OptionalHasElement")
def optional_has_element(x: Tensor | None = None) -> Tensor:
    return tf.OptionalHasValue(x) if _is_optional(x) else constant(x is not None)


@rule("OptionalGetElement")
def optional_get_element(outputs: Sequence[Tensor], x: Tensor) -> Tensor:
    if not _is_optional(x):
        return x
    element = outputs[0].value
    (result,) = tf.OptionalGetValue(x, output_types=[dtype_of(element)], output_shapes=[static_shape(element)])
    result.value.type = element.type
    return result
