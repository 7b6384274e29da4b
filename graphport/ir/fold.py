"""Constant folding for the ops that compute shapes, indices and scalars.

Ops that only move elements also run on partly known vectors such as `(batch, 7, 7, 64)`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from graphport.ir import dims, values
from graphport.ir.attributes import decode
from graphport.ir.dims import Dim
from graphport.ir.values import Array

Folded = Array | list[Array] | None  # one result or several; None if they cannot be known
Folder = Callable[..., Folded]

_LARGEST = 4096  # elements that a fold may add to a graph


def fold(
    op_type: str, inputs: Sequence[ir.Value | None], given: Mapping[str, ir.Attr], outputs: Sequence[ir.Value]
) -> None:
    """Record on the typed `outputs` whatever is known of their contents."""
    if op_type not in _OF_SHAPES and not _may_be_known(inputs):
        return
    results = _evaluate(op_type, inputs, decode(given), outputs)
    if not isinstance(results, list):
        results = [] if results is None else [results]
    for output, result in zip(outputs, results):
        if result is None or output.dtype is None:
            continue
        result = np.asarray(result)
        dtype = output.dtype.numpy()
        holds_items = result.dtype == object and dtype != values.STRING
        if holds_items and not all(type(item) is int for item in result.flat):
            values.track_items(output, result)
        else:
            output.const_value = values.stored(result.astype(dtype, copy=False))
        values.set_shape(output, result.shape)


def _may_be_known(inputs: Sequence[ir.Value | None]) -> bool:
    """A quick test that spares most of a network's nodes the rest."""
    first = inputs[0] if inputs else None
    return first is not None and (first.const_value is not None or values.items(first) is not None)


def _evaluate(
    op_type: str, inputs: Sequence[ir.Value | None], attributes: Mapping[str, object], outputs: Sequence[ir.Value]
) -> Folded:
    if op_type in _OF_SHAPES:
        shape = values.shape_of(inputs[0]) if inputs[0] else None
        return None if shape is None else _OF_SHAPES[op_type](shape, **attributes)
    function = MOVES.get(op_type) or COMPUTES.get(op_type)
    if function is None:
        return None
    size = dims.static_size(values.shape_of(outputs[0]))
    if size is None:
        return None
    arrays = [None if value is None else values.const(value) for value in inputs]
    if _is_any_unknown(inputs, arrays):
        return _evaluate_partly(op_type, inputs, arrays, attributes, outputs[0])
    given = [array for array in arrays if array is not None]
    if size > max(_LARGEST, sum(array.size for array in given)):
        return None
    dtypes = [x.dtype for x in given] + [output.dtype.numpy() for output in outputs if output.dtype]
    if op_type not in MOVES and not all(map(values.is_plain, dtypes)):
        return None
    return apply(function, arrays, attributes)


def _evaluate_partly(
    op_type: str,
    inputs: Sequence[ir.Value | None],
    arrays: list[Array | None],
    attributes: Mapping[str, object],
    output: ir.Value,
) -> Folded:
    if op_type in ("Equal", "Where"):
        return _evaluate_choice(op_type, inputs, arrays)
    function = MOVES.get(op_type) or _ON_ITEMS.get(op_type)
    if function is None or values.items(output) is None:
        return None
    # The data may be partly known; the axes and indices that follow it must be constants.
    data_count = len(inputs) if op_type in ("Concat", "Mul", "Div") else 1
    arrays = _items_of(inputs[:data_count]) + arrays[data_count:]
    if _is_any_unknown(inputs, arrays):
        return None
    results = apply(function, arrays, attributes)
    if results is None or isinstance(results, list):
        return results
    return np.asarray(results, object)


def _items_of(inputs: Sequence[ir.Value | None]) -> list[Array | None]:
    return [None if value is None else values.items(value) for value in inputs]


def _is_any_unknown(inputs: Sequence[ir.Value | None], arrays: Sequence[Array | None]) -> bool:
    return any(array is None and value is not None for value, array in zip(inputs, arrays))


def _evaluate_choice(op_type: str, inputs: Sequence[ir.Value | None], arrays: list[Array | None]) -> Folded:
    """PyTorch's `expand` writes `Where(Equal(sizes, -1), 1, sizes)`. That folds, since a named size is never -1."""
    a, b = _items_of(inputs[-2:])
    if a is None or b is None:
        return None
    if op_type == "Where":
        condition = arrays[0]
        return None if condition is None or condition.ndim > 1 else np.where(condition, a, b)
    is_decided = None not in a and all(isinstance(item, int) and item < 0 for item in b.flat)
    return np.equal(a, b) if is_decided else None


def apply(function: Folder, arrays: Sequence[Array | None], attributes: Mapping[str, object]) -> Folded:
    try:
        with np.errstate(all="ignore"):
            return function(*arrays, **attributes)
    except (IndexError, ValueError):  # the node may lie on a branch that never runs: leave its fault to run time
        return None


def _shape(shape: dims.Shape, start: int = 0, end: int | None = None) -> Array:
    return np.array(shape[start:end], object)


def _slice(x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None) -> Array:
    index = [slice(None)] * x.ndim
    sliced = range(len(starts)) if axes is None else axes
    for i, axis in enumerate(sliced):
        # ONNX clamps a start below the range to 0 whatever the direction; Python would give nothing going backwards.
        start = max(int(starts[i]), -x.shape[axis])
        step = 1 if steps is None else int(steps[i])
        index[axis] = slice(start, int(ends[i]), step)
    return x[tuple(index)]


def _reshape(x: Array, shape: Array, allowzero: int = 0) -> Array:
    return x.reshape([x.shape[i] if size == 0 and not allowzero else size for i, size in enumerate(shape)])


def _split(x: Array, sizes: Array | None = None, axis: int = 0, num_outputs: int = 1) -> list[Array]:
    if sizes is not None:
        return np.split(x, np.cumsum(sizes)[:-1], axis)
    chunk = -(-x.shape[axis] // num_outputs)  # rounded up
    return np.split(x, np.arange(1, num_outputs) * chunk, axis)


def _divide(a: Array, b: Array) -> Array | None:
    if a.dtype.kind == "f":
        return a / b
    return (a - np.fmod(a, b)) // b if b.all() else None


def _modulo(a: Array, b: Array, fmod: int = 0) -> Array | None:
    if not b.all():
        return None
    return np.fmod(a, b) if fmod else np.mod(a, b)


def _range(start: Array, limit: Array, delta: Array, **_: object) -> Array | None:
    return np.arange(start.item(), limit.item(), delta.item()) if start.dtype.kind == "i" else None


def _reduction(function: np.ufunc) -> Callable[..., Array]:
    def reduce(x: Array, axes: Array | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
        chosen = () if axes is None else tuple(axes.flat)
        every_axis = not chosen and not noop_with_empty_axes
        return function.reduce(x, None if every_axis else chosen, keepdims=bool(keepdims))

    return reduce


def _on_sizes(function: Callable[[Dim, Dim], Dim | None]) -> np.ufunc:
    """Lift arithmetic on sizes to items; what is unknown or negative is no size."""

    def apply(a: Dim | None, b: Dim | None) -> Dim | None:
        if a is None or b is None or any(not isinstance(x, str) and x < 0 for x in (a, b)):
            return None
        return function(a, b)

    return np.frompyfunc(apply, 2, 1)


_times = _on_sizes(lambda a, b: dims.product([a, b]))

_OF_SHAPES: dict[str, Folder] = {
    "Shape": _shape,
    "Size": lambda shape: np.array(dims.product(shape), object),
}

MOVES: dict[str, Folder] = {
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))).copy(),
    "Gather": lambda x, indices, axis=0: np.asarray(np.take(x, indices, axis), x.dtype),
    "Identity": lambda x: x,
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(axes)),
    "Tile": np.tile,
    "Transpose": lambda x, perm=None: x.transpose(perm).copy(),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes.flat)),
}

COMPUTES: dict[str, Folder] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Cast": lambda x, **_: x,  # results are stored in the output's dtype
    "CastLike": lambda x, like, **_: x,
    "Ceil": np.ceil,
    "ConstantOfShape": lambda shape, value=0.0: np.full(shape, np.reshape(value, ())),
    "Div": _divide,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": lambda *xs: functools.reduce(np.maximum, xs),
    "Min": lambda *xs: functools.reduce(np.minimum, xs),
    "Mod": _modulo,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Range": _range,
    "Reciprocal": np.reciprocal,
    "ReduceMax": _reduction(np.maximum),
    "ReduceMin": _reduction(np.minimum),
    "ReduceProd": _reduction(np.multiply),
    "ReduceSum": _reduction(np.add),
    "Sign": np.sign,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
    "Xor": np.logical_xor,
}

_ON_ITEMS: dict[str, Folder] = {
    "Cast": lambda x, **_: x,
    "Div": _on_sizes(lambda a, b: dims.quotient([a], [b])),
    "Mul": _times,
    "ReduceProd": _reduction(_times),
}
