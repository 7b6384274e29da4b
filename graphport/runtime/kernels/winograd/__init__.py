"""Convolutions with 3 taps and stride 1 on each of 1 to 3 axes, by Winograd's F(4, 3).

Along one axis, 4 outputs of 3 taps take 6 products in place of 12: expand 6 lines of the image and the 3 taps into
their values at 6 points, multiply point by point, and contract the products into 4 lines. Each of those products is a
convolution over the remaining axes, so the method recurses, and at the bottom it is a matrix product over channels.
Three axes need an eighth of the multiplications. Each level works on a chunk of tiles at a time, and that keeps the
expanded data in the cache.

The input's gradient is the convolution of g with the flipped weights. The weights' gradient pairs that same expanded g
with an expansion of x, so one descent gives both.
"""

import math
from collections.abc import Sequence

import numpy as np

from graphport.runtime.kernels import memory, moves, threads
from graphport.runtime.kernels.forking import Call, fork
from graphport.runtime.kernels.strided import contiguous
from graphport.runtime.kernels.winograd.descent import Share, Taps, Tensors, each_block
from graphport.runtime.kernels.winograd.plan import TAPS, Plan, cost, plan_for

__all__ = ["backward", "cost", "forward"]


def forward(
    x: np.ndarray, w: np.ndarray, bias: np.ndarray | None, relu: bool, pads: Sequence[int], y: np.ndarray
) -> bool:
    """Fill y, given the pads before each axis, and say whether it is finite.

    The method spreads a NaN or an infinity over a whole tile, so then the caller has to convolve directly.
    """
    inputs, outputs = w.shape[-2:]
    taps = Taps(first=0, tap_step=inputs * outputs, input_step=outputs, output_step=1)
    plan = plan_for(x.shape, y.shape, tuple(pads), x.dtype, convolve=True, correlate=False)
    job = _Job(plan, x, w, taps, y.shape)
    job.convolve_into(y, bias, relu)
    return job.run()


def backward(
    x: np.ndarray, w: np.ndarray, g: np.ndarray, pads: Sequence[int], dx: np.ndarray | None, dw: np.ndarray | None
) -> bool:
    """Fill the gradients that are not None, and say whether they are finite."""
    inputs, outputs = w.shape[-2:]
    tap = inputs * outputs
    flipped = Taps(first=w.size - tap, tap_step=-tap, input_step=1, output_step=outputs)
    flipped_pads = tuple(TAPS - 1 - pad for pad in pads)
    plan = plan_for(g.shape, x.shape, flipped_pads, g.dtype, convolve=dx is not None, correlate=dw is not None)
    job = _Job(plan, g, w, flipped, x.shape)
    if dx is not None:
        job.convolve_into(dx)
    if dw is not None:
        job.correlate_into(dw, partner=x)
    return job.run()


class _Job:
    """One descent over an image. It convolves, correlates or does both, as its plan was made to."""

    def __init__(self, plan: Plan, image: np.ndarray, w: np.ndarray, taps: Taps, result_shape: Sequence[int]) -> None:
        self._plan = plan
        self._image = _in_blocks(image, plan.inputs)
        self._w = memory.flat(w)
        self._taps = taps
        self._input_blocks = image.shape[-1] // plan.inputs
        self._output_blocks = result_shape[-1] // plan.outputs
        unused = np.empty(0, image.dtype)
        self._result = unused
        self._result_in_blocks = unused
        self._bias = unused
        self._partner = unused
        self._dw = unused
        self._relu = False
        self._partial_dws: list[np.ndarray] = []

    def convolve_into(self, result: np.ndarray, bias: np.ndarray | None = None, relu: bool = False) -> None:
        self._result = memory.flat(result)
        self._result_in_blocks = self._result
        if self._output_blocks > 1:
            self._result_in_blocks = memory.empty(result.size, result.dtype)
        if bias is not None:  # repeated, so that each block has a whole line of it
            pixels_in_line = math.prod(result.shape[2:-1])
            by_block = bias.reshape(self._output_blocks, 1, -1)
            lines = memory.empty((self._output_blocks, pixels_in_line, by_block.shape[-1]), bias.dtype)
            self._bias = moves.assign(lines, by_block).ravel()
        self._relu = relu

    def correlate_into(self, dw: np.ndarray, partner: np.ndarray) -> None:
        self._dw = memory.flat(dw)
        self._partner = _in_blocks(partner, self._plan.outputs)

    def run(self) -> bool:
        """Says whether the results are finite."""
        plan = self._plan
        blocks = self._output_blocks
        if blocks > plan.slabs or (blocks > 1 and blocks % threads.count() == 0):
            poisons = fork(each_block, self._some_blocks, blocks, plan.nanoseconds)
        else:
            poisons = fork(each_block, self._some_tiles, plan.slabs, plan.nanoseconds)
        moves.added_up([self._dw, *self._partial_dws])
        if self._result_in_blocks is not self._result:
            by_block = self._result_in_blocks.reshape(blocks, -1, plan.outputs)
            moves.assign(self._result.reshape(-1, blocks, plan.outputs), by_block.swapaxes(0, 1))
        return sum(poisons) == 0

    def _some_blocks(self, start: int, stop: int) -> Call:
        return self._call(Share(self._input_blocks, self._output_blocks, start, stop, 0, self._plan.slabs), self._dw)

    def _some_tiles(self, start: int, stop: int) -> Call:
        """Every tile adds to all of dw, so each call after the first sums its own."""
        dw = self._dw
        if start:
            dw = memory.empty(dw.size, dw.dtype)
            self._partial_dws.append(dw)
        return self._call(Share(self._input_blocks, self._output_blocks, 0, self._output_blocks, start, stop), dw)

    def _call(self, share: Share, dw: np.ndarray) -> Call:
        tensors = Tensors(self._image, self._w, self._result_in_blocks, self._partner, dw)
        scratch = memory.workspace(self._plan.workspace, dw.dtype)
        return tensors, self._taps, self._bias, self._relu, share, self._plan.axes, self._plan.tables, scratch


def _in_blocks(array: np.ndarray, channels: int) -> np.ndarray:
    """The whole of each block of channels, one after another."""
    return memory.flat(contiguous(array.reshape(-1, array.shape[-1] // channels, channels).swapaxes(0, 1)))
