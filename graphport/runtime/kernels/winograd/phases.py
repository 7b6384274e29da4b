"""A strided convolution as a sum of plain ones, which Winograd's method can do.

With a stride of 2, the even taps read only every other line of the image, and the odd taps only the lines between. Each
such phase is a convolution with stride 1 and half the taps.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from graphport.runtime.kernels import memory, moves
from graphport.runtime.kernels.sliding import Sliding
from graphport.runtime.kernels.strided import contiguous

Lines = tuple[slice, ...]


class Phase(NamedTuple):
    pixels: Lines  # of the image, after its batch
    taps: Lines
    pads: tuple[int, ...]

    def image(self, x: np.ndarray) -> np.ndarray:
        return x[:, *self.pixels]

    def filters(self, w: np.ndarray, taps: int) -> np.ndarray:
        """With zeros after those that it lacks."""
        own = w[self.taps]
        shape = (*[taps] * len(self.taps), *w.shape[-2:])
        if own.shape == shape:
            return contiguous(own)
        padded = moves.zeros(shape, w.dtype)
        moves.assign(_corner(padded, own.shape), own)
        return padded


def taps_in_phase(sliding: Sliding) -> int:
    """The most on any axis."""
    return max(math.ceil(taps / stride) for taps, stride in zip(sliding.kernel, sliding.strides))


def phases_of(sliding: Sliding) -> Iterator[Phase]:
    by_axis = map(_phases_along, sliding.strides, sliding.pads)
    for axes in itertools.product(*by_axis):
        yield Phase(*zip(*axes))


def _phases_along(stride: int, pad: int) -> Iterator[tuple[slice, slice, int]]:
    """Tap t of output i reads the line `stride·i + t - pad`."""
    for first_tap in range(stride):
        shift, first_line = divmod(first_tap - pad, stride)
        yield slice(first_line, None, stride), slice(first_tap, None, stride), -shift


@contextmanager
def room_for(target: np.ndarray, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """A contiguous array of this shape for a kernel to fill. As much of it as fits ends up in the target."""
    if target.shape == shape and target.flags.c_contiguous:
        yield target
        return
    room = memory.empty(shape, target.dtype)
    yield room
    moves.assign(target, _corner(room, target.shape))


def _corner(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return array[tuple(map(slice, shape))]
