"""Outputs appear whole or not at all: a failure or a kill leaves whatever stood at the path."""

from __future__ import annotations

import contextlib
import ctypes
import os
import secrets
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

from graphport import sources
from graphport.errors import InvalidInput, WriteFailed

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_NAME_IN_DRAFT = 40  # characters, of up to four bytes each, where file systems allow 255 bytes

_drafts: set[Path] = set()


def as_path(path: str | os.PathLike[str]) -> Path:
    """A path as a user gives it, in which `~` is the home folder."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidInput(f"Expected a path, not {type(path).__name__}")
    if "\0" in os.fspath(path):
        raise InvalidInput(f"{os.fspath(path)!r} is not a path: it holds a NUL character")
    return Path(os.path.expanduser(path))  # noqa: PTH111  (Path's own raises for `~word` that names no user)


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` when the block ends without an error."""
    with _draft_of(path) as (draft, target):
        _require_file(path)
        with _from_unchanged_sources(), draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder that takes the place of `path` likewise. The caller decides whether what stands there may go."""
    with _draft_of(path) as (draft, target):
        draft.mkdir()
        with _from_unchanged_sources():
            yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())
        if target.exists():
            _exchange(draft, target)
        else:
            draft.rename(target)


def require_writable(path: Path) -> None:
    """Fail now, rather than after a long job, if `new_file(path)` would. Nothing is left behind."""
    with _naming(path):
        _require_file(path)
        _require_room(path)


def require_replaceable(folder: Path, markers: Collection[str]) -> None:
    """The same for `new_folder`. A folder that is there must be empty, or hold a file that marks it as a model."""
    with _naming(folder):
        _require_room(folder)
        if not folder.exists():
            return
        if not folder.is_dir():
            raise WriteFailed(f"Cannot write {folder}: a SavedModel is a folder, and this is a file")
        if any(folder.iterdir()) and not any((folder / name).is_file() for name in markers):
            raise WriteFailed(f"Cannot write {folder}: the folder is not empty, and holds no SavedModel to replace")
        if (folder / "variables").is_symlink():
            raise WriteFailed(f"Cannot write {folder}: its `variables` is a link, whose target may serve other models")


def discard_drafts() -> None:
    """For a process that is about to end without unwinding."""
    for draft in list(_drafts):
        _delete(draft)


def _require_file(path: Path) -> None:
    if path.is_dir():
        raise WriteFailed(f"Cannot write {path}: it is a folder")
    if path.exists() and not path.is_file():
        raise WriteFailed(f"Cannot write {path}: it is not a regular file")


def _require_room(path: Path) -> None:
    """Make the path's missing part inside a draft, where the file system has its say on names and permissions."""
    target = _target(path)
    existing = next(parent for parent in target.parents if parent.exists())
    with _draft_in(existing, target.name) as draft:
        if existing == target.parent and len(target.name) <= _NAME_IN_DRAFT:
            draft.touch()  # which has all of the name, and is much quicker to delete than a folder
        else:
            (draft / target.relative_to(existing)).mkdir(parents=True)


@contextlib.contextmanager
def _draft_of(path: Path) -> Iterator[tuple[Path, Path]]:
    with _naming(path):
        target = _target(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        with _draft_in(target.parent, target.name) as draft:
            yield draft, target


@contextlib.contextmanager
def _draft_in(folder: Path, name: str) -> Iterator[Path]:
    """A new hidden name. Whatever has it when the block ends is deleted."""
    draft = folder / f".{name[:_NAME_IN_DRAFT]}.{secrets.token_hex(4)}.part"
    _drafts.add(draft)
    try:
        yield draft
    finally:
        _delete(draft)
        _drafts.discard(draft)


def _delete(draft: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)
    with contextlib.suppress(OSError):
        draft.unlink()


def _target(path: Path) -> Path:
    """Where a link leads, so that the link stays."""
    target = Path(os.path.realpath(path))
    if target.is_symlink():
        raise WriteFailed(f"Cannot write {path}: it is a link that leads back to itself")
    if not target.name:
        raise WriteFailed(f"Cannot write {path}: it is the root folder")
    return target


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteFailed(f"Cannot write {path}: {error.strerror or error}") from None


@contextlib.contextmanager
def _from_unchanged_sources() -> Iterator[None]:
    """A mapped file that is overwritten meanwhile may have put some of its new contents into the draft."""
    already = sources.changed()
    yield
    for watch in sources.changed() - already:
        watch.require_unchanged()


def _exchange(a: Path, b: Path) -> None:
    """Swap two folders: in one step where the system can, and else in three that never delete either."""
    if os.name == "posix":
        rename = getattr(ctypes.CDLL(None), "renameat2", None)
        if rename is not None and rename(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE) == 0:
            return
    aside = b.rename(a.with_suffix(".old"))
    a.rename(b)
    aside.rename(a)
