"""tf.Modules that prepare inputs or decode outputs, and small scientific models."""

import numpy as np

from tests.tensorflow_import.oracle import tf
from tests.tensorflow_import.zoo.saving import (
    SENTENCES,
    ids,
    module,
    normal,
    text,
    v1,
)


@module(logits=(normal(6, 2, 4), (None, None, 4)), lengths=(np.int32([6, 4]), (None,)))
def ctc_transcript(root):
    root.letters = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(np.arange(3), ["a", "b", "c"]), "")

    def serve(logits, lengths):
        (decoded,), cost = tf.nn.ctc_greedy_decoder(logits, lengths)
        letters = root.letters[tf.sparse.to_dense(decoded, -1)]
        return {"text": tf.strings.upper(tf.strings.reduce_join(letters, 1)), "cost": cost}

    return serve


@module(rows=(text("1.5,2,a", "-3,40,b"), (None,)))
def csv_rows(root):
    root.kernel = tf.Variable(normal(2, 1))

    def serve(rows):
        fields = tf.strings.split(rows, ",").to_tensor()
        score = tf.strings.to_number(fields[:, :2]) @ root.kernel
        return {"score": score, "label": fields[:, 2] + ":" + tf.strings.as_string(tf.cast(score[:, 0], tf.int32))}

    return serve


@module(audio=(normal(2, 200), (None, None)))
def spectral_mask(root):
    root.gain = tf.Variable(normal(17))

    def serve(audio):
        spectrum = tf.signal.stft(audio, 32, 16)
        masked = spectrum * tf.cast(tf.sigmoid(tf.abs(spectrum) * root.gain), tf.complex64)
        clean = tf.signal.inverse_stft(masked, 32, 16, window_fn=tf.signal.inverse_stft_window_fn(16))
        return {"clean": clean, "mfcc": tf.signal.mfccs_from_log_mel_spectrograms(tf.math.log1p(tf.abs(spectrum)))}

    return serve


@module(field=(normal(2, 8, 8), (None, 8, 8)))
def fourier_operator(root):
    root.modes = tf.Variable(tf.complex(normal(8, 5), normal(5, 8).T))

    def serve(field):
        spectrum = tf.signal.rfft2d(field)
        for _ in tf.range(2):
            spectrum *= root.modes
        return {"y": tf.signal.irfft2d(spectrum)}

    return serve


@module(x=(normal(4, 2), (None, 2)))
def gaussian_process(root):
    root.seen, root.targets = tf.Variable(normal(5, 2)), tf.Variable(normal(5, 1))

    def kernel(a, b):
        return tf.exp(-tf.reduce_sum(tf.math.squared_difference(a[:, None], b), -1))

    def serve(x):
        gram = tf.linalg.set_diag(kernel(root.seen, root.seen), tf.fill([5], 1.1))
        weights = tf.linalg.cholesky_solve(tf.linalg.cholesky(gram), root.targets)
        return {
            "mean": kernel(x, root.seen) @ weights,
            "logdet": tf.linalg.slogdet(gram)[1],
            "trace": tf.linalg.trace(kernel(x, x)),
        }

    return serve


@module(image=(normal(2, 6, 6, 2), (None, None, None, 2)))
def grad_cam(root):
    root.filters, root.depthwise = tf.Variable(normal(3, 3, 2, 4)), tf.Variable(normal(2, 2, 4, 1))

    def serve(image):
        with tf.GradientTape() as tape:
            tape.watch(image)
            y = tf.nn.leaky_relu(tf.nn.conv2d(tf.image.resize(image, [8, 8]), root.filters, 1, "SAME"))
            y = v1.nn.fused_batch_norm(y, tf.ones(4), tf.zeros(4))[0]
            y = tf.nn.avg_pool2d(tf.nn.depthwise_conv2d(y, root.depthwise, [1] * 4, "VALID"), 2, 2, "SAME")
            score = tf.reduce_max(tf.reduce_mean(tf.tanh(y), [1, 2]), 1)
        return dict(zip(("saliency", "update"), tape.gradient(score, (image, root.depthwise))))

    return serve


@module(x=(normal(5, 1), (None, 1)))
def physics_residual(root):
    root.inner, root.outer = tf.Variable(normal(1, 4)), tf.Variable(normal(4, 1))

    def serve(x):
        with tf.GradientTape() as second:
            second.watch(x)
            with tf.GradientTape() as first:
                first.watch(x)
                u = tf.tanh(x @ root.inner) @ root.outer
            slope = first.gradient(u, x)
        return {"residual": second.batch_jacobian(slope, x)[:, 0] + u}

    return serve


@module(image=(ids(256, 9, 13, 3, dtype=np.uint8), (None, None, 3)))
def letterbox(root):
    def serve(image):
        y = tf.image.resize_with_pad(tf.image.convert_image_dtype(image, tf.float32), 8, 8)
        y = tf.image.rot90(tf.image.central_crop(tf.image.adjust_saturation(y, 0.5), 0.75), tf.shape(image)[0] % 4)
        padded = tf.image.resize_with_crop_or_pad(tf.image.rgb_to_grayscale(y), 4, 9)
        return {"y": tf.image.per_image_standardization(padded), "edges": tf.image.sobel_edges(y[None])}

    return serve


@module(scores=(normal(4, 6), (None, None)), truth=(ids(6, 4), (None,)))
def ranking_metrics(root):
    def serve(scores, truth):
        best = tf.argsort(scores, direction="DESCENDING")[:, :3]
        shared = tf.sets.size(tf.sets.intersection(best, best[::-1]))
        confusion = tf.math.confusion_matrix(truth, best[:, 0], 6)
        ranks = tf.searchsorted(tf.sort(scores), tf.gather(scores, truth[:, None], batch_dims=1))
        return {"hit": tf.math.in_top_k(truth, scores, 2), "shared": shared, "confusion": confusion, "ranks": ranks}

    return serve


@module(points=(normal(9, 2), (None, 2)))
def k_means(root):
    def serve(points):
        centers, moved, nearest = points[:3], tf.constant(1.0), tf.zeros(tf.shape(points)[:1], tf.int32)
        while moved > 1e-3:
            tf.autograph.experimental.set_loop_options(shape_invariants=[(centers, tf.TensorShape([None, 2]))])
            nearest = tf.argmin(tf.norm(points[:, None] - centers, axis=2), 1, tf.int32)
            means = tf.stack([tf.reduce_mean(part, 0) for part in tf.dynamic_partition(points, nearest, 3)])
            centers, moved = means, tf.reduce_max(tf.abs(means - centers))
        return {"centers": centers, "members": tf.repeat(tf.range(3), tf.math.bincount(nearest, minlength=3))}

    return serve


@module(x=(normal(3, 4), (None, 4)))
def forest(root):
    root.features, root.thresholds = tf.Variable(ids(4, 2, 7)), tf.Variable(normal(2, 7))
    root.leaves, root.range = tf.Variable(normal(2, 15)), [tf.Variable(-1.0), tf.Variable(1.5)]

    def serve(x):
        x = tf.quantization.fake_quant_with_min_max_vars(x, *root.range)
        node = tf.zeros([2, tf.shape(x)[0]], tf.int32)
        for _ in tf.range(3):
            value = tf.gather(x, tf.transpose(tf.gather(root.features, node, batch_dims=1)), batch_dims=1)
            node = (
                2 * node + 1 + tf.cast(tf.transpose(value) > tf.gather(root.thresholds, node, batch_dims=1), tf.int32)
            )
        return {"y": tf.reduce_mean(tf.gather(root.leaves, node, batch_dims=1), 0)}

    return serve


@module(sentences=(SENTENCES, (None,)))
def word_pieces(root):
    root.table = tf.lookup.StaticVocabularyTable(tf.lookup.KeyValueTensorInitializer(["a", "cat"], np.arange(2)), 3)
    root.embeddings = tf.Variable(normal(5, 3))

    def serve(sentences):
        words = tf.strings.split(tf.strings.regex_replace(tf.strings.lower(sentences), "[.,]", ""))
        numbers = tf.concat([tf.zeros([words.nrows(), 1], tf.int64), root.table.lookup(words)[:, :4]], 1)
        return {
            "mean": tf.reduce_mean(tf.gather(root.embeddings, numbers), 1),
            "ids": numbers.to_tensor(-1, shape=[None, 6]),
        }

    return serve
