"""The file formats, one row each, and how a path tells which one it is."""

from __future__ import annotations

import importlib
import os
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from graphport.errors import InvalidInput, InvalidModel, Unsupported

LFS_POINTER = b"version https://git-lfs"
PICTURE_MAGICS = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8")
SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt", "saved_model.cpb")


@dataclass(frozen=True)
class Format:
    """Readers and writers are named rather than imported, so that only the ones in use are loaded."""

    name: str
    reader: str  # a module with `read` and `summarize`
    writer: str | None = None  # a module with `translate`
    suffixes: tuple[str, ...] = ()
    files: tuple[str, ...] = ()  # any of these marks a folder as a model
    entry: str | None = None  # marks a zip file as a model
    magic: tuple[int, bytes] | None = None  # an offset, and the bytes that lie there
    wraps: tuple[str, ...] = ()  # the formats that it is a container for, whose readers its own may import
    has_signatures: bool = False
    holds_metadata: bool = False

    def load_reader(self) -> ModuleType:
        return importlib.import_module(f"graphport.{self.reader}")

    def load_writer(self) -> ModuleType:
        return importlib.import_module(f"graphport.{self.writer}")


_ROWS = (
    Format("onnx", "importer.onnx", "exporter.onnx", suffixes=(".onnx", ".onnxtxt"), holds_metadata=True),
    Format("graphdef", "importer.tensorflow", "exporter.tensorflow", suffixes=(".pb", ".pbtxt")),
    Format("savedmodel", "importer.tensorflow", "exporter.tensorflow", files=SAVED_MODEL_FILES, has_signatures=True),
    Format("checkpoint", "importer.tensorflow", suffixes=(".meta",), has_signatures=True),
    Format(
        "tflite",
        "importer.tflite",
        "exporter.tflite",
        suffixes=(".tflite", ".lite"),
        magic=(4, b"TFL3"),
        wraps=("graphdef",),  # a Flex operator is a TensorFlow node
        has_signatures=True,
    ),
    Format("gport", "importer.onnx", "exporter.gport", suffixes=(".gport",), holds_metadata=True),
    # A TensorFlow.js folder may hold a metadata.json too, so its row comes first.
    Format("tfjs", "importer.tfjs", suffixes=(".json",), files=("model.json",), wraps=("keras", "graphdef")),
    Format(
        "keras",
        "importer.keras",
        suffixes=(".keras", ".h5", ".hdf5"),
        files=("metadata.json",),
        entry="metadata.json",
        magic=(0, b"\x89HDF"),
        wraps=("graphdef",),  # a TensorFlowOpLayer is a TensorFlow node
    ),
    Format("dl4j", "importer.dl4j", entry="configuration.json"),
    Format("samediff", "importer.samediff", suffixes=(".fb",)),
)
FORMATS = {row.name: row for row in _ROWS}
READABLE = tuple(FORMATS)
WRITABLE = tuple(row.name for row in _ROWS if row.writer)

_ZIP = b"PK\x03\x04"
_OTHER_ARCHIVES = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"7z\xbc\xaf", b"\x28\xb5\x2f\xfd", b"Rar!")
_TORCH = "torch.onnx.export(model, example_inputs, 'model.onnx')"
_PICKLE = f"a PyTorch file, which is a pickle. Load it in PyTorch and export it first: {_TORCH}"
_SAMEDIFF = "one of SameDiff's newer containers, which are not read. Load it in ND4J and call `asFlatFile` for a .fb"
_NOT_MODELS = {
    ".sdnb": _SAMEDIFF,
    ".sdz": _SAMEDIFF,
    ".pt": _PICKLE,
    ".pth": _PICKLE,
    ".safetensors": f"weights without a graph. Load them into their model and export that: {_TORCH}",
    ".npy": "a NumPy array, not a model",
    ".npz": "a file of NumPy arrays, not a model",
}


def to_read(path: Path, format: str | None = None) -> str:
    """The format of the model at `path`. What a file holds counts for more than its name."""
    if format is not None:
        _require(format, READABLE, "read")
    if path.is_dir():
        return format or _of_folder(path) or "savedmodel"  # which may also be a folder of numbered versions
    head = _head(path)
    _refuse_impostor(head)
    if format is None and path.suffix.lower() in _NOT_MODELS:
        raise InvalidModel(f"This is {_NOT_MODELS[path.suffix.lower()]}")
    found = _by_contents(path, head)
    if found is not None:
        return format or found
    found = format or _by_name(path)
    if found is None or FORMATS[found].entry is None:  # otherwise its reader says what is wrong with the zip
        _refuse_archive(head)
    if found is None:
        suffixes = ", ".join(suffix for row in _ROWS for suffix in row.suffixes)
        raise InvalidModel(f"The name does not tell the format ({suffixes} do); give it with --from")
    return found


def to_write(path: Path, format: str | None = None) -> str:
    format = format or _of_folder(path) or _by_name(path)
    if format is None:
        choices = ", ".join(WRITABLE)
        raise InvalidInput(f"The name {path.name!r} does not tell the format; give one of {choices} with --to")
    return writable(format)


def writable(format: str) -> str:
    _require(format, WRITABLE, "write")
    return format


def require_compression(format: str, mode: str | None) -> None:
    """Refuse a mode of `quantize` that would cost its error and save nothing."""
    if (format, mode) == ("tflite", "int4"):
        raise Unsupported("A TFLite file would hold these 4-bit blocks as float32; use --quantize dynamic")


def refuse_impostor(path: Path) -> None:
    """Name the commonest things that are found where one of a model's files should be."""
    _refuse_impostor(_head(path))


def _of_folder(path: Path) -> str | None:
    for row in _ROWS:
        if any(os.path.isfile(path / name) for name in row.files):  # noqa: PTH113  (this takes a name of any length)
            return row.name
    return None


def _by_name(path: Path) -> str | None:
    marked = [row.name for row in _ROWS if path.name.lower() in row.files]
    suffixed = [row.name for row in _ROWS if path.suffix.lower() in row.suffixes]
    return next(iter(marked + suffixed), None)


def _by_contents(path: Path, head: bytes) -> str | None:
    entries = _zip_entries(path) if head.startswith(_ZIP) else []
    for row in _ROWS:
        if row.entry in entries:
            return row.name
        if row.magic is not None:
            offset, magic = row.magic
            if head.startswith(magic, offset):
                return row.name
    return None


def _zip_entries(path: Path) -> list[str]:
    import zipfile

    try:
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    except (zipfile.BadZipFile, OSError, NotImplementedError, UnicodeError) as error:
        raise InvalidModel(f"This zip file is truncated or damaged: {error}") from None


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(512)
    except OSError as error:
        raise InvalidModel(f"Cannot read the file: {error.strerror}") from None


def _refuse_impostor(head: bytes) -> None:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        raise InvalidModel("The file is empty")
    if text.startswith(LFS_POINTER):
        raise InvalidModel("This is a Git LFS pointer, not the model; fetch the model with `git lfs pull`")
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        raise InvalidModel("This is a web page (HTML), not a model; download the raw file instead")
    if head.startswith(PICTURE_MAGICS):
        raise InvalidModel("This is a picture, not a model")


def _refuse_archive(head: bytes) -> None:
    is_tar = head.startswith(b"ustar", 257)
    if is_tar or head.startswith((_ZIP, *_OTHER_ARCHIVES)):
        raise InvalidModel("This is an archive, not a model; unpack it, or export the model if PyTorch wrote it")


def _require(format: str, choices: tuple[str, ...], verb: str) -> None:
    if format not in choices:
        raise InvalidInput(f"graphport cannot {verb} the format {format!r}, only {', '.join(choices)}")
