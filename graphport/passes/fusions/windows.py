"""Gathers into a convolution or a pool what TensorFlow spells around it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphport.ir import Array, Tensor, dims, op
from graphport.ir.rewrite import inputs_of, repeat
from graphport.ir.shapes import ELEMENTWISE
from graphport.passes.patterns import (
    Patterns,
    is_private,
    made_by,
    numbers,
    op_of,
    parts_of,
    producer,
    producer_attributes,
    scalar,
    source_of,
)

dilations = Patterns()  # while the Transposes around each convolution are still there
rules = Patterns()  # once they are gone

_FARTHEST = 8  # nodes to look back for a convolution
_BATCH = -1

Roles = list[int | None]  # what each axis holds: the batch, one of the blocked axes by its number, or neither


@dilations.on("batch_to_space")
def _dilated(y: Tensor, x: Tensor, *, blocks: Sequence[int]) -> Tensor | None:
    """An unpadded convolution of every n-th position is a dilated one."""
    steps: list[Tensor] = []
    while len(steps) < _FARTHEST and op_of(x) in ("Transpose", "Squeeze", "Unsqueeze", "Conv"):
        steps.insert(0, x)
        x = inputs_of(producer(x))[0]
    convolutions = [step for step in steps if op_of(step) == "Conv"]
    result = source_of(x, "space_to_batch")
    if result is None or producer_attributes(x)["blocks"] != blocks or len(convolutions) != 1:
        return None
    (conv,) = convolutions
    if not _is_plain(conv):
        return None

    other_axes = [None] * (x.rank - len(blocks) - 1)
    roles: list[Roles] = [[_BATCH, *range(len(blocks)), *other_axes]]  # before the first step, and after each
    for step in steps:
        following = _followed(roles[-1], step)
        if following is None:
            return None
        roles.append(following)
    if roles[-1] != roles[0]:
        return None

    spatial = roles[steps.index(conv)][2:]
    attributes = producer_attributes(conv)
    attributes["dilations"] = [1 if role is None else blocks[role] for role in spatial]
    for step in steps:
        operands = [result, *inputs_of(producer(step))[1:]]
        result = op.Conv(*operands, **attributes) if step == conv else repeat(producer(step), operands)[0]
    return result


def _is_plain(conv: Tensor) -> bool:
    """No strides, dilations or padding."""
    attributes = producer_attributes(conv)
    is_dense = {*attributes.get("strides", ()), *attributes.get("dilations", ())} <= {1}
    return is_dense and not any(attributes.get("pads", ())) and _pads_explicitly(conv)


def _pads_explicitly(y: Tensor) -> bool:
    return producer(y).attributes.get_string("auto_pad", "NOTSET") == "NOTSET"


def _followed(roles: Roles, y: Tensor) -> Roles | None:
    """What each axis of `y` holds, given that of its first operand."""
    op_type = producer(y).op_type
    if op_type == "Conv":
        return roles if roles[:2] == [_BATCH, None] else None
    if op_type == "Transpose":
        return [roles[axis] for axis in producer_attributes(y).get("perm", range(y.rank)[::-1])]
    listed = numbers(parts_of(y, 2, op_type)[1])
    if listed is None:
        return None
    axes = listed % max(y.rank, len(roles))
    if op_type == "Squeeze":
        return [role for axis, role in enumerate(roles) if axis not in axes]
    remaining = iter(roles)
    return [None if axis in axes else next(remaining) for axis in range(y.rank)]


def _spatial_zeros(x: Tensor) -> Array | None:
    """If `x` is an image that a Pad has framed with zeros: how many, as a convolution's `pads`."""
    source, given, value, axes = parts_of(x, 4, "Pad")
    pads = numbers(given)
    if pads is None or axes is not None or 0 in source.shape:
        return None
    if producer_attributes(x).get("mode", "constant") != "constant" or (value is not None and scalar(value) != 0):
        return None
    by_axis = pads.reshape(2, -1)
    if by_axis[:, :2].any() or (by_axis < 0).any():
        return None
    return by_axis[:, 2:].ravel()


@rules.on("Conv", "MaxPool")
def _padded(y: Tensor, x: Tensor, *parameters: Tensor | None) -> Tensor | None:
    zeros = _spatial_zeros(x)
    if zeros is None or not _pads_explicitly(y):
        return None
    attributes = producer_attributes(y)
    if attributes.get("ceil_mode"):
        return None
    source = made_by(x, "Pad")[0]
    attributes["pads"] = zeros + attributes.get("pads", 0)
    if op_of(y) == "Conv":
        return op.Conv(source, *parameters, **attributes)
    # A pool ignores its own padding, which is as good as zeros if each window holds a number that is not negative.
    is_dense = max(attributes.get("dilations", [1])) == 1
    kernel_for_each_pad = np.tile(attributes["kernel_shape"], 2)
    reaches_the_image = is_dense and (attributes["pads"] < kernel_for_each_pad).all()
    if op_of(source) == "Relu" and reaches_the_image and len(producer(y).outputs) == 1:
        return op.MaxPool(source, **attributes)
    return None


@rules.on("Slice")
def _cropped(
    y: Tensor, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor | None:
    """Cutting the rim off a convolution's result is padding its input less."""
    if op_of(x) != "Conv" or not is_private(x) or not _pads_explicitly(x):
        return None
    cut_axes = numbers(axes)
    if cut_axes is None or (cut_axes % x.rank < 2).any() or starts.const is None or (starts.const < 0).any():
        return None
    if steps is not None and (steps.const is None or (steps.const != 1).any()):
        return None
    attributes = producer_attributes(x)
    if "pads" not in attributes or not dims.is_static(x.shape[1:] + y.shape[1:]) or 0 in y.shape:
        return None
    cuts = np.zeros((2, x.rank), np.int64)
    cuts[0, cut_axes] = starts.const
    cuts[1, 2:] = np.subtract(x.shape[2:], y.shape[2:]) - cuts[0, 2:]
    attributes["pads"] = attributes["pads"] - (cuts[:, 2:] * attributes.get("strides", 1)).ravel()
    return op.Conv(*made_by(x, "Conv"), **attributes) if (attributes["pads"] >= 0).all() else None


@rules.on("ReduceMean")
def _global_pool(y: Tensor, x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1) -> Tensor | None:
    """onnxruntime keeps a pool in the blocked layout of its convolutions."""
    averaged = numbers(axes)
    if x.rank != 4 or x.dtype != np.float32 or averaged is None:
        return None
    if sorted(averaged % x.rank) != [2, 3] or not _is_never_empty(x):
        return None
    pooled = op.GlobalAveragePool(x)
    return pooled if keepdims else pooled.squeeze([2, 3])


def _is_never_empty(x: Tensor) -> bool:
    """Along its channels and spatial axes; a convolution's result is not."""
    if dims.is_static(x.shape[1:]):
        return 0 not in x.shape[1:]
    source = x
    for _ in range(_FARTHEST):
        operands = made_by(source, *ELEMENTWISE, "BatchNormalization")
        source = next((operand for operand in operands if operand.shape == x.shape), source)
    return op_of(source) == "Conv"
