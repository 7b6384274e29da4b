"""Gradients that are easily wrong without any error: stops in files, zeros, changes of formula, merged weights."""

import copy
import io
import itertools
import math
import warnings

import numpy as np
import onnx
import pytest

import graphport as gp
from graphport.ir import ones_like, op
from graphport.maths import arithmetic, special
from graphport.maths.complex import complex_of, real
from graphport.maths.nd4j import rational_tanh
from graphport.schemas.nd4j import stop_gradient
from tests.autodiff.helper import of_vector

X = np.float32([0.5, -1, 2])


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


def scattered(x):
    return op.ScatterElements(x[:2], [0, 1, 0, 0], x[2:], reduction="mul")


def over_a_computed_axis(x):
    return x.reshape(2, 3).prod((x.size() > 0).astype("int64") + (x.sum() > np.inf).astype("int64"))


# Each function, and the factors of each of its results.
PRODUCTS = {
    "all": (lambda x: x.prod(), [range(6)]),
    "axes": (lambda x: x.reshape(3, -1, 1).prod([0, -1]), [[0, 2, 4], [1, 3, 5]]),
    "computed axis": (over_a_computed_axis, [[0, 1, 2], [3, 4, 5]]),
    "running": (lambda x: op.CumProd(x, 0), [range(i + 1) for i in range(6)]),
    "running back": (lambda x: op.CumProd(x, -1, exclusive=1, reverse=1), [range(i + 1, 6) for i in range(6)]),
    "scatter": (scattered, [[0, 2, 4, 5], [1, 3]]),
}


def summed_derivatives(terms, x, order):
    """For each x[i], the derivatives of this order that involve it, summed: those of a product leave factors out."""
    totals = np.zeros(len(x))
    for factors in terms:
        for chosen in itertools.permutations(factors, order):
            totals[chosen[0]] += np.prod([x[i] for i in factors if i not in chosen], dtype="float64")
    return totals


@pytest.mark.parametrize("size", [6, pytest.param("n", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PRODUCTS)
def test_derivatives_of_products_are_exact_at_zeros(name, size):
    function, terms = PRODUCTS[name]
    graph = of_vector(function, size)
    for order, of in enumerate(["y", "x_grad", "x_grad"], 1):
        graph = gp.lower(gp.grad(graph, of=of, wrt="x"))
        session = gp.Session(graph)
        for x in np.float32([[0, 0, 0, 2, 0, 3], [0, 5, 0, 0, 0, 0], [2, 0, 3, -1, 0.5, 4], [0, 0, 0, 0, 0, 0]]):
            np.testing.assert_array_equal(session.run({"x": x})["x_grad"], summed_derivatives(terms, x, order))


@pytest.mark.parametrize("multiply", [lambda z: z.prod(), lambda z: op.CumProd(z, 0)[-1]], ids=["all", "running"])
def test_a_complex_product_has_a_slope_at_a_zero(multiply):
    """The factors are (1 + i) · x, so that their product is (2i - 2) times that of x."""
    graph = of_vector(lambda x: real(multiply(complex_of(x, x))))
    np.testing.assert_array_equal(slopes(graph, np.float32([2, 0, 3])), [0, -12, 0])


def test_the_gradient_of_a_product_that_vanishes():
    x = np.float32([1e-30, 1e-30, 2])
    np.testing.assert_allclose(slopes(of_vector(lambda x: x.prod()), x), [2e-30, 2e-30, 0], rtol=1e-6)


ROOT_PI = math.sqrt(math.pi)

# Each function, a point at which its formula changes, and there its value and first derivatives, from tables.
SERIES = {
    "expm1": (arithmetic.expm1, 0, [0, 1, 1, 1]),
    "log1p": (arithmetic.log1p, 0, [0, 1, -1, 2]),
    "softplus": (op.Softplus, 0, [math.log(2), 1 / 2, 1 / 4]),
    "log_add_exp": (lambda x: arithmetic.log_add_exp(x, -x), 0, [math.log(2), 0, 1]),
    "asinh": (op.Asinh, 0, [0, 1, 0]),
    "atanh": (op.Atanh, 0, [0, 1, 0]),
    "cosh": (op.Cosh, 0, [1, 0, 1]),
    "erf": (op.Erf, 0, [0, 2 / ROOT_PI]),
    "erfc": (special.erfc, 0, [1, -2 / ROOT_PI]),
    "ndtri": (special.ndtri, 0.5, [0, math.sqrt(2) * ROOT_PI]),
    "lgamma": (special.lgamma, 1, [0, -np.euler_gamma, math.pi**2 / 6]),
    "zeta": (lambda x: special.zeta(x, ones_like(x)), 2, [math.pi**2 / 6, -0.93754825431584375]),
    # Iₓ(a, 2) = (a + 1) · xᵃ - a · xᵃ⁺¹, whose continued fraction breaks off.
    "betainc": (
        lambda a: special.betainc(a, 2 * ones_like(a), ones_like(a) / 2),
        1,
        [3 / 4, (1 - 3 * math.log(2)) / 4],
    ),
    "multiply_no_nan": (lambda x: arithmetic.multiply_no_nan(x + 3, x), 0, [0, 3, 2]),
    "rational_tanh": (rational_tanh, 0, [0, 1.7159 * 2 / 3]),
    "atan2 on an axis": (lambda x: special.atan2(x, x + 1), 0, [0, 1, -2]),
    "atan2 on the other": (lambda x: special.atan2(x - 1, x), 0, [-math.pi / 2, 1, 2]),
    "atan2 on a diagonal": (lambda x: special.atan2(x + 1, x - 1), 0, [3 * math.pi / 4, -1, 0]),
}


@pytest.mark.parametrize("name", SERIES)
def test_a_written_formula_has_its_functions_derivatives(name, tmp_path):
    """In float64, for which onnxruntime has few of these ops."""
    function, point, expected = SERIES[name]
    gp.save(of_vector(function, 1, "float64"), tmp_path / "m.onnx")
    graph = gp.load(tmp_path / "m.onnx")
    for of in ["y", "x_grad", "x_grad"][: len(expected) - 1]:
        graph = gp.lower(gp.grad(graph, of=of, wrt="x"))
    found = gp.Session(graph).run({"x": np.float64([point])})
    np.testing.assert_allclose(np.concatenate(list(found.values())), expected, rtol=1e-9, atol=1e-12)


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
