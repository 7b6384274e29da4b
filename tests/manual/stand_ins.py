"""Tiny files that stand in for the reader's own models and data in the manual's examples."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.keras_import import files as keras_files
from tests.models import model, saved
from tests.nd4j import zips
from tests.nd4j.graphs import SameDiff
from tests.paths import FIXTURES

WORDS = ["[PAD]", "[UNK]", "Where", "is", "my", "parcel", "invoice"]
MAKERS = {}


def provide(code):
    """Write each stand-in that the code names into the current folder."""
    for name, make in MAKERS.items():
        is_named = re.search(rf"(?<![\w/]){re.escape(name)}", code)
        if is_named and not Path(name).exists():
            make(Path(name))


def stands_in_for(name):
    return lambda make: MAKERS.setdefault(name, make)


def noise(*shape):
    return np.random.default_rng(0).normal(0, 0.1, shape).astype("f")


@stands_in_for("digits.npz")
def digits(path):
    np.savez(path, image=np.load("examples/seven.npy") + noise(32, 8, 8, 1))


@stands_in_for("frames.npy")
def frames(path):
    np.save(path, noise(3, 1, 1, 2))


@stands_in_for("photos/")
def photos(path):
    for name, red in {"cat": 200, "dog": 20}.items():
        (path / name).mkdir(parents=True)
        for number in range(8):
            Image.new("RGB", (12, 10), (red, 20 * number, 90)).save(path / name / f"{number}.png")


@stands_in_for("cat.jpg")
def photo(path):
    Image.new("RGB", (12, 10), "orange").save(path)


@stands_in_for("posts.csv")
def posts(path):
    path.write_text("text,topic\n" + "Where is my parcel,delivery\nmy invoice,billing\n" * 8)


@stands_in_for("tokenizer.json")
def tokenizer(path):
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    description = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    }
    path.write_text(json.dumps(description))


@stands_in_for("resnet.onnx")
def image_classifier(path):
    text = """g (float[batch, 3, 8, 8] image) => (float[batch, 10] logits) {
        convolved = Conv(image, kernel)
        rectified = Relu(convolved)
        pooled = GlobalAveragePool(rectified)
        features = Flatten(pooled)
        logits = MatMul(features, dense)
    }"""
    saved(model(text, kernel=noise(32, 3, 3, 3), dense=noise(32, 10)), path)


@stands_in_for("minilm.onnx")
def text_encoder(path):
    text = """g (int64[batch, tokens] input_ids, int64[batch, tokens] attention_mask)
        => (float[batch, tokens, 32] last_hidden_state) {
        embedded = Gather(table, input_ids)
        mixed = MatMul(embedded, dense)
        last_hidden_state = Tanh(mixed)
    }"""
    saved(model(text, table=noise(len(WORDS), 32), dense=noise(32, 32)), path)


@stands_in_for("preprocess.onnx")
def preprocessing(path):
    text = """g (uint8[batch, 8, 8, 1] raw) => (float[batch, 8, 8, 1] pixels) {
        pixels = DequantizeLinear(raw, scale)
    }"""
    saved(model(text, scale=np.float32(1 / 255)), path)


@stands_in_for("model.h5")
def keras_2_model(path):
    pool = keras_files.layer("GlobalAveragePooling1D", "pool")
    keras_files.write_h5(path, keras_files.sequential(pool, keras_files.dense(), shape=(None, 5, 3)))


@stands_in_for("custom.h5")
def keras_model_with_custom_layers(path):
    def called(layer, *sources):
        call = [[source, 0, 0, {}] for source in sources]
        return {**layer, "name": layer["config"]["name"], "inbound_nodes": [call] if call else []}

    layers = [
        called(keras_files.layer("InputLayer", "x", batch_input_shape=(None, 3), dtype="float32")),
        called(keras_files.layer("Scale", "scale", factor=2.0), "x"),
        called(keras_files.layer("Lambda", "lambda_2"), "x", "scale"),
    ]
    config = {"name": "model", "layers": layers, "input_layers": [["x", 0, 0]], "output_layers": [["lambda_2", 0, 0]]}
    weights = {"scale": {"scale/gamma:0": noise(3), "scale/beta:0": noise(3)}}
    keras_files.write_h5(path, {"class_name": "Functional", "config": config}, weights)


@stands_in_for("stateful.h5")
def stateful_keras_model(path):
    frame = keras_files.layer("InputLayer", "frame", batch_input_shape=(1, 1, 2), dtype="float32")
    rnn = keras_files.layer("SimpleRNN", "rnn", units=4, activation="tanh", use_bias=False, stateful=True)
    config = {"class_name": "Sequential", "config": {"name": "model", "layers": [frame, rnn]}}
    weights = {"rnn": {"rnn/kernel:0": noise(2, 4), "rnn/recurrent_kernel:0": noise(4, 4)}}
    keras_files.write_h5(path, config, weights)


@stands_in_for("web_model/")
def tfjs_model(path):
    shutil.copytree(FIXTURES / "tfjs" / "native_cnn", path)


@stands_in_for("network.zip")
def dl4j_network(path):
    zips.write(path, zips.sequence(zips.dense(3, 2)), [noise(8)])


@stands_in_for("graph.fb")
def samediff_graph(path):
    graph = SameDiff()
    graph.op("tanh", graph.placeholder("x", noise(2, 3)))
    graph.write(path)


@stands_in_for("estimator/")
def model_that_parses_records(path):
    tf = pytest.importorskip("tensorflow")

    def serve(examples):
        declared = {"age": tf.io.FixedLenFeature([], tf.int64), "city": tf.io.FixedLenFeature([], tf.string)}
        features = tf.io.parse_example(examples, declared)
        return {"score": features["age"] + tf.strings.to_hash_bucket_fast(features["city"], 10)}

    _save_for_serving(tf, serve, tf.TensorSpec([None], tf.string), path)


@stands_in_for("requests.tfrecord")
def records(path):
    tf = pytest.importorskip("tensorflow")
    example = tf.train.Example()
    example.features.feature["age"].int64_list.value.append(31)
    example.features.feature["city"].bytes_list.value.append(b"Oslo")
    with tf.io.TFRecordWriter(str(path)) as writer:
        writer.write(example.SerializeToString())


@stands_in_for("takes_jpegs/")
def model_that_decodes_images(path):
    tf = pytest.importorskip("tensorflow")

    def serve(jpeg):
        pixels = tf.cast(tf.io.decode_jpeg(jpeg, channels=3), tf.float32)
        return {"color": tf.reduce_mean(pixels, [0, 1])}

    _save_for_serving(tf, serve, tf.TensorSpec([], tf.string), path)


def _save_for_serving(tf, serve, spec, path):
    module = tf.Module()
    module.serve = tf.function(serve, input_signature=[spec], autograph=False)
    tf.saved_model.save(module, str(path), signatures=module.serve)
