"""Ops that only move data. Most give a view, and record nothing."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.ir import Array, Dim, Tensor, values
from graphport.ir.rewrite import attributes_of
from graphport.runtime import direct
from graphport.runtime.inference.rules.table import constant_input, rank_of, rule
from graphport.runtime.inference.traced import Operand, Traced
from graphport.runtime.kernels.forward.layers import Framed, Joined, Stored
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
rule("Gather", covers=lambda node: rank_of(node.inputs[1]) == 0)(functools.partial(_view, "Gather"))


@rule("Concat")
def _concat(tape: Tape, *parts: Operand, axis: int) -> Traced:
    tensors = [Traced.of(part) for part in parts if 0 not in part.shape]
    order = max(tensors, key=lambda tensor: math.prod(tensor.shape)).order
    layers = [tensor.in_order(tape, order) for tensor in tensors]
    return Traced(Joined(layers, order.index(axis % len(order))), order)


def _pads_with_constant(node: ir.Node) -> bool:
    has_number = len(node.inputs) < 3 or node.inputs[2] is None or constant_input(node, 2) is not None
    return has_number and node.attributes.get_string("mode", "constant") == "constant" and rank_of(node.inputs[0]) > 0


@rule("Pad", covers=_pads_with_constant)
def _pad(tape: Tape, x: Traced, pads: Array, value: Array | None = None, axes: Array | None = None, **_: str) -> Traced:
    widths = np.zeros((2, x.ndim), int)
    widths[:, slice(None) if axes is None else axes] = pads.reshape(2, -1)
    befores, afters = widths.tolist()
    frame = tuple(slice(-befores[axis], x.shape[axis] + afters[axis]) for axis in x.order)
    return Traced(Framed(x.layer.stored(tape), frame, 0 if value is None else value.item()), x.order)


# The ways to place samples and round them in which, at a whole scale, each pixel is simply repeated.
_REPEATING = {("asymmetric", "floor")} | {
    (placing, f"round_prefer_{side}") for placing in ("half_pixel", "pytorch_half_pixel") for side in ("floor", "ceil")
}


def _repeats_pixels(node: ir.Node) -> bool:
    given = attributes_of(node)
    manner = given.get("coordinate_transformation_mode", "half_pixel"), given.get("nearest_mode", "round_prefer_floor")
    is_plain = "axes" not in given and given.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if given.get("mode", "nearest") != "nearest" or manner not in _REPEATING or not is_plain:
        return False
    scales = constant_input(node, 2)
    if scales is not None and scales.size:
        return bool((scales % 1 == 0).all())
    before, after = (Tensor(value).shape for value in (values.reads(node)[0], node.outputs[0]))
    return all(map(_is_multiple, after, before))


def _is_multiple(new: Dim, old: Dim) -> bool:
    return new == old or (isinstance(new, int) and isinstance(old, int) and old > 0 and new % old == 0)


@rule("Resize", covers=_repeats_pixels)
def _resize(
    tape: Tape, x: Traced, region: Array | None, scales: Array | None, sizes: Array | None = None, **_: object
) -> Traced:
    factors = np.array(scales if sizes is None else sizes // x.shape, int)[list(x.order)].tolist()
    source = x.layer.stored(tape).array
    spread = source[(slice(None), None) * x.ndim]
    shape = [size for pair in zip(source.shape, factors) for size in pair]
    repeated = np.atleast_1d(np.broadcast_to(spread, shape).squeeze())
    result = tape.tensor([size * factor for size, factor in zip(source.shape, factors)])
    Stored(repeated).store(tape, result.reshape(repeated.shape))
    return Traced(Stored(result), x.order)
