import numpy as np
import pytest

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


def test_max_pool(dtype):
    for window, x, g, _ in pooling_cases(dtype):
        x.flat[0] = np.nan
        padded = window.pad(x, -np.inf)
        values, dx = np.stack([padded[read] for _, read in window.taps()]), np.zeros_like(padded)
        for tap, (_, read) in enumerate(window.taps()):
            dx[read] += g * (values.argmax(0) == tap)
        attributes = {"kernel": window.kernel, **window.attributes}
        assert_close(max_pool(x, **attributes), values.max(0), dtype)
        assert_close(max_pool_backward(x, g, **attributes), window.crop(dx), dtype)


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
