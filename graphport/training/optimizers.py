"""The optimizers' settings, with PyTorch's defaults, and how an update is applied to arrays."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphport.errors import InvalidInput
from graphport.ir import Array
from graphport.maths.updaters import UPDATERS

_ADAM = {"betas": (0.9, 0.999), "eps": 1e-8}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "sgd": {"momentum": 0.0, "weight_decay": 0.0},
    "adam": {**_ADAM, "weight_decay": 0.0},
    "adamw": {**_ADAM, "weight_decay": 0.01},
}


@dataclass(frozen=True)
class Optimizer:
    name: str
    settings: dict[str, Any]

    @staticmethod
    def named(name: str, **given: Any) -> Optimizer:
        """A setting that is None keeps its default."""
        if not isinstance(name, str) or name not in _DEFAULTS:
            raise InvalidInput(f"There is no optimizer called {name!r}; choose one of {', '.join(_DEFAULTS)}")
        given = {key: value for key, value in given.items() if value is not None}
        if unknown := sorted(given.keys() - _DEFAULTS[name].keys()):
            raise InvalidInput(f"{name} has no setting {unknown[0]!r}; it takes {', '.join(_DEFAULTS[name])}")
        return Optimizer(name, {key: _checked(key, value) for key, value in (_DEFAULTS[name] | given).items()})

    @property
    def moments(self) -> tuple[str, ...]:
        """The names of what it keeps for each weight."""
        return ("mean", "square") if self.name != "sgd" else ("velocity",) if self.settings["momentum"] else ()

    def coefficients(self, lr: Any, step: Any) -> list[Any]:
        """What the updater takes at this step, counting from 1. Both may be floats or float64 tensors."""
        decay = self.settings["weight_decay"]
        if self.name == "sgd":
            return [lr, decay, self.settings["momentum"]]
        first, second = self.settings["betas"]
        decays = [0.0, 1 - lr * decay] if self.name == "adamw" else [decay, 1.0]
        return [
            lr / (1 - first**step),
            *decays,
            1 - first,
            1 - second,
            (1 - second**step) ** -0.5,
            self.settings["eps"],
        ]


def update(w: Array, g: Array, moments: Sequence[Array], coefficients: Sequence[float]) -> tuple[list[Array], bool]:
    """`kernels.updates.update` in NumPy, for jobs that are too small to load Numba for."""
    with np.errstate(all="ignore"):
        results = [np.asarray(x) for x in UPDATERS[len(moments)](w, g, moments, coefficients, np.sqrt)]
    return results, bool(np.isfinite(results[0]).all())


def non_negative(name: str, value: Any, below: float = math.inf) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < below):
        limit = "" if below == math.inf else f" and below {below}"
        raise InvalidInput(f"{name} must be a finite number, at least 0{limit}, not {value!r}")
    return float(value)


def _checked(name: str, value: Any) -> Any:
    if name != "betas":
        return non_negative(name, value)
    if not (isinstance(value, list | tuple) and len(value) == 2):
        raise InvalidInput(f"betas must be a pair of numbers, not {value!r}")
    return [non_negative("each of betas", beta, below=1) for beta in value]
