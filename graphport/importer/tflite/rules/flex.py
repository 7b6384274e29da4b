"""Flex operators, which hold a TensorFlow node. That format's reader imports them, apart from those on lists.

Lists have to pass through TFLite's own loops. Here a list is one tensor, with the elements along its first axis.
"""

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.tflite.driver import RULES, Operation, TFLiteDriver
from graphport.importer.tflite.loops import with_elements_like
from graphport.ir import Tensor, concat, constant, zeros
from graphport.maths import indexing
from graphport.maths.axes import before_narrowing, entries, scalar
from graphport.maths.checks import non_negative


@RULES.on("_FLEX")
def flex(*inputs: Tensor, node_def: bytes, node: Operation, driver: TFLiteDriver) -> list[Tensor]:
    from graphport.importer.tensorflow.embedded import EmbeddedNode  # few models need that whole reader

    embedded = EmbeddedNode(node_def)
    if not embedded.is_supported:
        raise driver.unknown(node.op, node.name)
    return embedded.apply(driver.builder, inputs, len(node.outputs))


@RULES.on("FlexTensorListReserve")
def reserve(element_shape: Tensor, length: Tensor, *, node_def: bytes) -> Tensor:
    from graphport.importer.tensorflow.embedded import EmbeddedNode

    if element_shape.known_shape == ():
        raise Unsupported("the rank of its elements is unknown")
    sizes = [max(size, 0) if isinstance(size, int) else 0 for size in entries(element_shape)]
    return zeros([scalar(length), sizes], EmbeddedNode(node_def).element_dtype)


@RULES.on("FlexEmptyTensorList")
def empty(element_shape: Tensor, limit: Tensor, *, node_def: bytes) -> Tensor:
    return reserve(element_shape, constant(0), node_def=node_def)


@RULES.on("FlexTensorListFromTensor", "FlexTensorListStack", ignores=["node_def"])
def stacked(array: Tensor, element_shape: Tensor) -> Tensor:
    return array


@RULES.on("FlexTensorListLength", ignores=["node_def"])
def length(array: Tensor) -> Tensor:
    return array.dim(0).astype(np.int32)


@RULES.on("FlexTensorListGetItem", "FlexTensorListGather", ignores=["node_def"])
def get_items(array: Tensor, places: Tensor, element_shape: Tensor) -> Tensor:
    return array[non_negative(before_narrowing(places), "its index")]


@RULES.on("FlexTensorListSetItem", ignores=["node_def"])
def set_item(array: Tensor, place: Tensor, item: Tensor) -> Tensor:
    return indexing.scatter_rows(with_elements_like(array, item.dims()), non_negative(place, "its index")[None], item)


@RULES.on("FlexTensorListPushBack", ignores=["node_def"])
def push_back(array: Tensor, item: Tensor) -> Tensor:
    return concat([with_elements_like(array, item.dims()), item[None]])
