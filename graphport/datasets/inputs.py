"""What `-i` options say, whether they name tables, images, text, NumPy files or literals."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from graphport import arrays, atomic
from graphport.arrays import Source
from graphport.datasets import images
from graphport.datasets.columns import Column, InMemory, Lazy
from graphport.datasets.encoded import read_encoded, record_ports
from graphport.datasets.reader import Preparation, Reader, is_dataset, is_table
from graphport.ir import Graph, Port, dims

_TEXT = "text"
_BATCH_SIZE = 32


def gather(specs: Iterable[str], graph: Graph, preparation: Preparation | None = None) -> dict[str, Source]:
    """A spec is a path, `NAME=PATH`, `NAME=LITERAL`, or `text=WORDS` for a tokenizer.

    Tables, images and text give `Lazy` columns, with a row for each sample.
    """
    preparation = preparation or Preparation.of(graph)
    has_even_outputs = all(port.shape and dims.is_static(port.shape[1:]) for port in graph.outputs)
    reader = Reader(graph.inputs, preparation, is_ragged=has_even_outputs)
    ports = {name: port for port in graph.inputs for name in (port.name.removesuffix(":0"), port.name)}
    found = dict[str, Source]()
    for spec in specs:
        name, equals, text = spec.partition("=")
        port = ports.get(name.strip())
        encoded = read_encoded(spec, graph)
        if encoded is not None:
            found |= encoded
        elif is_dataset(atomic.as_path(spec)) and (not equals or os.path.exists(atomic.as_path(spec))):  # noqa: PTH110
            found |= _lazy(reader.read(atomic.as_path(spec)))
        elif port is not None and _is_data_for(port, atomic.as_path(text)):
            found |= _lazy(reader.read(atomic.as_path(text), port.name))
        elif equals and port is None and name == _TEXT and preparation.tokenizer is not None:
            found |= _lazy(reader.from_texts([text]))
        else:
            found |= arrays.gather([spec], graph, record_ports(graph))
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


def _is_data_for(port: Port, path: Path) -> bool:
    """Text that only looks like a path is a literal."""
    if is_table(path):
        return port.dtype != object or os.path.isfile(path)  # noqa: PTH113
    return port.dtype != object and (images.is_image(path) or (images.takes_images(port) and is_dataset(path)))


def _lazy(columns: Mapping[str, Column]) -> dict[str, Source]:
    return {name: InMemory(column) if isinstance(column, np.ndarray) else column for name, column in columns.items()}
