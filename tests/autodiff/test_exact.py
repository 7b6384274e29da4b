"""Gradients that are easily wrong without any error: stops in files, products of zeros, and merged weights."""

import copy
import io
import warnings

import numpy as np
import onnx
import pytest

import graphport as gp
from graphport.ir import op
from graphport.schemas.nd4j import stop_gradient

X = np.float32([0.5, -1, 2])


def of_vector(function, size="n"):
    with gp.GraphBuilder() as builder:
        return builder.build({"y": function(builder.input("x", "float32", [size]))})


def slopes(graph, x, of=None):
    return gp.Session(gp.grad(graph, of=of, wrt="x")).run({"x": x})["x_grad"]


@pytest.mark.parametrize("options", [{}, {"opset": 15}, {"lower": True}])
@pytest.mark.parametrize("suffix", [".onnx", ".gport"])
def test_a_stopped_gradient_stays_stopped_in_a_file(tmp_path, suffix, options):
    graph = of_vector(lambda x: x * stop_gradient(op.Sin(x)))
    for generation in range(2):
        gp.save(graph, tmp_path / f"{generation}{suffix}", **options)
        graph = gp.load(tmp_path / f"{generation}{suffix}")
        np.testing.assert_allclose(slopes(graph, X), np.sin(X), rtol=1e-6)


def test_a_stopped_gradient_stays_stopped_in_the_second_derivative():
    first = gp.lower(gp.grad(of_vector(lambda x: x * x * stop_gradient(x)), wrt="x"))
    np.testing.assert_allclose(slopes(first, X, of="x_grad"), 2 * X)


def test_a_third_derivative_at_three_zeros_is_not_passed_off_as_zero():
    graph = of_vector(lambda x: x.prod(), 3)
    for of in ("y", "x_grad"):
        graph = gp.lower(gp.grad(graph, of=of, wrt="x"))
    np.testing.assert_allclose(slopes(graph, X, of="x_grad"), 2, rtol=1e-5)
    assert not np.isfinite(slopes(graph, np.zeros(3, "f"), of="x_grad")).any()


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("shape", [(5, 4), (2, 4, 4)])
def test_weights_that_the_exporter_merged_are_untied_and_tied_ones_are_not(dynamo, shape):
    torch = pytest.importorskip("torch")
    nn = torch.nn
    torch.manual_seed(0)
    layers = [nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 4)]
    layers[2].weight = layers[0].weight
    net = nn.Sequential(*layers, nn.Tanh(), copy.deepcopy(layers[-1])).eval()
    x = torch.randn(shape)
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            proto = torch.onnx.export(net, (x,), input_names=["x"], verbose=False).model_proto
        else:
            torch.onnx.export(net, (x,), file := io.BytesIO(), input_names=["x"], dynamo=False)
            proto = onnx.load_from_string(file.getvalue())
    net(x).sum().backward()
    _, *gradients = gp.Session(gp.grad(gp.load(proto))).run({"x": x.numpy()}).values()
    expected = sorted(parameter.grad.norm().item() for parameter in net.parameters())
    np.testing.assert_allclose(sorted(map(np.linalg.norm, gradients)), expected, rtol=1e-3)
