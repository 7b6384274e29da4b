"""What onnxruntime lacks or gets wrong still exports, and gives the right result there."""

import math

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import graphport as gp
from graphport.ir import GraphBuilder, loop, op
from tests.models import model, stock


def exported(tmp_path, function, *arrays, dynamic=False):
    with GraphBuilder() as b:
        inputs = [b.input(f"x{i}", a.dtype, [None] * a.ndim if dynamic else a.shape) for i, a in enumerate(arrays)]
        gp.save(b.build({"y": function(*inputs)}), tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    return stock(tmp_path / "m.onnx", {f"x{i}": a for i, a in enumerate(arrays)})["y"]


FUNCTIONS = {
    "Acos": np.arccos, "Acosh": np.arccosh, "Asin": np.arcsin, "Asinh": np.arcsinh, "Atan": np.arctan,
    "Atanh": np.arctanh, "Cosh": np.cosh, "Sinh": np.sinh, "Erf": np.vectorize(math.erf),
    "Softplus": lambda x: np.logaddexp(x, 0),
}  # fmt: skip


@pytest.mark.parametrize("op_type", FUNCTIONS)
def test_float64_functions_keep_their_precision(op_type, rng, tmp_path):
    x = np.append(rng.normal(size=(300, 1)) * [1e-200, 1e-9, 0.1, 1, 5, 1e20], [0, 1, -1, 710, np.inf, -np.inf, np.nan])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(exported(tmp_path, getattr(op, op_type), x), FUNCTIONS[op_type](x), rtol=1e-14)


WIDENED = {
    "max": (op.Max, np.maximum),
    "where": (lambda a, b: op.Where(a < b, a, b), np.minimum),
    "argmax": (lambda a, b: op.ArgMax(a, keepdims=0), lambda a, b: a.argmax(0)),
    "reduce_min": (lambda a, b: a.min(0), lambda a, b: a.min(0)),
    "cumsum": (lambda a, b: op.CumSum(a, 0), lambda a, b: a.cumsum(0, a.dtype)),
    "sum": (lambda a, b: a.sum(0), lambda a, b: a.sum(0, a.dtype)),
    "product": (lambda a, b: (a | 1).prod(0), lambda a, b: (a | 1).prod(0, a.dtype)),
    "matmul": (op.MatMul, np.matmul),
    "pad": (lambda a, b: op.Pad(a, [1, 1, 1, 1]), lambda a, b: np.pad(a, 1)),
    "neg": (lambda a, b: -a, lambda a, b: -a),
}


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "uint32", "uint64"])
@pytest.mark.parametrize("name", WIDENED)
def test_integers_widen_exactly_over_their_whole_range(name, dtype, rng, tmp_path):
    a, b = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (2, 6, 6), dtype, endpoint=True)
    ours, numpys = WIDENED[name]
    np.testing.assert_array_equal(exported(tmp_path, ours, a, b), numpys(a, b), strict=True)


WINDOWS = [
    ("Conv", [(2, 4, 7, 6), (6, 2, 3, 2), (6,)], {"group": 2, "strides": [2, 1], "pads": [1, 0, 2, 1]}),
    ("Conv", [(1, 2, 9), (3, 2, 3)], {"dilations": [2], "auto_pad": "SAME_LOWER"}),
    ("ConvTranspose", [(2, 3, 4, 3), (3, 2, 3, 2), (2,)], {"strides": [2, 3], "pads": [1, 0, 0, 1]}),
    ("ConvTranspose", [(1, 2, 4), (2, 3, 3)], {"strides": [2], "output_padding": [1], "dilations": [2]}),
    ("ConvTranspose", [(1, 2, 4), (2, 3, 3)], {"strides": [2], "auto_pad": "SAME_UPPER"}),
    ("AveragePool", [(2, 2, 7, 6)], {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1]}),
    ("AveragePool", [(1, 2, 8)], {"kernel_shape": [3], "strides": [2], "ceil_mode": 1}),
    ("LpPool", [(1, 2, 6, 5)], {"kernel_shape": [2, 2], "p": 3}),
    ("InstanceNormalization", [(2, 3, 4, 5), (3,), (3,)], {}),
    ("GlobalAveragePool", [(2, 3, 4, 5)], {}),
]  # fmt: skip


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("op_type", "shapes", "attributes"), WINDOWS)
def test_float64_windows_match_onnxs_reference(op_type, shapes, attributes, dynamic, rng, tmp_path):
    arrays = {f"x{i}": rng.normal(size=shape) for i, shape in enumerate(shapes)}
    (expected,) = ReferenceEvaluator(onnx.helper.make_node(op_type, arrays, ["y"], **attributes)).run(None, arrays)
    got = exported(tmp_path, lambda *xs: getattr(op, op_type)(*xs, **attributes), *arrays.values(), dynamic=dynamic)
    np.testing.assert_allclose(got, expected, rtol=1e-10, atol=1e-12, strict=True)


@pytest.mark.parametrize(
    ("node", "x", "expected"),
    [
        ("LRN <size=3, alpha=3.0, beta=0.5> (x)", [[[[1e4]], *[[[1]]] * 4]], [1, 1e-4, 0.5, 0.5, 3**-0.5]),
        ("LRN <size=2, alpha=2.0, beta=1.0> (x)", [[[[1]], [[2]]]], [1 / 6, 2 / 5]),
        ('Conv <auto_pad="SAME_UPPER", strides=[4]> (x, w)', [[list(range(8))]], [0, 4]),
        ('MaxPool <auto_pad="SAME_UPPER", kernel_shape=[2], dilations=[2]> (x)', [[[1, 5, 2, 4]]], [5, 2, 5, 2]),
    ],
)  # fmt: skip
def test_a_session_is_right_where_onnxruntime_is_wrong(node, x, expected):
    x = np.float32(x)
    shape = ",".join("?" * x.ndim)
    proto = model(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = {node} }}", w=np.ones((1, 1, 1), "f"))
    np.testing.assert_allclose(gp.Session(gp.load(proto)).run({"x": x})["y"].ravel(), expected, rtol=1e-5)


def test_ceil_mode_counts_only_the_stated_padding(tmp_path):
    attributes = {"kernel_shape": [3], "strides": [2], "pads": [1, 1], "ceil_mode": 1, "count_include_pad": 1}
    got = exported(tmp_path, lambda x: op.AveragePool(x, **attributes), np.arange(8.0).reshape(1, 1, 8))
    np.testing.assert_allclose(got.ravel(), [1 / 3, 2, 4, 6, 7 / 2])


def test_batch_norm_in_training_leaves_the_callers_statistics_alone(rng):
    proto = model("""g (float[4, 3, 2] x, float[3] m, float[3] v) => (float[4, 3, 2] y, float[3] m1, float[3] v1) {
        y, m1, v1 = BatchNormalization <training_mode = 1> (x, m, v, m, v) }""")
    feeds = {"x": rng.random((4, 3, 2), "f"), "m": rng.random(3, "f"), "v": rng.random(3, "f")}
    got = gp.Session(gp.load(proto)).run(feeds)
    for result, expected in zip(got.values(), ReferenceEvaluator(proto).run(None, feeds), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-6)


def test_a_node_without_a_name_is_called_after_its_output():
    proto = model("g (double[1, 1, 1] x) => (double[1, 1, 1, 1] states) { states = RNN <hidden_size = 1> (x, x, x) }")
    assert [(problem.op, problem.node) for problem in gp.validate(proto, "onnx").problems] == [("RNN", "states")]


def test_what_cannot_be_rewritten_runs_but_is_not_exported(rng, tmp_path):
    arrays = {"x": rng.normal(size=(3, 2, 4)), "w": rng.normal(size=(1, 5, 4)), "r": rng.normal(size=(1, 5, 5))}
    with GraphBuilder() as b:
        x, w, r = (b.input(name, "float64", array.shape) for name, array in arrays.items())
        _, last = op.RNN(x, w, r, hidden_size=5, outputs=2)
        (twice,) = loop(
            lambda i, total: (None, [total + op.RNN(x, w, r, hidden_size=5, outputs=2)[1]], []), [last], trips=1
        )
    graph, h = b.build({"y": twice}), np.zeros((2, 5))
    for row in arrays["x"]:
        h = np.tanh(row @ arrays["w"][0].T + h @ arrays["r"][0].T)
    np.testing.assert_allclose(gp.Session(graph).run(arrays)["y"], 2 * h[None], rtol=1e-12)
    with pytest.raises(gp.Unsupported, match=r"no RNN for float64.*--float32"):
        gp.save(graph, tmp_path / "m.onnx")


def test_an_stft_of_a_signal_without_its_last_axis(rng, tmp_path):
    """As PyTorch exports it, in Kokoro for one."""
    text = """g (float[2, n] x) => (float[2, frames, 3, 2] y) {
        step = Constant<value_int = 4>() y = STFT(x, step, window) }"""
    graph, x = gp.load(model(text, 17, window=np.ones(4, "f"))), rng.normal(size=(2, 12)).astype("f")
    gp.save(gp.grad(graph, wrt=["x"]), tmp_path / "m.onnx", lower=True)
    gp.save(graph, tmp_path / "plain.onnx", opset=21)
    results, spectra = stock(tmp_path / "m.onnx", {"x": x}), np.fft.rfft(x.reshape(2, 3, 4))
    for y in (results["y"], stock(tmp_path / "plain.onnx", {"x": x})["y"]):
        np.testing.assert_allclose(y, np.stack([spectra.real, spectra.imag], -1), atol=1e-5)
    slopes = np.fft.rfft(np.eye(4)).sum(-1)
    np.testing.assert_allclose(results["x_grad"], np.tile(slopes.real + slopes.imag, (2, 3)), atol=1e-5)


def test_a_random_op_beside_one_of_a_later_opset(tmp_path):
    """CumProd came with opset 26, and onnxruntime's random ops end at 21."""

    def noisy(x):
        return op.CumProd(x, 0) + op.RandomUniformLike(x, high=1e-3)

    x = np.float32([2, 3, 4])
    np.testing.assert_allclose(exported(tmp_path, noisy, x), [2, 6, 24], atol=1e-3)
    with GraphBuilder() as b:
        graph = b.build({"y": noisy(b.input("x", "float32", [None]))})
    np.testing.assert_allclose(gp.Session(graph).run({"x": x})["y"], [2, 6, 24], atol=1e-3)
    with pytest.raises(gp.Unsupported, match="no RandomUniformLike after opset 21"):
        gp.save(graph, tmp_path / "late.onnx", opset=26)


@pytest.mark.parametrize("opset", [20, 21])
def test_a_transposed_int8_embedding(opset, rng, tmp_path):
    text = """g (int64[n] i) => (float[4, n] y) {
        rows = Gather(table, i) real = DequantizeLinear(rows, scale, zero) t = Transpose(real) y = Abs(t) }"""
    table, feeds = rng.integers(-128, 128, (5, 4), "int8"), {"i": np.array([3, 0])}
    graph = gp.load(model(text, opset, table=table, scale=np.float32(0.1), zero=np.int8(-7)))
    gp.save(graph, tmp_path / "m.onnx", opset=22)
    for results in (gp.Session(graph).run(feeds), stock(tmp_path / "m.onnx", feeds)):
        np.testing.assert_array_equal(results["y"], np.abs((table[[3, 0]].T + np.float32(7)) * np.float32(0.1)))
