"""Standard ops that NumPy runs between kernels: those that give views, and those that work on sizes and indices."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.ir import Array, fold
from graphport.runtime.kernels import memory
from graphport.runtime.kernels.strided import empty_like, reshaped


def _reshape(x: Array, shape: Array, allowzero: int = 0) -> Array:
    return reshaped(x, [size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape.tolist())])


def _expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape.tolist())))


def _unsqueeze(x: Array, axes: Array) -> Array:
    """As `np.expand_dims`, which is slow to call."""
    shape = list(x.shape)
    rank = x.ndim + axes.size
    for axis in sorted(axis % rank for axis in axes.ravel().tolist()):
        shape.insert(axis, 1)
    return x.reshape(shape)


def _gather(x: Array, indices: Array, axis: int = 0) -> Array:
    return np.take(x, indices, axis) if indices.ndim else x[(slice(None),) * (axis % x.ndim) + (int(indices), ...)]


def _concat(*parts: Array, axis: int) -> Array:
    if sum(part.nbytes for part in parts) < memory.POOLED_FROM:
        return np.concatenate(parts, axis)
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return np.concatenate(parts, axis, out=empty_like(parts[0], shape))


def _pad(x: Array, pads: Array, value: Array | None = None, axes: Array | None = None, **_: Any) -> Array:
    shape = list(x.shape)
    source = [slice(None)] * x.ndim
    target = [slice(None)] * x.ndim
    for axis, before, after in zip(range(x.ndim) if axes is None else axes.tolist(), *pads.reshape(2, -1).tolist()):
        size = shape[axis]
        shape[axis] = shape[axis] + before + after
        kept = max(size + min(before, 0) + min(after, 0), 0)
        source[axis], target[axis] = (slice(max(start, 0), max(start, 0) + kept) for start in (-before, before))
    out = empty_like(x, shape)
    out.fill(0 if value is None else value.item())
    out[tuple(target)] = x[tuple(source)]
    return out


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **fold.MOVES,
    **{name: function for name, function in fold.COMPUTES.items() if name not in ("ReduceMax", "ReduceMin", "Range")},
    "Concat": _concat,
    "ConstantOfShape": lambda shape, value=np.float32(0): np.broadcast_to(value.reshape(()), shape.tolist()),  # noqa: B008
    "Expand": _expand,
    "Flatten": lambda x, axis=1: reshaped(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))),
    "Gather": _gather,
    "Pad": _pad,
    "Range": lambda start, limit, delta, **_: np.arange(start.item(), limit.item(), delta.item()),
    "Reshape": _reshape,
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Size": lambda x: np.array(x.size, np.int64),
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Unsqueeze": _unsqueeze,
}


def find(node: ir.Node) -> Callable[..., Any] | None:
    """The function that takes the node's arrays and attributes, if NumPy can run it."""
    tensors = [value for value in (*node.inputs, *node.outputs) if value is not None]
    if node.domain or not all(isinstance(value.type, ir.TensorType) for value in tensors):
        return None
    kinds = {value.dtype.numpy().kind if value.dtype.numpy().isbuiltin == 1 else "?" for value in tensors}  # type: ignore[union-attr]
    has_other_mode = node.attributes.get_string("mode", "constant") != "constant"
    is_covered = kinds <= set("biu" if node.op_type in ("Mod", "Range") else "biuf") and not has_other_mode
    return _FUNCTIONS.get(node.op_type) if is_covered else None
