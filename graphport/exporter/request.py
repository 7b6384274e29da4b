"""What every writer is asked for, and what it gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from graphport.errors import InvalidInput
from graphport.ir import Graph
from graphport.passes.lower import backprop_ops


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


@dataclass(frozen=True)
class Translation:
    """A model that is ready to be written, with the new names of any inputs and outputs that could not keep theirs."""

    write: Callable[[Path], None]
    input_names: Mapping[str, str] = field(default_factory=dict)
    output_names: Mapping[str, str] = field(default_factory=dict)
