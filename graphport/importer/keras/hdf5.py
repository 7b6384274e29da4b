"""HDF5 files from strangers. The format can point at other files, and declare more data than it holds."""

from __future__ import annotations

import contextlib
import io
import itertools
import math
import re
import struct
from collections.abc import Iterator
from typing import Any

import h5py
import ml_dtypes
import numpy as np

from graphport.errors import InvalidModel
from graphport.importer.archive import LARGEST_RATIO, most_unpacked
from graphport.ir import Array

DEEPEST = 100  # groups inside one another

# Any other filter would make the library look for a plugin.
_FILTERS = (h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32, h5py.h5z.FILTER_LZF)
_HEAP_HEADER = 16  # bytes, of a heap and of each object in it
# An attribute of strings of any length, from its type up to its data. That has a length and a place in a heap for each.
_STRINGS = re.compile(
    rb"""
    \x19..\0 \x10\0\0\0 \x10.{11} (?:\0{4})?  # the type, which old files pad
    (?: \x01\0.{6} | \x02\0..  # the shape of a scalar, in the two versions
      | (?:\x01\x01\x01.{5} | \x02\x01\x01.) (?P<count>.{8}) .{8}  # or that of a vector
    )""",
    re.DOTALL | re.VERBOSE,
)
_LONGEST_MATCH = 48
_STRING_ENTRY = np.dtype([("length", "<u4"), ("place", "V12")])
_DAMAGE = (AttributeError, OSError, RuntimeError, LookupError, ValueError, TypeError, OverflowError, MemoryError)


class Hdf5File:
    """Paths have no leading slash. Arrays are views of `contents` wherever the file stores them plainly."""

    def __init__(self, contents: Array, name: str) -> None:
        self._contents = contents
        self._name = name
        self._allowance = most_unpacked(contents.size)
        with self._naming_damage():
            self._file = h5py.File(_Stream(contents), "r")
        self._groups: dict[str, h5py.Group | None] = {"": self._file}
        self._paths: dict[int, str] = {}  # of the groups, by their addresses

    def close(self) -> None:
        with self._naming_damage():
            self._file.close()

    def has_group(self, path: str) -> bool:
        with self._naming_damage():
            return self._group(path) is not None

    def members(self, path: str) -> list[str]:
        """The names in a group; none if it is not there."""
        with self._naming_damage():
            group = self._group(path)
            return [] if group is None else [name.decode() for name in group.id]

    def text(self, path: str, key: str) -> str | None:
        """A string attribute of a group."""
        with self._naming_damage():
            value = self._attribute(path, key)
            return None if value is None else _as_text(value)

    def texts(self, path: str, key: str) -> list[str]:
        """A list of strings. Keras splits a long one into the attributes KEY0, KEY1..."""
        with self._naming_damage():
            whole = self._attribute(path, key)
            if whole is not None:
                return [_as_text(item) for item in whole]
            pieces = (self._attribute(path, f"{key}{number}") for number in itertools.count())
            present = itertools.takewhile(lambda piece: piece is not None, pieces)
            return [_as_text(item) for item in itertools.chain.from_iterable(present)]

    def array(self, path: str) -> Array:
        with self._naming_damage():
            dataset = self._member(path)
            if not isinstance(dataset, h5py.Dataset):
                raise InvalidModel(f"{self._name} lacks the weight {path}")
            self._require_contained(dataset, path)
            dtype = _dtype_of(dataset, path)
            size = math.prod(dataset.shape) * dtype.itemsize
            self._allowance -= size
            if self._allowance < 0:
                raise InvalidModel(f"The weights in {self._name} would unpack to over {LARGEST_RATIO} times its size")
            offset = dataset.id.get_offset()
            if offset is not None and dtype.isnative and dataset.id.get_storage_size() == size:
                plain = self._contents[offset : offset + size].view(dtype).reshape(dataset.shape)
                return np.require(plain, requirements="A")
            if size and not dataset.id.get_storage_size():
                raise InvalidModel(f"The weight {path} in {self._name} was never written")
            return np.asarray(dataset[()]).view(dtype).astype(dtype.newbyteorder("="), copy=False)

    def _attribute(self, path: str, key: str) -> Any:
        group = self._group(path)
        if group is None or key not in group.attrs:
            return None
        attribute = group.attrs.get_id(key)
        if attribute.shape == (0,):  # NumPy makes floats of an empty list
            return []
        if attribute.get_type().get_class() != h5py.h5t.STRING:  # the library crashes on some damaged types
            raise ValueError(f"the attribute {key} is not text")
        return group.attrs[key]

    def _group(self, path: str) -> h5py.Group | None:
        if path not in self._groups:
            member = self._member(path)
            self._groups[path] = member if isinstance(member, h5py.Group) else None
        return self._groups[path]

    def _member(self, path: str) -> h5py.HLObject | None:
        """Follows one link at a time, since the library would follow any kind."""
        if path.count("/") > DEEPEST:
            raise InvalidModel(f"The groups in {self._name} are nested more than {DEEPEST} deep")
        folder, _, name = path.rpartition("/")
        group = self._group(folder)
        if group is None or not name or not group.id.links.exists(name.encode()):
            return None
        link = group.id.links.get_info(name.encode())
        if link.type != h5py.h5l.TYPE_HARD:
            raise InvalidModel(f"{path} in {self._name} is a link, which could lead out of the file")
        member = group[name]
        # Otherwise a few groups could form a cycle, or a tree with more paths than could ever be walked.
        if isinstance(member, h5py.Group) and self._paths.setdefault(link.u, path) != path:
            raise InvalidModel(f"{self._name} links to a group twice, as {self._paths[link.u]} and {path}")
        return member

    def _require_contained(self, dataset: h5py.Dataset, path: str) -> None:
        properties = dataset.id.get_create_plist()
        if properties.get_external_count() or properties.get_layout() == h5py.h5d.VIRTUAL:
            raise InvalidModel(f"The weight {path} in {self._name} is stored in another file")
        if any(properties.get_filter(index)[0] not in _FILTERS for index in range(properties.get_nfilters())):
            raise InvalidModel(f"The weight {path} in {self._name} is compressed in a way that needs a plugin")

    @contextlib.contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise InvalidModel(f"{self._name} is truncated or damaged: {error}") from None


class _Stream(io.RawIOBase):
    """Bytes in memory as a file, which `BytesIO` would copy."""

    def __init__(self, contents: Array) -> None:
        self._contents = contents.data
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: len(self._contents)}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, target: Any) -> int:
        piece = self._contents[self._position : self._position + len(target)]
        if piece[:4] == b"GCOL":
            _check_heap(self._contents[self._position :])
        _check_string_lengths(self._contents, self._position, self._position + len(piece))
        memoryview(target).cast("B")[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)


def _check_heap(heap: memoryview) -> None:
    """A heap holds the strings of attributes. The library never returns from one whose objects do not add up."""
    size = int.from_bytes(heap[8:_HEAP_HEADER], "little")
    if size > len(heap):
        raise ValueError("a heap of strings reaches past its end")
    position = _HEAP_HEADER
    while position + _HEAP_HEADER <= size:
        index, length = struct.unpack_from("<H6xQ", heap, position)
        if index == 0:  # the free space, whose length includes its header
            is_sound = position + length == size
            position = size
        else:
            position += _HEAP_HEADER + length + -length % 8
            is_sound = position <= size
        if not is_sound:
            raise ValueError("a heap of strings is inconsistent")


def _check_string_lengths(contents: memoryview, start: int, end: int) -> None:
    """For the attributes that begin in this range. The library allocates a string before it looks into the heap."""
    for match in _STRINGS.finditer(contents, start, end + _LONGEST_MATCH):
        count = int.from_bytes(match["count"], "little") if match["count"] else 1
        entries = np.frombuffer(contents, _STRING_ENTRY, count, match.end())
        if (entries["length"] > len(contents)).any():
            raise ValueError("a string is longer than the file")


def _dtype_of(dataset: h5py.Dataset, path: str) -> np.dtype:
    dtype: np.dtype = dataset.dtype
    if dtype.kind == "V" and dtype.itemsize == 2 and dtype.names is None:  # HDF5 has no bfloat16
        return np.dtype(ml_dtypes.bfloat16)
    if dtype.kind not in "biuf" or dtype.itemsize > 8 or dataset.shape is None:
        raise InvalidModel(f"The weight {path} holds {dtype}, not numbers")
    return dtype


def _as_text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode()
