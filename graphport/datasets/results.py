"""A model's outputs for many samples: their likeliest labels, and a CSV file with a row for each."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from graphport import atomic
from graphport.errors import InvalidInput
from graphport.ir import Array, Port, values


def joined(batches: Iterable[Mapping[str, Array]]) -> Mapping[str, Array]:
    first, *others = batches
    if not others:
        return first
    try:
        return {name: np.concatenate([results[name] for results in (first, *others)]) for name in first}
    except ValueError:
        raise InvalidInput("The outputs' sizes differ between batches, so they cannot be joined") from None


def predicted_labels(results: Mapping[str, Array], labels: Sequence[str] | None) -> list[str] | None:
    """The likeliest class of each sample, from the first output that has a score for each label."""
    for scores in results.values():
        if labels and isinstance(scores, np.ndarray) and scores.shape[1:] == (len(labels),):
            return [labels[index] for index in scores.argmax(1)]
    return None


def with_labels(results: Mapping[str, Array], labels: Sequence[str] | None) -> Mapping[str, Array]:
    """The results, and the likeliest labels as one more if there are any."""
    predicted = predicted_labels(results, labels)
    return results if predicted is None else {**results, "predicted label": np.array(predicted, object)}


def write_csv(
    path: Path, batches: Iterable[Mapping[str, Array]], labels: Sequence[str] | None, files: Sequence[Path] | None
) -> list[Port]:
    """Ahead of the outputs' cells come the sample's image file and its likeliest label, where there are such."""
    with atomic.new_file(path) as file:
        text = io.TextIOWrapper(file, "utf-8", errors="backslashreplace", newline="", write_through=True)
        writer = csv.writer(text, lineterminator="\n")
        header = None
        count = 0
        for results in batches:
            size = _row_count(results)
            columns = list[tuple[str, Sequence[object]]]()
            if files is not None and len(files) >= count + size:
                columns.append(("file", files[count : count + size]))
            predicted = predicted_labels(results, labels)
            if predicted is not None:
                columns.append(("label", predicted))
            for name, array in results.items():
                columns += _columns(name, array, labels)
            names, cells = zip(*columns)
            if header is None:
                header = names
                writer.writerow(header)
            if names != header:
                raise InvalidInput("The outputs' sizes differ between batches, so they do not make one table")
            writer.writerows(zip(*cells))
            count += size
        text.detach()
    return [Port(name, array.dtype, (count, *array.shape[1:])) for name, array in results.items()]


def _row_count(results: Mapping[str, Array]) -> int:
    counts = {name: len(np.atleast_1d(result)) for name, result in results.items() if isinstance(result, np.ndarray)}
    if len(counts) < len(results) or len(set(counts.values())) != 1:
        raise InvalidInput(
            f"In a table, each output must be a tensor with a row for each sample, but the tensors have {counts}; "
            "choose some with --outputs, or write a .npz file"
        )
    return max(counts.values())


def _columns(name: str, array: Array, labels: Sequence[str] | None) -> list[tuple[str, Sequence[object]]]:
    array = np.atleast_1d(array)
    if values.is_extension(array.dtype):
        array = array.astype(np.float32)
    cells = array.reshape(len(array), int(np.prod(array.shape[1:]))).astype(str).T.tolist()
    if len(cells) == 1:
        return [(name, cells[0])]
    if labels and array.shape[1:] == (len(labels),):
        return [(f"{name}_{label}", column) for label, column in zip(labels, cells)]
    suffixes = ("_".join(map(str, index)) for index in np.ndindex(array.shape[1:]))
    return [(f"{name}_{suffix}", column) for suffix, column in zip(suffixes, cells)]
