"""Numeric ops on inputs that TensorFlow rejects, on missing values, and where the last bit shows."""

import itertools

import numpy as np
import pytest

import graphport as gp
from tests.tensorflow_import.oracle import check, load, run, tf
from tests.tensorflow_import.sweep import sweep

raw = tf.raw_ops


def floats(*rows):
    return np.array(rows, np.float32)


def ints(*rows):
    return np.array(rows, np.int32)


SINGULAR = floats([1, 2], [2, 4])
COLUMN = floats([1], [2])
IMAGE = np.arange(16, dtype=np.float32).reshape(1, 4, 4, 1)
BOX = floats([0, 0, 1, 1])


def crop(boxes, images, size):
    return tf.image.crop_and_resize(IMAGE, boxes, images, size)


def suppress(limit, overlap, sigma):
    return tf.image.non_max_suppression_with_scores(BOX, [1.0], limit, overlap, 0.0, sigma)


def deconvolve(sizes):
    return raw.Conv2DBackpropInput(
        input_sizes=sizes, filter=np.ones((1, 1, 1, 1), np.float32), out_backprop=IMAGE, strides=[1] * 4, padding="SAME"
    )


def round_trip(least, most):
    return raw.QuantizeAndDequantizeV2(input=COLUMN, input_min=least, input_max=most, range_given=True)


REJECTED = {
    "inverse": ("invertible", tf.linalg.inv, SINGULAR),
    "inverse by rounding": ("invertible", tf.linalg.inv, floats([1, 2, 3], [4, 5, 6], [7, 8, 9])),
    "solve": ("invertible", tf.linalg.solve, SINGULAR, COLUMN),
    "lu": ("invertible", lambda a: tf.linalg.lu(a)[1], SINGULAR),
    "banded": ("invertible", tf.linalg.banded_triangular_solve, floats([1, 0], [2, 0]), COLUMN),
    "least squares": (
        "full rank",
        lambda a: raw.MatrixSolveLs(matrix=a, rhs=COLUMN, l2_regularizer=np.float64(0)),
        SINGULAR,
    ),
    "eigenvalues": ("finite", tf.linalg.eigvalsh, floats([np.nan, 0], [0, 1])),
    "division": ("zero", tf.math.floordiv, ints(1, 2), ints(1, 0)),
    "remainder": ("zero", tf.math.floormod, ints(1, 2), ints(1, 0)),
    "power": ("exponent", tf.pow, ints(2, 1), ints(-1, 1)),
    "box index": ("box indices", crop, BOX, ints(-1), ints(2, 2)),
    "box": ("finite", crop, BOX * np.nan, ints(0), ints(2, 2)),
    "crop size": ("positive", crop, BOX, ints(0), ints(0, 2)),
    "new size": ("positive", lambda size: raw.ResizeArea(images=IMAGE, size=size), ints(0, 2)),
    "limit": ("negative", suppress, np.int32(-1), np.float32(0.5), np.float32(0)),
    "overlap": ("from 0 to 1", suppress, np.int32(1), np.float32(2), np.float32(1)),
    "sigma": ("negative", suppress, np.int32(1), np.float32(0.5), np.float32(-1)),
    "no boxes": ("box", lambda boxes: tf.image.sample_distorted_bounding_box([4, 4, 1], boxes), BOX[None, :0]),
    "label": ("labels", tf.nn.sparse_softmax_cross_entropy_with_logits, ints(0, -1), SINGULAR),
    "axes": ("range", tf.reduce_sum, SINGULAR, ints(2)),
    "axis": ("range", tf.argmax, SINGULAR, np.int32(2)),
    "bias": ("bias", tf.nn.bias_add, SINGULAR, floats(1)),
    "terms": ("one shape", lambda *terms: tf.add_n(terms), floats(1, 2), floats(1)),
    "condition": ("shape", tf.compat.v1.where, np.array([True]), floats(1, 2), floats(3, 4)),
    "cross": ("3 elements", tf.linalg.cross, floats(1, 2, 3, 4), floats(1, 2, 3, 4)),
    "deconvolution": ("size", deconvolve, ints(1, 3, 3, 1)),
    "random range": ("empty", lambda low: tf.random.uniform([2], low, 1, tf.int32), np.int32(3)),
    "quantized range": ("range", round_trip, np.float32(3), np.float32(1)),
    "length": ("length", lambda lengths: tf.nn.ctc_greedy_decoder(SINGULAR[:, None], lengths)[1], ints(3)),
}


@pytest.mark.parametrize("name", REJECTED)
def test_what_tensorflow_rejects_fails(name):
    cause, function, *arrays = REJECTED[name]
    with pytest.raises(tf.errors.OpError):
        function(*map(tf.constant, arrays))
    graph = load(function, *arrays, shapes="dynamic")
    with pytest.raises(gp.GraphportError, match=cause):
        run(graph, {port.name: np.asarray(x) for port, x in zip(graph.inputs, arrays)}, export=False)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_badly_scaled_matrices_are_not_singular(dtype):
    check(tf.linalg.inv, np.array([[[1e15, 1e-15], [0, 1e-15]], [[1, 1], [1, 1 + 2**-20]]], dtype), shapes=["static"])


def test_nan_spreads_through_an_inverse():
    check(tf.linalg.inv, floats([1, 1], [1, np.nan]), shapes=["static"])


def with_gaps(dice, *shape):
    x = dice.normal(*shape)
    return np.where(dice.uniform(0, 1, *shape) < 0.15, np.float32(np.nan), x)


@sweep(2)
def test_bilinear_keeps_gaps_in_place(dice):
    mode = dice.pick({}, {"align_corners": True}, {"half_pixel_centers": True})
    size = dice.ints(1, 14, 2)
    return lambda x: raw.ResizeBilinear(images=x, size=size, **mode), with_gaps(dice, 1, *dice.ints(2, 7, 2), 2)


@sweep()
def test_max_pool_passes_over_gaps(dice):
    settings = dice.int(1, 3), dice.int(1, 2), dice.pick("SAME", "VALID")
    return lambda x: tf.nn.max_pool(x, *settings), with_gaps(dice, 2, 6, 7, 3)


@sweep()
def test_hsv_of_gaps(dice):
    return tf.image.rgb_to_hsv, abs(with_gaps(dice, 40, 3))


@pytest.mark.parametrize("adjust", [tf.image.adjust_hue, tf.image.adjust_saturation])
def test_color_adjustments_of_gaps(adjust):
    pixels = list(itertools.product([np.nan, -0.3, 0, 0.2, 0.5, 0.9], repeat=3))
    check(lambda x: adjust(x, 0.4), floats(pixels), shapes=["static"])


def test_feature_maps_keep_the_fast_ops():
    def layers(x):
        features = tf.nn.relu(tf.nn.conv2d(x, np.ones((1, 1, 1, 2), np.float32), 1, "SAME"))
        return tf.image.resize(tf.nn.max_pool(features, 2, 2, "VALID"), [6, 6])

    op_types = {node.op_type for node in check(layers, IMAGE, shapes=["static"]).nodes()}
    assert "Resize" in op_types
    assert "Where" not in op_types


@pytest.mark.parametrize("pool", [tf.nn.max_pool, tf.nn.avg_pool])
def test_no_window_fits_a_short_input(pool):
    graph = load(lambda x: pool(x, 5, 2, "VALID"), IMAGE, shapes="dynamic")
    for [y] in run(graph, {graph.inputs[0].name: IMAGE}):
        assert y.shape == pool(IMAGE, 5, 2, "VALID").shape


SMOOTHING = {
    "bilinear": lambda x: tf.image.resize(x, [23, 17]),
    "crop": lambda x: tf.image.crop_and_resize(x, [[0.1, 0.1, 0.9, 0.8]], [0], [23, 17]),
    "pool": lambda x: tf.nn.avg_pool(tf.cast(x, tf.float32), 3, 2, "SAME"),
}


@pytest.mark.parametrize("smooth", SMOOTHING.values(), ids=SMOOTHING)
def test_even_areas_keep_their_bytes(smooth, rng):
    image = np.kron(rng.integers(1, 256, (1, 3, 2, 3)), np.ones((1, 5, 7, 1))).astype(np.uint8)
    check(lambda x: tf.cast(tf.clip_by_value(smooth(x), 0, 255), tf.uint8), image)


def quantize_and_dequantize(op):
    return lambda x, least, most: op(input=x, input_min=least[0], input_max=most[0], range_given=True)


SIMULATIONS = {
    "args": lambda x, least, most: tf.quantization.fake_quant_with_min_max_args(x, 0, 6),
    "vars": lambda x, least, most: tf.quantization.fake_quant_with_min_max_vars(x, least[0], most[0], 4),
    "channels": tf.quantization.fake_quant_with_min_max_vars_per_channel,
    "v2": quantize_and_dequantize(raw.QuantizeAndDequantizeV2),
    "v4": quantize_and_dequantize(raw.QuantizeAndDequantizeV4),
}


def gradients(graph, arrays, names):
    backward = gp.grad(graph, of=graph.outputs[0].name, wrt=names)
    feeds = {port.name: x for port, x in zip(graph.inputs, arrays)}
    feeds |= {port.name: np.ones_like(arrays[0]) for port in backward.inputs if port.name not in feeds}
    results = gp.Session(backward).run({port.name: feeds[port.name] for port in backward.inputs})
    return [value for name, value in results.items() if name.endswith("_grad")]


@pytest.mark.parametrize("name", SIMULATIONS)
def test_gradients_pass_straight_through_simulated_quantization(name, tmp_path):
    arrays = [floats([-3, 0.3], [0, 1.1], [2.2, 7], [6, -0.4]), floats(-1, -0.5), floats(2, 3)]
    tensors = [tf.constant(x) for x in arrays]
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        y = SIMULATIONS[name](*tensors)
    expected = tape.gradient(y, tensors, unconnected_gradients="zero")
    graph = load(SIMULATIONS[name], *arrays)
    names = [port.name for port in graph.inputs]
    for ours, theirs in zip(gradients(graph, arrays, names), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)

    gp.save(graph, tmp_path / "model.onnx")
    written = gp.load(tmp_path / "model.onnx")
    if name in ("v2", "v4"):
        with pytest.raises(gp.GraphportError):
            gradients(written, arrays, names[:1])
    else:
        np.testing.assert_allclose(gradients(written, arrays, names[:1])[0], expected[0], rtol=1e-6)


def test_quantized_weights_are_folded(tmp_path, rng):
    w = rng.standard_normal((4, 3)).astype(np.float32)
    graph = load(lambda x: x @ tf.quantization.fake_quant_with_min_max_vars(w, -1, 1), floats([1, 2, 3, 4]))
    gp.save(graph, tmp_path / "model.onnx")
    assert [node.op_type for node in gp.load(tmp_path / "model.onnx").nodes()] == ["MatMul"]
