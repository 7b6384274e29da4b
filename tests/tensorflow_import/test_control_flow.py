"""Branches, loops and lists, in TensorFlow 2's form and in TensorFlow 1's."""

import contextlib

import numpy as np
import pytest

import graphport as gp
from tests.tensorflow_import.oracle import assert_close, check, load, load_graph_def, run, tf

v1 = tf.compat.v1
X = np.random.default_rng(0).normal(size=(4, 2, 3)).astype(np.float32)
W = np.random.default_rng(1).normal(size=(3, 3)).astype(np.float32)
ROW = X[0, 0]


def i32(*numbers):
    return [np.int32(n) for n in numbers]


def array(x, size=0, **options):
    return tf.TensorArray(x.dtype, size, **options)


def count(n, body, *state, start=0, **options):
    """The state after `body(i, *state)` has run for each i from `start` to `n`."""
    return tf.while_loop(lambda i, *_: i < n, lambda i, *s: (i + 1, *body(i, *s)), (start, *state), **options)[1:]


def guarded_gather(i, x):
    return tf.cond(i < 4, lambda: tf.gather(x, i), lambda: -x[0])


def nested_branches(i, x):
    inner = lambda: tf.cond(i > 1, lambda: (x * 2, i), lambda: (x + 1, -i))  # noqa: E731
    return tf.cond(i > 0, inner, lambda: (x[:1], tf.constant(7)))


def one_predicate_twice(i, x):
    p = i > 0
    y = tf.cond(p, lambda: x * 2, lambda: x - 1)
    return tf.cond(p, lambda: y + x, lambda: y * y)


def cases(i, x):
    return tf.switch_case(i, [lambda k=k: x * k for k in (1.0, 2.0, 3.0, 4.0, 5.0)])


def counted(n, x):
    return tf.while_loop(lambda i, y: i < n, lambda i, y: (i + 1, tf.tanh(y @ W) + x), (0, x))


def inclusive(n, x):
    return tf.while_loop(lambda i, y: n >= i, lambda i, y: (i + 1, y + tf.cast(i, y.dtype)), (2, x))


def until(n, x):
    def going(i, y):
        return tf.reduce_sum(y) < tf.cast(n * 20, y.dtype)

    return tf.while_loop(going, lambda i, y: (i + 1, y * y + 1), (0, tf.abs(x) / 4), maximum_iterations=3)


def growing(n, x):
    invariants = (tf.TensorShape([]), tf.TensorShape([None, None, None]))
    return count(n, lambda i, y: [tf.concat([y, x], 0)], x[:0], shape_invariants=invariants)


def reads_what_it_grew(n, x):
    def step(i, y):
        return [tf.concat([y, tf.cond(i > 0, lambda: y[-1], lambda: x[0])[None] + 1], 0)]

    return count(n, step, x[:0], shape_invariants=(tf.TensorShape([]), tf.TensorShape([None, None, 3])))


def nested_loops(n, x):
    def row(i, y):
        return count(i, lambda j, z: [tf.cond(j > 0, lambda: z + x, lambda: z * 0.5)], y)

    return count(n, row, x)


def loop_in_branch(n, x):
    return tf.cond(n > 1, lambda: count(n, lambda i, y: [y + x], x)[0], lambda: -x)


def swapping(n, x):
    return count(n, lambda i, a, b: (b, a + b), x, x * 2)


def scan(n, x):
    return tf.scan(lambda h, row: tf.tanh(h @ W + row), x), tf.foldr(lambda h, row: h * 0.5 + row, x)


def nested_maps(n, x):
    return tf.map_fn(lambda rows: tf.map_fn(lambda row: row * rows[0], rows), x)


def partly_written(n, x):
    return count(n, lambda i, a: [a.write(i, ROW * tf.cast(i, x.dtype))], array(x, 5, element_shape=[3]))[0].stack()


def dynamic_size(n, x):
    first = array(x, dynamic_size=True)
    (grown,) = count(n + 1, lambda i, a: [a.write(i, x[i])], first)
    return grown.stack(), grown.size()


def written_backwards(n, x):
    return count(4, lambda i, a: [a.write(3 - i, x[i])], array(x, 4))[0].stack()


def reads_itself(n, x):
    first = array(x, 4, clear_after_read=False).write(0, x[0])
    return count(4, lambda i, a: [a.write(i, a.read(i - 1) + x[i])], first, start=1)[0].stack()


def written_in_branch(n, x):
    def keep_later(i, a):
        return [tf.cond(i >= n, lambda: a.write(a.size(), x[i]), lambda: a)]

    return count(4, keep_later, array(x, dynamic_size=True))[0].stack()


def ragged(n, x):
    (pieces,) = count(
        n + 1, lambda i, a: [a.write(i, x[i:])], array(x, n + 1, infer_shape=False, clear_after_read=False)
    )
    return pieces.concat(), pieces.read(n)


def straight_line(n, x):
    pieces = array(x, 3, infer_shape=False, clear_after_read=False).write(2, x[:1]).write(0, x).write(1, x[:2])
    return pieces.concat(), pieces.read(n % 3), pieces.read(1), pieces.gather([1, 1])


def scattered(n, x):
    rows = array(x, 4, clear_after_read=False).scatter([2, 0, 3, 1], x)
    parts = array(x, 3, infer_shape=False, clear_after_read=False).split(x, [n, 0, 4 - n])
    return rows.gather([3, n]), rows.stack(), parts.read(2), parts.concat()


def strings(n, x):
    words = tf.constant(["a", "bc", "def", ""])
    return count(n + 1, lambda i, a: [a.write(i, words[3 - i])], array(words, n + 1))[0].stack()


PROGRAMS = {
    guarded_gather: (1, 9),
    nested_branches: (0, 1, 2),
    one_predicate_twice: (0, 1),
    cases: (-1, 0, 1, 3, 9),
    counted: (-2, 0, 3),
    inclusive: (0, 2, 4),
    until: (0, 1, 1000),
    growing: (0, 2),
    reads_what_it_grew: (0, 3),
    nested_loops: (0, 4),
    loop_in_branch: (1, 3),
    swapping: (0, 3),
    scan: (0,),
    nested_maps: (0,),
    partly_written: (0, 2, 5),
    dynamic_size: (0, 3),
    written_backwards: (0,),
    reads_itself: (0,),
    written_in_branch: (0, 3),
    ragged: (0, 2),
    straight_line: (0, 2),
    scattered: (1, 3),
    strings: (0, 3),
}


@contextlib.contextmanager
def tensorflow_1():
    v1.disable_control_flow_v2()
    try:
        yield
    finally:
        v1.enable_control_flow_v2()


def lowered(function, specs):
    """As freezing leaves it: Switch and Merge, but TensorLists."""
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    return convert_variables_to_constants_v2(tf.function(function, autograph=False).get_concrete_function(*specs))


@pytest.mark.parametrize("shape", [X.shape, (None, None, 3)], ids=["static", "dynamic"])
@pytest.mark.parametrize("style", ["v2", "v1", pytest.param("lowered", marks=pytest.mark.slow)])
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_programs_match_tensorflow(program, style, shape):
    with tf.Graph().as_default() as source, tensorflow_1() if style == "v1" else contextlib.nullcontext():
        if style != "lowered":
            inputs = v1.placeholder(tf.int32, ()), v1.placeholder(tf.float32, shape)
            outputs = [tf.identity(y) for y in tf.nest.flatten(program(*inputs))]
    if style == "lowered":
        frozen = lowered(program, [tf.TensorSpec((), tf.int32), tf.TensorSpec(shape)])
        source, inputs, outputs = frozen.graph, frozen.inputs, frozen.outputs
    names = [x.name for x in inputs]
    graph = load_graph_def(source.as_graph_def(), names, [y.name for y in outputs])
    with v1.Session(graph=source) as session:
        for n in i32(*PROGRAMS[program]):
            feeds = dict(zip(names, (np.array(n), X)))
            want = [np.asarray(y) for y in session.run(outputs, feeds)]
            for got in run(graph, feeds):
                assert_close(got, want)


def loops_in(graph):
    return [node for node in graph.nodes() if node.op_type == "Loop"]


@pytest.mark.parametrize("style", [contextlib.nullcontext, tensorflow_1], ids=["v2", "v1"])
@pytest.mark.parametrize("shape", [X.shape, (None, None, 3)], ids=["static", "dynamic"])
def test_a_scan_carries_only_its_state(shape, style):
    with tf.Graph().as_default() as source, style():
        x = v1.placeholder(tf.float32, shape)
        y = tf.scan(lambda h, row: h @ W + row, x, tf.zeros_like(x[0]))
    (loop,) = loops_in(load_graph_def(source.as_graph_def(), outputs=[y.name]))
    assert (len(loop.inputs), len(loop.outputs)) == (3, 2)  # trips, condition and h; h and the stacked steps
    assert {node.op_type for node in loop.attributes["body"].value} == {"Gather", "MatMul", "Add", "Identity"}


def test_a_branch_that_cannot_run_needs_no_rules():
    def function(x):
        return tf.cond(v1.placeholder_with_default(False, ()), lambda: tf.cast(tf.timestamp(), x.dtype), lambda: x)

    assert not any(node.op_type == "If" for node in load(function, np.float32(1)).nodes())


def test_unknown_ops_are_found_inside_loops_and_behind_each_other():
    def function(x):
        y = tf.raw_ops.ParseTensor(serialized=x, out_type=tf.float32)
        return count(3, lambda i, z: [z + tf.timestamp()], tf.cast(y, tf.float64))

    with pytest.raises(gp.NoOpNameFound) as raised:
        load(function, b"")
    assert (raised.value.format, list(raised.value.ops)) == ("tensorflow", ["ParseTensor", "Timestamp"])


def test_unknown_ops_are_found_in_both_branches():
    def function(p, x):
        return tf.cond(p, lambda: tf.io.decode_compressed(x), lambda: tf.io.read_file(x))

    with pytest.raises(gp.NoOpNameFound, match=r"DecodeCompressed .*, ReadFile"):
        load(function, True, b"")


@pytest.mark.parametrize("n", i32(0, 3))
def test_gradients_through_control_flow(n):
    def function(n, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            (y,) = count(n + 1, lambda i, y: [tf.sin(y) * x], x)
            y = tf.cond(n > 0, lambda: tf.exp(y) * y, lambda: y * y)
        return tape.gradient(y, x)

    check(function, n, ROW)
