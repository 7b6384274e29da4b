"""int8 and float16."""

import numpy as np
import pytest

import graphport as gp
from tests.export_cases.one_op import assert_same
from tests.export_cases.programs import random
from tests.models import model, perceptron, stock
from tests.tflite_export.helper import check, decoded, operators, runner, written
from tests.tflite_export.test_files import residual_network

LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")


def result_types(path, names):
    written_model = decoded(path)
    graph = written_model.subgraphs[0]
    chosen = [op for op in graph.operators if written_model.operator_codes[op.opcode_index].name in names]
    return [graph.tensors[op.outputs[0]].type for op in chosen]


def error(got, wanted):
    return np.sqrt(np.mean((got - wanted) ** 2) / np.mean(wanted**2))


@pytest.mark.parametrize("delegate", [True, False])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_a_quantized_block_runs_in_integers(dtype, delegate, rng, tmp_path):
    proto = model(
        """g (float[n, 3, 10] x) => (float[n, 8, 5] y) {
            q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)
            k = DequantizeLinear<axis=0>(w, ws)  b = DequantizeLinear<axis=0>(bias, bs)
            c = Conv<pads=[1, 1]>(a, k, b)  r = Relu(c)  q2 = QuantizeLinear(r, t, z)  d = DequantizeLinear(q2, t, z)
            p = MaxPool<kernel_shape=[2], strides=[2]>(d)  q3 = QuantizeLinear(p, t, z)  e = DequantizeLinear(q3, t, z)
            f = Add(e, e)  j = Concat<axis=1>(f, e)  q4 = QuantizeLinear(j, u, z)  y = DequantizeLinear(q4, u, z) }""",
        s=np.float32(0.03),
        t=np.float32(0.05),
        u=np.float32(0.1),
        z=dtype(np.iinfo(dtype).max - 130),
        w=rng.integers(-127, 128, (4, 3, 3), np.int8),
        ws=np.float32([0.001, 0.002, 0.003, 0.004]),
        bias=np.int32([100, -2000, 0, 900]),
        bs=np.float32([0.001, 0.002, 0.003, 0.004]) * np.float32(0.03),
    )
    path = written(proto, tmp_path)
    assert result_types(path, ("CONV_2D", "MAX_POOL_2D", "ADD", "CONCATENATION")) == ["INT8"] * 4
    assert operators(path)["DEQUANTIZE"] == 1
    feeds = {"x": random(2, 3, 10)}
    np.testing.assert_allclose(runner(path, delegate=delegate)(feeds)["y"], stock(proto, feeds)["y"], atol=0.101)


def test_integer_ports_state_their_scales(rng, tmp_path):
    proto = model(
        "g (uint8[n, 4] x) => (uint8[n, 3] y) { y = QLinearMatMul(x, s, z, w, ws, wz, t, z) }",
        s=np.float32(0.5),
        t=np.float32(2),
        z=np.uint8(100),
        ws=np.float32(0.01),
        wz=np.int8(0),
        w=rng.integers(-60, 60, (4, 3), np.int8),
    )
    path = written(proto, tmp_path)
    graph = decoded(path).subgraphs[0]
    ports = [graph.tensors[index].quantization for index in (*graph.inputs, *graph.outputs)]
    assert [(port.scale[0], port.zero_point[0]) for port in ports] == [(0.5, 100), (2, 100)]
    assert result_types(path, LAYERS) == ["INT8"]
    feeds = {"x": rng.integers(0, 256, (5, 4), np.uint8)}
    np.testing.assert_allclose(runner(path)(feeds)["y"].astype(int), stock(proto, feeds)["y"], atol=1)


def test_quantized_weights_alone_change_no_result(rng, tmp_path):
    proto = model(
        "g (float[n, 64] x) => (float[n, 64] y) { k = DequantizeLinear<axis=1>(w, s)  y = MatMul(x, k) }",
        w=rng.integers(-127, 128, (64, 64), np.int8),
        s=rng.uniform(0.001, 0.01, 64).astype("f"),
    )
    assert check(proto, {"x": random(3, 64)}, tmp_path, reference=True).stat().st_size < 2 * 64 * 64


@pytest.mark.parametrize("method", ["static", "dynamic", "float16"])
def test_what_quantize_makes_stays_small_and_close(method, rng, tmp_path):
    proto = perceptron()
    feeds = {"x": rng.normal(size=(64, 128)).astype("f")}
    path = written(gp.quantize(gp.load(proto), method, calibration=feeds), tmp_path)
    assert path.stat().st_size < proto.ByteSize() * (0.55 if method == "float16" else 0.35)
    assert error(runner(path)(feeds)["y"], stock(proto, feeds)["y"]) < (0.002 if method == "float16" else 0.05)
    if method != "static":
        assert operators(path).keys() <= {"FULLY_CONNECTED", "TANH", "DEQUANTIZE", "CAST"}


def test_a_calibrated_network_has_integer_convolutions(rng, tmp_path):
    proto = residual_network()
    feeds = {"x": rng.normal(size=(32, 3, 12, 12)).astype("f")}
    small = gp.quantize(gp.load(proto), "static", calibration=feeds)
    path = written(small, tmp_path)
    assert "INT8" in result_types(path, LAYERS)
    assert_same(runner(path)(feeds), gp.Session(small).run(feeds), 0.05)


def test_quantizing_to_four_bits_is_refused(tmp_path):
    small = gp.quantize(gp.load(perceptron()), "int4")
    with pytest.raises(gp.Unsupported, match="4-bit blocks as float32"):
        written(small, tmp_path)
    assert not gp.validate(small, "tflite").ok
    assert gp.validate(gp.dequantize(small), "tflite").ok


def test_the_four_bit_weights_of_a_file_are_unpacked_with_a_word_about_it(caplog, tmp_path):
    gp.save(gp.quantize(gp.load(perceptron()), "int4"), tmp_path / "small.onnx")
    small = gp.load(tmp_path / "small.onnx")
    with caplog.at_level("INFO", "graphport"):
        path = written(small, tmp_path)
    assert "stored as float32" in caplog.text
    feeds = {"x": random(3, 128)}
    assert_same(runner(path)(feeds), gp.Session(small).run(feeds), 0.02)


def test_a_cast_to_float16_rounds(tmp_path):
    proto = model("g (float[3] x) => (float[3] y) { h = Cast<to=10>(x)  y = Cast<to=1>(h) }")
    check(proto, {"x": np.float32([1.0001, 2049, 1e-9])}, tmp_path, reference=True, tolerance=0)
