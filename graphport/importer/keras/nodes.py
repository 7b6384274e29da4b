"""A call of a layer as a node of a `Program`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from graphport.importer.keras.config import Layer
from graphport.importer.keras.values import Nest, leaves
from graphport.importer.program import Node


@dataclass(frozen=True)
class Use:
    """A tensor among a call's arguments."""

    name: str


class LayerNode(Node):
    """The arguments are nests of constants and `Use`s. The node's inputs are those tensors, as one flat list."""

    def __init__(
        self,
        name: str,
        layer: Layer,
        args: Sequence[Nest],
        kwargs: dict[str, Nest] | None = None,
        *,
        outputs: int = 1,
        training: bool | None = None,
    ) -> None:
        self.layer = layer
        self.args = list(args)
        self.kwargs = kwargs or {}
        self.training = training  # if the model's author fixed it for this call
        inputs = [use.name for use in leaves(Use, [self.args, self.kwargs])]
        super().__init__(name, layer.kind, inputs, [name, *(f"{name}:{index}" for index in range(1, outputs))])

    @property
    def results(self) -> list[Use]:
        return [Use(name) for name in self.outputs]
