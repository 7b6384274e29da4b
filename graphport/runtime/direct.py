"""Standard ops that NumPy runs between kernels: those that give views, and those that work on sizes and indices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from graphport.ir import Array, fold, values
from graphport.runtime.kernels import moves
from graphport.runtime.kernels.strided import empty_like, reshaped

# Takes a node's arrays and attributes. None stands for an integer that is divided by zero.
Function = Callable[..., Array | Sequence[Array] | None]

_ZERO = np.zeros((), np.float32)
_INTEGERS_ONLY = ("Mod", "Range")
_LEFT_TO_ONNXRUNTIME = ("ReduceMax", "ReduceMin")


def find(node: ir.Node) -> Function | None:
    """The function that runs the node, if NumPy can."""
    has_other_mode = node.attributes.get_string("mode", "constant") != "constant"
    if node.domain or node.op_type in _LEFT_TO_ONNXRUNTIME or has_other_mode:
        return None
    for value in filter(None, (*node.inputs, *node.outputs)):
        if not isinstance(value.type, ir.TensorType):
            return None
        dtype = value.type.dtype.numpy()
        if not values.is_plain(dtype) or (dtype.kind == "f" and node.op_type in _INTEGERS_ONLY):
            return None
    return FUNCTIONS.get(node.op_type)


def _reshape(x: Array, shape: Array, allowzero: int = 0) -> Array:
    sizes = shape.tolist()
    if not allowzero:
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    return reshaped(x, sizes)


def _flatten(x: Array, axis: int = 1) -> Array:
    return reshaped(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape.tolist())))


def _constant_of_shape(shape: Array, value: Array = _ZERO) -> Array:
    return np.broadcast_to(value.reshape(()), shape.tolist())


def _unsqueeze(x: Array, axes: Array) -> Array:
    """As `np.expand_dims`, which is slow to call."""
    shape = list(x.shape)
    rank = x.ndim + axes.size
    for axis in sorted(axis % rank for axis in axes.ravel().tolist()):
        shape.insert(axis, 1)
    return x.reshape(shape)


def _gather(x: Array, indices: Array, axis: int = 0) -> Array:
    if indices.ndim:
        return np.take(x, indices, axis)
    other_axes = [other for other in range(x.ndim) if other != axis % x.ndim]
    return x.transpose(axis, *other_axes)[int(indices), ...]  # a view


def _concat(*parts: Array, axis: int) -> Array:
    if parts[0].dtype.kind not in "bf":  # sizes, or strings
        return np.concatenate(parts, axis)
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    out = empty_like(parts[0], shape)
    start = 0
    for part in parts:
        target = out.swapaxes(0, axis)[start : start + part.shape[axis]].swapaxes(0, axis)
        if target.shape != part.shape:
            raise ValueError(f"the shapes {parts[0].shape} and {part.shape} cannot be joined along axis {axis}")
        moves.assign(target, part)
        start += part.shape[axis]
    return out


def _pad(x: Array, pads: Array, value: Array | None = None, axes: Array | None = None, mode: str = "constant") -> Array:
    """Negative pads cut."""
    padded_axes = range(x.ndim) if axes is None else axes.tolist()
    befores, afters = pads.reshape(2, -1).tolist()
    shape = list(x.shape)
    source = [slice(None)] * x.ndim
    target = [slice(None)] * x.ndim
    for axis, before, after in zip(padded_axes, befores, afters):
        kept = max(x.shape[axis] + min(before, 0) + min(after, 0), 0)
        cut = max(-before, 0)
        added = max(before, 0)
        source[axis] = slice(cut, cut + kept)
        target[axis] = slice(added, added + kept)
        shape[axis] += before + after
    out = empty_like(x, shape)
    if value is None:
        moves.fill(out, 0)
    else:
        moves.assign(out, value.reshape(()))
    moves.assign(out[*target], x[*source])
    return out


# These take the place of constant folding's versions, which copy, or refuse large results.
_OWN_FUNCTIONS: dict[str, Function] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "Pad": _pad,
    "Range": lambda start, limit, delta, **_: np.arange(start.item(), limit.item(), delta.item()),
    "Reshape": _reshape,
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Size": lambda x: np.array(x.size, np.int64),
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Unsqueeze": _unsqueeze,
}
FUNCTIONS: dict[str, Function] = {**fold.MOVES, **fold.COMPUTES, **_OWN_FUNCTIONS}

_ON_STRINGS = {*fold.MOVES, "Flatten", "Shape", "Size", "Where", "Equal"}


def takes_strings(node: ir.Node) -> bool:
    """Whether `for_strings` has the node's op."""
    return not node.domain and node.op_type in _ON_STRINGS


def for_strings(node: ir.Node) -> Function:
    return FUNCTIONS[node.op_type]
