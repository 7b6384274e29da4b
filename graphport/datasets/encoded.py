"""Files for a model that does its own decoding: TFRecords of `tf.Example`s, and images as they are on disk."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from graphport import atomic
from graphport.datasets import images
from graphport.errors import InvalidInput, naming_file, reading
from graphport.ir import Array, Graph, Port, values
from graphport.ir.own import own
from graphport.maths.image_files import decode_image, decode_jpeg
from graphport.schemas.examples import record_inputs
from graphport.schemas.tensorflow.tfrecord import read_records

_RECORD_SUFFIXES = (".tfrecord", ".tfrecords")


def record_ports(graph: Graph) -> list[Port]:
    return [records.port for records in record_inputs(graph).values()]


def read_encoded(spec: str, graph: Graph) -> dict[str, Array] | None:
    """The features or the bytes that `PATH` or `NAME=PATH` stands for. None if it names other data."""
    name, equals, text = spec.partition("=")
    path = atomic.as_path(text if equals else spec)
    is_records = path.suffix.lower() in _RECORD_SUFFIXES
    if not is_records and not (_decodes_images(graph) and (images.is_image(path) or _is_folder(path))):
        return None
    fitting = [port for port in graph.inputs if port.dtype == values.STRING]
    if is_records:
        fitting = record_ports(graph) or fitting
    ports = {port.name: port for port in fitting}
    if equals:
        port = ports.get(name.strip()) or ports.get(f"{name.strip()}:0")
    elif len(ports) > 1:
        raise InvalidInput(f"Say which input {spec} is for, as NAME={spec}; the model has {', '.join(ports)}")
    else:
        port = next(iter(ports.values()), None)
    if port is None:
        return None
    contents = np.array(_contents(path, is_records), object)
    records = record_inputs(graph).get(port.name)
    if records is not None:
        with naming_file(path):
            return records.features_for(graph, contents)
    return {port.name: contents.reshape(()) if port.shape == () and contents.size == 1 else contents}


def _decodes_images(graph: Graph) -> bool:
    return any(own(node) in (decode_image, decode_jpeg) for node in graph.nodes())


def _is_folder(path: Path) -> bool:
    """A literal, such as base64, may be too long for a path."""
    return os.path.isdir(path)  # noqa: PTH112


def _contents(path: Path, is_records: bool) -> list[bytes]:
    with reading(path):
        if is_records:
            return read_records(path.read_bytes())
        files = images.images_in(path) if path.is_dir() else [path]
        return [file.read_bytes() for file in files]
