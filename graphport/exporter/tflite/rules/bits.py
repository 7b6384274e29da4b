"""Bitwise ops on up to 32 bits. LiteRT has only the exclusive or and the shift to the right."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphport.exporter.tflite.ops import lite
from graphport.exporter.tflite.registry import rule
from graphport.ir import Tensor, constant, op
from graphport.passes.decompose.arithmetic import shifted_out


def _halved(x: Tensor) -> Tensor:
    result: Tensor = lite.RIGHT_SHIFT(x, constant(1, x.dtype))
    return result.assume(x.known_shape)


@rule("BitwiseXor")
def exclusive_or(x: Tensor, y: Tensor) -> Tensor:
    return lite.BITWISE_XOR(x, y)


@rule("BitwiseNot")
def invert(x: Tensor) -> Tensor:
    return -1 - x


@rule("BitwiseAnd")
def both(x: Tensor, y: Tensor) -> Tensor:
    """x + y = (x ^ y) + 2 (x & y). Taken of the halves, that gives all bits but the lowest, and cannot overflow."""
    higher = _halved(x) + _halved(y) - _halved(x ^ y)
    return higher + (x % 2) * (y % 2)


@rule("BitwiseOr")
def either(x: Tensor, y: Tensor) -> Tensor:
    return (x ^ y) ^ (x & y)


@rule("BitShift")
def shift(outputs: Sequence[Tensor], x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    width = 8 * x.dtype.itemsize
    places = op.Clip(count.astype(np.int64), 0, width - 1)
    if direction == "RIGHT":
        shifted = lite.RIGHT_SHIFT(x, places.astype(x.dtype)).assume(outputs[0].known_shape)
    else:
        factors = constant(2 ** np.arange(width, dtype=np.int64))[places]
        shifted = (x.astype(np.int64) * factors).astype(x.dtype)
    return shifted_out(shifted, x, count, direction)
