"""The ops that only check, and the checks that the other rules share."""

from collections.abc import Mapping

import numpy as np

from graphport.errors import InvalidModel
from graphport.importer.tensorflow.driver import STRUCTURES, Importer
from graphport.importer.tensorflow.program import Node
from graphport.importer.tensorflow.registry import tf_rule
from graphport.importer.tensorflow.values import Value, resolved
from graphport.ir import Tensor, dims, op, rank_of, vector
from graphport.maths.axes import Size, index
from graphport.maths.signs import is_never_negative
from graphport.schemas.tensorflow.tensors import Shape


@STRUCTURES.on("Assert")
def assertion(importer: Importer, node: Node, inputs: Mapping[int, Value], wanted: frozenset[int]) -> dict[int, Value]:
    condition = resolved(inputs.get(0))
    if not isinstance(condition, Tensor) or condition.dtype != np.bool_:
        raise InvalidModel("its condition must be a boolean tensor")
    importer.require(condition, node.cause)
    return {}


@tf_rule("CheckNumerics", "CheckNumericsV2")
def check_numerics(x: Tensor, *, message: str, importer: Importer) -> Tensor:
    importer.require(abs(x) < np.inf, f"{message}: the tensor holds NaN or infinity".removeprefix(": "))
    return x


@tf_rule("EnsureShape")
def ensure_shape(x: Value, *, shape: Shape, importer: Importer) -> Value:
    x = resolved(x)
    if not isinstance(x, Tensor) or shape is None:
        return x
    cause = f"the tensor must have the shape {dims.show(shape)}"
    known = x.known_shape
    if known is None:
        importer.require(rank_of(x).eq(len(shape)), cause)
    elif not dims.may_equal(known, shape):
        raise InvalidModel(f"its input has the shape {dims.show(known)}, not {dims.show(shape)}")
    elif all(size in (None, dim) for size, dim in zip(shape, known)):
        return x
    for axis, size in enumerate(shape):
        if size is not None:
            require_equal(importer, x.dims()[axis], size, cause)
    return op.Identity(x).assume(shape)  # a tensor of its own: the promise may hold only in this branch


def require_non_negative(importer: Importer, x: Size, what: str) -> None:
    if not is_never_negative(index(x)):
        importer.require(index(x) >= 0, f"{what} must not be negative")


def require_equal(importer: Importer, a: Size, b: Size, cause: str) -> None:
    """For sizes, or vectors of them. Equal names prove it."""
    if not _are_same(vector(a), vector(b)):
        importer.require(index(a).eq(index(b)), cause)


def require_at_most(importer: Importer, a: Size, b: Size, cause: str) -> None:
    a = index(a)
    b = index(b)
    is_trivial = a.const is not None and (a.const <= 0).all() and is_never_negative(b)
    if not is_trivial and not _are_same(vector(a), vector(b)):
        importer.require(a <= b, cause)


def _are_same(a: Tensor, b: Tensor) -> bool:
    if a.items is None or b.items is None:
        return False
    return None not in a.items.tolist() and a.items.tolist() == b.items.tolist()
