"""`dequantize`, on what onnxruntime's quantizers and TFLite's converter make."""

import logging

import numpy as np
import onnx
import onnx_ir
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import graphport as gp
from graphport.ir import op
from tests.tflite_import.files import LiteRT, load, one_op
from tests.tflite_import.test_quantized import REAL_ROWS, blockwise_net, residual_net

RNG = np.random.default_rng(0)


def weight(builder, name, *shape):
    return builder.weight(name, (RNG.normal(size=shape) / np.sqrt(np.prod(shape) / shape[0] + 4)).astype(np.float32))


def convolutional(builder):
    x = builder.input("x", np.float32, ["batch", 4, 8, 8])
    stem = op.Relu(op.Conv(x, weight(builder, "stem", 8, 4, 3, 3), weight(builder, "bias", 8), pads=[1] * 4))
    y = op.LeakyRelu(op.Conv(stem, weight(builder, "inner", 8, 8, 1, 1))) + stem
    y = op.Concat(op.MaxPool(y * op.Sigmoid(y), kernel_shape=[2, 2]), op.AveragePool(y, kernel_shape=[2, 2]), axis=1)
    y = op.Flatten(op.GlobalAveragePool(y))
    return op.Softmax(op.Gemm(y, weight(builder, "head", 5, 16), weight(builder, "offset", 5), transB=1))


def sequential(builder):
    ids = builder.input("x", np.int64, ["batch", 6])
    y = op.Relu(weight(builder, "table", 40, 32)[ids] @ weight(builder, "up", 32, 48) + weight(builder, "bias", 48))
    recurrent = weight(builder, "kernel", 1, 32, 48), weight(builder, "recurrent", 1, 32, 8)
    return op.LSTM(y.swapaxes(0, 1), *recurrent, hidden_size=8, outputs=1)[0] @ weight(builder, "down", 8, 20)


FEEDS = {convolutional: RNG.normal(size=(16, 4, 8, 8)).astype(np.float32), sequential: RNG.integers(0, 40, (16, 6))}


class Examples(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.feeds = iter([{"x": x}])

    def get_next(self):
        return next(self.feeds, None)


def static(form, activations, per_channel):
    def quantize(source, target, x):
        settings = {"quant_format": form, "activation_type": activations, "per_channel": per_channel}
        quantization.quantize_static(source, target, Examples(x), reduce_range=True, **settings)

    return quantize


def dynamic(per_channel, weights):
    return lambda source, target, x: quantization.quantize_dynamic(
        source, target, per_channel=per_channel, weight_type=weights, reduce_range=True
    )


def fused(source, target, x):
    """As published models are: saved again by onnxruntime's optimizer."""
    dynamic(True, QuantType.QInt8)(source, source, x)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options)


def four_bits(is_symmetric):
    def quantize(source, target, x):
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        ops = ("MatMul", "Gather")
        quantizer = MatMulNBitsQuantizer(
            str(source), block_size=16, is_symmetric=is_symmetric, op_types_to_quantize=ops
        )
        quantizer.process()
        onnx.save(quantizer.model.model, target)

    return quantize


def ours(method):
    return lambda source, target, x: gp.save(gp.quantize(gp.load(source), method, calibration={"x": x}), target)


ROWS = {
    "our static": (convolutional, ours("static"), "QuantizeLinear"),
    "our dynamic": (sequential, ours("dynamic"), "MatMulInteger"),
    "our int4": (sequential, ours("int4"), "Cast"),
    "qdq": (convolutional, static(QuantFormat.QDQ, QuantType.QInt8, True), "QuantizeLinear"),
    "qdq 16 bits": (convolutional, static(QuantFormat.QDQ, QuantType.QUInt16, False), "QuantizeLinear"),
    "qdq with a table": (sequential, static(QuantFormat.QDQ, QuantType.QUInt8, False), "QuantizeLinear"),
    "operators": (convolutional, static(QuantFormat.QOperator, QuantType.QUInt8, True), "QLinearAdd"),
    "operators with a table": (sequential, static(QuantFormat.QOperator, QuantType.QUInt8, True), "QLinearMatMul"),
    "dynamic convolutions": (convolutional, dynamic(False, QuantType.QUInt8), "ConvInteger"),
    "dynamic": (sequential, dynamic(True, QuantType.QInt8), "DynamicQuantizeLSTM"),
    "dynamic and fused": (sequential, fused, "DynamicQuantizeMatMul"),
    "int4": (sequential, four_bits(True), "MatMulNBits"),
    "int4 with zero points": (sequential, four_bits(False), "GatherBlockQuantized"),
}


def assert_is_float(graph):
    assert [node.op_type for node in graph.nodes() if node.domain not in ("", "ai.graphport")] == []
    assert [node.op_type for node in graph.nodes() if "Quant" in node.op_type or "Integer" in node.op_type] == []
    assert {array.dtype for array in graph.weights.values()} == {np.dtype(np.float32)}


@pytest.mark.parametrize("name", ROWS)
def test_a_quantized_onnx_model_becomes_floats_that_compute_the_same(name, tmp_path, caplog):
    build, quantize, typical_op = ROWS[name]
    caplog.set_level(logging.ERROR)
    with gp.GraphBuilder() as builder:
        onnx_ir.save(builder.build({"y": build(builder)}).model, tmp_path / "float.onnx")
    quantize(tmp_path / "float.onnx", tmp_path / "small.onnx", FEEDS[build])
    small = gp.load(tmp_path / "small.onnx")
    assert typical_op in {node.op_type for node in small.nodes()}

    graph = gp.dequantize(small)
    assert_is_float(graph)
    gp.save(graph, tmp_path / "again.onnx")
    feeds = {"x": FEEDS[build]}
    expected, found = (
        onnxruntime.InferenceSession(tmp_path / f"{each}.onnx").run(None, feeds)[0] for each in ("small", "again")
    )
    np.testing.assert_allclose(found, expected, atol=0.03 * np.abs(expected).max())


@pytest.mark.parametrize("by_way_of_onnx", [False, True])
def test_int8_inputs_and_outputs_become_their_real_values(by_way_of_onnx, tmp_path, caplog):
    net = residual_net()
    graph = load(net.bytes())
    if by_way_of_onnx:
        gp.save(graph, tmp_path / "model.onnx")
        graph = gp.load(tmp_path / "model.onnx")
    graph = gp.dequantize(graph)
    assert_is_float(graph)
    assert "These are now floats" in caplog.text

    (stored,) = LiteRT(net.bytes()).run(net.feeds).values()
    feeds = {name: (x + np.float32(7)) * np.float32(0.03) for name, x in net.feeds.items()}
    (found,) = gp.Session(graph).run(feeds).values()
    np.testing.assert_allclose(found, (stored - np.float32(5)) * 0.04, atol=2 * 0.04)


@pytest.mark.parametrize("by_way_of_onnx", [False, True])
@pytest.mark.parametrize("number", range(2, len(REAL_ROWS)))
def test_weights_that_alone_are_quantized_become_floats(number, by_way_of_onnx, tmp_path):
    name, inputs, options = REAL_ROWS[number]
    net = one_op(name, inputs, **options)
    graph = load(net.bytes())
    if by_way_of_onnx:
        gp.save(graph, tmp_path / "model.onnx")
        graph = gp.load(tmp_path / "model.onnx")
    graph = gp.dequantize(graph)
    assert_is_float(graph)
    (expected,) = LiteRT(net.bytes()).run(net.feeds).values()
    (found,) = gp.Session(graph).run(net.feeds).values()
    np.testing.assert_allclose(found, expected, atol=0.02 * np.abs(expected).max())


def test_blocks_become_exactly_their_real_values():
    net, expected = blockwise_net()
    graph = gp.dequantize(load(net.bytes()))
    assert_is_float(graph)
    for name, found in gp.Session(graph).run(net.feeds).items():
        np.testing.assert_allclose(found, expected[name], atol=1e-5)


def test_the_weights_keep_their_names_and_can_be_trained():
    quantized = load(residual_net().bytes())
    graph = gp.dequantize(quantized)
    assert set(quantized.weights) < set(graph.weights)
    assert len(gp.grad(graph, wrt=list(graph.weights)).outputs) >= 6


def test_a_product_of_plain_integers_is_refused():
    with gp.GraphBuilder() as builder:
        a = builder.input("a", np.uint8, [2, 2])
        graph = builder.build({"y": op.MatMulInteger(a, a)})
    with pytest.raises(gp.Unsupported, match=r"MatMulInteger.*which float op"):
        gp.dequantize(graph)


def test_the_command_line_dequantizes(run, tmp_path):
    (tmp_path / "model.tflite").write_bytes(residual_net().bytes())
    run("convert", "model.tflite", "model.onnx", "--dequantize")
    assert_is_float(gp.load(tmp_path / "model.onnx"))


@pytest.mark.parametrize(("zero_point", "expected"), [(128, np.tanh([-2, 9])), (0, [0, 1])])
def test_an_activation_that_was_folded_into_a_range_comes_back(zero_point, expected):
    with gp.GraphBuilder() as builder:
        grid = np.float32(1 / (255 if zero_point == 0 else 128)), np.uint8(zero_point)
        y = op.QuantizeLinear(op.Tanh(builder.input("x", np.float32, [2])), *grid)
        graph = gp.dequantize(builder.build({"y": op.DequantizeLinear(y, *grid)}))
    np.testing.assert_allclose(gp.Session(graph).run({"x": np.float32([-2, 9])})["y"], expected, atol=1e-6)
