import itertools

import numpy as np
import pytest

from graphport.runtime.kernels.channelwise import batch_norm, batch_norm_backward, moments, relu_backward
from graphport.runtime.kernels.pooling import average_pool, average_pool_backward, max_pool, max_pool_backward
from tests.kernels.helper import CHANNELS, Window, assert_close

pytestmark = pytest.mark.usefixtures("thread_count")


def pooling_cases(dtype):
    rng = np.random.default_rng(0)
    windows = [Window([8, 6], [2, 2], [2, 2], [1, 1], [0] * 4), *(Window.random(rng) for _ in range(60))]
    for window in windows:
        ones = window.pad(np.ones((1, *window.size, 1)))
        if sum(ones[read] for _, read in window.taps()).all():  # no window lies wholly in the padding
            batch, channels = rng.integers(1, 4), rng.choice(CHANNELS)
            x = rng.integers(-4, 4, (batch, *window.size, channels)).astype(dtype)  # with many ties
            yield window, x, rng.standard_normal((batch, *window.output, channels), dtype), ones


@pytest.mark.parametrize("relu", [False, True])
def test_max_pool(relu, dtype):
    for window, x, g, _ in pooling_cases(dtype):
        x.flat[0] = np.nan
        padded = window.pad(x, -np.inf)
        values, dx = np.stack([padded[read] for _, read in window.taps()]), np.zeros_like(padded)
        for tap, (_, read) in enumerate(window.taps()):
            dx[read] += g * (values.argmax(0) == tap)
        attributes = {"kernel": window.kernel, **window.attributes}
        assert_close(max_pool(x, **attributes), values.max(0), dtype)
        assert_close(max_pool_backward(x, g, relu=relu, **attributes), window.crop(dx) * ((x > 0) | (not relu)), dtype)


@pytest.mark.parametrize("count_include_pad", [False, True])
def test_average_pool(count_include_pad, dtype):
    for window, x, g, ones in pooling_cases(dtype):
        padded = window.pad(x)
        counts, dx = sum(1 if count_include_pad else ones[read] for _, read in window.taps()), np.zeros_like(padded)
        for _, read in window.taps():
            dx[read] += g.astype(np.float64) / counts
        attributes = {"kernel": window.kernel, "count_include_pad": count_include_pad, **window.attributes}
        assert_close(average_pool(x, **attributes), sum(padded[read] for _, read in window.taps()) / counts, dtype)
        assert_close(average_pool_backward(x.shape, g, **attributes), window.crop(dx), dtype)


@pytest.mark.parametrize("channels", [3, 50])
@pytest.mark.parametrize(("training", "relu", "residual"), list(itertools.product([False, True], repeat=3)))
def test_batch_norm(training, relu, residual, channels, dtype):
    rng = np.random.default_rng(1)
    x, g, other = rng.standard_normal((3, 5, 31, channels), dtype)
    scale, bias, mean, variance = rng.uniform(0.5, 2, (4, channels)).astype(dtype)
    if training:
        mean, variance = moments(x)

    def forward(x, scale, bias, other):
        centre = x.mean((0, 1)) if training else mean
        spread = ((x - centre) ** 2).mean((0, 1)) if training else variance.astype(np.float64)
        y = (x - centre) / np.sqrt(spread + 1e-3) * scale + bias + other * residual
        return y * (y.real > 0) if relu else y

    inputs = [array.astype(np.float64) for array in (x, scale, bias, other)]
    y = batch_norm(x, scale, bias, mean, variance, epsilon=1e-3, residual=other if residual else None, relu=relu)
    assert_close(y, forward(*inputs), dtype)
    gradients = batch_norm_backward(
        x, g, scale, mean, variance, epsilon=1e-3, training=training, y=y if relu else None, residual=residual
    )
    for index, gradient in enumerate(gradients[: 3 + residual]):  # complex steps give exact derivatives
        direction = rng.standard_normal(gradient.shape)
        moved = forward(*(array + 1e-30j * direction if i == index else array for i, array in enumerate(inputs)))
        assert (gradient * direction).sum() == pytest.approx((moved.imag * g).sum() * 1e30, rel=1e-4, abs=1e-4)


def test_moments_of_data_far_from_zero():
    x = np.random.default_rng(2).normal(1000, 1, (5000, 20)).astype("float32")
    for actual, expected in zip(moments(x), (x.mean(0, np.float64), x.var(0, np.float64))):
        assert_close(actual, expected, x.dtype)


def test_relu_backward(dtype):
    y, g = np.random.default_rng(3).integers(-2, 3, (2, 7, 301)).astype(dtype)
    np.testing.assert_array_equal(relu_backward(y, g), g * (y > 0))
