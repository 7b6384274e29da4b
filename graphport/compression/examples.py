"""The data on which a model is calibrated, and the data on which its error is measured."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from graphport.diagnostics.samples import fill_in
from graphport.errors import InvalidInput
from graphport.ir import Array, Graph, Port, dims, values
from graphport.ir.names import resolve

Batch = dict[str, Array]

_BATCH_SIZE = 4  # small, since calibration holds every inner tensor of a batch at once
_HELD_OUT = 4  # every fourth batch
_MADE_UP_BATCHES = 16


@dataclass(frozen=True)
class Examples:
    fitting: list[Batch]
    testing: list[Batch]
    description: str  # of `testing`, for people


def made_up(graph: Graph) -> Examples:
    batches = [fill_in(graph, {}, seed) for seed in range(_MADE_UP_BATCHES)]
    return Examples(*_split(batches), "random inputs")


def from_arrays(graph: Graph, calibration: Mapping[str, ArrayLike]) -> Examples:
    """`calibration` has an array for each input, with the examples along its first axis."""
    if not isinstance(calibration, Mapping):
        raise InvalidInput(f"Calibration data is a dict from input names to arrays, not {type(calibration).__name__}")
    ports = {str(value.name): graph.port(value) for value in graph.model.graph.inputs}
    arrays = {resolve(name, ports, "input"): np.asarray(data) for name, data in calibration.items()}
    missing = [str(port) for port in graph.inputs if port.name not in arrays]
    if missing:
        raise InvalidInput(f"The calibration data has nothing for {'; '.join(missing)}")
    count = _count(arrays)

    size = _batch_size([ports[name] for name in arrays], arrays, count)
    if count < size:
        raise InvalidInput(f"The model takes batches of {size} examples, and the calibration data has only {count}")
    batches = []
    for start in range(0, count - size + 1, size):
        batches.append({name: _rows(array, ports[name], start, size) for name, array in arrays.items()})
    if len(batches) < _HELD_OUT:
        return Examples(batches, batches, f"the {_plural(len(batches) * size)} that it was calibrated on")
    fitting, testing = _split(batches)
    return Examples(fitting, testing, f"{_plural(len(testing) * size)} held out from calibration")


def _count(arrays: Batch) -> int:
    counts = {name: len(array) for name, array in arrays.items() if array.ndim}
    if len(set(counts.values())) != 1 or 0 in counts.values():
        found = ", ".join(f"{name!r} has {count}" for name, count in counts.items()) or "there are no arrays"
        raise InvalidInput(f"Each calibration array needs the same number of examples on its first axis, but {found}")
    for name, array in arrays.items():
        if values.is_float(array.dtype) and np.isnan(array).any():
            raise InvalidInput(f"The calibration data for {name!r} holds NaN")
    return max(counts.values())


def _batch_size(ports: list[Port], arrays: Batch, count: int) -> int:
    if any(_is_stacked(arrays[port.name], port) for port in ports):
        return 1
    for port in ports:
        if port.shape and dims.is_static(port.shape[:1]):
            return max(int(port.shape[0] or 1), 1)
    return max(size for size in range(1, _BATCH_SIZE + 1) if size == 1 or count >= size * _HELD_OUT)


def _is_stacked(array: Array, port: Port) -> bool:
    """Whether each example is a whole input, as it has to be for one that has no batch axis."""
    return port.shape is not None and array.ndim == len(port.shape) + 1


def _rows(array: Array, port: Port, start: int, size: int) -> Array:
    if array.ndim == 0:  # such as a flag or a temperature, which holds for every example
        return array
    return np.asarray(array[start]) if _is_stacked(array, port) else array[start : start + size]


def _split(batches: list[Batch]) -> tuple[list[Batch], list[Batch]]:
    fitting = [batch for index, batch in enumerate(batches, 1) if index % _HELD_OUT]
    return fitting, batches[_HELD_OUT - 1 :: _HELD_OUT]


def _plural(count: int) -> str:
    return "1 example" if count == 1 else f"{count} examples"
