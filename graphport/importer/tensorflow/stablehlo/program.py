"""A StableHLO module as plain data. Values are numbered through the whole module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class TensorType:
    dtype: np.dtype
    shape: tuple[int | None, ...]


@dataclass(frozen=True)
class Operation:
    name: str  # without "stablehlo."
    operands: Sequence[int]
    results: Sequence[int]
    types: Sequence[TensorType | str]  # of the results; as text if the IR has no such type
    attributes: Mapping[str, object]
    regions: Sequence[Block]


@dataclass(frozen=True)
class Block:
    """The body of a function, or a region of an operation. A region sees the values around it."""

    arguments: Sequence[int]
    types: Sequence[TensorType | str]  # of the arguments
    operations: Sequence[Operation]
    returned: Sequence[int]

    def maker(self, value: int) -> Operation | None:
        return next((operation for operation in self.operations if value in operation.results), None)

    def formula(self, value: int, names: Sequence[str], depth: int = 8) -> str:
        """How a value comes from the arguments, which have these names, such as "select(GT(a,b),a,b)"."""
        if value in self.arguments:
            return names[self.arguments.index(value)]
        operation = self.maker(value)
        if operation is None or depth == 0 or operation.name in ("constant", "func.call"):
            return f"%{value}"
        name = operation.attributes.get("comparison_direction", operation.name)
        return f"{name}({','.join(self.formula(operand, names, depth - 1) for operand in operation.operands)})"


@dataclass(frozen=True)
class Module:
    functions: Mapping[str, Block]
    size: int  # the number of operations
