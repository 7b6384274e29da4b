"""Casts, and the ops that work on the bits of their elements."""

import numpy as np

from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, op
from graphport.ir.values import is_float
from graphport.maths import bits

tf_rule("NextAfter")(bits.next_after)


@tf_rule("Cast")
def cast(x: Tensor, *, DstT: np.dtype, Truncate: bool) -> Tensor:
    if Truncate and is_float(x.dtype) and is_float(DstT):
        x = bits.truncate_mantissa(x, DstT)
    return x.astype(DstT)


@tf_rule("Bitcast")
def bitcast(x: Tensor, *, type: np.dtype) -> Tensor:
    return bits.bitcast(x, type)


@tf_rule("LeftShift", "RightShift")
def shift(x: Tensor, y: Tensor, *, op_name: str) -> Tensor:
    """TensorFlow shifts by less than the width, whatever it is asked."""
    distance = op.Min(op.Max(y, 0), 8 * y.dtype.itemsize - 1)
    return bits.shift_left(x, distance) if op_name == "LeftShift" else bits.shift_right(x, distance)


@tf_rule("PopulationCount")
def population_count(x: Tensor) -> Tensor:
    return bits.population_count(x).astype(np.uint8)
