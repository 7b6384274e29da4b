"""A layers model: a Keras configuration, whose weights go by name."""

from __future__ import annotations

from collections.abc import Mapping

from graphport.importer import keras
from graphport.importer.keras.config import read_model
from graphport.importer.keras.custom import CustomLayers
from graphport.importer.keras.files import ModelFile
from graphport.importer.keras.values import Config, Version
from graphport.importer.keras.weights import Saved, assign_by_owner, root
from graphport.importer.selection import Selection
from graphport.importer.summary import Summary
from graphport.ir import Array, Graph

_OWN_VERSION = Version(2, 2)  # the Keras that TensorFlow.js's layers follow


def read(model: Config, weights: Mapping[str, Array], selection: Selection) -> Graph:
    custom = CustomLayers(selection.custom_layers)
    return keras.import_model(_as_saved(model, weights, custom), custom, selection)


def summarize(model: Config, weights: Mapping[str, Array], selection: Selection) -> Summary:
    custom = CustomLayers(selection.custom_layers)
    return keras.summarize_model(_as_saved(model, weights, custom), custom, selection)


def _as_saved(model: Config, weights: Mapping[str, Array], custom: CustomLayers) -> ModelFile:
    topology = model["modelTopology"]
    written_by = str(topology.get("keras_version", "tfjs"))
    version = _OWN_VERSION if written_by.startswith("tfjs") else Version.parse(written_by)
    layers = read_model(topology.get("model_config", topology), version)
    saved = [Saved(name, array) for name, array in weights.items()]
    assign_by_owner(root(layers), saved, version, custom.claims)
    return ModelFile(layers, version, "TensorFlow.js", backend="tfjs")
