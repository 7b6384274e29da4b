"""What an op demands of its operands."""

from __future__ import annotations

import numpy as np

from graphport.errors import InvalidInput
from graphport.ir import Shape, Tensor, dims, values
from graphport.maths.axes import is_known
from graphport.maths.checks import checked


def require_one_dtype(**tensors: Tensor) -> None:
    if len({tensor.dtype for tensor in tensors.values()}) > 1:
        found = ", ".join(f"{name} is {tensor.dtype}" for name, tensor in tensors.items())
        raise InvalidInput(f"the inputs must share a dtype, but {found}")


def require_floats(**tensors: Tensor | None) -> None:
    """None is an optional input that is left out."""
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    require_one_dtype(**given)
    for name, tensor in given.items():
        if not values.is_float(tensor.dtype):
            raise InvalidInput(f"{name} must hold floats, not {values.dtype_name(tensor.dtype)}")


def require_shape(name: str, tensor: Tensor, shape: Shape) -> None:
    if not dims.may_equal(tensor.shape, shape):
        raise InvalidInput(f"{name} must have the shape {dims.show(shape)}, not {dims.show(tensor.shape)}")


def checked_sizes(x: Tensor, found: Tensor, expected: Tensor, cause: str) -> Tensor:
    """`x`, but the model fails unless two vectors of sizes are equal. Most of the IR's ops would broadcast a 1."""
    if is_known(found) and is_known(expected) and np.array_equal(found.items, expected.items):  # type: ignore[arg-type]
        return x
    return checked(x, found.eq(expected), cause)
