"""Labels: from their names to their numbers, and how much each class weighs."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import replace

import numpy as np

from graphport.errors import InvalidInput, abridged
from graphport.ir import Array
from graphport.training.data import Samples, chunks
from graphport.training.losses import Classification
from graphport.training.trainer import Trainer

_SHOWN = 8


def numbered(samples: Samples, trainer: Trainer, may_name_classes: bool) -> Samples:
    """Samples whose labels are numbers. New names become the trainer's, if it `may_name_classes`."""
    loss = trainer.objective.loss
    if samples.target is None or samples.target.dtype.kind not in "OSU" or not isinstance(loss, Classification):
        return samples
    spellings, positions = np.unique(np.asarray(samples.target).astype(str), return_inverse=True)
    names = [unicodedata.normalize("NFC", spelling) for spelling in spellings.tolist()]  # macOS splits accents off
    ignored = dict.fromkeys(["", str(loss.options.ignore_label)], loss.options.ignore_label)
    present = sorted(set(names) - ignored.keys())
    numbers = _numbering(present, trainer, loss, may_name_classes) | ignored
    return replace(samples, target=np.array([numbers[name] for name in names])[positions])


def _numbering(names: list[str], trainer: Trainer, loss: Classification, may_name_classes: bool) -> dict[str, float]:
    if not names:
        raise InvalidInput("None of the samples has a label")
    unknown = [name for name in names if name not in (trainer.labels or ())]
    if unknown == names and _are_class_numbers(names, loss):
        if may_name_classes and trainer.labels is None and len(names) == loss.classes and "".join(names).isdecimal():
            trainer.labels = sorted(names, key=int)
        return {name: int(name) if name.isdecimal() else float(name) for name in names}
    if unknown and not may_name_classes:
        raise InvalidInput(f"The validation data has labels that the training data lacks: {_some(unknown)}")
    if unknown:
        trainer.labels = _class_names(names, loss)
    return {name: number for number, name in enumerate(trainer.labels or ())}


def balanced_weights(samples: Samples, loss: Classification) -> list[float]:
    """As in scikit-learn: each class weighs the same in all, and the mean label weighs 1."""
    assert samples.target is not None
    if not isinstance(loss.classes, int):
        raise InvalidInput(f"The output {loss.output!r} does not say how many classes it has; give a weight for each")
    counts = np.zeros(loss.classes)
    for part in chunks(samples.target, samples.rows):
        labels: Array = np.rint(part[part != loss.options.ignore_label]).astype(np.int64)
        counts += np.bincount(labels[(labels >= 0) & (labels < loss.classes)], minlength=loss.classes)
    return (counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)).tolist()


def _are_class_numbers(names: list[str], loss: Classification) -> bool:
    """Ratings from 1 to 5, for five classes, are names."""
    if not all(re.fullmatch(r"\d+(\.\d*)?", name) for name in names):
        return False
    return not isinstance(loss.classes, int) or all(float(name) <= loss.classes - 1 for name in names)


def _class_names(names: list[str], loss: Classification) -> list[str]:
    if isinstance(loss.classes, int) and len(names) != loss.classes:
        raise InvalidInput(
            f"The data has {len(names)} labels ({_some(names)}), and the output {loss.output!r} has {loss.classes} "
            f"classes. Use --new-head {len(names)} (in Python, `gp.new_head`) for a classifier that fits"
        )
    if all(re.fullmatch(r"-?\d+", name) for name in names):
        return sorted(names, key=int)
    return names


def _some(names: list[str]) -> str:
    return abridged([repr(name) for name in names], _SHOWN)
