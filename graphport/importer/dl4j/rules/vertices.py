"""The vertices of a ComputationGraph that hold no layer. Those on series are with the recurrent layers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from graphport.errors import InvalidModel
from graphport.importer.dl4j.driver import RULES
from graphport.ir import Tensor, concat
from graphport.ir import op as ops  # a setting is called `op`
from graphport.maths.reductions import euclidean_norm

_ELEMENTWISE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": operator.add,
    "Average": operator.add,
    "Max": ops.Max,
    "Product": operator.mul,
    "Subtract": operator.sub,
}


@RULES.on("MergeVertex", ignores=["modified"])
def merge(*parts: Tensor, mergeAxis: int = 1) -> Tensor:
    return concat(parts, mergeAxis)


@RULES.on("ElementWiseVertex")
def elementwise(*operands: Tensor, op: str) -> Tensor:
    if op == "Subtract" and len(operands) > 2:
        raise InvalidModel(f"it subtracts {len(operands)} inputs, not 2")
    result = functools.reduce(_ELEMENTWISE[op], operands)
    return result / len(operands) if op == "Average" else result


@RULES.on("SubsetVertex")
def subset(x: Tensor, *, first: int, last: int) -> Tensor:
    return x[:, first : last + 1]


@RULES.on("StackVertex")
def stack(*parts: Tensor) -> Tensor:
    return concat(parts, 0)


@RULES.on("UnstackVertex")
def unstack(x: Tensor, *, first: int, stackSize: int) -> Tensor:
    batch = x.dim(0) / stackSize
    return x[first * batch : (first + 1) * batch]


@RULES.on("ScaleVertex")
def scale(x: Tensor, *, scaleFactor: float) -> Tensor:
    return x * scaleFactor


@RULES.on("ShiftVertex")
def shift(x: Tensor, *, shiftFactor: float) -> Tensor:
    return x + shiftFactor


@RULES.on("ReshapeVertex", ignores=["maskShape"])
def reshape(x: Tensor, *, newShape: Sequence[int], reshapeOrder: str = "c") -> Tensor:
    if reshapeOrder == "f":
        return x.transpose().reshape(newShape[::-1]).transpose()
    return x.reshape(newShape)


@RULES.on("L2Vertex", ignores=["eps"])
def distance(a: Tensor, b: Tensor) -> Tensor:
    return euclidean_norm(a - b, range(1, a.rank))[:, None]


@RULES.on("L2NormalizeVertex")
def l2_normalize(x: Tensor, *, eps: float = 1e-8, dimension: Sequence[int] | None = None) -> Tensor:
    return x / ops.Max(euclidean_norm(x, dimension or range(1, x.rank), keepdims=True), eps)


@RULES.on("PoolHelperVertex")
def drop_first_row_and_column(x: Tensor) -> Tensor:
    return x[:, :, 1:, 1:]
