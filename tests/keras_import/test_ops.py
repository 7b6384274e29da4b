"""The functions that a model applies between its layers: `keras.ops`, and TensorFlow's in Keras 2."""

import numpy as np
import pytest

import graphport as gp
from tests.keras_import.oracle import KERAS_2, KERAS_3, check, library, save

UNARY = """
    absolute negative sign square trunc copy stop_gradient cbrt exp exp2 expm1 floor ceil sin cos tan sinh cosh tanh
    arctan arcsinh sinc deg2rad rad2deg erf erfc isnan isinf isfinite signbit relu relu6 sigmoid log_sigmoid softplus
    softsign selu silu hard_sigmoid hard_silu hard_tanh tanh_shrink sparse_plus sparse_sigmoid leaky_relu elu celu gelu
    glu soft_shrink hard_shrink squareplus softmax log_softmax sparsemax round logical_not zeros_like ones_like ravel
    flip tril triu transpose sort argsort cumsum cumprod diff normalize nan_to_num real imag conj
"""
OF_FRACTIONS = "sqrt rsqrt reciprocal log log2 log10 log1p arcsin arccos arctanh erfinv"
BINARY = """
    add subtract multiply divide true_divide divide_no_nan floor_divide mod maximum minimum equal not_equal less
    less_equal greater greater_equal hypot logaddexp arctan2 heaviside logical_and logical_or logical_xor isclose append
"""
REDUCTIONS = "sum prod mean max min amax amin any all var std logsumexp median ptp argmax argmin"


def keras_elementwise(ops, x, y, ids):
    fraction = ops.sigmoid(x)
    return [
        *(getattr(ops, name)(x) for name in UNARY.split()),
        *(getattr(ops, name)(fraction) for name in OF_FRACTIONS.split()),
        *(getattr(ops, name)(x, y) for name in BINARY.split()),
        ops.power(fraction, y), x**2, 2**x, ops.round(x, 1), ops.clip(x, -0.5, 1), ops.threshold(x, 0.1, 2),
        ops.where(x > 0, x, 0.5), ops.cast(x * 5, "int32"), ops.saturate_cast(x * 200, "uint8"), ops.full_like(x, 3),
        ops.gelu(x, approximate=False), ops.leaky_relu(x, 0.5), ops.softmax(x, axis=(1, 2)), -x, abs(x), 1 / y,
    ]  # fmt: skip


def keras_promotion(ops, x, y, ids):
    flags = ids > 3
    small = ops.cast(ids, "uint8")
    return [
        ids + 1, ids * 0.5, ids / 2, ids // 2, ids % 3, -ids // 4, ids**2, flags + ids, flags * 2.5, small + ids,
        ops.sum(flags), ops.sum(small, 1), ops.mean(ids, 1), ops.sqrt(ids), x[:, :, 0] * ids, flags & (ids < 8),
        ops.cast(x, "float16") * 2, ops.cast(x, "float16") + y, x * np.arange(6, dtype=np.float32), ~flags,
        ops.bitwise_and(ids, 6), ops.left_shift(ids, 2), ops.maximum(ids, 2.5), ops.cumsum(ids, 1),
    ]  # fmt: skip


def keras_reductions(ops, x, y, ids):
    return [
        *(getattr(ops, name)(x, axis=1) for name in REDUCTIONS.split()),
        *(getattr(ops, name)(x, axis=None, keepdims=True) for name in REDUCTIONS.split()),
        *ops.moments(x, [1, 2]), *ops.top_k(x, 2), ops.count_nonzero(ids, 1), ops.average(x, 2, y * y + 1),
        ops.norm(x, axis=1), ops.norm(x, 1, -1, True), ops.normalize(x, 1, 3), ops.sort(x, 1), ops.argsort(x, 1),
        ops.matmul(x, ops.swapaxes(y, 1, 2)), ops.einsum("bij,bik", x, y), ops.einsum("...j,...j->...", x, y),
        ops.dot(x, np.ones((6, 2), np.float32)), ops.tensordot(x, y, [[1, 2], [1, 2]]), ops.outer(ids, ids),
        ops.rms_normalization(x), ops.layer_normalization(x, axis=1),
    ]  # fmt: skip


def keras_shapes(ops, x, y, ids):
    return [
        ops.reshape(x, (-1, 8, 3)), ops.expand_dims(x, -2), ops.squeeze(x[:, :1], 1), ops.transpose(x, (0, 2, 1)),
        ops.moveaxis(x, 0, 2), ops.moveaxis(x, [0, 1], [2, 0]), ops.concatenate([x, y], 1), ops.stack([x, y], -1),
        ops.hstack([x, y]), ops.vstack([x, y]), ops.tile(x, (2, 3)), ops.repeat(x, 2, 1), ops.roll(x, 2, 1),
        ops.repeat(x, [1, 0, 2, 1], 1), ops.flip(x, 1), *ops.split(x, 2, 1), *ops.split(x, [1, 4], 2),
        *ops.unstack(x, axis=1), ops.pad(x, ((0, 0), (1, 2), (0, 1)), constant_values=3),
        ops.pad(x, ((0, 0), (1, 2), (2, 0)), "reflect"), ops.pad(x, ((0, 0), (2, 2), (2, 0)), "symmetric"),
        x[:, -1], x[..., None, ::-2], x[0], x[:, 1:3, 4], ops.take(x, [0, -1], 2), ops.one_hot(ids, 10),
        ops.one_hot(ids, 7, axis=1), ops.take_along_axis(x, ops.argsort(y)[..., :2], 2), ops.tril(x, 1),
        ops.broadcast_to(ops.sum(x, 0), (2, 4, 6)), ops.take(np.arange(10, dtype=np.float32), ids),
    ]  # fmt: skip


def keras_images(ops, x, y, ids):
    images = ops.sigmoid(ops.reshape(x, (-1, 4, 2, 3)))
    kernel = np.linspace(-1, 1, 24, dtype=np.float32).reshape(2, 2, 3, 2)
    statistics = np.float32([1, 2, 3])
    return [
        ops.conv(images, kernel, padding="same"), ops.depthwise_conv(images, kernel), ops.max_pool(images, 2),
        ops.average_pool(images, 2, 1, "same"), ops.image.resize(images, (5, 5)), ops.image.rgb_to_grayscale(images),
        ops.image.rgb_to_hsv(images), ops.image.hsv_to_rgb(images), ops.image.extract_patches(images, 2),
        ops.batch_normalization(images, statistics, statistics, -1), ops.space_to_depth(images, 2),
        ops.depth_to_space(ops.reshape(x, (-1, 3, 1, 8)), 2), ops.multi_hot(ids, 10), ops.dstack([x, y]),
        ops.dot_product_attention(images, images * 2, images - 1, is_causal=True),
    ]  # fmt: skip


def tf_elementwise(tf, x, y, ids):
    fraction = tf.sigmoid(x)
    unary = "abs negative sign square exp expm1 floor ceil round sin cos tanh atan erf softplus log_sigmoid is_finite"
    binary = "add subtract multiply divide maximum minimum squared_difference floordiv floormod less equal atan2"
    return [
        *(getattr(tf.math, name)(x) for name in unary.split()),
        *(getattr(tf.math, name)(x, y) for name in binary.split()),
        *(getattr(tf.math, name)(fraction) for name in ["sqrt", "rsqrt", "log", "log1p", "reciprocal", "asin"]),
        *(getattr(tf.nn, name)(x) for name in ["relu", "relu6", "elu", "selu", "gelu", "silu", "softmax", "softsign"]),
        x + 1, 1 - x, x * [1, 2, 3, 4, 5, 6], x / 255.0, 2 / y, x**2, -x, x > 0, tf.not_equal(ids, 0), ids / 2,
        ids // 2, (x > 0) & (y > 0), ~(x > 0), tf.nn.leaky_relu(x, 0.1), tf.clip_by_value(x, -1, 0.5),
        tf.cast(ids, tf.float32),
        tf.where(x > 0, x, y), tf.zeros_like(ids), tf.ones_like(x, tf.int32), tf.add_n([x, y, x]), tf.identity(x),
        tf.stop_gradient(x), tf.nn.log_softmax(x, 1), tf.nn.bias_add(x, np.arange(6, dtype=np.float32)),
    ]  # fmt: skip


def tf_reductions(tf, x, y, ids):
    names = ["sum", "mean", "max", "min", "prod", "std", "variance", "logsumexp"]
    return [
        *(getattr(tf.math, f"reduce_{name}")(x, axis=[1, 2], keepdims=name < "n") for name in names),
        tf.reduce_mean(ids, 1), tf.reduce_any(x > 1, -1), tf.argmax(x, -1), tf.argmin(x, 1, tf.int32),
        tf.norm(x, axis=1),
        tf.cumsum(x, 1, reverse=True), tf.math.l2_normalize(x, -1), *tf.math.top_k(x, 2), *tf.nn.moments(x, [1]),
        tf.matmul(x, y, transpose_b=True), x @ np.ones((6, 2), np.float32), tf.tensordot(x, y, [[2], [2]]),
        tf.sort(x), tf.argsort(x, direction="DESCENDING"),
    ]  # fmt: skip


def tf_shapes(tf, x, y, ids):
    batch = tf.shape(x)[0]
    return [
        tf.reshape(x, [batch, -1]), tf.expand_dims(x, 1), tf.squeeze(x[:, :1], 1), tf.transpose(x, [0, 2, 1]),
        tf.concat([x, y], -1), tf.stack([x, y], 1), *tf.split(x, 2, -1), *tf.split(x, [1, -1], 1),
        *tf.unstack(x, axis=1),
        tf.tile(x, [1, 2, 1]), tf.repeat(x, 2, 1), tf.roll(x, 1, 2), tf.reverse(x, [1]), x[:, -1], x[:, tf.newaxis],
        x[:, : batch - 1, ::-1], tf.pad(x, [[0, 0], [1, 2], [0, 1]], "REFLECT"), tf.one_hot(ids, 10),
        tf.gather(x, [2, 0], axis=2), tf.gather(x, ids % 6, axis=2, batch_dims=1), tf.range(batch),
        tf.zeros([batch, 2]),
        tf.fill([batch, 3], 1.5), tf.broadcast_to(x[:1], [batch, 4, 6]), tf.slice(x, [0, 1, 2], [-1, 2, 3]),
        tf.linalg.band_part(x, -1, 0), tf.concat([x], 0),
    ]  # fmt: skip


def tf_images(tf, x, y, ids):
    images = tf.sigmoid(tf.reshape(x, (-1, 4, 2, 3)))
    return [
        tf.image.resize(images, (5, 5)), tf.image.resize(images, tf.shape(y)[1:], "nearest"),
        tf.image.rgb_to_grayscale(images), tf.image.flip_left_right(images), tf.nn.space_to_depth(images, 2),
        tf.nn.depth_to_space(tf.reshape(x, (-1, 3, 1, 8)), 2), tf.nn.max_pool2d(images, 2, 1, "SAME"),
        tf.nn.avg_pool(images, [1, 2, 2, 1], [1, 2, 2, 1], "VALID"),
        tf.image.extract_patches(images, [1, 2, 2, 1], [1, 1, 1, 1], [1, 1, 1, 1], "SAME"),
    ]  # fmt: skip


def check_functions(make, functions, keras, writer, folder):
    inputs = [keras.Input((4, 6)), keras.Input((4, 6)), keras.Input((4,), dtype="int32")]
    check(keras.Model(inputs, make(functions, *inputs)), writer, folder)


@pytest.mark.slow
@pytest.mark.parametrize("writer", KERAS_3)
@pytest.mark.parametrize("make", [keras_elementwise, keras_promotion, keras_reductions, keras_shapes, keras_images])
def test_keras_ops(make, writer, tmp_path):
    keras = library(writer)
    check_functions(make, keras.ops, keras, writer, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("writer", KERAS_2)
@pytest.mark.parametrize("make", [tf_elementwise, tf_reductions, tf_shapes, tf_images])
def test_tensorflow_functions(make, writer, tmp_path):
    check_functions(make, pytest.importorskip("tensorflow"), library(writer), writer, tmp_path)


@pytest.mark.slow
def test_a_variational_autoencoder_draws_its_noise(tmp_path):
    keras = library("tf_keras.h5")
    tf = pytest.importorskip("tensorflow")
    mean = keras.Input((5000,), name="mean")
    draws = [mean + tf.random.normal(tf.shape(mean), stddev=2.0), tf.random.uniform(tf.shape(mean), 1, 3)]
    graph = gp.load(save(keras.Model(mean, draws), "tf_keras.h5", tmp_path))
    normal, uniform = gp.Session(graph).run({"mean": np.full((2, 5000), 7, np.float32)}).values()
    assert [normal.mean(), normal.std(), uniform.min(), uniform.max()] == pytest.approx([7, 2, 1, 3], abs=0.15)


@pytest.mark.parametrize("writer", ["keras.keras", pytest.param("tf_keras.h5", marks=pytest.mark.slow)])
def test_no_gradient_passes_a_stop(writer, tmp_path):
    keras = library(writer)
    functions = keras.ops if writer in KERAS_3 else pytest.importorskip("tensorflow")
    x = keras.Input((3,), name="x")
    graph = gp.load(save(keras.Model(x, x * functions.stop_gradient(x)), writer, tmp_path))
    point = np.float32([[1, -2, 3]])
    slopes = gp.Session(gp.grad(graph, wrt="x")).run({"x": point})["x_grad"]
    np.testing.assert_array_equal(slopes, point)


@pytest.mark.slow
def test_padding_with_a_computed_value(tmp_path):
    keras = library("keras.keras")
    x = keras.Input((3,))
    check(keras.Model(x, keras.ops.pad(x, [[0, 0], [1, 2]], constant_values=keras.ops.max(x))), "keras.keras", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda tf, x: tf.nn.max_pool(x, [1, 1, 1, 3], [1, 1, 1, 3], "VALID"), "across channels"),
        (lambda tf, x: tf.image.rgb_to_grayscale(tf.cast(x, "uint8")), "not for uint8"),
    ],
)
def test_a_variant_that_is_not_implemented_is_refused(function, message, tmp_path):
    keras = library("tf_keras.h5")
    x = keras.Input((2, 2, 3))
    model = keras.Model(x, function(pytest.importorskip("tensorflow"), x))
    with pytest.raises(gp.Unsupported, match=message):
        gp.load(save(model, "tf_keras.h5", tmp_path))
