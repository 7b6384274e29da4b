"""Checks where results are to go before the work starts: each place can be written, and none holds an input."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from graphport import atomic, formats
from graphport.errors import WriteFailed


class Destinations:
    """The outputs of one job. An input is a path, or an option such as `NAME=FILE.npy`; None stands for no path."""

    def __init__(self, inputs: Iterable[Path | str | None] = ()) -> None:
        self._inputs = [path for given in inputs if given is not None for path in _paths_in(given)]
        self._outputs: list[Path] = []

    def model(self, path: Path, format: str | None = None) -> str:
        """Claim the place of a model, and return the format that it is to be written in."""
        if not os.path.isdir(path):  # noqa: PTH112  (Path's own raises for a name that is too long)
            atomic.require_writable(path)
        format = formats.to_write(path, format)
        if format == "savedmodel":
            path = _saved_model_folder(path)
            atomic.require_replaceable(path, formats.SAVED_MODEL_FILES)
        else:
            atomic.require_writable(path)
        self._claim(path)
        return format

    def file(self, path: Path | None) -> None:
        """Claim the place of any other output."""
        if path is not None:
            atomic.require_writable(path)
            self._claim(path)

    def protect(self, path: Path) -> None:
        """Add an input that has come to light, such as a model's external data."""
        self._inputs.append(path)
        for output in self._outputs:
            _require_spared(path, output)

    def _claim(self, output: Path) -> None:
        for path in self._inputs:
            _require_spared(path, output)
        for other in self._outputs:
            if _replaces(output, other) or _replaces(other, output):
                raise WriteFailed(f"Cannot write both {other} and {output}: one would replace the other")
        self._outputs.append(output)


def spare_saved_model(source: str | None, path: Path) -> None:
    """A graph is one signature of its SavedModel, so writing it over that would lose any others."""
    if source is None:
        return
    folder = _saved_model_folder(path)
    origin = _saved_model_folder(Path(source))
    is_a_version = folder.name.isdecimal() and _is_same(origin, folder.parent) and folder.exists()
    if (is_a_version or _is_same(origin, folder)) and not _has_one_signature(folder):
        raise WriteFailed(
            f"Cannot write {path}: the graph was read from this SavedModel, whose other signatures would be lost. "
            "Give another name"
        )


def _has_one_signature(folder: Path) -> bool:
    """False too if that cannot be seen from a binary `saved_model.pb`."""
    from google.protobuf.message import DecodeError

    from graphport.schemas.tensorflow import messages

    try:
        saved = messages.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    except (OSError, DecodeError):
        return False
    keys = [key for meta in saved.meta_graphs for key in meta.signature_def]
    return sum(not key.startswith("__saved_model_") for key in keys) == 1


def _saved_model_folder(path: Path) -> Path:
    return path.parent if path.name.lower() in formats.SAVED_MODEL_FILES else path


def _paths_in(given: Path | str) -> list[Path]:
    if isinstance(given, Path):
        return [given]
    texts = (given, given.partition("=")[2])
    return [atomic.as_path(text) for text in texts if text and "\0" not in text]


def _require_spared(path: Path, output: Path) -> None:
    if os.path.exists(path) and _replaces(output, path):  # noqa: PTH110  (a literal may be too long for a name)
        raise WriteFailed(f"Cannot write {output}: that would replace the input {path}. Give another name")


def _replaces(output: Path, path: Path) -> bool:
    """Whether writing `output` takes the place of `path`, or deletes it as a part of the model that stood there."""
    if _is_same(output, path):
        return True
    output = Path(os.path.realpath(output))
    path = Path(os.path.realpath(path))
    is_saved_model_part = _saved_model_folder(path) == output or path.parent == output / "variables"
    is_external_data = re.fullmatch(rf"{re.escape(str(output))}\.[0-9a-f]{{8}}\.data", str(path)) is not None
    return is_saved_model_part or is_external_data


def _is_same(a: Path, b: Path) -> bool:
    try:
        return a.samefile(b)
    except OSError:  # one of them is not there yet
        return os.path.realpath(a) == os.path.realpath(b)
