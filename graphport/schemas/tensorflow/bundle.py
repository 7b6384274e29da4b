"""Checkpoints ("tensor bundles"): `PREFIX.index` and the shards `PREFIX.data-00000-of-00001`, ..."""

import math
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError

from graphport import sources
from graphport.errors import InvalidModel, Unsupported
from graphport.formats import LFS_POINTER
from graphport.schemas.tensorflow import messages
from graphport.schemas.tensorflow.dtypes import STRING, encode_dtype
from graphport.schemas.tensorflow.messages import Message
from graphport.schemas.tensorflow.table import mask_crc, read_table, write_table
from graphport.schemas.tensorflow.tensors import (
    byte_strings,
    encode_shape,
    from_bytes,
    split_strings,
    stored_dtype,
    stored_shape,
)
from graphport.schemas.varint import encode_varints, read_varints

_CHUNK = 1 << 18  # bytes checksummed at a time; tensors up to this size are copied out of their shard
_ALIGNMENT = 64
_SLICE_PREFIX = b"\0"


class Bundle(Mapping[str, np.ndarray]):
    """A checkpoint's tensors by key. A look-up verifies the checksum and gives a read-only array.

    Large arrays are views of the shard, which is mapped if it is large too. They may be unaligned.
    """

    def __init__(self, prefix: Path) -> None:
        self._prefix = prefix
        self._contents: dict[Path, sources.Contents] = {}
        index = Path(f"{prefix}.index")
        with _blaming(f"the checkpoint index {index.name}"):
            data = bytes(sources.read(_regular(index)))
            _refuse_pointer(data)
            table = read_table(data)
            if b"" not in table:
                raise InvalidModel("it has no header")
            header = messages.BundleHeaderProto.FromString(table.pop(b""))
            self._entries = {key: messages.BundleEntryProto.FromString(value) for key, value in table.items()}
        if header.endianness:
            raise Unsupported(f"the checkpoint {index.name} is big-endian; save it again on a little-endian machine")
        self._shards = header.num_shards

    def __iter__(self) -> Iterator[str]:
        return (key.decode(errors="surrogateescape") for key in self._entries if not key.startswith(_SLICE_PREFIX))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and _raw(key) in self._entries

    def __getitem__(self, key: str) -> np.ndarray:
        entry = self._entries[_raw(key)]
        with _blaming(f"the checkpoint's tensor {key!r}"):
            return self._assemble(_raw(key), entry) if entry.slices else self._read(entry)

    def describe(self, key: str) -> tuple[np.dtype, tuple[int, ...]]:
        """A tensor's dtype and shape, from the index alone."""
        entry = self._entries[_raw(key)]
        return stored_dtype(entry.dtype), stored_shape(entry.shape)

    def _read(self, entry: Message) -> np.ndarray:
        dtype = stored_dtype(entry.dtype)
        shape = stored_shape(entry.shape)
        if dtype != STRING and entry.size != math.prod(shape) * dtype.itemsize:
            raise InvalidModel(f"{entry.size} bytes cannot hold {dtype} values of shape {list(shape)}")
        path = _shard_path(self._prefix, entry.shard_id, self._shards)
        if path not in self._contents:
            self._contents[path] = sources.read(_regular(path))
        with path.open("rb") as file:
            _refuse_pointer(file.read(len(LFS_POINTER)))
            end = entry.offset + entry.size
            length = path.stat().st_size
            if not 0 <= entry.offset <= end <= length:
                raise InvalidModel(f"it is at bytes {entry.offset} to {end}, but {path.name} is truncated to {length}")
            file.seek(entry.offset)
            if dtype == STRING:
                array, crc = _decode_strings(file.read(entry.size), shape)
            elif entry.size <= _CHUNK:
                data = file.read(entry.size)
                array = from_bytes(data, dtype, shape)
                crc = google_crc32c.value(data)
            else:
                crc = 0
                for start in range(0, entry.size, _CHUNK):  # read, not mapped, so that the pages do not stay resident
                    crc = google_crc32c.extend(crc, file.read(min(_CHUNK, entry.size - start)))
                array = from_bytes(self._contents[path], dtype, shape, entry.offset)
        if mask_crc(crc) != entry.crc32c:
            raise InvalidModel(f"it fails its checksum, so {path.name} is damaged or belongs to another checkpoint")
        return array

    def _assemble(self, key: bytes, entry: Message) -> np.ndarray:
        """Join a tensor that was saved in slices: a partitioned variable, or one split across shards."""
        dtype = stored_dtype(entry.dtype)
        shape = stored_shape(entry.shape)
        pieces = {}
        for proto in entry.slices:
            extents = [(e.start, e.length if e.HasField("length") else -1) for e in proto.extent]
            piece = self._entries.get(_slice_key(key, extents))
            if piece is None or len(extents) != len(shape):
                raise InvalidModel(f"its slice {extents} is missing")
            bounds = tuple((start, full if n == -1 else start + n) for (start, n), full in zip(extents, shape))
            if bounds in pieces or not all(0 <= start <= stop <= full for (start, stop), full in zip(bounds, shape)):
                raise InvalidModel(f"its slice {extents} is repeated, or lies outside its shape {list(shape)}")
            pieces[bounds] = self._read(piece)
            if pieces[bounds].dtype != dtype or pieces[bounds].shape != tuple(stop - start for start, stop in bounds):
                raise InvalidModel(f"its slice {extents} has the wrong type or shape")
        if sum(piece.size for piece in pieces.values()) != math.prod(shape):
            raise InvalidModel(f"its slices do not add up to its shape {list(shape)}")
        array = np.empty(shape, dtype)
        filled = np.zeros(shape, bool)
        for bounds, piece in pieces.items():
            where = tuple(slice(*bound) for bound in bounds)
            array[where] = piece
            filled[where] = True
        if not filled.all():
            raise InvalidModel("its slices overlap")
        return array


def write_bundle(prefix: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """Write a checkpoint of one shard. Tensors are taken one at a time, so they may come from a generator."""
    table = {b"": messages.BundleHeaderProto(num_shards=1, version={"producer": 1}).SerializeToString()}
    with _shard_path(prefix, 0, 1).open("wb") as file:
        for key, array in tensors:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offset = file.tell()
            crc = 0
            if array.dtype.kind in "OSUT":
                data, crc = _encode_strings(byte_strings(array))
                file.write(data)
            else:
                # In pieces, since a transposed view would otherwise be copied whole.
                items = _CHUNK // array.itemsize
                for piece in np.nditer(
                    array, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=items
                ):
                    chunk = np.asarray(piece).tobytes()
                    crc = google_crc32c.extend(crc, chunk)
                    file.write(chunk)
            table[_raw(key)] = messages.BundleEntryProto(
                dtype=encode_dtype(array.dtype),
                shape=encode_shape(array.shape),
                offset=offset,
                size=file.tell() - offset,
                crc32c=mask_crc(crc),
            ).SerializeToString()
    Path(f"{prefix}.index").write_bytes(write_table(table))


@contextmanager
def _blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise InvalidModel(f"{subject} cannot be read: the file {error.filename} is missing") from None
    except (InvalidModel, DecodeError, OSError) as error:
        raise InvalidModel(f"{subject} cannot be read: {error}") from None


def _regular(path: Path) -> Path:
    """`path`, unless it is a pipe or a device, from which a read might never end."""
    if path.exists() and not path.is_file():
        raise InvalidModel(f"{path.name} is not a regular file")
    return path


def _refuse_pointer(data: bytes) -> None:
    if data.startswith(LFS_POINTER):
        raise InvalidModel("its file is a Git LFS pointer; run `git lfs pull` to fetch the data")


def _raw(key: str) -> bytes:
    return key.encode(errors="surrogateescape")


def _shard_path(prefix: Path, shard: int, shards: int) -> Path:
    return Path(f"{prefix}.data-{shard:05d}-of-{shards:05d}")


# Strings are stored as their lengths, a checksum of those, then their bytes. Both that checksum and the
# tensor's take the lengths as 32-bit numbers, not as the varints that are stored.


def _decode_strings(data: bytes, shape: tuple[int, ...]) -> tuple[np.ndarray, int]:
    lengths, start = read_varints(data, 0, math.prod(shape))
    array = split_strings(data, start + 4, lengths, shape)
    return array, google_crc32c.extend(_lengths_crc(lengths), data[start:])


def _encode_strings(strings: list[bytes]) -> tuple[bytes, int]:
    lengths = [len(string) for string in strings]
    crc = _lengths_crc(lengths)
    rest = struct.pack("<I", mask_crc(crc)) + b"".join(strings)
    return encode_varints(*lengths) + rest, google_crc32c.extend(crc, rest)


def _lengths_crc(lengths: list[int]) -> int:
    return google_crc32c.value(np.array(lengths, np.uint64).astype("<u4").tobytes())


def _slice_key(key: bytes, extents: list[tuple[int, int]]) -> bytes:
    """The key of one slice, in TensorFlow's "ordered code": a name, a rank, then each axis's start and length."""
    name = b"".join({0x00: b"\x00\xff", 0xFF: b"\xff\x00"}.get(byte, bytes([byte])) for byte in key)
    rank = len(extents).to_bytes((len(extents).bit_length() + 7) // 8)
    numbers = b"".join(_ordered_signed(number) for extent in extents for number in extent)
    return _SLICE_PREFIX + name + b"\x00\x01" + bytes([len(rank)]) + rank + numbers


def _ordered_signed(number: int) -> bytes:
    """Two's complement in n bytes, with the top n bits flipped to tell the length."""
    size = (~number if number < 0 else number).bit_length() // 7 + 1
    header = ((1 << size) - 1) << (7 * size)
    return (number % (1 << 8 * size) ^ header).to_bytes(size)
