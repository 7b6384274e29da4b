"""Reads and writes `.npy` and `.npz` files, which may be larger than memory. Nothing is ever unpickled."""

from __future__ import annotations

import contextlib
import lzma
import math
import shutil
import tempfile
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal, NamedTuple

import numpy as np

from graphport import atomic, sources
from graphport.errors import InvalidInput, reading
from graphport.formats import PICTURE_MAGICS
from graphport.ir import Array, Port, values

_NPY_MAGIC = b"\x93NUMPY"
_ZIP_MAGIC = b"PK"

# What zipfile raises, for damage and for members that are encrypted or compressed in an unknown way.
_ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError, OverflowError, RuntimeError)


class _Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    order: Literal["C", "F"] = "C"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, contents: sources.Contents, offset: int = 0) -> Array:
        return np.ndarray(self.shape, self.dtype, contents, offset, order=self.order)

    def read(self, file: IO[bytes]) -> Array:
        contents = file.read(self.nbytes)
        if len(contents) < self.nbytes:
            raise InvalidInput("It was truncated while it was being read")
        return self.view(contents)


class Unread(ABC):
    """An array that has not been read yet, and may be larger than memory."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def load(self) -> Array: ...

    @abstractmethod
    def batches(self, size: int) -> Iterator[Array]:
        """Consecutive runs of rows, of which only one is in memory at a time."""


Source = Unread | Array


@dataclass(frozen=True)
class Stored(Unread):
    """An array in a `.npy` file, or in one member of a `.npz`, that has not been read yet."""

    path: Path
    member: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        with self._opened() as (_, header, _):
            return header.shape

    def load(self) -> Array:
        """A large `.npy` file is mapped, so it may be larger than memory: see `sources.require_unchanged`."""
        with self._opened() as (file, header, watch):
            if self.member is None:
                contents = sources.read(self.path)
                watch.require_unchanged()
                return header.view(contents, file.tell())
            return header.read(file)

    def batches(self, size: int) -> Iterator[Array]:
        with self._opened() as (file, header, watch):
            rows, *row_shape = header.shape
            whole = self.load() if header.order == "F" else None  # whose rows are not contiguous
            for start in range(0, rows, size):
                count = min(size, rows - start)
                watch.require_unchanged()
                if whole is None:
                    batch = _Header((count, *row_shape), header.dtype).read(file)
                else:
                    batch = whole[start : start + count].copy()
                watch.require_unchanged()
                yield batch

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[IO[bytes], _Header, sources.Watch]]:
        """The file at the start of the data."""
        with _reading(self.path), contextlib.ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(self.path.open("rb"))
            watch = sources.Watch(self.path, file.fileno())
            if self.member is None:
                _require_kind(file, _NPY_MAGIC)
                yield file, _checked_header(file, self.path.stat().st_size, is_member=False), watch
            else:
                archive = stack.enter_context(zipfile.ZipFile(file))
                with _opened_member(archive, self.member) as (member, header):
                    yield member, header, watch


def in_file(path: Path) -> dict[str, Stored]:
    """The arrays of a `.npz` file by name."""
    with _reading(path), path.open("rb") as file:
        _require_kind(file, _ZIP_MAGIC)
        with zipfile.ZipFile(file) as archive:
            return {member.removesuffix(".npy"): Stored(path, member) for member in archive.namelist()}


def loaded(data: Mapping[str, Source]) -> dict[str, Array]:
    """Each `.npz` file is opened only once, since that reads the list of all its members."""
    found = {}
    archives: dict[Path, zipfile.ZipFile] = {}
    with contextlib.ExitStack() as stack:
        for name, source in data.items():
            if not isinstance(source, Stored) or source.member is None:
                found[name] = source.load() if isinstance(source, Unread) else source
                continue
            with _reading(source.path):
                if source.path not in archives:
                    archives[source.path] = stack.enter_context(zipfile.ZipFile(source.path))
                with _opened_member(archives[source.path], source.member) as (file, header):
                    found[name] = header.read(file)
    return found


def save(path: Path, batches: Iterable[Mapping[str, object]]) -> list[Port]:
    """Write a `.npz` file, or a `.npy` of a sole array, joining the batches along their first axis on disk."""
    is_npy = path.suffix.lower() == ".npy"
    with atomic.new_file(path) as file, contextlib.ExitStack() as stack:
        columns: dict[str, _Column] = {}
        for batch in batches:
            if is_npy and len(batch) != 1:
                raise InvalidInput(f"A .npy file holds one array, and there are {len(batch)}; write a .npz file")
            for name, array in batch.items():
                if name not in columns:
                    spool = stack.enter_context(tempfile.TemporaryFile(dir=path.parent))
                    columns[name] = _Column(name, spool)
                columns[name].append(array)
        if is_npy:
            return [column.write(file) for column in columns.values()]
        with zipfile.ZipFile(file, "w") as archive:
            return [column.write_member(archive) for column in columns.values()]


class _Column:
    """The batches of one output, kept on disk until their number, which the header needs, is known."""

    def __init__(self, name: str, spool: IO[bytes]) -> None:
        self._name = name
        self._spool = spool
        self._batches: list[_Header] = []

    def append(self, output: object) -> None:
        array = self._storable(output)
        if self._batches and array.shape[1:] != self._batches[0].shape[1:]:
            first = list(self._batches[0].shape)
            raise InvalidInput(f"The batches of {self._name!r} cannot be joined: {first} and {list(array.shape)}")
        self._batches.append(_Header(array.shape, array.dtype))
        self._spool.write(np.ascontiguousarray(array).data)

    def write(self, file: IO[bytes]) -> Port:
        shape = self._batches[0].shape
        if len(self._batches) > 1:
            shape = (sum(batch.shape[0] for batch in self._batches), *shape[1:])
        dtypes = {batch.dtype for batch in self._batches}  # strings differ in width
        widest = max(dtypes, key=lambda dtype: dtype.itemsize)
        np.lib.format.write_array_header_1_0(file, {"descr": widest.str, "fortran_order": False, "shape": shape})
        self._spool.seek(0)
        if len(dtypes) == 1:
            shutil.copyfileobj(self._spool, file, 1 << 20)
        else:
            for batch in self._batches:
                file.write(batch.read(self._spool).astype(widest).tobytes())
        return Port(self._name, widest, shape)

    def write_member(self, archive: zipfile.ZipFile) -> Port:
        with archive.open(f"{self._name}.npy", "w", force_zip64=True) as member:
            return self.write(member)

    def _storable(self, output: object) -> Array:
        if not isinstance(output, np.ndarray):
            raise InvalidInput(
                f"The output {self._name!r} is not a tensor, so NumPy cannot store it; leave it out with --outputs"
            )
        if output.dtype == values.STRING:
            return output.astype(str)
        if values.is_extension(output.dtype):  # which NumPy's files cannot name
            return output.astype(np.float32 if values.is_float(output.dtype) else np.int8)
        return output


def _require_kind(file: IO[bytes], magic: bytes) -> None:
    """Say what a file is instead, where that is plain. It is left at its start."""
    head = file.read(len(_NPY_MAGIC))
    file.seek(0)
    if head.startswith(magic):
        return
    if not head:
        raise InvalidInput("The file is empty")
    if head.startswith(_NPY_MAGIC):
        raise InvalidInput("This holds one array, as `np.save` writes it, so its name must end in .npy")
    if head.startswith(_ZIP_MAGIC):
        raise InvalidInput("This holds named arrays, as `np.savez` writes them, so its name must end in .npz")
    if head.startswith(PICTURE_MAGICS):
        raise InvalidInput("This is a picture, not a NumPy file; save its pixels with `np.save`")
    raise InvalidInput("This is not a NumPy file (.npy or .npz)")


@contextlib.contextmanager
def _opened_member(archive: zipfile.ZipFile, name: str) -> Iterator[tuple[IO[bytes], _Header]]:
    try:
        member = archive.getinfo(name)
    except KeyError:
        raise InvalidInput(f"It no longer holds {name}") from None
    with archive.open(member) as file:
        yield file, _checked_header(file, member.file_size, is_member=True)


def _checked_header(file: IO[bytes], length: int, is_member: bool) -> _Header:
    header = _read_header(file)
    spare = length - file.tell() - header.nbytes
    if spare < 0 or (spare and is_member):  # a member's checksum is checked only at its end
        kind = f"{header.dtype}{list(header.shape)}"
        raise InvalidInput(f"It is truncated or damaged: {kind} does not fit its {length:,} bytes")
    return header


def _read_header(file: IO[bytes]) -> _Header:
    try:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(file)
    except OSError:
        raise
    except Exception as error:  # the header is Python source, and its parsers raise whatever they please
        raise InvalidInput(f"This is not a NumPy file, or its header is damaged: {str(error)[:200]}") from None
    if dtype.hasobject:
        raise InvalidInput("It holds pickled objects, which are never loaded; save strings with dtype=str")
    if min(shape, default=0) < 0 or dtype.shape or not dtype.itemsize:
        raise InvalidInput(f"Its header is damaged: no array is {dtype}{list(shape)}")
    return _Header(tuple(map(int, shape)), dtype, "F" if is_fortran else "C")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    with reading(path):
        try:
            yield
        except _ZIP_FAULTS as error:
            raise InvalidInput(f"This is not a NumPy file, or it is damaged: {error}") from None
