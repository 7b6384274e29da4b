"""Arrays in files and on the command line: `.npy`, `.npz` and literals. Nothing is ever unpickled."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from graphport import atomic, sources
from graphport.errors import InvalidInput, naming_file
from graphport.ir import Array, Graph, Port, values
from graphport.ir.names import resolve


@dataclass(frozen=True)
class Stored:
    """An array in a `.npy` file, or in one member of a `.npz`, that has not been read yet."""

    path: Path
    member: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        with self._opened() as (_, shape, _, _):
            return shape

    def load(self) -> Array:
        """A `.npy` file is mapped, so it may be larger than memory."""
        with self._opened() as (file, shape, fortran, dtype):
            if self.member is None and 0 not in shape:
                order = "F" if fortran else "C"
                return np.ndarray(shape, dtype, sources.read(self.path), file.tell(), order=order)
            return _read(file, shape[::-1], dtype).T if fortran else _read(file, shape, dtype)

    def batches(self, size: int) -> Iterator[Array]:
        """Consecutive runs of rows, of which only one is in memory at a time."""
        with self._opened() as (file, (rows, *rest), fortran, dtype):
            whole = self.load() if fortran else None  # its rows are not contiguous
            for start in range(0, rows, size):
                count = min(size, rows - start)
                yield _read(file, (count, *rest), dtype) if whole is None else whole[start : start + count]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype[Any]]]:
        with _reading(self.path), contextlib.ExitStack() as stack:
            archive = None if self.member is None else stack.enter_context(zipfile.ZipFile(self.path))
            file = stack.enter_context(self.path.open("rb") if archive is None else archive.open(str(self.member)))
            first = np.lib.format.read_magic(file) == (1, 0)
            shape, fortran, dtype = (
                np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
            )(file)
            if dtype.hasobject:
                raise InvalidInput("It holds pickled objects, which are never loaded; save strings with dtype=str")
            length = self.path.stat().st_size if archive is None else archive.getinfo(str(self.member)).file_size
            if math.prod(shape) * dtype.itemsize > length - file.tell():
                raise InvalidInput(f"It is truncated: {dtype}{list(shape)} does not fit in its {length:,} bytes")
            yield file, shape, fortran, dtype


def in_file(path: Path) -> dict[str, Stored]:
    """The arrays of a `.npz` file by name."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        return {member.removesuffix(".npy"): Stored(path, member) for member in archive.namelist()}


def gather(specs: Iterable[str], graph: Graph) -> dict[str, Stored | Array]:
    """What `-i` options say: `FILE.npz`, `NAME=FILE.npy`, `NAME=LITERAL`, or `FILE.npy` for a sole input."""
    by_name = {str(value.name): graph.port(value) for value in graph.model.graph.inputs}
    ports = graph.inputs
    found = dict[str, Stored | Array]()
    for spec in specs:
        name, equals, text = spec.partition("=")
        path = atomic.as_path(spec)
        if equals and not (path.suffix.lower() in (".npy", ".npz") and path.is_file()):
            port = by_name[resolve(name.strip(), by_name, "input")]
            found[port.name] = _value(text, port)
        elif path.suffix.lower() != ".npy":
            found |= _matching(in_file(path), by_name, path)
        elif len(ports) == 1:
            found[ports[0].name] = Stored(path)
        else:
            raise InvalidInput(f"Say which input {spec} is for, as NAME={spec}; the model has {', '.join(by_name)}")
    return found


def loaded(sources: Mapping[str, Stored | Array]) -> dict[str, Array]:
    return {name: source.load() if isinstance(source, Stored) else source for name, source in sources.items()}


def save(path: Path, batches: Iterable[Mapping[str, Any]]) -> list[Port]:
    """Write a `.npz` file, or a `.npy` of a sole array, joining the batches along their first axis on disk."""
    with atomic.new_file(path) as file, contextlib.ExitStack() as stack:
        columns: dict[str, _Column] = {}
        for batch in batches:
            if path.suffix.lower() == ".npy" and len(batch) != 1:
                raise InvalidInput(f"A .npy file holds one array, and there are {len(batch)}; write a .npz file")
            for name, array in batch.items():
                if name not in columns:
                    columns[name] = _Column(name, stack.enter_context(tempfile.TemporaryFile(dir=path.parent)))
                columns[name].append(array)
        if path.suffix.lower() == ".npy":
            return [column.write(file) for column in columns.values()]
        with zipfile.ZipFile(file, "w") as archive:
            return [_write_member(archive, column) for column in columns.values()]


class _Column:
    """The batches of one output, kept on disk until their number, which the header needs, is known."""

    def __init__(self, name: str, spool: IO[bytes]) -> None:
        self.name = name
        self._spool = spool
        self._parts: list[tuple[tuple[int, ...], np.dtype[Any]]] = []

    def append(self, array: Any) -> None:
        if not isinstance(array, np.ndarray):
            raise InvalidInput(
                f"The output {self.name!r} is not a tensor, so NumPy cannot store it; leave it out with --outputs"
            )
        if array.dtype == object:
            array = array.astype(str)
        elif values.is_extension(array.dtype):  # which NumPy's files cannot name
            array = array.astype(np.float32 if values.is_float(array.dtype) else np.int8)
        if self._parts and array.shape[1:] != self._parts[0][0][1:]:
            raise InvalidInput(
                f"The batches of {self.name!r} cannot be joined: {list(self._parts[0][0])} and {list(array.shape)}"
            )
        self._parts.append((array.shape, array.dtype))
        self._spool.write(np.ascontiguousarray(array).data)

    def write(self, file: IO[bytes]) -> Port:
        shapes, dtypes = zip(*self._parts)
        shape = shapes[0] if len(shapes) == 1 else (sum(part[0] for part in shapes), *shapes[0][1:])
        dtype = max(dtypes, key=lambda dtype: dtype.itemsize)  # strings differ in width
        np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        self._spool.seek(0)
        if len(set(dtypes)) == 1:
            shutil.copyfileobj(self._spool, file, 1 << 20)
        else:
            file.writelines(_read(self._spool, *part).astype(dtype).tobytes() for part in self._parts)
        return Port(self.name, dtype, shape)


def _write_member(archive: zipfile.ZipFile, column: _Column) -> Port:
    with archive.open(f"{column.name}.npy", "w", force_zip64=True) as member:
        return column.write(member)


def _matching(stored: Mapping[str, Stored], ports: Mapping[str, Port], path: Path) -> dict[str, Stored]:
    """A file's arrays that the model takes. It may hold others, such as labels."""
    if len(ports) == 1 and list(stored) == ["arr_0"]:  # as `np.savez(path, x)` names it
        return dict(zip(ports, stored.values()))
    names = {key: key if key in ports else f"{key}:0" for key in stored}
    if others := [key for key, name in names.items() if name not in ports]:
        logging.getLogger("graphport").info("Left out %s of %s: the model has no such input", ", ".join(others), path)
    return {name: stored[key] for key, name in names.items() if name in ports}


def _value(text: str, port: Port) -> Stored | Array:
    path = atomic.as_path(text)
    if path.suffix.lower() == ".npy":
        return Stored(path)
    if path.suffix.lower() == ".npz":
        stored = in_file(path)
        with naming_file(path):
            return stored[
                next(iter(stored)) if len(stored) == 1 else resolve(port.name.removesuffix(":0"), stored, "array")
            ]
    array = _literal(text, port)
    return array.reshape((1,) * (len(port.shape or ()) - array.ndim) + array.shape)


def _literal(text: str, port: Port) -> Array:
    is_text = port.dtype == values.STRING
    if is_text and not text.lstrip().startswith("["):
        return np.array(text)
    try:
        if is_text:
            return np.array(json.loads(text))
        # JSON, but for what people type: no outer brackets, Python's spellings, and "1." or ".5".
        tokens = re.sub(r"[^\s,\[\]]+", _json_number, text.translate(str.maketrans("()", "[]")))
        items = json.loads(f"[{tokens}]")
        return np.array(items[0] if len(items) == 1 else items)
    except (ValueError, RecursionError):
        raise InvalidInput(
            f"{text[:60]!r}, given for {port.name!r}, is neither a .npy file nor a literal such as [[1, 2], [3, 4]]"
        ) from None


def _json_number(match: re.Match[str]) -> str:
    word = match[0].lower()
    return (
        word if word in ("true", "false") else json.dumps(int(word) if word.lstrip("+-").isdecimal() else float(word))
    )


def _read(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return np.frombuffer(file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    with naming_file(path):
        try:
            yield
        except OSError as error:
            raise InvalidInput(f"Cannot read the data: {error.strerror or error}") from None
        except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InvalidInput(f"This is not a NumPy file, or it is damaged: {error}") from None
