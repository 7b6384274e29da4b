"""Kernels that work on a row at a time, while it is in the level-1 cache: softmax, layer norm and scattered sums."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphport.runtime.kernels import memory
from graphport.runtime.kernels.compiler import compiled
from graphport.runtime.kernels.forking import fork, offer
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
    _for_rows(_softmax, x.shape[-1], [x, y], lambda: (x.shape[-1], logarithm))
    return y


def layer_norm(x: np.ndarray, gain: np.ndarray, bias: np.ndarray | None, *, epsilon: float) -> np.ndarray:
    """Normalizes over the last axes, those of the gain."""
    y = memory.empty(x.shape, x.dtype)
    gains = _parameter(gain, x)
    biases = np.zeros_like(gains) if bias is None else _parameter(bias.reshape(gain.shape), x)
    _for_rows(_normalize, gain.size, [x, y], lambda: (gains, biases, epsilon))
    return y


def layer_norm_bp(
    x: np.ndarray, gain: np.ndarray, b_or_g: np.ndarray, g: np.ndarray | None = None, *, epsilon: float
) -> tuple[np.ndarray, ...]:
    dx = memory.empty(x.shape, x.dtype)
    gains = _parameter(gain, x)
    parts = list[np.ndarray]()

    def others() -> tuple[Any, ...]:
        parts.append(np.zeros(2 * gain.size))
        return gains, epsilon, np.zeros(2 * gain.size, x.dtype), parts[-1]

    _for_rows(_normalize_backward, gain.size, [x, b_or_g if g is None else g, dx], others)
    return dx, *np.sum(parts, axis=0).astype(x.dtype).reshape(2, *gain.shape)[: 1 if g is None else 2]


def scatter_add(x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    if (wrong := indices[(indices < -len(x)) | (indices >= len(x))]).size:
        raise IndexError(f"the index {wrong[0]} is out of range for {len(x)} rows")
    y = memory.empty(x.shape, x.dtype)
    rows = np.where(indices < 0, indices + len(x), indices).astype(np.intp).ravel()
    np.copyto(y, x)
    _add_rows(memory.flat(y), rows, memory.flat(contiguous(updates)), math.prod(x.shape[1:]))
    return y


def _parameter(array: np.ndarray, x: np.ndarray) -> np.ndarray:
    if (array.shape, array.dtype) != (x.shape[x.ndim - array.ndim :], x.dtype):
        raise ValueError(f"{array.dtype} of shape {array.shape} does not fit the end of {x.dtype} {x.shape}")
    return memory.flat(array)


def _for_rows(kernel: Any, width: int, tensors: list[np.ndarray], others: Callable[[], tuple[Any, ...]]) -> None:
    """Share the rows among threads. `others` gives each one's further arguments."""
    like = tensors[0]
    if any((tensor.shape, tensor.dtype) != (like.shape, like.dtype) for tensor in tensors):
        raise ValueError(f"expected {like.dtype} of shape {like.shape}, but got {[tensor.shape for tensor in tensors]}")
    arrays = [memory.flat(contiguous(tensor)) for tensor in tensors]
    nanoseconds = len(tensors) * like.nbytes / BYTES_PER_NANOSECOND

    def some(start: int, stop: int) -> tuple[Any, ...]:
        return *(array[start:stop] for array in arrays), *others()

    fork(kernel, some, like.size, nanoseconds, multiple=width or 1)


@compiled
def _add_rows(y: Any, rows: Any, updates: Any, width: int) -> None:
    for i in range(len(rows)):
        for j in range(0, width, lanes(y)):
            at = rows[i] * width + j
            count = width - j
            store(y, at, load(y, at, count) + load(updates, i * width + j, count), count)


@compiled
def _softmax(mailbox: Any, x: Any, y: Any, width: int, logarithm: bool) -> None:
    offer(mailbox)
    for start in range(0, len(x), maximum(width, 1)):
        softmax_row(part(x, start, width), part(y, start, width), logarithm)


@compiled
def softmax_row(x: Any, y: Any, logarithm: bool) -> None:
    """Unless it takes the logarithm, y may be x."""
    width = len(x)
    peak = splat(x, -math.inf)
    sums = splat(x, 0)
    for j in range(0, width, lanes(x)):
        peak = maximum(peak, where(within(peak, width - j), load(x, j, width - j), -math.inf))
    peak = splat(x, largest(peak))
    for j in range(0, width, lanes(x)):
        value = exp(load(x, j, width - j) - peak)
        store(y, j, value, width - j)
        sums += where(within(value, width - j), value, 0)
    whole = splat(x, total(sums))
    finish = log(whole) if logarithm else 1 / whole
    for j in range(0, width, lanes(x)):
        value = load(x, j, width - j) - peak - finish if logarithm else load(y, j, width - j) * finish
        store(y, j, value, width - j)


@compiled
def _moments(row: Any, epsilon: float) -> Any:
    """The mean, and the reciprocal of the deviation, in every lane."""
    width = len(row)
    sums = splat(row, 0)
    squares = splat(row, 0)
    for j in range(0, width, lanes(row)):
        sums += load(row, j, width - j)
    mean = splat(row, total(sums)) / width
    for j in range(0, width, lanes(row)):
        centered = where(within(mean, width - j), load(row, j, width - j) - mean, 0)
        squares += centered * centered
    return mean, 1 / sqrt(splat(row, total(squares)) / width + epsilon)


@compiled
def _normalize(mailbox: Any, x: Any, y: Any, gain: Any, bias: Any, epsilon: float) -> None:
    offer(mailbox)
    width = len(gain)
    for start in range(0, len(x), maximum(width, 1)):
        mean, reciprocal = _moments(part(x, start, width), epsilon)
        for j in range(0, width, lanes(x)):
            count = width - j
            normal = (load(x, start + j, count) - mean) * reciprocal
            store(y, start + j, normal * load(gain, j, count) + load(bias, j, count), count)


@compiled
def _normalize_backward(
    mailbox: Any, x: Any, g: Any, dx: Any, gain: Any, epsilon: float, recent: Any, sums: Any
) -> None:
    """`sums` gets the gradients of the gain and then of the bias; `recent` holds those of the last few rows."""
    offer(mailbox)
    width = len(gain)
    for top in range(0, len(x), maximum(SUMMED_ROWS * width, 1)):
        for start in range(top, minimum(top + SUMMED_ROWS * width, len(x)), width):
            mean, reciprocal = _moments(part(x, start, width), epsilon)
            shift = splat(x, 0)
            stretch = splat(x, 0)
            for j in range(0, width, lanes(x)):
                count = width - j
                normal = (load(x, start + j, count) - mean) * reciprocal
                incoming = load(g, start + j, count)
                store(recent, j, load(recent, j, count) + incoming * normal, count)
                store(recent, width + j, load(recent, width + j, count) + incoming, count)
                scaled = incoming * load(gain, j, count)
                shift = shift + scaled
                stretch = stretch + scaled * normal
            shift = splat(x, total(shift)) / width
            stretch = splat(x, total(stretch)) / width
            for j in range(0, width, lanes(x)):
                count = width - j
                normal = (load(x, start + j, count) - mean) * reciprocal
                scaled = load(g, start + j, count) * load(gain, j, count)
                store(dx, start + j, (scaled - shift - normal * stretch) * reciprocal, count)
        for j in range(0, 2 * width, lanes(x)):
            add_widened(sums, j, load(recent, j, 2 * width - j), 2 * width - j)
            store(recent, j, 0, 2 * width - j)
