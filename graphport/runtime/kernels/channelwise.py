"""Batch normalisation of channels-last data, fused with the residual sum and the Relu that often follow it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from graphport.runtime.kernels import memory, threads
from graphport.runtime.kernels.compiler import compiled
from graphport.runtime.kernels.layout import BYTES_PER_NANOSECOND, SUMMED_ROWS, column_sums
from graphport.runtime.kernels.vector import add_widened, lanes, load, maximum, minimum, splat, store, where


class NormGradients(NamedTuple):
    dx: np.ndarray
    dscale: np.ndarray
    dbias: np.ndarray
    dresidual: np.ndarray | None


def moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's mean and (biased) variance."""
    count = math.prod(x.shape[:-1])
    mean = column_sums(x) / count
    return mean, _sums(x, mean, None, None, None, None, None)[1] / count


def batch_norm(
    x: np.ndarray, scale: np.ndarray, bias: np.ndarray, mean: np.ndarray, variance: np.ndarray, *,
    epsilon: float, residual: np.ndarray | None = None, relu: bool = False,
) -> np.ndarray:  # fmt: skip
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias + residual`, clipped at zero if `relu`."""
    y = memory.empty(x.shape, x.dtype)
    _for_rows(_affine, [x, residual, y], [mean, scale / np.sqrt(variance + epsilon), bias, None], relu)
    return y


def batch_norm_backward(
    x: np.ndarray, g: np.ndarray, scale: np.ndarray, mean: np.ndarray, variance: np.ndarray, *,
    epsilon: float, training: bool, y: np.ndarray | None = None, residual: bool = False,
) -> NormGradients:  # fmt: skip
    """The gradients of `batch_norm`. Pass its result as y if it had `relu`.

    If `training`, the mean and variance are x's own `moments`, and dx includes what flows through them.
    """
    spread = np.sqrt(variance + epsilon)
    slope, dx = scale / spread, memory.empty(x.shape, x.dtype)
    masked = None if y is None else memory.empty(x.shape, x.dtype) if residual else dx if training else None
    dbias, products = _sums(x, mean, g, y, masked, *((None, None) if training else (slope, dx)))
    g, dscale = g if masked is None else masked, products / spread
    if training:
        share = -slope / math.prod(x.shape[:-1])
        _for_rows(_affine, [x, g, dx], [mean, share * dscale / spread, share * dbias, slope], False)
    return NormGradients(dx, dscale, dbias, g if residual else None)


def relu_backward(y: np.ndarray, g: np.ndarray) -> np.ndarray:
    """g where the Relu's result (or its input) is positive, and otherwise zero."""
    dx = memory.empty(y.shape, y.dtype)
    _for_rows(_mask, [y, g, dx], [])
    return dx


def _sums(
    x: np.ndarray, mean: np.ndarray, g: np.ndarray | None, y: np.ndarray | None,
    masked: np.ndarray | None, slope: np.ndarray | None, scaled: np.ndarray | None,
) -> np.ndarray:  # fmt: skip
    """Each channel's sums of g and of g·(x - mean), where g is masked by y > 0, and is x - mean if it is None.

    On the way, g is written to `masked`, and g·slope to `scaled`.
    """

    def some_rows(*arrays: np.ndarray) -> np.ndarray:
        sums = np.zeros((2, x.shape[-1]))
        _add_products(*arrays, *sums)
        return sums

    return np.sum(_for_rows(some_rows, [x, g, y, masked, scaled], [mean, slope]), axis=0).astype(x.dtype)


def _for_rows(kernel: Callable[..., Any], tensors: list[Any], vectors: list[Any], *flags: bool) -> list[Any]:
    """Share the rows of tensors of one shape among threads. Vectors have a value for each channel; None is empty."""
    like = tensors[0]
    for arrays, shape in (tensors, like.shape), (vectors, like.shape[-1:]):
        if any(array is not None and (array.shape, array.dtype) != (shape, like.dtype) for array in arrays):
            raise ValueError(
                f"expected {like.dtype} of shape {shape}, but got {[getattr(a, 'shape', None) for a in arrays]}"
            )
    nothing = np.empty(0, like.dtype)
    tensors, vectors = ([nothing if a is None else memory.flat(a) for a in arrays] for arrays in (tensors, vectors))

    def some(start: int, stop: int) -> Any:
        return kernel(*(tensor[start:stop] for tensor in tensors), *vectors, *flags)

    nanoseconds = sum(tensor.nbytes for tensor in tensors) / BYTES_PER_NANOSECOND / 2
    return threads.split(some, like.size, nanoseconds, multiple=max(len(vectors[0]), 1) if vectors else lanes(like))


@compiled
def _affine(x: Any, other: Any, y: Any, mean: Any, slope: Any, offset: Any, other_slope: Any, relu: bool) -> None:
    for row in range(0, len(x), maximum(len(mean), 1)):
        for c in range(0, len(mean), lanes(x)):
            count = len(mean) - c
            value = (load(x, row + c, count) - load(mean, c, count)) * load(slope, c, count) + load(offset, c, count)
            if len(other_slope):
                value += load(other, row + c, count) * load(other_slope, c, count)
            elif len(other):
                value += load(other, row + c, count)
            store(y, row + c, maximum(value, 0) if relu else value, count)


@compiled
def _add_products(
    x: Any, g: Any, y: Any, masked: Any, scaled: Any, mean: Any, slope: Any, sums: Any, products: Any
) -> None:
    width = maximum(len(mean), 1)
    block = width * (SUMMED_ROWS if width <= 2 * lanes(x) else SUMMED_ROWS // 4)  # a block stays in the level-1 cache
    for top in range(0, len(x), block):
        for c in range(0, width, lanes(x)):
            count = width - c
            centre, total, product = load(mean, c, count), splat(x, 0), splat(x, 0)
            for at in range(top + c, minimum(top + block, len(x)), width):
                deviation = load(x, at, count) - centre
                value = load(g, at, count) if len(g) else deviation
                if len(y):
                    value = where(load(y, at, count) > 0, value, 0)
                if len(masked):
                    store(masked, at, value, count)
                if len(scaled):
                    store(scaled, at, value * load(slope, c, count), count)
                total, product = total + value, product + value * deviation
            add_widened(sums, c, total, count)
            add_widened(products, c, product, count)


@compiled
def _mask(y: Any, g: Any, dx: Any) -> None:
    for i in range(0, len(y), lanes(y)):
        count = len(y) - i
        store(dx, i, where(load(y, i, count) > 0, load(g, i, count), 0), count)
