"""Gathers, scatters and the other ops that take indices."""

from collections.abc import Sequence

import numpy as np

from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, arange, op, where, zeros
from graphport.ir.values import is_float
from graphport.maths import indexing
from graphport.maths.axes import along, index
from graphport.maths.checks import checked, in_range, non_negative
from graphport.maths.indexing import Combination

# By the end of an op's name
COMBINATIONS: dict[str, Combination] = {
    "Update": "update",
    "Add": "add",
    "Sub": "sub",
    "Mul": "mul",
    "Max": "max",
    "Min": "min",
}


@tf_rule("Gather")
def gather(x: Tensor, indices: Tensor) -> Tensor:
    return indexing.gather(x, non_negative(indices, "indices"))


@tf_rule("GatherV2")
def gather_v2(x: Tensor, indices: Tensor, axis: Tensor, *, batch_dims: int) -> list[Tensor]:
    indices = non_negative(indices, "indices")
    return along(axis, x, lambda axis: indexing.gather(x, indices, axis, batch_dims))


@tf_rule("GatherNd")
def gather_nd(x: Tensor, indices: Tensor, *, bad_indices_policy: str) -> Tensor:
    if bad_indices_policy == "IGNORE":
        return indexing.gather_nd_or_zero(x, indices)
    return indexing.gather_nd(x, non_negative(indices, "indices"))


@tf_rule(*(f"TensorScatter{how}" for how in COMBINATIONS if how != "Mul"))
def tensor_scatter(x: Tensor, indices: Tensor, updates: Tensor, *, op_name: str, bad_indices_policy: str) -> Tensor:
    how = COMBINATIONS[op_name.removeprefix("TensorScatter")]
    return scatter_with_policy(x, indices, updates, how, bad_indices_policy)


@tf_rule("ScatterNd")
def scatter_nd(indices: Tensor, updates: Tensor, shape: Tensor, *, bad_indices_policy: str) -> Tensor:
    return scatter_with_policy(zeros(shape, updates.dtype), indices, updates, "add", bad_indices_policy)


@tf_rule("ScatterNdNonAliasingAdd")
def scatter_nd_add(x: Tensor, indices: Tensor, updates: Tensor, *, bad_indices_policy: str) -> Tensor:
    return scatter_with_policy(x, indices, updates, "add", bad_indices_policy)


def scatter_with_policy(x: Tensor, indices: Tensor, updates: Tensor, how: Combination, policy: str) -> Tensor:
    if len(indices.known_shape or ()) == 1:  # each element is then an index of its own
        indices = indices[:, None]
    updates = without_nan(updates, how)
    if policy == "IGNORE":
        return indexing.scatter_nd_inside(x, indices, updates, how)
    return indexing.scatter_nd(x, non_negative(indices, "indices"), updates, how)


def without_nan(updates: Tensor, how: Combination) -> Tensor:
    """A scatter to the maximum or minimum keeps the old value if either is NaN."""
    if how not in ("max", "min") or not is_float(updates.dtype):
        return updates
    return where(op.IsNaN(updates), -np.inf if how == "max" else np.inf, updates)


@tf_rule("InplaceUpdate", "InplaceAdd", "InplaceSub")
def inplace(x: Tensor, rows: Tensor, updates: Tensor, *, op_name: str) -> Tensor:
    """These alone wrap any index into range."""
    rows = index(rows) % x.dim(0)
    return indexing.scatter_nd(x, rows[:, None], updates, COMBINATIONS[op_name.removeprefix("Inplace")])


@tf_rule("OneHot")
def one_hot(indices: Tensor, depth: Tensor, on: Tensor, off: Tensor, *, axis: int) -> Tensor:
    depth = non_negative(depth, "the depth")
    return indexing.one_hot(indices, depth, on, off, axis)


@tf_rule("Where")
def where_true(x: Tensor) -> Tensor:
    return indexing.argwhere(x)


@tf_rule("InvertPermutation")
def invert_permutation(x: Tensor) -> Tensor:
    inverse = indexing.invert_permutation(non_negative(x, "indices"))
    return checked(inverse, index(inverse[x]).eq(arange(x.size())), "each index must occur once")


@tf_rule("UnravelIndex")
def unravel_index(indices: Tensor, sizes: Tensor) -> Tensor:
    indices = checked(indices, indices < sizes.prod(), "indices must be in range")
    return indexing.unravel_index(indices, checked(sizes, sizes > 0, "sizes must be positive"))


@tf_rule("DynamicPartition")
def dynamic_partition(x: Tensor, partitions: Tensor, *, num_partitions: int) -> list[Tensor]:
    return indexing.partition(x, in_range(partitions, num_partitions, "partitions"), num_partitions)


@tf_rule("DynamicStitch", "ParallelDynamicStitch")
def dynamic_stitch(indices: Sequence[Tensor], data: Sequence[Tensor]) -> Tensor:
    return indexing.stitch([non_negative(part, "indices") for part in indices], data)
