"""Convolution of channels-last images over 1 to 3 axes, forward and backward.

Weights are `[*kernel, in / groups, out]`, and pads are in ONNX's order: every axis's start, then every end. The work is
done by Winograd's method where that is less, and otherwise directly: a piece of the batch at a time is
padded, and multiplied where it lies through tables of its pixels' and taps' offsets.
"""

import math
from collections.abc import Sequence

import numpy as np

from graphport.runtime.kernels import depthwise, memory, winograd
from graphport.runtime.kernels.layout import column_sums
from graphport.runtime.kernels.matmul import FLOPS_PER_NANOSECOND, Matrices, offsets, product
from graphport.runtime.kernels.sliding import Piece, Sliding
from graphport.runtime.kernels.vector import lanes

Gradients = tuple[np.ndarray | None, np.ndarray | None, np.ndarray | None]


def conv_forward(
    x: np.ndarray,
    w: np.ndarray,
    b: np.ndarray | None = None,
    *,
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
    relu: bool = False,
) -> np.ndarray:
    """The cross-correlation of x with w, plus b, clipped at zero if `relu`. The shapes tell the number of groups."""
    sliding = _sliding(x, w, strides, pads, dilations)
    shape = (len(x), *sliding.output, w.shape[-1])
    if b is not None and (b.size != shape[-1] or b.dtype != w.dtype):
        raise ValueError(f"a {b.dtype} bias of shape {b.shape} does not fit {w.dtype} weights of shape {w.shape}")
    w = memory.flat(w).reshape(w.shape)
    b = None if b is None else memory.flat(b)
    y = memory.empty(shape, x.dtype)
    if _is_depthwise(x, w):
        depthwise.forward(sliding, x, w, b, relu, y)
    elif not (_suits_winograd(sliding, x, w) and winograd.forward(x, w, b, relu, sliding.pads, y)):
        _forward(sliding, x, w, b, relu, y)
    return y


def conv_backward(
    x: np.ndarray,
    w: np.ndarray,
    g: np.ndarray,
    *,
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
    wanted: Sequence[bool] = (True, True, True),
) -> Gradients:
    """The gradients of x, w and the bias, given g at the output. Those not `wanted` are None."""
    want_dx, want_dw, want_db = wanted
    sliding = _sliding(x, w, strides, pads, dilations)
    if (g.shape, g.dtype) != ((len(x), *sliding.output, w.shape[-1]), x.dtype):
        raise ValueError(f"a {g.dtype} gradient of shape {g.shape} does not fit an output of size {sliding.output}")
    w = memory.flat(w).reshape(w.shape)
    dx, dw = (memory.empty(like.shape, x.dtype) if want else None for like, want in ((x, want_dx), (w, want_dw)))
    suits = (want_dx or want_dw) and _suits_winograd(sliding, x, w, scatters=want_dx)
    if not (suits and winograd.backward(x, w, g, sliding.pads, dx, dw)):
        if dx is not None:
            (depthwise.input_gradient if _is_depthwise(x, w) else _input_gradient)(sliding, w, g, dx)
        if dw is not None:
            (depthwise.weight_gradient if _is_depthwise(x, w) else _weight_gradient)(sliding, x, g, dw)
    return dx, dw, column_sums(g) if want_db else None


def _sliding(
    x: np.ndarray, w: np.ndarray, strides: Sequence[int], pads: Sequence[int], dilations: Sequence[int]
) -> Sliding:
    inputs, outputs = w.shape[-2:]
    groups = _groups(x.shape[-1], w)
    if x.ndim != w.ndim or x.dtype != w.dtype or groups * inputs != x.shape[-1] or not groups or outputs % groups:
        raise ValueError(f"{w.dtype} weights of shape {w.shape} do not fit a {x.dtype} input of shape {x.shape}")
    return Sliding.over(x.shape[1:-1], w.shape[:-2], strides, pads, dilations)


def _is_depthwise(x: np.ndarray, w: np.ndarray) -> bool:
    return w.shape[-2:] == (1, x.shape[-1])


def _suits_winograd(sliding: Sliding, x: np.ndarray, w: np.ndarray, *, scatters: bool = False) -> bool:
    """Whether it applies and is less work. A result's channels cost whole vectors: those of x, if dx is scattered."""
    if {*sliding.kernel} != {3} or {*sliding.strides, *sliding.dilations} != {1} or w.shape[-2] != x.shape[-1]:
        return False
    shape = (len(x), *sliding.output)
    inputs, outputs = (max(size, lanes(x)) for size in w.shape[-2:])
    direct = math.prod(shape + sliding.kernel) * outputs * (x.shape[-1] + (inputs if scatters else x.shape[-1])) // 2
    return x.size > 0 and winograd.cost(shape, inputs, outputs) < direct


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


def _forward(sliding: Sliding, x: np.ndarray, w: np.ndarray, b: np.ndarray | None, relu: bool, y: np.ndarray) -> None:
    groups = _groups(x.shape[-1], w)
    weights = _by_group(w, groups)

    def convolve(piece: Piece) -> None:
        product(_patches(piece, x, groups), weights, _by_group(y[piece.output], groups), bias=b, relu=relu)

    sliding.for_outputs(convolve, len(x), x.shape[-1] + y.shape[-1], _nanoseconds(w, y))


def _weight_gradient(sliding: Sliding, x: np.ndarray, g: np.ndarray, dw: np.ndarray) -> None:
    groups = _groups(x.shape[-1], dw)

    def correlate(piece: Piece, share: np.ndarray, add: bool) -> None:
        data, starts, pixels, taps = _patches(piece, x, groups)
        gradients = _by_group(g[piece.output], groups)
        product(Matrices(data, starts, taps, pixels), gradients, _by_group(share, groups), accumulate=add)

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
    starts = offsets((math.prod(taps), groups), (width * w.shape[-1], outputs))
    weights = Matrices(memory.flat(w), starts, offsets((outputs,), (1,)), offsets((width,), (w.shape[-1],)))

    def scatter(piece: Piece, padded: np.ndarray, overlapping: bool) -> None:
        gradients = _by_group(g[piece.output], groups)._replace(starts=offsets((math.prod(taps), groups), (0, outputs)))
        starts = offsets((*taps, groups), (*piece.sliding.tap_steps(channels), inputs))
        target = Matrices(
            memory.flat(padded), starts, piece.sliding.pixels(len(padded), channels), offsets((width,), (1,))
        )
        product(gradients, weights, target, accumulate=overlapping)

    sliding.for_inputs(scatter, dx, channels + g.shape[-1], _nanoseconds(w, g))
