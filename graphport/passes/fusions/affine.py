"""Folds a scale and shift of each channel, such as a batch norm or a bias, into the weights of the op before it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphport.ir import Array, Tensor, op
from graphport.ir.builder import frozen_weight
from graphport.ir.proto import LARGE
from graphport.ir.rewrite import repeat
from graphport.ir.shapes import ELEMENTWISE, PRODUCTS
from graphport.ir.tensor import builder_of
from graphport.passes.freeze import derived
from graphport.passes.patterns import (
    Patterns,
    is_private,
    made_by,
    op_of,
    parts_of,
    producer,
    producer_attributes,
    renamed,
    scalar,
)

rules = Patterns()
squeezes = Patterns()  # a sweep earlier


@dataclass
class _Affine:
    """x · scale + shift, with one number of each for every channel."""

    scale: Array
    shift: Array
    shift_sources: Sequence[Tensor] = ()


@rules.on("Add", "Sub", "Mul", "Div")
def _arithmetic(y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    op_type = op_of(y)
    is_reflected = a.value.const_value is not None and op_type != "Div"
    x, operand = (b, a) if is_reflected else (a, b)
    if not _absorbs(x) or x.shape != y.shape:
        return None
    numbers = _per_channel(operand, x, axis=-1 if op_of(x) == "MatMul" else 1)
    if numbers is None:
        return None
    ones = np.ones_like(numbers)
    zeros = np.zeros_like(numbers)
    if op_type == "Add":
        return _fold(x, _Affine(ones, numbers, [operand]))
    if op_type == "Sub" and is_reflected:
        return _fold(x, _Affine(-ones, numbers, [operand]))
    if op_type == "Sub":
        return _fold(x, _Affine(ones, -numbers, [operand]))
    if op_type == "Mul":
        return _fold(x, _Affine(numbers, zeros))
    with np.errstate(all="ignore"):
        return _fold(x, _Affine(1 / numbers, zeros))


@rules.on("Mul")
def _scaled_dense(y: Tensor, x: Tensor, scale: Tensor) -> Tensor | None:
    """A MatMul of a stack has no bias of its own, so a scale passes through the Add that follows it."""
    if op_of(x) != "Add" or not is_private(x):
        return None
    product, bias = made_by(x, "Add")
    if op_of(product) != "MatMul" or not _absorbs(product) or product.shape != y.shape:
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
def _batch_norm(
    y: Tensor, x: Tensor, *parameters: Tensor, epsilon: float = 1e-5, training_mode: int = 0
) -> Tensor | None:
    if training_mode or not _absorbs(x) or (op_of(x) == "MatMul" and x.rank != 2):
        return None
    if any(parameter.known is None for parameter in parameters):
        return None
    scale, bias, mean, variance = [np.asarray(parameter.known, np.float64) for parameter in parameters]
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + epsilon)
        return _fold(x, _Affine(factor, bias - mean * factor, parameters[1:2]))


@rules.on("Add")
def _lone_batch_norm(y: Tensor, scaled: Tensor, shift: Tensor) -> Tensor | None:
    """With no convolution to fold into, one BatchNormalization keeps images in onnxruntime's blocked layout."""
    if y.rank != 4 or y.dtype != np.float32 or op_of(scaled) != "Mul" or not is_private(scaled):
        return None
    x, scale = made_by(scaled, "Mul")
    if x.shape != y.shape or scale.shape[-3:] != (y.shape[1], 1, 1):
        return None
    factors = _per_channel(scale, x, 1)
    offsets = _per_channel(shift, x, 1)
    if factors is None or offsets is None:
        return None
    parameters = _stored(factors, x, [scale]), _stored(offsets, x, [shift])
    statistics = np.zeros(factors.shape, x.dtype), np.ones(factors.shape, x.dtype)
    return op.BatchNormalization(x, *parameters, *statistics, epsilon=0.0)


@squeezes.on(*ELEMENTWISE - {"Identity"})
def _squeezed_later(y: Tensor, x: Tensor, *others: Tensor | None) -> Tensor | None:
    """TensorFlow's 1-D convolution is a 2-D one and a Squeeze, which would keep its bias and activation from it."""
    image, axes = parts_of(x, 2, "Squeeze")
    if image is None or image.rank != 4 or scalar(axes) != 2 or x.shape != y.shape or not is_private(x):
        return None
    arrays = [other for other in others if other is not None and other.rank]
    if any(other.known is None or other.known.nbytes > LARGE for other in arrays):
        return None
    return repeat(producer(y), [image, *map(_with_height, others)])[0].squeeze(2)


def _with_height(x: Tensor | None) -> Tensor | None:
    if x is None or x.rank < 2:
        return x
    return derived(np.expand_dims(np.asarray(x.known), -2), [x.value])


def _absorbs(x: Tensor) -> bool:
    """Whether `x` is a product whose weights can be changed."""
    op_type = op_of(x)
    if op_type not in PRODUCTS or x.dtype not in (np.float32, np.float64) or not is_private(x):
        return False
    _, w, *biases = made_by(x, *PRODUCTS)
    if any(parameter.known is None for parameter in (w, *biases)):
        return False
    if op_type == "Gemm":
        return producer_attributes(x).get("beta", 1) == 1 and all(bias.rank < 2 for bias in biases)
    return op_type != "MatMul" or w.rank == 2


def _per_channel(operand: Tensor, x: Tensor, axis: int) -> Array | None:
    """One number for each channel of `x`, if the operand varies along no other axis."""
    array = operand.known
    if array is None or array.ndim > x.rank:
        return None
    channels = x.shape[axis]
    aligned = (1,) * (x.rank - array.ndim) + array.shape
    if not isinstance(channels, int) or aligned[axis] != array.size or array.size not in (1, channels):
        return None
    return np.broadcast_to(array.astype(np.float64).ravel(), channels)


def _fold(x: Tensor, affine: _Affine) -> Tensor | None:
    """Change the node that gives `x`, in place."""
    node = producer(x)
    source, w, bias = parts_of(x, 3, node.op_type)
    scales = (affine.scale != 1).any()
    shifts = affine.shift.any()
    if scales and len(w.value.uses()) > 1 and w.known.nbytes > LARGE:  # it would be stored twice
        return None
    if shifts and node.op_type == "MatMul" and source.rank != 2:  # only Gemm has a bias
        return None

    with np.errstate(all="ignore"):
        weights = _scaled(w.known, affine.scale.astype(x.dtype), x) if scales else None
        old_offsets = 0 if bias is None else bias.known * affine.scale
        offsets = (affine.shift + old_offsets).astype(x.dtype)
    if not np.isfinite(offsets).all() or (weights is not None and not np.isfinite(weights).all()):
        return None

    if weights is not None:
        node.replace_input_with(1, _stored(weights, x, [w]).value)
    if shifts or bias is not None:
        if node.op_type == "MatMul":
            node.op_type = "Gemm"
        node.resize_inputs(3)
        node.replace_input_with(2, _stored(offsets, x, affine.shift_sources if bias is None else [bias]).value)
    return renamed(x)


def _scaled(w: Array, scale: Array, product: Tensor) -> Array:
    """The weights that make each of the product's channels `scale` times as large."""
    attributes = producer_attributes(product)
    if op_of(product) == "ConvTranspose":  # [in, out / group, *kernel]
        groups = attributes.get("group", 1)
        by_input = scale.reshape(groups, -1).repeat(len(w) // groups, 0)
        return w * by_input.reshape(*w.shape[:2], *[1] * (w.ndim - 2))
    if op_of(product) == "Conv" or attributes.get("transB"):
        return w * scale.reshape(-1, *[1] * (w.ndim - 1))
    return w * scale


def _stored(array: Array, like: Tensor, sources: Sequence[Tensor]) -> Tensor:
    """Always as an initializer, since a Constant would stand after the node that now reads it."""
    array = array.astype(like.dtype, copy=False)
    result = derived(array, [source.value for source in sources])
    if not result.value.is_initializer():
        result = frozen_weight("folded", array)
    return result
