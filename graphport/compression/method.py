"""What every way of compressing a model provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from graphport.compression.examples import Examples
from graphport.compression.sensitivity import harms
from graphport.ir import Graph

_WORTH = 3  # a part stays in float32 only if its share of the harm is this many times its share of the cost
_LEAST_HARM = 0.03


@dataclass(frozen=True)
class Part:
    """A layer or a weight that can be compressed, or left in float32."""

    noise: float  # the mean square that compressing adds to the tensor after which it is named
    weights: int
    work: float = 0  # multiplications that compressing speeds up


class Method(ABC):
    """It measures the model once, and can then build it with any of its parts left as they are."""

    def __init__(self, graph: Graph, examples: Examples) -> None:
        self.graph = graph
        self.examples = examples
        self.parts: dict[str, Part] = {}

    @abstractmethod
    def build(self, exact: Collection[str]) -> Graph:
        """A compressed copy of the graph, in which the `exact` parts stay in float32."""

    def exact_by_default(self) -> list[str]:
        return []

    @cached_property
    def harms(self) -> dict[str, float]:
        """What each part adds to the outputs' squared error."""
        return harms(self.graph, {name: part.noise for name, part in self.parts.items()}, self.examples.fitting)

    @cached_property
    def shares(self) -> dict[str, tuple[float, float]]:
        """Each part's share of all the weights, and of all the work."""
        weights = sum(part.weights for part in self.parts.values()) or 1
        work = sum(part.work for part in self.parts.values()) or 1
        return {name: (part.weights / weights, part.work / work) for name, part in self.parts.items()}

    def ranked(self) -> list[str]:
        """The parts, starting with those that do the most harm for what compressing them saves."""
        return sorted(self.parts, key=lambda name: -self.harms[name] / (sum(self.shares[name]) + 1e-9))

    def most_harmful(self, weights: float, work: float) -> list[str]:
        """The parts that are worth leaving in float32, up to these shares of the weights and of the work."""
        total = sum(self.harms.values())
        chosen = []
        for name in self.ranked():
            its_weights, its_work = self.shares[name]
            is_worth_it = self.harms[name] > total * max(_WORTH * (its_weights + its_work), _LEAST_HARM)
            if is_worth_it and its_weights <= weights and its_work <= work:
                chosen.append(name)
                weights -= its_weights
                work -= its_work
        return chosen
