"""Picks the layers that compute a convolution of any kind. Images have their channels last, and weights are ONNX's."""

import itertools
import math

import numpy as np

from graphport.runtime.kernels import toom_cook
from graphport.runtime.kernels.forward.dense import Dense
from graphport.runtime.kernels.forward.depthwise import Depthwise
from graphport.runtime.kernels.forward.layers import FLOAT, Framed, Joined, Layer, Stored
from graphport.runtime.kernels.forward.pieces import RESIDENT, whole
from graphport.runtime.kernels.forward.routines import LANES
from graphport.runtime.kernels.forward.tape import Tape
from graphport.runtime.kernels.forward.windows import Convolution, source_for
from graphport.runtime.kernels.forward.winograd import TILES_PER_READING, Winograd, points_of
from graphport.runtime.kernels.matmul import Sizes
from graphport.runtime.kernels.memory import round_up
from graphport.runtime.kernels.sliding import Sliding

# Costs, in the time of one multiply-add
_MOVE = 16  # of transforming and packing one value, or of transforming one result
_FETCH = 14  # of a weight that comes from memory
_MOST_POINTS = 6  # along each of several axes; 8 is no faster there, and four times as inexact


def convolution(tape: Tape, x: Layer, window: Sliding, w: np.ndarray, bias: np.ndarray | None, group: int) -> Layer:
    outputs, inputs, *_ = w.shape
    if x.shape[-1] != inputs * group or outputs % group or (bias is not None and bias.shape != (outputs,)):
        raise ValueError(f"weights of {w.shape} in {group} groups do not fit {x.shape[-1]} channels")
    if group == 1:
        return _ungrouped(tape, x, window, _taps_first(w), bias)
    if inputs == 1 and outputs == group:
        return depthwise(tape, x, window, np.moveaxis(w[:, 0], 0, -1), bias)
    # Narrow groups would leave lanes idle, so neighbors become one, with zeros between them.
    together = max(size for size in range(1, group + 1) if group % size == 0 and (size - 1) * outputs < LANES * group)
    merged = tape.layouts.of(w, _merged_groups, group, together)
    return Convolution(source_for(tape, x, window, merged.nbytes), window, merged, bias=bias)


def depthwise(tape: Tape, x: Layer, window: Sliding, w: np.ndarray | None, bias: np.ndarray | None = None) -> Layer:
    """With weights [*kernel, channels], or with none for the maximum."""
    source = source_for(tape, x, window, 0)
    channels = x.shape[-1]
    if channels >= LANES:
        return Depthwise(source, window, w, bias=bias)
    widened = Framed(source, (*whole(x.shape[:-1]), slice(0, LANES)))
    w = None if w is None else tape.layouts.of(w, _widened)
    wide = Depthwise(widened, window, w, bias=None if bias is None else _widened(bias))
    return Stored(wide.stored(tape).array[..., :channels])


def transposed_convolution(tape: Tape, x: Layer, window: Sliding, w: np.ndarray, bias: np.ndarray | None) -> Layer:
    """`window` is that of the convolution from the result to x, undilated. Each phase of its strides is one of x."""
    source = x.stored(tape)
    result = tape.tensor([x.shape[0], *window.input, w.shape[1]])
    ones = (1,) * len(window.kernel)
    for phase in itertools.product(*map(range, window.strides)):
        out = result[:, *(slice(first, None, stride) for first, stride in zip(phase, window.strides))]
        shifts, firsts = zip(*(divmod(at + pad, stride) for at, pad, stride in zip(phase, window.pads, window.strides)))
        taps = w[:, :, *(slice(first, None, stride) for first, stride in zip(firsts, window.strides))]
        if not out.size:
            continue
        if not taps.size:
            Stored(np.broadcast_to(np.float32(0) if bias is None else bias, out.shape)).store(tape, out)
            continue
        kernel = taps.shape[2:]
        pads = tuple(size - 1 - shift for size, shift in zip(kernel, shifts))
        flipped = np.flip(taps, tuple(range(2, w.ndim))).swapaxes(0, 1)
        own = Sliding(window.output, out.shape[1:-1], kernel, ones, ones, pads)
        convolution(tape, source, own, flipped, bias, 1).store(tape, out)
    return Stored(result)


def _taps_first(w: np.ndarray) -> np.ndarray:
    return w.transpose(*range(2, w.ndim), 1, 0)


def _ungrouped(tape: Tape, x: Layer, window: Sliding, w: np.ndarray, bias: np.ndarray | None) -> Layer:
    *kernel, inputs, outputs = w.shape
    if {*kernel, *window.strides} == {1} and window.output == window.input and not any(window.pads):
        if x.appetite.overlaps and outputs > inputs:  # a window may follow, and could then not pull from this
            x = x.stored(tape)
        return Dense(x.as_source(tape, w.nbytes), w[(0,) * len(kernel)], bias=bias)
    ones = (1,) * len(kernel)
    tile = min([ones, *_winograd_tiles(window, inputs)], key=lambda tile: _cost(tile, x.shape[0], window, w))
    if tile == ones:
        return Convolution(source_for(tape, x, window, w.nbytes), window, w[None], bias=bias)
    source = x.as_source(tape) if isinstance(x, Joined) else x.stored(tape)
    if outputs >= LANES:
        return Winograd(source, window, w, tile, bias=bias)
    wide = Winograd(source, window, tape.layouts.of(w, _widened), tile, bias=None if bias is None else _widened(bias))
    return Stored(wide.stored(tape).array[..., :outputs])


def _winograd_tiles(window: Sliding, inputs: int) -> list[Sizes]:
    if {*window.strides, *window.dilations} != {1} or inputs < LANES:
        return []
    tiles = []
    for points in toom_cook.POSITIVE_POINTS:
        tile = tuple(1 if taps == 1 else points - taps + 1 for taps in window.kernel)
        if points > max(window.kernel) and (points <= _MOST_POINTS or math.prod(tile) == max(tile)):
            tiles.append(tile)
    return tiles


def _cost(tile: Sizes, batch: int, window: Sliding, w: np.ndarray) -> float:
    """A tile of one output stands for the direct method."""
    *_, inputs, outputs = w.shape
    tiles = batch * math.prod(math.ceil(size / step) for size, step in zip(window.output, tile))
    points = math.prod(points_of(tile, window.kernel))
    weights = points * inputs * round_up(outputs, LANES)
    is_direct = max(tile) == 1
    moves = points * tiles * _MOVE * (inputs / 2 if is_direct else 2 * (inputs + outputs))
    readings = 1 if FLOAT * weights <= RESIDENT else max(tiles / TILES_PER_READING / 4, 1)
    return moves + weights * math.hypot(round_up(tiles, 4), _FETCH * readings)


def _merged_groups(w: np.ndarray, group: int, together: int) -> np.ndarray:
    """The weights of each set of groups, as a block-diagonal matrix at every tap."""
    outputs, inputs, *kernel = w.shape
    by_group = w.reshape(group // together, together, outputs // group, inputs, *kernel)
    merged = np.zeros((*by_group.shape[:3], together, inputs, *kernel), np.float32)
    for member in range(together):
        merged[:, member, :, member] = by_group[:, member]
    by_set = merged.reshape(len(merged), -1, together * inputs, *kernel)
    return by_set.transpose(0, *range(3, by_set.ndim), 2, 1)


def _widened(array: np.ndarray) -> np.ndarray:
    return np.pad(array, [*[(0, 0)] * (array.ndim - 1), (0, LANES - array.shape[-1])])
