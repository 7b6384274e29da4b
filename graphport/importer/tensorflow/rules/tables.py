"""Lookup tables. They are filled on import, as TensorFlow fills them on loading, and never change after that."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.tensorflow.driver import Importer
from graphport.importer.tensorflow.registry import Static, tf_rule
from graphport.importer.tensorflow.values import Failed, Resource, Store, Value, resolved
from graphport.importer.tensorflow.variables import Saved, add_weight
from graphport.ir import Array, Tensor, attributes, constant, op, where
from graphport.ir.builder import placeholder
from graphport.ir.tensor import builder_of
from graphport.schemas.tensorflow.tensors import Shape

Dtype = np.dtype[Any]

_ML_DOMAIN = "ai.onnx.ml"
# In place of a column's index
_WHOLE_LINE = -2
_LINE_NUMBER = -1


@dataclass(frozen=True)
class Entries:
    keys: Array
    values: Array  # one row for each key


class Table(Resource):
    def __init__(self, store: Store, name: str, key_dtype: Dtype, value_dtype: Dtype, reserved: list[Any]) -> None:
        """`reserved` has the keys that mark a dense table's empty and deleted buckets."""
        super().__init__(store, name)
        self.key_dtype = key_dtype
        self.value_dtype = value_dtype
        self.reserved = reserved

    def fill(self, keys: Array, values: Array, importer: Importer, keep: bool = False) -> None:
        if importer.is_loaded and not isinstance(self.store.contents[self], Failed):
            raise Unsupported(f"it changes the table {self.name!r} each time the model runs")
        row = values.shape[keys.ndim :]
        pairs = list(zip(keys.ravel().tolist(), values.reshape(keys.size, *row)))
        if keep:
            pairs = [*zip(self.get().keys.tolist(), self.get().values), *pairs]
        kept = {key: value for key, value in pairs if key not in self.reserved}
        rows = np.array(list(kept.values()), values.dtype).reshape(len(kept), *row)
        self.set(Entries(np.array(list(kept), keys.dtype), rows))


@tf_rule("HashTable", "HashTableV2", "MutableHashTable", "MutableHashTableV2")
@tf_rule("MutableHashTableOfTensors", "MutableHashTableOfTensorsV2", "MutableDenseHashTable", "MutableDenseHashTableV2")
def table(
    *reserved: Static[Array],
    key_dtype: Dtype,
    value_dtype: Dtype,
    shared_name: str,
    value_shape: Shape = (),
    op_name: str,
    importer: Importer,
) -> Table:
    name = importer.node.name
    if any(key.ndim for key in reserved):
        raise Unsupported("the table's keys are vectors")

    def make() -> Table:
        made = Table(importer.store, name, key_dtype, value_dtype, [key.item() for key in reserved])
        contents: Value = Failed(
            Unsupported(f"the table {name!r} is never filled: its initializer is not in the model")
        )
        if op_name.startswith("Mutable"):
            contents = Entries(np.empty(0, key_dtype), np.empty((0, *(n or 0 for n in value_shape or ())), value_dtype))
        importer.store.contents.maps[-1][made] = contents
        return made

    return importer.once((Table, shared_name or name), make)


@tf_rule("InitializeTable", "InitializeTableV2", "LookupTableImport", "LookupTableImportV2")
@tf_rule("LookupTableInsert", "LookupTableInsertV2")
def fill(table: Table, keys: Value, values: Value, *, op_name: str, importer: Importer) -> None:
    keys = _contents(keys)
    values = _contents(values)
    if table.reserved and keys.ndim == 2:  # a dense table saves its buckets, with scalars as columns
        keys, values = keys[:, 0], values.reshape(len(keys), *table.get().values.shape[1:])
    table.fill(keys, values, importer, keep="Insert" in op_name)


def _contents(value: Value) -> Array:
    array = value.array() if isinstance(value, Saved) else resolved(value).known
    if array is None:
        raise Unsupported("it fills a table with entries that are computed as the model runs")
    return array


@tf_rule("InitializeTableFromTextFile", "InitializeTableFromTextFileV2")
def fill_from_file(
    table: Table,
    filename: Static[str],
    *,
    key_index: int,
    value_index: int,
    vocab_size: int,
    delimiter: str,
    offset: int,
    importer: Importer,
) -> None:
    lines = importer.source.asset(filename).read_bytes().replace(b"\r", b"").split(b"\n")
    lines = lines if lines[-1] else lines[:-1]
    if len(lines) < vocab_size:
        raise InvalidModel(f"the asset {filename!r} has {len(lines)} lines, but the table needs {vocab_size}")
    lines = lines if vocab_size < 0 else lines[:vocab_size]
    if b"" in lines:
        raise InvalidModel(f"line {lines.index(b'') + 1} of the asset {filename!r} is empty")

    def column(index: int, dtype: Dtype) -> Array:
        if index == _LINE_NUMBER:
            return (np.arange(len(lines)) + offset).astype(dtype)
        fields = lines if index == _WHOLE_LINE else [line.split(delimiter.encode())[index] for line in lines]
        if dtype.kind == "O":
            return np.array(fields, dtype)
        return np.array([float(field) if dtype.kind == "f" else int(field) + offset for field in fields], dtype)

    table.fill(column(key_index, table.key_dtype), column(value_index, table.value_dtype), importer)


@tf_rule("LookupTableSize", "LookupTableSizeV2")
def size(table: Table) -> Tensor:
    return constant(len(table.get().keys), np.int64)


@tf_rule("LookupTableExport", "LookupTableExportV2")
def export(table: Table) -> tuple[Tensor, Tensor]:
    """In the order of filling. TensorFlow's own order is unspecified."""
    if table.reserved:
        raise Unsupported("a dense table exports its hash buckets, which graphport does not keep")
    return constant(table.get().keys), constant(table.get().values)


@tf_rule("LookupTableFind", "LookupTableFindV2")
def find(table: Table, keys: Tensor, default: Tensor, *, importer: Importer) -> Tensor:
    entries: Entries = table.get()
    row = entries.values.shape[1:]
    fallback = default.known
    if not len(entries.keys):
        return default.expand(keys.dims(), row)
    if entries.values.dtype.kind == "i" and not row and fallback is not None and fallback.ndim == 0:
        return _encode(keys, entries.keys, entries.values, int(fallback)).astype(table.value_dtype)
    count = len(entries.keys)
    numbers = _encode(keys, entries.keys, np.arange(count), count)
    if fallback is not None and fallback.shape == row:
        return _rows(table, np.concatenate([entries.values, fallback[None]]), importer)[numbers]
    missing = numbers.eq(count).unsqueeze(range(-len(row), 0))
    return where(missing, default, _rows(table, entries.values, importer)[op.Min(numbers, count - 1)])


def _rows(table: Table, values: Array, importer: Importer) -> Tensor:
    return constant(values) if values.dtype.kind == "O" else add_weight(importer, table.name, values, trainable=False)


def _encode(x: Tensor, keys: Array, numbers: Array, default: int) -> Tensor:
    """The int64 that each element of `x` is paired with."""
    if keys.dtype.kind not in "Oi":
        raise Unsupported(f"the table's keys are {keys.dtype}")
    x, kind = (x, "strings") if keys.dtype.kind == "O" else (x.astype(np.int64), "int64s")
    given: dict[str, Any] = {"values_int64s": numbers.tolist(), "default_int64": default}
    builder = builder_of([x])
    builder.model.opset_imports.setdefault(_ML_DOMAIN, 2)
    try:
        given[f"keys_{kind}"] = [key.decode() if isinstance(key, bytes) else key for key in keys.tolist()]
    except UnicodeDecodeError:  # only the newer form of the op holds arbitrary bytes
        given["keys_tensor"] = keys
        builder.model.opset_imports[_ML_DOMAIN] = 4
    encoded = {name: attributes.encode(name, value) for name, value in given.items()}
    result = placeholder("", np.int64, x.known_shape)
    builder.add(_ML_DOMAIN, "LabelEncoder", [x.value], encoded, [result])
    return Tensor(result, builder)
