"""Keras models, in one major version or both."""

import numpy as np

from tests.tensorflow_import.oracle import tf
from tests.tensorflow_import.zoo.saving import (
    PADDED,
    SENTENCES,
    ids,
    keras_model,
    normal,
    text,
)

SERIES = normal(3, 5, 4), (None, 4)
IMAGE = normal(2, 12, 10, 3), (12, 10, 3)
TOKENS = PADDED, (None,)


@keras_model(2, x=SERIES)
@keras_model(3, x=SERIES)
def recurrent_mix(keras, layers, x):
    y = layers.SimpleRNN(5, return_sequences=True, go_backwards=True)(x)
    y = layers.Bidirectional(layers.GRU(3, return_sequences=True, reset_after=False), merge_mode="sum")(y)
    return layers.RNN([layers.LSTMCell(4), layers.GRUCell(2)])(y)


@keras_model(2, source=TOKENS, target=(PADDED[:, :3] + 1, (None,)))
@keras_model(3, source=TOKENS, target=(PADDED[:, :3] + 1, (None,)))
def seq2seq(keras, layers, source, target):
    embed = layers.Embedding(12, 4, mask_zero=True)
    memory, *state = layers.LSTM(6, return_sequences=True, return_state=True)(embed(source))
    decoded = layers.LSTM(6, return_sequences=True)(embed(target), initial_state=state)
    context = layers.AdditiveAttention()([decoded, memory])
    return layers.TimeDistributed(layers.Dense(12, activation="softmax"))(layers.Concatenate()([decoded, context]))


@keras_model(2, x=(normal(3, 4, 4), (4, 4)))
@keras_model(3, x=(normal(3, 4, 4), (4, 4)))
def lstm_autoencoder(keras, layers, x):
    code = layers.LSTM(3)(layers.Masking()(x))
    return layers.GRU(4, return_sequences=True, unroll=True)(layers.RepeatVector(4)(code))


@keras_model(2, x=IMAGE)
@keras_model(3, x=IMAGE)
def residual_cnn(keras, layers, x):
    y = layers.Conv2D(8, 3, strides=2)(layers.ZeroPadding2D(1)(layers.Rescaling(0.5, 1)(x)))
    y = layers.PReLU(shared_axes=[1, 2], alpha_initializer="uniform")(layers.BatchNormalization()(y))
    z = layers.GroupNormalization(2)(layers.Conv2D(8, 3, padding="same", groups=2)(y))
    y = layers.SpatialDropout2D(0.5)(layers.Add()([y, layers.LeakyReLU()(z)]))
    return layers.Dense(4, "softmax")(layers.GlobalMaxPooling2D()(layers.Cropping2D(1)(y)))


@keras_model(2, x=SERIES)
@keras_model(3, x=SERIES)
def wavenet(keras, layers, x):
    for rate in 1, 2, 4:
        gate, value = (
            layers.Conv1D(4, 2, padding="causal", dilation_rate=rate, activation=a)(x) for a in ("sigmoid", "tanh")
        )
        x = layers.Add()([x, layers.Multiply()([gate, value])])
    x = layers.Conv1DTranspose(3, 3, strides=2, padding="same")(layers.MaxPooling1D(padding="same")(x))
    return layers.SeparableConv1D(2, 3)(layers.UpSampling1D()(x))


@keras_model(3, words=(SENTENCES[:, None], (1,)))
def tf_idf(keras, layers, words):
    vocabulary = ["the", "cat", "a cat", "the cat", "bird"]
    vectorize = layers.TextVectorization(
        output_mode="tf_idf", ngrams=2, vocabulary=vocabulary, idf_weights=[1.0, 2, 3, 4, 5]
    )
    return layers.Dense(2)(vectorize(words))


@keras_model(2, city=(text("Oslo", "Lima", "?")[:, None], (1,)), age=(ids(90, 3, 1, dtype=np.int64), (1,)))
@keras_model(3, city=(text("Oslo", "Lima", "?")[:, None], (1,)), age=(ids(90, 3, 1, dtype=np.int64), (1,)))
def wide_and_deep(keras, layers, city, age):
    known = layers.StringLookup(vocabulary=["Lima", "Oslo"], output_mode="one_hot")(city)
    decade = layers.CategoryEncoding(4, "one_hot")(layers.Discretization([18.0, 40.0, 65.0])(age))
    name = layers.StringLookup(vocabulary=["young", "old"], invert=True)(layers.Discretization([0.0, 50.0])(age))
    return {"score": layers.Dense(1, "sigmoid")(layers.Concatenate()([known, decade])), "name": name}


@keras_model(2, user=(ids(9, 4, 1), (1,)), item=(ids(7, 4, 1), (1,)))
@keras_model(3, user=(ids(9, 4, 1), (1,)), item=(ids(7, 4, 1), (1,)))
def two_towers(keras, layers, user, item):
    tower = keras.Sequential(
        [layers.Flatten(), layers.Dense(5, "selu"), layers.AlphaDropout(0.2), layers.UnitNormalization()]
    )
    return layers.Dot(1, normalize=True)([tower(layers.Embedding(9, 4)(user)), tower(layers.Embedding(7, 4)(item))])


@keras_model(2, x=TOKENS)
@keras_model(3, x=TOKENS)
def masked_attention(keras, layers, x):
    y = layers.Embedding(10, 8, mask_zero=True)(x)
    y = layers.LayerNormalization()(layers.Add()([y, layers.MultiHeadAttention(2, 4)(y, y, use_causal_mask=True)]))
    return layers.Attention(use_scale=True)([y, y])


@keras_model(2, x=(np.abs(normal(2, 9, 14, 3)) * 99, (None, None, 3)))
@keras_model(3, x=(np.abs(normal(2, 9, 14, 3)) * 99, (None, None, 3)))
def augmentation(keras, layers, x):
    steps = [layers.Resizing(8, 8, crop_to_aspect_ratio=True), layers.RandomFlip(), layers.RandomRotation(0.1)]
    steps += [
        layers.CenterCrop(6, 6),
        layers.GaussianNoise(1.0),
        layers.Normalization(mean=[1, 2, 3], variance=[4, 5, 6]),
    ]
    for step in steps:
        x = step(x)
    return x


@keras_model(3, x=(normal(2, 8, 8, 3), (8, 8, 3)))
def vision_transformer(keras, layers, x):
    patches = layers.Dense(8)(layers.Reshape((16, 12))(keras.ops.image.extract_patches(x, 2)))
    y = layers.RMSNormalization()(patches)
    y = patches + layers.GroupQueryAttention(4, 4, 2)(y, y)
    y = layers.EinsumDense("btd,df->btf", (16, 6), activation="silu", bias_axes="f")(y)
    return layers.GlobalAveragePooling1D()(layers.Permute((2, 1))(y))


@keras_model(3, x=(normal(3, 6), (6,)))
def mixture_of_experts(keras, layers, x):
    ops = keras.ops
    weights, chosen = ops.top_k(layers.Dense(4)(x), 2)
    experts = ops.stack([layers.Dense(3, a)(x) for a in ("mish", "hard_swish", "softplus", "celu")], 1)
    picked = ops.take_along_axis(experts, ops.expand_dims(chosen, -1), 1)
    return ops.sum(picked * ops.expand_dims(ops.softmax(weights), -1), 1)


@keras_model(3, x=SERIES)
def custom_cell(keras, layers, x):
    class Cell(layers.Layer):
        state_size, output_size = (3, 1), 3

        def build(self, shape):
            self.kernel = self.add_weight((shape[-1] + 3, 3))

        def call(self, x, states):
            h = keras.ops.tanh(keras.ops.concatenate([x, states[0]], 1) @ self.kernel) / (states[1] + 1)
            return h, [h, states[1] + 1]

    return layers.RNN(Cell(), return_sequences=True, return_state=True)(x)


@keras_model(3, x=(normal(2, 3, 6, 2), (None, 6, 2)))
def video(keras, layers, x):
    y = layers.Bidirectional(layers.ConvLSTM1D(2, 3, padding="same", return_sequences=True))(x)
    return layers.TimeDistributed(keras.Sequential([layers.AveragePooling1D(2), layers.Flatten()]))(y)


@keras_model(3, x=(normal(2, 3, 4, 4, 1), (3, 4, 4, 1)))
def volume_decoder(keras, layers, x):
    y = layers.Conv3DTranspose(2, 3, strides=2, padding="same", activation="elu")(x)
    return layers.UpSampling3D((1, 2, 1))(layers.Cropping3D(1)(y))


@keras_model(3, x=(normal(2, 300), (300,)))
def mel_spectrogram(keras, layers, x):
    return layers.MelSpectrogram(fft_length=64, sequence_stride=32, num_mel_bins=6, sampling_rate=8000)(x)


@keras_model(3, word=(text("a", "bb", "unseen")[:, None], (1,)), number=(ids(99, 3, 1, dtype=np.int64), (1,)))
def hashing(keras, layers, word, number):
    hashed = [
        layers.Hashing(7)(word),
        layers.Hashing(5)(number),
        layers.StringLookup(vocabulary=["a"], num_oov_indices=3)(word),
    ]
    return layers.Embedding(7, 2)(layers.Concatenate()(hashed))


@keras_model(3, x=(normal(3, 6), (6,)))
def mixed_precision(keras, layers, x):
    y = layers.Dense(4, "relu", dtype="mixed_float16", kernel_initializer="ones", use_bias=False)(keras.ops.round(x))
    return layers.Dense(2, dtype="float64")(y)


@keras_model(2, x=IMAGE)
@keras_model(3, x=IMAGE)
def inception_block(keras, layers, x):
    x = layers.Permute((2, 1, 3))(x)
    towers = [
        layers.Conv2D(2, (1, 5), padding="same", activation="gelu")(x),
        layers.DepthwiseConv2D(3, depth_multiplier=2, dilation_rate=2, padding="same", activation="softsign")(x),
        layers.Maximum()([layers.AveragePooling2D(3, 1, "same")(x), layers.MaxPooling2D(2, 1, "same")(x)]),
    ]
    y = layers.ReLU(2.0, 0.1, 0.2)(layers.Concatenate()(towers))
    return layers.UpSampling2D(2, interpolation="bicubic")(layers.Softmax((1, 2))(y))


@keras_model(2, x=(normal(2, 6, 3), (6, 3)))
def locally_connected(keras, layers, x):
    y = layers.ThresholdedReLU(0.1)(layers.LocallyConnected1D(2, 3)(x))
    return layers.Lambda(lambda y: tf.math.reduce_std(y, 1) + tf.norm(y, axis=1))(layers.ActivityRegularization(0.1)(y))


@keras_model(2, a=(text("x", "y", "z"), ()), b=(ids(5, 3, dtype=np.int64), ()))
@keras_model(3, a=(text("x", "y", "z"), ()), b=(ids(5, 3, dtype=np.int64), ()))
def feature_cross(keras, layers, a, b):
    crossed = layers.HashedCrossing(11)((a, b))
    return layers.Embedding(11, 2)(crossed), layers.IntegerLookup(vocabulary=[4, 1], output_mode="one_hot")(b)


@keras_model(2, words=(SENTENCES, ()))
def ragged_text(keras, layers, words):
    tokens = layers.TextVectorization(vocabulary=["a", "cat", "the"], ragged=True)(words)
    return layers.LSTM(3)(layers.Embedding(5, 4)(tokens))


@keras_model(3, words=(SENTENCES, ()))
def characters(keras, layers, words):
    tokens = layers.TextVectorization(vocabulary=list("acdt "), split="character", output_sequence_length=9)(words)
    return layers.GlobalAveragePooling1D()(layers.Embedding(7, 4, mask_zero=True)(tokens))


@keras_model(3, x=(normal(2, 5, 8), (None, 8)))
def rotary_decoder(keras, layers, x):
    class Rotary(layers.Layer):
        def call(self, x):
            ops = keras.ops
            angles = ops.outer(ops.arange(ops.shape(x)[1], dtype="float32"), 100 ** -ops.linspace(0.0, 1.0, 4))
            a, b = ops.split(x, 2, -1)
            y = ops.concatenate(
                [a * ops.cos(angles) - b * ops.sin(angles), b * ops.cos(angles) + a * ops.sin(angles)], -1
            )
            heads = ops.reshape(y, (ops.shape(y)[0], -1, 2, 4))
            mixed = ops.dot_product_attention(heads, heads, heads, is_causal=True)
            return ops.roll(ops.cumsum(ops.tril(ops.reshape(mixed, ops.shape(x))), 1), 1, 1)

    return layers.Dense(6, "glu")(Rotary()(x))


@keras_model(3, x=(normal(3, 4), (4,)))
def quantized(keras, layers, x):
    dense, adapted = layers.Dense(5), layers.Dense(3, lora_rank=2)
    dense.build((None, 4))
    dense.quantize("int8")
    return layers.SpectralNormalization(layers.Dense(2))(adapted(dense(x)))


@keras_model(3, x=(normal(2, 6, 6, 2), (6, 6, 2)))
def warp(keras, layers, x):
    class Warp(layers.Layer):
        def call(self, x):
            grid = keras.ops.stack(keras.ops.meshgrid(keras.ops.linspace(0.0, 4.0, 3), keras.ops.linspace(0.5, 3.0, 3)))
            sampled = keras.ops.image.map_coordinates(x[0, :, :, 0], grid, order=1)
            return sampled, keras.ops.fori_loop(0, 3, lambda i, y: y * 0.5 + 1, keras.ops.sort(x, 1))

    return Warp()(x)
