"""The rules by op. A rule has its op's signature, and may return None to have ONNX's own definition expanded instead.

A rule whose first parameter is called `outputs` is given the node's outputs, for their number, types and shapes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import onnx

from graphport.ir import Tensor, constant
from graphport.ir.rules import RuleTable
from graphport.ir.signatures import has_function

Rule = Callable[..., Any]
_Rule = TypeVar("_Rule", bound=Rule)

COMPOSITES = RuleTable()
PRIMITIVES = RuleTable()


def composite(*op_types: str) -> Callable[[_Rule], _Rule]:
    """A rule for before the layout pass: it gives simpler standard ops, or channels-last ops between Transposes."""
    return COMPOSITES.on(*op_types)


def primitive(*op_types: str) -> Callable[[_Rule], _Rule]:
    """A rule that runs after the layout pass, which can therefore move the op."""
    return PRIMITIVES.on(*op_types)


def is_function(op_type: str) -> bool:
    """Whether ONNX defines this standard op by others."""
    return onnx.defs.has(op_type) and has_function(onnx.defs.get_schema(op_type))


def setting(x: Tensor) -> Tensor:
    """An input that configures an op, such as a scale or a bound, is no weight even if a file stores it as one."""
    return x if x.known is None else constant(x.known)
