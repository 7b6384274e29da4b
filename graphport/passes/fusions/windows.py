"""Gathers into a convolution or a pool what TensorFlow spells around it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphport.ir import Tensor, dims, op
from graphport.ir.rewrite import repeat
from graphport.ir.shapes import ELEMENTWISE
from graphport.passes.patterns import Rules, is_private, made_by, op_of, parts_of, producer, scalar, settings

dilations = Rules()  # while the Transposes around each convolution are still there
rules = Rules()  # once they are gone

_FARTHEST = 8  # nodes to look back for a convolution


@dilations.on("batch_to_space")
def _dilated(y: Tensor, x: Tensor, *, blocks: Sequence[int]) -> Tensor | None:
    """An unpadded convolution of every n-th cell is a dilated one."""
    steps: list[Tensor] = []
    while len(steps) < _FARTHEST and (operands := made_by(x, "Transpose", "Squeeze", "Unsqueeze", "Conv")):
        steps.append(x)
        x = operands[0]
    convolutions = [step for step in steps if op_of(step) == "Conv"]
    if op_of(x) != "space_to_batch" or settings(x)["blocks"] != blocks or len(convolutions) != 1:
        return None
    given = settings(convolutions[0])
    is_plain = {*given.get("strides", ()), *given.get("dilations", ())} <= {1} and not any(given.get("pads", ()))
    if not is_plain or given.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    first: Any = ["batch", *range(len(blocks)), *[None] * (x.rank - len(blocks) - 1)]  # what each axis holds
    axes = first
    for step in reversed(steps):
        if step == convolutions[0]:
            spatial = axes[2:]
        if (axes := _followed(axes, step)) is None:
            return None
    if axes != first:
        return None
    result = made_by(x, "space_to_batch")[0]
    given["dilations"] = [1 if axis is None else blocks[axis] for axis in spatial]
    for step in reversed(steps):
        operands = [result, *made_by(step, str(op_of(step)))[1:]]
        result = op.Conv(*operands, **given) if step == convolutions[0] else repeat(producer(step), operands)[0]
    return result


def _followed(axes: list[Any], y: Tensor) -> list[Any] | None:
    """What each axis of `y` holds, given that of its first operand."""
    kind = op_of(y)
    if kind == "Conv":
        return axes if axes[:2] == ["batch", None] else None
    if kind == "Transpose":
        return [axes[axis] for axis in settings(y).get("perm", range(y.rank)[::-1])]
    listed = parts_of(y, 2, str(kind))[1]
    if listed is None or listed.const is None:
        return None
    chosen = listed.const % max(y.rank, len(axes))
    rest = iter(axes)
    if kind == "Unsqueeze":
        return [None if axis in chosen else next(rest) for axis in range(y.rank)]
    return [held for axis, held in enumerate(axes) if axis not in chosen]


@rules.on("Conv", "MaxPool")
def _padded(y: Tensor, x: Tensor, *others: Tensor | None, **given: Any) -> Tensor | None:
    source, pads, value, axes = parts_of(x, 4, "Pad")
    if source is None or pads.const is None or axes is not None or (value is not None and scalar(value) != 0):
        return None
    amounts = pads.const.reshape(2, -1)
    if settings(x).get("mode", "constant") != "constant" or amounts[:, :2].any() or (amounts < 0).any():
        return None
    if given.get("auto_pad", "NOTSET") != "NOTSET" or given.get("ceil_mode") or 0 in source.shape:
        return None
    given["pads"] = amounts[:, 2:].ravel() + given.get("pads", 0)
    if op_of(y) == "Conv":
        return op.Conv(source, *others, **given)
    # A pool ignores its own padding, which is as good as zeros if each window holds a cell that is not negative.
    reaches = (given["pads"] < given["kernel_shape"] * 2).all() and max(given.get("dilations", [1])) == 1
    is_safe = op_of(source) == "Relu" and reaches and len(producer(y).outputs) == 1
    return op.MaxPool(source, **given) if is_safe else None


@rules.on("Slice")
def _cropped(y: Tensor, x: Tensor, starts: Tensor, ends: Tensor, *rest: Tensor | None) -> Tensor | None:
    """Cutting cells off a convolution's result is padding its input less."""
    operands = made_by(x, "Conv")
    axes, steps = (*rest, None, None)[:2]
    if not operands or not is_private(x) or axes is None or axes.const is None or starts.const is None:
        return None
    given = settings(x)
    cuts = np.zeros((2, x.rank), np.int64)
    if not dims.is_static(x.shape[1:] + y.shape[1:]) or 0 in y.shape or "pads" not in given:
        return None
    if (steps is not None and (steps.const is None or (steps.const != 1).any())) or (starts.const < 0).any():
        return None
    if (axes.const % x.rank < 2).any() or given.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    cuts[0, axes.const] = starts.const
    cuts[1, 2:] = np.subtract(x.shape[2:], y.shape[2:]) - cuts[0, 2:]
    given["pads"] = given["pads"] - (cuts[:, 2:] * given.get("strides", 1)).ravel()
    return op.Conv(*operands, **given) if (given["pads"] >= 0).all() else None


@rules.on("ReduceMean")
def _global_pool(y: Tensor, x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1) -> Tensor | None:
    """onnxruntime keeps a pool in the blocked layout of its convolutions."""
    spatial = list(range(2, x.rank))
    if x.rank != 4 or x.dtype != np.float32 or axes is None or axes.const is None:
        return None
    if sorted(axes.const % x.rank) != spatial or not _is_never_empty(x):
        return None
    pooled = op.GlobalAveragePool(x)
    return pooled if keepdims else pooled.squeeze(spatial)


def _is_never_empty(x: Tensor) -> bool:
    """Along its channels and spatial axes; a convolution's result is not."""
    if dims.is_static(x.shape[1:]):
        return 0 not in x.shape[1:]
    y = x
    for _ in range(_FARTHEST):
        same = [operand for operand in made_by(y, *ELEMENTWISE, "BatchNormalization") if operand is not None]
        y = next((operand for operand in same if operand.shape == x.shape), y)
    return op_of(y) == "Conv"
