"""What every writer is asked for, and what it gives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from graphport.errors import InvalidInput
from graphport.ir import Graph
from graphport.passes.lower import backprop_ops

Writer = Callable[[Path], None]


@dataclass(frozen=True)
class Request:
    format: str
    lower: bool = False  # whether backprop ops may be rewritten into standard ones
    opset: int | None = None

    def refuse_opset(self) -> None:
        if self.opset is not None:
            raise InvalidInput("Only ONNX has opsets")

    def unlowered_ops(self, graph: Graph) -> dict[str, list[str]]:
        """The nodes of each backprop op, unless they are to be lowered."""
        return {} if self.lower else backprop_ops(graph)
