"""`grad` itself: names, defaults, refusals, higher orders and what ends up in the graph."""

from collections import Counter

import numpy as np
import pytest

import graphport as gp
from graphport.autodiff import differentiable_ops
from graphport.ir import cond, loop, op
from graphport.schemas import nd4j
from tests.autodiff.helper import build, check_differences, of_vector
from tests.autodiff.rows import ROWS
from tests.models import model, perceptron

X = np.float32([0.5, -1, 2])


def ops(graph):
    return Counter(node.op_type for node in graph.nodes())


def test_defaults_are_the_only_output_and_the_weights(rng):
    graph, x = gp.load(perceptron(4, 1)), rng.normal(size=(3, 4)).astype("f")
    found = gp.Session(gp.grad(graph)).run({"x": x})
    assert list(found) == ["y", "w0_grad", "b0_grad"]
    np.testing.assert_allclose(found["w0_grad"], x.T @ (1 - found["y"] ** 2), rtol=1e-5)
    assert [port.name for port in graph.outputs] == ["y"]


def test_inner_tensors_on_both_sides():
    graph = gp.load(model("g (float[3] x) => (float[3] y) { a = Sin(x) b = Mul(a, a) y = Exp(b) }"))
    found = gp.Session(gp.grad(graph, of="b", wrt=["a", "x", "y", "b"])).run({"x": X})
    expected = {"a_grad": 2 * np.sin(X), "x_grad": np.sin(2 * X), "y_grad": 0 * X, "b_grad": X**0}
    for name, gradient in expected.items():
        np.testing.assert_allclose(found[name], gradient, rtol=1e-5)


def test_only_wanted_gradients_are_built():
    graph = gp.load(perceptron(4, 3))
    assert ops(gp.grad(graph, wrt="x"))["Gemm"] == 0
    assert ops(gp.grad(graph, wrt="w2"))["MatMul"] == 3


@pytest.mark.parametrize("seed", [False, True])
def test_the_backward_graph_starts_at_gradientbackwards(seed, tmp_path):
    backward = gp.grad(of_vector(op.Sin), wrt="x", seed=seed)
    assert [port.name for port in backward.inputs] == ["x", "y_grad"][: 1 + seed]
    with pytest.raises(gp.NoOpNameFound, match="gradientbackwards"):
        gp.save(backward, tmp_path / "backward.onnx")


@pytest.mark.parametrize(
    ("forward", "backprop"),
    [
        ("LRN", "lrn_bp"),
        ("Conv", "conv3dnew_bp"),
        ("squaredsubtract", "squaredsubtract_bp"),
        ("cube", "cubederivative"),
    ],
)
def test_backprop_ops_are_used_and_have_no_derivative(forward, backprop, rng):
    graph, _, varied = build([case for case in ROWS if case.op_type == forward][-1], rng, dynamic=True)
    with pytest.raises(gp.NotDifferentiable, match="lower the graph first") as caught:
        gp.grad(gp.grad(graph, wrt=varied), of="x0_grad", wrt="x0")
    assert backprop in caught.value.ops


def test_a_second_derivative_takes_the_name_of_the_first():
    first = gp.lower(gp.grad(of_vector(nd4j.cube), wrt="x"))
    found = gp.Session(gp.grad(first, of="x_grad", wrt="x")).run({"x": X})
    assert list(found) == ["y", "x_grad_1", "x_grad"]
    np.testing.assert_allclose([found["x_grad_1"], found["x_grad"]], [3 * X**2, 6 * X])


def test_ops_without_a_rule_are_listed_at_once():
    text = """g (float[3] x, bool c) => (float[3] y) {
        [first] a = ai.onnx.ml.Binarizer(x) [second] b = ai.onnx.ml.Binarizer(a) [custom] d = com.microsoft.Inverse(b)
        [off_the_path] e = com.microsoft.Inverse(x) [flat] f = Greater(e, x) h = Where(f, d, x)
        y = If(c) <then_branch = t () => (float[3] p) { [inner] p = ai.onnx.ml.Normalizer(x) },
                   else_branch = e () => (float[3] q) { q = Neg(h) }>
    }"""
    with pytest.raises(gp.NotDifferentiable) as caught:
        gp.grad(gp.load(model(text, domains=["ai.onnx.ml", "com.microsoft"])), wrt="x")
    assert caught.value.ops == {"Binarizer": ["first", "second"], "Normalizer": ["inner"], "Inverse": ["custom"]}


def test_quantized_activations_are_refused():
    graph = of_vector(lambda x: op.DequantizeLinear(op.QuantizeLinear(x, 0.1)[::-1], np.float32(0.1)))
    with pytest.raises(gp.NotDifferentiable, match="QuantizeLinear"):
        gp.grad(graph, wrt="x")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"wrt": "x"}, "2 float outputs: 'y', 'z'"),
        ({"of": "y"}, "'y' depends on no trainable weights"),
        ({"of": "y", "wrt": []}, "wrt is empty"),
        ({"of": "y", "wrt": ["xx"]}, "no tensor called 'xx'"),
        ({"of": "y", "wrt": ["n"]}, "'n' is int64"),
        ({"of": "y", "wrt": [3]}, "by name, not as int"),
        ({"of": "y", "wrt": ["y"], "seed": True}, "cannot be called 'y_grad'"),
    ],
)
def test_bad_arguments(arguments, message):
    graph = gp.load(model("g (float[3] x) => (float[3] y, float[3] z, int64 n) { y = Sin(x) z = Cos(x) n = Size(x) }"))
    with pytest.raises(gp.InvalidInput, match=message):
        gp.grad(graph, **arguments)


def dropped(x):
    return op.Dropout(x, np.float32(0.25), np.True_)


@pytest.mark.parametrize(
    "function",
    [dropped, lambda x: loop(lambda i, y: (None, [dropped(y) * op.RandomUniformLike(y)], []), [x], trips=2)[0]],
)
def test_the_gradient_uses_the_random_numbers_of_the_forward_pass(function):
    found = gp.Session(gp.grad(of_vector(function), wrt="x")).run({"x": np.full(200, 2, "f")})
    assert 0 < np.count_nonzero(found["y"]) < 200
    np.testing.assert_allclose(found["x_grad"], found["y"] / 2, rtol=1e-6)


def test_a_random_branch_is_refused():
    graph = of_vector(lambda x: cond(x.sum() > 0, lambda: [dropped(x)], lambda: [x])[0])
    with pytest.raises(gp.Unsupported, match="random numbers"):
        gp.grad(graph, wrt="x")


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: op.Sqrt(op.Relu(x * 2 + 2 * (x < 1).astype("f") * -x)), [0, 0, 0.5]),
        (lambda x: op.Sqrt(op.Relu(x - 3).sum()), [0, 0, 0]),
        (lambda x: op.Sqrt(op.Clip(x, 0, 1) * 4), [2**0.5, 0, 0]),
        (lambda x: op.Where(x > 0, x * op.Log(x), 0), [np.log(0.5) + 1, 0, np.log(2) + 1]),
        (lambda x: op.ReduceL2(x * 0), [0, 0, 0]),
        (lambda x: op.Where(x > 9, op.Softmax(x - np.inf), x), [1, 1, 1]),
    ],
)
def test_no_nan_where_the_result_is_flat(function, expected):
    np.testing.assert_allclose(
        gp.Session(gp.grad(of_vector(function), wrt="x")).run({"x": X})["x_grad"], expected, 1e-6
    )


def test_unknown_ranks(rng):
    with gp.GraphBuilder() as builder:
        x, b = builder.input("x", "float64", None), builder.input("b", "float64", None)
        w = builder.weight("w", rng.normal(size=(3, 2)))
        graph = builder.build({"y": op.Gather(op.Softmax(op.Tanh(x * b) @ w), [1, 1]).mean(-1) ** 2.5})
    check_differences(graph, {"x": rng.normal(size=(2, 4, 3)), "b": rng.normal(size=(4, 1))}, ["x", "b"], rng)


def test_a_long_chain_needs_no_recursion():
    def chain(x):
        for _ in range(1500):
            x = -x
        return x

    np.testing.assert_array_equal(gp.Session(gp.grad(of_vector(chain), wrt="x")).run({"x": X})["x_grad"], 1)


def test_the_list_of_ops():
    listed = set(differentiable_ops())
    assert {"Conv", "LSTM", "Mish", "Floor", "cube"} <= listed
    assert not {"lrn_bp", "DynamicQuantizeLinear"} & listed


@pytest.mark.parametrize("seed", [[], ["--seed"]])
def test_the_sum_of_a_softmax_is_pointed_out(seed, run):
    gp.save(of_vector(op.Softmax), "m.onnx")
    assert ("gradients are zero" in run("grad", "m.onnx", "g.gport", "--wrt", "x", *seed).stderr) != bool(seed)
