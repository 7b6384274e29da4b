"""The compiled part: down through the axes, with matrix products at the bottom."""

from typing import NamedTuple

import numpy as np

from graphport.runtime.kernels.compiler import Floats, Memory, Offsets, Scalar, compiled, like_first, primitive
from graphport.runtime.kernels.forking import Mailbox, offer
from graphport.runtime.kernels.matmul import multiply, pack, panel_pitch
from graphport.runtime.kernels.vector import lanes, load, part, store, where
from graphport.runtime.kernels.winograd.plan import (
    CHUNK,
    DW_AXIS,
    IMAGE_AXIS,
    NEXT_LEVEL,
    OFFSET,
    OUTPUTS,
    PITCH,
    PLANE,
    RESULT_AXIS,
    RUN,
    TILES,
    WEIGHTS_AXIS,
    Tables,
)
from graphport.runtime.kernels.winograd.transforms import (
    contract_flipped_filter,
    contract_output,
    expand_filter,
    expand_image,
    expand_output,
)

Taps = tuple[int, ...]  # with a member for each tap along an axis


class Tensors(NamedTuple):
    """`result` is `image` convolved with `w`, and `dw` is `image` correlated with `partner`. Empty ones are unused."""

    image: Floats
    w: Floats
    result: Floats
    partner: Floats
    dw: Floats


class Weights(NamedTuple):
    """Where the weights lie: the offset of the first tap, and the step to the next tap and channel."""

    first: int
    tap_step: int
    input_step: int
    output_step: int


class Share(NamedTuple):
    """One call's part of the job: some of the blocks of output channels, and some of the tiles."""

    input_blocks: int
    output_blocks: int
    first_block: int
    last_block: int
    first_tile: int
    last_tile: int


class _Finish(NamedTuple):
    """What is done as results are written."""

    bias: Floats
    relu: bool
    add_to_result: bool
    add_to_dw: bool


@compiled
def each_block(
    mailbox: Mailbox, taps: Taps, tensors: Tensors, weights: Weights, bias: Floats, relu: bool, accumulate: bool,
    share: Share, axes: Offsets, tables: Tables, scratch: Floats,
) -> float:  # fmt: skip
    """Pack each block of the weights, descend with it, and put its gradient in place. Returns as `_descend` does."""
    offer(mailbox)
    image, w, result, partner, dw = tensors
    input_blocks, output_blocks, first_block, last_block, first_tile, last_tile = share
    inputs = len(tables.inputs)
    outputs = len(tables.outputs)
    tap_count = len(w) // (input_blocks * inputs * output_blocks * outputs)
    packed = part(scratch, 0, len(taps) * axes[WEIGHTS_AXIS + RUN])
    dw_block = part(scratch, len(packed), len(taps) * axes[DW_AXIS + RUN])
    if outputs % panel_pitch(w, outputs):  # so that no time is lost on denormal rubbish in the last panel
        for i in range(0, len(packed), lanes(w)):
            store(packed, i, 0)
    poison = 0.0
    for j in range(first_block, last_block):
        for k in range(input_blocks):
            if len(result):
                corner = weights.first + k * inputs * weights.input_step + j * outputs * weights.output_step
                for tap in range(tap_count):
                    source = part(w, corner + tap * weights.tap_step)
                    pack(source, weights.input_step, weights.output_step, inputs, outputs, _nth(packed, tap, tap_count))
            block = Tensors(
                _nth(image, k, input_blocks),
                packed,
                _nth(result, j, output_blocks),
                _nth(partner, j, output_blocks),
                dw_block,
            )
            # The first block of input channels adds the bias, and the last one clips.
            own_bias = _nth(bias, j, output_blocks) if k == 0 else part(bias, 0, 0)
            no = np.bool_(False)
            finish = _Finish(own_bias, relu and k == input_blocks - 1, accumulate or k > 0, no)  # type: ignore[arg-type]
            poison += _descend(taps, block, finish, first_tile, last_tile, axes, tables, scratch)
            if len(dw):
                for tap in range(tap_count):
                    for row in range(outputs):
                        whole_row = (tap * output_blocks + j) * outputs + row
                        target = part(dw, (whole_row * input_blocks + k) * inputs)
                        source = part(dw_block, (tap * outputs + row) * inputs)
                        for i in range(0, inputs, lanes(w)):
                            store(target, i, load(source, i, inputs - i), inputs - i)
    return poison


@compiled
def _descend(
    taps: Taps, tensors: Tensors, finish: _Finish, first: int, last: int, axes: Offsets, tables: Tables, scratch: Floats
) -> float:
    """Do tiles `first` to `last` of the level that `axes` starts with. The result is zero if all were finite."""
    image_axis = part(axes, IMAGE_AXIS)
    result_axis = part(axes, RESULT_AXIS)
    weights_axis = part(axes, WEIGHTS_AXIS)
    dw_axis = part(axes, DW_AXIS)
    deeper = part(axes, NEXT_LEVEL)
    inputs = len(tables.inputs)
    outputs = len(tables.outputs)
    no_bias = part(scratch, 0, 0)
    convolve = len(tensors.w) > 0
    correlate = len(tensors.dw) > 0
    poison = 0.0
    if convolve:
        expand_filter(taps, tensors.w, scratch, weights_axis, 0, 1)
    chunks = -((first - last) // image_axis[CHUNK])
    for chunk in range(chunks):
        start = first + (last - first) * chunk // chunks
        count = first + (last - first) * (chunk + 1) // chunks - start
        expand_image(taps, tensors.image, scratch, image_axis, start, count)
        if correlate:
            expand_output(taps, tensors.partner, scratch, result_axis, start, count)
        for point in range(OUTPUTS + len(taps) - 1):
            image = _at(scratch, image_axis, point, True)
            w = _at(scratch, weights_axis, point, convolve)
            result = _at(scratch, result_axis, point, True)  # takes the partner's place, once that has been used
            dw = _at(scratch, dw_axis, point, correlate)
            if len(deeper):
                # Bare constants would give the call a signature of its own.
                no = np.bool_(False)
                plainly = _Finish(no_bias, no, no, chunk > 0)  # type: ignore[arg-type]
                here = Tensors(image, w, result, result, dw)
                _descend(taps, here, plainly, np.intp(0), count * deeper[TILES], deeper, tables, scratch)
                continue
            # At the bottom each tensor is a matrix, and the images have a row for each tile.
            image_rows = part(tables.image_rows, 0, count)
            result_rows = part(tables.result_rows, 0, count)
            if correlate:
                multiply(
                    result, tables.outputs, result_rows,
                    image, image_axis[PITCH], 1,
                    dw, tables.dw_rows, inputs,
                    no_bias, chunk > 0, False,
                )  # fmt: skip
            if convolve:
                multiply(
                    image, image_rows, tables.inputs,
                    w, panel_pitch(w, outputs), inputs,
                    result, result_rows, outputs,
                    no_bias, False, False,
                )  # fmt: skip
        if convolve:
            poison += contract_output(
                taps, tensors.result, scratch, result_axis, start, count, finish.bias, finish.add_to_result, finish.relu
            )
    if correlate:
        poison += contract_flipped_filter(taps, tensors.dw, scratch, dw_axis, 0, 1, no_bias, finish.add_to_dw, False)
    return poison


@primitive(like_first)
def _nth(array: Memory, index: Scalar, parts: Scalar) -> Memory:
    size = array.size // parts
    return part(array, size * index, size)


@primitive(like_first)
def _at(scratch: Memory, axis: Memory, point: Scalar, is_used: Scalar) -> Memory:
    """A tensor's values at one point, or an empty array if it is not used."""
    return part(scratch, axis[OFFSET] + point * axis[PLANE], where(is_used, axis[PLANE], 0))
