"""`tf.custom_gradient` gives the author's gradient, or a refusal; never the forward ops' own."""

import numpy as np
import pytest

import graphport as gp
from tests.tensorflow_import.oracle import load_graph_def, tf

X = np.float32([[0.3, -1.7, 2.4], [1.2, 0.6, -0.1]])


@tf.custom_gradient
def reverse(x):
    return tf.identity(x), lambda g: -0.5 * g


@tf.custom_gradient
def clip_gradient(x):
    return x * 3, lambda g: tf.clip_by_norm(g, 0.25)


@tf.custom_gradient
def binarize(x):
    inside = tf.cast(tf.abs(x) < 1, x.dtype)
    return tf.sign(x), lambda g: g * inside


@tf.custom_gradient
def swapped(a, b):
    return a * b, lambda g: (g * a, None)


@tf.custom_gradient
def pair(x):
    return (x + 1, x * 2), lambda g, h: g * h


def with_variable(module, x):
    @tf.custom_gradient
    def scale(x):
        return x * module.w, lambda g, variables: (g / module.w, [tf.reduce_max(g * x, 0)])

    return scale(x)


FUNCTIONS = {
    "reversal": lambda module, x: reverse(x * module.w),
    "not linear in the gradient": lambda module, x: clip_gradient(x * module.w),
    "captures a tensor": lambda module, x: binarize(x * module.w) + x,
    "gives None": lambda module, x: swapped(x * module.w, tf.cos(x)),
    "reads a variable": with_variable,
    "swish": lambda module, x: tf.nn.silu(x * module.w),
}


def save(function, path, **options):
    module = tf.Module()
    module.w = tf.Variable([1.5, -0.5, 2.0], name="w")
    spec = tf.TensorSpec([None, 3], tf.float32, "x")
    module.serve = tf.function(lambda x: {"y": tf.sin(function(module, x))}, input_signature=[spec], autograph=False)
    tf.saved_model.save(module, path, module.serve, tf.saved_model.SaveOptions(**options))
    return module


def gradients(graph):
    results = gp.Session(gp.grad(graph, wrt=["x", "w"])).run({"x": X})
    return results["x_grad"], results["w_grad"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_gradient_is_tensorflows(name, tmp_path):
    module = save(FUNCTIONS[name], tmp_path / "model")
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = module.serve(x)["y"]
    expected = tape.gradient(y, [x, module.w])
    gp.save(gp.load(tmp_path / "model"), tmp_path / "model.gport")
    graph = gp.load(tmp_path / "model.gport")
    np.testing.assert_allclose(gp.Session(graph).run({"x": X})["y"], y, 1e-5, 1e-6)
    for got, want in zip(gradients(graph), expected):
        np.testing.assert_allclose(got, want, 1e-4, 1e-6)


@pytest.mark.parametrize("target", ["model.onnx", "model.pb"])
def test_a_file_that_cannot_hold_the_gradient_refuses_to_give_another(target, tmp_path):
    save(FUNCTIONS["reversal"], tmp_path / "model")
    gp.save(gp.load(tmp_path / "model"), tmp_path / target)
    with pytest.raises(gp.NotDifferentiable, match="custom_gradient"):
        gp.grad(gp.load(tmp_path / target), wrt="x")


@pytest.mark.parametrize(
    ("function", "saved"), [(FUNCTIONS["reversal"], False), (lambda module, x: tf.add(*pair(x * module.w)), True)]
)
def test_a_gradient_that_cannot_be_had_is_refused(function, saved, tmp_path):
    module = save(function, tmp_path / "model", experimental_custom_gradients=saved)
    graph = gp.load(tmp_path / "model")
    np.testing.assert_allclose(gp.Session(graph).run({"x": X})["y"], module.serve(X)["y"], 1e-5, 1e-6)
    with pytest.raises(gp.NotDifferentiable):
        gradients(graph)


def test_an_override_by_identity_passes_the_gradient_straight_through():
    with tf.Graph().as_default() as source:
        x = tf.compat.v1.placeholder(tf.float32, [None, 3], "x")
        with source.gradient_override_map({"Round": "Identity"}):
            tf.square(tf.round(x), "y")
    graph = gp.grad(load_graph_def(source.as_graph_def()), wrt="x")
    results = list(gp.Session(graph).run({"x": X}).values())
    np.testing.assert_allclose(results[-1], 2 * X.round())
