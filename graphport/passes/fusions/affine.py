"""Folds a scale and shift of each channel, such as a batch norm or a bias, into the weights of the op before it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphport.ir import Array, Tensor, op, weight
from graphport.ir.proto import LARGE
from graphport.ir.rewrite import repeat
from graphport.ir.shapes import ELEMENTWISE
from graphport.ir.tensor import builder_of
from graphport.passes.freeze import derived
from graphport.passes.patterns import Rules, is_private, made_by, op_of, parts_of, producer, renamed, scalar, settings

rules = Rules()
squeezes = Rules()  # a sweep earlier


@dataclass
class _Affine:
    """x · scale + shift, with one number of each for every channel."""

    scale: Array
    shift: Array
    shifts: Sequence[Tensor] = ()  # what the shift was computed from


@rules.on("Add", "Sub", "Mul", "Div")
def _arithmetic(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    kind = op_of(y)
    x, operand = (b, a) if a.value.const_value is not None and kind != "Div" else (a, b)
    if not _absorbs(x) or x.shape != y.shape:
        return None
    numbers = _per_channel(operand, x, -1 if op_of(x) == "MatMul" else 1)
    if numbers is None:
        return None
    ones = np.ones_like(numbers)
    if kind == "Add":
        return _fold(x, _Affine(ones, numbers, shifts=[operand]))
    if kind == "Sub":
        return _fold(x, _Affine(*((ones, -numbers) if x == a else (-ones, numbers)), shifts=[operand]))
    return _fold(x, _Affine(numbers if kind == "Mul" else _inverse(numbers), 0 * ones))


@rules.on("Mul")
def _scaled_dense(y: Tensor, x: Tensor, scale: Tensor) -> Tensor | None:
    """A MatMul of a stack has no bias of its own, so a scale passes through the Add that follows it."""
    product, bias = made_by(x, "Add") if op_of(x) == "Add" and is_private(x) else (x, None)
    if bias is None or op_of(product) != "MatMul" or not _absorbs(product) or product.shape != y.shape:
        return None
    factors = _per_channel(scale, product, -1)
    offsets = _per_channel(bias, product, -1)
    if factors is None or offsets is None or not np.isfinite(offsets).all():
        return None
    scaled = _fold(product, _Affine(factors, np.zeros_like(factors)))
    if scaled is None:
        return None
    scaled.value.name = builder_of(()).new_name("MatMul")  # it no longer holds what its old name stood for
    return scaled + _stored(offsets * factors, y, [bias])


@rules.on("BatchNormalization")
def _batch_norm(y: Tensor, x: Tensor, *given: Tensor, epsilon: float = 1e-5, training_mode: int = 0) -> Tensor | None:
    if training_mode or not _absorbs(x) or (op_of(x) == "MatMul" and x.rank != 2):
        return None
    if any(parameter.known is None for parameter in given):
        return None
    scale, bias, mean, variance = (np.asarray(parameter.known, np.float64) for parameter in given)
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + epsilon)
        return _fold(x, _Affine(factor, bias - mean * factor, given[1:2]))


@rules.on("Add")
def _lone_batch_norm(y: Tensor, scaled: Tensor, shift: Tensor) -> Tensor | None:
    """With no convolution to fold into, one BatchNormalization keeps images in onnxruntime's blocked layout."""
    operands = made_by(scaled, "Mul") if y.rank == 4 and y.dtype == np.float32 and is_private(scaled) else []
    if not operands or operands[0].shape != y.shape or operands[1].shape[-3:] != (y.shape[1], 1, 1):
        return None
    x, scale = operands
    factors = _per_channel(scale, x, 1)
    offsets = _per_channel(shift, x, 1)
    if factors is None or offsets is None:
        return None
    return op.BatchNormalization(
        x,
        _stored(factors, x, [scale]),
        _stored(offsets, x, [shift]),
        np.zeros(factors.shape, x.dtype),
        np.ones(factors.shape, x.dtype),
        epsilon=0.0,
    )


@squeezes.on(*ELEMENTWISE - {"Identity"})
def _squeezed_later(y: Tensor, x: Tensor, *others: Tensor | None) -> Tensor | None:
    """TensorFlow's 1-D convolution is a 2-D one and a Squeeze, which would keep its bias and activation from it."""
    image, axes = parts_of(x, 2, "Squeeze")
    if image is None or image.rank != 4 or scalar(axes) != 2 or x.shape != y.shape or not is_private(x):
        return None
    if any(
        other is not None and other.rank and (other.known is None or other.known.nbytes > LARGE) for other in others
    ):
        return None
    widened = [
        derived(np.expand_dims(other.known, -2), [other.value]) if other is not None and other.rank > 1 else other  # type: ignore[arg-type]
        for other in others
    ]
    return repeat(producer(y), [image, *widened])[0].squeeze(2)


def _absorbs(x: Tensor) -> bool:
    if op_of(x) not in ("Conv", "ConvTranspose", "Gemm", "MatMul") or x.dtype not in (np.float32, np.float64):
        return False
    _, w, *bias = made_by(x, str(op_of(x)))
    if not is_private(x) or any(p is not None and p.known is None for p in (w, *bias)):
        return False
    if op_of(x) == "Gemm":
        return settings(x).get("beta", 1) == 1 and all(p is None or p.rank < 2 for p in bias)
    return op_of(x) != "MatMul" or w.rank == 2


def _per_channel(operand: Tensor, x: Tensor, axis: int) -> Array | None:
    array = operand.known
    if array is None or array.ndim > x.rank or not isinstance(channels := x.shape[axis], int):
        return None
    size = ((1,) * (x.rank - array.ndim) + array.shape)[axis]
    return (
        np.broadcast_to(array.astype(np.float64).ravel(), channels)
        if size == array.size and size in (1, channels)
        else None
    )


def _inverse(numbers: Array) -> Array:
    with np.errstate(all="ignore"):
        return 1 / numbers


def _fold(x: Tensor, affine: _Affine) -> Tensor | None:
    """Change the node that gives `x`, in place."""
    kind = str(op_of(x))
    scales = (affine.scale != 1).any()
    shifts = affine.shift.any()
    source, w, bias = parts_of(x, 3, kind)
    is_shared = len(w.value.uses()) > 1 and w.known.nbytes > LARGE
    if (scales and is_shared) or (kind == "MatMul" and shifts and source.rank != 2):
        return None
    with np.errstate(all="ignore"):
        weights = _scaled(w.known, affine.scale.astype(x.dtype), kind, settings(x)) if scales else w.known
        offsets = (affine.shift + (0 if bias is None else bias.known * affine.scale)).astype(x.dtype)
    if not np.isfinite(offsets).all() or (scales and not np.isfinite(weights).all()):
        return None
    node = producer(x)
    if scales:
        node.replace_input_with(1, _stored(weights, x, [w]).value)
    if shifts or bias is not None:
        node.op_type = "Gemm" if kind == "MatMul" else kind
        node.resize_inputs(3)
        node.replace_input_with(2, _stored(offsets, x, affine.shifts if bias is None else [bias]).value)
    return renamed(x)


def _scaled(w: Array, scale: Array, kind: str, given: dict[str, int]) -> Array:
    if kind == "ConvTranspose":  # [in, out / group, *kernel]
        groups = given.get("group", 1)
        return w * scale.reshape(groups, -1).repeat(len(w) // groups, 0).reshape(*w.shape[:2], *[1] * (w.ndim - 2))
    return w * (scale.reshape(-1, *[1] * (w.ndim - 1)) if kind == "Conv" or given.get("transB") else scale)


def _stored(array: Array, like: Tensor, sources: Sequence[Tensor]) -> Tensor:
    """Always as an initializer, since a Constant would stand after the node that now reads it."""
    result = derived(array.astype(like.dtype, copy=False), [source.value for source in sources])
    if not result.value.is_initializer():
        result = weight("folded", result.known)
        result.value.metadata_props["trainable"] = "false"
    return result
