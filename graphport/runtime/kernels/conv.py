"""Convolution of channels-last images over 1 to 3 axes, forward and backward.

Weights are `[*kernel, in / groups, out]`, and pads are in ONNX's order: every axis's start, then every end. The work is
done by Winograd's method where that is less, and otherwise directly: a piece of the batch at a time is
padded, and multiplied where it lies through tables of its pixels' and taps' offsets.
"""

import math
from collections.abc import Sequence
from typing import Unpack

import numpy as np

from graphport.runtime.kernels import depthwise, memory, moves, winograd
from graphport.runtime.kernels.layout import column_sums
from graphport.runtime.kernels.matmul import FLOPS_PER_NANOSECOND, Matrices, offsets, product
from graphport.runtime.kernels.sliding import Movement, Piece, Sliding
from graphport.runtime.kernels.vector import lanes

Gradients = tuple[np.ndarray | None, np.ndarray | None, np.ndarray | None]


def conv_forward(
    x: np.ndarray,
    w: np.ndarray,
    b: np.ndarray | None = None,
    *,
    relu: bool = False,
    ceiling: float = math.inf,
    **movement: Unpack[Movement],
) -> np.ndarray:
    """The cross-correlation of x with w, plus b, from 0 to `ceiling` if `relu`. The shapes tell how many groups."""
    sliding = _sliding(x, w, movement)
    shape = (len(x), *sliding.output, w.shape[-1])
    if b is not None and (b.size != shape[-1] or b.dtype != w.dtype):
        raise ValueError(f"a {b.dtype} bias of shape {b.shape} does not fit {w.dtype} weights of shape {w.shape}")
    w = memory.flat(w).reshape(w.shape)
    b = None if b is None else memory.flat(b)
    y = memory.empty(shape, x.dtype)
    if _is_depthwise(x, w):
        depthwise.forward(sliding, x, w, b, (0.0 if relu else -math.inf, ceiling), y)
    elif not (_suits_winograd(sliding, x, w) and winograd.forward(sliding, x, w, b, relu, y)):
        _forward(sliding, x, w, b, relu, ceiling, y)
    elif ceiling < math.inf:
        moves.combine(np.minimum, y, moves.number(ceiling, y.dtype))
    return y


def conv_backward(
    x: np.ndarray,
    w: np.ndarray,
    g: np.ndarray,
    *,
    wanted: Sequence[bool] = (True, True, True),
    **movement: Unpack[Movement],
) -> Gradients:
    """The gradients of x, w and the bias, given g at the output. Those not `wanted` are None."""
    want_dx, want_dw, want_db = wanted
    sliding = _sliding(x, w, movement)
    if g.shape != (len(x), *sliding.output, w.shape[-1]) or g.dtype != x.dtype:
        raise ValueError(f"a {g.dtype} gradient of shape {g.shape} does not fit an output of size {sliding.output}")
    w = memory.flat(w).reshape(w.shape)
    dx = memory.empty(x.shape, x.dtype) if want_dx else None
    dw = memory.empty(w.shape, x.dtype) if want_dw else None
    suits = (want_dx or want_dw) and _suits_winograd(sliding, x, w, scatters=want_dx)
    if not (suits and winograd.backward(sliding, x, w, g, dx, dw)):
        _backward_directly(sliding, x, w, g, dx, dw)
    db = column_sums(g) if want_db else None
    return dx, dw, db


def input_gradient(shape: Sequence[int], w: np.ndarray, g: np.ndarray, **movement: Unpack[Movement]) -> np.ndarray:
    """The gradient of an input of this shape, whose values it does not depend on."""
    unread = np.broadcast_to(np.zeros((), g.dtype), shape)
    dx, _, _ = conv_backward(unread, w, g, wanted=(True, False, False), **movement)
    assert dx is not None
    return dx


def _backward_directly(
    sliding: Sliding, x: np.ndarray, w: np.ndarray, g: np.ndarray, dx: np.ndarray | None, dw: np.ndarray | None
) -> None:
    is_depthwise = _is_depthwise(x, w)
    if dx is not None:
        fill_dx = depthwise.input_gradient if is_depthwise else _input_gradient
        fill_dx(sliding, w, g, dx)
    if dw is not None:
        fill_dw = depthwise.weight_gradient if is_depthwise else _weight_gradient
        fill_dw(sliding, x, g, dw)


def _sliding(x: np.ndarray, w: np.ndarray, movement: Movement) -> Sliding:
    inputs, outputs = w.shape[-2:]
    groups = _groups(x.shape[-1], w)
    channels_fit = groups > 0 and groups * inputs == x.shape[-1] and outputs % groups == 0
    if x.ndim != w.ndim or x.dtype != w.dtype or not channels_fit:
        raise ValueError(f"{w.dtype} weights of shape {w.shape} do not fit a {x.dtype} input of shape {x.shape}")
    return Sliding.over(x.shape[1:-1], w.shape[:-2], **movement)


def _is_depthwise(x: np.ndarray, w: np.ndarray) -> bool:
    return w.shape[-2:] == (1, x.shape[-1])


def _suits_winograd(sliding: Sliding, x: np.ndarray, w: np.ndarray, *, scatters: bool = False) -> bool:
    """Whether it applies and is less work. A result's channels cost whole vectors: those of x, if dx is scattered."""
    channels = x.shape[-1]
    if not (winograd.applies_to(sliding) and w.shape[-2] == channels and x.size and math.prod(sliding.output)):
        return False
    shape = (len(x), *sliding.output)
    inputs = max(channels, lanes(x))
    outputs = max(w.shape[-1], lanes(x))
    direct_inputs = (channels + inputs) / 2 if scatters else channels
    direct_cost = math.prod(shape + sliding.kernel) * direct_inputs * outputs
    return winograd.cost(sliding, len(x), inputs, outputs) < direct_cost


def _groups(channels: int, w: np.ndarray) -> int:
    return channels // w.shape[-2] if w.shape[-2] else 1


def _nanoseconds(w: np.ndarray, y: np.ndarray) -> float:
    return 2 * math.prod(y.shape[:-1]) * w.size / FLOPS_PER_NANOSECOND


def _by_group(array: np.ndarray, groups: int) -> Matrices:
    """An array as a matrix for each group of its last axis, with a row for each index of the others."""
    width = array.shape[-1] // groups
    rows = offsets((math.prod(array.shape[:-1]),), (array.shape[-1],))
    return Matrices(memory.flat(array), offsets((groups,), (width,)), rows, offsets((width,), (1,)))


def _patches(piece: Piece, x: np.ndarray, groups: int) -> Matrices:
    """For each group, a matrix with a row for each output pixel and a column for each tap and channel."""
    sliding = piece.sliding
    padded = piece.padded(x)
    channels = x.shape[-1]
    starts = offsets((groups,), (channels // groups,))
    rows = sliding.pixels(len(padded), channels)
    columns = offsets((*sliding.kernel, channels // groups), (*sliding.tap_steps(channels), 1))
    return Matrices(memory.flat(padded), starts, rows, columns)


def _forward(
    sliding: Sliding, x: np.ndarray, w: np.ndarray, b: np.ndarray | None, relu: bool, ceiling: float, y: np.ndarray
) -> None:
    groups = _groups(x.shape[-1], w)
    weights = _by_group(w, groups)

    def convolve(piece: Piece) -> None:
        product(
            _patches(piece, x, groups), weights, _by_group(y[piece.output], groups), bias=b, relu=relu, ceiling=ceiling
        )

    sliding.for_outputs(convolve, len(x), x.shape[-1] + y.shape[-1], _nanoseconds(w, y))


def _weight_gradient(sliding: Sliding, x: np.ndarray, g: np.ndarray, dw: np.ndarray) -> None:
    groups = _groups(x.shape[-1], dw)

    def correlate(piece: Piece, share: np.ndarray, add: bool) -> None:
        patches = _patches(piece, x, groups)
        transposed = Matrices(patches.data, patches.starts, rows=patches.columns, columns=patches.rows)
        gradients = _by_group(g[piece.output], groups)
        product(transposed, gradients, _by_group(share, groups), accumulate=add)

    sliding.sum_over_outputs(correlate, dw, len(x), x.shape[-1] + g.shape[-1], _nanoseconds(dw, g))


def _input_gradient(sliding: Sliding, w: np.ndarray, g: np.ndarray, dx: np.ndarray) -> None:
    """Each tap adds g times its transposed weights to the pixels that it read."""
    channels = dx.shape[-1]
    groups = _groups(dx.shape[-1], w)
    inputs = w.shape[-2]
    outputs = w.shape[-1] // groups
    # Adjacent taps on the last axis read adjacent channels, so one product serves them all. That fills the vectors.
    merged = sliding.kernel[-1] if groups == 1 and sliding.dilations[-1] == 1 else 1
    taps = (*sliding.kernel[:-1], sliding.kernel[-1] // merged)
    width = merged * inputs
    stack = (math.prod(taps), groups)
    weights = Matrices(
        memory.flat(w),
        starts=offsets(stack, (width * w.shape[-1], outputs)),
        rows=offsets((outputs,), (1,)),
        columns=offsets((width,), (w.shape[-1],)),
    )

    def scatter(piece: Piece, padded: np.ndarray, overlapping: bool) -> None:
        gradients = _by_group(g[piece.output], groups)._replace(starts=offsets(stack, (0, outputs)))
        target = Matrices(
            memory.flat(padded),
            starts=offsets((*taps, groups), (*piece.sliding.tap_steps(channels), inputs)),
            rows=piece.sliding.pixels(len(padded), channels),
            columns=offsets((width,), (1,)),
        )
        product(gradients, weights, target, accumulate=overlapping)

    sliding.for_inputs(scatter, dx, channels + g.shape[-1], _nanoseconds(w, g))
