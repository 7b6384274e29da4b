"""tf.Modules with control flow and state."""

import numpy as np

from tests.tensorflow_import.oracle import tf
from tests.tensorflow_import.zoo.saving import (
    PADDED,
    ids,
    module,
    normal,
    text,
)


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
