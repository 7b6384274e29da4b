"""Models as users write and convert them. Each row builds one, and says how it is converted."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
import tf_keras as keras
from tf_keras import layers

OPS = tf.lite.OpsSet


@dataclass
class Recipe:
    build: Callable
    mode: str  # one of float, float16, dynamic, int8, uint8, int8_float, 16x8, int4, sparse, flex, lists


RECIPES: dict[str, Recipe] = {}


def model(*modes):
    def register(build):
        for mode in modes:
            RECIPES[f"{build.__name__}-{mode}"] = Recipe(build, mode)
        return build

    return register


def example(shape, dtype, rng, unknown=3):
    """Integers are small, so that they serve as indices."""
    shape = [unknown if size is None or size < 0 else size for size in shape]
    if np.dtype(dtype).kind in "OS":
        return rng.choice([b"red", b"green", b"blue", b"other"], shape)
    if np.dtype(dtype).kind == "f":
        return rng.uniform(-1, 1, shape).astype(dtype)
    if dtype in (np.int8, np.uint8):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape).astype(dtype)
    return rng.integers(0, 2 if dtype == np.bool_ else 8, shape).astype(dtype)


def convert(name):
    module = _source(name)
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder, signatures=module.serve)
        converter = tf.lite.TFLiteConverter.from_saved_model(folder)
        _configure(converter, RECIPES[name].mode, module.serve.input_signature)
        return converter.convert()


def run_source(name, feeds):
    module = _source(name)
    results = module.serve(*(feeds[spec.name] for spec in module.serve.input_signature))
    return {key: y.numpy() for key, y in results.items()}


def _source(name):
    recipe = RECIPES[name]
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    built = recipe.build()
    if not isinstance(built, keras.Model):
        return built
    _vary(built, sparse=recipe.mode == "sparse")
    specs = [tf.TensorSpec(x.shape, x.dtype, x.name) for x in built.inputs]
    return _module(lambda *xs: built(list(xs) if len(xs) > 1 else xs[0]), *specs, keep=built)


def _vary(net, sparse):
    """Fresh biases and statistics are 0 or 1, and would hide faults."""
    rng = np.random.default_rng(0)
    for weight in net.weights:
        if len(weight.shape) == 1 or "alpha" in weight.name:
            weight.assign_add(rng.uniform(0, 0.3, weight.shape).astype(np.float32))
        elif sparse:
            kept = rng.random([*weight.shape[:-2], weight.shape[-2] // 4 + 1, weight.shape[-1]]) < 0.2
            weight.assign(weight * np.repeat(kept, 4, -2)[..., : weight.shape[-2], :])


def _configure(converter, mode, specs):
    rng = np.random.default_rng(1)
    if mode in ("float16", "dynamic", "int8", "uint8", "int8_float", "16x8", "int4"):
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if mode in ("int8", "uint8", "int8_float", "16x8", "int4"):
        feeds = [{s.name: example(s.shape, s.dtype.as_numpy_dtype, rng, 1) for s in specs} for _ in range(20)]
        converter.representative_dataset = lambda: feeds
    if mode in ("int8", "uint8"):
        converter.inference_input_type = converter.inference_output_type = tf.as_dtype(mode)
    if mode == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if mode == "16x8":
        wide = OPS.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
        converter.target_spec.supported_ops = [wide, OPS.TFLITE_BUILTINS]
    if mode == "int4":
        converter._experimental_low_bit_qat = True
    if mode == "sparse":
        converter.optimizations = [tf.lite.Optimize.EXPERIMENTAL_SPARSITY]
    if mode in ("flex", "lists"):
        converter.target_spec.supported_ops = [OPS.TFLITE_BUILTINS, OPS.SELECT_TF_OPS]
        converter._experimental_lower_tensor_list_ops = mode != "lists"


def _named(outputs):
    return {f"y{index}": y for index, y in enumerate(tf.nest.flatten(outputs))}


def _module(function, *specs, keep=None):
    module = tf.Module()
    module.kept = keep
    module.serve = tf.function(lambda *xs: _named(function(*xs)), input_signature=specs)
    return module


def _spec(*shape, dtype=tf.float32, name="x"):
    return tf.TensorSpec(shape, dtype, name)


def _chain(shape, *steps, batch=None, dtype="float32"):
    return keras.Sequential([keras.Input(shape, batch, name="x", dtype=dtype), *steps])


# Images


@model("float", "float16", "dynamic", "int8", "uint8", "16x8")
def inverted_residual():
    x = keras.Input((17, 16, 3), name="x")
    stem = layers.ReLU(6)(layers.BatchNormalization()(layers.Conv2D(16, 3, 2, "same")(x)))
    y = layers.Conv2D(96, 1, activation="relu6")(stem)
    y = layers.DepthwiseConv2D(5, padding="same")(y)
    y = y * tf.nn.relu6(y + 3) * (1 / 6)
    gate = layers.Dense(96, "sigmoid")(layers.Dense(24, "relu")(layers.GlobalAveragePooling2D()(y)))
    y = stem + layers.Conv2D(16, 1)(y * gate[:, None, None])
    return keras.Model(x, layers.Dense(70)(layers.GlobalMaxPooling2D()(y)))


@model("float", "int8")
def inception():
    x = keras.Input((15, 15, 4), name="x")
    branches = [
        layers.Conv2D(4, (1, 7), padding="same", activation="swish")(x),
        layers.Conv2D(8, 3, padding="same", dilation_rate=2, activation="elu")(x),
        layers.Conv2D(8, 3, padding="same", groups=2)(x),
        layers.AveragePooling2D(3, 1, "same")(x),
    ]
    y = layers.MaxPooling2D(3, 2, "same")(layers.Concatenate()(branches))
    return keras.Model(x, layers.Dense(5, "softmax")(layers.Flatten()(layers.ZeroPadding2D(((0, 1), (2, 0)))(y))))


@model("float", "int8_float", "float16")
def generator():
    return _chain(
        (6,),
        layers.Dense(3 * 3 * 8),
        layers.Reshape((3, 3, 8)),
        layers.Conv2DTranspose(8, 4, 2, "same"),
        layers.LeakyReLU(0.2),
        layers.Conv2DTranspose(6, 3, (2, 3), "valid", activation="relu"),
        layers.Conv2DTranspose(3, 3, 2, "same", activation="tanh", use_bias=False),
    )


@model("float")
def any_size():
    x = keras.Input((None, None, 3), name="x")
    y = layers.Conv2D(4, 3, 2, "same", activation="relu")(x)
    y = layers.Conv2D(4, 3, padding="same", dilation_rate=2)(layers.MaxPooling2D(2, padding="same")(y))
    y = layers.Conv2DTranspose(2, 3, 2, "same")(layers.UpSampling2D(2)(y))
    return keras.Model(x, tf.image.resize(y, tf.shape(x)[1:3]))


@model("float", "int8")
def super_resolution():
    x = keras.Input((6, 5, 3), name="x")
    y = layers.PReLU(shared_axes=[1, 2])(layers.Conv2D(12, 3)(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], "REFLECT")))
    base = layers.UpSampling2D(2, interpolation="bilinear")(x)
    return keras.Model(x, tf.clip_by_value(tf.nn.depth_to_space(y, 2) + base, -1, 1))


@model("float", "int8_float")
def yolo_head():
    x = keras.Input((8, 8, 3), 1, name="x")
    y = layers.Conv2D(14, 3, padding="same", activation="swish")(tf.nn.space_to_depth(x, 2))
    centers, sizes, scores = tf.split(tf.reshape(y, [1, 32, 7]), [2, 2, 3], -1)
    boxes = tf.concat([tf.sigmoid(centers) * 2 - 0.5, tf.exp(sizes)], -1)
    return keras.Model(x, [tf.transpose(boxes, [0, 2, 1]), tf.reduce_max(tf.sigmoid(scores), -1)])


@model("float")
def convnext_block():
    x = keras.Input((8, 8, 8), 2, name="x")
    y = layers.LayerNormalization()(layers.DepthwiseConv2D(7, padding="same")(x))
    y = layers.Dense(8)(layers.Dense(32, "gelu")(y))
    return keras.Model(x, layers.GroupNormalization(2)(x + y))


@model("float")
def alexnet():
    x = keras.Input((13, 13, 3), name="x")
    y = tf.nn.local_response_normalization(layers.Conv2D(8, 5, 2, activation="relu")(x), 2, 2.0, 0.1, 0.75)
    return keras.Model(x, tf.nn.log_softmax(layers.Dense(4)(layers.Flatten()(layers.Cropping2D(1)(y)))))


@model("float")
def video():
    return _chain((5, 7, 6, 2), layers.Conv3D(3, 3, (1, 2, 2), "same", activation="relu"), layers.UpSampling3D(2))


@model("sparse")
def pruned():
    return _chain((6, 6, 16), layers.Conv2D(16, 1, activation="relu"), layers.Flatten(), layers.Dense(8))


@model("int8_float", "int4")
def quantization_aware():
    rng = np.random.default_rng(0)
    kernel = rng.uniform(-1, 1, (3, 3, 2, 4)).astype(np.float32)
    matrix = rng.uniform(-1, 1, (36, 6)).astype(np.float32)

    def rounded(x, limit, **options):
        return tf.quantization.fake_quant_with_min_max_vars(x, -limit, limit, **options)

    def net(x):
        y = tf.nn.conv2d(rounded(x, 1.0), rounded(kernel, 1.0, num_bits=4, narrow_range=True), 1, "VALID")
        y = tf.reshape(rounded(y, 4.0), [-1, 36])
        return rounded(y @ rounded(matrix, 1.0, num_bits=4, narrow_range=True), 16.0)

    return _module(net, _spec(1, 5, 5, 2))


# Sequences and text


@model("float", "dynamic", "int8")
def stacked_lstm():
    steps = [layers.LSTM(40, return_sequences=True), layers.LSTM(8), layers.Dense(3)]
    return _chain((6, 30), *steps, batch=1)


@model("float")
def bidirectional_lstm():
    return _chain((5, 3), layers.Bidirectional(layers.LSTM(4, return_sequences=True)), layers.Dense(2), batch=2)


@model("float")
def backward_lstm():
    return _chain((5, 3), layers.LSTM(4, go_backwards=True, return_sequences=True), batch=2)


@model("float", "dynamic")
def gru():
    return _chain((5, 40), layers.GRU(32, return_sequences=True), layers.SimpleRNN(3), batch=2)


@model("lists")
def lstm_of_any_length():
    return _chain((None, 3), layers.LSTM(4, return_sequences=True), layers.GRU(3))


@model("float")
def stateful_gru():
    return _chain((4, 3), layers.GRU(4, stateful=True), batch=1)


@model("float", "int8")
def wavenet():
    x = keras.Input((20, 4), name="x")
    y = x
    for rate in (1, 2):
        signal = layers.Conv1D(4, 2, padding="causal", dilation_rate=rate, activation="tanh")(y)
        y = y + signal * layers.Conv1D(4, 2, padding="causal", dilation_rate=rate, activation="sigmoid")(y)
    return keras.Model(x, layers.AveragePooling1D(3)(layers.SeparableConv1D(3, 3, 2)(y)))


@model("float", "float16", "dynamic", "int8_float")
def bert():
    ids = keras.Input((6,), dtype="int32", name="ids")
    x = layers.Embedding(40, 32)(ids) + layers.Embedding(6, 32)(tf.range(6))
    y = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 16)(x, x))
    y = layers.LayerNormalization()(y + layers.Dense(32)(layers.Dense(64, "gelu")(y)))
    return keras.Model(ids, [y, layers.Dense(32, "tanh")(y[:, 0])])


@model("flex")
def decoder_of_any_length():
    ids = keras.Input((None,), dtype="int32", name="ids")
    x = layers.Embedding(8, 8, mask_zero=True)(ids)
    y = layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
    y = y * tf.math.rsqrt(tf.reduce_mean(tf.square(y), -1, keepdims=True) + 1e-6)
    return keras.Model(ids, [y, tf.argmax(layers.Dense(8)(y), -1)])


@model("float")
def recommender():
    user = keras.Input((), dtype="int64", name="user")
    history = keras.Input((4,), dtype="int32", name="history")
    taste = layers.Embedding(8, 6)(user) + tf.reduce_sum(tf.one_hot(history, 6), 1)
    scores = layers.Dense(9, use_bias=False)(tf.math.l2_normalize(taste, -1))
    return keras.Model([user, history], tf.math.top_k(scores, 3))


@model("float")
def spectrogram():
    def features(x):
        power = tf.abs(tf.signal.stft(x, 32, 16))
        return tf.math.log(power @ tf.signal.linear_to_mel_weight_matrix(5, 17, 8000) + 1e-2)

    return _module(features, _spec(1, 128))


# Programs


@model("float")
def suppression():
    def detect(x):
        boxes = tf.concat([x[:, :2], x[:, :2] + 1 + tf.abs(x[:, 2:4])], 1)
        kept = tf.image.non_max_suppression(boxes, x[:, 4], 5, 0.3, -0.5)
        return tf.gather(boxes, kept), kept

    return _module(detect, _spec(12, 5))


@model("float")
def greedy_search():
    matrix = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)

    def search(x):
        tokens = tf.TensorArray(tf.int32, 5, element_shape=[2])
        for step in tf.range(5):
            x = tf.tanh(x @ matrix) if step % 2 == 0 else x * 2
            tokens = tokens.write(step, tf.argmax(x, 1, tf.int32))
        return tokens.stack(), x

    return _module(tf.function(search), _spec(2, 4))


@model("lists")
def search_until_done():
    def search(x):
        found = tf.TensorArray(tf.float32, 0, dynamic_size=True)
        step = 0
        while tf.reduce_max(tf.abs(x)) < 20:
            x *= 2
            found = found.write(step, x)
            step += 1
        return found.stack()

    return _module(tf.function(search), _spec(None, 3))


@model("float")
def growing_loop():
    def grow(x):
        shapes = [tf.TensorShape([None])]
        return tf.while_loop(lambda y: tf.size(y) < 10, lambda y: [tf.concat([y, y * 2], 0)], [x], shapes)

    return _module(grow, _spec(3))


@model("float")
def running_mean():
    state = [tf.Variable(tf.ones([2, 3]), name="total"), tf.Variable(2.0, name="count")]

    def update(x):
        return state[0].assign_add(x) / state[1].assign_add(1.0)

    return _module(update, _spec(2, 3), keep=state)


@model("float")
def vocabulary():
    pairs = tf.lookup.KeyValueTensorInitializer(["red", "green", "blue"], tf.constant([4, 5, 6], tf.int64))
    table = tf.lookup.StaticHashTable(pairs, -1)
    return _module(table.lookup, _spec(5, dtype=tf.string), keep=table)


@model("float")
def indexing():
    def gather(x, ids):
        rows = tf.gather(x, ids % 4, batch_dims=1)
        updated = tf.tensor_scatter_nd_add(x, [[0], [2]], x[:2] * 2)
        values, positions = tf.unique(tf.reshape(ids, [-1]))
        return rows, updated, values, positions, tf.boolean_mask(x, x > 0), x[..., None, ::-2], tf.roll(x, 1, 1)

    return _module(gather, _spec(3, 4), _spec(3, 2, dtype=tf.int32, name="ids"))


@model("float")
def statistics():
    def describe(x):
        mean, variance = tf.nn.moments(x, [0])
        order = tf.sort(x, direction="DESCENDING")
        return mean, variance, order, tf.reduce_logsumexp(x, 1), tf.cumsum(x, 1, True), tf.round(x * 3) // 2

    return _module(describe, _spec(None, 5))


@model("flex")
def select_ops():
    def mixed(x):
        patches = tf.image.extract_patches(x, [1, 2, 2, 1], [1, 1, 1, 1], [1, 1, 1, 1], "VALID")
        resized = tf.image.resize(x, [6, 7], "bicubic")
        return tf.math.erf(patches), resized, tf.math.cumprod(x, 2), tf.atan(x)

    return _module(mixed, _spec(1, 4, 4, 2))
