"""What `-i` options say, whether they name tables, images, text, NumPy files or literals."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from graphport import arrays, atomic
from graphport.arrays import Source
from graphport.datasets import images
from graphport.datasets.columns import Column, InMemory, Lazy
from graphport.datasets.encoded import read_encoded, record_ports
from graphport.datasets.literals import parse_literal
from graphport.datasets.reader import Preparation, Reader, is_dataset, is_table
from graphport.errors import InvalidInput, naming_file
from graphport.ir import Graph, Port, dims
from graphport.ir.names import resolve

_TEXT = "text"
_BATCH_SIZE = 32

_log = logging.getLogger("graphport")


def gather(specs: Iterable[str], graph: Graph, preparation: Preparation | None = None) -> dict[str, Source]:
    """A spec is a path, `NAME=PATH`, `NAME=LITERAL`, or `text=WORDS` for a tokenizer.

    Tables, images and text give `Lazy` columns, with a row for each sample.
    """
    reader = _SpecReader(graph, preparation or Preparation.of(graph))
    found = dict[str, Source]()
    for spec in specs:
        found |= reader.read(spec)
    return found


class _SpecReader:
    def __init__(self, graph: Graph, preparation: Preparation) -> None:
        self._graph = graph
        has_even_outputs = all(port.shape and dims.is_static(port.shape[1:]) for port in graph.outputs)
        self._datasets = Reader(graph.inputs, preparation, is_ragged=has_even_outputs)
        ports = [*map(graph.port, graph.model.graph.inputs), *record_ports(graph)]
        self._ports = {port.name: port for port in ports}

    def read(self, spec: str) -> Mapping[str, Source]:
        encoded = read_encoded(spec, self._graph)
        if encoded is not None:
            return encoded
        path = atomic.as_path(spec)
        name, equals, text = spec.partition("=")
        if equals and not _is_data_file(path):
            return self._named(name.strip(), text)
        return self._unnamed(path)

    def _named(self, name: str, text: str) -> Mapping[str, Source]:
        is_input = name in self._ports or f"{name}:0" in self._ports
        if name == _TEXT and not is_input and self._datasets.preparation.tokenizer is not None:
            return _lazy(self._datasets.from_texts([text]))
        port = self._ports[resolve(name, self._ports, "input")]
        path = atomic.as_path(text)
        if port in self._graph.inputs and _is_dataset_for(port, path):
            return _lazy(self._datasets.read(path, port.name))
        if path.suffix.lower() == ".npy":
            return {port.name: arrays.Stored(path)}
        if path.suffix.lower() == ".npz":
            return {port.name: _member_for(port, path)}
        return {port.name: parse_literal(text, port)}

    def _unnamed(self, path: Path) -> Mapping[str, Source]:
        if is_dataset(path):
            return _lazy(self._datasets.read(path))
        if path.suffix.lower() == ".npy":
            if len(self._graph.inputs) != 1:
                names = ", ".join(self._ports)
                raise InvalidInput(f"Say which input {path} is for, as NAME={path}; the model has {names}")
            return {self._graph.inputs[0].name: arrays.Stored(path)}
        if path.suffix.lower() != ".npz" and not os.path.exists(path):  # noqa: PTH110
            raise InvalidInput(
                f"There is no file or folder {str(path)[:200]!r}. "
                "Give a value as NAME=VALUE, and words for a --tokenizer as text=WORDS"
            )
        return self._matching_members(path)

    def _matching_members(self, path: Path) -> dict[str, Source]:
        """The arrays of a `.npz` file that the model takes. It may hold others, such as labels."""
        stored = arrays.in_file(path)
        if len(self._ports) == 1 and list(stored) == ["arr_0"]:  # as `np.savez(path, x)` names it
            return dict(zip(self._ports, stored.values()))
        found = dict[str, Source]()
        others = []
        for key, source in stored.items():
            name = key if key in self._ports else f"{key}:0"
            if name in self._ports:
                found[name] = source
            else:
                others.append(key)
        if others:
            _log.info("Left out %s of %s: the model has no such input", ", ".join(others), path)
        return found


def usual_batch_size(data: Mapping[str, Source], graph: Graph) -> int | None:
    """How many samples of a table or a folder to run at a time, if not all at once."""
    counts = {name: source.shape[0] for name, source in data.items() if isinstance(source, Lazy)}
    for port in graph.inputs:
        if port.name in counts:
            fixed = port.shape[0] if port.shape else None
            if isinstance(fixed, int):
                return None if counts[port.name] == fixed else fixed
            return None if counts[port.name] <= _BATCH_SIZE else _BATCH_SIZE
    return None


def image_files(data: Mapping[str, Source]) -> list[Path] | None:
    """The file of each sample, if the data has images."""
    return next((list(source.paths) for source in data.values() if isinstance(source, images.Images)), None)


def _is_data_file(path: Path) -> bool:
    """A literal may be too long for a name, which `os.path` takes calmly."""
    return os.path.exists(path) and (is_dataset(path) or path.suffix.lower() in (".npy", ".npz"))  # noqa: PTH110


def _member_for(port: Port, path: Path) -> arrays.Stored:
    stored = arrays.in_file(path)
    if len(stored) == 1:
        return stored.popitem()[1]
    with naming_file(path):
        return stored[resolve(port.name.removesuffix(":0"), stored, "array")]


def _is_dataset_for(port: Port, path: Path) -> bool:
    """Text that only looks like a path is a literal."""
    if is_table(path):
        return port.dtype != object or os.path.isfile(path)  # noqa: PTH113
    return port.dtype != object and (images.is_image(path) or (images.takes_images(port) and is_dataset(path)))


def _lazy(columns: Mapping[str, Column]) -> dict[str, Source]:
    return {name: InMemory(column) if isinstance(column, np.ndarray) else column for name, column in columns.items()}
