import numpy as np
import onnx.parser
import pytest

import graphport as gp
from graphport.ir import channels_first, channels_last, cond, full, op
from graphport.passes.adapt import adapt
from graphport.passes.pipelines import optimize_for_inference
from tests.models import model
from tests.passes.helper import build, feeds_for, ops, random, run, w

FILE = """<ir_version: 7, opset_import: ["": 13], doc_string: "kept">
g (float[n, 3, 4, 2] a, float[2] b) => (float[n, 3, 4, 2] y, float[2] b) <float[1] k = {2}> {
    inner = Mul(a, k)
    y = Add(inner, b)
}"""


@pytest.fixture
def file():
    return gp.load(onnx.parser.parse_model(FILE))


def names(graph):
    return [port.name for port in graph.inputs], [port.name for port in graph.outputs]


@pytest.mark.parametrize(
    ("inputs", "outputs", "expected"),
    [
        (["p", "q"], ["r", "q"], (["p", "q"], ["r", "q"])),
        (["a=inner"], ["y=k"], (["inner", "b"], ["k", "b"])),
        (["b", "a"], ["b=c"], (["b", "a"], ["y", "c"])),
        (["b=c"], [], (["a", "c"], ["y", "b"])),
    ],
)
def test_renaming(file, inputs, outputs, expected):
    renamed = adapt(file, rename_inputs=inputs, rename_outputs=outputs)
    assert names(renamed) == expected and names(file) == (["a", "b"], ["y", "b"])
    assert (renamed.opset, renamed.model.doc_string, renamed.outputs[0].shape) == (13, "kept", ("n", 3, 4, 2))
    a, b = random(1, 3, 4, 2), random(2)
    y, same = run(renamed, dict(zip(expected[0], (a, b))))
    np.testing.assert_allclose(y, a * 2 + b)
    np.testing.assert_array_equal(same, b)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename_inputs": ["p"]}, "has 2 inputs"),
        ({"rename_inputs": ["p", "b=q"]}, "not both"),
        ({"rename_inputs": ["p", "p"]}, "would be called 'p'"),
        ({"rename_outputs": ["y=a"]}, "would be called 'a'"),
        ({"rename_inputs": ["a="]}, "cannot be empty"),
        ({"rename_inputs": ["a=p", "a=q"]}, "one new name"),
        ({"rename_outputs": ["inner=z"]}, "no output called 'inner'"),
        ({"inputs_as_nchw": ["y"]}, "no input called 'y'"),
        ({"inputs_as_nchw": ["b"]}, r"'b' is float32\[2\]"),
    ],
)
def test_refusals(file, options, message):
    with pytest.raises(gp.InvalidInput, match=message):
        adapt(file, **options)


def test_channels_first_leaves_no_transpose():
    graph = build(lambda x: op.Relu(channels_last(op.Conv(channels_first(x * 2), w(4, 3, 2, 2)))), ("n", 5, 6, 3))
    adapted = adapt(graph, ["x0"], ["y0"], ["image"], ["features"])
    optimize_for_inference(adapted)
    assert [str(port) for port in (*adapted.inputs, *adapted.outputs)] == [
        "image: float32[n, 3, 5, 6]",
        "features: float32[n, 4, 4, 5]",
    ]
    feeds = feeds_for(graph)
    (got,), (expected,) = run(adapted, {"image": np.moveaxis(feeds["x0"], -1, 1)}), run(graph, feeds)
    np.testing.assert_allclose(got, np.moveaxis(expected, -1, 1), atol=1e-5)
    assert "Transpose" not in ops(adapted)


@pytest.mark.parametrize("outputs", [[], ["y"]])
def test_channels_first_in_an_onnx_file(file, outputs):
    adapted, a, b = adapt(file, ["a"], outputs), random(2, 3, 4, 2), random(2)
    expected = np.moveaxis(a * 2 + b, -1, 1 if outputs else -1)
    np.testing.assert_allclose(run(adapted, {"a": np.moveaxis(a, -1, 1), "b": b})[0], expected)
    assert adapted.outputs[0].shape == ("n", *expected.shape[1:])


def test_float32_narrows_everything(tmp_path):
    def model(x):
        y = op.Conv(x, w(2, 2, 1, dtype="float64")) + full(x.dims(), 1, "float64") + x.dim(0).astype("float64")
        return cond(x.sum() > -1e300, lambda: [op.Min(y, np.finfo("float64").max) * 2], lambda: [y])

    graph = build(model, ("n", 2, 3), dtype="float64")
    narrow, feeds = adapt(graph, float32=True), feeds_for(graph)
    gp.save(narrow, tmp_path / "narrow.onnx")
    assert "double" not in onnx.printer.to_text(onnx.load(tmp_path / "narrow.onnx"))
    (got,) = run(narrow, {"x0": feeds["x0"].astype("float32")})
    np.testing.assert_allclose(got, gp.Session(graph).run(feeds)["y0"], rtol=1e-5)


def test_float32_leaves_a_file_without_float64_alone(file):
    assert adapt(file, float32=True).opset == 13


def test_one_name_stands_for_a_list():
    with gp.GraphBuilder() as b:
        graph = b.build({"y": -b.input("image", np.float32, [1, 4, 4, 3])})
    adapted = gp.adapt(graph, inputs_as_nchw="image", rename_outputs="out")
    assert (adapted.inputs[0].shape, adapted.outputs[0].name) == ((1, 3, 4, 4), "out")
    with pytest.raises(gp.InvalidInput, match="Expected a graph"):
        gp.adapt("model.onnx")


def test_channels_last_ports(rng):
    w = rng.normal(size=(4, 3, 1, 1)).astype("f")
    proto = model("g (float[n, 3, h, 5] x) => (float[n, 4, h, 5] y) { y = Conv(x, w) }", w=w)
    graph = adapt(gp.load(proto), inputs_as_nhwc=["x"], outputs_as_nhwc=["y"])
    assert [port.shape for port in graph.inputs + graph.outputs] == [("n", "h", 5, 3), ("n", "h", 5, 4)]
    x = rng.normal(size=(2, 6, 5, 3)).astype("f")
    np.testing.assert_allclose(gp.Session(graph).run({"x": x})["y"], x @ w[:, :, 0, 0].T, atol=1e-5)
    with pytest.raises(gp.InvalidInput, match="both"):
        adapt(graph, inputs_as_nchw=["x"], inputs_as_nhwc=["x"])
