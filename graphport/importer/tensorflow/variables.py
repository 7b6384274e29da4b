"""Variables, and the weights that they and large constants become."""

from __future__ import annotations

import numpy as np

from graphport.errors import InvalidModel
from graphport.importer.driver import expect
from graphport.importer.tensorflow.driver import Importer
from graphport.importer.tensorflow.values import Deferred, Resource, Store, Value
from graphport.ir import Array, Tensor, dims
from graphport.schemas.tensorflow.dtypes import dtype_name
from graphport.schemas.tensorflow.tensors import Shape


class Variable(Resource):
    def __init__(self, store: Store, name: str, dtype: np.dtype, shape: Shape) -> None:
        super().__init__(store, name)
        self.dtype = dtype
        self.shape = shape

    def get(self) -> Tensor:
        return expect(super().get(), Tensor)

    def set(self, value: Value) -> None:
        if isinstance(value, Saved):
            value.variable = self
        super().set(value)


class Saved(Deferred):
    """A tensor in the checkpoint. Most, such as an optimizer's, are never read."""

    def __init__(
        self, importer: Importer, key: str, part: str, dtype: np.dtype, variable: Variable | None = None
    ) -> None:
        """`part` is empty, or the whole shape and then a slice of it, as in "10 4 0,5:-"."""
        self.importer = importer
        self.key = key
        self.part = part
        self.dtype = dtype
        self.variable = variable  # the one that it is restored to

    def read(self) -> Value:
        return self.importer.once(self, self._weight)

    def array(self) -> Array:
        try:
            array = self.importer.once((Saved, self.key), self._load)
        except InvalidModel as error:  # a missing or damaged file spoils every variable, but is one problem
            first = error
            raise self.importer.once(Saved, lambda: first) from None
        if array.dtype != self.dtype:
            raise InvalidModel(
                f"the checkpoint's {self.key!r} is {dtype_name(array.dtype)}, not {dtype_name(self.dtype)}"
            )
        return array[self._slices(array.shape)] if self.part else array

    def _load(self) -> Array:
        bundle = self.importer.source.bundle
        if self.key not in bundle:
            raise InvalidModel(f"the checkpoint has no tensor {self.key!r}, so it belongs to another graph")
        return bundle[self.key]

    def _weight(self) -> Tensor:
        array = self.array()
        name = self.variable.name if self.variable else self.key
        declared = self.variable.shape if self.variable else None
        if declared and not dims.may_equal(declared, array.shape):
            raise InvalidModel(
                f"the variable {name!r} has the shape {dims.show(declared)}, but the checkpoint's {list(array.shape)}"
            )
        return self.importer.weight(name, array, self.importer.source.is_trainable(name, self.key))

    def _slices(self, shape: tuple[int, ...]) -> tuple[slice, ...]:
        *whole, extents = self.part.split(" ")
        slices = [_slice_of(extent) for extent in extents.split(":")]
        if whole != [str(size) for size in shape] or len(slices) != len(shape) or None in slices:
            raise InvalidModel(
                f"the slice {self.part!r} does not fit the checkpoint's {self.key!r} of shape {list(shape)}"
            )
        return tuple(filter(None, slices))


def _slice_of(extent: str) -> slice | None:
    """From "START,LENGTH", or "-" for a whole axis. None for anything else."""
    if extent == "-":
        return slice(None)
    start, _, length = extent.partition(",")
    if not start.isdecimal() or not length.isdecimal():
        return None
    return slice(int(start), int(start) + int(length))
