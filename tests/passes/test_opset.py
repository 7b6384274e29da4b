"""Each case uses what a later opset brought. onnxruntime at that opset is the oracle."""

import numpy as np
import onnx.parser
import pytest

import graphport as gp
from graphport.ir import cond, constant, op, vector
from graphport.passes.opset import set_opset
from tests.passes.helper import SIZES, build, check, feeds_for, random, w


def integers(x, dtype="int32"):
    return (x * 1e9).astype("int64").astype(dtype)


def unknown(x, *numbers):
    """Numbers that no pass can know."""
    return vector(numbers) + (x.sum() > np.inf).astype("int64")


def scatter(x, reduction):
    return op.ScatterND(x, [[1], [0], [1]], x[[0, 1, 1]] + 1, reduction=reduction)


CASES = {
    "reshape": lambda x: x.reshape(x.dim(1), x.dim(0), 2, x.dim(2), 2),
    "shape": lambda x: op.Tanh(x).dims(1, -1),
    "trilu": lambda x: [op.Trilu(x, 1), op.Trilu(x, upper=0)],
    "hard swish": op.HardSwish,
    "cumprod": lambda x: [op.CumProd(x, 1), op.CumProd(x, -1, exclusive=1, reverse=1), op.CumProd(x[:0], 0)],
    "mish": op.Mish,
    "gelu": lambda x: [op.Gelu(x), op.Gelu(x, approximate="tanh")],
    "layer norm": lambda x: op.LayerNormalization(x + 100, w(4), w(4), outputs=3),
    "group norm": lambda x: op.GroupNormalization(x.swapaxes(1, 3), w(4), w(4), num_groups=2),
    "bits": lambda x: [(a := integers(x)) & (b := integers(x * x)), a | b, a ^ b, ~a],
    "wide bits": lambda x: (a := integers(x, "int64") * 2**31) ^ (a * 12345),
    "small bits": lambda x: ~(integers(x, "uint8") & 0x5A),
    "scatter": lambda x: [scatter(x, reduction) for reduction in ("add", "mul", "max", "min")],
    "scatter elements": lambda x: op.ScatterElements(x, (x > 0).astype("int64"), x, axis=2, reduction="add"),
    "reduce": lambda x: [x.mean([1, -1]), x.max(), op.ReduceL1(x, noop_with_empty_axes=1), (x > 0).max(1)],
    "variable axes": lambda x: x.max(unknown(x, -1, 1), keepdims=True),
    "split": lambda x: op.Split(x, axis=2, num_outputs=3, outputs=3),
    "pad": lambda x: [op.Pad(x, [1, 2], 5.0, [1]), op.Pad(x, [0, 2, -1, 0, 0, 1, 3, 0], mode="wrap")],
    "resize": lambda x: [op.Resize(x, None, None, [3, 9], axes=[3, 2]), op.Resize(x, None, [2.0], axes=[2])],
    "pools": lambda x: op.AveragePool(x, kernel_shape=[2, 2], dilations=[2, 1]),
    "dft": lambda x: [op.DFT(x[..., :1], onesided=1), op.DFT(x[..., :2], 4, 1, inverse=1)],
    "in a branch": lambda x: cond(x.sum() > 0, lambda: [x.mean(1)], lambda: [op.Gelu(x).min(1)]),
    "swish": op.Swish,
}


@pytest.mark.parametrize("opset", [13, 17, 19, 28])
@pytest.mark.parametrize("name", CASES)
def test_every_opset_computes_the_same(name, opset):
    graph = check(lambda graph: set_opset(graph, opset), build(CASES[name], ("n", "h", "w", 4)), tolerance=2e-4)
    assert graph.opset == opset


def test_a_size_of_zero_stays_zero():
    graph = build(CASES["reshape"], ("n", "h", "w", 4))
    check(lambda graph: set_opset(graph, 13), graph, [feeds_for(graph, SIZES | {name: 0}) for name in "nhw"])


def test_one_error_names_everything_in_the_way(tmp_path):
    def model(x):
        resized = op.Resize(x, None, None, [1, 1, 2, 2], mode="linear", antialias=1)
        return resized, op.GridSample(x, constant(random(1, 2, 2, 2)))

    with pytest.raises(gp.Unsupported, match="opset 15 has no Resize with antialias=1") as caught:
        gp.save(build(model, (1, 1, 4, 4)), tmp_path / "old.onnx", opset=15)
    assert [problem.op for problem in caught.value.problems] == ["Resize", "GridSample"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("opset", [12, 29])
def test_an_opset_out_of_range(opset, tmp_path):
    with pytest.raises(gp.InvalidInput, match=f"from 13 to 28, not {opset}"):
        gp.save(build(op.Relu, (1,)), tmp_path / "model.onnx", opset=opset)


def test_an_old_opset_gets_an_old_ir_version(tmp_path):
    gp.save(build(op.Relu, (1,)), tmp_path / "model.onnx", opset=13)
    assert onnx.load(tmp_path / "model.onnx").ir_version == 7


def test_a_file_newer_than_onnxruntime_comes_down(tmp_path):
    text = """<ir_version: 14, opset_import: ["": 29]>
    g (float[3] x) => (float[1] y) <int32[1, 1] i = {2}> { logs = Log1p(x) y = GatherND(logs, i) }"""
    gp.save(gp.load(onnx.parser.parse_model(text)), tmp_path / "model.onnx")
    graph, x = gp.load(tmp_path / "model.onnx"), np.array([1, 2, 1e-10], "float32")
    assert graph.opset == 28
    np.testing.assert_allclose(gp.Session(graph).run({"x": x})["y"], np.log1p(x[2:]), rtol=1e-6)
