"""Models as users write them. Each entry of `ZOO` saves a SavedModel to a folder and returns inputs for it."""

import numpy as np

from tests.tensorflow_import.oracle import tf

ZOO = {}
v1 = tf.compat.v1


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def ids(high, *shape, dtype=np.int32):
    return np.random.default_rng(shape).integers(high, size=shape).astype(dtype)


def text(*items):
    return np.array([item.encode() for item in items], object)


PADDED = np.array([[3, 1, 4, 1, 5], [9, 2, 0, 0, 0], [0, 0, 0, 0, 0]], np.int32)
SENTENCES = text("The cat sat.", "a dog, a CAT and a bird", "")


def keras_model(version, **inputs):
    """For a function from `keras`, its `layers` and the inputs to the outputs. An input is an array and a shape."""

    def register(build):
        def save(folder):
            import pytest

            keras = pytest.importorskip("keras" if version == 3 else "tf_keras")
            keras.utils.set_random_seed(0)
            symbols = [
                keras.Input(shape, dtype="string" if array.dtype == object else array.dtype.name, name=name)
                for name, (array, shape) in inputs.items()
            ]
            model = keras.Model(symbols if len(symbols) > 1 else symbols[0], build(keras, keras.layers, *symbols))
            for weight in model.weights:  # biases and statistics start as zeros and ones, which would hide faults
                if "float" in str(weight.dtype) and len(weight.shape) == 1:
                    weight.assign(weight + np.abs(normal(*weight.shape)) / 4)
            model.export(folder, verbose=False) if version == 3 else model.save(folder, save_format="tf")
            return {name: array for name, (array, _) in inputs.items()}

        ZOO[f"keras{version}_{build.__name__}"] = save
        return build

    return register


def module(**inputs):
    """For a function that takes a tf.Module to put its state in, and returns the serving function."""

    def register(build):
        def save(folder):
            root = tf.Module()
            root.scratch = f"{folder}_files"
            tf.io.gfile.makedirs(root.scratch)
            specs = [tf.TensorSpec(shape, tf.as_dtype(array.dtype), name) for name, (array, shape) in inputs.items()]
            root.serve = tf.function(build(root), input_signature=specs)
            tf.saved_model.save(root, folder, signatures=root.serve)
            return {name: array for name, (array, _) in inputs.items()}

        ZOO[f"module_{build.__name__}"] = save
        return build

    return register


def session_model(control_flow_v2=False, **inputs):
    """For a function that builds a TensorFlow 1 graph on placeholders."""

    def register(build):
        def save(folder):
            v1.enable_control_flow_v2() if control_flow_v2 else v1.disable_control_flow_v2()
            try:
                with tf.Graph().as_default(), v1.Session() as session:
                    v1.set_random_seed(0)
                    fed = {k: v1.placeholder(tf.as_dtype(a.dtype), shape, k) for k, (a, shape) in inputs.items()}
                    outputs = build(*fed.values())
                    session.run(v1.global_variables_initializer())
                    v1.saved_model.simple_save(session, folder, fed, outputs, v1.tables_initializer())
            finally:
                v1.enable_control_flow_v2()
            return {name: array for name, (array, _) in inputs.items()}

        ZOO[f"tf1_{build.__name__}"] = save
        return build

    return register


SERIES = normal(3, 5, 4), (None, 4)
IMAGE = normal(2, 12, 10, 3), (12, 10, 3)
TOKENS = PADDED, (None,)

# Keras, in both major versions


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
    vectorise = layers.TextVectorization(
        output_mode="tf_idf", ngrams=2, vocabulary=vocabulary, idf_weights=[1.0, 2, 3, 4, 5]
    )
    return layers.Dense(2)(vectorise(words))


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
def augmentation_at_inference(keras, layers, x):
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


# tf.Module


@module(first=(np.int32(1), ()), steps=(np.int32(4), ()))
def beam_search(root):
    root.table = tf.Variable(normal(6, 6))

    def serve(first, steps):
        beams, scores = tf.fill([1, 1], first), tf.zeros([1])
        for _ in tf.range(steps):
            tf.autograph.experimental.set_loop_options(
                shape_invariants=[(beams, tf.TensorShape([None, None])), (scores, tf.TensorShape([None]))]
            )
            totals = scores[:, None] + tf.nn.log_softmax(tf.gather(root.table, beams[:, -1]))
            scores, best = tf.math.top_k(tf.reshape(totals, [-1]), 3)
            beams = tf.concat([tf.gather(beams, best // 6), best[:, None] % 6], 1)
        return {"beams": beams, "scores": scores}

    return serve


@module(x=(normal(7), (None,)))
def early_exit(root):
    def serve(x):
        total, kept = 0.0, tf.TensorArray(tf.float32, 0, dynamic_size=True)
        for value in x:
            if value < -0.5:
                continue
            if total > 1.5:
                break
            total += value
            kept = kept.write(kept.size(), total)
        return {"total": total, "kept": kept.stack()}

    return serve


@module(prompt=(normal(2, 4), (None, 4)))
def cached_attention(root):
    root.query = tf.Variable(normal(4, 4))

    def serve(prompt):
        x, cache = prompt, tf.TensorArray(tf.float32, 0, dynamic_size=True, clear_after_read=False)
        for step in tf.range(4):
            cache = cache.write(step, x)
            keys = cache.stack()
            weights = tf.nn.softmax(tf.einsum("bd,tbd->bt", x @ root.query, keys))
            x = tf.ensure_shape(tf.tanh(tf.einsum("bt,tbd->bd", weights, keys)), [None, 4])
        return {"x": x}

    return serve


@module(words=(text("cat", "emu", "dog"), (None,)))
def vocabulary_file(root):
    with tf.io.gfile.GFile(path := f"{root.scratch}/vocab.txt", "w") as file:
        file.write("dog\t0.5\r\ncat\t-2\r\nowl\t1e3\r\n")
    columns = tf.lookup.TextFileInitializer
    root.ids = tf.lookup.StaticHashTable(columns(path, tf.string, 0, tf.int64, -1, value_index_offset=2), -1)
    root.weights = tf.lookup.StaticHashTable(columns(path, tf.string, 0, tf.float32, 1), 9.0)
    root.lines = tf.lookup.StaticHashTable(columns(path, tf.int64, -1, tf.string, -2, vocab_size=2), "none")
    return lambda words: {
        "weight": root.weights[words],
        "line": root.lines[root.ids[words] - 2],
        "size": root.ids.size(),
    }


@module(keys=(np.array([[5, 7], [8, 5]]), (None, 2)))
def mutable_tables(root):
    tables = tf.lookup.experimental
    root.vectors = tables.MutableHashTable(tf.int64, tf.float32, [0.0, -1.0])
    root.dense = tables.DenseHashTable(tf.int64, tf.int64, default_value=-3, empty_key=-1, deleted_key=-2)
    root.vectors.insert(tf.constant([5, 8], tf.int64), normal(2, 2))
    root.dense.insert(tf.constant([5, 7, 8], tf.int64), tf.constant([50, 70, 80], tf.int64))
    root.dense.remove(tf.constant([7], tf.int64))
    return lambda keys: {"vectors": root.vectors.lookup(keys), "dense": root.dense.lookup(tf.reshape(keys, [-1]))}


@module(values=(normal(6), (None,)), lengths=(np.array([2, 0, 3, 1]), (None,)))
def ragged_rows(root):
    def serve(values, lengths):
        rows = tf.RaggedTensor.from_row_lengths(values, lengths)
        spec = tf.RaggedTensorSpec([None], tf.float32, ragged_rank=0)
        kept = tf.map_fn(lambda row: tf.cumsum(tf.concat([row, [1.0]], 0)), rows, fn_output_signature=spec)
        nested = tf.RaggedTensor.from_row_lengths(rows, [1, 3])
        doubled = tf.map_fn(lambda part: part * 2, nested)
        sums = tf.map_fn(tf.reduce_sum, rows, fn_output_signature=tf.float32)
        return {
            "kept": kept.to_tensor(),
            "sums": sums,
            "doubled": doubled.flat_values,
            "splits": doubled.values.row_splits,
        }

    return serve


@module(boxes=(np.sort(np.abs(normal(2, 6, 4))), (None, None, 4)), scores=(normal(2, 6), (None, None)))
def detections_per_image(root):
    def serve(boxes, scores):
        kept = tf.TensorArray(tf.float32, tf.shape(boxes)[0], infer_shape=False, element_shape=[None, 4])
        for i in tf.range(tf.shape(boxes)[0]):
            chosen = tf.image.non_max_suppression(boxes[i], scores[i], 4, 0.3, score_threshold=0.0)
            kept = kept.write(i, tf.gather(boxes[i], chosen))
        return {"kept": kept.concat()}

    return serve


@module(readings=(normal(5, 2), (None, 2)))
def kalman_filter(root):
    root.motion = tf.Variable(normal(2, 2) / 2, trainable=False)

    def step(state, reading):
        mean, spread = tf.linalg.matvec(root.motion, state[0]), root.motion @ state[1] @ tf.transpose(root.motion)
        gain = spread @ tf.linalg.inv(spread + tf.eye(2))
        return mean + tf.linalg.matvec(gain, reading - mean), (tf.eye(2) - gain) @ spread + tf.eye(2)

    return lambda readings: {"means": tf.scan(step, readings, (tf.zeros(2), tf.eye(2)))[0]}


@module(x=(normal(4, 3), (None, 3)), expert=(np.int32(2), ()))
def routed(root):
    root.experts = [tf.Variable(normal(3, 2) * k, name="w") for k in (1, 2, 3)]
    project = tf.function(lambda x, w: tf.nn.relu(x @ w))
    return lambda x, expert: {"y": tf.switch_case(expert, [lambda w=w: project(x, w) for w in root.experts])}


@module(nodes=(normal(5, 3), (None, 3)), edges=(ids(5, 8, 2), (None, 2)))
def graph_network(root):
    root.kernel = tf.Variable(normal(3, 3))

    def serve(nodes, edges):
        for _ in tf.range(2):
            messages = tf.math.unsorted_segment_mean(tf.gather(nodes, edges[:, 0]), edges[:, 1], tf.shape(nodes)[0])
            nodes = tf.math.l2_normalize(nodes + messages @ root.kernel, 1)
        return {"y": tf.tensor_scatter_nd_max(nodes, edges[:1, :1], tf.zeros([1, 3]))}

    return serve


@module(x=(normal(2, 4, 3), (None, None, 3)))
def saliency_through_time(root):
    root.kernel = tf.Variable(normal(3, 3))

    def serve(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            states = tf.scan(lambda h, row: tf.tanh(h @ root.kernel + row), tf.transpose(x, [1, 0, 2]))
            score = tf.reduce_sum(tf.sigmoid(states))
        return dict(zip(("dx", "dkernel"), tape.gradient(score, (x, root.kernel))))

    return serve


@module(scores=(normal(6, 3), (None, 3)))
def viterbi(root):
    root.transitions = tf.Variable(normal(3, 3))

    def forward(state, row):
        totals = state[0][:, None] + root.transitions
        return row + tf.reduce_max(totals, 0), tf.argmax(totals, 0, tf.int32)

    def serve(scores):
        best, pointers = tf.scan(forward, scores[1:], (scores[0], tf.zeros(3, tf.int32)))
        last = tf.argmax(best[-1], 0, tf.int32)
        return {"tags": tf.scan(lambda tag, row: row[tag], pointers, last, reverse=True), "last": last}

    return serve


@module(tokens=(PADDED.astype(np.int64), (None, None)))
def sparse_bag(root):
    root.embeddings = tf.Variable(normal(10, 3))
    return lambda tokens: {"y": tf.nn.safe_embedding_lookup_sparse(root.embeddings, tf.sparse.from_dense(tokens))}


@module(x=(normal(3, 2), (None, 2)))
def reloaded(root):
    inner = tf.Module()
    inner.weight = tf.Variable(normal(2, 2))
    inner.names = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([0, 1], ["left", "right"]), "?")
    inner.f = tf.function(lambda x: inner.names[tf.argmax(x @ inner.weight, 1, tf.int32)], [tf.TensorSpec([None, 2])])
    tf.saved_model.save(inner, root.scratch)
    root.inner = tf.saved_model.load(root.scratch)
    return lambda x: {"side": root.inner.f(x), "other": root.inner.f(-x)}


@module(x=(normal(3, 2), (None, 2)))
def compiled_with_custom_gradient(root):
    root.scale = tf.Variable(2.0)

    @tf.custom_gradient
    def rounded(x):
        return tf.round(x), lambda dy: dy

    fast = tf.function(lambda x: rounded(x * root.scale), jit_compile=True)

    def serve(x):
        tf.print("serving", tf.shape(x))
        tf.debugging.assert_all_finite(x, "x")
        tf.debugging.assert_less(x, 99.0)
        return {"y": tf.vectorized_map(lambda row: tf.tensordot(row, row, 0), fast(x))}

    return serve


# TensorFlow 1


@session_model(x=(normal(3, 5, 4), (None, None, 4)), lengths=(np.array([5, 2, 0], np.int32), (None,)))
def dynamic_rnn(x, lengths):
    import pytest

    cells = pytest.importorskip("tf_keras.src.layers.rnn.legacy_cells")
    forward, backward = cells.LSTMCell(3, use_peepholes=True, num_proj=2), cells.GRUCell(2)
    outputs, states = v1.nn.bidirectional_dynamic_rnn(forward, backward, x, lengths, dtype=tf.float32)
    return {"outputs": tf.concat(outputs, 2), "state": states[0].c}


@session_model(x=(normal(2, 4, 4, 3), (None, 4, 4, 3)))
def batch_norm_switch(x):
    training = v1.placeholder_with_default(False, ())
    mean, variance = (v1.Variable(np.abs(normal(3)) + k, trainable=False, use_resource=False) for k in (0, 1))

    def learn():
        with tf.control_dependencies([v1.assign_sub(mean, tf.reduce_mean(x, [0, 1, 2]))]):
            return tf.nn.dropout(x, 0.5)

    y = tf.cond(training, learn, lambda: tf.nn.batch_normalization(x, mean, variance, None, None, 1e-3))
    return {"y": tf.cond(training, lambda: y * 2, lambda: y + 1)}


@session_model(tokens=(PADDED, (None, None)))
def partitioned_embedding(tokens):
    shards = v1.get_variable("embedding", (10, 3), partitioner=v1.fixed_size_partitioner(3))
    kernel = v1.get_variable("kernel", (3, 4), partitioner=v1.fixed_size_partitioner(2, axis=1), use_resource=False)
    return {"y": tf.reduce_mean(v1.nn.embedding_lookup(shards, tokens), 1) @ tf.convert_to_tensor(kernel)}


@session_model(control_flow_v2=True, x=(normal(4, 3), (None, 3)))
def classifier_with_labels(x):
    kernel = v1.get_variable("kernel", (3, 3))
    logits = tf.map_fn(lambda row: tf.linalg.matvec(kernel, row), x)
    v1.train.AdamOptimizer().minimize(tf.reduce_sum(logits))
    labels = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(np.arange(3), ["a", "b", "c"]), "?")
    return {"label": labels.lookup(tf.argmax(logits, 1)), "probabilities": tf.nn.softmax(logits)}
