"""The passes find their patterns in what the importer really emits. TensorFlow is the oracle."""

import pytest

tf = pytest.importorskip("tensorflow")

import graphport as gp  # noqa: E402
from graphport.passes.adapt import adapt  # noqa: E402
from graphport.passes.pipelines import optimize_for_inference  # noqa: E402
from tests.passes.helper import ops, random  # noqa: E402
from tests.tensorflow_import.oracle import check, load  # noqa: E402


def keras_2_layer_norm(x):
    shape = tf.shape(x)
    ones, zeros = (tf.fill([shape[0] * shape[1]], value) for value in (1.0, 0.0))
    image = tf.reshape(x, [1, shape[0] * shape[1], 4, 1])
    normal, *_ = tf.compat.v1.nn.fused_batch_norm(image, ones, zeros, epsilon=1e-3, data_format="NCHW")
    return tf.reshape(normal, shape) * random(4) + random(1, 4)


def layer_norm(x):
    return tf.nn.batch_normalization(x, *tf.nn.moments(x, [-1], keepdims=True), random(4), random(1, 4), 1e-3)


def dilated(x):
    return tf.nn.convolution(x, random(3, 4, 2), padding="SAME", dilations=2)


CASES = {
    "gelu": (tf.nn.gelu, {"Gelu"}),
    "tanh gelu": (lambda x: tf.nn.gelu(x, approximate=True), {"Gelu"}),
    "hard swish": (lambda x: x * tf.nn.relu6(x + 3) / 6, {"HardSwish"}),
    "layer norm": (layer_norm, {"LayerNormalization"}),
    "keras 2 layer norm": (keras_2_layer_norm, {"LayerNormalization"}),
    "dense": (lambda x: tf.tensordot(x, random(4, 3), 1), {"MatMul"}),
}


def optimized(function):
    graph = check(function, random(2, 5, 4), shapes=[[(None, None, 4)]])
    optimize_for_inference(graph)
    return graph


@pytest.mark.parametrize("name", CASES)
def test_one_op_is_left(name):
    function, left = CASES[name]
    assert ops(optimized(function)).keys() == left


def test_digits_are_not_computed_in_float32():
    with pytest.raises(gp.Unsupported, match="every bit of a float64"):
        adapt(load(tf.strings.as_string, random(2)), float32=True)


def test_a_dilated_convolution_of_unknown_length():
    (node,) = (node for node in optimized(dilated).nodes() if node.op_type == "Conv")
    assert list(node.attributes.get_ints("dilations")) == [1, 2]
