"""Convolutions over 1 to 3 axes by Winograd's F(4, 3) and F(4, 2), whose `phases` have 3 or 2 taps on each axis.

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
from contextlib import ExitStack

import numpy as np

from graphport.runtime.kernels import memory, moves, threads
from graphport.runtime.kernels.compiler import VECTOR_BYTES
from graphport.runtime.kernels.forking import Call, fork
from graphport.runtime.kernels.sliding import Sliding
from graphport.runtime.kernels.strided import contiguous
from graphport.runtime.kernels.winograd.descent import Share, Tensors, Weights, each_block
from graphport.runtime.kernels.winograd.phases import phases_of, room_for, taps_in_phase
from graphport.runtime.kernels.winograd.plan import TAPS, Plan, phase_cost, plan_for

COPY_COST = 12  # multiply-adds that take as long as copying one value
PHASE_MARGIN = 1.2 if VECTOR_BYTES == 64 else 1.05  # the count is this much too hopeful about phases, as measured


def applies_to(sliding: Sliding) -> bool:
    """Each phase needs a line and a tap. Filters that are thinner on one axis would be mostly zeros."""
    taps = taps_in_phase(sliding)
    axes = zip(sliding.input, sliding.kernel, sliding.strides)
    is_even = all(size >= stride and math.ceil(kernel / stride) == taps for size, kernel, stride in axes)
    return taps in TAPS and is_even and set(sliding.dilations) == {1}


def cost(sliding: Sliding, batch: int, inputs: int, outputs: int) -> int:
    """The work of a forward pass, in multiply-adds."""
    phases = math.prod(sliding.strides)
    work = phases * phase_cost((batch, *sliding.output), inputs, outputs, taps_in_phase(sliding))
    if phases == 1:
        return work
    copied = (batch * math.prod(sliding.input) + math.prod(sliding.kernel) * outputs) * inputs
    return round(PHASE_MARGIN * (work + COPY_COST * copied))


def forward(sliding: Sliding, x: np.ndarray, w: np.ndarray, bias: np.ndarray | None, relu: bool, y: np.ndarray) -> bool:
    """Fill y, and say whether it is finite.

    The method spreads a NaN or an infinity over a whole tile, so then the caller has to convolve directly.
    """
    inputs, outputs = w.shape[-2:]
    taps = taps_in_phase(sliding)
    weights = Weights(first=0, tap_step=inputs * outputs, input_step=outputs, output_step=1)
    phases = list(phases_of(sliding))
    for phase in phases:
        image = phase.image(x)
        plan = plan_for(image.shape, y.shape, phase.pads, taps, x.dtype, convolve=True, correlate=False)
        job = _Job(plan, image, phase.filters(w, taps), weights, y.shape)
        if phase is phases[0]:
            job.convolve_into(y, bias, relu and phase is phases[-1])
        else:
            job.convolve_into(y, relu=relu and phase is phases[-1], accumulate=True)
        if not job.run():
            return False
    return True


def backward(
    sliding: Sliding, x: np.ndarray, w: np.ndarray, g: np.ndarray, dx: np.ndarray | None, dw: np.ndarray | None
) -> bool:
    """Fill the gradients that are not None, and say whether they are finite."""
    inputs, outputs = w.shape[-2:]
    taps = taps_in_phase(sliding)
    tap = inputs * outputs
    for phase in phases_of(sliding):
        image = phase.image(x)
        filters = phase.filters(w, taps)
        flipped = Weights(first=filters.size - tap, tap_step=-tap, input_step=1, output_step=outputs)
        pads = tuple(taps - 1 - pad for pad in phase.pads)
        plan = plan_for(g.shape, image.shape, pads, taps, g.dtype, convolve=dx is not None, correlate=dw is not None)
        job = _Job(plan, g, filters, flipped, image.shape)
        with ExitStack() as rooms:
            if dx is not None:
                job.convolve_into(rooms.enter_context(room_for(phase.image(dx), image.shape)))
            if dw is not None:
                job.correlate_into(rooms.enter_context(room_for(dw[phase.taps], filters.shape)), partner=image)
            if not job.run():
                return False
    return True


class _Job:
    """One descent over an image. It convolves, correlates or does both, as its plan was made to."""

    def __init__(
        self, plan: Plan, image: np.ndarray, w: np.ndarray, weights: Weights, result_shape: Sequence[int]
    ) -> None:
        self._plan = plan
        self._image = _in_blocks(image, plan.inputs)
        self._w = memory.flat(w)
        self._weights = weights
        self._taps = (0,) * len(w)
        self._input_blocks = image.shape[-1] // plan.inputs
        self._output_blocks = result_shape[-1] // plan.outputs
        unused = np.empty(0, image.dtype)
        self._result = unused
        self._result_in_blocks = unused
        self._bias = unused
        self._partner = unused
        self._dw = unused
        self._relu = False
        self._accumulate = False
        self._partial_dws: list[np.ndarray] = []

    def convolve_into(
        self, result: np.ndarray, bias: np.ndarray | None = None, relu: bool = False, accumulate: bool = False
    ) -> None:
        self._result = memory.flat(result)
        self._result_in_blocks = self._result
        if self._output_blocks > 1:
            self._result_in_blocks = memory.empty(result.size, result.dtype)
            if accumulate:
                self._result_in_blocks = _in_blocks(result, self._plan.outputs)
        if bias is not None:  # repeated, so that each block has a whole line of it
            pixels_in_line = math.prod(result.shape[2:-1])
            by_block = bias.reshape(self._output_blocks, 1, -1)
            lines = memory.empty((self._output_blocks, pixels_in_line, by_block.shape[-1]), bias.dtype)
            self._bias = moves.assign(lines, by_block).ravel()
        self._relu = relu
        self._accumulate = accumulate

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
        finish = self._bias, self._relu, self._accumulate
        return self._taps, tensors, self._weights, *finish, share, self._plan.axes, self._plan.tables, scratch


def _in_blocks(array: np.ndarray, channels: int) -> np.ndarray:
    """The whole of each block of channels, one after another."""
    by_block = array.reshape(*array.shape[:-1], -1, channels)
    return memory.flat(contiguous(np.moveaxis(by_block, -2, 0)))
