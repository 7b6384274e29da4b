"""Reads a model of any format into the IR."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnx import ModelProto

from graphport import formats
from graphport.errors import InvalidInput, InvalidModel, naming_file
from graphport.importer import gport
from graphport.importer import onnx
from graphport.importer.selection import Selection, Sizes
from graphport.ir import Graph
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
) -> Graph:
    """Read a model, or the part of it between `inputs` and `outputs`, which may name inner tensors.

    `shapes` fixes the shapes of inputs. `signature` and `tag` choose within a SavedModel. `format` overrides the
    guess from the path.
    """
    selection = Selection.typed(inputs, outputs, shapes, signature, tag)
    if isinstance(path, ModelProto):
        return _select(onnx.from_memory(path), selection)
    file = Path(path)
    with naming_file(file):
        format = identify(file, format)
        if format in formats.TENSORFLOW:
            from graphport.importer import tensorflow

            graph = tensorflow.read(file, format, selection)
        else:
            graph = _select(gport.read(file) if format == "gport" else onnx.read(file), selection)
    graph.source = str(file)
    if format != "gport":  # which remembers where its graph came from
        graph.origin = format
    return graph


def identify(path: Path, format: str | None = None) -> str:
    """The format of the model at `path`, once it is seen to be there and to be no impostor."""
    if not os.path.exists(path):  # noqa: PTH110  (unlike Path.exists, it takes any string)
        raise InvalidModel("There is no such file or folder")
    format = formats.to_read(path, format)
    if format != "savedmodel" or not path.is_dir():
        formats.refuse_impostor(path)
    return format


def _select(graph: Graph, selection: Selection) -> Graph:
    if selection.signature is not None or selection.tag is not None:
        raise InvalidInput("Only a SavedModel has signatures and tags")
    if selection.inputs is not None or selection.outputs is not None or selection.shapes:
        extract(graph, selection.inputs, selection.outputs, selection.shapes)
    return graph
