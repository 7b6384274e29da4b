"""Where TensorFlow raises, so does the imported model. Just inside the limits, both give one answer."""

import numpy as np
import pytest

import graphport as gp
from tests.tensorflow_import.oracle import as_array, assert_close, load, load_graph_def, run, tf

X = np.arange(6, dtype=np.float32).reshape(3, 2)
V = np.array([3.0, 1.0, 2.0], np.float32)
raw = tf.raw_ops


def asserting(x):
    tf.debugging.assert_positive(x, message="prices are positive")
    return x * 2


def in_loop(x):
    def body(i, total):
        tf.debugging.assert_less(total, 10.0)
        return i + 1, total + x

    return tf.while_loop(lambda i, total: i < 3, body, (0, 0.0))[1]


def only_in_loop(x):
    in_loop(x)
    return x


def in_branch(x):
    return tf.cond(x < 5, lambda: asserting(x), lambda: tf.function(asserting)(20 - x))


def unread_numerics(x):
    tf.debugging.check_numerics(tf.math.log(x), "log")
    return x


def listed(index):
    return tf.TensorArray(tf.float32, 3).unstack(V).read(index)


def written(index):
    return tf.TensorArray(tf.float32, 3).unstack(V).write(index, 9.0).stack()


def filled(count):
    array = tf.TensorArray(tf.float32, 3).unstack(V)
    return tf.while_loop(lambda i, _: i < count, lambda i, a: (i + 1, a.write(i, 0.0)), (0, array))[1].stack()


def stacked(size):
    array = tf.TensorArray(tf.float32, 2, infer_shape=False).write(0, tf.ones([size + 1])).write(1, V[:2])
    return tf.cond(size > 0, lambda: array.write(0, tf.ones([size])), lambda: array).stack()


def sparse(indices):
    return tf.SparseTensor(tf.cast(indices, tf.int64), [1.0, 2.0], [2, 3])


def strict_code_points(points):
    return tf.strings.unicode_encode(points[None], "UTF-8", errors="strict")


# A function, an input that it takes, and those that it rejects
CASES = {
    "assert": (asserting, [1.0], [0.0]),
    "assert in a loop": (in_loop, 4.0, 5.0),
    "assert in a loop that nothing reads": (only_in_loop, 4.0, 5.0),
    "assert in branches": (in_branch, 7.0, -1.0, 21.0),
    "check_numerics": (unread_numerics, [1.0], [0.0], [-1.0]),
    "ensure_shape": (lambda x: tf.ensure_shape(x, [2]) + 1, [1.0, 2.0], [1.0]),
    "gather": (lambda i: tf.gather(X, i), [2], [-1], [3]),
    "batched gather": (lambda i: tf.gather(X, i, batch_dims=1), [0, 1, 1], [0, -1, 1], [0, 2, 1]),
    "gather along a fed axis": (lambda axis: tf.reduce_sum(tf.gather(X, [0], axis=axis)), -2, 2, -3),
    "gather_nd": (lambda i: tf.gather_nd(X, [[0, i]]), 1, -1, 2),
    "scatter_nd": (lambda i: tf.scatter_nd(i, [1.0], [3, 2]), [[2, 1]], [[-1, 0]], [[0, 2]]),
    "one_hot": (lambda depth: tf.one_hot([0], depth), 0, -1),
    "invert_permutation": (tf.math.invert_permutation, [1, 0], [1, 1], [-1, 0], [0, 2]),
    "unravel_index": (lambda i: tf.unravel_index(i, [2, 3]), [5], [6]),
    "dynamic_partition": (lambda i: tf.dynamic_partition(V, i, 2), [0, 1, 1], [0, 2, 1], [0, -1, 1]),
    "dynamic_stitch": (lambda i: tf.dynamic_stitch([i], [V]), [2, 1, 0], [1, 0, -1]),
    "slice's start": (lambda begin: tf.slice(V, begin, [-1]), [3], [4], [-1]),
    "slice's size": (lambda size: tf.slice(V, [1], size), [2], [3], [-2]),
    "slice of a short tensor": (lambda x: tf.slice(x, [0], [2]), [1.0, 2.0], [1.0]),
    "index": (lambda i: tf.constant(V)[i], -3, 3, -4),
    "pad": (lambda n: tf.pad(V, [[n, 0]]), 0, -1),
    "reflect": (lambda n: tf.pad(V, [[n, 0]], "REFLECT"), 2, 3, -1),
    "symmetric": (lambda x: tf.pad(x, [[0, 2]], "SYMMETRIC"), [1.0, 2.0], [1.0]),
    "reverse_sequence": (lambda n: tf.reverse_sequence(X, n, 1, 0), [0, 1, 2], [0, 3, 2], [0, -1, 2]),
    "batch_to_space": (lambda n: tf.batch_to_space(X[:2], [2], [[n, 0]]), 1, -1),
    "reshape": (lambda n: tf.reshape(X, [n, 3]), 2, 3),
    "reshape by -1": (lambda n: tf.reshape(X, [n, 3]), -1, -2),
    "unstack": (lambda x: tf.unstack(x, 2), [1.0, 2.0], [1.0, 2.0, 3.0]),
    "split": (lambda x: tf.split(x, 2), [1.0, 2.0], [1.0, 2.0, 3.0]),
    "broadcast_to": (lambda n: tf.broadcast_to(V, [2, n]), 3, 1),
    "broadcast shapes": (lambda shape: tf.broadcast_dynamic_shape(shape, [3]), [1], [2]),
    "tile": (lambda n: tf.tile(V, n), [0], [-1]),
    "fill": (lambda n: tf.fill([n], 1.0), 0, -1),
    "range": (lambda n: tf.range(2, n), 2, 1),
    "range of floats": (lambda step: tf.range(0.0, 1.0, step), 0.5, -0.5),
    "top_k": (lambda k: tf.math.top_k(V, k), 3, 4, -1),
    "nth_element": (lambda n: raw.NthElement(input=V, n=n), 2, 3, -1),
    "band_part": (lambda n: tf.linalg.band_part(X, n, 0), 3, 4),
    "segment_sum": (lambda ids: tf.math.segment_sum(V, ids), [0, 0, 2], [0, 1, 0], [-1, 0, 0]),
    "unsorted_segment_max": (lambda ids: tf.math.unsorted_segment_max(V, ids, 2), [1, -1, 0], [0, 2, 0]),
    "sparse segment indices": (lambda i: tf.sparse.segment_mean(X, i, [0, 0]), [0, 2], [0, -1], [0, 3]),
    "sparse segment ids": (lambda ids: tf.sparse.segment_sum(X, [0, 1], ids, 2), [0, 1], [1, 0], [0, 2]),
    "bincount": (lambda x: raw.Bincount(arr=x, size=2, weights=V[:0]), [0, 5], [0, -1]),
    "bincount's weights": (lambda w: raw.DenseBincount(input=[0, 1], size=2, weights=w), [1.0, 2.0], [1.0]),
    "histogram": (lambda high: tf.histogram_fixed_width(V, [0.0, high], 2), 1.0, 0.0),
    "to_dense": (lambda i: tf.sparse.to_dense(sparse(i)), [[0, 2], [1, 0]], [[0, 1], [0, 3]], [[0, -1], [1, 0]]),
    "to_dense's order": (lambda i: tf.sparse.to_dense(sparse(i)), [[0, 0], [0, 1]], [[1, 0], [0, 0]], [[0, 0], [0, 0]]),
    "sparse product": (lambda i: tf.sparse.sparse_dense_matmul(sparse(i), X), [[1, 2], [0, 0]], [[0, -1], [0, 0]]),
    "sparse sum": (lambda i: tf.sparse.add(sparse(i), X.T), [[1, 2], [0, 0]], [[0, 3], [0, 0]]),
    "sparse reshape": (lambda n: tf.sparse.reshape(sparse([[0, 0], [1, 1]]), n).indices, [6], [5]),
    "fill_empty_rows": (lambda i: tf.sparse.fill_empty_rows(sparse(i), 0.0)[1], [[0, 0], [0, 1]], [[-1, 0], [0, 1]]),
    "ragged gather": (lambda i: tf.gather(tf.ragged.constant([[1], [2, 3]]), i).values, [1], [-1], [2]),
    "ragged range": (lambda step: tf.ragged.range([0], [3], step).values, [2], [0]),
    "row splits": (lambda splits: tf.RaggedTensor.from_row_splits(V, splits).to_tensor(), [0, 1, 3], [0, 4, 3]),
    "list read": (listed, 2, -1, 3),
    "list write": (written, 2, -1, 3),
    "list write in a loop": (filled, 3, 4),
    "list of different shapes": (stacked, 2, 1, 3),
    "transpose": (lambda axis: tf.transpose(X, [1, axis]), 0, 1, 2),
    "substr": (lambda start: tf.strings.substr(["abc"], start, 1), -3, 4, -4),
    "float": (tf.strings.to_number, [" -1.5e1 ", ".5", "-Inf", "+7.", "0x1p2"], ["1,5"], ["1 2"], [""], ["1e"], ["2f"]),
    "int32": (lambda x: tf.strings.to_number(x, tf.int32), ["-2147483648", " +7 "], ["2147483648"], ["1.0"], ["0x1"]),
    "uint64": (lambda x: tf.strings.to_number(x, tf.uint64), ["18446744073709551615"], ["-1"]),
    "strict encoding": (strict_code_points, [0xE9], [0xD800], [0x110000]),
    "segment join": (lambda ids: tf.strings.unsorted_segment_join(["a", "b"], ids, 2), [1, 0], [-1, 0], [2, 0]),
}
QUICK = ("assert", "assert in a loop that nothing reads", "assert in branches", "gather", "float", "slice's size")


def array(value):
    given = as_array(value)
    return given.astype({"f": np.float32, "i": np.int32}.get(given.dtype.kind, given.dtype))


@pytest.mark.parametrize("name", [pytest.param(k, marks=() if k in QUICK else pytest.mark.slow) for k in CASES])
def test_what_tensorflow_rejects_is_rejected(name):
    function, good, *bad = CASES[name]
    good = array(good)
    spec = tf.TensorSpec([None] * good.ndim, tf.as_dtype(good.dtype))
    traced = tf.function(function, input_signature=[spec], autograph=False)
    graph = load(function, good, shapes="dynamic")
    port = graph.inputs[0].name
    for got in run(graph, {port: good}):
        assert_close(got, [as_array(y.numpy()) for y in tf.nest.flatten(traced(good))])
    session = gp.Session(graph, threads=1)
    for value in map(array, bad):
        with pytest.raises(tf.errors.OpError):
            traced(value)
        with pytest.raises(gp.InvalidInput):
            session.run({port: value})


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_written_savedmodel_rejects_it_too(name, tmp_path):
    function, good, *bad = CASES[name]
    gp.save(load(function, array(good), shapes="dynamic"), tmp_path / "model", "savedmodel")
    model = tf.saved_model.load(str(tmp_path / "model"))
    signature = model.signatures["serving_default"]
    (key,) = signature.structured_input_signature[1]
    signature(**{key: tf.constant(array(good))})
    for value in bad:
        with pytest.raises(tf.errors.OpError):
            signature(**{key: tf.constant(array(value))})


def test_an_assertion_speaks_with_its_own_message_and_needs_no_branch():
    graph = load(asserting, V)
    assert "If" not in {node.op_type for node in graph.nodes()}
    with pytest.raises(gp.InvalidInput, match=r"node 'assert_positive.*prices are positive"):
        gp.Session(graph).run({"x0:0": -V})
    np.testing.assert_array_equal(*gp.Session(gp.strip_checks(graph)).run({"x0:0": -V}).values(), -2 * V)


def test_a_cut_leaves_out_the_checks_of_what_it_leaves_out():
    v1 = tf.compat.v1
    with tf.Graph().as_default() as source:
        x = v1.placeholder(tf.float32, [3], "x")
        middle = tf.negative(x, "middle")
        with tf.control_dependencies([v1.assert_negative(x), v1.assert_less(middle, 5.0)]):
            tf.square(middle, "y")
    with pytest.raises(gp.InvalidInput, match="assert_negative"):
        gp.Session(load_graph_def(source.as_graph_def(), outputs=["y"])).run({"x:0": V})
    session = gp.Session(load_graph_def(source.as_graph_def(), ["middle"], ["y"]))
    np.testing.assert_array_equal(session.run({"middle:0": -V})["y:0"], V * V)
    with pytest.raises(gp.InvalidInput, match="assert_less"):
        session.run({"middle:0": 2 * V})


def test_what_shapes_prove_is_not_checked():
    def model(x):
        batch = tf.shape(x)[0]
        rows = tf.gather(tf.reshape(x, [batch, 1, 2]), tf.range(batch))
        return tf.broadcast_to(tf.slice(rows, [0, 0, 1], [batch, -1, 1]), [batch, 4, 1])

    graph = load(model, X, shapes=[[None, 2]])
    assert "check" not in {node.op_type for node in graph.nodes()}


def test_stripping_checks_spares_the_ops_that_only_an_assertion_needs():
    def function(x):
        tf.debugging.assert_positive(tf.math.special.bessel_j0(x))
        return x * 2

    graph_def = tf.function(function).get_concrete_function(tf.TensorSpec([3], name="x")).graph.as_graph_def()
    with pytest.raises(gp.NoOpNameFound, match="BesselJ0"):
        load_graph_def(graph_def, outputs="Identity")
    for got in run(load_graph_def(graph_def, outputs="Identity", checks=False), {"x:0": V}):
        assert_close(got, [V * 2])


@pytest.mark.parametrize("seed", range(4))
def test_an_image_too_small_for_a_pool_gets_no_made_up_window(seed):
    rng = np.random.default_rng(seed)
    layers = [(rng.integers(1, 4), int(rng.integers(1, 3)), rng.choice(["SAME", "VALID"])) for _ in range(2)]
    kernels = [rng.normal(size=(size, size, 2, 2)).astype("f") for size, _, _ in layers]

    def function(x):
        for kernel, (_, stride, padding) in zip(kernels, layers):
            x = tf.nn.max_pool(tf.nn.relu(tf.nn.conv2d(x, kernel, stride, padding)), 3, 2, "VALID")
        return x

    session = gp.Session(load(function, np.ones((1, 64, 64, 2), "f"), shapes=[[None, None, None, 2]]))
    for height in range(1, 40):
        x = rng.normal(size=(1, height, 40, 2)).astype("f")
        try:
            want = function(x).numpy()
        except tf.errors.InvalidArgumentError:
            want = np.empty(0)
        if want.size:
            assert_close(list(session.run({"x0:0": x}).values()), [want])
        else:
            with pytest.raises(gp.InvalidInput, match="an image of at least"):
                session.run({"x0:0": x})
