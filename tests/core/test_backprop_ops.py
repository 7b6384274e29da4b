"""ND4J's ops as users meet them: their checks, known values, and having no name in any format."""

import numpy as np
import pytest

import graphport as gp
from graphport.ir import cond
from graphport.schemas.tensorflow import messages
from tests.models import model, stock

ones = np.ones
BACKPROP = ["conv3dnew_bp", "cubederivative", "gradientbackwards", "lrn_bp", "squaredsubtract_bp"]


def test_lrn_bp_is_the_true_gradient_and_not_libnd4js():
    x, g, attributes = np.array([[[[1.0, 2, 3]]]]), np.array([[[[1.0, 0, 0]]]]), {"depth": 1, "beta": 0.5}
    np.testing.assert_allclose(gp.ops.lrn(x, **attributes).ravel(), x.ravel() / np.sqrt([6, 15, 14]))
    np.testing.assert_allclose(gp.ops.lrn_bp(x, g, **attributes).ravel(), [5 / 6**1.5, -2 / 6**1.5, 0], atol=1e-15)


def test_squaredsubtract_bp_for_a_scalar_y_is_not_the_sum_of_x():
    dx, dy = gp.ops.squaredsubtract_bp(np.array([1.0, 5]), np.array(2.0), np.array([1.0, 10]))
    assert (dx.tolist(), dy.tolist()) == ([-2, 60], -58)


@pytest.mark.parametrize("size", [5, 1 << 21])
def test_cubederivative_in_place(size, rng):
    x = rng.normal(size=size).astype("f")
    expected = 3 * x.astype(float) ** 2
    assert gp.ops.cubederivative(x, out=x) is x
    np.testing.assert_allclose(x, expected, rtol=1e-6)


def test_gradientbackwards_is_a_seed_and_not_an_identity():
    np.testing.assert_array_equal(gp.ops.gradientbackwards(ones((2, 3)), 1.0), np.float32(1), strict=True)


VOLUME, KERNEL = ones((1, 4, 4, 4, 2)), ones((3, 3, 3, 2, 5))


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "message"),
    [
        ("squaredsubtract_bp", [ones(2), ones(2)], {}, "got 2 inputs"),
        ("squaredsubtract_bp", [ones(2)] * 4, {}, "got 4 inputs"),
        ("squaredsubtract_bp", [ones(2), ones(2, "f"), ones(2)], {}, "x is float64, y is float32"),
        ("squaredsubtract_bp", [ones(2), ones(3), ones(3)], {}, "do not broadcast"),
        ("squaredsubtract_bp", [ones((2, 1)), ones(3), ones(3)], {}, r"g must have the shape \[2, 3\]"),
        ("squaredsubtract_bp", [ones(2), None, ones(2)], {}, "y"),
        ("cubederivative", [ones(2, int)], {}, "floats, not int64"),
        ("cubederivative", [ones(2)], {"out": ones(3)}, "out must be"),
        ("lrn_bp", [ones((2, 3)), ones((2, 3))], {}, r"\[N, H, W, C\]"),
        ("lrn_bp", [ones((1, 1, 1, 3))] * 2, {"depth": -1}, "depth"),
        ("lrn_bp", [ones((1, 1, 1, 3))] * 2, {"data_format": "CHWN"}, "NHWC or NCHW"),
        ("lrn_bp", [ones((1, 1, 1, 3))] * 2, {"radius": 2}, "radius"),
        ("lrn", [], {}, "x"),
        ("conv3dnew_bp", [VOLUME, KERNEL, VOLUME], {}, r"\[1, 2, 2, 2, 5\], not"),
        ("conv3dnew_bp", [VOLUME, ones((3, 3, 3, 3, 5)), VOLUME], {}, "w must have the shape"),
        ("conv3dnew_bp", [VOLUME, KERNEL, ones(4), ones((1, 2, 2, 2, 5))], {}, "5 channels"),
        ("conv3dnew_bp", [VOLUME, KERNEL, VOLUME], {"strides": (0, 1, 1)}, "strides"),
        ("conv3dnew_bp", [VOLUME, KERNEL, VOLUME], {"padding": "CAUSAL"}, "padding"),
        ("conv3dnew", [VOLUME, KERNEL], {"dilations": (2, 2, 2)}, "does not fit"),
    ],
)
def test_wrong_arguments_are_named(name, inputs, attributes, message):
    with pytest.raises(gp.InvalidInput, match=message):
        getattr(gp.ops, name)(*inputs, **attributes)


@pytest.fixture
def backward():
    b = gp.GraphBuilder()
    x, volume = b.input("x", "float32", ["batch", 2, 2, 3]), b.input("volume", "float32", [1, 2, 2, 2, 1])
    (nested,) = cond(x.sum() > 0, lambda: [gp.ops.lrn_bp(x, x, depth=1)], lambda: [x])
    dx, _ = gp.ops.squaredsubtract_bp(gp.ops.cubederivative(x), gp.ops.cubederivative(nested), gp.ops.cube(x))
    _, dw = gp.ops.conv3dnew_bp(volume, ones((1, 1, 1, 1, 1), "f"), volume)
    return b.build({"dx": dx, "dw": dw * gp.ops.gradientbackwards(x)})


@pytest.mark.parametrize(("name", "format"), [("m.onnx", "onnx"), ("m.pb", "tensorflow"), ("m", "tensorflow")])
def test_export_lists_every_backprop_op_and_writes_nothing(name, format, backward, tmp_path):
    with pytest.raises(
        gp.NoOpNameFound, match=rf"No {format} op name found for conv3dnew_bp.*2 nodes.*--lower"
    ) as caught:
        gp.save(backward, tmp_path / name, "savedmodel" if name == "m" else None)
    assert (caught.value.format, list(caught.value.ops)) == (format, BACKPROP)
    assert not list(tmp_path.iterdir())


def test_lowering_and_gport_keep_the_function(backward, rng, tmp_path):
    feeds = {"x": rng.random((3, 2, 2, 3), "f"), "volume": rng.random((1, 2, 2, 2, 1), "f")}
    gp.save(backward, tmp_path / "m.gport")
    gp.save(gp.load(tmp_path / "m.gport"), tmp_path / "m.onnx", lower=True)
    x, nested = feeds["x"], gp.ops.lrn_bp(feeds["x"], feeds["x"], depth=1)
    for results in gp.Session(backward).run(feeds), stock(tmp_path / "m.onnx", feeds):
        np.testing.assert_allclose(results["dx"], 6 * (x**2 - nested**2) * x**3, atol=1e-5)
        np.testing.assert_allclose(results["dw"].item(), (feeds["volume"] ** 2).sum(), rtol=1e-5)
    assert {node.domain for node in gp.lower(backward).nodes()} == {""}


@pytest.mark.parametrize("domain", ["", "ai.graphport.", "com.microsoft."])
def test_import_from_onnx_finds_them_in_subgraphs_and_functions(domain):
    text = f"""
    g (float[1] x, bool c) => (float[1] y) {{
        [first] a = {domain}lrn_bp(x, x)
        y = If (c) <then_branch = t () => (p) {{ [second] p = {domain}lrn_bp(a, a) }},
                    else_branch = e () => (q) {{ q = local.f(a) }}>
    }}
    <domain: "local", opset_import: ["" : 21]> f (v) => (w) {{ [third] w = {domain}cubederivative(v) }}"""
    with pytest.raises(gp.NoOpNameFound) as caught:
        gp.load(model(text, domains=["local", "ai.graphport", "com.microsoft"]))
    assert (caught.value.format, caught.value.ops) == (
        "onnx",
        {"cubederivative": ["third"], "lrn_bp": ["first", "second"]},
    )


def test_import_from_tensorflow_finds_them(tmp_path):
    graph = messages.GraphDef()
    graph.node.add(name="x", op="Placeholder").attr["dtype"].type = 1
    for name, source in zip(BACKPROP, ["x", *BACKPROP]):
        graph.node.add(name=name, op=name, input=[source])
    (tmp_path / "m.pb").write_bytes(graph.SerializeToString())
    with pytest.raises(gp.NoOpNameFound) as caught:
        gp.load(tmp_path / "m.pb")
    assert (caught.value.format, list(caught.value.ops)) == ("tensorflow", BACKPROP)
