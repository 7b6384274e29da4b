"""The layers that users give as functions, since a file does not hold their code, or holds it as bytecode."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from graphport.errors import InvalidInput
from graphport.importer.keras.config import Layer
from graphport.importer.keras.registry import RULES
from graphport.importer.keras.values import Nest
from graphport.ir import Tensor


class Weights(list[Tensor]):
    """A custom layer's weights in the file's order. `named` has them by the file's names."""

    def __init__(self, named: Mapping[str, Tensor]) -> None:
        super().__init__(named.values())
        self.named = dict(named)


@dataclass(frozen=True)
class CustomFunction:
    """`function(x, config, weights)`. It gets the further arguments of a call as keywords."""

    function: Callable[..., Nest]

    def takes(self, keyword: str) -> bool:
        return keyword in inspect.signature(self.function).parameters

    def passes_masks(self, layer: Layer) -> bool | None:
        """None if nobody says. A Lambda passes none on unless it was given a function for that."""
        usual = False if layer.kind == "Lambda" and not layer.config.get("mask") else None
        return getattr(self.function, "supports_masking", usual)


class CustomLayers:
    def __init__(self, functions: Mapping[str, Callable[..., Nest]]) -> None:
        if not isinstance(functions, Mapping) or not all(map(callable, functions.values())):
            raise InvalidInput("custom_layers must map names to functions")
        self._functions = functions

    def named(self, *names: str) -> CustomFunction | None:
        return next((CustomFunction(self._functions[name]) for name in names if name in self._functions), None)

    def find(self, layer: Layer) -> CustomFunction | None:
        """By the layer's own name, which tells Lambdas apart, or else by its class."""
        if layer.kind.startswith("ops."):
            return self.named(layer.name, layer.kind)
        return self.named(layer.name, layer.rule_name, layer.class_name)

    def claims(self, layer: Layer) -> bool:
        """Whether the layer is the user's to give, be it given or not."""
        return self.find(layer) is not None or layer.rule_name not in RULES
