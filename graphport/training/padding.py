"""Finds the padding of sequences, which need not be computed if the model ignores it."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from graphport.datasets.columns import Column
from graphport.errors import InvalidInput
from graphport.ir import Array, Port
from graphport.training.data import Batching, Padding, Samples, chunks
from graphport.training.heads import padding_mask
from graphport.training.losses import Classification
from graphport.training.state import State, Table
from graphport.training.trainer import Trainer

_PROBED = 4  # samples


def with_padding(samples: Samples, trainer: Trainer) -> Samples:
    """The same samples, whose batches end with their longest sequence."""
    mask = padding_mask(trainer.inputs)
    if mask is None or not _is_sequence(mask) or trainer.objective.statistics:  # a batch norm counts the padding too
        return samples
    shape = samples.inputs[mask.name].shape
    if len(shape) != 2:
        return samples
    sequences = [port.name for port in trainer.inputs if _is_sequence(port)]
    padded = frozenset(name for name in sequences if samples.inputs[name].shape[:2] == shape)
    lengths = _lengths(samples.inputs[mask.name], 0)
    loss = trainer.objective.loss
    in_target = isinstance(loss, Classification) and samples.target is not None and samples.target.shape == shape
    if in_target:
        assert samples.target is not None
        lengths = np.maximum(lengths, _lengths(samples.target, loss.options.ignore_label))
    return replace(samples, padding=Padding(lengths, padded, in_target))


def ignores_padding(trainer: Trainer, samples: Samples, batching: Batching) -> bool:
    """Whether the shortest samples have the same loss without their padding. A plain mean over tokens has not."""
    rows = samples.by_length(samples.rows)[-(batching.size if batching.is_fixed else _PROBED) :]
    state = _without_blank_weights(trainer.state)
    try:
        padded = trainer.probe(*replace(samples, padding=None).take(rows), state)
        trimmed = trainer.probe(*samples.take(rows), state)
    except InvalidInput:
        return False
    return padded != 0 and math.isclose(padded, trimmed, rel_tol=1e-5, abs_tol=1e-7)


def _is_sequence(port: Port) -> bool:
    return port.shape is not None and len(port.shape) > 1 and not isinstance(port.shape[1], int)


def _lengths(column: Column, filler: float) -> Array:
    """How far each row goes before it holds nothing but the filler. A row of only that is taken whole."""
    parts = chunks(column, np.arange(column.shape[0]))
    return np.concatenate([part.shape[1] - (part[:, ::-1] != filler).argmax(1) for part in parts])


def _without_blank_weights(state: State) -> State:
    """A weight that starts as zeros would hide what its layer is given."""
    rng = np.random.default_rng(0)
    parameters = dict(state.parameters)
    for name, parameter in parameters.items():
        weight = parameter.weight
        if not isinstance(parameter, Table) and weight.size and weight.min() == weight.max():
            noisy = weight + rng.normal(0, 0.1, weight.shape).astype(weight.dtype)
            parameters[name] = replace(parameter, weight=noisy)
    return replace(state, parameters=parameters)
