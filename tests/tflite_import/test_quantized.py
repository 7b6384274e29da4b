"""Quantized operators against LiteRT, and the forms in which onnxruntime gets them."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import graphport as gp
from graphport.schemas.flatbuffer import Member
from graphport.schemas.tflite import tables
from tests.tflite_import.files import LiteRT, Net, assert_same, check, const, fed, load, one_op, out, state

I8, U8, I16, I32, I4 = np.int8, np.uint8, np.int16, np.int32, ml_dtypes.int4
RNG = np.random.default_rng(0)
SAME = {"padding": "SAME", "stride_h": 2, "stride_w": 1}
SCALES = [0.004, 0.001, 0.003, 0.002]


def numbers(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return RNG.integers(max(limits.min + 1, -20000), min(limits.max, 20000) + 1, shape).astype(dtype)


def x8(*shape, scale=0.03, zero_point=-7):
    return fed(numbers(I8, *shape), scale, zero_point)


def w8(*shape, axis=0, dtype=I8):
    return const(numbers(dtype, *shape), np.multiply(SCALES, 1 if dtype is I8 else 16), axis=axis)


def bias(x_scale=0.03, dtype=I32):
    return const(RNG.integers(-9000, 9000, 4).astype(dtype), np.multiply(SCALES, x_scale))


def real(*shape):
    return RNG.normal(size=shape).astype(np.float32)


Y8 = [out(I8, 0.04, 5)]
LIKE_X8 = [out(I8, 0.03, -7)]
X16 = fed(numbers(I16, 1, 5, 5, 2), 1e-4)
OLD = [
    fed(numbers(U8, 1, 5, 5, 2), 0.03, 120),
    const(numbers(U8, 4, 3, 3, 2), 0.002, 131),
    const([9, -900, 0, 5], 6e-5),
]
POOL = {"filter_height": 3, "filter_width": 3, **SAME}

INTEGER_ROWS = [
    ("CONV_2D", [x8(1, 5, 5, 2), w8(4, 3, 3, 2), bias()], Y8, {**SAME, "fused_activation_function": "RELU6"}),
    ("CONV_2D", [x8(1, 5, 5, 2), w8(4, 3, 3, 2, dtype=I4), bias(0.48)], Y8, SAME),
    ("CONV_2D", OLD, [out(U8, 0.03, 100)], SAME),
    ("CONV_2D", [X16, w8(4, 3, 3, 2), bias(1e-4, np.int64)], [out(I16, 4e-4)], SAME),
    ("DEPTHWISE_CONV_2D", [x8(1, 5, 5, 2), w8(1, 3, 3, 4, axis=3), bias()], Y8, SAME),
    ("TRANSPOSE_CONV", [[1, 6, 3, 4], w8(4, 3, 3, 2), x8(1, 3, 3, 2), bias()], Y8, SAME),
    ("FULLY_CONNECTED", [x8(2, 3, 8), w8(4, 8), bias()], Y8, {"keep_num_dims": True}),
    ("FULLY_CONNECTED", [x8(2, 2, 8), w8(4, 16), None], Y8, {"fused_activation_function": "RELU"}),
    ("BATCH_MATMUL", [x8(2, 3, 4), x8(2, 5, 4, scale=0.005)], Y8, {"adj_y": True}),
    ("ADD", [x8(3, 4), const(numbers(I8, 4), 0.01, 20)], Y8, {}),
    ("MUL", [x8(3, 4), x8(3, 1, scale=0.01)], Y8, {"fused_activation_function": "RELU_N1_TO_1"}),
    ("MEAN", [x8(1, 3, 3, 4), [1, 2]], [out(I8, 0.01, 3)], {}),
    ("AVERAGE_POOL_2D", [x8(1, 5, 5, 2)], LIKE_X8, POOL),
    ("MAX_POOL_2D", [x8(1, 5, 5, 2)], LIKE_X8, POOL),
    ("SOFTMAX", [x8(3, 5)], [out(I8, 1 / 256, -128)], {"beta": 1.0}),
    ("LOGISTIC", [x8(9)], [out(I8, 1 / 256, -128)], {}),
    ("HARD_SWISH", [x8(9)], Y8, {}),
    ("PRELU", [x8(2, 4), const(numbers(I8, 4), 0.004)], Y8, {}),
    ("CONCATENATION", [fed(numbers(U8, 3), 0.03, 9), fed(numbers(U8, 2), 0.01, 99)], [out(U8, 0.02, 50)], {}),
    ("PAD", [x8(2, 3), [[1, 0], [0, 2]]], LIKE_X8, {}),
    ("SPACE_TO_BATCH_ND", [x8(1, 3, 2), [2], [[1, 0]]], LIKE_X8, {}),
    ("RESIZE_BILINEAR", [x8(1, 3, 3, 2), [5, 4]], LIKE_X8, {"half_pixel_centers": True}),
    ("RESHAPE", [x8(2, 3), const([3, 2], 1.0)], Y8, {}),
    ("ARG_MAX", [x8(2, 3), 1], [I32], {"output_type": "INT32"}),
    ("GREATER", [x8(9), x8(9, scale=0.01, zero_point=40)], [np.bool_], {}),
    ("QUANTIZE", [x8(9)], [out(U8, 0.02, 77)], {}),
    ("QUANTIZE", [fed(numbers(I16, 9), 0.1)], [out(I32, 0.001)], {}),
    ("QUANTIZE", [real(4, 3)], [out(I8, np.multiply(SCALES, 9), shape=(4, 3))], {}),
]
REAL_ROWS = [
    ("DEQUANTIZE", [w8(3, 4, axis=1)], {}),
    ("DEQUANTIZE", [w8(4, 3, dtype=I4)], {}),
    ("EMBEDDING_LOOKUP", [I32([3, 0, 3]), w8(4, 6)], {}),
    ("EMBEDDING_LOOKUP", [I32([3, 0, 3]), w8(4, 6, dtype=I4)], {}),
    ("EMBEDDING_LOOKUP", [I32([3, 0, 3]), const(numbers(U8, 4, 6), 0.1)], {}),
    ("FULLY_CONNECTED", [real(1, 8), w8(4, 8), const(real(4))], {"asymmetric_quantize_inputs": True}),
    ("FULLY_CONNECTED", [real(3, 8) * np.float32([[1], [1e-3], [0]]), w8(4, 8), None], {}),
    (
        "FULLY_CONNECTED",
        [real(3, 8) * np.float32([[1], [1e-3], [0]]), w8(4, 8), None],
        {"asymmetric_quantize_inputs": True},
    ),
    ("FULLY_CONNECTED", [real(3, 8), const(numbers(U8, 4, 8), 0.01), None], {}),
    ("FULLY_CONNECTED", [real(3, 32), w8(4, 32, dtype=I4), None], {}),
    ("BATCH_MATMUL", [real(2, 3, 8), const(numbers(I8, 8, 4), 0.01)], {"asymmetric_quantize_inputs": True}),
]


def ids(rows):
    return [f"{row[0]}-{number}" for number, row in enumerate(rows)]


@pytest.mark.parametrize(("name", "inputs", "outputs", "options"), INTEGER_ROWS, ids=ids(INTEGER_ROWS))
def test_an_integer_operator_is_within_a_step_of_litert(name, inputs, outputs, options):
    is_rounded = getattr(outputs[0], "scale", None) is not None
    check(one_op(name, inputs, outputs, **options), atol=int(is_rounded))


@pytest.mark.parametrize(("name", "inputs", "options"), REAL_ROWS, ids=ids(REAL_ROWS))
def test_quantized_weights_give_what_litert_does(name, inputs, options):
    check(one_op(name, inputs, **options), atol=1e-6)


def test_an_integer_svdf_keeps_its_state_as_litert_does():
    weights = [const(numbers(I8, 4, 3), 0.004), const(numbers(I16, 4, 5), 5e-5), const([900000, -7000], 5e-8)]
    inputs = [x8(1, 3), *weights, state((1, 20), I16, 1e-3)]
    check(one_op("SVDF", inputs, Y8, rank=2, fused_activation_function="RELU"), atol=1, runs=4)


def blockwise(net, stored, scales):
    weights = net.tensor(const(stored))
    details = {"scales": net.tensor(const(scales)), "zero_points": -1, "block_size": stored.size // scales.size}
    net.subgraph.tensors[weights].quantization = tables.Quantization(details=Member(tables.BLOCKWISE, details))
    return weights


def blockwise_net():
    stored = numbers(I4, 8, 64)
    scales = (RNG.random((8, 2)) / 10).astype(np.float16)
    net = Net()
    x = real(1, 3, 64)
    offsets = real(8)
    y = net.op("FULLY_CONNECTED", [x, blockwise(net, stored, scales), const(offsets)], keep_num_dims=True)
    rows = net.op("EMBEDDING_LOOKUP", [I32([7, 0]), blockwise(net, stored, scales)])
    table = stored.astype(np.float32) * np.repeat(scales, 32, 1)
    return net.returning(y, rows), {f"t{y}": x @ table.T + offsets, f"t{rows}": table[[7, 0]]}


def test_blocks_of_int4_have_their_own_scales():
    net, expected = blockwise_net()
    assert_same(gp.Session(load(net.bytes())).run(net.feeds), expected, atol=0.08)  # onnxruntime rounds x too


def as_onnxruntime_runs(net, folder):
    """The ops that are left once it has optimized the written file, and its results."""
    gp.save(load(net.bytes()), folder / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(folder / "optimized.onnx")
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    names = [output.name for output in session.get_outputs()]
    ops = [node.op_type for node in onnx.load(folder / "optimized.onnx").graph.node]
    return ops, dict(zip(names, session.run(names, net.feeds)))


def residual_net():
    net = Net()
    stem = net.op("CONV_2D", [x8(1, 6, 6, 2), w8(4, 3, 3, 2), bias()], Y8, **SAME)
    padded = net.op("PAD", [stem, [[0, 0], [1, 1], [1, 1], [0, 0]]], Y8)
    options = {"padding": "VALID", "stride_h": 1, "stride_w": 1, "fused_activation_function": "RELU"}
    y = net.op("DEPTHWISE_CONV_2D", [padded, w8(1, 3, 3, 4, axis=3), bias(0.04)], [out(I8, 0.02, -128)], **options)
    y = net.op("ADD", [stem, y], Y8)
    y = net.op("FULLY_CONNECTED", [y, w8(4, 4), bias(0.04)], Y8, keep_num_dims=True)
    return net.returning(y)


def test_onnxruntime_runs_an_int8_model_on_integers(tmp_path):
    net = residual_net()
    ops, results = as_onnxruntime_runs(net, tmp_path)
    assert (ops.count("QLinearConv"), ops.count("QLinearAdd"), ops.count("QGemm")) == (2, 1, 1)
    assert_same(results, LiteRT(net.bytes()).run(net.feeds), atol=2)


def test_onnxruntime_multiplies_hybrid_weights_as_integers_and_dequantizes_none_as_it_runs(tmp_path):
    net = Net()
    filters = const(numbers(I8, 64, 3, 3, 32), 0.001)
    y = net.op("CONV_2D", [real(1, 4, 4, 32), filters, const(real(64))], **SAME)
    y = net.op("FULLY_CONNECTED", [y, w8(4, 64), None], asymmetric_quantize_inputs=True)
    ops, _ = as_onnxruntime_runs(net.returning(y), tmp_path)
    assert "DequantizeLinear" not in ops
    assert {"MatMulInteger", "MatMulIntegerToFloat"} & set(ops)
    assert (tmp_path / "model.onnx").stat().st_size < 1.5 * filters.array.size


def test_onnxruntime_keeps_blocks_of_int4_packed(tmp_path):
    assert "MatMulNBits" in as_onnxruntime_runs(blockwise_net()[0], tmp_path)[0]


@pytest.mark.parametrize("dtype", [I8, I4, ml_dtypes.int2])
def test_weights_that_are_dequantized_first_are_multiplied_exactly(dtype, tmp_path):
    net = Net()
    weights = net.op("DEQUANTIZE", [w8(4, 2048, dtype=dtype)])
    net.returning(net.op("FULLY_CONNECTED", [real(3, 2048), weights, None]))
    assert_same(as_onnxruntime_runs(net, tmp_path)[1], LiteRT(net.bytes()).run(net.feeds), atol=1e-4)


def test_two_bits_serve_a_hybrid_layer_too():
    check(one_op("FULLY_CONNECTED", [real(3, 64), w8(4, 64, dtype=ml_dtypes.int2), None]), atol=0.02, xnnpack=True)
