"""Sparse tensors, which come as three inputs: indices, values and a dense shape."""

import typing
from collections.abc import Sequence

import numpy as np

from graphport.errors import InvalidModel
from graphport.importer.tensorflow.registry import Static, tf_rule
from graphport.ir import Tensor, full, op, vector, zero
from graphport.maths import sparse
from graphport.maths.axes import index, ranked
from graphport.maths.checks import checked, in_range
from graphport.maths.complex import adjoint, conj
from graphport.maths.sparse import Sparse


@tf_rule("SparseToDense")
def to_dense(indices: Tensor, shape: Tensor, values: Tensor, default: Tensor, *, validate_indices: bool) -> Tensor:
    indices = index(indices).reshape(-1, shape.size())  # those of a vector may come without their last axis
    return sparse.to_dense(_validated(indices, values, shape, validate_indices), default)


def _validated(indices: Tensor, values: Tensor, shape: Tensor, must_be_ordered: bool = False) -> Sparse:
    indices = in_range(indices, shape, "sparse indices")
    if must_be_ordered:
        cells = sparse.ravel(indices, shape)
        indices = checked(indices, cells[1:] > cells[:-1], "sparse indices must be in order, and must not repeat")
    return Sparse(indices, values, shape)


@tf_rule("SparseTensorDenseAdd")
def dense_add(indices: Tensor, values: Tensor, shape: Tensor, x: Tensor) -> Tensor:
    return sparse.add_to_dense(
        _validated(indices, values, shape), checked(x, index(shape).eq(x.dims()), "the shapes must be equal")
    )


@tf_rule("SparseTensorDenseMatMul")
def dense_matmul(
    indices: Tensor, values: Tensor, shape: Tensor, x: Tensor, *, adjoint_a: bool, adjoint_b: bool
) -> Tensor:
    x = ranked(x, 2)
    if adjoint_b:
        x = adjoint(x)
    if adjoint_a:
        values = conj(values)
    x = checked(x, shape[0 if adjoint_a else 1].eq(x.dim(0)), "the inner sizes must be equal")
    return sparse.matmul(_validated(indices, values, shape), x, transpose_a=adjoint_a)


@tf_rule("SparseDenseCwiseAdd", "SparseDenseCwiseMul", "SparseDenseCwiseDiv")
def with_dense(indices: Tensor, values: Tensor, shape: Tensor, x: Tensor, *, op_name: str) -> Tensor:
    arithmetic = getattr(op, op_name.removeprefix("SparseDenseCwise"))
    return arithmetic(values, sparse.values_at(x, in_range(indices, shape, "sparse indices")))


@tf_rule("SparseReshape")
def reshape(indices: Tensor, shape: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    indices, wanted = sparse.reshape(indices, shape, wanted)
    return checked(indices, wanted.prod().eq(shape.prod()), "the new shape must hold the tensor's elements"), wanted


@tf_rule("SparseReorder")
def reorder(indices: Tensor, values: Tensor, shape: Tensor) -> Sequence[Tensor]:
    return sparse.reorder(Sparse(indices, values, shape))[:2]


@tf_rule("SparseFillEmptyRows")
def fill_empty_rows(indices: Tensor, values: Tensor, shape: Tensor, default: Tensor) -> sparse.Filled:
    indices = checked(indices, ranked(indices, 2)[:, 0] >= 0, "sparse indices must not be negative")
    return sparse.fill_empty_rows(Sparse(indices, values, shape), default)


@tf_rule("RaggedFillEmptyRows")
def fill_empty_ragged_rows(ids: Tensor, values: Tensor, count: Tensor, default: Tensor) -> sparse.Filled:
    filled = fill_empty_rows(ids[:, None], values, vector(count), default)
    return filled._replace(indices=filled.indices[:, 0])


@tf_rule("SparseFillEmptyRowsGrad", "RaggedFillEmptyRowsGrad")
def fill_empty_rows_grad(places: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the values, and of the default."""
    return g[places], op.ScatterElements(g, places, full(places.dims(), 0, g.dtype)).sum()


@tf_rule("SparseConcat")
def concatenate(
    indices: Sequence[Tensor], values: Sequence[Tensor], shapes: Sequence[Tensor], *, concat_dim: int
) -> Sparse:
    return sparse.concatenate(list(map(Sparse, indices, values, shapes)), concat_dim)


@tf_rule("SparseSlice")
def cut(indices: Tensor, values: Tensor, shape: Tensor, start: Tensor, size: Tensor) -> Sparse:
    return sparse.cut(Sparse(indices, values, shape), start, size)


@tf_rule("SparseSplit")
def split(
    axis: Tensor, indices: Tensor, values: Tensor, shape: Tensor, *, num_split: int, wanted: frozenset[int]
) -> list[Tensor | None]:
    """The indices of every part come first, then all values, then all shapes."""
    outputs: list[Tensor | None] = [None] * (3 * num_split)
    for number in sorted({output % num_split for output in wanted}):
        outputs[number::num_split] = sparse.share(Sparse(indices, values, shape), axis, number, num_split)
    return outputs


@tf_rule("SparseAdd")
def add(*operands: Tensor) -> Sparse:
    *parts, threshold = operands
    return sparse.add(Sparse(*parts[:3]), Sparse(*parts[3:]), threshold=threshold)


@tf_rule("SparseSparseMaximum", "SparseSparseMinimum")
def extreme(*operands: Tensor, op_name: str) -> Sequence[Tensor]:
    function = op.Max if op_name.endswith("Maximum") else op.Min
    return sparse.combine(Sparse(*operands[:3]), Sparse(*operands[3:]), function)[:2]


@tf_rule("SparseReduceSum", "SparseReduceMax", "SparseReduceSumSparse", "SparseReduceMaxSparse")
def reduce(
    indices: Tensor, values: Tensor, shape: Tensor, axes: Static[list[int]], *, keep_dims: bool, op_name: str
) -> Tensor | Sparse:
    reduced = sparse.reduce(_validated(indices, values, shape), "sum" if "Sum" in op_name else "max", axes, keep_dims)
    return reduced if op_name.endswith("Sparse") else sparse.to_dense(reduced, zero(values.dtype))


@tf_rule("SparseSoftmax")
def softmax(indices: Tensor, values: Tensor, shape: Tensor) -> Tensor:
    return sparse.softmax(Sparse(indices, values, shape)).values


@tf_rule("DenseToDenseSetOperation", ignores=["validate_indices"])
def dense_sets(a: Tensor, b: Tensor, *, set_operation: str) -> Sparse:
    return _combine_sets(Sparse.of_dense(a), Sparse.of_dense(b), set_operation)


@tf_rule("DenseToSparseSetOperation")
def mixed_sets(
    a: Tensor, indices: Tensor, values: Tensor, shape: Tensor, *, set_operation: str, validate_indices: bool
) -> Sparse:
    return _combine_sets(Sparse.of_dense(a), _validated(indices, values, shape, validate_indices), set_operation)


@tf_rule("SparseToSparseSetOperation")
def sparse_sets(*operands: Tensor, set_operation: str, validate_indices: bool) -> Sparse:
    a_indices, a_values, a_shape, b_indices, b_values, b_shape = operands
    a = _validated(a_indices, a_values, a_shape, validate_indices)
    b = _validated(b_indices, b_values, b_shape, validate_indices)
    return _combine_sets(a, b, set_operation)


def _combine_sets(a: Sparse, b: Sparse, name: str) -> Sparse:
    values = checked(a.values, a.shape[:-1].eq(b.shape[:-1]), "both must have the same number of sets")
    operations = typing.get_args(sparse.SetOperation)
    for operation in operations:
        if operation == name.lower():
            return sparse.set_operation(a._replace(values=values), b, operation)
    raise InvalidModel(f"its set_operation is {name!r}, not one of {', '.join(operations)}")


@tf_rule("SetSize")
def set_size(indices: Tensor, values: Tensor, shape: Tensor, *, validate_indices: bool) -> Tensor:
    return sparse.set_sizes(_validated(indices, values, shape, validate_indices)).astype(np.int32)
