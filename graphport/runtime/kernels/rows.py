"""Kernels that work on a row at a time, while it is in the level-1 cache: softmax, layer norm and scattered sums."""

import math
from collections.abc import Callable

import numpy as np

from graphport.runtime.kernels import memory, moves
from graphport.runtime.kernels.compiler import Floats, Native, Offsets, Register, compiled
from graphport.runtime.kernels.forking import Call, Mailbox, call_alone, fork, offer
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


def softmax(x: np.ndarray, *, axis: int = -1, logarithm: bool = False) -> np.ndarray:
    rows = np.moveaxis(x, axis, -1)
    width = rows.shape[-1]
    y = memory.empty(rows.shape, x.dtype)
    _for_rows(softmax_rows, width, [rows, y], lambda: (width, logarithm))
    return np.moveaxis(y, -1, axis)


def log_softmax(x: np.ndarray, *, axis: int = -1) -> np.ndarray:
    return softmax(x, axis=axis, logarithm=True)


def layer_norm(
    x: np.ndarray, gain: np.ndarray, bias: np.ndarray | None = None, *, epsilon: float = 1e-5, **implied: int
) -> np.ndarray:
    """Normalizes over the last axes. The gain's shape says which, so ONNX's `axis` is implied."""
    y = memory.empty(x.shape, x.dtype)
    gains = _parameter(gain, x)
    biases = moves.zeros(gain.size, x.dtype) if bias is None else _parameter(bias.reshape(gain.shape), x)
    _for_rows(normalize_rows, gain.size, [x, y], lambda: (gains, biases, epsilon))
    return y


def layer_norm_bp(x: np.ndarray, gain: np.ndarray, *others: np.ndarray | None, epsilon: float) -> list[np.ndarray]:
    """`others` are the bias, if there is one, and then the incoming gradient."""
    *bias, g = (array for array in others if array is not None)
    dx = memory.empty(x.shape, x.dtype)
    gains = _parameter(gain, x)
    partial_sums = []

    def further_arguments() -> Call:
        recent = moves.zeros(2 * gain.size, x.dtype)
        sums = moves.zeros(2 * gain.size, np.float64)
        partial_sums.append(sums)
        return gains, epsilon, recent, sums

    _for_rows(_normalize_backward, gain.size, [x, g, dx], further_arguments)
    sums = moves.copied(moves.added_up(partial_sums), x.dtype).reshape(2, *gain.shape)
    return [dx, *sums[: 1 + len(bias)]]


def scatter_add(x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    wrong = indices[(indices < -len(x)) | (indices >= len(x))]
    if wrong.size:
        raise IndexError(f"the index {wrong[0]} is out of range for {len(x)} rows")
    y = memory.empty(x.shape, x.dtype)
    rows = np.where(indices < 0, indices + len(x), indices).astype(np.intp).ravel()
    moves.assign(y, x)
    call_alone(_add_rows, memory.flat(y), rows, memory.flat(contiguous(updates)), math.prod(x.shape[1:]))
    return y


def _parameter(array: np.ndarray, x: np.ndarray) -> np.ndarray:
    if array.shape != x.shape[x.ndim - array.ndim :] or array.dtype != x.dtype:
        raise ValueError(f"{array.dtype} of shape {array.shape} does not fit the end of {x.dtype} {x.shape}")
    return memory.flat(array)


def _for_rows(kernel: Native, width: int, tensors: list[np.ndarray], others: Callable[[], Call]) -> None:
    """Share the rows among threads. `others` gives each one's further arguments."""
    like = tensors[0]
    if any(tensor.shape != like.shape or tensor.dtype != like.dtype for tensor in tensors):
        raise ValueError(f"expected {like.dtype} of shape {like.shape}, but got {[tensor.shape for tensor in tensors]}")
    arrays = [memory.flat(contiguous(tensor)) for tensor in tensors]
    nanoseconds = len(tensors) * like.nbytes / BYTES_PER_NANOSECOND

    def some_rows(start: int, stop: int) -> Call:
        return *(array[start:stop] for array in arrays), *others()

    fork(kernel, some_rows, like.size, nanoseconds, multiple=width or 1)


@compiled
def _add_rows(mailbox: Mailbox, y: Floats, rows: Offsets, updates: Floats, width: int) -> None:
    offer(mailbox)
    for i in range(len(rows)):
        for j in range(0, width, lanes(y)):
            at = rows[i] * width + j
            count = width - j
            store(y, at, load(y, at, count) + load(updates, i * width + j, count), count)


@compiled
def softmax_rows(mailbox: Mailbox, x: Floats, y: Floats, width: int, logarithm: bool) -> None:
    offer(mailbox)
    for start in range(0, len(x), maximum(width, 1)):
        softmax_row(part(x, start, width), part(y, start, width), logarithm)


@compiled
def softmax_row(x: Floats, y: Floats, logarithm: bool) -> None:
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
    if logarithm:
        log_whole = log(whole)
        for j in range(0, width, lanes(x)):
            store(y, j, load(x, j, width - j) - peak - log_whole, width - j)
    else:
        reciprocal = 1 / whole
        for j in range(0, width, lanes(x)):
            store(y, j, load(y, j, width - j) * reciprocal, width - j)


@compiled
def _moments(row: Floats, epsilon: float) -> tuple[Register, Register]:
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
def normalize_rows(mailbox: Mailbox, x: Floats, y: Floats, gain: Floats, bias: Floats, epsilon: float) -> None:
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
    mailbox: Mailbox, x: Floats, g: Floats, dx: Floats, gain: Floats, epsilon: float, recent: Floats, sums: Floats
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
                shift += scaled
                stretch += scaled * normal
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
