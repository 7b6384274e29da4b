"""Flex operators, which hold a TensorFlow node. That format's reader imports all but those on tables and lists.

Lists have to pass through TFLite's own loops. Here a list is one tensor, with the elements along its first axis.
"""

import numpy as np

from graphport.importer.tflite.driver import RULES, Operation, TFLiteDriver
from graphport.importer.tflite.loops import with_elements_like
from graphport.ir import Tensor, concat, constant, full, op, zeros
from graphport.maths import indexing
from graphport.maths.axes import before_narrowing, entries, index, scalar
from graphport.maths.checks import non_negative


@RULES.on("_FLEX")
def flex(*inputs: Tensor, node_def: bytes, node: Operation, driver: TFLiteDriver) -> list[Tensor]:
    from graphport.importer.tensorflow.embedded import EmbeddedNode  # few models need that whole reader

    embedded = EmbeddedNode(node_def)
    if not embedded.is_supported:
        raise driver.unknown(node.op, node.name)
    return embedded.apply(driver.builder, inputs, len(node.outputs))


@RULES.on("FlexTensorListReserve")
def reserve(element_shape: Tensor, length: Tensor, *, element_dtype: np.dtype) -> Tensor:
    """Sizes that are not known yet are 0. If the rank is not, there is one such size."""
    sizes = [0]
    if element_shape.known_shape != ():
        sizes = [max(size, 0) if isinstance(size, int) else 0 for size in entries(element_shape)]
    return zeros([scalar(length), sizes], element_dtype)


@RULES.on("FlexEmptyTensorList")
def empty(element_shape: Tensor, limit: Tensor, *, element_dtype: np.dtype) -> Tensor:
    return reserve(element_shape, constant(0), element_dtype=element_dtype)


@RULES.on("FlexTensorListFromTensor", "FlexTensorListStack")
def stacked(array: Tensor, element_shape: Tensor) -> Tensor:
    return array


@RULES.on("FlexTensorListConcatV2")
def concatenated(array: Tensor, element_shape: Tensor, leading_dims: Tensor) -> list[Tensor]:
    """Also gives each element's length."""
    return [array.reshape(array.dim(0) * array.dim(1), array.dims(2)), full(array.dim(0), array.dim(1), np.int64)]


@RULES.on("FlexTensorListLength")
def length(array: Tensor) -> Tensor:
    return array.dim(0)


@RULES.on("FlexTensorListGetItem", "FlexTensorListGather")
def get_items(array: Tensor, places: Tensor, element_shape: Tensor) -> Tensor:
    return array[non_negative(before_narrowing(places), "its index")]


@RULES.on("FlexTensorListSetItem")
def set_item(array: Tensor, place: Tensor, item: Tensor, *, resize_if_index_out_of_bounds: bool) -> Tensor:
    array = with_elements_like(array, item.dims())
    place = non_negative(index(place), "its index")
    if resize_if_index_out_of_bounds:
        array = concat([array, zeros([op.Max(place + 1 - array.dim(0), 0), item.dims()], array.dtype)])
    return indexing.scatter_rows(array, place[None], item)


@RULES.on("FlexTensorListPushBack")
def push_back(array: Tensor, item: Tensor) -> Tensor:
    return concat([with_elements_like(array, item.dims()), item[None]])
