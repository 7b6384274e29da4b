"""The files that weights and data are read from.

A small file is copied into memory, so nothing that later happens to it matters. A large one is mapped, which costs no
memory but leaves its arrays at the file's mercy: they change when it is overwritten, and reading them kills the process
once it is truncated. So whatever is about to use such arrays asks first whether their file is unchanged.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import stat
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Protocol

from graphport.errors import InvalidInput

MAPPED_FROM = 32 << 20  # bytes

_SAMPLES = 64
_SAMPLE_BYTES = 4096

Contents = bytes | mmap.mmap


class InMemory(Protocol):
    """A NumPy array. This module does not import NumPy, which `--help` has no use for."""

    @property
    def __array_interface__(self) -> dict: ...


class Watch:
    """Notices writes to an open file. Renaming, replacing or deleting it does no harm, and is no change."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path = path
        self._descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor)
        self._seen = os.fstat(self._descriptor)
        self._checksum = self._sample()

    def has_changed(self) -> bool:
        now = os.fstat(self._descriptor)
        if now.st_size != self._seen.st_size or now.st_mtime_ns != self._seen.st_mtime_ns:
            return True
        if now.st_ctime_ns == self._seen.st_ctime_ns:
            return False
        # Either it was only renamed or linked, or a copy such as `cp -p` has put the old time back.
        if self._sample() != self._checksum:
            return True
        self._seen = now
        return False

    def require_unchanged(self) -> None:
        if self.has_changed():
            raise InvalidInput(
                f"{self.path} has been written to since it was loaded, and its contents are still needed. "
                "Load it again. To update a large file that is in use, rename a new one over it"
            )

    def _sample(self) -> int:
        """A checksum of evenly spaced pieces of the file."""
        checksum = 0
        if not hasattr(os, "pread"):  # on Windows, which lets nobody overwrite a mapped file
            return checksum
        spacing = max(self._seen.st_size // _SAMPLES, _SAMPLE_BYTES)
        for offset in range(0, self._seen.st_size, spacing):
            checksum = zlib.crc32(os.pread(self._descriptor, _SAMPLE_BYTES, offset), checksum)
        return checksum


class _Map(mmap.mmap):
    watch: Watch
    addresses: range


_maps = weakref.WeakValueDictionary[int, _Map]()
_on_read = ContextVar[Callable[[Path], None]]("on_read", default=lambda path: None)


def read(path: Path) -> Contents:
    """A file's contents, read-only. `np.frombuffer` and `memoryview` take pieces of them without a copy.

    Raises `OSError`, also for a pipe or a device, from which a read might never end.
    """
    _on_read.get()(path)
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(0, "It is not a regular file", str(path))
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size < MAPPED_FROM:
            return file.read()
        watch = Watch(path, file.fileno())
        contents = _Map(file.fileno(), 0, access=mmap.ACCESS_READ)
    contents.watch = watch
    contents.addresses = _addresses(contents)
    _maps[id(contents)] = contents
    return contents


def behind(arrays: Iterable[InMemory]) -> list[Watch]:
    """The files that any of these arrays is mapped from."""
    maps = _live_maps()
    if not maps:
        return []
    addresses = [_address(array) for array in arrays]
    return [each.watch for each in maps if any(address in each.addresses for address in addresses)]


def changed() -> set[Watch]:
    """The mapped files, whoever uses them, that have been written to."""
    return {each.watch for each in _live_maps() if each.watch.has_changed()}


def require_unchanged(arrays: Iterable[InMemory]) -> None:
    """Refuse arrays whose file has been written to. They are not even listed unless some file has."""
    if changed():
        for watch in behind(arrays):
            watch.require_unchanged()


@contextlib.contextmanager
def before_each_read(check: Callable[[Path], None]) -> Iterator[None]:
    """Show `check` the path of every file that is read inside the block."""
    token = _on_read.set(check)
    try:
        yield
    finally:
        _on_read.reset(token)


def _live_maps() -> list[_Map]:
    maps = (reference() for reference in _maps.valuerefs())  # a snapshot, since other threads may add to them
    return [each for each in maps if each is not None]


def _addresses(contents: mmap.mmap) -> range:
    import numpy as np

    start = _address(np.frombuffer(contents, np.uint8))
    return range(start, start + len(contents))


def _address(array: InMemory) -> int:
    return array.__array_interface__["data"][0]
