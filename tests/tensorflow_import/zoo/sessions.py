"""Graphs in the style of TensorFlow 1."""

import numpy as np
import pytest

from tests.tensorflow_import.oracle import tf
from tests.tensorflow_import.zoo.saving import (
    PADDED,
    normal,
    session_model,
    text,
    v1,
)


@session_model(x=(normal(3, 5, 4), (None, None, 4)), lengths=(np.array([5, 2, 0], np.int32), (None,)))
def dynamic_rnn(x, lengths):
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


@session_model(x=(normal(4, 2, 3), (None, None, 3)))
def raw_rnn(x):
    cell = pytest.importorskip("tf_keras.src.layers.rnn.legacy_cells").BasicRNNCell(3)
    steps, batch = tf.shape(x)[0], tf.shape(x)[1]

    def advance(time, output, state, _):
        finished = tf.fill([batch], time >= steps)
        row = tf.cond(time >= steps, lambda: tf.zeros([batch, 3]), lambda: x[time])
        return finished, row, cell.zero_state(batch, tf.float32) if output is None else state, output, None

    outputs, state, _ = v1.nn.raw_rnn(cell, advance)
    return {"outputs": outputs.stack(), "state": state}


@session_model(color=(text("red", "blue", "mauve"), (None,)), size=(normal(3, 1), (None, 1)))
def feature_columns(color, size):
    columns = v1.feature_column
    known = columns.categorical_column_with_vocabulary_list("color", ["red", "blue"], num_oov_buckets=1)
    buckets = columns.bucketized_column(columns.numeric_column("size"), [-0.5, 0.5])
    crossed = columns.embedding_column(columns.crossed_column([known, buckets], 9), 2)
    features = {"color": color, "size": size}
    return {"y": columns.input_layer(features, [columns.indicator_column(known), buckets, crossed])}
