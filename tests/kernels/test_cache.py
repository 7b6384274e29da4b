"""Whatever is wrong with the cache, a kernel gives the right result."""

import errno
import os
import runpy
import shutil
from pathlib import Path

import numba
import pytest

from graphport.runtime.kernels import cache

SOURCE = """
from graphport.runtime.kernels.compiler import compiled

@compiled
def double(x):
    return 2 * x
"""


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Calls a kernel as a new process would, and says whether it had to be compiled."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "kernel.py").write_text(SOURCE)

    def call(x=21):
        double = runpy.run_path(str(tmp_path / "kernel.py"), run_name=__name__)["double"]
        assert double(x) == 2 * x
        return not double.stats.cache_hits

    return call


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[: len(data) // 2], flipped])
def test_a_damaged_entry_is_replaced(damage, compiles, tmp_path):
    assert compiles() and not compiles()
    (entry,) = (tmp_path / "cache").rglob("*.nbc")
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiles() and not compiles()


def test_signatures_have_entries_of_their_own(compiles):
    assert [compiles(x) for x in (1, 0.25, 1, 0.25)] == [True, True, False, False]


def test_a_full_disk(compiles, tmp_path, monkeypatch):
    def refuse(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", refuse)
    assert compiles() and compiles()
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("kernel", "edited"),
    [
        ("updates.py", "maths/updaters.py"),
        ("rows.py", "runtime/kernels/layout.py"),
        ("recurrent/lstm.py", "maths/polynomials.py"),
        ("winograd/descent.py", "runtime/kernels/winograd/transforms.py"),
        ("forking.py", "runtime/kernels/threads.py"),
    ],
)
def test_an_edit_to_imported_source_outdates_a_kernel(kernel, edited, tmp_path, monkeypatch):
    digests = []
    for version in "old", "same", "new":
        package = tmp_path / version / "graphport"
        for folder in "maths", "runtime":
            ignored = shutil.ignore_patterns("__pycache__")
            shutil.copytree(Path(cache.__file__).parents[2] / folder, package / folder, ignore=ignored)
        if version == "new":
            with (package / edited).open("a") as file:
                file.write("\n")
        monkeypatch.setattr(cache, "_ROOT", package.parent)
        digests.append(cache._source_digest(package / "runtime/kernels" / kernel))
    assert digests[0] == digests[1] != digests[2]
