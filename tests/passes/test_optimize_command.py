"""`gp.optimize` and `convert --optimize`, on what exporters leave in ONNX files."""

import numpy as np
import onnx
import pytest

import graphport as gp
from tests.models import model, saved, stock

X = {"x": np.linspace(-1, 1, 48, dtype="f").reshape(2, 4, 6)}
CONSTANTS = {"zero": [0], "one": [1], "two": [2], "three": [3], "first": 0, "rest": [24], "yes": True}
CONSTANTS |= {"open": [-1], "grid": np.ones((4, 6), "f"), "half": np.float32(0.5)}

CASES = {
    "branch": (
        "y = If(yes) <then_branch = a () => (p) { p = Abs(x) }, else_branch = b () => (q) { q = Neg(x) }>", 17, ["Abs"],
    ),
    "dropout": ("d = Dropout(x) y = Abs(d)", 17, ["Abs"]),
    "old softmax": ("a = Abs(x) y = Softmax <axis = 2> (a)", 11, ["Abs", "Softmax"]),
    "slices": ("s = Slice(x, one, three, one) y = Slice(s, zero, two, two)", 17, ["Slice"]),
    "slices of one axis": ("s = Slice(x, one, three, one) y = Slice(s, one, two, one)", 17, ["Slice", "Slice"]),
    "expand": (
        "s = Shape(x) e = Equal(s, open) w = Where(e, one, s) y = Expand(x, w)", 17, ["Identity"],
    ),
    "mask": ("t = Trilu(grid) c = Clip(t, half) y = Add(x, c)", 17, ["Add"]),
    "shape arithmetic": (
        "s = Shape(x) n = Gather(s, first) u = Unsqueeze(n, zero) t = Concat <axis = 0> (u, rest) y = Reshape(x, t)",
        17, ["Reshape"],
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_what_is_needless_goes(name, run):
    body, opset, expected = CASES[name]
    proto = model(f"g (float[n, 4, 6] x) => (y) {{ {body} }}", opset, **CONSTANTS)
    run("convert", saved(proto, "in.onnx"), "out.onnx", "--optimize")
    assert [node.op_type for node in onnx.load("out.onnx").graph.node] == expected
    np.testing.assert_allclose(stock("out.onnx", X)["y"], stock(proto, X)["y"], rtol=1e-6, strict=True)


def test_the_given_graph_is_left_alone():
    graph = gp.load(model("g (float[2] x) => (float[2] y) { a = Neg(x) b = Neg(a) y = Abs(b) }"))
    assert len(gp.optimize(graph).model.graph) == 1
    assert len(graph.model.graph) == 3
