"""What onnxruntime accepts and gets wrong is right in a session, and in a rewritten file on stock onnxruntime."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import graphport as gp
from graphport import backend
from tests.models import model, stock

NAN, INF = np.nan, np.inf
BIG = 2**62 + 1


def floats(*numbers):
    return np.array(numbers, np.float32)


def model_of(body, feeds, opset=18, **weights):
    """Every input has unknown sizes."""
    proto = model(f"g () => () {{ {body} }}", opset, **weights)
    for name, array in feeds.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        proto.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, [None] * array.ndim))
    proto.graph.output.append(onnx.helper.make_empty_tensor_value_info("y"))
    return proto


def written(proto, path, opset=21):
    gp.save(gp.load(proto), path / "m.onnx", opset=opset)
    return onnx.load(path / "m.onnx")


def results(proto, feeds, path):
    return [gp.Session(gp.load(proto)).run(feeds)["y"], stock(written(proto, path), feeds)["y"]]


def ops(proto):
    return [node.op_type for node in proto.graph.node if node.op_type != "Constant"]


ROWS = np.float32([[1, NAN, 3], [NAN, 1, 2], [INF, -INF, 0]])
WIDE = np.int64([[BIG, 2, 4], [-BIG, BIG - 4, 1]])
MATRIX = np.arange(9, dtype="f").reshape(3, 3)
TAIL = floats(-60, -20, -16, 0, 3)
ONE = {"one": np.int64([1])}

CASES = {
    "max": ("y = ReduceMax <keepdims = 0> (x, one)", {"x": ROWS}, ONE, ROWS.max(1)),
    "min": ("y = ReduceMin <keepdims = 0> (x)", {"x": ROWS}, {}, np.float32(NAN)),
    "global_max": ("y = GlobalMaxPool(x)", {"x": ROWS[None]}, {}, ROWS.max(1)[None, :, None]),
    "log_softmax": ("y = LogSoftmax(x)", {"x": np.float64([NAN, 1])}, {}, np.float64([NAN, NAN])),
    "scatter": (
        'y = ScatterElements <reduction = "max"> (x, i, u)',
        {"x": floats(NAN, 1, 2), "i": np.int64([0, 1, 1, 2]), "u": floats(5, NAN, 7, INF)}, {}, floats(NAN, NAN, INF),
    ),
    "sum": ("y = ReduceSum <keepdims = 0> (x, one)", {"x": WIDE}, ONE, WIDE.sum(1)),
    "sum_wraps": ("y = ReduceSum <keepdims = 0> (x)", {"x": np.int32([2**31 - 1, 2])}, {}, np.int32(1 - 2**31)),
    "product": ("y = ReduceProd <keepdims = 0> (x)", {"x": np.int64([3**20, 3**19])}, {}, np.int64(3**39)),
    "mean": ("y = ReduceMean <keepdims = 0> (x)", {"x": np.int64([BIG, 5])}, {}, np.int64(2**61 + 3)),
    "l1": ("y = ReduceL1 <keepdims = 0> (x)", {"x": np.int64([-BIG, 2])}, {}, np.int64(BIG + 2)),
    "squares": ("y = ReduceSumSquare <keepdims = 0> (x)", {"x": np.int64([3**19, 2])}, {}, np.int64(3**38 + 4)),
    "einsum": ('y = Einsum <equation = "ij,k->ik"> (x, one)', {"x": WIDE}, ONE, WIDE.sum(1, keepdims=True)),
    "power": (
        "y = Pow(x, p)", {"x": np.int64([3, 2, -1, 1]), "p": np.int64([39, -1, -3, 0])}, {},
        np.int64([3**39, 0, -1, 1]),
    ),
    "fixed_power": ("y = Pow(x, p)", {"x": np.int64([7])}, {"p": np.float32(21)}, np.int64([7**21])),
    "vector": ("t = Transpose(a) y = MatMul(t, v)", {"a": MATRIX, "v": MATRIX[1]}, {}, MATRIX.T @ MATRIX[1]),
    "vector_first": ("t = Transpose(a) y = MatMul(v, t)", {"a": MATRIX, "v": MATRIX[1]}, {}, MATRIX[1] @ MATRIX.T),
    "halves": (
        "t = Transpose <perm = [1, 0, 2]> (x) y = MatMul(t, w)", {"x": np.ones((2, 1, 3), "e")},
        {"w": np.ones((3, 1), "e")}, np.full((1, 2, 1), 3, "e"),
    ),
    "sigmoid": ("s = Sigmoid(x) t = Transpose(s) y = Log(t)", {"x": TAIL}, {}, -np.logaddexp(0, -TAIL)),
    "sigmoid_in_a_branch": (
        """s = If(c) <then_branch = a () => (p) { p = Sigmoid(x) }, else_branch = b () => (q) { q = Abs(x) }>
        y = Log(s)""", {"x": TAIL, "c": np.array(True)}, {}, -np.logaddexp(0, -TAIL),
    ),
    "tanh": (
        "t = Tanh(x) a = Acos(t) y = IsNaN(a)", {"x": np.linspace(8, 10, 256, dtype="f")}, {}, np.zeros(256, bool),
    ),
    "zero": (
        "w = Where(c, x, x) y = Reciprocal(w)", {"c": np.array([True, True, False]), "x": floats(-0.0, 0, -0.0)}, {},
        floats(-INF, INF, -INF),
    ),
    "empty": ("y = ReduceSum <keepdims = 0> (x, last)", {"x": np.zeros((2, 0), "f")}, {"last": [-1]}, floats(0, 0)),
    "strings": (
        "t = Concat <axis = 0> (x, x) y = Gather(t, one)", {"x": np.array([["a", "b"]], object)}, ONE,
        np.array([["a", "b"]], object),
    ),
    "ceil_mode": (
        "p = MaxPool <kernel_shape = [2], strides = [2], pads = [1, 1], ceil_mode = 1> (x) y = Shape(p)",
        {}, {"x": np.ones((1, 1, 5), "f")}, np.int64([1, 1, 3]),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_results_are_right(name, tmp_path):
    body, feeds, weights, expected = CASES[name]
    for got in results(model_of(body, feeds, **weights), feeds, tmp_path):
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(got, expected, rtol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_a_repair_is_made_once(name, tmp_path):
    body, feeds, weights, _ = CASES[name]
    first = written(model_of(body, feeds, **weights), tmp_path)
    assert ops(written(first, tmp_path, opset=22)) == ops(first)


@pytest.mark.parametrize(
    "body",
    [
        "s = Sigmoid(x) m = MatMul(s, x) y = Log(m)",
        "s = Sigmoid(x) m = Mul(x, s) y = Sqrt(m)",
        "c = Less(x, x) w = Where(c, x, x) y = Softmax(w)",
        "s = Shape(x) y = ReduceProd(s)",
        "c = Less(x, x) i = Cast <to = 7> (c) y = ReduceSum(i)",
    ],
)
def test_what_cannot_go_wrong_stays_fast(body, tmp_path):
    proto = model_of(body, {"x": MATRIX})
    assert ops(written(proto, tmp_path)) == ops(proto)


def test_a_plain_copy_stays_a_copy(tmp_path):
    body, feeds, weights, _ = CASES["max"]
    proto = model_of(body, feeds, **weights)
    assert ops(written(proto, tmp_path, opset=None)) == ["ReduceMax"]


@pytest.mark.parametrize("spoiled", ["x", "h"])
@pytest.mark.parametrize("op_type", ["LSTM", "GRU"])
def test_recurrent_ops_pass_nan_on(op_type, spoiled, rng, tmp_path):
    gates = {"LSTM": 8, "GRU": 6}[op_type]
    weights = {"w": rng.random((2, gates, 3), "f"), "r": rng.random((2, gates, 2), "f")}
    feeds = {"x": rng.random((4, 3, 3), "f"), "h": rng.random((2, 3, 2), "f")}
    feeds[spoiled][1, 2, 0] = NAN
    body = f"""steps, last = {op_type} <hidden_size = 2, direction = "bidirectional"> (x, w, r, "", "", h)
        row = Unsqueeze(last, front) y = Concat <axis = 0> (steps, row)"""
    proto = model_of(body, feeds, front=[0], **weights)
    both_ways = []
    for direction, order in enumerate([slice(None), slice(None, None, -1)]):
        one = slice(direction, direction + 1)
        given = {"x": feeds["x"][order], "h": feeds["h"][one], "w": weights["w"][one], "r": weights["r"][one], "": None}
        node = onnx.helper.make_node(op_type, ["x", "w", "r", "", "", "h"], ["y"], hidden_size=2)
        (steps,) = ReferenceEvaluator(node).run(None, given)
        both_ways.append(np.concatenate([steps[order], steps[-1:]]))
    for got in results(proto, feeds, tmp_path):
        np.testing.assert_allclose(got, np.concatenate(both_ways, 1), atol=1e-5)


@pytest.mark.parametrize("op_type", ["LSTM", "GRU"])
def test_infinities_give_nan_where_they_cancel_in_a_gate(op_type, rng, tmp_path):
    gates = {"LSTM": 4, "GRU": 3}[op_type] * 6
    weights = {"w": rng.standard_normal((1, gates, 3), "f"), "r": rng.standard_normal((1, gates, 6), "f")}
    feeds = {"x": rng.random((3, 4, 3), "f")}
    feeds["x"][1, :3] = [[INF, INF, 1], [INF, 1, -INF], [INF, 1, 1]]
    proto = model_of(f"steps, y = {op_type} <hidden_size = 6> (x, w, r)", feeds, **weights)
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(proto).run(None, feeds)
    assert np.isnan(expected[0]).all(1).tolist() == [True, True, False, False]
    for got in results(proto, feeds, tmp_path):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_nan_beyond_a_sequences_length_does_no_harm(rng, tmp_path):
    feeds = {"x": rng.random((3, 2, 1), "f"), "n": np.int32([2, 3])}
    weights = {"w": rng.random((1, 4, 1), "f"), "r": rng.random((1, 4, 1), "f")}
    proto = model_of('y = LSTM <hidden_size = 1> (x, w, r, "", n)', feeds, **weights)
    expected = stock(proto, feeds)["y"]
    feeds["x"][2] = NAN
    expected[2, 0, 1] = NAN
    for got in results(proto, feeds, tmp_path):
        np.testing.assert_array_equal(got, expected)


PRODUCTS = {
    "stored": "y = MatMulInteger(x, w)",
    "fed": "y = MatMulInteger(x, fed)",
    "qdq": """a = DequantizeLinear(x, unit, low) b = DequantizeLinear(w, unit)
        p = MatMul(a, b) y = Cast <to = 6> (p)""",
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_int8_products_cannot_saturate(name, rng, tmp_path, monkeypatch):
    """Only processors without VNNI show the fault, so this also checks that no operand is signed."""
    monkeypatch.setattr(backend, "saturates", lambda: True)
    w = rng.integers(65, 128, (64, 16), np.int8)
    feeds = {"x": rng.integers(128, 256, (2, 64), np.uint8), "fed": w}
    proto = model_of(PRODUCTS[name], feeds, w=w, unit=np.float32(1), low=np.uint8(0))
    for got in results(proto, feeds, tmp_path):
        np.testing.assert_array_equal(got, feeds["x"].astype(np.int32) @ w, strict=True)
    graph = gp.load(tmp_path / "m.onnx")
    readers = [node for node in graph.nodes() if node.op_type in ("MatMulInteger", "DequantizeLinear")]
    assert not any(value.dtype == onnx.TensorProto.INT8 for node in readers for value in node.inputs if value)


def test_weights_of_seven_bits_stay_signed(rng, tmp_path):
    proto = model_of(PRODUCTS["stored"], {"x": np.zeros((2, 8), np.uint8)}, w=rng.integers(-64, 65, (8, 4), np.int8))
    assert written(proto, tmp_path).graph.initializer == proto.graph.initializer


def test_float_weights_between_quantized_tensors_are_not_rounded(rng, tmp_path):
    body = "a = DequantizeLinear(x, one, zero) c = Conv(a, w) y = QuantizeLinear(c, one, zero)"
    feeds = {"x": np.uint8([0, 250]).reshape(1, 2, 1, 1)}
    proto = model_of(body, feeds, w=floats(100, 0.2).reshape(1, 2, 1, 1), one=np.float32(1), zero=np.uint8(0))
    for got in results(proto, feeds, tmp_path):
        assert got.item() == 50


def test_dropout_in_training_drops(tmp_path):
    feeds = {"x": np.ones(200, "f")}
    proto = model_of("d = Dropout(x, half, training) y = Abs(d)", feeds, half=np.float32(0.5), training=True)
    for got in results(proto, feeds, tmp_path):
        assert set(got) == {0, 2}


def test_a_dense_layer_on_int8_of_fixed_sizes_loads(tmp_path):
    body = "a = DequantizeLinear(x, half, zero) product = MatMul(a, w) y = Add(product, b)"
    weights = {"half": np.float32(0.5), "zero": np.int8(3), "w": np.ones((4, 3), "f"), "b": np.ones(3, "f")}
    gp.save(gp.load(model(f"g (int8[1, 2, 4] x) => (float[1, 2, 3] y) {{ {body} }}", **weights)), tmp_path / "m.onnx")
    x = np.arange(8, dtype=np.int8).reshape(1, 2, 4)
    np.testing.assert_array_equal(stock(tmp_path / "m.onnx", {"x": x})["y"], (x - 3) / 2 @ weights["w"] + 1)
