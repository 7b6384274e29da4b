"""What every way of compressing a model provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from graphport.compression.examples import Examples
from graphport.compression.sensitivity import harms
from graphport.ir import Graph

_EXACT_WEIGHTS = 0.018  # the share that may stay in float32 by default, which makes a file 5% larger
_EXACT_WORK = 0.02  # which takes three times as long in float32
_BARGAIN = 3  # how many times its share of the cost a part's share of the harm must be
_LEAST_HARM = 0.02  # as a share
_USELESS = 0.12  # an error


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

    def most_harmful(self) -> list[str]:
        """The parts that are worth leaving in float32, within small shares of the weights and of the work.

        A model that would still be of little use gives up more of its speed, but not of its size.
        """
        total = sum(self.harms.values())
        remaining = total
        weights = _EXACT_WEIGHTS
        work = _EXACT_WORK
        chosen = []
        for name in self.ranked():
            its_weights, its_work = self.shares[name]
            harm = self.harms[name]
            is_bargain = its_work <= work and harm > total * max(_BARGAIN * (its_weights + its_work), _LEAST_HARM)
            is_needed = remaining > _USELESS**2 and harm > _LEAST_HARM * remaining
            if its_weights <= weights and (is_bargain or is_needed):
                chosen.append(name)
                weights -= its_weights
                work -= its_work
                remaining -= harm
        return chosen
