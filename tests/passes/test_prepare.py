"""What files say of themselves is not taken on trust."""

import numpy as np
import onnx
import pytest

import graphport as gp
from graphport.ir import op
from tests.models import model, stock
from tests.passes.helper import build


def rewritten(proto, tmp_path, **options):
    gp.save(gp.load(proto), tmp_path / "m.onnx", **options)
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    return onnx.load(tmp_path / "m.onnx")


def test_one_name_may_stand_for_two_sizes(tmp_path):
    proto = model("g (float[n] a, float[n] b) => (float[n] y) { y = Mul(a, b) }")
    feeds = {"a": np.float32([2]), "b": np.float32([1, 2, 3])}
    gradients = gp.grad(gp.load(proto), wrt=["a"])
    gp.save(gradients, tmp_path / "grad.gport")
    gp.save(gradients, tmp_path / "grad.onnx", lower=True)
    for graph in gradients, gp.load(tmp_path / "grad.gport"), gp.load(tmp_path / "grad.onnx"):
        assert [port.shape for port in graph.inputs] == [("n",), ("n",)]
        assert gp.Session(graph).run(feeds)["a_grad"].tolist() == [6]


def test_a_stale_inner_shape_is_not_folded():
    proto = model("g (float[n] x) => (int64[1] y) <float[1] inner> { inner = Relu(x) y = Shape(inner) }")
    assert gp.Session(gp.load(proto)).run({"x": np.ones(3, "f")})["y"].tolist() == [3]


def test_a_copy_corrects_a_declared_shape_that_is_wrong(tmp_path):
    proto = model("g (float[2, 3] x) => (float[2, 3] y) { y = Concat <axis = 1> (x, x) }", 17)
    copy = rewritten(proto, tmp_path)
    assert [node.op_type for node in copy.graph.node] == ["Concat"]
    assert copy.opset_import[0].version == 17
    assert gp.load(copy).outputs[0].shape == (2, 6)


@pytest.mark.parametrize(("given", "wanted", "lowest"), [(21, 21, 10), (23, 21, 10), (26, 22, 10), (17, 17, 8)])
def test_the_ir_version_is_the_lowest_that_holds_the_file(given, wanted, lowest, tmp_path):
    proto = model("g (float[2] x) => (float[2] y) { y = Relu(x) }", given)
    proto.ir_version = 13
    assert rewritten(proto, tmp_path, opset=wanted).ir_version == lowest


def test_a_cumulative_product_keeps_the_default_opset(tmp_path):
    gp.save(build(lambda x: op.CumProd(x, 0), ["n"]), tmp_path / "m.onnx")
    assert gp.load(tmp_path / "m.onnx").opset == 21
    assert stock(tmp_path / "m.onnx", {"x0": np.float32([2, 3, 4])})["y0"].tolist() == [2, 6, 24]


def test_layer_normalization_in_an_opset_that_lacks_it(tmp_path):
    text = "g (float[n, 2] x) => (float[n, 2] y) { y = LayerNormalization <epsilon = 0.0> (x, scale) }"
    written = rewritten(model(text, 14, scale=np.float32([1, 2])), tmp_path, opset=21)
    np.testing.assert_allclose(stock(written, {"x": np.float32([[1, 5]])})["y"], [[-1, 2]])


def test_an_old_file_whose_weight_is_no_input(tmp_path):
    proto = model("g (float[2, 3] x) => (float[3, 2] y) { y = Reshape(x, sizes) }", 5, sizes=np.int64([3, 2]))
    proto.ir_version = 3
    assert stock(rewritten(proto, tmp_path, opset=21), {"x": np.ones((2, 3), "f")})["y"].shape == (3, 2)
