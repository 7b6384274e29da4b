"""Connectionist temporal classification and fractional pooling, against TensorFlow."""

import numpy as np
import pytest

import graphport as gp
from tests.tensorflow_import.oracle import assert_close, check, load, run, tf
from tests.tensorflow_import.sweep import Dice, sweep, with_gradients

raw = tf.raw_ops


def sparse_labels(dense):
    places = tf.where(dense >= 0)
    return {"labels_indices": places, "labels_values": tf.gather_nd(dense, places)}


def padded_labels(dice, batch, longest, classes):
    labels = np.array([dice.ints(0, classes - 1, longest) for _ in range(batch)], np.int32)
    return np.where(np.arange(longest) < np.array(dice.ints(1, longest, batch))[:, None], labels, -1)


@sweep(shapes=["dynamic"])
def test_ctc_loss(dice):
    options = {
        "preprocess_collapse_repeated": dice.flag(),
        "ctc_merge_repeated": dice.flag(),
        "ignore_longer_outputs_than_inputs": dice.flag(),
    }
    logits = dice.normal(9, 3, 4, dtype=dice.pick("float32", "float64")) * 3
    lengths = np.array(dice.ints(2, 9, 3), np.int32)

    def function(logits, labels, lengths):
        loss, gradient = raw.CTCLoss(inputs=logits, sequence_length=lengths, **sparse_labels(labels), **options)
        return tf.cast(loss, tf.float32), tf.cast(gradient, tf.float32)  # its gradient has only single precision

    return function, logits, padded_labels(dice, 3, 4, dice.pick(3, 3, 4)), lengths


@pytest.mark.slow
def test_ctc_loss_has_tensorflows_gradient():
    dice = Dice(0)
    labels = padded_labels(dice, 2, 3, 4)
    logits = dice.normal(8, 2, 5)

    def function(logits):
        return raw.CTCLoss(inputs=logits, sequence_length=[8, 6], **sparse_labels(labels))

    graph = load(lambda logits: tf.reduce_sum(function(logits)[0]), logits)
    backward = gp.grad(graph, of=graph.outputs[0].name, wrt=["x0:0"])
    feeds = {port.name: logits if port.name == "x0:0" else np.float32(1) for port in backward.inputs}
    assert_close([list(gp.Session(backward).run(feeds).values())[-1]], [function(logits)[1].numpy()])


@pytest.mark.slow
def test_ctc_loss_with_the_blank_first():
    dice = Dice(1)
    labels = padded_labels(dice, 2, 3, 4)
    logits = dice.normal(8, 2, 5)
    expected = raw.CTCLoss(inputs=logits, sequence_length=[8, 6], **sparse_labels(labels))[0]
    moved = np.where(labels < 0, -1, labels + 1)
    graph = load(lambda x: raw.CTCLossV2(inputs=x, sequence_length=[8, 6], **sparse_labels(moved))[0], logits)
    for results in run(graph, {"x0:0": np.roll(logits, 1, 2)}):
        assert_close(results, [expected.numpy()])


@sweep(shapes=["dynamic"])
def test_beam_search(dice):
    width = dice.pick(1, 2, 3, 5, 10, 40)
    options = {"beam_width": width, "top_paths": dice.int(1, min(width, 4)), "merge_repeated": dice.flag()}
    logits = dice.normal(20, 8, dice.pick(2, 3, 6, 30)) * dice.pick(1, 3, 6)
    lengths = np.array(dice.ints(dice.pick(0, 6), 20, 8), np.int32)
    return lambda x, lengths: raw.CTCBeamSearchDecoder(inputs=x, sequence_length=lengths, **options), logits, lengths


@sweep()
def test_fractional_pool(dice):
    pool = dice.pick(raw.FractionalMaxPool, raw.FractionalAvgPool)
    options = {
        "pooling_ratio": [1, dice.pick(1, 1.3, 2, 2.7), dice.pick(1.44, 1.9, 3.1), 1],
        "pseudo_random": dice.flag(),
        "overlapping": dice.flag(),
        "deterministic": True,
        "seed": dice.int(-9, 2**40),
        "seed2": dice.int(0, 9),
    }
    x = dice.normal(2, *dice.ints(4, 17, 2), 3, dtype=dice.pick("float32", "float32", "float64", "int32"))

    shape = x.shape if pool is raw.FractionalAvgPool else None  # which TensorFlow's gradient needs

    def function(x):
        return pool(value=tf.ensure_shape(x, shape), **options)

    return with_gradients(function) if x.dtype.kind == "f" else function, x


@pytest.mark.slow
def test_fractional_pool_without_a_seed_draws_new_regions():
    x = Dice(0).normal(1, 40, 40, 1)
    graph = load(lambda x: tf.nn.fractional_max_pool(x, [1, 1.5, 1.5, 1]), x)
    session = gp.Session(graph)
    (y, rows, columns), (_, other_rows, _) = (session.run({"x0:0": x}).values() for _ in range(2))
    assert set(np.diff(rows)) == {1, 2}
    assert (rows != other_rows).any()
    assert_close([y], [np.maximum.reduceat(np.maximum.reduceat(x, rows[:-1], 1), columns[:-1], 2)])


# Models as people write them


@pytest.mark.slow
def test_a_network_with_fractional_pools():
    dice = Dice(0)
    filters = [dice.normal(2, 2, 3, 3) for _ in range(3)]

    def network(x):
        for layer, w in enumerate(filters, 1):
            x = tf.nn.leaky_relu(tf.nn.conv2d(x, w, 1, "VALID"))
            x = tf.nn.fractional_max_pool(x, [1, 2**0.5, 2**0.5, 1], True, True, seed=layer)[0]
        return tf.reduce_mean(x, [1, 2])

    check(network, dice.normal(2, 20, 25, 3))


def reader(keras):
    """From a strip of text to logits for its columns."""
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((24, 8, 1)),
            layers.Conv2D(4, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Reshape((12, 16)),
            layers.Bidirectional(layers.LSTM(5, return_sequences=True)),
            layers.Dense(6, kernel_initializer=keras.initializers.RandomNormal(stddev=4)),
        ]
    )


def all_steps(logits):
    return tf.fill(tf.shape(logits)[:1], 12)


def label_counts(labels):
    return tf.reduce_sum(tf.cast(labels > 0, tf.int32), 1)


def keras_2_decode(logits, labels):
    backend = pytest.importorskip("tf_keras").backend
    return backend.ctc_decode(tf.nn.softmax(logits), all_steps(logits), greedy=False, beam_width=20, top_paths=2)


def keras_2_cost(logits, labels):
    backend = pytest.importorskip("tf_keras").backend
    return backend.ctc_batch_cost(
        labels, tf.nn.softmax(logits), all_steps(logits)[:, None], label_counts(labels)[:, None]
    )


def keras_3_decode(logits, labels):
    return pytest.importorskip("keras").ops.ctc_decode(logits, all_steps(logits), "beam_search", beam_width=8)


def sparse_loss(logits, labels):
    return tf.nn.ctc_loss(tf.sparse.from_dense(labels), logits, None, all_steps(logits), False, blank_index=0)


def dense_loss(logits, labels):
    return tf.nn.ctc_loss(labels, logits, label_counts(labels), all_steps(logits), False)


def text(logits, labels):
    [best], _ = tf.nn.ctc_beam_search_decoder(tf.transpose(logits, [1, 0, 2]), all_steps(logits))
    letters = tf.gather(["a", "b", "c", "d", "e", ""], tf.sparse.to_dense(best, 5))
    return tf.strings.reduce_join(letters, 1)


@pytest.mark.slow
@pytest.mark.parametrize("head", [keras_2_decode, keras_2_cost, keras_3_decode, sparse_loss, dense_loss, text])
def test_text_readers(head, tmp_path):
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    model = reader(keras)
    feeds = {"images": Dice(0).normal(3, 24, 8, 1), "labels": np.int32([[1, 2, 2, 0], [4, 0, 0, 0], [3, 1, 3, 1]])}
    module = tf.Module()
    module.weights = [variable.value for variable in model.variables]
    specs = [tf.TensorSpec([None, *x.shape[1:]], x.dtype, name) for name, x in feeds.items()]
    module.serve = tf.function(
        lambda images, labels: tf.nest.flatten(head(model(images), labels)), input_signature=specs
    )
    tf.saved_model.save(module, tmp_path / "model", signatures=module.serve)
    expected = [y.numpy() for y in module.serve(**feeds)]

    graph = gp.load(tmp_path / "model")
    feeds = {port.name: feeds[port.name] for port in graph.inputs}
    for results in run(graph, feeds):
        assert_close(results, expected)
    gp.save(graph, tmp_path / "again", "savedmodel")
    served = tf.saved_model.load(tmp_path / "again").signatures["serving_default"](**feeds)
    assert_close([served[port.name].numpy() for port in graph.outputs], expected)
