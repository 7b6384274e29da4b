"""Ragged tensors, sparse tensors and sets, against TensorFlow."""

import numpy as np
import pytest

from tests.tensorflow_import.oracle import load, run, tf
from tests.tensorflow_import.sweep import sweep

raw = tf.raw_ops


def values_of(dice, *shape, dtypes=("float32", "int64", "object", "bool")):
    dtype = dice.pick(*dtypes)
    return dice.strings("abé", 2, *shape) if dtype == "object" else dice.normal(*shape, dtype=dtype)


def ragged(dice):
    """The values, then the splits."""
    count, levels, dtype = dice.size(4), [], dice.pick("int32", "int64")
    for _ in range(dice.int(1, 2)):
        levels.append(np.cumsum([0, *dice.ints(0, 3, count)]).astype(dtype))
        count = levels[-1][-1]
    return values_of(dice, count, *dice.ints(1, 2, dice.int(0, 1))), *levels


def sparse(dice, shape=None, dtypes=("float32", "float64", "int32"), shuffled=False):
    shape = dice.ints(1, 4, dice.int(2, 3)) if shape is None else shape
    indices = np.argwhere(dice.rng.random(shape) < dice.pick(0, 0.3, 0.5, 0.5, 0.7, 1))
    indices = dice.rng.permutation(indices) if shuffled else indices
    return indices, values_of(dice, len(indices), dtypes=dtypes), np.array(shape)


def pair(dice, dtypes=("float32", "float64", "int32")):
    shape, dtypes = dice.ints(1, 4, dice.int(2, 3)), [dice.pick(*dtypes)]
    return *sparse(dice, shape, dtypes), *sparse(dice, shape, dtypes)


def parts(*results):
    return tf.nest.flatten(results, expand_composites=True)


@sweep()
def test_ragged_range(dice):
    dtype, count = dice.pick("int32", "int64", "float32", "float64"), dice.size(4)
    starts, limits, deltas = (dice.uniform(-9, 9, *dice.pick([], [count], [count]), dtype=dtype) for _ in range(3))
    return lambda a, b, c: raw.RaggedRange(starts=a, limits=b, deltas=c), starts, limits, np.array(deltas / 2, dtype)


@sweep()
def test_ragged_gather(dice):
    values, *levels = ragged(dice)
    indices = dice.uniform(0, len(levels[0]) - 1, *(dice.size(3) for _ in range(dice.int(0, 3))), dtype="int32")
    rank = len(levels) + indices.ndim - 1
    return (
        lambda indices, values, *levels: raw.RaggedGather(
            params_nested_splits=levels, params_dense_values=values, indices=indices, OUTPUT_RAGGED_RANK=rank
        ),
        indices,
        values,
        *levels,
    )


@sweep(2)
def test_ragged_conversions(dice):
    values, *levels = ragged(dice)
    shape = dice.pick(
        None, [dice.pick(None, dice.size(4)) for _ in range(len(levels) + 1)] + [None] * (values.ndim - 1)
    )
    by_ids = dice.flag()

    def convert(default, values, *levels):
        x = tf.RaggedTensor.from_nested_row_splits(values, levels, validate=False)
        if by_ids:
            counts = [tf.size(splits, splits.dtype) - 1 for splits in levels]
            x = tf.RaggedTensor.from_nested_value_rowids(values, x.nested_value_rowids(), counts, validate=False)
        return parts(x.to_tensor(default, shape=shape), x.to_sparse())

    return convert, values_of(dice, *dice.pick([], values.shape[1:]), dtypes=[values.dtype.name]), values, *levels


@sweep(2)
def test_rearranging(dice):
    indices, values, shape = sparse(dice, dtypes=("float32", "int64", "object", "bool"), shuffled=True)
    wanted, default = dice.pick([-1], [1, -1, shape[0]], shape[::-1]), values_of(dice, dtypes=[values.dtype.name])
    start, size = dice.ints(0, 2, len(shape)), dice.ints(1, 4, len(shape))

    def rearrange(default, *x):
        x = tf.SparseTensor(*x[:2], tf.ensure_shape(x[2], shape.shape))
        return parts(
            tf.sparse.to_dense(x, default, validate_indices=False),
            tf.sparse.reorder(x),
            tf.sparse.reshape(x, wanted),
            tf.sparse.slice(x, start, size),
            raw.SparseFillEmptyRows(
                indices=x.indices, values=x.values, dense_shape=x.dense_shape, default_value=default
            ),
        )

    return rearrange, default, indices, values, shape


@sweep()
def test_to_dense_from_a_vector(dice):
    indices = dice.pick(np.int32(2), np.int32([0, 3]))
    return (
        lambda i, x: raw.SparseToDense(sparse_indices=i, output_shape=[5], sparse_values=x, default_value=1.0),
        indices,
        np.float32(7),
    )


@sweep()
def test_concat_and_split(dice):
    axis, count = dice.int(-2, 1), dice.int(1, 3)

    def both(*xs):
        joined = tf.sparse.concat(axis, [tf.SparseTensor(*xs[:3]), tf.SparseTensor(*xs[3:])])
        return parts(joined, tf.sparse.split(joined, count, axis))

    return both, *pair(dice, ("float32", "object"))


@sweep()
def test_two_sparse_operands(dice):
    threshold = dice.pick(0, 1)

    def combine(*xs):
        a, b = tf.SparseTensor(*xs[:3]), tf.SparseTensor(*xs[3:])
        return parts(tf.sparse.add(a, b, threshold), tf.sparse.maximum(a, b), tf.sparse.minimum(a, b))

    return combine, *pair(dice)


@sweep()
def test_with_a_dense_operand(dice):
    indices, values, shape = sparse(dice, dice.ints(1, 4, 2), ("float32", "float64"), shuffled=True)
    flip_a, flip_b, dtype = dice.flag(), dice.flag(), values.dtype.name
    right = dice.normal(shape[int(not flip_a)], 3, dtype=dtype)
    factor = dice.normal(*dice.pick(shape, shape[1:], [shape[0], 1], [1]), dtype=dtype)

    def combine(dense, right, factor, *x):
        x = tf.SparseTensor(*x)
        product = tf.sparse.sparse_dense_matmul(x, right, flip_a, flip_b)
        return tf.sparse.add(x, dense), product, (x * factor).values, (x / factor).values

    return combine, dice.normal(*shape, dtype=dtype), right.T if flip_b else right, factor, indices, values, shape


@sweep(2, shapes=("static", [[None, 3], [None], [3]]))
def test_reductions(dice):
    axes, keep = dice.rng.permutation([0, -1, 1])[: dice.int(1, 3)].tolist(), dice.flag()

    def reduce(*x):
        x = tf.SparseTensor(*x)
        reductions = [
            f(x, axes, keep, kind) for f in (tf.sparse.reduce_sum, tf.sparse.reduce_max) for kind in (False, True)
        ]
        return parts(reductions, tf.sparse.softmax(x))

    return reduce, *sparse(dice, dice.ints(1, 4, 3), ("float32", "float64"), shuffled=True)


@sweep(2)
def test_sets(dice):
    operation, arrays = (
        dice.pick("a-b", "b-a", "intersection", "union"),
        pair(dice, ("int32", "int64", "uint8", "object")),
    )
    dense = [values_of(dice, *arrays[2][:-1], dice.size(5), dtypes=[arrays[1].dtype.name]) for _ in range(2)]

    def combine(x, y, *xs):
        a, b = (dict(zip((f"set{k}_indices", f"set{k}_values", f"set{k}_shape"), xs[3 * k - 3 :])) for k in (1, 2))
        return [
            raw.DenseToDenseSetOperation(set1=x, set2=y, set_operation=operation),
            raw.DenseToSparseSetOperation(set1=x, **b, set_operation=operation),
            raw.SparseToSparseSetOperation(**a, **b, set_operation=operation),
            tf.sets.size(tf.SparseTensor(*xs[:2], tf.ensure_shape(xs[2], arrays[2].shape))),
        ]

    return combine, *dense, *arrays


@pytest.mark.parametrize("count", [0, 1, 5, 70])
def test_boosted_trees_buckets(count):
    """TensorFlow no longer has the kernel, so NumPy's search stands for its `lower_bound`."""
    limits = np.arange(count, dtype=np.float32)
    x = np.array([-np.inf, -1, 0, 0.5, 1, 3, 4, 68.5, 69, 1000], np.float32)
    graph = load(lambda x: tf.raw_ops.BoostedTreesBucketize(float_values=[x], bucket_boundaries=[limits]), x)
    for (got,) in run(graph, {"x0:0": x}):
        np.testing.assert_array_equal(got, np.minimum(np.searchsorted(limits, x), max(count - 1, 0)))
