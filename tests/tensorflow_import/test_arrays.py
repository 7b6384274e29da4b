"""Shapes, slices, gathers, scatters, segments and sorting, against TensorFlow."""

import numpy as np
import pytest

import graphport as gp
from tests.tensorflow_import.operands import ANY, FLOATS, REALS, axis_of, case, indices, raw, shape_of, tensor
from tests.tensorflow_import.oracle import check, load, load_graph_def, tf
from tests.tensorflow_import.sweep import sweep, with_gradients

NUMBERS = (*REALS, "bool")


def op_types(graph):
    return [node.op_type for node in graph.nodes() if node.op_type not in ("Constant", "Identity")]


def test_a_reshape_that_keeps_the_batch_is_one_op():
    graph = load(lambda x: tf.reshape(x, [tf.shape(x)[0], -1, 2]), np.zeros((2, 3, 4)), shapes=[[None, 3, 4]])
    assert op_types(graph) == ["Reshape"]
    assert graph.outputs[0].shape[1:] == (6, 2)


def test_padding_one_axis_keeps_the_others_known():
    def function(x):
        return tf.pad(x, [[0, 0], [0, 9 - tf.shape(x)[1]], [1, 0]])

    graph = check(function, np.ones((2, 3, 4)), shapes=[[[2, None, 4]]])
    assert graph.outputs[0].shape[0] == 2


def test_tensors_of_unknown_rank():
    def function(x):
        y = tf.expand_dims(x[..., None, 1:], -1)[0][: tf.size(x) // 12] * 2
        return tf.reshape(tf.concat([tf.reduce_max(y, -2), tf.reduce_mean(y, [-2])], -1), [-1])

    check(function, np.arange(24.0).reshape(2, 3, 4), shapes=[[None]], export=False)


def test_an_impossible_split_is_refused():
    def function(x):
        return tf.split(x, 2)

    with pytest.raises(gp.InvalidModel, match="3 cannot be split into 2"):
        traced = tf.function(function).get_concrete_function(tf.TensorSpec([None], name="x"))
        load_graph_def(traced.graph.as_graph_def(), ["x:0[3]"], [traced.outputs[0].name])


@sweep(quick=2)
def test_reshape(dice):
    x = tensor(dice, shape_of(dice))
    target = [*map(int, dice.rng.permutation(x.shape)), *[1] * dice.int(0, 1)]
    if target and dice.flag():
        target[dice.int(0, len(target) - 1)] = -1
    if x.ndim and dice.flag():
        return case(dice, lambda x: tf.reshape(x, [tf.shape(x)[0], -1]), x)
    return case(dice, raw("Reshape"), x, shape=target)


@sweep(quick=2)
def test_axes(dice):
    x = tensor(dice, shape_of(dice))

    def function(x, axis, perm):
        sizes = [tf.shape(x, "int64"), tf.size(x), tf.rank(x), *tf.shape_n([x, x]), raw("ZerosLike")(x)]
        return [*sizes, tf.expand_dims(x, axis), tf.squeeze(x[None, ..., None], [0, -1]), tf.transpose(x, perm)]

    return case(dice, function, x, axis=axis_of(dice, x.ndim + 1), perm=dice.rng.permutation(x.ndim).tolist())


@sweep(quick=2)
def test_joining_and_splitting(dice):
    x = tensor(dice, shape_of(dice, 1))
    fixed = axis_of(dice, x.ndim)
    size = x.shape[fixed]

    def function(x, axis, sizes):
        twice = tf.concat([x, x], axis)
        parts = [
            *tf.split(twice, 2, axis),
            *raw("SplitV", num_split=3)(twice, sizes, axis),
            *tf.unstack(x, size, fixed),
        ]
        return [twice, *parts, tf.stack([x, x], fixed), *raw("ConcatOffset")(axis, [tf.shape(x), tf.shape(twice)])]

    return case(dice, function, x, axis=fixed, sizes=dice.pick([size, -1, 0], [0, size, size], [-1, size // 2, size]))


@sweep(quick=2)
def test_repeating(dice):
    x = tensor(dice, shape_of(dice, 0, 3, 2))
    shape = [dice.size(2), *(dice.size(3) if size == 1 else size for size in x.shape)]

    def function(x, times, shape, value):
        gradients = raw("BroadcastGradientArgs")(tf.shape(x), shape) + raw("BroadcastGradientArgs")(shape, shape)
        together = tf.broadcast_dynamic_shape(tf.shape(x), shape)
        return [tf.tile(x, times), tf.broadcast_to(x, shape), tf.fill(shape, value), together, *gradients]

    return case(dice, function, x, times=dice.ints(0, 2, x.ndim), shape=shape, value=tensor(dice, [], x.dtype.name))


@sweep(quick=2)
def test_ranges(dice):
    dtype = dice.pick("float32", "float64", "int32", "int64")
    start, limit, delta = tensor(dice, [3], dtype)

    def function(start, limit, delta, count):
        spaced = raw("LinSpace")(tf.cast(start, "float32"), tf.cast(limit, "float32"), count)
        return raw("Range")(start, limit, delta), spaced

    return case(dice, function, start=start, limit=limit, delta=delta, count=dice.int(1, 5))


def strided(dice, rank):
    count = dice.int(0, rank + 1)
    masks = {f"{kind}_mask": dice.int(0, 31) & dice.int(0, 31) for kind in ("begin", "end", "new_axis", "shrink_axis")}
    masks["ellipsis_mask"] = dice.pick(0, 1 << dice.int(0, count))
    ends = [dice.pick(end, end, end, 2**31 - 1) for end in dice.ints(-6, 6, count)]
    return masks, {"begin": dice.ints(-6, 4, count), "end": ends, "strides": [dice.pick(1, 1, 2, -1, -3) for _ in ends]}


@sweep(quick=8)
def test_strided_slice(dice):
    x = tensor(dice, shape_of(dice, 0, 4, 5))
    masks, bounds = strided(dice, x.ndim)
    return case(dice, raw("StridedSlice", **masks), x, **bounds)


@sweep(quick=2)
def test_strided_gradient_and_update(dice):
    x = tensor(dice, shape_of(dice, 1, 3, 5), FLOATS)
    masks, bounds = strided(dice, x.ndim)

    def function(x, **bounds):
        y, gradient = with_gradients(lambda x: raw("StridedSlice", **masks)(x, **bounds))(x)
        return gradient, raw("TensorStridedSliceUpdate", **masks)(x, **bounds, value=y + 1)

    return case(dice, function, x, **bounds)


@sweep(quick=2)
def test_slice(dice):
    x = tensor(dice, shape_of(dice))
    begin = [dice.int(0, size) for size in x.shape]
    size = [dice.int(-1, size - start) for size, start in zip(x.shape, begin)]
    return case(dice, raw("Slice"), x, begin=begin, size=size)


@sweep(quick=2)
def test_pad(dice):
    x, mode = tensor(dice, shape_of(dice, 0, 3)), dice.pick("CONSTANT", "REFLECT", "SYMMETRIC")
    paddings = indices(dice, 0, dice.int(1, 4), [x.ndim, 2])
    if mode == "CONSTANT":
        return case(dice, raw("PadV2"), x, paddings=paddings, constant_values=tensor(dice, [], x.dtype.name))
    mirror = with_gradients(raw("MirrorPad", mode=mode))
    return case(dice, lambda x, paddings: mirror(x, paddings), x, paddings=paddings)


@sweep(quick=2)
def test_reverse_and_roll(dice):
    x = tensor(dice, shape_of(dice, 1))
    flags = tensor(dice, [x.ndim], "bool")

    def function(x, flipped, flags, shifts, axes):
        return tf.reverse(x, flipped), raw("Reverse")(x, flags), tf.roll(x, shifts, axes)

    flipped = [int(axis) - dice.pick(0, x.ndim) for axis in np.flatnonzero(flags)]
    axes = [axis_of(dice, x.ndim) for _ in range(dice.int(1, 2))]
    return case(dice, function, x, flipped=flipped, flags=flags, shifts=dice.ints(-7, 7, len(axes)), axes=axes)


@sweep(quick=2)
def test_reverse_sequence(dice):
    x = tensor(dice, shape_of(dice, 2))
    time, batch = map(int, dice.rng.permutation(x.ndim)[:2])
    lengths = indices(dice, 0, x.shape[time] + 1, x.shape[batch])
    return case(dice, raw("ReverseSequence", seq_dim=time, batch_dim=batch), x, lengths)


@sweep(quick=2)
def test_depth_blocks(dice):
    block = dice.int(2, 3)
    x = tensor(dice, [dice.size(2), block * dice.int(1, 2), block * dice.int(1, 2), block * block * dice.int(1, 2)])
    return case(dice, lambda x: [tf.nn.space_to_depth(x, block), tf.nn.depth_to_space(x, block)], x)


@sweep(quick=2)
def test_batch_blocks(dice):
    blocks = dice.ints(1, 3, dice.int(1, 3))
    paddings = indices(dice, 0, 2, [len(blocks), 2])
    spatial = [block * dice.int(2, 3) - sum(pair) for block, pair in zip(blocks, paddings)]

    def function(x, blocks, paddings):
        y = tf.space_to_batch_nd(x, blocks, paddings)
        return y, tf.batch_to_space(y, blocks, paddings[:, ::-1])

    x = tensor(dice, [dice.size(2), *spatial, *shape_of(dice, 0, 2, 2)], REALS)
    return case(dice, function, x, blocks=blocks, paddings=paddings)


@sweep(quick=3)
def test_gather(dice):
    x = tensor(dice, shape_of(dice, 1))
    axis = axis_of(dice, x.ndim)
    batch = dice.int(0, axis % x.ndim)
    at = indices(dice, 0, x.shape[axis], [*x.shape[:batch], *shape_of(dice, 0, 2)])
    batch -= at.ndim * (batch < at.ndim and dice.flag())
    return case(dice, raw("GatherV2", batch_dims=batch), x, at, axis=axis)


def coordinates(dice, shape, least, slack=0):
    depth, outer = dice.int(least, len(shape)), shape_of(dice, 1, 2, 3)
    return (dice.rng.random([*outer, depth]) * (np.array(shape[:depth]) + slack)).astype(dice.pick("int32", "int64"))


@sweep(quick=2)
def test_gather_nd(dice):
    x, policy = tensor(dice, shape_of(dice, 1)), dice.pick("", "", "IGNORE")
    return case(
        dice, raw("GatherNd", bad_indices_policy=policy), x, indices=coordinates(dice, x.shape, 0, bool(policy))
    )


@sweep(quick=3)
def test_scatter(dice):
    x, policy = tensor(dice, shape_of(dice, 1, 3)), dice.pick("", "", "IGNORE")
    at, how = coordinates(dice, x.shape, 1, bool(policy)), dice.pick("Update", "Add", "Sub", "Max", "Min", "Nd")
    if how == "Update":  # which of two equal indices wins is not defined
        at = np.unique(at.reshape(-1, at.shape[-1]), axis=0)
    updates = tensor(dice, at.shape[:-1] + x.shape[at.shape[-1] :], x.dtype.name)
    if how == "Nd":
        scatter = raw("ScatterNd", bad_indices_policy=policy)
        return case(dice, scatter, updates=updates, indices=at, shape=np.array(x.shape, at.dtype))
    return case(dice, raw(f"TensorScatter{how}", bad_indices_policy=policy), x, indices=at, updates=updates)


def test_threads_lose_no_update():
    ones, at = np.ones((50_000, 32), "float32"), np.zeros((50_000, 1), "int32")
    graph = load(lambda at, ones: tf.scatter_nd(at, ones, [2, 32]), at, ones)
    (totals,) = gp.Session(graph, threads=4).run({"x0:0": at, "x1:0": ones}).values()
    assert (totals == [[50_000], [0]]).all()


@sweep(quick=2)
def test_one_hot(dice):
    at = indices(dice, -2, 5, shape_of(dice, 0, 3))
    on, off = tensor(dice, [2]) if dice.flag() else np.array([1, 0], dice.pick(*NUMBERS))
    one_hot = raw("OneHot", axis=dice.int(-1, at.ndim))
    return case(dice, one_hot, at, depth=dice.size(4), on_value=on, off_value=off)


@sweep(quick=2)
def test_positions(dice):
    x, order = tensor(dice, shape_of(dice, 1), NUMBERS, awkward=True), dice.rng.permutation(dice.size(5))
    flat = indices(dice, 0, 24, shape_of(dice, 0, 1))

    def function(x, order, flat, sizes):
        return tf.where(x), tf.math.invert_permutation(order), tf.unravel_index(flat, sizes)

    return case(dice, function, x, order, flat, sizes=np.array([2, 3, 4], flat.dtype))


@sweep(quick=2)
def test_partition_and_stitch(dice):
    x = tensor(dice, shape_of(dice))
    ids = indices(dice, 0, 3, x.shape[: dice.int(0, x.ndim)]).astype("int32")

    def function(x, ids):
        places = tf.dynamic_partition(tf.reshape(tf.range(tf.size(ids))[::-1], tf.shape(ids)), ids, 3)
        parts = tf.dynamic_partition(x, ids, 3)
        return [*parts, tf.dynamic_stitch([*places, places[0][::-1]], [*parts, parts[0]])]

    return case(dice, function, x, ids)


@sweep(quick=2)
def test_unsorted_segments(dice):
    x, count = tensor(dice, shape_of(dice, 0, 3), REALS, awkward=dice.flag()), dice.size(4)
    ids = indices(dice, -2, count, x.shape[: dice.int(0, x.ndim)])
    ops = [raw(f"UnsortedSegment{how}") for how in ("Sum", "Prod", "Max", "Min")]
    return case(dice, lambda x, ids, count: [each(x, ids, count) for each in ops], x, ids, count=count)


@sweep(quick=2)
def test_segments(dice):
    x = tensor(dice, shape_of(dice, 1, 3, 6), REALS)
    x = tensor(dice, x.shape, x.dtype.name, awkward=x.dtype.kind == "f")
    ops = [raw(f"Segment{how}") for how in ("Sum", "Prod", "Max", "Min", "Mean")]
    return case(dice, lambda x, ids: [each(x, ids) for each in ops], x, np.sort(indices(dice, 0, 5, len(x))))


@sweep(quick=2)
def test_sparse_segments(dice):
    x, size = tensor(dice, shape_of(dice, 1, 3), FLOATS), dice.size(6)
    how, end = dice.pick("Sum", "Mean", "SqrtN"), dice.pick("", "V2")

    def function(x, at, ids, count):
        y = raw(f"SparseSegment{how}WithNumSegments")(x, at, ids, count)
        return (
            y,
            raw(f"SparseSegment{how}")(x, at, ids),
            raw(f"SparseSegment{how}Grad{end}")(y, at, ids, tf.shape(x)[0]),
        )

    return case(dice, function, x, indices(dice, 0, len(x), size), np.sort(indices(dice, 0, 4, size)), count=5)


@sweep(quick=2)
def test_bincounts(dice):
    values, binary = indices(dice, 0, 6, [dice.size(3), dice.size(5)]), dice.flag()
    weights = tensor(dice, dice.pick([0], values.shape), ("float32", "float64", "int32", "int64"))

    def function(values, weights, size):
        flat, each, (rows, columns) = (
            tf.reshape(values, [-1]),
            tf.reshape(weights, [-1]),
            tf.unstack(tf.shape(values, "int64")),
        )
        return [
            raw("Bincount")(tf.cast(values, "int32"), tf.cast(size, "int32"), weights),
            raw("DenseBincount", binary_output=binary)(values, size, weights),
            raw("DenseBincount", binary_output=binary)(flat, size, each),
            raw("RaggedBincount", binary_output=binary)(tf.range(rows + 1) * columns, flat, size, each),
            raw("SparseBincount", binary_output=binary)(tf.where(values >= 0), flat, [rows, columns], size, each),
        ]

    return case(dice, function, values, weights, size=np.array(dice.size(7), values.dtype))


@sweep(quick=2)
def test_histogram_and_buckets(dice):
    x = tensor(dice, shape_of(dice, 0, 3, 6), ("float32", "float64", "int32", "int64"))
    boundaries = np.sort(tensor(dice, [dice.pick(0, 3, 50)], "float32")).tolist()

    def function(x, limits, count):
        return tf.histogram_fixed_width(x, limits, count), raw("Bucketize", boundaries=boundaries)(x)

    return case(dice, function, x, limits=np.sort(tensor(dice, [2], x.dtype.name)), count=dice.int(1, 9))


@sweep(quick=2)
def test_order(dice):
    x, reverse = tensor(dice, shape_of(dice, 1, 3, 40 if dice.flag() else 4), REALS), dice.flag()

    def function(x, k):
        return [*tf.math.top_k(x, k), tf.argsort(x, stable=True), raw("NthElement", reverse=reverse)(x, k // 2)]

    return case(dice, function, x, k=dice.int(0, x.shape[-1]))


@sweep(quick=2)
def test_in_top_k(dice):
    x = tensor(dice, [dice.size(8), dice.int(1, 4)], "float32", awkward=dice.flag())
    targets = indices(dice, -1, 4, len(x))
    return case(dice, raw("InTopKV2"), x, targets, k=np.array(dice.int(0, 3), targets.dtype))


@sweep(quick=2)
def test_searchsorted(dice):
    table = np.sort(tensor(dice, [dice.int(1, 3), dice.size(50)], REALS))
    values = tensor(dice, [len(table), dice.size(9)], table.dtype.name, awkward=True)
    return case(dice, lambda table, x: [tf.searchsorted(table, x, side) for side in ("left", "right")], table, values)


@sweep(quick=2)
def test_distinct(dice):
    dtypes = [dtype for dtype in ANY if dtype != "float16"]  # whose two zeros TensorFlow hashes apart
    x = tensor(dice, [dice.size(12)], dtypes, awkward=True)

    def function(x, y):
        return [*tf.unique_with_counts(x, "int64"), *tf.unique(y), *raw("ListDiff")(x, y)]

    return case(dice, function, x, tensor(dice, [dice.size(12)], x.dtype.name, awkward=True))


@sweep(quick=2)
def test_distinct_slices(dice):
    x = (tensor(dice, shape_of(dice, 1, 3, 3), "bool")).astype(dice.pick(*NUMBERS))
    return case(dice, raw("UniqueWithCountsV2"), x, axis=[axis_of(dice, x.ndim)])


def test_rows_in_place(rng):
    x, rows, updates = rng.normal(size=(4, 3)), np.array([2, -1], "int32"), rng.normal(size=(2, 3))
    check(
        lambda x, i, v: [raw(f"Inplace{how}")(x * k, i, v) for k, how in enumerate(["Add", "Sub", "Update"], 2)],
        x,
        rows,
        updates,
    )
