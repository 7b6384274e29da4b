"""Small networks with the habits of real ones. Errors are measured afresh, on other data, in stock onnxruntime."""

import re
from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import graphport as gp
from graphport.compression import compress
from graphport.compression.equalization import equalize
from graphport.ir import GraphBuilder, loop, op, weight
from graphport.passes.pipelines import for_compression
from tests.models import model, perceptron, saved, stock


def random(*shape, scale=1.0, name="w"):
    tensor = weight(name, np.empty(shape, "f"))
    tensor.known[...] = np.random.default_rng(list(tensor.name.encode())).normal(size=shape) * scale
    return tensor


def conv(x, channels, size=1, group=1):
    """Its units differ in strength, as they do once a batch norm is folded in."""
    depth = x.shape[1] // group
    strengths = np.geomspace(0.1, 2, channels).reshape(-1, 1, 1, 1) / np.sqrt(depth) / size
    kernel = random(channels, depth, size, size, scale=strengths)
    return op.Conv(x, kernel, random(channels, scale=0.1, name="b"), pads=[size // 2] * 4, group=group)


def dense(x, units):
    return x @ random(x.shape[-1], units, scale=x.shape[-1] ** -0.5) + random(units, scale=0.1, name="b")


def cnn():
    with GraphBuilder() as builder:
        x = builder.input("x", "float32", ["n", 3, 12, 12])
        x = op.MaxPool(op.Relu(conv(x, 32, 3)), kernel_shape=[2, 2], strides=[2, 2])
        wide = op.Clip(conv(x, 64), 0.0, 6.0)
        x = x + conv(op.Clip(conv(wide, 64, 3, group=64), 0.0, 6.0), 32)
        x = conv(x, 64, 3)
        x = op.GlobalAveragePool(x * op.Sigmoid(x))
        return builder.build({"y": dense(op.Flatten(x), 20)})


def encoder():
    """Three channels of its stream are thirty times the rest, and count for little."""
    with GraphBuilder() as builder:
        x = random(50, 256, name="table")[builder.input("x", "int64", ["n", "t"])]
        loud = np.where(np.arange(256) % 100, 1, 30).astype("f")
        for _ in range(2):
            stream = op.LayerNormalization(x, loud)
            inner = stream @ random(256, 128, scale=1 / 16 / loud[:, None])
            x = x + dense(op.Gelu(inner), 256)
        return builder.build({"y": x})


def examples(graph, count, seed=0):
    rng = np.random.default_rng(seed)
    if graph.inputs[0].dtype == np.int64:
        return {"x": rng.integers(50, size=(count, 12))}
    return {"x": rng.normal(size=(count, *graph.inputs[0].shape[1:])).astype("f")}


def error_of(path, graph, feeds):
    expected = gp.Session(graph).run(feeds)["y"]
    got = stock(path, feeds)["y"]
    assert got.dtype == expected.dtype
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def as_run(path):
    """The ops that onnxruntime runs once it has fused what it can."""
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(path.with_name("fused.onnx"))
    options.log_severity_level = 3
    ort.InferenceSession(path, options)
    return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


@pytest.mark.parametrize(
    ("network", "mode", "most_error", "most_size"),
    [
        (cnn, "static", 0.03, 0.45),
        (cnn, "dynamic", 0.02, 0.4),
        (cnn, "float16", 0.002, 0.55),
        (encoder, "static", 0.03, 0.35),
        (encoder, "dynamic", 0.03, 0.35),
        (encoder, "int4", 0.08, 0.2),
        (encoder, "float16", 0.002, 0.52),
    ],
)
def test_models_shrink_and_the_reported_error_is_true(network, mode, most_error, most_size, tmp_path):
    graph = network()
    smaller, report = compress(graph, mode, examples(graph, 32), None)
    gp.save(smaller, tmp_path / "small.onnx")
    error = error_of(tmp_path / "small.onnx", graph, examples(graph, 32, seed=1))
    assert 0 < error < most_error
    assert report.errors["y"] == pytest.approx(error, rel=0.5)
    assert report.bytes_after < most_size * report.bytes_before
    assert (smaller.inputs, smaller.outputs) == (graph.inputs, graph.outputs)


@pytest.mark.parametrize(
    ("network", "mode", "op_type", "least"),
    [
        (cnn, "static", "QLinearConv", 3),
        (encoder, "static", "MatMulIntegerToFloat", 4),
        (encoder, "int4", "MatMulNBits", 4),
    ],
)
def test_onnxruntime_runs_the_result_in_integers(network, mode, op_type, least, tmp_path):
    graph = network()
    gp.save(gp.quantize(graph, mode, examples(graph, 8)), tmp_path / "m.onnx")
    assert as_run(tmp_path / "m.onnx")[op_type] >= least


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_products_cannot_saturate(mode):
    graph = encoder()
    weights = gp.quantize(graph, mode, examples(graph, 8)).weights
    products = [array for name, array in weights.items() if array.dtype == np.int8 and not name.startswith("table")]
    assert max(np.abs(array).max() for array in products) == 64


def test_a_swish_with_a_wide_range_computes_in_float(tmp_path):
    """One loud channel would set a step that hides the others' dip below zero."""
    with GraphBuilder() as builder:
        x = builder.input("x", "float32", ["n", 16, 6, 6])
        loud = np.where(np.arange(16), 1, 300).reshape(-1, 1, 1, 1)
        x = op.Conv(x, random(16, 16, 1, 1, scale=loud / 4))
        gate = np.float32(1 / loud).reshape(1, -1, 1, 1)
        graph = builder.build({"y": conv(x * op.Sigmoid(x) * gate, 16)})
    smaller, report = compress(graph, "static", examples(graph, 16), None)
    assert report.errors["y"] < 0.03
    assert all(array.dtype == np.int8 for array in smaller.weights.values() if array.size >= 256)


def test_equalizing_keeps_the_function():
    graph = cnn()
    equalized = graph.copy()
    for_compression(equalized)
    feeds = examples(graph, 4, seed=1)
    equalize(equalized, [examples(graph, 4)])
    scaled = {node.outputs[0].name for node in equalized.nodes() if node.op_type == "Conv"}
    assert "Conv/equalized" in scaled  # or `compare` would pair it with the tensor that it no longer equals
    assert not np.allclose(equalized.weights["w"], graph.weights["w"])
    np.testing.assert_allclose(gp.Session(equalized).run(feeds)["y"], gp.Session(graph).run(feeds)["y"], atol=1e-4)


@pytest.mark.parametrize(("network", "mode"), [(cnn, "static"), pytest.param(encoder, "int4", marks=pytest.mark.slow)])
def test_max_error_keeps_layers_in_float(network, mode, tmp_path):
    graph = network()
    data = examples(graph, 16)
    _, free = compress(graph, mode, data, None)
    limit = 0.6 * free.errors["y"]
    smaller, bound = compress(graph, mode, data, limit)
    gp.save(smaller, tmp_path / "m.onnx")
    assert error_of(tmp_path / "m.onnx", graph, data) <= limit
    assert free.exact_parts < bound.exact_parts < bound.parts
    with pytest.raises(gp.Unsupported, match="No compression stays under an error of 1e-09"):
        compress(graph, mode, data, 1e-9)


def test_float16_leaves_what_would_overflow(tmp_path):
    with GraphBuilder() as builder:
        x = dense(builder.input("x", "float32", ["n", 64]), 64)
        masked = op.Softmax(x + np.finfo("f").min * np.float32(np.arange(64) > 40))
        huge = (x * 1e3 * 1e3) @ random(64, 64)
        graph = builder.build({"y": masked + op.Exp(x * 4) / 1e6 + huge / 1e7})
    halved = gp.quantize(graph, "float16")
    in_halves = {node.op_type for node in halved.nodes() if node.outputs[0].dtype == onnx.TensorProto.FLOAT16}
    assert "Gemm" in in_halves
    assert not in_halves & {"Exp", "Div", "MatMul", "Softmax"}


@pytest.mark.parametrize("mode", ["dynamic", "float16"])
def test_weights_in_loops_and_shared_ones_shrink_too(mode, tmp_path):
    with GraphBuilder() as builder:
        shared = random(64, 64, scale=0.1)
        x = builder.input("x", "float32", [1, 64]) @ shared
        graph = builder.build({"y": loop(lambda i, h: (None, [op.Tanh(h @ shared)], []), [x], trips=2)[0]})
    smaller, report = compress(graph, mode, None, None)
    gp.save(smaller, tmp_path / "m.onnx")
    assert report.bytes_after < 0.55 * report.bytes_before
    assert error_of(tmp_path / "m.onnx", graph, examples(graph, 1)) < 0.03


@pytest.mark.parametrize("shape", ["1, 64", "3, 64", "64"])
def test_examples_are_batched_as_the_model_takes_them(shape, rng):
    proto = model(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = MatMul(x, w) }}", w=rng.random((64, 64), "f"))
    _, report = compress(gp.load(proto), "static", {"x": rng.random((13, 64))}, None)
    assert report.data == "3 examples held out from calibration"
    assert report.errors["y"] < 0.01


@pytest.mark.parametrize(
    ("mode", "calibration", "max_error", "message"),
    [
        ("int2", None, None, "must be one of"),
        ("static", None, None, "--calibration"),
        ("static", {"z": np.ones((4, 128))}, None, "no input called 'z'"),
        ("static", {}, None, "nothing for x"),
        ("static", {"x": np.ones((0, 128))}, None, "'x' has 0"),
        ("static", {"x": np.full((4, 128), np.nan)}, None, "holds NaN"),
        ("static", {"x": np.ones((4, 5))}, None, "must have the shape"),
        ("dynamic", None, -1, "positive"),
    ],
)
def test_bad_arguments(mode, calibration, max_error, message):
    with pytest.raises(gp.InvalidInput, match=message):
        gp.quantize(gp.load(perceptron()), mode, calibration, max_error)


def test_a_model_without_weights_is_refused():
    with pytest.raises(gp.Unsupported, match="no float32 weights"):
        gp.quantize(gp.load(model("g (float[2] x) => (float[2] y) { y = Relu(x) }")), "dynamic")


def test_the_command_says_what_it_measured_and_on_what(run, rng):
    source = saved(perceptron(), "m.onnx")
    np.savez("data.npz", x=rng.normal(size=(32, 128)), labels=np.arange(32))
    printed = run("convert", source, "q.onnx", "--quantize", "static", "--calibration", "data.npz").output
    assert re.search(r"198.1 kB before, 5\d\.\d kB after", printed)
    assert re.search(r"on 8 examples held out from calibration: 0\.0\d+ in 'y'", printed)
    assert "on random inputs" in run("convert", source, "h.onnx", "--float16").output
    assert "4-bit" in run("convert", source, "m.tflite", "--quantize", "int4", status=1).output
    assert "go with" in run("convert", source, "x.onnx", "--max-error", "0.1", status=2).output


def test_a_scalar_input_holds_for_every_example_of_a_calibration(rng):
    text = "g (float[n, 64] x, float gain) => (float[n, 64] y) { scaled = Mul(x, gain)  y = MatMul(scaled, w) }"
    w = rng.normal(size=(64, 64)).astype("f")
    data = {"x": rng.normal(size=(32, 64)).astype("f"), "gain": np.float32(5)}
    found = gp.Session(gp.quantize(gp.load(model(text, w=w)), "static", calibration=data)).run(data)["y"]
    expected = data["x"] * 5 @ w
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)
