"""The weights of a TensorFlow.js model. Each group's shards join into one stream, which holds its arrays in order."""

from __future__ import annotations

import math

import numpy as np

from graphport.errors import InvalidModel
from graphport.importer.folder import Folder
from graphport.importer.keras.values import Config, expect
from graphport.ir import Array

_DTYPES = {"float32": "<f4", "int32": "<i4", "bool": "?", "complex64": "<c8", "uint8": "u1", "uint16": "<u2"}
_QUANTIZED_DTYPES = {"uint8": "u1", "uint16": "<u2", "float16": "<f2"}
_MOST_AXES = 32


def read_weights(manifest: object, folder: Folder) -> dict[str, Array]:
    weights: dict[str, Array] = {}
    used: set[str] = set()
    for group in expect(manifest, list, "The weightsManifest"):
        group = expect(group, dict, "A group of the weightsManifest")
        paths = [expect(path, str, "A shard's path") for path in expect(group.get("paths"), list, "A group's paths")]
        for path in paths:
            if folder.identify(path) in used:
                raise InvalidModel(f"The weightsManifest lists the shard {path} twice")
            used.add(folder.identify(path))
        stream = _Stream([folder.contents(path) for path in paths], ", ".join(paths[:3]))
        for entry in expect(group.get("weights"), list, "A group's weights"):
            name = expect(expect(entry, dict, "A weight").get("name"), str, "A weight's name")
            if name in weights:
                raise InvalidModel(f"The weightsManifest lists the weight {name!r} twice")
            weights[name] = _read_array(entry, stream)
        stream.require_end()
    return weights


class _Stream:
    def __init__(self, shards: list[Array], name: str) -> None:
        self._bytes = shards[0] if len(shards) == 1 else np.concatenate([np.empty(0, np.uint8), *shards])
        self._name = name
        self._position = 0

    def take(self, count: int, dtype: str) -> Array:
        end = self._position + count * np.dtype(dtype).itemsize
        if end > self._bytes.size:
            raise InvalidModel(f"The shards ({self._name}) are truncated: they end before their weights do")
        taken = self._bytes[self._position : end].view(dtype)
        self._position = end
        return np.require(taken, requirements="A")

    def require_end(self) -> None:
        if self._position < self._bytes.size:
            raise InvalidModel(
                f"The shards ({self._name}) hold {self._bytes.size:,} bytes, but their weights take "
                f"{self._position:,}; they may belong to another model"
            )


def _read_array(entry: Config, stream: _Stream) -> Array:
    name = entry["name"]
    shape = expect(entry.get("shape"), list, f"The shape of {name!r}")
    is_valid = len(shape) <= _MOST_AXES and all(type(size) is int and size >= 0 for size in shape)
    if not is_valid or math.prod(filter(None, shape)) >= 1 << 40:
        raise InvalidModel(f"The weight {name!r} cannot have the shape {shape!r:.60}")
    count = math.prod(shape)
    dtype = str(entry.get("dtype"))
    if dtype == "string":
        strings = [stream.take(int(stream.take(1, "<u4")[0]), "u1").tobytes() for _ in range(count)]
        return np.array(strings, object).reshape(shape)
    if dtype not in _DTYPES:
        raise InvalidModel(f"The weight {name!r} has the unknown dtype {dtype!r:.60}")
    if entry.get("quantization") is None:
        return stream.take(count, _DTYPES[dtype]).reshape(shape)
    values = _dequantized(expect(entry["quantization"], dict, f"The quantization of {name!r}"), count, stream, name)
    if dtype == "int32":
        values = np.floor(values + 0.5)
    return values.astype(_DTYPES[dtype]).reshape(shape)


def _dequantized(quantization: Config, count: int, stream: _Stream, name: str) -> Array:
    stored_as = str(quantization.get("dtype"))
    if stored_as not in _QUANTIZED_DTYPES:
        raise InvalidModel(f"The weight {name!r} is quantized to the unknown dtype {stored_as!r:.60}")
    stored = stream.take(count, _QUANTIZED_DTYPES[stored_as])
    if stored_as == "float16":
        return stored
    scale = quantization.get("scale")
    lowest = quantization.get("min")
    if not isinstance(scale, int | float) or not isinstance(lowest, int | float):
        raise InvalidModel(f"The quantization of {name!r} lacks its scale or its min")
    return stored * float(scale) + lowest
