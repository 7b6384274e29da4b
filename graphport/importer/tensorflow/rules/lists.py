"""TensorLists, which are values, and TensorArrays, which are handles to the same."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.driver import expect
from graphport.importer.tensorflow.driver import Importer
from graphport.importer.tensorflow.lists import FLOW, Flow, TensorList, is_whole_range
from graphport.importer.tensorflow.registry import tf_rule
from graphport.importer.tensorflow.rules.checks import require_equal, require_non_negative
from graphport.importer.tensorflow.values import Resource, Restart, Store, Value
from graphport.ir import Tensor, constant, op, zeros_like
from graphport.maths.checks import non_negative
from graphport.schemas.tensorflow.dtypes import RESOURCE, VARIANT, dtype_name
from graphport.schemas.tensorflow.tensors import Shape


def _declared(element_shape: Tensor) -> Shape:
    """A list op's `element_shape` input: -1 for an unknown size, or as a scalar for an unknown rank."""
    sizes = element_shape.items
    if sizes is None or sizes.ndim == 0:
        return None
    return tuple(size if isinstance(size, int) and size >= 0 else None for size in sizes)


def _blank(dtype: np.dtype, length: Tensor, shape: Shape) -> TensorList:
    if dtype in (RESOURCE, VARIANT):
        raise Unsupported(f"a list cannot hold {dtype_name(dtype)} elements")
    return TensorList(dtype, length, shape)


def _exact(elements: TensorList, importer: Importer) -> TensorList:
    """For the ops that, unlike stacking, also take elements of different shapes."""
    if elements.assumed_uniform:
        importer.findings.has_ragged_lists = True
        raise Restart
    return elements


def _require_index(importer: Importer, index: Tensor) -> None:
    """Not on the index's own path, by which loops recognize their counters. One that is too large fails anyway."""
    require_non_negative(importer, index, "a list's index")


def _shaped(x: Tensor, elements: TensorList, leading: int = 0) -> Tensor:
    declared = elements.declared
    if declared is None or x.known_shape is None or x.rank != leading + len(declared):
        return x
    known = all(size is None or isinstance(dim, int) for size, dim in zip(declared, x.shape[leading:]))
    return x if known else op.Identity(x).assume([None] * leading + list(declared))


@tf_rule("TensorListReserve")
def reserve(element_shape: Tensor, count: Tensor, *, element_dtype: np.dtype) -> TensorList:
    return _blank(element_dtype, count, _declared(element_shape))


@tf_rule("EmptyTensorList")
def empty(element_shape: Tensor, limit: Tensor, *, element_dtype: np.dtype) -> TensorList:
    return _blank(element_dtype, constant(0, np.int32), _declared(element_shape))


@tf_rule("TensorListFromTensor")
def from_tensor(x: Tensor, element_shape: Tensor) -> TensorList:
    return TensorList.of(x)


@tf_rule("TensorListLength")
def length(elements: TensorList) -> Tensor:
    return elements.size()


@tf_rule("TensorListElementShape")
def element_shape(elements: TensorList, *, shape_type: np.dtype) -> Tensor:
    if elements.declared is None:
        return constant(-1, shape_type)
    return constant([-1 if size is None else size for size in elements.declared], shape_type)


@tf_rule("TensorListGetItem")
def get_item(elements: TensorList, index: Tensor, element_shape: Tensor, *, importer: Importer) -> Tensor:
    elements = _exact(elements, importer).declaring(_declared(element_shape))
    _require_index(importer, index)
    return _shaped(elements.get(index), elements)


@tf_rule("TensorListSetItem")
def set_item(
    elements: TensorList, index: Tensor, item: Tensor, *, resize_if_index_out_of_bounds: bool, importer: Importer
) -> TensorList:
    _require_index(importer, index)
    return elements.set(index, item, grow=resize_if_index_out_of_bounds)


@tf_rule("TensorListPushBack")
def push_back(elements: TensorList, item: Tensor) -> TensorList:
    return elements.append(item)


@tf_rule("TensorListPopBack")
def pop_back(elements: TensorList, element_shape: Tensor, *, importer: Importer) -> tuple[TensorList, Tensor]:
    elements = _exact(elements, importer).declaring(_declared(element_shape))
    importer.require(elements.size() > 0, "an empty list has no last element")
    rest, last = elements.popped()
    return rest, _shaped(last, elements)


@tf_rule("TensorListResize")
def resize(elements: TensorList, size: Tensor) -> TensorList:
    whole = elements if elements.is_blank else elements.settled()
    return whole.resized(size)


@tf_rule("TensorListStack")
def stack(elements: TensorList, element_shape: Tensor, *, num_elements: int, importer: Importer) -> Tensor:
    if num_elements >= 0:
        require_equal(importer, elements.size(), num_elements, f"the list must have {num_elements} elements")
    elements = elements.declaring(_declared(element_shape))
    return _shaped(elements.gathered(), elements, leading=1)


@tf_rule("TensorListGather")
def gather(elements: TensorList, indices: Tensor, element_shape: Tensor, *, importer: Importer) -> Tensor:
    return _gather(elements.declaring(_declared(element_shape)), indices, importer)


def _gather(elements: TensorList, indices: Tensor, importer: Importer) -> Tensor:
    if is_whole_range(indices, elements.size()):
        return _shaped(elements.gathered(), elements, leading=1)
    _require_index(importer, indices)
    return _shaped(_exact(elements, importer).gathered(indices), elements, leading=1)


@tf_rule("TensorListScatter", "TensorListScatterV2")
def scatter(x: Tensor, indices: Tensor, element_shape: Tensor, count: Tensor | None = None) -> TensorList:
    size = constant(0, np.int32) if count is None else op.Max(count, 0)
    return _blank(x.dtype, size, _declared(element_shape)).scatter(non_negative(indices, "indices"), x, grow=True)


@tf_rule("TensorListScatterIntoExistingList")
def scatter_into(elements: TensorList, x: Tensor, indices: Tensor) -> TensorList:
    return elements.scatter(non_negative(indices, "indices"), x, grow=True)


@tf_rule("TensorListConcat", "TensorListConcatV2")
def concatenate(
    elements: TensorList, shape: Tensor | None = None, *_: Tensor, element_shape: Shape = None, importer: Importer
) -> tuple[Tensor, Tensor]:
    declared = element_shape if shape is None else _declared(shape)
    return _exact(elements, importer).declaring(declared).concatenated()


@tf_rule("TensorListSplit")
def split(x: Tensor, element_shape: Value, lengths: Tensor) -> TensorList:
    return TensorList.split(x, lengths)


# The gradient of a loop treats whole lists as numbers.


@tf_rule("ZerosLike", variant=True)
def zeros_like_list(elements: TensorList) -> TensorList:
    whole = elements if elements.is_blank else elements.settled()
    return whole if whole.stacked is None else replace(whole, stacked=zeros_like(whole.stacked))


@tf_rule("AddN", variant=True)
def add_lists(lists: Sequence[TensorList]) -> TensorList:
    written = [elements for elements in lists if not elements.is_blank]
    return reduce(TensorList.plus, written) if written else lists[0]


class TensorArray(Resource):
    def __init__(self, store: Store, name: str, grows: bool) -> None:
        super().__init__(store, name)
        self.grows = grows

    def get(self) -> TensorList:
        return expect(super().get(), TensorList)


@tf_rule("TensorArrayV3")
def array(
    size: Tensor, *, dtype: np.dtype, element_shape: Shape, dynamic_size: bool, importer: Importer
) -> tuple[TensorArray, Flow]:
    handle = TensorArray(importer.store, importer.node.name, dynamic_size)
    handle.set(_blank(dtype, size, element_shape))
    return handle, FLOW


@tf_rule("TensorArraySizeV3")
def array_size(handle: TensorArray, flow: Value) -> Tensor:
    return length(handle.get())


@tf_rule("TensorArrayReadV3")
def array_read(handle: TensorArray, index: Tensor, flow: Value, *, importer: Importer) -> Tensor:
    elements = _exact(handle.get(), importer)
    _require_index(importer, index)
    return _shaped(elements.get(index), elements)


@tf_rule("TensorArrayWriteV3")
def array_write(handle: TensorArray, index: Tensor, item: Tensor, flow: Value, *, importer: Importer) -> Flow:
    _require_index(importer, index)
    handle.set(handle.get().set(index, item, grow=handle.grows))
    return FLOW


@tf_rule("TensorArrayGatherV3")
def array_gather(
    handle: TensorArray, indices: Tensor, flow: Value, *, element_shape: Shape, importer: Importer
) -> Tensor:
    return _gather(handle.get().declaring(element_shape), indices, importer)


@tf_rule("TensorArrayScatterV3")
def array_scatter(handle: TensorArray, indices: Tensor, x: Tensor, flow: Value) -> Flow:
    handle.set(handle.get().scatter(non_negative(indices, "indices"), x, grow=handle.grows))
    return FLOW


@tf_rule("TensorArrayConcatV3")
def array_concat(handle: TensorArray, flow: Value, *, element_shape_except0: Shape, importer: Importer) -> Value:
    shape = None if element_shape_except0 is None else (None, *element_shape_except0)
    return concatenate(handle.get(), element_shape=shape, importer=importer)


@tf_rule("TensorArraySplitV3")
def array_split(handle: TensorArray, x: Tensor, lengths: Tensor, flow: Value) -> Flow:
    handle.set(TensorList.split(x, lengths))
    return FLOW


@tf_rule("TensorArrayCloseV3")
def array_close(handle: TensorArray) -> None:
    """Frees memory in TensorFlow, and changes no result."""
