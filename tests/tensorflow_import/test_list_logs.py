"""Loops that write lists in any order, and read back what they wrote, copy no list as they go."""

import numpy as np
import pytest

import graphport as gp
from tests.tensorflow_import.oracle import check, load, tf
from tests.tensorflow_import.serving import in_tensorflow

X = np.random.default_rng(0).standard_normal((7, 2)).astype(np.float32)


def looped(body, x, array, start=0, step=1):
    """`array = body(i, array)` for each row of x."""
    stop = start + step * tf.shape(x)[0]
    return tf.while_loop(lambda i, _: i != stop, lambda i, a: (i + step, body(i, a)), (start, array))[1].stack()


def new(size, **options):
    return tf.TensorArray(tf.float32, size, clear_after_read=False, element_shape=[2], **options)


def backwards(x):
    count = tf.shape(x)[0]
    return looped(lambda i, a: a.write(count - 1 - i, x[i]), x, new(count))


def repeated_indices(x):
    return looped(lambda i, a: a.write(i % 3, x[i]), x, new(4))


def twice(x):
    return looped(lambda i, a: a.write(2 * i, x[i]).write(2 * i + 1, -x[i]), x, new(2 * tf.shape(x)[0]))


def appended(x):
    return looped(
        lambda i, a: a.write(a.size(), x[i] + a.read(a.size() - 1)), x, new(0, dynamic_size=True).write(0, X[0])
    )


def filtered(x):
    def body(i, a):
        return tf.cond(x[i, 0] > 0, lambda: a.write(a.size(), x[i]), lambda: a)

    return looped(body, x, new(0, dynamic_size=True))


def fibonacci(x):
    first = new(tf.shape(x)[0] + 2).write(0, X[0]).write(1, X[1])
    return looped(lambda i, a: a.write(i + 2, a.read(i) + a.read(i + 1) * x[i]), x, first)


def downwards(x):
    count = tf.shape(x)[0]
    first = new(count + 1).write(count, X[0])
    return looped(lambda i, a: a.write(i, tf.tanh(a.read(i + 1)) + x[i]), x, first, count - 1, -1)


def in_place(x):
    first = new(tf.shape(x)[0] + 1).unstack(tf.concat([x, X[:1]], 0))
    return looped(lambda i, a: a.write(i, a.read(i) * a.read(i + 1)), x, first)


def gradient(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.while_loop(lambda i, _: i < tf.shape(x)[0], lambda i, h: (i + 1, tf.sin(h * x[0])), (0, x[0]))[1]
    return tf.convert_to_tensor(tape.gradient(y, x))


def anywhere(x):
    """Nothing bounds how old the write is that a read meets, so this list is carried."""
    return looped(lambda i, a: a.write(i, a.read(i // 2) + x[i]), x, new(tf.shape(x)[0]))


def carries_a_list(graph):
    loops = [node for node in graph.nodes() if node.op_type == "Loop"]
    states = [value for loop in loops for value in loop.attributes["body"].value.inputs[2:]]
    return any(len(value.shape) == 2 and value.dtype.is_floating_point() for value in states)


@pytest.mark.parametrize(
    "function", [backwards, repeated_indices, twice, appended, filtered, fibonacci, downwards, in_place, anywhere]
)
def test_a_list_is_carried_only_if_it_is_read_anywhere(function):
    graph = check(function, X, shapes=[[[None, 2]]])
    assert carries_a_list(graph) == (function is anywhere)


@pytest.mark.slow
@pytest.mark.parametrize("function", [backwards, repeated_indices, twice, appended, filtered, fibonacci, downwards])
@pytest.mark.parametrize("rows", [0, 1])
def test_short_loops(function, rows):
    check(function, X[:rows], shapes=["static", [[None, 2]], "dynamic"])


@pytest.mark.slow
@pytest.mark.parametrize("function", [backwards, twice, filtered, fibonacci, downwards, in_place])
def test_a_log_can_be_differentiated_and_written_for_tensorflow(function, tmp_path):
    graph = load(lambda x: tf.reduce_sum(tf.sin(function(x))), X, shapes=[[None, 2]])
    session = gp.Session(graph)

    def value(x):
        return next(iter(session.run({"x0:0": x}).values()))

    direction = np.random.default_rng(1).standard_normal(X.shape).astype(np.float32)
    slope = (value(X + 1e-3 * direction) - value(X - 1e-3 * direction)) / 2e-3
    *_, gradient = gp.Session(gp.grad(graph, wrt=["x0:0"])).run({"x0:0": X}).values()
    assert (gradient * direction).sum() == pytest.approx(slope, abs=0.01)
    (written,) = in_tensorflow(gp.adapt(graph, rename_inputs=["x"]), {"x": X}, tmp_path).values()
    assert written == pytest.approx(value(X), abs=1e-5)


def test_a_gradient_pops_the_lists_of_its_forward_loop_without_carrying_them():
    graph = check(gradient, X, shapes=[[[None, 2]]])
    backward = [node for node in graph.nodes() if node.op_type == "Loop"][-1]
    carried = [value for value in backward.attributes["body"].value.inputs[2:] if len(value.shape) == 2]
    assert len(carried) == 1  # the gradient of x itself
