"""The optimizers. Each is a class whose fields are its settings, with PyTorch's defaults, and a row of `OPTIMIZERS`."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from graphport.errors import InvalidInput
from graphport.ir import Array, Tensor
from graphport.maths import updaters
from graphport.maths.updaters import Updater
from graphport.training.checks import non_negative, row_of

Setting = float | Sequence[float]

_Number = TypeVar("_Number", float, Tensor)

_GENTLE_RATE = 0.01


@dataclass(frozen=True)
class Optimizer(ABC):
    weight_decay: float = 0.0

    @property
    @abstractmethod
    def updater(self) -> Updater: ...

    @abstractmethod
    def coefficients(self, lr: _Number, step: _Number) -> list[_Number | float]:
        """What the updater's formula takes at this step, counting from 1. Both may be floats or float64 tensors."""

    def idle_factor(self, lr: float) -> float | None:
        """What a step multiplies a weight by that has never had a gradient, if it does nothing else to it."""
        return None if self.weight_decay else 1.0

    def can_undo(self, lr: float) -> bool:
        """Whether `undo` finds the weight from before a step, to within rounding."""
        return False

    def undo(self, weight: Array, moments: Sequence[Array], coefficients: Sequence[float]) -> Array:
        raise NotImplementedError


@dataclass(frozen=True)
class SGD(Optimizer):
    momentum: float = 0.0

    @property
    def updater(self) -> Updater:
        return updaters.MOMENTUM if self.momentum else updaters.DESCENT

    def coefficients(self, lr: _Number, step: _Number) -> list[_Number | float]:
        return [lr, self.weight_decay, self.momentum]


@dataclass(frozen=True)
class Adam(Optimizer):
    betas: Sequence[float] = (0.9, 0.999)
    eps: float = 1e-8

    @property
    def updater(self) -> Updater:
        return updaters.ADAM

    def coefficients(self, lr: _Number, step: _Number) -> list[_Number | float]:
        first, second = self.betas
        rate = lr / (1 - first**step)
        correction = (1 - second**step) ** -0.5
        decay, shrink = self._decay_and_shrink(lr)
        return [rate, decay, shrink, 1 - first, 1 - second, correction, self.eps]

    def can_undo(self, lr: float) -> bool:
        # Adam moves a weight by about `lr` whatever the gradient, so a gentle step swamps none of its digits.
        return max(lr, lr * self.weight_decay) <= _GENTLE_RATE

    def undo(self, weight: Array, moments: Sequence[Array], coefficients: Sequence[float]) -> Array:
        return np.asarray(updaters.before_adam(weight, moments, coefficients, np.sqrt))

    def _decay_and_shrink(self, lr: _Number) -> tuple[float, _Number | float]:
        return self.weight_decay, 1.0


@dataclass(frozen=True)
class AdamW(Adam):
    weight_decay: float = 0.01

    def idle_factor(self, lr: float) -> float | None:
        return 1 - lr * self.weight_decay

    def _decay_and_shrink(self, lr: _Number) -> tuple[float, _Number | float]:
        return 0.0, 1 - lr * self.weight_decay


OPTIMIZERS: dict[str, type[Optimizer]] = {"sgd": SGD, "adam": Adam, "adamw": AdamW}


def optimizer_named(name: str, **settings: Setting | None) -> Optimizer:
    """A setting that is None keeps its default."""
    kind = row_of(OPTIMIZERS, name, "optimizer")
    known = [field.name for field in dataclasses.fields(kind)]
    given = {key: value for key, value in settings.items() if value is not None}
    for key in given:
        if key not in known:
            raise InvalidInput(f"{name} has no setting {key!r}; it takes {', '.join(known)}")
    return kind(**{key: _checked(key, value) for key, value in given.items()})  # type: ignore[arg-type]


def _checked(name: str, value: Setting) -> Setting:
    if name != "betas":
        return non_negative(name, value)
    if not (isinstance(value, list | tuple) and len(value) == 2):
        raise InvalidInput(f"betas must be a pair of numbers, not {value!r}")
    return tuple(non_negative("each of betas", beta, below=1) for beta in value)
