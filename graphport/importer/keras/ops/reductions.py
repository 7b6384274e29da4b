"""Reductions, products and sorting."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.keras.layers.core import EPSILON
from graphport.importer.keras.layers.normalization import Axes, axes_of
from graphport.importer.keras.ops.elementwise import cast
from graphport.importer.keras.promotion import Operand, as_float, as_tensor, promoted
from graphport.importer.keras.registry import enter_rows, rule
from graphport.importer.keras.values import dtype_named
from graphport.ir import Tensor, constant, op
from graphport.maths import linalg, reductions
from graphport.maths.axes import from_front
from graphport.maths.einsum import einsum
from graphport.maths.hlo import products
from graphport.maths.normalization import l2_normalize
from graphport.maths.sorting import top_k

Reduction = Callable[[Tensor, Sequence[int], bool], Tensor]


def _along_axes(reduce: Reduction) -> Callable[..., Tensor]:
    def function(x: Operand, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
        x = as_tensor(x)
        return reduce(x, axes_of(x, axis), bool(keepdims))

    return function


def _countable(x: Tensor) -> Tensor:
    """Keras adds up booleans and short integers in 32 bits."""
    if x.dtype.kind in "biu" and x.dtype.itemsize < 4:
        return x.astype(np.uint32 if x.dtype.kind == "u" else np.int32)
    return x


def _variance(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    x = as_float(x)
    centered = x - reductions.mean(x, axes, keepdims=True)
    return reductions.mean(centered * centered, axes, keepdims)


def _log_sum_exp(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    return as_float(x).reduce("ReduceLogSumExp", axes, keepdims)


def _median(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    others = [axis for axis in range(x.rank) if axis not in axes]
    rows = as_float(x).transpose([*others, *axes]).reshape(x.dims()[others] if others else [], -1)
    ordered = sort(rows)
    count = rows.dim(-1)
    middle = (ordered[..., (count - 1) / 2] + ordered[..., count / 2]) / 2
    return middle.unsqueeze(axes) if keepdims else middle


enter_rows(
    {
        "Sum": lambda x, *rest: reductions.total(_countable(x), *rest),
        "math.reduce_sum": reductions.total,
        "Prod": lambda x, *rest: reductions.product(_countable(x), *rest),
        "math.reduce_prod": reductions.product,
        "Mean": lambda x, *rest: reductions.mean(as_float(x), *rest),
        "math.reduce_mean": reductions.mean,
        "Max Amax math.reduce_max": reductions.maximum,
        "Min Amin math.reduce_min": reductions.minimum,
        "Ptp": lambda *given: reductions.maximum(*given) - reductions.minimum(*given),
        "Any math.reduce_any": lambda x, *rest: reductions.any_true(x.astype(bool), *rest),
        "All math.reduce_all": lambda x, *rest: reductions.all_true(x.astype(bool), *rest),
        "Var math.reduce_variance": _variance,
        "Std math.reduce_std": lambda *given: op.Sqrt(_variance(*given)),
        "Logsumexp math.reduce_logsumexp": _log_sum_exp,
        "math.reduce_euclidean_norm": reductions.euclidean_norm,
        "CountNonzero": lambda x, *rest: reductions.total(x.astype(bool).astype(np.int32), *rest),
        "Median": _median,
    },
    _along_axes,
)


@rule("ops.Average")
def average(x: Tensor, weights: Operand | None = None, *, axis: Axes | None = None) -> Tensor:
    axes = axes_of(x, axis)
    if weights is None:
        return reductions.mean(as_float(x), axes)
    x, weights = map(as_float, promoted(x, weights))
    if weights.rank < x.rank:
        weights = weights.unsqueeze(range(1, x.rank - axes[0]))
    weights = weights.expand(x.dims())
    return (x * weights).sum(axes) / weights.sum(axes)


@rule("ops.Moments", "tf.nn.moments", ignores=["synchronized"])
def moments(x: Tensor, axes: Axes, keepdims: bool = False) -> list[Tensor]:
    axes = axes_of(x, axes)
    return [reductions.mean(x, axes, keepdims), _variance(x, axes, keepdims)]


@rule("ops.Argmax", "ops.Argmin")
def position_of_extreme(x: Tensor, *, axis: int | None = None, keepdims: bool = False, kind: str) -> Tensor:
    find = reductions.argmax if kind == "ops.Argmax" else reductions.argmin
    position = find(x.reshape(-1), 0) if axis is None else find(x, axis)
    return position.unsqueeze(axes_of(x, axis) if keepdims else []).astype(np.int32)


@rule("tf.math.argmax", "tf.math.argmin")
def tf_position_of_extreme(x: Tensor, axis: int | None = None, output_type: str = "int64", *, kind: str) -> Tensor:
    find = reductions.argmax if kind == "tf.math.argmax" else reductions.argmin
    return find(x, axis or 0).astype(dtype_named(output_type))


@rule("ops.Cumsum", "ops.Cumprod")
def cumulative(x: Tensor, *, axis: int | None = None, dtype: str | None = None, kind: str) -> Tensor:
    x = cast(x.astype(np.int32) if x.dtype == np.bool_ else x, dtype)
    running = op.CumSum if kind == "ops.Cumsum" else op.CumProd
    return running(x.reshape(-1), 0) if axis is None else running(x, axis)


@rule("tf.math.cumsum", "tf.math.cumprod")
def tf_cumulative(x: Tensor, axis: int = 0, exclusive: bool = False, reverse: bool = False, *, kind: str) -> Tensor:
    running = op.CumSum if kind == "tf.math.cumsum" else op.CumProd
    return running(x, axis, exclusive=exclusive or None, reverse=reverse or None)


# Norms


@rule("ops.Norm", "tf.norm")
def norm(x: Tensor, ord: float | str | None = None, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    x = as_float(x)
    axes = axes_of(x, axis)
    if ord in (None, "euclidean", "fro") or (ord == 2 and len(axes) == 1):
        return reductions.euclidean_norm(x, axes, bool(keepdims))
    if len(axes) > 1 or isinstance(ord, str) or ord is None or ord <= 0:
        raise Unsupported(f"graphport does not implement ord={ord!r} over {len(axes)} axes")
    if ord == np.inf:
        return reductions.maximum(abs(x), axes, bool(keepdims))
    return reductions.total(abs(x) ** ord, axes, bool(keepdims)) ** (1 / ord)


@rule("ops.Normalize")
def normalize(x: Tensor, *, axis: Axes | None = -1, order: int = 2, epsilon: float | None = None) -> Tensor:
    x = as_float(x)
    return x / op.Max(norm(x, order, axis, keepdims=True), EPSILON if epsilon is None else epsilon)


@rule("tf.math.l2_normalize")
def tf_normalize(x: Tensor, axis: Axes | None = None, epsilon: float = 1e-12) -> Tensor:
    return l2_normalize(x, axes_of(x, axis), epsilon)


# Products


@rule("ops.Matmul", "tf.linalg.matmul", ignores=["grad_a", "grad_b", "a_is_sparse", "b_is_sparse"])
def matmul(a: Operand, b: Operand, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    a, b = promoted(a, b)
    if transpose_a:
        a = a.swapaxes(-1, -2)
    if transpose_b:
        b = b.swapaxes(-1, -2)
    return a @ b


@rule("ops.Tensordot", "tf.tensordot")
def tensordot(a: Operand, b: Operand, axes: int | Sequence[Axes] = 2) -> Tensor:
    a, b = promoted(a, b)
    if isinstance(axes, int):
        axes = [list(range(-axes, 0)), list(range(axes))]
    return products.tensordot(a, b, np.ravel(axes[0]).tolist(), np.ravel(axes[1]).tolist())


@rule("ops.Dot")
def dot(a: Operand, b: Operand) -> Tensor:
    a, b = promoted(a, b)
    if a.rank == 0 or b.rank == 0:
        return a * b
    return tensordot(a, b, [-1, max(b.rank - 2, 0)])


@rule("ops.Einsum")
def keras_einsum(*operands: Operand, subscripts: str) -> Tensor:
    equation = subscripts.replace(" ", "")
    if "->" not in equation:  # then the result has the letters that occur once, in alphabetical order
        once = sorted(letter for letter in equation if letter.isalpha() and equation.count(letter) == 1)
        equation += "->" + ("..." if "..." in equation else "") + "".join(once)
    return einsum(equation, promoted(*operands))


@rule("tf.einsum", ignores=["optimize"])
def tf_einsum(equation: str, inputs: Sequence[Operand] | None = None) -> Tensor:
    if inputs is None:
        raise InvalidModel("Keras did not save its operands, nor can it load this. Use EinsumDense, Dot or tf.matmul")
    return keras_einsum(*inputs, subscripts=equation)


enter_rows(
    {
        "Inner": lambda a, b: tensordot(a, b, [-1, -1]),
        "Outer": lambda a, b: tensordot(as_tensor(a).reshape(-1), as_tensor(b).reshape(-1), 0),
        "Vdot": lambda a, b: tensordot(as_tensor(a).reshape(-1), as_tensor(b).reshape(-1), 1),
        "Det linalg.det": linalg.determinant,
        "Inv linalg.inv": lambda a: linalg.lu(a).inverse(),
    }
)


# Sorting


@rule("ops.TopK", "tf.math.top_k", ignores=["sorted", "is_stable"])
def largest(x: Tensor, k: int | Tensor = 1, index_type: str = "int32") -> list[Tensor]:
    found, indices = top_k(x, k if isinstance(k, Tensor) else constant(k))
    return [found, indices.astype(dtype_named(index_type))]


@rule("ops.Sort", "tf.sort")
def sort(x: Tensor, axis: int | None = -1, direction: str = "ASCENDING") -> Tensor:
    return _sorted(x, axis, direction)[0]


@rule("ops.Argsort", "tf.argsort", ignores=["stable"])
def argsort(x: Tensor, axis: int | None = -1, direction: str = "ASCENDING") -> Tensor:
    return _sorted(x, axis, direction)[1].astype(np.int32)


def _sorted(x: Tensor, axis: int | None, direction: str) -> tuple[Tensor, Tensor]:
    if axis is None:
        x = x.reshape(-1)
    axis = from_front(axis or 0, x)
    return op.TopK(x, x.dims(axis, axis + 1), axis=axis, largest=int(direction == "DESCENDING"))
