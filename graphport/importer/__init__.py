"""Reads a model of any format into the IR."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType

from onnx import ModelProto

from graphport import atomic, formats
from graphport.errors import GraphportError, InvalidInput, InvalidModel, naming_file
from graphport.importer import onnx
from graphport.importer.selection import Selection, Sizes
from graphport.importer.summary import Summary
from graphport.ir import Graph, values
from graphport.ir.names import resolve
from graphport.passes.checks import strip_checks
from graphport.passes.extract import extract

Source = str | os.PathLike[str] | ModelProto


def load(
    path: Source,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
    *,
    shapes: Mapping[str, Sizes] | None = None,
    tag: str | None = None,
    format: str | None = None,
    custom_layers: Mapping[str, Callable[..., object]] | None = None,
    checks: bool = True,
) -> Graph:
    """Read a model, or the part of it between `inputs` and `outputs`, which may name inner tensors.

    `shapes` fixes or frees inputs' sizes. `signature` and `tag` choose within a SavedModel. `format` overrides the
    guess from the path. `custom_layers` gives a function `(x, config, weights)` over Tensors for each Keras layer that
    is not built in. Without `checks`, the model's run-time checks are left out, and so may use ops that have no rule.
    """
    selection = Selection.typed(inputs, outputs, shapes, signature, tag)
    selection = dataclasses.replace(selection, custom_layers=custom_layers or {}, checks=checks)
    if isinstance(path, ModelProto):
        return _finished(onnx.from_memory(path, selection), selection).free_when_dropped()
    file = _as_path(path)
    with naming_file(file):
        format = identify(file, format)
        graph = _finished(_read(file, format, selection), selection)
    graph.source = str(file)
    if format != "gport":  # which remembers where its graph came from
        graph.origin = format
    return graph.free_when_dropped()


def inspect(
    path: str | os.PathLike[str],
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
    *,
    shapes: Mapping[str, Sizes] | None = None,
    tag: str | None = None,
    format: str | None = None,
) -> Summary:
    """What is in a model, even one with unknown ops. The arguments are those of `load`."""
    file = _as_path(path)
    selection = Selection.typed(inputs, outputs, shapes, signature, tag)
    with naming_file(file):
        format = identify(file, format)
        summary: Summary = _reader(format, selection).summarize(file, format, selection)
    files = file.rglob("*") if file.is_dir() else [file]
    return dataclasses.replace(summary, format=format, file_bytes=sum(f.stat().st_size for f in files if f.is_file()))


def identify(path: Path, format: str | None = None) -> str:
    """The format of the model at `path`, once it is seen to be there and to be no impostor."""
    with naming_file(path):
        if not (os.path.isfile(path) or os.path.isdir(path)):  # noqa: PTH112, PTH113  (these take any string)
            raise InvalidModel("There is no such file or folder")
        return formats.to_read(path, format)


def _as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InvalidInput(f"Expected a path or an onnx.ModelProto, not {type(path).__name__}")
    return atomic.as_path(path)


def _read(file: Path, format: str, selection: Selection) -> Graph:
    """A reader knows the tensors that the file names. Others, such as a layer's logits, exist only once it is read."""
    reader = _reader(format, selection)
    try:
        graph: Graph = reader.read(file, format, selection)
    except InvalidInput as refusal:
        ends = [*(selection.inputs or ()), *(selection.outputs or ())]
        if reader is onnx or not ends:
            raise
        try:
            graph = reader.read(file, format, selection.whole())
            tensors = {str(value.name) for value in values.values_in(graph.model.graph)}
            for name in ends:
                resolve(name, tensors)
        except GraphportError:
            raise refusal from None
        extract(graph, selection.inputs, selection.outputs, selection.shapes)
    return graph


def _finished(graph: Graph, selection: Selection) -> Graph:
    if not selection.checks:
        graph = strip_checks(graph)
    if not selection.shapes:
        return graph
    from graphport.passes.batch import free_batch  # which loads every pass

    return free_batch(graph, selection.shapes)


def _reader(format: str, selection: Selection) -> ModuleType:
    row = formats.FORMATS[format]
    if selection.signature is not None and not row.has_signatures:
        raise InvalidInput(f"The format {format} has no signatures")
    return row.load_reader()
