import numpy as np
import pytest

from graphport.runtime.kernels.differences import squaredsubtract_bp
from graphport.runtime.kernels.elementwise import cube_bp, cubederivative
from graphport.runtime.kernels.lrn import lrn_bp
from tests.kernels.helper import CHANNELS, assert_close

pytestmark = pytest.mark.usefixtures("thread_count")


def lrn_oracle(x, g, *, depth, bias, alpha, beta, data_format):
    axis = -1 if data_format == "NHWC" else 1
    x, g = (np.moveaxis(array.astype(np.float64), axis, 0) for array in (x, g))

    def windows(terms):
        return np.stack([terms[max(c - depth, 0) : c + depth + 1].sum(0) for c in range(len(terms))])

    s = bias + alpha * windows(x * x)
    dx = g * s**-beta - 2 * alpha * beta * x * windows(g * x * s ** (-beta - 1))
    return np.moveaxis(dx, 0, axis)


def check_lrn(x, g, **attributes):
    assert_close(lrn_bp(x, g, **attributes), lrn_oracle(x, g, **attributes), x.dtype)


@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
def test_lrn(data_format, dtype):
    rng = np.random.default_rng(0)
    for _ in range(60):
        batch, image, channels = rng.integers(1, 4), rng.choice([1, 2, 5, 19], 2), rng.choice([*CHANNELS, 1100])
        shape = (batch, *image, channels) if data_format == "NHWC" else (batch, channels, *image)
        check_lrn(
            *rng.standard_normal((2, *shape), dtype),
            depth=int(rng.choice([0, 1, 2, 5, 40])),
            bias=rng.uniform(0.5, 2),
            alpha=rng.choice([1e-4, 0.1, 1]),
            beta=rng.choice([0.5, 0.75, 1, 0, rng.uniform(-1, 2)]),
            data_format=data_format,
        )


def test_lrn_bp_is_the_true_gradient():
    x, g = np.float32([[[[1, 2, 3]]]]), np.float32([[[[1, 0, 0]]]])
    np.testing.assert_allclose(
        lrn_bp(x, g, depth=1, bias=1, alpha=1, beta=0.5).ravel(), [0.340207, -0.136083, 0], atol=1e-6
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
@pytest.mark.parametrize(
    ("odd", "bias", "beta"),
    [
        (1e4, 1, 0.5),
        (np.nan, 1, 0.75),
        (np.inf, 1, 0.6),
        (1, 0, 0.75),
        (1, -99, 2),
        (1, -99, 0.6),
        (1e12, 1, 0.6),
        (1, 1, 5),
    ],
)
def test_lrn_of_unusual_values(odd, bias, beta, data_format):
    x, g = np.random.default_rng(1).standard_normal((2, 2, 15, 3, 15), "float32")
    x[0, 0, 0, 0] = x[1, 14, 1, 14] = odd
    check_lrn(x, g, depth=1, bias=bias, alpha=1, beta=beta, data_format=data_format)


def test_squaredsubtract_bp(dtype):
    rng = np.random.default_rng(2)
    shapes = [rng.choice([1, 2, 3, 17, 32], rng.integers(0, 5)) for _ in range(100)]
    for shape in [
        *shapes,
        *[np.array([3, 9000])] * 10,
        *[np.array([6, 50, 3]), np.array([37, 5])] * 10,
        np.array([0, 3]),
    ]:
        own = (np.where(rng.random(len(shape)) < 0.3, 1, shape)[rng.choice([0, 0, 1, 2]) :] for _ in "xy")
        x, y = (rng.standard_normal(tuple(sizes), dtype) for sizes in own)
        g = rng.standard_normal(np.broadcast_shapes(x.shape, y.shape), dtype)
        whole = np.asarray(2 * (x.astype(np.float64) - y) * g)
        for actual, operand, sign in zip(squaredsubtract_bp(x, y, g), (x, y), (1, -1)):
            sources = np.broadcast_to(np.arange(operand.size).reshape(operand.shape), g.shape)
            expected = np.bincount(sources.ravel(), sign * whole.ravel(), operand.size)
            assert_close(actual, expected.reshape(operand.shape), dtype)


@pytest.mark.parametrize("width", [2, 3, 8, 1001])
def test_squaredsubtract_bp_of_a_column_past_the_cache(width):
    rng = np.random.default_rng(3)
    x, g = rng.standard_normal((2, 1_700_001 // width, width), "float32")
    x[5, 1] = np.nan
    y = rng.standard_normal((len(x), 1), "float32")
    whole = 2 * (x.astype(np.float64) - y) * g
    for actual, expected in zip(squaredsubtract_bp(x, y, g), (whole, -whole.sum(1, keepdims=True))):
        assert_close(actual, expected, x.dtype)


def test_a_long_sum_keeps_its_precision():
    x = np.full((1 << 19, 3), 0.1, "float32")
    for y in np.zeros((), "float32"), np.zeros(3, "float32"):
        assert_close(squaredsubtract_bp(x, y, x)[1], np.full(y.shape, -0.02 * x.size / y.size), x.dtype)


def test_an_infinite_scalar_gives_an_infinite_sum():
    ones = np.ones(5, "float32")
    assert squaredsubtract_bp(ones, np.array(np.inf, "float32"), ones)[1] == np.inf


@pytest.mark.parametrize("shape", [(), (0, 2), (7,), (3, 5001)])
def test_cubes(shape, dtype):
    rng = np.random.default_rng(3)
    x, g = rng.standard_normal(shape, dtype), rng.standard_normal(shape, dtype)
    exact = x.astype(np.float64)
    for actual, expected in (cubederivative(x), 3 * exact**2), (cube_bp(x, g), 3 * exact**2 * g):
        assert_close(actual, np.asarray(expected), dtype)


@pytest.mark.parametrize(
    ("source", "target"), [(np.s_[:], None), (np.s_[::2], None), (np.s_[:-1], np.s_[1:]), (np.s_[:], np.s_[::-1])]
)
def test_cubederivative_in_place(source, target):
    data = np.arange(100, dtype="float32")
    x = data[source]
    out, expected = x if target is None else data[target], 3 * x * x
    assert cubederivative(x, out=out) is out
    np.testing.assert_array_equal(out, expected)
