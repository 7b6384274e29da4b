"""Where a tensor comes from, for choosing between a fast form of an op and one that is exact for every value."""

from __future__ import annotations

from graphport.ir import Tensor
from graphport.ir.shapes import PRODUCTS
from graphport.ir.values import is_float

_FARTHEST = 64  # nodes


def may_mark_gaps(x: Tensor) -> bool:
    """Whether a NaN in `x` could stand for a missing value in the caller's data, as it does in maps and series.

    Integers hold none, and past a layer of weights one has spoiled all that lies around it.
    """
    for _ in range(_FARTHEST):
        if not is_float(x.dtype) or x.known is not None:
            return False
        node = x.value.producer()
        if node is None:
            return True
        if node.op_type in PRODUCTS:
            return False
        sources = [Tensor(value) for value in node.inputs if value is not None and value.const_value is None]
        floats = [source for source in sources if source.value.dtype is not None and is_float(source.dtype)]
        if not floats:
            return node.op_type not in ("Cast", "DequantizeLinear", "Gather")
        x = floats[0]
    return True
