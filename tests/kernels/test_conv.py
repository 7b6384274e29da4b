import itertools

import numpy as np
import pytest

from graphport.runtime.kernels import winograd
from graphport.runtime.kernels.conv import conv_backward, conv_forward
from tests.kernels.helper import CHANNELS, Window, assert_close, convolve

pytestmark = pytest.mark.usefixtures("thread_count")


def operands(rng, window, batch, inputs, outputs, dtype, groups=1):
    shapes = (batch, *window.size, inputs), (*window.kernel, inputs // groups, outputs), (outputs,)
    return [rng.standard_normal(shape, dtype) for shape in (*shapes, (batch, *window.output, outputs))]


def check(window, x, w, b, g, relu=False):
    y, dx, dw, db = convolve(window, x, w, b, g)
    attributes = window.attributes
    results = conv_forward(x, w, b, relu=relu, **attributes), *conv_backward(x, w, g, **attributes)
    for actual, expected in zip(results, (np.maximum(y, 0) if relu else y, dx, dw, db)):
        assert_close(actual, expected, x.dtype)


def three_taps(size, pads=None):
    rank = len(size)
    return Window(size, [3] * rank, [1] * rank, [1] * rank, pads or [1] * 2 * rank)


@pytest.fixture
def always_winograd(monkeypatch):
    """Take Winograd's method however small the job is, and note whether each call's result was used."""
    used, run = [], winograd._Job.run
    monkeypatch.setattr(winograd, "cost", lambda *_: 1)
    monkeypatch.setattr(winograd._Job, "run", lambda job: used.append(run(job)) or used[-1])
    return used


def test_any_window(dtype):
    rng = np.random.default_rng(0)
    for _ in range(60):
        window = Window.random(rng)
        arrays = operands(rng, window, rng.integers(1, 5), *rng.choice(CHANNELS, 2).tolist(), dtype)
        check(window, *arrays, relu=rng.random() < 0.3)


@pytest.mark.parametrize(
    ("inputs", "outputs", "groups"), [(6, 9, 3), (40, 34, 2), (5, 10, 5), (16, 16, 16), (37, 37, 37), (150, 150, 150)]
)
def test_groups(inputs, outputs, groups, dtype):
    rng = np.random.default_rng(1)
    for _ in range(6):
        window = Window.random(rng)
        check(
            window, *operands(rng, window, rng.integers(1, 4), inputs, outputs, dtype, groups), relu=rng.random() < 0.3
        )


def test_winograd(dtype, always_winograd):
    rng = np.random.default_rng(2)
    for _ in range(30):
        rank = rng.integers(1, 4)
        window = three_taps(rng.integers(3, 36 // rank, rank).tolist(), rng.integers(0, 4, 2 * rank).tolist())
        arrays = operands(rng, window, rng.integers(1, 5), *rng.choice(CHANNELS, 2, replace=False).tolist(), dtype)
        check(window, *arrays, relu=rng.random() < 0.3)
    assert always_winograd == [True] * 60


def test_winograd_in_phases(always_winograd):
    rng = np.random.default_rng(7)
    for _ in range(30):
        rank = rng.integers(1, 4)
        strides = rng.integers(1, 4, rank)
        kernel = strides * rng.choice([2, 3]) - rng.integers(strides)
        size = kernel + rng.integers(0, 24 // rank, rank)
        pads = rng.integers(0, 4, 2 * rank)
        window = Window(size.tolist(), kernel.tolist(), strides.tolist(), [1] * rank, pads.tolist())
        channels = rng.choice([3, 16, 17, 256] if rank < 3 else [3, 16], 2, replace=False).tolist()
        check(window, *operands(rng, window, rng.integers(1, 4), *channels, "float32"), relu=rng.random() < 0.3)
    assert len(always_winograd) > 200 and all(always_winograd)


@pytest.mark.parametrize(
    ("window", "batch", "inputs", "outputs"),
    [
        (three_taps([9, 41, 37]), 1, 16, 20),
        (three_taps([70, 230]), 1, 16, 16),
        (three_taps([6, 6]), 30, 256, 270),
        (three_taps([4, 8]), 9, 256, 240),
        (three_taps([4, 3, 4]), 5, 193, 192),
        (Window([12, 12], [3, 3], [2, 2], [1, 1], [1, 1, 1, 1]), 40, 64, 300),
        (Window([270, 250], [2, 3], [1, 1], [1, 1], [1, 0, 0, 2]), 2, 3, 4),
    ],
)
def test_jobs_of_many_chunks_and_pieces(window, batch, inputs, outputs):
    check(window, *operands(np.random.default_rng(3), window, batch, inputs, outputs, "float32"), relu=batch % 2 == 1)


def test_winograd_on_data_that_does_not_average_zero(always_winograd):
    rng, window = np.random.default_rng(4), three_taps([12, 12, 12])
    x, w, b, g = operands(rng, window, 2, 64, 64, "float32")
    check(window, np.maximum(x, 0), w, b, g + 1)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(("operand", "value"), list(itertools.product([0, 1, 3], [np.nan, np.inf])))
def test_non_finite_values_spread_no_further_than_they_must(operand, value, always_winograd):
    window = three_taps([9, 10])
    arrays = operands(np.random.default_rng(5), window, 2, 16, 16, "float32")
    arrays[operand][0, 2, 1, 3] = value
    check(window, *arrays)
    assert always_winograd[1] is False


@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3)))
@pytest.mark.parametrize("window", [three_taps([9, 10]), Window([9, 10], [2, 3], [2, 1], [1, 1], [0] * 4)])
def test_only_the_wanted_gradients(wanted, window, always_winograd):
    x, w, b, g = operands(np.random.default_rng(6), window, 2, 20, 17, "float32")
    results = conv_backward(x, w, g, wanted=wanted, **window.attributes)
    assert tuple(result is not None for result in results) == wanted
    for actual, expected in itertools.compress(zip(results, convolve(window, x, w, b, g)[1:]), wanted):
        assert_close(actual, expected, x.dtype)


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize(("batch", "size"), [(0, [5, 5]), (2, [2, 5])])
def test_empty_results(batch, size, groups):
    window = three_taps(size, [0] * 4)
    check(window, *operands(np.random.default_rng(7), window, batch, 4, 4, "float32", groups))


@pytest.mark.parametrize(
    "change",
    [{"strides": [1]}, {"strides": [0, 1]}, {"dilations": [9, 1]}, {"w": np.ones((3, 3, 3, 4), "float32")},
     {"w": np.ones((3, 3, 4, 4))}, {"g": np.ones((1, 4, 5, 4), "float32")}],
)  # fmt: skip
def test_operands_that_do_not_fit_are_refused(change):
    window = three_taps([5, 5])
    x, w, _, g = operands(np.random.default_rng(8), window, 1, 4, 4, "float32")
    with pytest.raises(ValueError, match="not fit"):
        conv_backward(**{"x": x, "w": w, "g": g, **window.attributes, **change})
