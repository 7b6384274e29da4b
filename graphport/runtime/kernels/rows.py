"""Softmax and layer normalisation, along the last axis. A row is worked on while it is in the level-1 cache."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphport.runtime.kernels import memory, threads
from graphport.runtime.kernels.compiler import compiled
from graphport.runtime.kernels.layout import BYTES_PER_NANOSECOND, SUMMED_ROWS
from graphport.runtime.kernels.strided import contiguous
from graphport.runtime.kernels.vector import (
    add_widened,
    exp,
    lanes,
    largest,
    load,
    log,
    maximum,
    minimum,
    part,
    splat,
    sqrt,
    store,
    total,
    where,
    within,
)


def softmax(x: np.ndarray, *, logarithm: bool) -> np.ndarray:
    y = memory.empty(x.shape, x.dtype)
    _for_rows(lambda source, target: _softmax(source, target, x.shape[-1], logarithm), x.shape[-1], x, y)
    return y


def layer_norm(x: np.ndarray, gain: np.ndarray, bias: np.ndarray | None, *, epsilon: float) -> np.ndarray:
    """Normalises over the last axes, those of the gain."""
    y, gains = memory.empty(x.shape, x.dtype), _parameter(gain, x)
    biases = np.zeros_like(gains) if bias is None else _parameter(bias.reshape(gain.shape), x)
    _for_rows(lambda source, target: _normalise(source, gains, biases, epsilon, target), gain.size, x, y)
    return y


def layer_norm_bp(
    x: np.ndarray, gain: np.ndarray, b_or_g: np.ndarray, g: np.ndarray | None = None, *, epsilon: float
) -> tuple[np.ndarray, ...]:
    dx, gains = memory.empty(x.shape, x.dtype), _parameter(gain, x)

    def some(*arrays: np.ndarray) -> np.ndarray:
        sums = np.zeros((2, gain.size))
        _normalise_backward(*arrays, gains, epsilon, np.zeros(2 * gain.size, x.dtype), sums.ravel())
        return sums

    sums = np.sum(_for_rows(some, gain.size, x, b_or_g if g is None else g, dx), axis=0)
    return dx, *sums.astype(x.dtype).reshape(2, *gain.shape)[: 1 if g is None else 2]


def _parameter(array: np.ndarray, x: np.ndarray) -> np.ndarray:
    if (array.shape, array.dtype) != (x.shape[x.ndim - array.ndim :], x.dtype):
        raise ValueError(f"{array.dtype} of shape {array.shape} does not fit the end of {x.dtype} {x.shape}")
    return memory.flat(array)


def _for_rows(task: Callable[..., Any], width: int, *tensors: np.ndarray) -> list[Any]:
    like = tensors[0]
    if any((tensor.shape, tensor.dtype) != (like.shape, like.dtype) for tensor in tensors):
        raise ValueError(f"expected {like.dtype} of shape {like.shape}, but got {[tensor.shape for tensor in tensors]}")
    arrays = [memory.flat(contiguous(tensor)) for tensor in tensors]
    nanoseconds = len(tensors) * like.nbytes / BYTES_PER_NANOSECOND
    return threads.split(
        lambda start, stop: task(*(array[start:stop] for array in arrays)), like.size, nanoseconds, multiple=width or 1
    )


@compiled
def _softmax(x: Any, y: Any, width: int, logarithm: bool) -> None:
    for start in range(0, len(x), maximum(width, 1)):
        row, out, peak, sums = part(x, start, width), part(y, start, width), splat(x, -math.inf), splat(x, 0)
        for j in range(0, width, lanes(x)):
            peak = maximum(peak, where(within(peak, width - j), load(row, j, width - j), -math.inf))
        peak = splat(x, largest(peak))
        for j in range(0, width, lanes(x)):
            value = exp(load(row, j, width - j) - peak)
            store(out, j, value, width - j)
            sums += where(within(value, width - j), value, 0)
        whole = splat(x, total(sums))
        finish = log(whole) if logarithm else 1 / whole
        for j in range(0, width, lanes(x)):
            value = load(row, j, width - j) - peak - finish if logarithm else load(out, j, width - j) * finish
            store(out, j, value, width - j)


@compiled
def _moments(row: Any, epsilon: float) -> Any:
    """The mean, and the reciprocal of the deviation, in every lane."""
    width, sums, squares = len(row), splat(row, 0), splat(row, 0)
    for j in range(0, width, lanes(row)):
        sums += load(row, j, width - j)
    mean = splat(row, total(sums)) / width
    for j in range(0, width, lanes(row)):
        centred = where(within(mean, width - j), load(row, j, width - j) - mean, 0)
        squares += centred * centred
    return mean, 1 / sqrt(splat(row, total(squares)) / width + epsilon)


@compiled
def _normalise(x: Any, gain: Any, bias: Any, epsilon: float, y: Any) -> None:
    width = len(gain)
    for start in range(0, len(x), maximum(width, 1)):
        mean, reciprocal = _moments(part(x, start, width), epsilon)
        for j in range(0, width, lanes(x)):
            count = width - j
            normal = (load(x, start + j, count) - mean) * reciprocal
            store(y, start + j, normal * load(gain, j, count) + load(bias, j, count), count)


@compiled
def _normalise_backward(x: Any, g: Any, dx: Any, gain: Any, epsilon: float, recent: Any, sums: Any) -> None:
    """`sums` gets the gradients of the gain and then of the bias; `recent` holds those of the last few rows."""
    width = len(gain)
    for top in range(0, len(x), maximum(SUMMED_ROWS * width, 1)):
        for start in range(top, minimum(top + SUMMED_ROWS * width, len(x)), width):
            mean, reciprocal = _moments(part(x, start, width), epsilon)
            shift, stretch = splat(x, 0), splat(x, 0)
            for j in range(0, width, lanes(x)):
                count = width - j
                normal, incoming = (load(x, start + j, count) - mean) * reciprocal, load(g, start + j, count)
                store(recent, j, load(recent, j, count) + incoming * normal, count)
                store(recent, width + j, load(recent, width + j, count) + incoming, count)
                scaled = incoming * load(gain, j, count)
                shift, stretch = shift + scaled, stretch + scaled * normal
            shift, stretch = splat(x, total(shift)) / width, splat(x, total(stretch)) / width
            for j in range(0, width, lanes(x)):
                count = width - j
                normal = (load(x, start + j, count) - mean) * reciprocal
                scaled = load(g, start + j, count) * load(gain, j, count)
                store(dx, start + j, (scaled - shift - normal * stretch) * reciprocal, count)
        for j in range(0, 2 * width, lanes(x)):
            add_widened(sums, j, load(recent, j, 2 * width - j), 2 * width - j)
            store(recent, j, 0, 2 * width - j)
