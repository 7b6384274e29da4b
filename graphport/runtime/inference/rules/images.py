"""Convolutions and pools."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.ir import Array
from graphport.ir.rewrite import attributes_of
from graphport.maths.windows import extents, same_pads
from graphport.runtime import fusion
from graphport.runtime.inference.rules.elementwise import mapped
from graphport.runtime.inference.rules.table import has_constant_parameters, rank_of, rule
from graphport.runtime.inference.traced import Traced
from graphport.runtime.kernels.forward import convolutions
from graphport.runtime.kernels.forward.layers import Layer
from graphport.runtime.kernels.forward.tape import Tape
from graphport.runtime.kernels.matmul import Sizes
from graphport.runtime.kernels.sliding import Sliding


def _is_image(node: ir.Node) -> bool:
    return 3 <= rank_of(node.inputs[0]) <= 5


def _channels_last(rank: int) -> Sizes:
    return 0, *range(2, rank), 1


def _image(tape: Tape, x: Traced) -> Layer:
    return x.in_order(tape, _channels_last(x.ndim))


def _window(
    x: Traced, kernel: Sequence[int], *, auto_pad: str = "NOTSET", ceil_mode: int = 0,
    strides: Sequence[int] = (), pads: Sequence[int] = (), dilations: Sequence[int] = (), **_: object,
) -> Sliding:  # fmt: skip
    rank = len(kernel)
    strides = strides or [1] * rank
    dilations = dilations or [1] * rank
    padding: list[Any] = list(pads or [0] * 2 * rank)
    if auto_pad.startswith("SAME"):
        padding = same_pads(x.shape[2:], kernel, strides, dilations)
        if auto_pad == "SAME_LOWER":
            padding = padding[rank:] + padding[:rank]
    elif ceil_mode:  # a last window may hang over the end, unless it would start in the padding
        for axis, extent in enumerate(extents(kernel, dilations)):
            padding[rank + axis] = min(padding[rank + axis] + strides[axis], extent) - 1
    return Sliding.over(x.shape[2:], kernel, strides, padding, dilations)


@rule("Conv", covers=lambda node: _is_image(node) and has_constant_parameters(node))
def _conv(tape: Tape, x: Traced, w: Array, bias: Array | None = None, *, group: int = 1, **movement: Any) -> Traced:
    window = _window(x, w.shape[2:], **movement)
    return Traced(convolutions.convolution(tape, _image(tape, x), window, w, bias, group), _channels_last(x.ndim))


def _is_plain_transposed(node: ir.Node) -> bool:
    given = attributes_of(node)
    is_plain = given.get("group", 1) == 1 and {*given.get("dilations", [1])} == {1}
    has_own_pads = given.get("auto_pad", "NOTSET") == "NOTSET" and "output_shape" not in given
    return is_plain and has_own_pads and _is_image(node) and has_constant_parameters(node)


@rule("ConvTranspose", covers=_is_plain_transposed)
def _conv_transpose(
    tape: Tape, x: Traced, w: Array, bias: Array | None = None,
    *, strides: Sequence[int] = (), pads: Sequence[int] = (), output_padding: Sequence[int] = (), **_: object,
) -> Traced:  # fmt: skip
    rank = x.ndim - 2
    ones = (1,) * rank
    steps = np.array(strides or ones)
    befores, afters = np.reshape(pads or [0] * 2 * rank, (2, rank))
    size = (np.array(x.shape[2:]) - 1) * steps + w.shape[2:] - befores - afters + (output_padding or 0)
    window = Sliding(
        tuple(size.tolist()), x.shape[2:], w.shape[2:], tuple(steps.tolist()), ones, tuple(befores.tolist())
    )
    return Traced(convolutions.transposed_convolution(tape, _image(tape, x), window, w, bias), _channels_last(x.ndim))


@rule("MaxPool", covers=_is_image)
def _max_pool(tape: Tape, x: Traced, *, kernel_shape: Sequence[int], **movement: Any) -> Traced:
    window = _window(x, kernel_shape, **movement)
    return Traced(convolutions.depthwise(tape, _image(tape, x), window, None), _channels_last(x.ndim))


def _counts_no_overhang(node: ir.Node) -> bool:
    return _is_image(node) and not (
        node.attributes.get_int("ceil_mode") and node.attributes.get_int("count_include_pad")
    )


@rule("AveragePool", covers=_counts_no_overhang)
def _average_pool(
    tape: Tape, x: Traced, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **movement: Any
) -> Traced:
    window = _window(x, kernel_shape, **movement)
    taps = math.prod(kernel_shape)
    shares = np.broadcast_to(np.float32(1 / taps), (*kernel_shape, x.shape[1]))
    means = Traced(convolutions.depthwise(tape, _image(tape, x), window, shares), _channels_last(x.ndim))
    if count_include_pad or not window.is_padded:
        return means
    inside = functools.reduce(np.multiply.outer, [_taps_inside(window, axis) for axis in range(len(kernel_shape))])
    return mapped(tape, _PRODUCT, [means, taps / inside])


_PRODUCT = fusion.Program([], {2: fusion.Instruction("multiply", (0, 1))}, [fusion.Result(2)])


def _taps_inside(window: Sliding, axis: int) -> Array:
    starts = np.arange(window.output[axis]) * window.strides[axis] - window.pads[axis]
    places = np.add.outer(starts, np.arange(window.kernel[axis]) * window.dilations[axis])
    return np.count_nonzero((places >= 0) & (places < window.input[axis]), axis=1)
