"""The expansions of onnxruntime's quantized ops, against its kernels."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import graphport as gp
from graphport.passes.contrib import expand_contrib, quantized
from tests.models import stock

RNG = np.random.default_rng(0)
F, U8 = np.float32, np.uint8


def octets(*shape):
    return RNG.integers(0, 256, shape, U8)


def real(*shape):
    return RNG.normal(size=shape).astype(F)


def scales(*shape):
    return RNG.uniform(0.002, 0.004, shape).astype(F)


def q(*shape, scale=0.02):
    return [octets(*shape), F(scale), U8(120)]


Y = [F(0.03), U8(100)]
UNIT = [F(1 / 256), U8(0)]
BY_COLUMN = [scales(4), octets(4)]
BLOCKS = {"K": 24, "N": 3, "block_size": 16}

# The op, its inputs and its attributes.
ROWS = [
    ("QuantizeLinear", [real(2, 4), scales(4) * 9, octets(4)], {}),
    ("DequantizeLinear", [octets(4, 2), *BY_COLUMN], {"axis": 0}),
    ("QLinearAdd", [*q(2, 3), *q(3), *Y], {}),
    ("QLinearMul", [*q(2, 3), *q(2, 1), *Y], {}),
    ("QLinearLeakyRelu", [*q(9), *Y], {"alpha": 0.3}),
    ("QLinearSigmoid", [*q(9), *UNIT], {}),
    ("QLinearSoftmax", [*q(2, 3, 2), *UNIT], {"axis": 1, "opset": 13}),
    ("QLinearSoftmax", [*q(2, 3, 2), *UNIT], {"axis": 1, "opset": 11}),
    ("QLinearAveragePool", [*q(1, 4, 4, 2), *Y], {"kernel_shape": [3, 2], "pads": [1, 0, 1, 0], "channels_last": 1}),
    ("QLinearGlobalAveragePool", [*q(1, 2, 3, 3), *Y], {"channels_last": 0}),
    ("QLinearConcat", [*Y, *q(2, 3), *q(2, 1, scale=0.01)], {"axis": 1}),
    ("QLinearWhere", [real(5) > 0, *q(5), *q(5, scale=0.01), *Y], {}),
    ("QGemm", [*q(2, 6), octets(4, 6), *BY_COLUMN, np.int32([900, 0, -5000, 7])], {"transB": 1, "alpha": 0.5}),
    ("QGemm", [*q(6, 2), *q(6, 4, scale=0.003), None, *Y], {"transA": 1}),
    ("DynamicQuantizeMatMul", [real(2, 3, 6), octets(6, 4), *BY_COLUMN, real(4)], {}),
    ("MatMulIntegerToFloat", [octets(2, 6), octets(6, 4), F(0.02), scales(4), U8(9), octets(4), real(4)], {}),
    (
        "QAttention",
        [octets(2, 3, 4), octets(4, 12), real(12), F(0.02), F(0.004), np.int32([3, 2]), U8(120), U8(130)],
        {"num_heads": 2},
    ),
    (
        "DynamicQuantizeLSTM",
        [
            real(3, 2, 5),
            octets(1, 5, 8),
            octets(1, 2, 8),
            *[None] * 5,
            scales(1, 8),
            np.full((1, 8), 128, U8),
            scales(1),
            U8([128]),
        ],
        {"hidden_size": 2},
    ),
    ("MatMulNBits", [real(2, 24), octets(3, 2, 8), scales(3, 2), octets(3, 1), None, real(3)], BLOCKS | {"bits": 4}),
    ("MatMulNBits", [real(2, 24), octets(3, 2, 8), scales(3, 2), abs(real(3, 2)) * 5], BLOCKS | {"bits": 4}),
    ("MatMulNBits", [real(2, 24), octets(3, 2, 16), scales(3, 2)], BLOCKS | {"bits": 8}),
    ("GatherBlockQuantized", [octets(3, 16), np.int64([[2, 0]]), scales(3, 2)], {"block_size": 16}),
]


def model_of(op_type, inputs, attributes):
    names = ["" if x is None else f"x{position}" for position, x in enumerate(inputs)]
    stored = [numpy_helper.from_array(np.asarray(x), name) for name, x in zip(names, inputs) if name]
    node = helper.make_node(op_type, names, ["y"], domain="com.microsoft", **attributes)
    graph = helper.make_graph([node], "g", [], [onnx.ValueInfoProto(name="y")], stored)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), ROWS, ids=[row[0] for row in ROWS])
def test_an_expansion_matches_the_kernel(op_type, inputs, attributes):
    model = model_of(op_type, inputs, attributes)
    graph = gp.load(model)
    expand_contrib(graph)
    assert {node.domain for node in graph.nodes()} == {""}
    found = gp.Session(graph, threads=1).run({})["y"]
    expected = stock(model, {})["y"]
    step = 1 if expected.dtype == U8 else 0.02 * np.abs(expected).max()  # some kernels round their inputs
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found.astype(F), expected.astype(F), atol=step, strict=True)


def test_every_expansion_has_a_row():
    assert set(quantized.EXPANSIONS) == {row[0] for row in ROWS}
