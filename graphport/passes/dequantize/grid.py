"""The real values that a quantized tensor's integers stand for."""

from __future__ import annotations

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from graphport.ir import Array, Tensor, values
from graphport.ir.rewrite import attributes_of, inputs_of
from graphport.maths.integers import spread


class Grid(NamedTuple):
    """The parameters of a QuantizeLinear or its inverse. They may be computed as the graph runs."""

    scale: Tensor
    zero_point: Tensor | None = None
    axis: int = 1
    block_size: int = 0

    @classmethod
    def of(cls, node: ir.Node) -> Grid:
        _, scale, *zero_point = inputs_of(node)
        given = attributes_of(node)
        return cls(scale, next(iter(zero_point), None), given.get("axis", 1), given.get("block_size", 0))

    @property
    def is_uniform(self) -> bool:
        return self.scale.size().const == 1

    def equals(self, other: Grid) -> bool:
        has_same_axes = self.is_uniform or (self.axis, self.block_size) == (other.axis, other.block_size)
        return has_same_axes and _same(self.scale, other.scale) and _same(self.zero_point, other.zero_point)

    def real(self, steps: Tensor, like: Tensor) -> Tensor:
        """What these numbers stand for in the tensor `like`."""
        steps = steps.astype(self.scale.dtype)
        if self.zero_point is not None and not _same(self.zero_point, None):
            steps = steps - self._spread(self.zero_point, like)
        return steps * self._spread(self.scale, like)

    def steps(self, x: Tensor) -> Tensor:
        """The inverse of `real`, with no rounding."""
        steps = x / self._spread(self.scale, x)
        if self.zero_point is None:
            return steps
        return steps + self._spread(self.zero_point, x)

    def arrays(self, shape: tuple[int, ...] = ()) -> tuple[Array, Array] | None:
        """The scale and zero point, to broadcast against an array of this shape; None if they are computed."""
        scale = self.scale.known
        zero_point = _contents(self.zero_point)
        if scale is None or zero_point is None:
            return None

        def over(parameter: Array) -> Array:
            parameter = parameter.astype(np.float32)
            if parameter.size == 1:
                return parameter.reshape(())
            if self.block_size:
                return parameter.take(np.arange(shape[self.axis]) // self.block_size, self.axis)
            return parameter.reshape(-1, *[1] * (len(shape) - self.axis % len(shape) - 1))

        return over(scale), over(zero_point)

    def uniform_arrays(self) -> tuple[Array, Array] | None:
        """The scale and zero point as scalars, if they are that and are stored."""
        return self.arrays() if self.is_uniform else None

    def _spread(self, parameter: Tensor, like: Tensor) -> Tensor:
        return spread(parameter.astype(self.scale.dtype), like, self.axis, self.block_size)


def limits(dtype: np.dtype[Any]) -> tuple[float, float]:
    """The least and the greatest number of a quantized type."""
    info = ml_dtypes.finfo(dtype) if values.is_float(dtype) else ml_dtypes.iinfo(dtype)
    return float(info.min), float(info.max)


def _contents(parameter: Tensor | None) -> Array | None:
    """One that is left out is 0."""
    return np.zeros(()) if parameter is None else parameter.known


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    """Whether two parameters are known to be equal."""
    first = _contents(a)
    second = _contents(b)
    if first is None or second is None:
        return a == b
    broadcasts = first.size == second.size or 1 in (first.size, second.size)
    return broadcasts and bool((first.astype(np.float64).ravel() == second.astype(np.float64).ravel()).all())
