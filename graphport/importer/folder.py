"""A model that is a folder of files, which its own index may name. It reads like an `Archive`."""

from __future__ import annotations

import os
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np

from graphport import formats, sources
from graphport.errors import InvalidModel
from graphport.importer.archive import LONGEST_TEXT
from graphport.ir import Array


class Folder:
    def __init__(self, index: Path) -> None:
        """`index` is the model's main file."""
        self._index = index

    def __contains__(self, name: str) -> bool:
        return os.path.isfile(self._locate(name))  # noqa: PTH113  (this takes a name of any length)

    def identify(self, name: str) -> str:
        """The same for all names of one file."""
        return os.path.realpath(self._locate(name))

    def read(self, name: str) -> bytes:
        """A configuration or a vocabulary."""
        contents = self.contents(name)
        if contents.size > LONGEST_TEXT:
            raise InvalidModel(f"{name} is larger than the limit of {LONGEST_TEXT >> 20} MiB")
        return contents.tobytes()

    def contents(self, name: str) -> Array:
        if name not in self:
            raise InvalidModel(f"The model's folder holds no {name}")
        contents = contents_of(self._locate(name))
        if contents[: len(formats.LFS_POINTER)].tobytes() == formats.LFS_POINTER:
            raise InvalidModel(f"{name} is a Git LFS pointer; fetch the file with `git lfs pull`")
        return contents

    def _locate(self, name: str) -> Path:
        spellings = (PurePosixPath(name), PureWindowsPath(name))
        climbs = any(spelling.anchor or ".." in spelling.parts for spelling in spellings)
        path = self._index.parent / name
        if climbs or not name.isprintable() or not stays_beside(self._index, path):
            raise InvalidModel(f"The model names the file {name!r}, which lies outside its folder")
        return path


def stays_beside(model: Path, path: Path) -> bool:
    """Whether no link leads `path` away. A download cache links a model and its data to one folder that holds both."""
    target = Path(os.path.realpath(path))
    return target.is_relative_to(model.parent.resolve()) or target.parent == model.resolve().parent


def contents_of(path: Path) -> Array:
    """A file's bytes, which a large file does not copy."""
    try:
        return np.frombuffer(sources.read(path), np.uint8)
    except OSError as error:
        raise InvalidModel(f"Cannot read {path.name}: {error.strerror}") from None
