"""Zip files from strangers. Nothing is unpacked to disk, so an entry's name can lead nowhere."""

from __future__ import annotations

import contextlib
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Self

import numpy as np

from graphport.errors import InvalidModel
from graphport.ir import Array

# Trained weights hardly compress, so an archive that unpacks to more than both of these is taken for a bomb.
SMALL_ENOUGH = 256 << 20
LARGEST_RATIO = 100
LONGEST_TEXT = 128 << 20

_CHUNK = 1 << 20
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, NotImplementedError, UnicodeError)


def most_unpacked(size: int) -> int:
    return max(SMALL_ENOUGH, LARGEST_RATIO * size)


class Archive:
    def __init__(self, path: Path) -> None:
        with _naming_damage("The zip file"):
            self._zip = zipfile.ZipFile(path)
        self.sizes = {entry.filename: entry.file_size for entry in self._zip.infolist() if not entry.is_dir()}
        unpacked = sum(self.sizes.values())
        if unpacked > most_unpacked(path.stat().st_size):
            self._zip.close()
            raise InvalidModel(f"The zip file would unpack to {unpacked:,} bytes, over {LARGEST_RATIO} times its size")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._zip.close()

    def __contains__(self, name: str) -> bool:
        return name in self.sizes

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        """An entry as a stream. Its checksum is tested on reaching its end."""
        if name not in self:
            raise InvalidModel(f"The zip file holds no {name}")
        entry = self._zip.getinfo(name)
        if entry.flag_bits & 1:
            raise InvalidModel(f"{name} in the zip file is encrypted")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others unpack without a bound
            raise InvalidModel(f"{name} in the zip file is compressed with another method than deflate")
        with _naming_damage(f"{name} in the zip file"), self._zip.open(entry) as stream:
            yield stream

    def read(self, name: str) -> bytes:
        """A configuration or a vocabulary."""
        if self.sizes.get(name, 0) > LONGEST_TEXT:
            raise InvalidModel(f"{name} in the zip file is larger than the limit of {LONGEST_TEXT >> 20} MiB")
        return self.contents(name).tobytes()

    def contents(self, name: str) -> Array:
        """An entry's bytes, with no second copy in memory."""
        with self.open(name) as stream:
            data = np.empty(self.sizes[name], np.uint8)
            fill(data, stream)
        return data


def fill(array: Array, stream: IO[bytes]) -> None:
    """Read as many bytes as a vector holds into it."""
    target = array.view(np.uint8)
    for start in range(0, target.size, _CHUNK):
        part = target[start : start + _CHUNK]
        chunk = stream.read(part.size)
        if len(chunk) < part.size:
            raise EOFError("it ends early")
        part[:] = np.frombuffer(chunk, np.uint8)


@contextlib.contextmanager
def _naming_damage(what: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise InvalidModel(f"{what} is truncated or damaged: {error}") from None
