import numpy as np
import pytest
from PIL import Image

import graphport as gp
from graphport.datasets.labels import labels_of, set_labels
from graphport.datasets.reader import Preparation
from tests.models import model, perceptron, saved, stock


def load(text, **weights):
    return gp.load(model(text, **weights))


def test_models_of_two_formats_with_the_same_names(run, rng):
    x = rng.normal(size=(3, 128)).astype("f")
    first, second = perceptron(seed=1), perceptron(seed=2)
    run("convert", saved(first, "a.onnx"), "a", "--to", "savedmodel")
    run("join", "a", saved(second, "b.onnx"), "whole.onnx")
    expected = stock(second, {"x": stock(first, {"x": x})["y"]})["y"]
    np.testing.assert_allclose(stock("whole.onnx", {"x": x})["y"], expected, 1e-4, 1e-5)


def test_connected_shared_and_spare_ports(run):
    saved(model("g (float[n] x, float[n] mask) => (float[n] a, float[n] b) { a = Mul(x, mask)  b = Neg(x) }"), "a.onnx")
    text = "g (float[n] p, float[n] mask, float[n] q) => (float[n] y, float[n] z) { y = Add(p, mask)  z = Abs(q) }"
    saved(model(text), "b.onnx")
    assert "--connect" in run("join", "a.onnx", "b.onnx", "whole.onnx", status=1).stderr
    run("join", "a.onnx", "b.onnx", "whole.onnx", "--connect", "b=p")
    results = stock("whole.onnx", {"x": np.float32([1, 2]), "mask": np.float32([10, 20]), "q": np.float32([-1, 2, -3])})
    assert {name: value.tolist() for name, value in results.items()} == {"y": [9, 18], "z": [1, 2, 3], "a": [10, 40]}


def test_every_misfit_is_named():
    first = load("g (float[2] x) => (float[2] a, int32[2] b) { a = Neg(x)  b = Cast<to = 6>(x) }")
    second = load("g (float[3] a, float[2] b) => (float[3] y, float[2] z) { y = Neg(a)  z = Neg(b) }")
    with pytest.raises(gp.InvalidInput, match=r"(?s)'a' is float32\[2\].*'b' is int32\[2\]"):
        gp.join(first, second)


def test_a_size_that_the_second_model_fixes_is_checked():
    first = load("g (float[n, 2] x) => (float[n, 2] a) { a = Neg(x) }")
    second = load("g (float[1, 2] a) => (float[1, 2] y) { y = Reshape(a, flat) }", flat=np.array([1, -1]))
    session = gp.Session(gp.join(first, second))
    assert session.run({"x": np.float32([[1, 2]])})["y"].tolist() == [[-1, -2]]
    with pytest.raises(gp.InvalidInput, match="axis 0 of a must have the size 1"):
        session.run({"x": np.ones((2, 2), "f")})


def test_both_models_weights_stay_trainable_and_the_originals_unchanged():
    first, second = gp.load(perceptron(layers=1)), gp.load(perceptron(layers=1, seed=1))
    assert len(gp.Trainer(gp.join(first, second)).trainable) == 4
    assert [list(graph.weights) for graph in (first, second)] == [["w0", "b0"]] * 2


def test_data_is_prepared_for_the_first_model_and_labeled_by_the_second(run):
    Image.new("L", (4, 4), 51).save("gray.png")
    scaler = load("g (float[n, 4, 4, 1] x) => (float[n, 4, 4, 1] y) { y = Div(x, top) }", top=np.float32(255))
    network = load("g (float[n, 4, 4, 1] y) => (float[n, 16] z) { z = Flatten(y) }")
    Preparation(normalize="unit").store(network)
    set_labels(scaler, ["pixel"])
    set_labels(network, list("abcdefghijklmnop"))

    whole = gp.join(scaler, network)
    gp.save(whole, "whole.onnx")
    run("execute", "whole.onnx", "-i", "gray.png", "-o", "z.npz")
    np.testing.assert_allclose(np.load("z.npz")["z"], np.full((1, 16), 0.2), 1e-6)
    assert labels_of(whole) == labels_of(network)
