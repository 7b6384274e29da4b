"""Looking keys up in a fixed table, with the LabelEncoder of ONNX's ML domain."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphport.errors import Unsupported
from graphport.ir import Array, Tensor, attributes, constant, op, where
from graphport.ir.builder import frozen_weight, placeholder
from graphport.ir.tensor import builder_of

_ML_DOMAIN = "ai.onnx.ml"


@dataclass(frozen=True)
class Entries:
    keys: Array  # distinct integers, or bytes in an array of objects
    values: Array  # one row for each key


def lookup(entries: Entries, keys: Tensor, default: Tensor, name: str = "table") -> Tensor:
    """The value of each key, or the default. Where the values become a weight, it has this name."""
    count = len(entries.keys)
    row = entries.values.shape[1:]
    fallback = default.known
    if count == 0:
        return default.expand(keys.dims(), row)
    if entries.values.dtype.kind == "i" and not row and fallback is not None and fallback.ndim == 0:
        return encode_labels(keys, entries, int(fallback)).astype(entries.values.dtype)
    numbers = encode_labels(keys, Entries(entries.keys, np.arange(count)), count)
    if fallback is not None and fallback.shape == row:
        return _stored(np.concatenate([entries.values, fallback[None]]), name)[numbers]
    is_missing = numbers.eq(count).unsqueeze(range(-len(row), 0))
    return where(is_missing, default, _stored(entries.values, name)[op.Min(numbers, count - 1)])


def _stored(values: Array, name: str) -> Tensor:
    if values.dtype == object:
        return constant(values)
    return frozen_weight(name, values)


def encode_labels(x: Tensor, entries: Entries, default: int) -> Tensor:
    """The int64 that each element of `x` is paired with."""
    if entries.keys.dtype.kind not in "Oi":
        raise Unsupported(f"the table's keys are {entries.keys.dtype}")
    builder = builder_of([x])
    builder.model.opset_imports.setdefault(_ML_DOMAIN, 2)
    given: dict[str, object] = {"values_int64s": entries.values.tolist(), "default_int64": default}
    if entries.keys.dtype.kind == "i":
        x = x.astype(np.int64)
        given["keys_int64s"] = entries.keys.tolist()
    else:
        try:
            given["keys_strings"] = [key.decode() for key in entries.keys]
        except UnicodeDecodeError:  # only the newer form of the op holds arbitrary bytes
            given["keys_tensor"] = entries.keys
            builder.model.opset_imports[_ML_DOMAIN] = 4
    encoded = {name: attributes.encode(name, value) for name, value in given.items()}
    result = placeholder("", np.int64, x.known_shape)
    builder.add(_ML_DOMAIN, "LabelEncoder", [x.value], encoded, [result])
    return Tensor(result, builder)
