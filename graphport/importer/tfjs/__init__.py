"""Reads TensorFlow.js models: `model.json` with its shards.

The format is a container. A layers model holds a Keras configuration, and a graph model a GraphDef.
"""

from __future__ import annotations

import dataclasses
from pathlib import Path

from graphport.errors import InvalidModel
from graphport.importer.folder import Folder
from graphport.importer.keras.values import Config, expect, parse_json
from graphport.importer.selection import Selection
from graphport.importer.summary import Summary
from graphport.importer.tfjs import graph_model, layers_model
from graphport.importer.tfjs.manifest import read_weights
from graphport.ir import Array, Graph


def read(path: Path, format: str, selection: Selection) -> Graph:
    index, model, weights = _open(path)
    if _is_graph_model(model):
        return graph_model.read(index, model, weights, selection)
    return layers_model.read(model, weights, selection)


def summarize(path: Path, format: str, selection: Selection) -> Summary:
    index, model, weights = _open(path)
    if _is_graph_model(model):
        summary = graph_model.summarize(index, model, weights, selection)
    else:
        summary = layers_model.summarize(model, weights, selection)
    return dataclasses.replace(summary, producer=str(model.get("convertedBy") or model.get("generatedBy") or ""))


def _open(path: Path) -> tuple[Path, Config, dict[str, Array]]:
    index = path / "model.json" if path.is_dir() else path
    folder = Folder(index)
    model = parse_json(folder.read(index.name), index.name)
    if isinstance(model, dict) and "class_name" in model:
        raise InvalidModel(
            "This is the configuration of a Keras model, without its weights. Give the .keras file or folder, "
            "or save the model whole: model.save('model.keras')"
        )
    if not isinstance(model, dict) or "modelTopology" not in model:
        raise InvalidModel("This JSON file is not a TensorFlow.js model: it has no modelTopology")
    expect(model["modelTopology"], dict, "The modelTopology")
    return index, model, read_weights(model.get("weightsManifest") or [], folder)


def _is_graph_model(model: Config) -> bool:
    """Old files do not say which they are."""
    return "node" in model["modelTopology"]
