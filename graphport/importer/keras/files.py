"""Opens the files that Keras writes: .h5, and .keras as a zip or a folder."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.archive import Archive
from graphport.importer.folder import Folder, contents_of
from graphport.importer.keras.config import Layer, read_model, skips_repeats
from graphport.importer.keras.hdf5 import Hdf5File
from graphport.importer.keras.values import Config, Version, expect, parse_json
from graphport.importer.keras.weights import IsCustom, Saved, assign_by_place, assign_in_order, root
from graphport.ir import Array

_WEIGHTS = "model.weights.h5"
_SHARD_INDEX = "model.weights.json"
_LOOKUPS = ("StringLookup", "IntegerLookup", "TextVectorization")


@dataclass(frozen=True)
class ModelFile:
    """A model's layers, which hold their weights."""

    model: Layer
    version: Version
    producer: str
    backend: str | None = None


class Container(Protocol):
    """A zip file or a folder."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str) -> bytes: ...

    def contents(self, name: str) -> Array: ...


def open_model(path: Path, is_custom: IsCustom) -> ModelFile:
    if path.is_dir():
        return _read_container(Folder(path / "config.json"), is_custom)
    contents = contents_of(path)
    if contents[:4].tobytes() == b"\x89HDF":
        with contextlib.closing(Hdf5File(contents, "The HDF5 file")) as file:
            return _read_h5(file, is_custom)
    if contents[:2].tobytes() == b"PK":
        with Archive(path) as archive:
            return _read_container(archive, is_custom)
    if path.name in ("config.json", "metadata.json"):
        return _read_container(Folder(path), is_custom)
    raise InvalidModel("This is not a Keras file: it is neither a zip nor HDF5")


def _read_h5(file: Hdf5File, is_custom: IsCustom) -> ModelFile:
    config = file.text("", "model_config")
    if config is None:
        raise _no_model(file)
    written_by = file.text("", "keras_version") or file.text("model_weights", "keras_version")
    version = Version.parse(written_by)
    model = read_model(parse_json(config, "The model_config"), version)
    for place in root(model).parts():
        group = f"model_weights/{place.layer.name}"
        saved = [Saved(name, file.array(f"{group}/{name}")) for name in file.texts(group, "weight_names")]
        assign_in_order(place, saved, version, is_custom)
    backend = "tf.keras" if str(written_by).endswith("-tf") else file.text("", "backend")
    return ModelFile(model, version, f"Keras {written_by}", backend)


def _no_model(file: Hdf5File) -> InvalidModel:
    if file.texts("", "layer_names") or file.has_group("layers") or file.has_group("vars"):
        return InvalidModel(
            "This file holds only weights, as `save_weights` writes them, and not the model. "
            "Build the model, load the weights into it, and save it whole: model.save('model.keras')"
        )
    return InvalidModel("This HDF5 file is not a Keras model: it has no model_config")


def _read_container(container: Container, is_custom: IsCustom) -> ModelFile:
    config = _json_object(container, "config.json")
    written_by = _json_object(container, "metadata.json").get("keras_version")
    version = Version.parse(written_by)
    model = read_model(config, version)
    variables = _read_variables(container)
    assign_by_place(model, variables, is_custom)
    if skips_repeats(version) and any(layer.error for layer in model.walk()):  # only missing weights show the sharing
        model = read_model(config, version, shares_by_name=True)
        assign_by_place(model, variables, is_custom)
    _read_vocabularies(container, model, is_custom)
    return ModelFile(model, version, f"Keras {written_by}")


def _json_object(container: Container, name: str) -> Config:
    return expect(parse_json(container.read(name), name), dict, name)


def _read_variables(container: Container) -> dict[str, dict[str, Array]]:
    """The arrays of each layer, by the layer's path. A layer's may lie in several shards."""
    variables: dict[str, dict[str, Array]] = defaultdict(dict)
    for name in _weight_files(container):
        with contextlib.closing(Hdf5File(container.contents(name), name)) as file:
            for group in _groups_of_variables(file):
                for key in file.members(f"{group}/vars"):
                    variables[_standard_path(group)][key] = file.array(f"{group}/vars/{key}")
    return variables


def _weight_files(container: Container) -> list[str]:
    if _WEIGHTS not in container and "model.weights.npz" in container:
        raise Unsupported("The weights are in model.weights.npz, which is a pickle; save the model with HDF5 weights")
    if _WEIGHTS in container or _SHARD_INDEX not in container:
        return [_WEIGHTS]
    shards = expect(_json_object(container, _SHARD_INDEX).get("weight_map"), dict, "The weight_map")
    names = set()
    for entry in shards.values():
        for name in entry if isinstance(entry, list) else [entry]:
            names.add(expect(name, str, "The name of a shard"))
    return sorted(names)


def _groups_of_variables(file: Hdf5File) -> Iterator[str]:
    """Those of the layers. An optimizer's state, which is twice their size, is never read."""
    pending = [name for name in file.members("") if name not in ("optimizer", "metrics", "vars")]
    while pending:
        group = pending.pop()
        members = file.members(group)
        if "vars" in members:
            yield group
        pending += [f"{group}/{name}" for name in members if name not in ("optimizer", "vars")]


def _standard_path(path: str) -> str:
    """Versions differ in the attributes that hold layers, and on Windows some wrote backslashes."""
    path = path.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers")
    path = path.replace("_pipeline_layers", "layers")
    return re.sub(r"/_(\w+_dense)$", r"/\1", path)


def _read_vocabularies(container: Container, model: Layer, is_custom: IsCustom) -> None:
    """A vocabulary that `adapt` has learned is a text file. A lookup's rule takes it like one that was given."""
    for place in root(model).walk(is_custom):
        config = place.layer.config
        if place.layer.kind not in _LOOKUPS or isinstance(config.get("vocabulary"), list):
            continue
        paths = (place.path, place.path.replace("layers/", "_layer_checkpoint_dependencies/"))
        for name in (f"assets/{path}/vocabulary.txt" for path in paths):
            if name in container:
                config["vocabulary"] = _tokens_in(container.read(name).decode(errors="surrogateescape"))


def _tokens_in(text: str) -> list[str]:
    """One to a line. Only the first may be empty, so two empty lines later on stand for the token that is a newline."""
    if text.count("\n") == text.count("\r\n"):  # written on Windows
        text = text.replace("\r\n", "\n")
    return re.findall(r"\n(\n(?=\n|\Z)|[^\n]*)", f"\n{text}")
