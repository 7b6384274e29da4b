"""Rounding and ranges, against plain NumPy."""

import numpy as np
import pytest

from graphport.compression.calibration import Moments
from graphport.compression.layers import find_layers
from graphport.compression.ranges import Range, best_range
from graphport.compression.rounding import block_grid, round_weights, symmetric_grid
from graphport.ir import op
from tests.passes.helper import build, run, w

ANYTHING = Range(-np.inf, np.inf)


@pytest.mark.parametrize("grid_of", [lambda m: symmetric_grid(m, 64), lambda m: block_grid(m, 15, 32)])
def test_later_weights_make_up_for_earlier_ones(grid_of, rng):
    x = (rng.normal(size=(2, 2000, 10)) @ rng.normal(size=(10, 100)) + rng.normal(3, 0.1, (2, 2000, 100))).astype("f")
    matrices = rng.normal(size=(2, 100, 12)).astype("f")
    moments = Moments()
    moments.add(x[:, :1000])
    grid = grid_of(matrices)
    rounded = round_weights(matrices, grid, moments, None, has_bias=True)

    unseen = x[:, 1000:]
    error = np.square(unseen @ (grid.values(rounded.levels) - matrices) + rounded.shift.reshape(2, 1, 12)).mean()
    nearest = (unseen @ (grid.values(grid.nearest(matrices)) - matrices)).var(1).mean()
    assert grid.low <= rounded.levels.min() and rounded.levels.max() <= grid.high
    assert error < nearest / 4
    assert rounded.error == pytest.approx(error, rel=0.2)


def test_inputs_and_weights_that_are_all_zero():
    moments = Moments()
    moments.add(np.zeros((1, 5, 3), "f"))
    matrices = np.float32([[[0, 1], [0, -0.5], [0, 0.25]]])
    grid = symmetric_grid(matrices, 64)
    np.testing.assert_array_equal(grid.values(round_weights(matrices, grid, moments, None, True).levels), matrices)


@pytest.mark.parametrize(
    ("shape", "kernel", "attributes"),
    [
        ((2, 4, 6, 5), (6, 2, 3, 2), {"group": 2, "pads": [1, 0, 2, 1]}),
        ((1, 3, 9), (2, 3, 3), {"dilations": [2], "pads": [0, 0]}),
    ],
)
def test_a_convolution_is_its_rows_times_its_matrices(shape, kernel, attributes, rng):
    graph = build(lambda x: op.Conv(x, w(*kernel), **attributes), shape)
    (layer,) = find_layers(graph)
    x = rng.normal(size=shape).astype("f")
    products = layer.sample_rows(x, 1000, rng) @ layer.matrices()
    (expected,) = run(graph, {"x0": x})
    by_unit = products.swapaxes(1, 2).reshape(kernel[0], -1)
    np.testing.assert_allclose(np.sort(by_unit), np.sort(expected.swapaxes(0, 1).reshape(kernel[0], -1)), atol=1e-5)
    np.testing.assert_array_equal(layer.as_weight(layer.matrices()), layer.weight)


def test_a_lone_extreme_does_not_set_the_range(rng):
    samples = np.append(rng.random(4_000_000, "f"), np.float32(1.5))
    assert best_range(samples, Range(0, 1.5), ANYTHING, volatility=1).high < 1.2


def test_a_range_keeps_to_its_limits(rng):
    samples = rng.normal(0, 5, 1000).clip(None, 6)
    assert best_range(samples, Range(samples.min(), 6), Range(-3, 6), volatility=2) == Range(-3, 6)


def test_moments_do_not_depend_on_how_the_rows_arrive(rng):
    x = rng.normal(1, 2, (1, 107, 20)).astype("f")
    moments = Moments()
    for start in range(0, 107, 6):
        moments.add(x[:, start : start + 6])
    (block,) = moments.blocks
    np.testing.assert_allclose(moments.second(block, centered=True)[0], np.cov(x[0].T, bias=True), atol=1e-4)
