"""Local response normalisation and its gradient.

With s = bias + alpha·Σx² over a window of channels, y = x·s^-beta, and dx = g·s^-beta - 2·alpha·beta·x·Σ(g·y/s) over
the same window. Every window is summed afresh, because a sliding sum loses small values that follow a large one.

The data is taken a block at a time, whose terms go into a buffer with zeros beyond the first and last channel. A
block's rows are pixels if the channels come last, and channels otherwise; the loops are the same.
"""

import math
from typing import Any

import numpy as np

from graphport.runtime.kernels import memory, threads
from graphport.runtime.kernels.compiler import Variable, Vector, compiled, either, loop, primitive, when
from graphport.runtime.kernels.vector import lanes, load, minimum, part, power, splat, sqrt, store

BLOCK_ELEMENTS = 1024
BLOCK_PIXELS = 128  # when the channels come first


def lrn(x: np.ndarray, *, depth: int, bias: float, alpha: float, beta: float, data_format: str = "NHWC") -> np.ndarray:
    return _run(x, None, depth, bias, alpha, beta, data_format)


def lrn_bp(
    x: np.ndarray, g: np.ndarray, *, depth: int, bias: float, alpha: float, beta: float, data_format: str = "NHWC"
) -> np.ndarray:
    if (g.shape, g.dtype) != (x.shape, x.dtype):
        raise ValueError(f"a {g.dtype} gradient of shape {g.shape} does not fit a {x.dtype} input of shape {x.shape}")
    return _run(x, g, depth, bias, alpha, beta, data_format)


def _run(
    x: np.ndarray, g: np.ndarray | None, depth: int, bias: float, alpha: float, beta: float, data_format: str
) -> np.ndarray:
    if depth < 0:
        raise ValueError(f"the depth must not be negative, but it is {depth}")
    result = memory.empty(x.shape, x.dtype)
    if x.size == 0:
        return result
    axis = x.ndim - 1 if data_format == "NHWC" else 1
    channels, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
    depth, vector = min(depth, channels - 1), lanes(x)
    if inner == 1:
        pitch, step = -(-(channels + depth) // vector) * vector, 1
        rows = max(BLOCK_ELEMENTS // pitch, 1)
        blocks = -(-x.size // (rows * channels))
    else:
        pitch = step = min(BLOCK_PIXELS, -(-inner // vector) * vector)
        rows, blocks = channels, len(x) * -(-inner // pitch)
    margin = -(-depth * step // vector) * vector
    arrays = memory.flat(x), memory.flat(x)[:0] if g is None else memory.flat(g), memory.flat(result)
    constants = float(bias), float(alpha), float(beta)

    def some_blocks(start: int, stop: int) -> None:
        buffers = memory.zeros((2, (rows + 1) * pitch + 2 * margin), x.dtype)
        _normalise(*arrays, *buffers, channels, inner, rows, pitch, margin, step, depth, *constants, start, stop)

    threads.split(some_blocks, blocks, x.size * (0.3 + 0.03 * depth))
    return result


@compiled
def _normalise(
    x: Any, g: Any, result: Any, squares: Any, shares: Any,
    channels: int, inner: int, rows: int, pitch: int, margin: int, step: int,
    depth: int, bias: float, alpha: float, beta: float, start: int, stop: int,
) -> None:  # fmt: skip
    """The forward op if g is empty, and otherwise the gradient."""
    size, reach = lanes(x), depth * step
    for block in range(start, stop):
        if inner == 1:
            base = block * rows * channels
            height, width, stride = minimum(rows, (len(x) - base) // channels), channels, channels
        else:
            image, column = divmod(block, -(-inner // pitch))
            base = image * channels * inner + column * pitch
            height, width, stride = rows, minimum(pitch, inner - column * pitch), inner
        for row in range(height):
            for i in range(0, width, size):
                value = load(x, base + row * stride + i, width - i)
                store(squares, margin + row * pitch + i, value * value)
        for row in range(height):
            for i in range(0, width, size):
                here, there, count = base + row * stride + i, margin + row * pitch + i, width - i
                s = bias + alpha * _window_sum(part(squares, there - reach), depth, step)
                reciprocal = 1 / s
                scale = _inverse_power(s, reciprocal, beta)
                if len(g):
                    scale *= load(g, here, count)
                    store(shares, there, scale * load(x, here, count) * reciprocal, count)
                    store(result, here, scale, count)
                else:
                    store(result, here, scale * load(x, here, count), count)
        for row in range(height if len(g) else 0):
            for i in range(0, width, size):
                here, there, count = base + row * stride + i, margin + row * pitch + i, width - i
                pull = 2 * alpha * beta * load(x, here, count) * _window_sum(part(shares, there - reach), depth, step)
                store(result, here, load(result, here, count) - pull, count)


@primitive(lambda terms, *_: Vector(terms.dtype))
def _window_sum(terms: Any, depth: Any, step: Any) -> Any:
    evens, odds = Variable(load(terms, 0)), Variable(splat(terms, 0))
    with loop(depth) as pair:
        odds.value += load(terms, (2 * pair + 1) * step)
        evens.value += load(terms, (2 * pair + 2) * step)
    return evens.value + odds.value


@primitive(lambda s, *_: s)
def _inverse_power(s: Any, reciprocal: Any, beta: Any) -> Any:
    """s^-beta. Square roots serve the usual exponents."""
    result = Variable(s)
    with either((beta == 0.75) | (beta == 0.5)) as (usual, unusual):
        with usual:
            result.value = sqrt(reciprocal)
            with when(beta == 0.75):
                result.value *= sqrt(result.value)
        with unusual:
            result.value = power(s, -beta)
    return result.value
