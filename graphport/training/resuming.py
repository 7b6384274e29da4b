"""Whether a checkpoint belongs to a run, and what the run takes over from it."""

from __future__ import annotations

from dataclasses import asdict, replace
from importlib import metadata

import numpy as np

from graphport.training.checkpoint import Checkpoint, Json
from graphport.training.data import Samples
from graphport.training.identity import checksum
from graphport.training.losses import LossOptions
from graphport.training.state import State
from graphport.training.trainer import Trainer

# What a run of the first release did, whose checkpoints do not say.
FIRST_RELEASE: Json = {
    "lora": None,
    "lora_alpha": None,
    "train_mode": False,
    "clip_norm": None,
    "accumulate": 1,
    "class_weight": None,
    "label_smoothing": 0.0,
    "ignore_label": LossOptions().ignore_label,
    "schedule": "constant",
    "warmup": 0,
    "patience": None,
    "split_evenly": False,
    "batch_by_length": False,
}

_SAMPLED_ROWS = 64


def recipe_of(trainer: Trainer) -> Json:
    """What decides a trainer's results, other than its batches."""
    names = np.array([*trainer.trainable, *trainer.state.statistics], object)
    return {
        **trainer.identity,
        "release": metadata.version("graphport"),
        "trainable": f"{len(trainer.trainable)} weights whose names have the checksum {checksum([names])}",
        "loss": trainer.loss,
        "output": trainer.objective.loss.output,
        **asdict(trainer.task.options),
        "class_weight": trainer.class_weight,
        "labels": trainer.labels,
        "optimizer": trainer.optimizer_name,
        "lr": trainer.lr,
        **asdict(trainer.optimizer),
        "clip_norm": trainer.clip_norm,
        "accumulate": trainer.accumulate,
        "lora": trainer.task.lora,
        "lora_alpha": trainer.task.lora_alpha,
        "train_mode": trainer.objective.has_modes,
        "trainer_seed": trainer.task.seed if trainer.objective.has_modes or trainer.task.lora else None,
    }


def begun_with(checkpoint: Checkpoint | None) -> Json:
    """The settings that a run started with. Where it was left to choose, it keeps to these."""
    return {} if checkpoint is None else FIRST_RELEASE | checkpoint.recipe


def resumed_state(checkpoint: Checkpoint, trainer: Trainer, recipe: Json, samples: Samples) -> State:
    """The checkpoint's state, if it was made by this recipe."""
    moments = trainer.optimizer.updater.moments
    compared = dict(recipe)
    if compared.pop("release") != checkpoint.recipe.get("release"):
        del compared["structure"]  # another release may spell the same model in other ops
    if checkpoint.version > 1:
        checkpoint.require_recipe(compared, {})
        state = checkpoint.state(trainer.state, moments)
        with checkpoint.reading():
            return replace(state, parameters={name: state.parameters[name] for name in trainer.trainable})
    sources = _tied_to(checkpoint, trainer.state)
    known = {key: now for key, now in compared.items() if key in checkpoint.recipe or key in FIRST_RELEASE}
    checkpoint.require_recipe(known | _first_release_identity(trainer.state, sources, samples), FIRST_RELEASE)
    state = checkpoint.state(trainer.state, moments)
    with checkpoint.reading():
        return replace(state, parameters={name: state.parameters[source].copy() for name, source in sources.items()})


def _tied_to(checkpoint: Checkpoint, state: State) -> dict[str, str]:
    """The first release trained weights that an exporter had merged as one. Each now goes on from that one."""
    first = {name: parameter.whole() for name, parameter in state.parameters.items()}
    held = [name for name in checkpoint.weights if name in first]
    sources = {}
    for name, weight in first.items():
        twins = (other for other in held if name not in held and np.array_equal(first[other], weight))
        sources[name] = next(twins, name)
    return sources


def _first_release_identity(state: State, sources: dict[str, str], samples: Samples) -> Json:
    """It knew a model by its trained weights, and the data by a few samples."""
    weights = [state.parameters[name].whole() for name, source in sources.items() if name == source]
    spacing = -(-len(samples.rows) // _SAMPLED_ROWS)
    inputs, target = replace(samples, padding=None).take(samples.rows[::spacing])
    arrays = [array for array in (*inputs.values(), target) if array is not None]
    return {
        "model": f"{len(weights)} trainable weights with the checksum {checksum(weights)}",
        "data": f"{len(samples.rows)} samples with the checksum {checksum(arrays)}",
    }
