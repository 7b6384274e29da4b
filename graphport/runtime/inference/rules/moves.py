"""Ops that only move data. Most give a view, and record nothing."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.ir import Array
from graphport.runtime import direct
from graphport.runtime.inference.rules.resampling import resampled
from graphport.runtime.inference.rules.table import constant_input, rank_of, rule
from graphport.runtime.inference.traced import Operand, Traced
from graphport.runtime.kernels.forward.layers import Joined
from graphport.runtime.kernels.forward.resampling import Taps
from graphport.runtime.kernels.forward.tape import Tape


@rule("Transpose")
def _transpose(tape: Tape, x: Traced, *, perm: Sequence[int] = ()) -> Traced:
    sources = list(perm or reversed(range(x.ndim)))
    return Traced(x.layer, tuple(sources.index(axis) for axis in x.order))


@rule("Identity")
def _identity(tape: Tape, x: Traced) -> Traced:
    return x


def _outline(x: Traced) -> Array:
    """An array of its shape that takes no memory."""
    return np.broadcast_to(np.float32(0), x.shape)


def _measure(op_type: str, tape: Tape, x: Traced, **attributes: int) -> Any:
    return direct.FUNCTIONS[op_type](_outline(x), **attributes)


def _reshape(op_type: str, tape: Tape, x: Traced, *operands: Array, **attributes: int) -> Traced:
    shape = np.shape(direct.FUNCTIONS[op_type](_outline(x), *operands, **attributes))  # type: ignore[arg-type]
    if x.is_stored or x.order[-1] != x.ndim - 1:
        x = x.stored(tape)
        try:
            return Traced.of(x.array(tape).reshape(shape, copy=False))
        except ValueError:
            pass
    return Traced.of(x.contiguous(tape).reshape(shape))


def _view(op_type: str, tape: Tape, x: Traced, *operands: Array, **attributes: int) -> list[Traced]:
    views: Any = direct.FUNCTIONS[op_type](x.array(tape), *operands, **attributes)
    return [Traced.of(view) for view in (views if op_type == "Split" else [views])]


def _goes_forward(node: ir.Node) -> bool:
    steps = constant_input(node, 4)
    return len(node.inputs) < 5 or node.inputs[4] is None or (steps is not None and bool((steps > 0).all()))


for _name in "Shape", "Size":
    rule(_name)(functools.partial(_measure, _name))
for _name in "Flatten", "Reshape":
    rule(_name)(functools.partial(_reshape, _name))
for _name in "Expand", "Split", "Squeeze", "Unsqueeze":
    rule(_name)(functools.partial(_view, _name))
rule("Slice", covers=_goes_forward)(functools.partial(_view, "Slice"))


@rule("Concat")
def _concat(tape: Tape, *parts: Operand, axis: int) -> Traced:
    tensors = [Traced.of(part) for part in parts if 0 not in part.shape]
    order = max(tensors, key=lambda tensor: math.prod(tensor.shape)).order
    layers = [tensor.in_order(tape, order) for tensor in tensors]
    return Traced(Joined(layers, order.index(axis % len(order))), order)


@rule("Gather", covers=lambda node: rank_of(node.inputs[1]) <= 1)
def _gather(tape: Tape, x: Traced, indices: Array, *, axis: int = 0) -> Traced | list[Traced]:
    if indices.ndim == 0:
        return _view("Gather", tape, x, indices, axis=axis)
    places = np.arange(x.shape[axis])[indices]
    return resampled(tape, x, {axis % x.ndim: Taps.picking(places)})


@rule("DepthToSpace")
def _depth_to_space(tape: Tape, x: Traced, *, blocksize: int, mode: str = "DCR") -> Traced:
    batch, depth, height, width = x.shape
    channels = depth // blocksize**2
    pixels = x.array(tape).transpose(0, 2, 3, 1)
    if mode == "DCR":
        blocks = pixels.reshape((batch, height, width, blocksize, blocksize, channels), copy=False)
    else:
        blocks = np.moveaxis(pixels.reshape((batch, height, width, channels, blocksize, blocksize), copy=False), 3, -1)
    spread = Traced.of(blocks.swapaxes(2, 3)).contiguous(tape)
    return Traced.of(spread.reshape(batch, height * blocksize, width * blocksize, channels).transpose(0, 3, 1, 2))
