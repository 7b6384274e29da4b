"""Real numbers that are stored as integers, and products that are computed on those integers."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from graphport.ir import Array, Shape, Tensor, arange, constant, dims, op, own_op, values
from graphport.maths.axes import along_axis
from graphport.maths.quantization import saturate

_TINY = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = scale · (stored - zero_point).

    Both are scalars; or vectors along `axis`; or shaped like the tensor, with one entry to a block along `axis`.
    """

    scale: Array
    zero_point: Array  # it has the stored type
    axis: int | None = None
    block_size: int | None = None

    def equals(self, other: Quantization | None) -> bool:
        if other is None or (self.axis, self.zero_point.dtype) != (other.axis, other.zero_point.dtype):
            return False
        return np.array_equal(self.scale, other.scale) and np.array_equal(self.zero_point, other.zero_point)

    def saturates_within(self, low: float, high: float) -> bool:
        """Whether quantizing alone does all that clipping to these bounds would do first."""
        limits = np.iinfo(self.zero_point.dtype)
        lowest = np.rint(low / self.scale) + self.zero_point
        highest = np.rint(high / self.scale) + self.zero_point
        return bool(np.all(lowest <= limits.min) and np.all(highest >= limits.max))

    def quantize(self, x: Tensor) -> Tensor:
        dtype = self.zero_point.dtype
        if dtype.itemsize <= 2:
            return op.QuantizeLinear(x, self.scale, self.zero_point, axis=self.axis, block_size=self.block_size)
        steps = op.Round(x / self._spread(self.scale, x)) + self._spread(self.zero_point, x)
        return saturate(steps, dtype)

    def dequantize(self, stored: Tensor) -> Tensor:
        is_wide = stored.dtype.itemsize > 2
        if not is_wide or (stored.dtype == np.int32 and not self.zero_point.any()):
            return op.DequantizeLinear(stored, self.scale, self.zero_point, axis=self.axis, block_size=self.block_size)
        steps = stored.astype(np.float32) - self._spread(self.zero_point, stored)
        return steps * self._spread(self.scale, stored)

    def _spread(self, parameter: Array, x: Tensor) -> Tensor:
        return spread(constant(parameter, np.float32), x, self.axis or 0, self.block_size or 0)


@dataclass(frozen=True, eq=False)
class Quantized:
    """Integers and what they stand for. Rearranging them before `real` keeps weights as runtimes expect them."""

    stored: Tensor
    quantization: Quantization

    @property
    def shape(self) -> Shape:
        return self.stored.shape

    def real(self) -> Tensor:
        return self.quantization.dequantize(self.stored)

    def transpose(self, *order: int) -> Quantized:
        moved = self.quantization
        if moved.axis is not None:
            moved = replace(moved, axis=order.index(moved.axis))
        if moved.block_size:
            moved = replace(moved, scale=moved.scale.transpose(order), zero_point=moved.zero_point.transpose(order))
        return Quantized(self.stored.transpose(order), moved)

    def in_bytes(self) -> Quantized:
        """With a byte for each of the integers, if they are narrower. Few kernels take those."""
        if not values.is_extension(self.stored.dtype):
            return self
        zero_point = self.quantization.zero_point.astype(np.int8)
        return Quantized(self.stored.astype(np.int8), replace(self.quantization, zero_point=zero_point))

    def rows(self, ids: Tensor) -> Tensor:
        """The real values of these rows. A table is too large to be dequantized whole."""
        table = self.in_bytes()
        each = table.quantization
        chosen = table.stored[ids]
        if each.axis is None:
            return each.dequantize(chosen)
        if each.block_size:
            scale = constant(each.scale)[ids]
            zero_point = constant(each.zero_point)[ids]
            return op.DequantizeLinear(chosen, scale, zero_point, axis=each.axis, block_size=each.block_size)
        if each.axis == 0:
            return op.DequantizeLinear(chosen, constant(each.scale)[ids], constant(each.zero_point)[ids], axis=0)
        return each.dequantize(chosen)


def real(x: Tensor | Quantized) -> Tensor:
    return x.real() if isinstance(x, Quantized) else x


def dequantized(stored: Tensor, scale: Tensor, zero_point: Tensor | None = None, axis: int = -1) -> Tensor:
    """DequantizeLinear, for the parameters of a fused op. There, one zero point may go with many scales."""
    if zero_point is not None and zero_point.shape != scale.shape:
        zero_point = zero_point.expand(scale.dims()).reshape(scale.dims())
    return op.DequantizeLinear(stored, scale, zero_point, axis=axis % max(stored.rank, 1))


def bias_scale(x_scale: Tensor, w_scale: Tensor) -> Tensor:
    """That of an integer product's sums, and so of its bias. It is a constant wherever both are stored."""
    if x_scale.known is None or w_scale.known is None:
        return x_scale * w_scale
    return constant(x_scale.known * w_scale.known)


def spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point for all of `x`, each index of an axis or each block, made to broadcast against it."""
    if dims.static_size(parameter.known_shape) == 1:
        return parameter.reshape()
    if block_size:
        return op.Gather(parameter, arange(x.dim(axis)) / block_size, axis=axis)
    return along_axis(parameter, x, axis)


@own_op()
def hybrid_matmul(x: Tensor, w: Tensor, scale: Tensor, *, symmetric: bool = False) -> Tensor:
    """x @ (w · scale) for an int8 matrix w, computed in integers: each row of x is rounded to 8 bits of its own range.

    `scale` is one number, or one for each column. A `symmetric` range has 0 in its middle.
    """
    if not symmetric and all(size == 1 for size in x.shape[:-1]):  # ONNX's op, which knows only one range
        stored, step, zero_point = op.DynamicQuantizeLinear(x)
        return op.MatMulInteger(stored, w, zero_point).astype(np.float32) * (step * scale)
    if symmetric:
        step = op.Max(abs(x).max(-1, keepdims=True) / 127, _TINY)
        return _product_of_bytes(x / step, w, scale) * step

    low = op.Min(x.min(-1, keepdims=True), 0)
    high = op.Max(x.max(-1, keepdims=True), 0)
    step = op.Max((high - low) / 255, _TINY)
    zero_point = op.Round(-128 - low / step)
    totals = w.astype(np.float32).sum(0) if w.known is None else constant(w.known.sum(0), np.float32)
    return (_product_of_bytes(x / step + zero_point, w, scale) - zero_point * (totals * scale)) * step


def _product_of_bytes(steps: Tensor, w: Tensor, scale: Tensor) -> Tensor:
    """`steps` are rounded to whole numbers from -128 to 127. Kernels are fastest if those are stored unsigned."""
    middle = np.uint8(128)
    stored = op.QuantizeLinear(steps, np.float32(1), middle)
    return op.MatMulInteger(stored, w, middle).astype(np.float32) * scale
