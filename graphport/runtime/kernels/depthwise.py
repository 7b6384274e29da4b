"""Convolution with one filter for each channel, on a padded piece. Vectors run along the channels."""

from typing import Any

import numpy as np

from graphport.runtime.kernels import memory
from graphport.runtime.kernels.compiler import Variable, compiled, loop, primitive, when
from graphport.runtime.kernels.sliding import Sliding
from graphport.runtime.kernels.vector import lanes, load, maximum, minimum, part, splat, store, where

PIXELS = 8  # done together, to hide the latency of each sum and share each load of the weights
BLOCK = 64  # pixels whose windows stay in the level-1 cache while every tap visits them


def forward(sliding: Sliding, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None, relu: bool, y: np.ndarray) -> None:
    bias = np.zeros(x.shape[-1], x.dtype) if bias is None else bias
    _forward(memory.flat(x), w, memory.flat(y), *sliding.tables(x), memory.flat(bias), relu)


def add_input_gradient(sliding: Sliding, w: np.ndarray, g: np.ndarray, dx: np.ndarray) -> None:
    _add_input_gradient(memory.flat(dx), w, memory.flat(g), *sliding.tables(dx))


def add_weight_gradient(sliding: Sliding, x: np.ndarray, g: np.ndarray, dw: np.ndarray) -> None:
    _add_weight_gradient(memory.flat(x), memory.flat(dw), memory.flat(g), *sliding.tables(x))


@compiled
def _forward(x: Any, w: Any, y: Any, pixels: Any, taps: Any, channels: int, bias: Any, relu: bool) -> None:
    for first in range(0, len(pixels), PIXELS):
        for c in range(0, channels, lanes(x)):
            _filter(
                part(x, c),
                part(w, c),
                part(y, c),
                pixels,
                first,
                taps,
                channels,
                channels - c,
                load(bias, c, channels - c),
                relu,
            )


@primitive()
def _filter(
    x: Any, w: Any, y: Any, pixels: Any, first: Any, taps: Any, channels: Any, count: Any, bias: Any, relu: Any
) -> None:
    """One vector of channels of a few pixels. Past the end, the last pixel is done again."""
    indices = [minimum(first + i, pixels.size - 1) for i in range(PIXELS)]
    windows, sums = [part(x, pixels[index]) for index in indices], [Variable(bias) for _ in indices]
    with loop(taps.size) as tap:
        offset, weight = taps[tap], load(w, tap * channels, count)
        for window, variable in zip(windows, sums):
            variable.value += load(window, offset, count) * weight
    for index, variable in zip(indices, sums):
        store(y, index * channels, where(relu, maximum(variable.value, 0), variable.value), count)


@compiled
def _add_input_gradient(dx: Any, w: Any, g: Any, pixels: Any, taps: Any, channels: int) -> None:
    for first in range(0, len(pixels), BLOCK):
        for c in range(0, channels, lanes(g)):
            count = channels - c
            for tap in range(len(taps)):
                weight, target = load(w, tap * channels + c, count), part(dx, taps[tap] + c)
                for i in range(first, minimum(first + BLOCK, len(pixels))):
                    at = pixels[i]
                    store(target, at, load(target, at, count) + weight * load(g, i * channels + c, count), count)


@compiled
def _add_weight_gradient(x: Any, dw: Any, g: Any, pixels: Any, taps: Any, channels: int) -> None:
    for first in range(0, len(pixels), BLOCK):
        some = part(pixels, first, minimum(BLOCK, len(pixels) - first))
        for c in range(0, channels, lanes(g)):
            for tap in range(0, len(taps), 9):
                _correlate(
                    part(x, c), part(dw, c), part(g, first * channels + c), some, taps, tap, channels, channels - c
                )


@primitive()
def _correlate(x: Any, dw: Any, g: Any, pixels: Any, taps: Any, first: Any, channels: Any, count: Any) -> None:
    """One vector of channels of nine taps."""
    images = [part(x, taps[minimum(first + i, taps.size - 1)]) for i in range(9)]
    sums = [Variable(splat(x, 0)) for _ in images]
    with loop(pixels.size) as i:
        offset, gradient = pixels[i], load(g, i * channels, count)
        for image, variable in zip(images, sums):
            variable.value += load(image, offset, count) * gradient
    for i, variable in enumerate(sums):
        with when(first + i < taps.size):
            at = (first + i) * channels
            store(dw, at, load(dw, at, count) + variable.value, count)
