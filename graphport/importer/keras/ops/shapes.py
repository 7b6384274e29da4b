"""The functions that rearrange, index and build tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias, get_args

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.keras.layers.normalization import Axes, axes_of
from graphport.importer.keras.ops.elementwise import cast
from graphport.importer.keras.promotion import Operand, as_tensor, promoted
from graphport.importer.keras.registry import enter_rows, rule
from graphport.importer.keras.values import Nest, dtype_named
from graphport.ir import Array, Tensor, concat, constant, op, stack, vector, zeros
from graphport.ir.tensor import Sizes
from graphport.maths import diagonals, indexing, pad, reshaping, slicing
from graphport.maths.axes import from_front
from graphport.maths.checks import non_negative

_MOST_DIFFERENCES = 1000

Shape: TypeAlias = "Sizes | Sequence[Sizes | None]"
Ints: TypeAlias = int | Sequence[int] | Array


def _sizes(shape: Shape) -> Tensor:
    """Keras 3 writes None for a size that was unknown while the model was built."""
    listed = shape if isinstance(shape, Sequence) else [shape]
    return vector([-1 if size is None else size for size in listed])


def _flat_if_none(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    return (x.reshape(-1), 0) if axis is None else (x, from_front(axis, x))


def _squeeze(x: Tensor, axis: Axes | None = None) -> Tensor:
    return reshaping.squeeze(x, [] if axis is None else axes_of(x, axis))


def _transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    return x.transpose() if axes is None else x.transpose(axes)


def _join(values: Sequence[Operand], axis: int | None = 0) -> Tensor:
    tensors = promoted(*values)
    return concat([x.reshape(-1) for x in tensors]) if axis is None else concat(tensors, axis)


def _tile(x: Tensor, repeats: Sizes) -> Tensor:
    """What has fewer axes gets ones in front."""
    multiples = vector(repeats)
    missing = x.rank - int(multiples.shape[0])
    x = x.unsqueeze(range(-missing))
    return reshaping.tile(x, vector([1] * missing, multiples))


def _roll(x: Tensor, shift: Ints, axis: Axes | None = None) -> Tensor:
    if axis is None:
        return _roll(x.reshape(-1), shift, 0).reshape(x.dims())
    shifts, axes = np.broadcast_arrays(np.ravel(shift), np.ravel(axis))
    return slicing.roll(x, shifts.tolist(), axes.tolist())


def _band_part(x: Tensor, num_lower: Operand, num_upper: Operand) -> Tensor:
    return diagonals.band_part(x, as_tensor(num_lower), as_tensor(num_upper))


enter_rows(
    {
        "Reshape": lambda x, newshape: reshaping.reshape(as_tensor(x), _sizes(newshape)),
        "reshape": lambda x, shape: reshaping.reshape(as_tensor(x), _sizes(shape)),
        "Ravel": lambda x: x.reshape(-1),
        "ExpandDims expand_dims": lambda x, axis: as_tensor(x).unsqueeze(axis),
        "Squeeze squeeze": _squeeze,
        "Transpose": _transpose,
        "transpose": lambda x, perm=None: _transpose(x, perm),
        "linalg.matrix_transpose": lambda x: x.swapaxes(-1, -2),
        "Swapaxes": lambda x, axis1, axis2: x.swapaxes(axis1, axis2),
        "Concatenate concat": _join,
        "Append": lambda x, y, axis=None: _join([x, y], axis),
        "Hstack": lambda xs: _join(xs, 0 if as_tensor(xs[0]).rank == 1 else 1),
        "Vstack": lambda xs: _join([x[None] if x.rank == 1 else x for x in promoted(*xs)]),
        "Dstack": lambda xs: _join([x.unsqueeze(-1) if x.rank == 2 else x for x in promoted(*xs)], 2),
        "Stack stack": lambda values, axis=0: stack(promoted(*values), axis),
        "Tile": _tile,
        "tile": lambda x, multiples: _tile(as_tensor(x), multiples),
        "BroadcastTo broadcast_to": lambda x, shape: as_tensor(x).expand(op.Abs(_sizes(shape))),
        "Flip": lambda x, axis=None: slicing.reverse(x, vector(axes_of(x, axis))),
        "reverse": lambda x, axis: slicing.reverse(x, vector(axis)),
        "Fliplr": lambda x: x[:, ::-1],
        "Flipud": lambda x: x[::-1],
        "Roll roll": _roll,
        "Tril": lambda x, k=0: op.Trilu(x, k, upper=0),
        "Triu": lambda x, k=0: op.Trilu(x, k),
        "linalg.band_part": _band_part,
        "shape": lambda x, out_type=None: cast(x.dims(), out_type or "int32"),
        "size": lambda x, out_type=None: cast(x.size(), out_type or "int32"),
        "rank": lambda x: constant(x.rank, np.int32),
        "ensure_shape": lambda x, shape: op.Identity(x).assume(shape),
        "zeros": lambda shape, dtype="float32": cast(0, dtype).expand(_sizes(shape)),
        "ones": lambda shape, dtype="float32": cast(1, dtype).expand(_sizes(shape)),
        "fill": lambda dims, value: as_tensor(value).expand(_sizes(dims)),
        "Full": lambda fill_value, shape, dtype=None: cast(fill_value, dtype or "float32").expand(_sizes(shape)),
        "slice": lambda x, begin, size: slicing.slice_by_size(x, vector(begin), vector(size)),
        "Slice": lambda x, start_indices, shape: slicing.slice_by_size(x, vector(start_indices), _sizes(shape)),
    }
)


@rule("ops.Moveaxis")
def move_axes(x: Tensor, *, source: Axes, destination: Axes) -> Tensor:
    numbered = np.empty(range(x.rank))  # each axis has its own number as its size
    return x.transpose(np.moveaxis(numbered, source, destination).shape)


@rule("ops.Arange")
def arange(
    start: Operand, stop: Operand | None = None, step: Operand | None = None, *, dtype: str | None = None
) -> Tensor:
    if stop is None:
        start, stop = 0, start
    return cast(reshaping.sequence(*promoted(start, stop, 1 if step is None else step)), dtype)


@rule("tf.range")
def tf_range(start: Operand, limit: Operand | None = None, delta: Operand = 1, dtype: str | None = None) -> Tensor:
    return arange(start, limit, delta, dtype=dtype)


@rule("ops.Repeat", "tf.repeat")
def repeat(x: Operand, repeats: Tensor | Ints, axis: int | None = None) -> Tensor:
    x, axis = _flat_if_none(as_tensor(x), axis)
    if isinstance(repeats, Tensor):
        if repeats.size().const != 1:
            raise Unsupported("graphport does not implement a computed count for each element")
        return reshaping.repeat(x, repeats.astype(np.int64).reshape(), axis)
    counts = np.ravel(repeats)
    if counts.size == 1:
        return reshaping.repeat(x, int(counts[0]), axis)
    return op.Gather(x, np.repeat(np.arange(counts.size), counts), axis=axis)


@rule("ops.Split")
def split_at(x: Tensor, *, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    axis = from_front(axis, x)
    if isinstance(indices_or_sections, int):
        return list(reshaping.split_equally(x, indices_or_sections, axis))
    bounds = [None, *map(int, indices_or_sections), None]
    return [slicing.slice_axes(x, {axis: slice(start, stop)}) for start, stop in itertools.pairwise(bounds)]


@rule("tf.split", ignores=["num"])
def split_into(x: Tensor, num_or_size_splits: int | Sequence[Sizes], axis: int = 0) -> list[Tensor]:
    if isinstance(num_or_size_splits, int):
        return split_at(x, indices_or_sections=num_or_size_splits, axis=axis)
    return list(reshaping.split(x, vector(num_or_size_splits), len(num_or_size_splits), from_front(axis, x)))


@rule("ops.Unstack", "tf.unstack")
def unstack(x: Tensor, num: int | None = None, axis: int = 0) -> list[Tensor]:
    return reshaping.unstack(x, num or int(x.shape[axis]), from_front(axis, x))


@rule("ops.Diff")
def differences(x: Tensor, *, n: int = 1, axis: int = -1) -> Tensor:
    axis = from_front(axis, x)
    if n > _MOST_DIFFERENCES:
        raise Unsupported(f"n={n} is over the limit of {_MOST_DIFFERENCES}")
    for _ in range(n):
        x = slicing.slice_axes(x, {axis: slice(1, None)}) - slicing.slice_axes(x, {axis: slice(None, -1)})
    return x


@rule("ops.Pad")
def keras_pad(
    x: Tensor,
    constant_values: Operand | None = None,
    *,
    pad_width: Ints | Sequence[Sequence[int]],
    mode: str = "constant",
) -> Tensor:
    paddings = np.broadcast_to(pad_width, (x.rank, 2)).tolist()
    return tf_pad(x, paddings, mode, 0 if constant_values is None else constant_values)


@rule("tf.pad")
def tf_pad(x: Tensor, paddings: Sizes, mode: str = "CONSTANT", constant_values: Operand = 0) -> Tensor:
    amounts = vector(paddings).reshape(x.rank, 2)
    if mode.lower() == "constant":
        return pad.pad_constant(x, amounts, as_tensor(constant_values).astype(x.dtype))
    for known in get_args(pad.Mode):
        if mode.lower() == known:
            return pad.pad_with_copies(x, amounts, known)
    raise Unsupported(f"graphport does not implement mode={mode!r}")


# Indexing


@rule("ops.GetItem")
def get_item(x: Tensor, key: Nest) -> Tensor:
    entries: list[Any] = key if isinstance(key, list) else [key]
    if isinstance(key, Tensor | np.ndarray) and _is_array(key):
        index = as_tensor(key)
        return op.Compress(x, index, axis=0) if index.dtype == np.bool_ else op.Gather(x, index)
    if any(map(_is_array, entries)):
        raise Unsupported("graphport does not implement an array among several indices")
    return x[tuple(entries)]


def _is_array(entry: Nest) -> bool:
    return isinstance(entry, list) or (isinstance(entry, Tensor | np.ndarray) and len(entry.shape) > 0)


@rule("tf.__operators__.getitem", ignores=["var"])
def tf_get_item(x: Tensor, slice_spec: Nest) -> Tensor:
    """Keras 2 writes a slice as a dict."""

    def entry(given: Nest) -> Nest:
        return slice(given["start"], given["stop"], given["step"]) if isinstance(given, dict) else given

    return get_item(x, list(map(entry, slice_spec)) if isinstance(slice_spec, list) else entry(slice_spec))


@rule("ops.Take")
def take(x: Operand, indices: Operand, *, axis: int | None = None) -> Tensor:
    x, axis = _flat_if_none(as_tensor(x), axis)
    return op.Gather(x, as_tensor(indices).astype(np.int64), axis=axis)


@rule("ops.TakeAlongAxis")
def take_along_axis(x: Tensor, indices: Operand, *, axis: int | None = None) -> Tensor:
    x, axis = _flat_if_none(x, axis)
    indices = as_tensor(indices).astype(np.int64)

    def beside_axis(like: Tensor) -> Tensor:
        return vector(like.dims(0, axis), 1, like.dims(axis + 1))

    return op.GatherElements(x.expand(beside_axis(indices)), indices.expand(beside_axis(x)), axis=axis)


@rule("tf.gather", ignores=["validate_indices"])
def gather(params: Operand, indices: Operand, axis: int | None = None, batch_dims: int = 0) -> Tensor:
    params = as_tensor(params)
    axis = batch_dims if axis is None else from_front(axis, params)
    return indexing.gather(params, non_negative(as_tensor(indices), "the indices"), axis, batch_dims)


@rule("tf.gather_nd")
def gather_nd(params: Operand, indices: Operand, batch_dims: int = 0) -> Tensor:
    indices = non_negative(as_tensor(indices), "the indices").astype(np.int64)
    return op.GatherND(as_tensor(params), indices, batch_dims=batch_dims)


@rule("ops.OneHot")
def keras_one_hot(x: Tensor, *, num_classes: int, axis: int = -1, dtype: str | None = None) -> Tensor:
    return tf_one_hot(x, num_classes, axis=axis, dtype=dtype)


@rule("ops.MultiHot")
def multi_hot(x: Tensor, *, num_classes: int, axis: int = -1, dtype: str | None = None) -> Tensor:
    return tf_one_hot(x, num_classes, axis=axis, dtype=dtype).max(1 if x.rank > 1 else 0)


@rule("tf.one_hot")
def tf_one_hot(
    indices: Tensor,
    depth: Operand,
    on_value: Operand | None = None,
    off_value: Operand | None = None,
    axis: int | None = None,
    dtype: str | None = None,
) -> Tensor:
    given = [as_tensor(value).dtype for value in (on_value, off_value) if value is not None]
    result_type = dtype_named(dtype) if dtype else next(iter(given), np.dtype(np.float32))
    on = as_tensor(1 if on_value is None else on_value).astype(result_type)
    off = as_tensor(0 if off_value is None else off_value).astype(result_type)
    place = -1 if axis in (None, -1) else from_front(axis or 0, indices, added=1)
    return indexing.one_hot(indices, as_tensor(depth), on, off, place)


# Random numbers, such as a variational autoencoder draws


@rule("tf.random.normal")
def random_normal(shape: Shape, mean: Operand = 0, stddev: Operand = 1, dtype: str = "float32") -> Tensor:
    return op.RandomNormalLike(zeros(_sizes(shape), dtype_named(dtype))) * cast(stddev, dtype) + cast(mean, dtype)


@rule("tf.random.uniform")
def random_uniform(shape: Shape, minval: Operand = 0, maxval: Operand | None = None, dtype: str = "float32") -> Tensor:
    if dtype_named(dtype).kind != "f":
        raise Unsupported(f"graphport does not implement dtype={dtype!r}")
    low = cast(minval, dtype)
    high = cast(1 if maxval is None else maxval, dtype)
    return op.RandomUniformLike(zeros(_sizes(shape), dtype_named(dtype))) * (high - low) + low
