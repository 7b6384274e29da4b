"""Finds the padding of sequences, which need not be computed if the model ignores it."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from graphport.datasets.columns import Column
from graphport.errors import InvalidInput
from graphport.ir import Array, Port
from graphport.training.data import Batch, Batching, Padding, Samples, chunks
from graphport.training.heads import padding_mask
from graphport.training.losses import Classification, Tally
from graphport.training.state import State, Table
from graphport.training.trainer import Trainer

DIVIDED_FROM = 1 << 22  # parameters; a smaller model's activations are not worth the extra calls

_PROBED = 4  # samples


def without_padding(samples: Samples, trainer: Trainer, batching: Batching) -> Samples:
    """The same samples, whose batches end with their longest sequence if that changes nothing."""
    trimmed = _trimmed(samples, trainer)
    if trimmed.padding is None:
        return samples
    state = _without_blank_weights(trainer.state)
    by_length = trimmed.by_length(trimmed.rows)
    shortest = by_length[-(batching.size if batching.is_fixed else _PROBED) :]
    if not _agree(trainer, state, samples.take(shortest), [trimmed.take(shortest)]):  # as with a plain mean over tokens
        return samples
    is_large = trainer.objective.parameter_count >= DIVIDED_FROM
    if batching.is_fixed or samples.target is None or not is_large:
        return trimmed
    pair = by_length[[len(by_length) // 2, -1]]
    is_divisible = _agree(trainer, state, trimmed.take(pair), [trimmed.take(row[None]) for row in pair])
    return replace(trimmed, padding=replace(trimmed.padding, is_divisible=is_divisible))


def _trimmed(samples: Samples, trainer: Trainer) -> Samples:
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


def _agree(trainer: Trainer, state: State, batch: Batch, parts: list[Batch]) -> bool:
    """Whether these parts together have the batch's loss."""
    try:
        expected = trainer.probe(*batch, state).mean_loss
        found = sum((trainer.probe(*part, state) for part in parts), Tally()).mean_loss
    except InvalidInput:
        return False
    return expected != 0 and math.isclose(expected, found, rel_tol=1e-5, abs_tol=1e-7)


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
