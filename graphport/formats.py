"""The file formats, and how a path tells which one it is."""

from __future__ import annotations

from pathlib import Path

from graphport.errors import InvalidInput, InvalidModel

READABLE = ("onnx", "graphdef", "savedmodel", "checkpoint", "gport")
WRITABLE = ("onnx", "graphdef", "savedmodel", "gport")
TENSORFLOW = ("graphdef", "savedmodel", "checkpoint")

LFS_POINTER = b"version https://git-lfs"

_SUFFIXES = {
    ".onnx": "onnx",
    ".onnxtxt": "onnx",
    ".pb": "graphdef",
    ".pbtxt": "graphdef",
    ".meta": "checkpoint",
    ".gport": "gport",
}
SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")

_KERAS = """python -c "import keras; keras.saving.load_model('MODEL').export('exported')" """
_TORCH = "torch.onnx.export(model, example_inputs, 'model.onnx')"
_EXPORT_LINES = {
    ".h5": f"a Keras file. Export a SavedModel first: {_KERAS}",
    ".hdf5": f"a Keras file. Export a SavedModel first: {_KERAS}",
    ".keras": f"a Keras file. Export a SavedModel first: {_KERAS}",
    ".pt": f"a PyTorch file, which is a pickle. Load it in PyTorch and export it first: {_TORCH}",
    ".pth": f"a PyTorch file, which is a pickle. Load it in PyTorch and export it first: {_TORCH}",
    ".safetensors": f"weights without a graph. Load them into their model and export that: {_TORCH}",
    ".tflite": "a TensorFlow Lite file. Give the SavedModel that it came from, or export it first: "
    "python -m tf2onnx.convert --tflite MODEL --output model.onnx",
}


def to_read(path: Path, format: str | None = None) -> str:
    if format is not None:
        return _checked(format, READABLE, "read")
    if path.is_dir() or path.name.lower() in SAVED_MODEL_FILES:
        return "savedmodel"
    suffix = path.suffix.lower()
    if suffix in _EXPORT_LINES:
        raise InvalidModel(f"This is {_EXPORT_LINES[suffix].strip()}")
    if suffix not in _SUFFIXES:
        raise InvalidModel(f"The name does not tell the format ({', '.join(_SUFFIXES)} do); give it with --from")
    return _SUFFIXES[suffix]


def to_write(path: Path, format: str | None = None) -> str:
    if format is None and path.name.lower() in SAVED_MODEL_FILES:
        return "savedmodel"
    if format is None and any((path / name).is_file() for name in SAVED_MODEL_FILES):
        return "savedmodel"
    format = format or _SUFFIXES.get(path.suffix.lower())
    if format is None:
        raise InvalidInput(
            f"The name {path.name!r} does not tell the format; give one of {', '.join(WRITABLE)} with --to"
        )
    return writable(format)


def writable(format: str) -> str:
    return _checked(format, WRITABLE, "write")


def refuse_impostor(path: Path) -> None:
    """Name the commonest things that are found where a model should be."""
    try:
        with path.open("rb") as file:
            head = file.read(256)
    except OSError as error:
        raise InvalidModel(f"Cannot read the file: {error.strerror}") from None
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        raise InvalidModel("The file is empty")
    if text.startswith(LFS_POINTER):
        raise InvalidModel("This is a Git LFS pointer, not the model; fetch the model with `git lfs pull`")
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        raise InvalidModel("This is a web page (HTML), not a model; download the raw file instead")
    if head.startswith(b"\x89HDF"):
        raise InvalidModel(f"This is {_EXPORT_LINES['.h5'].strip()}")
    if head[4:8] == b"TFL3":
        raise InvalidModel(f"This is {_EXPORT_LINES['.tflite']}")
    if head.startswith((b"PK\x03\x04", b"\x1f\x8b")):
        raise InvalidModel(
            "This is a compressed archive, not a model; unpack it, or export it if Keras or PyTorch wrote it"
        )


def _checked(format: str, choices: tuple[str, ...], verb: str) -> str:
    if format not in choices:
        raise InvalidInput(f"graphport cannot {verb} the format {format!r}, only {', '.join(choices)}")
    return format
