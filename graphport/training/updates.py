"""From a state and its gradients to the next state."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from graphport.ir import Array
from graphport.maths.updaters import DESCENT, Updater
from graphport.training.optimizers import Optimizer
from graphport.training.state import Gradient, Parameter, Previous, RowGradient, State, Table

# Gives the new weight and moments, or None if the weight is not finite.
Update = Callable[[Updater, Array, Array, Sequence[Array], Sequence[float]], list[Array] | None]

CLIP_EPSILON = 1e-6  # as in PyTorch's clip_grad_norm_
KEPT_BYTES = 16 << 20  # up to this size, the previous weights are simply kept


class NotFinite(Exception):
    """The update of the weight of this name is not finite."""


def in_numpy(
    updater: Updater, w: Array, g: Array, moments: Sequence[Array], coefficients: Sequence[float]
) -> list[Array] | None:
    """For jobs that are too small to load Numba for. Unlike the kernel, it overwrites nothing."""
    results = list(map(np.asarray, updater(w, g, moments, coefficients, np.sqrt)))
    return results if is_finite(results[0]) else None


def compiled_update(state: State) -> Update:
    """The update kernel, already compiled for this state, since a caller cannot be interrupted while it runs."""
    from graphport.runtime.kernels.updates import update

    if not state.steps:
        for dtype in {parameter.weight.dtype for parameter in state.parameters.values()}:
            update(DESCENT, np.zeros(1, dtype), np.zeros(1, dtype), (), ())
    return update


def blended(before: dict[str, Gradient], new: dict[str, Gradient], share: float) -> dict[str, Gradient]:
    """The gradients of a batch, from those of its parts so far and of one more that has this share of their weight."""
    if not before:
        return new
    for name in before:
        before[name] = _sum(_scaled(before[name], 1 - share), _scaled(new.pop(name), share))
    return before


def accumulated(state: State, gradients: Mapping[str, Gradient], statistics: Mapping[str, Array]) -> State:
    """The state after one more batch, before any update."""
    if state.pending_batches:
        gradients = {name: _sum(state.pending[name], gradient) for name, gradient in gradients.items()}
    return State(
        state.parameters,
        statistics,
        state.steps,
        state.batches + 1,
        gradients,
        state.pending_batches + 1,
        state.previous,
    )


@np.errstate(all="ignore")
def updated(state: State, optimizer: Optimizer, lr: float, clip_norm: float | None, update: Update) -> State:
    """Apply the mean of the pending gradients. If `update` works in place, `state` loses its moments."""
    parameters = dict(state.parameters)
    gradients = dict[str, Array]()
    for name, gradient in state.pending.items():
        parameters[name], gradients[name] = _dense(parameters[name], gradient, optimizer.idle_factor(lr))
    scale = 1 / state.pending_batches
    if clip_norm is not None:
        norm = scale * math.sqrt(sum(map(_sum_of_squares, gradients.values())))
        scale *= min(clip_norm / (norm + CLIP_EPSILON), 1)
    coefficients = (scale, *optimizer.coefficients(lr, state.steps + 1))
    for name in reversed(gradients):
        old = parameters[name]
        results = update(optimizer.updater, old.weight, gradients[name], old.moments, coefficients)
        if results is None:
            raise NotFinite(name)
        parameters[name] = old.moved(results[0], tuple(results[1:]))
    previous = Previous(_worth_keeping(state, optimizer, lr), state.statistics, coefficients)
    return State(parameters, state.statistics, state.steps + 1, state.batches, previous=previous)


def undone(state: State, optimizer: Optimizer) -> State:
    """The weights from before the last update, without moments."""
    previous = state.previous
    assert previous is not None
    parameters = dict(previous.kept)
    for name, now in state.parameters.items():
        if name not in parameters:
            parameters[name] = Parameter(optimizer.undo(now.weight, now.moments, previous.coefficients), ())
    return State({name: parameters[name] for name in state.parameters}, previous.statistics, batches=state.batches)


def is_finite(gradient: Gradient) -> bool:
    array = gradient.vectors if isinstance(gradient, RowGradient) else gradient
    return np.count_nonzero(np.isfinite(array)) == array.size  # quicker to call than `all`


def _worth_keeping(state: State, optimizer: Optimizer, lr: float) -> Mapping[str, Parameter]:
    """A copy of a large model would add to the peak of memory in the next step."""
    if state.weight_bytes() <= KEPT_BYTES or not optimizer.can_undo(lr):
        return state.parameters
    return {name: replace(each, moments=()) for name, each in state.parameters.items() if isinstance(each, Table)}


def _scaled(gradient: Gradient, factor: float) -> Gradient:
    if isinstance(gradient, RowGradient):
        return RowGradient(gradient.rows, gradient.vectors * factor)
    with np.errstate(all="ignore"):
        return np.multiply(gradient, factor, out=gradient if gradient.flags.writeable else np.empty_like(gradient))


def _sum(a: Gradient, b: Gradient) -> Gradient:
    """It may overwrite b."""
    if isinstance(b, RowGradient):
        assert isinstance(a, RowGradient)
        return RowGradient(np.concatenate([a.rows, b.rows]), np.concatenate([a.vectors, b.vectors]))
    with np.errstate(all="ignore"):
        return np.add(a, b, out=b if b.flags.writeable else np.empty_like(b))


def _dense(parameter: Parameter, gradient: Gradient, idle_factor: float | None) -> tuple[Parameter, Array]:
    """A table takes in the rows that it lacks, and lets the others decay."""
    if not isinstance(gradient, RowGradient):
        return parameter, gradient
    assert isinstance(parameter, Table) and idle_factor is not None
    table = parameter.holding(gradient.rows)
    return replace(table, decay=table.decay * idle_factor), table.summed(gradient)


def _sum_of_squares(array: Array) -> float:
    """In runs, since one float32 total would lose digits. NumPy's dot would start threads of its own."""
    flat = array.ravel("K")
    rest = flat.size % 1024
    runs = flat[rest:].reshape(-1, 1024)
    return float(np.einsum("ij,ij->i", runs, runs).sum(dtype=np.float64) + np.square(flat[:rest]).sum())
