"""Sparse tensors, which come as three inputs: indices, values and a dense shape."""

import typing
from collections.abc import Sequence

import numpy as np

from graphport.errors import InvalidModel
from graphport.importer.tensorflow.registry import Static, tf_rule
from graphport.ir import Tensor, full, op, vector, zero
from graphport.maths import sparse
from graphport.maths.axes import index, ranked
from graphport.maths.complex import adjoint, conj
from graphport.maths.sparse import Sparse


@tf_rule("SparseToDense")
def to_dense(indices: Tensor, shape: Tensor, values: Tensor, default: Tensor) -> Tensor:
    indices = index(indices).reshape(-1, shape.size())  # those of a vector may come without their last axis
    return sparse.to_dense(Sparse(indices, values, shape), default)


@tf_rule("SparseTensorDenseAdd")
def dense_add(indices: Tensor, values: Tensor, shape: Tensor, x: Tensor) -> Tensor:
    return sparse.add_to_dense(Sparse(indices, values, shape), x)


@tf_rule("SparseTensorDenseMatMul")
def dense_matmul(
    indices: Tensor, values: Tensor, shape: Tensor, x: Tensor, *, adjoint_a: bool, adjoint_b: bool
) -> Tensor:
    x = ranked(x, 2)
    if adjoint_b:
        x = adjoint(x)
    if adjoint_a:
        values = conj(values)
    return sparse.matmul(Sparse(indices, values, shape), x, transpose_a=adjoint_a)


@tf_rule("SparseDenseCwiseAdd", "SparseDenseCwiseMul", "SparseDenseCwiseDiv")
def with_dense(indices: Tensor, values: Tensor, shape: Tensor, x: Tensor, *, op_name: str) -> Tensor:
    arithmetic = getattr(op, op_name.removeprefix("SparseDenseCwise"))
    return arithmetic(values, sparse.values_at(x, indices))


@tf_rule("SparseReshape")
def reshape(indices: Tensor, shape: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    return sparse.reshape(indices, shape, wanted)


@tf_rule("SparseReorder")
def reorder(indices: Tensor, values: Tensor, shape: Tensor) -> Sequence[Tensor]:
    return sparse.reorder(Sparse(indices, values, shape))[:2]


@tf_rule("SparseFillEmptyRows")
def fill_empty_rows(indices: Tensor, values: Tensor, shape: Tensor, default: Tensor) -> sparse.Filled:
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
    return sparse.add(Sparse(*operands[:3]), Sparse(*operands[3:6]), threshold=operands[6])


@tf_rule("SparseSparseMaximum", "SparseSparseMinimum")
def extreme(*operands: Tensor, op_name: str) -> Sequence[Tensor]:
    function = op.Max if op_name.endswith("Maximum") else op.Min
    return sparse.combine(Sparse(*operands[:3]), Sparse(*operands[3:]), function)[:2]


@tf_rule("SparseReduceSum", "SparseReduceMax", "SparseReduceSumSparse", "SparseReduceMaxSparse")
def reduce(
    indices: Tensor, values: Tensor, shape: Tensor, axes: Static[list[int]], *, keep_dims: bool, op_name: str
) -> Tensor | Sparse:
    reduced = sparse.reduce(Sparse(indices, values, shape), "sum" if "Sum" in op_name else "max", axes, keep_dims)
    return reduced if op_name.endswith("Sparse") else sparse.to_dense(reduced, zero(values.dtype))


@tf_rule("SparseSoftmax")
def softmax(indices: Tensor, values: Tensor, shape: Tensor) -> Tensor:
    return sparse.softmax(Sparse(indices, values, shape)).values


@tf_rule("DenseToDenseSetOperation")
def dense_sets(a: Tensor, b: Tensor, *, set_operation: str) -> Sparse:
    return sparse_sets(*Sparse.of_dense(a), *Sparse.of_dense(b), set_operation=set_operation)


@tf_rule("DenseToSparseSetOperation")
def mixed_sets(a: Tensor, *b: Tensor, set_operation: str) -> Sparse:
    return sparse_sets(*Sparse.of_dense(a), *b, set_operation=set_operation)


@tf_rule("SparseToSparseSetOperation")
def sparse_sets(*operands: Tensor, set_operation: str) -> Sparse:
    operations = typing.get_args(sparse.SetOperation)
    for operation in operations:
        if operation == set_operation.lower():
            return sparse.set_operation(Sparse(*operands[:3]), Sparse(*operands[3:]), operation)
    raise InvalidModel(f"its set_operation is {set_operation!r}, not one of {', '.join(operations)}")


@tf_rule("SetSize")
def set_size(indices: Tensor, values: Tensor, shape: Tensor) -> Tensor:
    return sparse.set_sizes(Sparse(indices, values, shape)).astype(np.int32)
