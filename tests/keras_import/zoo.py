"""Models as users write them. Each function takes `keras` and `keras.layers`, and returns a model, or also inputs."""

import numpy as np

from tests.keras_import.oracle import BOTH, KERAS_2, KERAS_3

ZOO = {}
KERAS_FILES = ("keras.keras", "tf_keras.keras")  # an .h5 file has no place for an adapted vocabulary

REVIEWS = np.array(
    ["A great film, GREAT cast!", "dull; far too long", "", "the cast was dull\nand the film   long", "Café naïve"],
    object,
)


def model(*writers):
    def register(build):
        ZOO[build.__name__] = build, writers or BOTH
        return build

    return register


# Images


@model()
def mnist(keras, L):
    return keras.Sequential([
        keras.Input((12, 12, 1)), L.Conv2D(4, 3, activation="relu"), L.MaxPooling2D(),
        L.Conv2D(6, 3, activation="relu"), L.Flatten(), L.Dropout(0.5), L.Dense(10, activation="softmax"),
    ])  # fmt: skip


@model()
def compiled_and_trained(keras, L):
    net = keras.Sequential([L.Dense(8, activation="relu", input_shape=(4,)), L.BatchNormalization(), L.Dense(3)])
    net.compile("adam", "mse", metrics=["mae"], run_eagerly=True)
    net.fit(np.arange(32.0).reshape(8, 4), np.ones((8, 3)), verbose=0)
    return net


@model()
def built_by_its_first_batch(keras, L):
    net = keras.Sequential([L.Flatten(), L.Dense(5, activation="tanh"), L.Dense(2)])
    x = np.linspace(-1, 1, 24, dtype=np.float32).reshape(4, 2, 3)
    net(x)
    return net, [x]


@model()
def residual(keras, L):
    image = keras.Input((10, 10, 3))
    x = L.Conv2D(4, 3, padding="same", kernel_regularizer="l2", kernel_constraint="max_norm")(image)
    for filters in (4, 8):
        y = L.Activation("relu")(L.BatchNormalization()(L.SeparableConv2D(filters, 3, padding="same")(x)))
        x = L.add([L.MaxPooling2D(3, 2, "same")(y), L.Conv2D(filters, 1, 2, "same")(x)])
    return keras.Model(image, L.Dense(1, "sigmoid")(L.GlobalAveragePooling2D()(x)))


@model()
def squeeze_and_excite(keras, L):
    image = keras.Input((None, None, 4))
    x = L.DepthwiseConv2D(3, 2, "same", activation="swish")(image)
    gate = L.Dense(4, "hard_sigmoid")(L.Dense(2, "relu")(L.GlobalAveragePooling2D()(x)))
    return keras.Model(image, L.Multiply()([x, gate]))


@model()
def unet(keras, L):
    image = keras.Input((8, 8, 3))
    skip = L.Conv2D(4, 3, padding="same", activation="elu")(L.Rescaling(1 / 255)(image))
    x = L.SpatialDropout2D(0.1)(L.Conv2D(8, 3, padding="same")(L.AveragePooling2D(2)(skip)))
    x = L.concatenate([L.Conv2DTranspose(4, 2, 2)(x), L.UpSampling2D(interpolation="bilinear")(x), skip])
    return keras.Model(image, L.Conv2D(3, 1, activation="softmax")(x))


@model()
def generator(keras, L):
    return keras.Sequential([
        keras.Input((8,)), L.Dense(32, use_bias=False), L.BatchNormalization(), L.LeakyReLU(), L.Reshape((2, 2, 8)),
        L.Conv2DTranspose(4, 5, 2, "same", use_bias=False), L.LeakyReLU(0.2), L.Conv2DTranspose(1, 5, 2, "same"),
        L.Activation("tanh"),
    ])  # fmt: skip


@model()
def conditional_discriminator(keras, L):
    image, label = keras.Input((6, 6, 1)), keras.Input((1,), dtype="int32")
    plane = L.Reshape((6, 6, 1))(L.Embedding(10, 36)(label))
    x = L.Conv2D(4, 3, 2, "same", activation=L.LeakyReLU(0.2))(L.Concatenate()([image, plane]))
    return keras.Model([image, label], L.Dense(1)(L.Flatten()(L.GaussianNoise(0.1)(x))))


def _backbone(keras, L):
    image = keras.Input((8, 8, 3))
    x = image
    for _ in range(3):
        x = L.ReLU(6)(L.BatchNormalization()(L.Conv2D(3, 3, padding="same")(x)))
    return keras.Model(image, x, name="backbone")


@model()
def frozen_backbone(keras, L):
    backbone = _backbone(keras, L)
    backbone.trainable = False
    augment = keras.Sequential([L.RandomFlip("horizontal"), L.RandomRotation(0.1)])
    image = keras.Input((8, 8, 3))
    x = L.GlobalAveragePooling2D()(backbone(augment(image), training=False))
    return keras.Model(image, L.Dense(2, name="head")(L.Dropout(0.2)(x)))


@model()
def partly_frozen_backbone(keras, L):
    backbone = _backbone(keras, L)
    for layer in backbone.layers[:5]:
        layer.trainable = False
    return keras.Sequential([backbone, L.Flatten(), L.Dense(2)])


@model()
def thawed_inside_a_frozen_model(keras, L):
    backbone = _backbone(keras, L)
    inner = keras.Sequential([keras.Input((8, 8, 3)), backbone, L.Conv2D(3, 3)])
    inner.trainable = False
    backbone.layers[-3].trainable = True
    return keras.Sequential([keras.Input((8, 8, 3)), inner, L.GlobalMaxPooling2D()])


@model()
def feature_pyramid(keras, L):
    backbone = _backbone(keras, L)
    taps = keras.Model(backbone.input, [backbone.layers[3].output, backbone.output])
    image = keras.Input((8, 8, 3))
    low, high = taps(image)
    head = L.Conv2D(2, 1)
    return keras.Model(image, {"fine": head(low), "coarse": head(L.MaxPooling2D()(high))})


@model()
def siamese(keras, L):
    tower = keras.Sequential([keras.Input((6,)), L.Dense(5, "relu"), L.BatchNormalization(), L.Dense(4)])
    pair = [keras.Input((6,), name="left"), keras.Input((6,), name="right")]
    return keras.Model(pair, L.Dot(1, normalize=True)([tower(each) for each in pair]))


@model()
def autoencoder(keras, L):
    x, code = keras.Input((8,)), keras.Input((2,))
    encoder = keras.Model(x, L.Dense(2, activity_regularizer="l1")(L.Dense(5, "selu")(x)), name="encoder")
    decoder = keras.Model(code, L.Dense(8, "sigmoid")(L.AlphaDropout(0.1)(code)), name="decoder")
    once = decoder(encoder(x))
    return keras.Model(x, [once, decoder(encoder(once))])


@model()
def layer_shared_by_two_models(keras, L):
    shared = L.Dense(4, name="shared")
    towers = [keras.Sequential([keras.Input((4,)), shared, L.Dense(4)]) for _ in range(2)]
    x = keras.Input((4,))
    both = keras.Model(x, towers[1](towers[0](x)))
    y = keras.Input((4,))
    return keras.Model(y, both(y))


@model()
def video(keras, L):
    frame = keras.Sequential([keras.Input((6, 6, 1)), L.Conv2D(2, 3), L.BatchNormalization(), L.Flatten()])
    return keras.Sequential([keras.Input((4, 6, 6, 1)), L.TimeDistributed(frame), L.GRU(3), L.Dense(2)])


@model()
def next_frame(keras, L):
    return keras.Sequential([
        keras.Input((None, 5, 5, 1)), L.ConvLSTM2D(2, 3, padding="same", return_sequences=True, activation="relu"),
        L.BatchNormalization(), L.Conv3D(1, 3, padding="same", activation="sigmoid"),
    ])  # fmt: skip


@model()
def pixels_as_bytes(keras, L):
    image = keras.Input((9, 12, 3), dtype="uint8")
    x = L.Normalization(mean=[0.4, 0.5, 0.6], variance=[0.1, 0.2, 0.3])(L.Rescaling(1 / 255)(L.Resizing(6, 6)(image)))
    return keras.Model(image, L.Conv2D(2, 3)(x))


@model()
def vision_transformer(keras, L):
    image = keras.Input((8, 8, 3))
    x = L.Reshape((-1, 8))(L.Conv2D(8, 4, 4)(image))
    normal = L.LayerNormalization(epsilon=1e-6)(x)
    x = x + L.MultiHeadAttention(2, 4, dropout=0.1)(normal, normal)
    x = x + L.Dense(8)(L.Dense(16, "gelu")(L.LayerNormalization()(x)))
    return keras.Model(image, L.Dense(3)(x[:, 0]))


@model()
def attention_over_images(keras, L):
    x, context = keras.Input((3, 4, 5)), keras.Input((3, 2, 6))
    over_both, scores = L.MultiHeadAttention(2, 3, 4, output_shape=(2, 2))(x, context, return_attention_scores=True)
    return keras.Model([x, context], [over_both, scores, L.MultiHeadAttention(2, 3, attention_axes=2)(x, context)])


# Sequences


@model()
def sentiment(keras, L):
    return keras.Sequential([
        keras.Input((None,), dtype="int32"), L.Embedding(10, 4, mask_zero=True), L.SpatialDropout1D(0.2),
        L.Bidirectional(L.LSTM(3, return_sequences=True)), L.Bidirectional(L.GRU(2, dropout=0.2)), L.Dense(1),
    ])  # fmt: skip


@model()
def tagger(keras, L):
    ids = keras.Input((None,), dtype="int64")
    x = L.LSTM(3, return_sequences=True, recurrent_dropout=0.1)(L.Embedding(10, 4, mask_zero=True)(ids))
    tags = L.TimeDistributed(L.Dense(5, "softmax"))(x)
    return keras.Model(ids, [tags, L.GlobalAveragePooling1D()(tags), L.SimpleRNN(2, go_backwards=True)(tags)])


@model()
def text_cnn(keras, L):
    ids = keras.Input((8,))
    x = L.Embedding(10, 4)(ids)
    pooled = [L.GlobalMaxPooling1D()(L.Conv1D(3, width, activation="relu")(x)) for width in (2, 3)]
    return keras.Model(ids, L.Dense(2)(L.concatenate(pooled))), [np.float32(np.arange(16).reshape(2, 8) % 10)]


@model()
def translator(keras, L):
    source, target = keras.Input((None,), dtype="int32"), keras.Input((None,), dtype="int32")
    embed = L.Embedding(10, 4, mask_zero=True)
    memory, h, c = L.LSTM(3, return_sequences=True, return_state=True)(embed(source))
    decoded = L.LSTM(3, return_sequences=True)(embed(target), initial_state=[h, c])
    x = L.Concatenate()([decoded, L.AdditiveAttention()([decoded, memory])])
    return keras.Model([source, target], L.Dense(10, "softmax")(x))


@model()
def decoder_step(keras, L):
    inputs = [keras.Input((1, 4)), *(keras.Input((2,)) for _ in range(4))]
    results = L.Bidirectional(L.LSTM(2, return_state=True))(inputs[0], initial_state=inputs[1:])
    return keras.Model(inputs, list(results))


@model()
def masked_series(keras, L):
    series = keras.Input((5, 2))
    x = L.Masking(-1.0)(series)
    x = L.GRU(3, return_sequences=True, go_backwards=True)(L.LayerNormalization()(L.Dense(3)(x)))
    values = np.linspace(0, 1, 30, dtype=np.float32).reshape(3, 5, 2)
    values[0, 3:] = values[1, :2] = values[2] = -1
    return keras.Model(series, [x, L.RNN([L.LSTMCell(2), L.GRUCell(2)])(x)]), [values]


@model()
def merged_masks(keras, L):
    words, tags = keras.Input((6,), dtype="int32"), keras.Input((6,), dtype="int32")
    a, b = L.Embedding(10, 3, mask_zero=True)(words), L.Embedding(10, 3, mask_zero=True)(tags)
    plain = L.Embedding(10, 3)(tags)
    merges = [L.Add, L.Multiply, L.Maximum, L.Average, L.Concatenate]
    merged = [merge()(pair) for merge in merges for pair in ([a, b], [plain, a])]
    ids = np.int32([[1, 2, 3, 0, 0, 0], [4, 0, 5, 6, 7, 0]])
    return keras.Model([words, tags], [L.SimpleRNN(2)(x) for x in merged]), [ids, ids[::-1].copy()]


@model()
def mask_given_by_hand(keras, L):
    series, ids = keras.Input((6, 2)), keras.Input((6,), dtype="int32")
    mask = ids > 0
    x = L.LSTM(3, return_sequences=True)(series, mask=mask)
    attended = L.MultiHeadAttention(1, 2)(query=x, value=series, attention_mask=mask[:, None, :])
    return keras.Model([series, ids], [x, attended, L.GlobalAveragePooling1D()(series, mask=mask)])


@model()
def masked_transformer(keras, L):
    ids = keras.Input((None,), dtype="int32")
    x = L.Embedding(10, 4, mask_zero=True)(ids)
    for dropout in (0.0, 0.1, 0.0):
        x = L.LayerNormalization()(
            L.Add()([x, L.MultiHeadAttention(2, 2, dropout=dropout)(x, x, use_causal_mask=True)])
        )
    return keras.Model(ids, [x, L.GlobalAveragePooling1D()(x)])


@model()
def mask_through_nested_models(keras, L):
    embedder = keras.Sequential([keras.Input((None,), dtype="int32"), L.Embedding(10, 4, mask_zero=True), L.Dense(3)])
    vectors = keras.Input((None, 3))
    encoder = keras.Model(vectors, L.GRU(2)(L.Dropout(0.1)(vectors)))
    ids = keras.Input((None,), dtype="int32")
    return keras.Model(ids, encoder(embedder(ids)))


@model()
def luong_attention(keras, L):
    question, passage = keras.Input((5,), dtype="int32"), keras.Input((5,), dtype="int32")
    embed = L.Embedding(10, 4, mask_zero=True)
    x, scores = L.Attention(use_scale=True)(
        [embed(question), embed(passage)], return_attention_scores=True, use_causal_mask=True
    )
    return keras.Model([question, passage], [L.GlobalAveragePooling1D()(x), scores])


@model(*KERAS_2)
def words_of_characters(keras, L):
    ids = keras.Input((4, 5), dtype="int32")
    words = L.TimeDistributed(L.LSTM(3))(L.TimeDistributed(L.Embedding(10, 2, mask_zero=True))(ids))
    return keras.Model(ids, L.LSTM(2)(words))


@model()
def wavenet(keras, L):
    audio = keras.Input((None, 2))
    x = audio
    for rate in (1, 2, 4):
        halves = [
            L.Conv1D(2, 2, padding="causal", dilation_rate=rate, activation=name)(x) for name in ("tanh", "sigmoid")
        ]
        x = x + L.multiply(halves)
    return keras.Model(audio, x)


@model()
def forecaster(keras, L):
    return keras.Sequential([
        keras.Input((6, 3)), L.LSTM(4, activation="relu"), L.RepeatVector(3), L.LSTM(4, return_sequences=True),
        L.TimeDistributed(L.Dense(3)),
    ])  # fmt: skip


@model("keras.keras")
def small_language_model(keras, L):
    ids = keras.Input((None,), dtype="int32")
    embed = L.ReversibleEmbedding(10, 8, logit_soft_cap=5.0)
    x = embed(ids)
    normal = L.RMSNormalization()(x)
    x = x + L.GroupQueryAttention(2, 4, 2, sliding_window=3, use_gate=True)(normal, normal, use_causal_mask=True)
    gate, value = keras.ops.split(L.EinsumDense("btd,df->btf", (None, 16))(x), 2, axis=-1)
    return keras.Model(ids, embed(keras.activations.silu(gate) * value, reverse=True))


# Tables and text


@model()
def wide_and_deep(keras, L):
    numbers = keras.Input((3,), name="numbers")
    age = keras.Input((1,), name="age")
    kind = keras.Input((1,), dtype="int64", name="kind")
    scale = L.Normalization()
    scale.adapt(np.arange(30.0).reshape(10, 3))
    buckets = L.Discretization(num_bins=4)
    buckets.adapt(np.linspace(-2, 2, 50)[:, None])
    features = [
        scale(numbers),
        L.CategoryEncoding(4, "one_hot")(buckets(age)),
        L.Flatten()(L.Embedding(5, 2)(L.IntegerLookup(vocabulary=[3, 7, 9], num_oov_indices=2)(kind))),
    ]
    x = L.Dense(4, "relu")(L.concatenate(features))
    outputs = {"price": L.Dense(1)(x), "class": L.Dense(3, "softmax")(x)}
    return keras.Model({"numbers": numbers, "age": age, "kind": kind}, outputs)


@model()
def recommender(keras, L):
    user, item = keras.Input((1,), dtype="int32"), keras.Input((1,), dtype="int32")
    vectors = [L.Flatten()(L.Embedding(10, 4)(ids)) for ids in (user, item)]
    return keras.Model([user, item], L.dot(vectors, 1) * 4 + 1)


@model()
def hashed_features(keras, L):
    city, zone = keras.Input((1,), dtype="string"), keras.Input((1,), dtype="int64")
    outputs = [
        L.Hashing(7)(city), L.Hashing(5, mask_value="", salt=3)(city), L.Hashing(4, output_mode="one_hot")(zone),
        L.HashedCrossing(11)((city, zone)),
    ]  # fmt: skip
    return keras.Model([city, zone], outputs), [REVIEWS[:, None], np.int64([[1], [-20], [300], [4], [5]])]


@model(*KERAS_FILES)
def adapted_lookups(keras, L):
    words, ids = keras.Input((2,), dtype="string"), keras.Input((2,), dtype="int64")
    seen = np.array([["a", "b"], ["b", "é"], ["c", "b"]], object)
    outputs = []
    for options in (
        {}, {"mask_token": "a", "num_oov_indices": 3}, {"output_mode": "multi_hot", "mask_token": "a"},
        {"output_mode": "count", "max_tokens": 9, "pad_to_max_tokens": True}, {"output_mode": "tf_idf"},
    ):  # fmt: skip
        lookup = L.StringLookup(**options)
        lookup.adapt(seen)
        outputs.append(lookup(words))
    numbers = L.IntegerLookup(mask_token=0)
    numbers.adapt(np.int64([5, 5, 2, 0, 8]))
    outputs += [numbers(ids), L.StringLookup(vocabulary=["x", "y", "z"], invert=True)(ids)]
    given = [np.array([["a", "é"], ["b", "b"], ["new", "other"]], object), np.int64([[0, 2], [5, 3], [1, 8]])]
    return keras.Model([words, ids], outputs), given


@model(*KERAS_FILES)
def review_classifier(keras, L):
    vectorize = L.TextVectorization(max_tokens=9, output_sequence_length=6)
    vectorize.adapt(REVIEWS)
    layers = [vectorize, L.Embedding(9, 4, mask_zero=True), L.LSTM(3), L.Dense(1, "sigmoid")]
    return keras.Sequential([keras.Input((1,), dtype="string"), *layers]), [REVIEWS[:, None]]


@model(*KERAS_FILES)
def bags_of_words(keras, L):
    text = keras.Input((), dtype="string")
    outputs = []
    for options in (
        {"output_mode": "multi_hot"}, {"output_mode": "tf_idf", "ngrams": 2}, {"standardize": None},
        {"output_mode": "count", "ngrams": (2, 3), "standardize": "lower"}, {"split": "character", "standardize": None},
    ):  # fmt: skip
        vectorize = L.TextVectorization(**options)
        vectorize.adapt(REVIEWS[:4])
        outputs.append(vectorize(text))
    return keras.Model(text, outputs), [REVIEWS]


@model()
def given_idf_weights(keras, L):
    text = keras.Input((1,), dtype="string")
    vectorize = L.TextVectorization(output_mode="tf_idf", vocabulary=["great", "dull"], idf_weights=[0.5, 2.0])
    return keras.Model(text, vectorize(text)), [REVIEWS[:, None]]


# Types


@model()
def double_precision(keras, L):
    x = keras.Input((5, 3), dtype="float64")
    y = L.LSTM(2, dtype="float64")(L.Dense(4, "selu", dtype="float64")(x))
    return keras.Model(x, [y, L.Dense(2)(y)])


@model("keras.keras")
def quantized_to_int8(keras, L):
    net = keras.Sequential([keras.Input((5,), dtype="int32"), L.Embedding(10, 8), L.Dense(6, "relu"), L.Dense(3)])
    net.quantize("int8")
    return net


@model(*KERAS_3)
def ops_between_layers(keras, L):
    ops = keras.ops
    x = keras.Input((4, 6))
    weights = ops.softmax(L.Dense(1)(ops.tanh(x)), axis=1)
    pooled = ops.sum(x * weights, axis=1)
    return keras.Model(x, ops.clip(pooled / (ops.std(x, axis=1) + 1e-3), -2, 2))
