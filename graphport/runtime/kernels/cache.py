"""Compiled kernels on disk. The cache only ever saves time: whatever is wrong with it, the kernel is compiled again.

Numba's own store trusts its files, fails on a full disk, lets two processes give one file to different signatures, and
notices a change only to a function's own source file. So it is replaced, through Numba's private `FunctionCache`.
"""

import contextlib
import hashlib
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import llvmlite
import numba
from numba.core.caching import FunctionCache
from numba.core.codegen import CPUCodegen
from numba.core.serialize import dumps

from graphport import atomic
from graphport.errors import WriteFailed

_ROOT = Path(__file__).parents[3]  # the folder that holds the package
_IMPORT = re.compile(rb"^from (graphport[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_SEAL_BYTES = hashlib.sha256().digest_size


class KernelCache(FunctionCache):
    """Raises `RuntimeError` if there is no folder to write to, and `OSError` if the source is not in a file."""

    def __init__(self, function: Callable[..., object], source: Path) -> None:
        super().__init__(function)
        self._cache_file = _Store(Path(self.cache_path), function, source)

    def _index_key(self, signature: object, codegen: CPUCodegen) -> object:
        """Numba's would pickle a closure's contents, which differ from one process to the next."""
        return signature, codegen.magic_tuple()

    def save_overload(self, signature: object, compiled: object) -> None:
        with contextlib.suppress(OSError, WriteFailed):
            super().save_overload(signature, compiled)


class _Store:
    """A file for each signature and CPU. It starts with a seal: a digest of its contents and of their source code."""

    def __init__(self, folder: Path, function: Callable[..., object], source: Path) -> None:
        self._folder = folder
        self._source_digest = _source_digest(source)  # now, before an upgrade replaces it
        self._name = re.sub(r"[^\w.]", "", f"{function.__module__}.{function.__qualname__}")

    def load(self, key: object) -> object | None:
        try:
            sealed = self._path(key).read_bytes()
        except OSError:
            return None
        contents = sealed[_SEAL_BYTES:]
        if sealed[:_SEAL_BYTES] != self._seal(contents):
            return None
        return pickle.loads(contents)  # machine code either way, and as trusted as the package's own files

    def save(self, key: object, compiled: object) -> None:
        contents = dumps(compiled)
        with atomic.new_file(self._path(key)) as file:
            file.write(self._seal(contents) + contents)

    def _path(self, key: object) -> Path:
        versions = (sys.implementation.cache_tag, numba.__version__, llvmlite.__version__)
        settings = (bool(numba.config.BOUNDSCHECK), int(numba.config.OPT))
        digest = hashlib.sha256(repr((key, versions, settings)).encode())
        return self._folder / f"{self._name}.{digest.hexdigest()[:24]}.nbc"

    def _seal(self, contents: bytes) -> bytes:
        return hashlib.sha256(self._source_digest + contents).digest()


@cache
def _source_digest(source: Path) -> bytes:
    """Of a file and all of graphport's that it imports, however indirectly: any of them may be compiled into it."""
    files = [source]
    for file in files:
        files += [imported for imported in _imports(file) if imported not in files]
    return hashlib.sha256(b"".join(map(_text, files))).digest()


@cache
def _imports(file: Path) -> list[Path]:
    found: list[Path] = []
    for module, names in _IMPORT.findall(_text(file)):
        path = _ROOT.joinpath(*module.decode().split("."))
        if path.name != "graphport":  # whose `__init__` only lists the library's names
            found += _files_of(path)
        for name in re.findall(r"\w+", names.decode()):  # which may be modules themselves
            found += _files_of(path / name)
    return list(dict.fromkeys(found))


def _files_of(module: Path) -> Iterator[Path]:
    return filter(Path.is_file, (module.with_suffix(".py"), module / "__init__.py"))


@cache
def _text(file: Path) -> bytes:
    return file.read_bytes()
