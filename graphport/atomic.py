"""Outputs appear whole or not at all: a failure or a kill leaves whatever stood at the path."""

from __future__ import annotations

import contextlib
import ctypes
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from graphport.errors import WriteFailed

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` when the block ends without an error."""
    with _draft_of(path) as (draft, target):
        if target.is_dir():
            raise WriteFailed(f"Cannot write {path}: it is a folder")
        if target.exists() and not target.is_file():
            raise WriteFailed(f"Cannot write {path}: it is not a regular file")
        with draft.open("xb") as file:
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
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())
        if target.exists():
            _exchange(draft, target)
        else:
            draft.rename(target)


def require_writable(path: Path) -> None:
    """Fail now, rather than after a long job, if nothing can be written beside `path`."""
    with _draft_of(path) as (draft, _):
        draft.touch()


@contextlib.contextmanager
def _draft_of(path: Path) -> Iterator[tuple[Path, Path]]:
    target = path.resolve()  # through a link, so that the link stays
    draft = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.part")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft, target
    except OSError as error:
        raise WriteFailed(f"Cannot write {path}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            shutil.rmtree(draft) if draft.is_dir() else draft.unlink()


def _exchange(a: Path, b: Path) -> None:
    """Swap two folders: in one step where the system can, and else in three that never delete either."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    if swap is None or swap(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE) != 0:
        aside = b.rename(a.with_suffix(".old"))
        a.rename(b)
        aside.rename(a)
