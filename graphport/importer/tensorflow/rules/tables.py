"""Lookup tables. They are filled on import, as TensorFlow fills them on loading, and never change after that."""

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.driver import expect
from graphport.importer.tensorflow.driver import Importer
from graphport.importer.tensorflow.registry import Static, tf_rule
from graphport.importer.tensorflow.values import Failed, Resource, Store, Value, resolved
from graphport.importer.tensorflow.variables import Saved
from graphport.ir import Array, Tensor, constant
from graphport.maths.tables import Entries, lookup
from graphport.schemas.tensorflow.tensors import Shape

# In place of a column's index
_WHOLE_LINE = -2
_LINE_NUMBER = -1


class Table(Resource):
    def __init__(
        self, store: Store, name: str, key_dtype: np.dtype, value_dtype: np.dtype, reserved: list[int | bytes]
    ) -> None:
        """`reserved` has the keys that mark a dense table's empty and deleted buckets."""
        super().__init__(store, name)
        self.key_dtype = key_dtype
        self.value_dtype = value_dtype
        self.reserved = reserved

    def get(self) -> Entries:
        return expect(super().get(), Entries)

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
    key_dtype: np.dtype,
    value_dtype: np.dtype,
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
            row = [size or 0 for size in value_shape or ()]
            contents = Entries(np.empty(0, key_dtype), np.empty((0, *row), value_dtype))
        importer.store.contents.maps[-1][made] = contents
        return made

    return importer.once((Table, shared_name or name), make)


@tf_rule("InitializeTable", "InitializeTableV2", "LookupTableImport", "LookupTableImportV2")
@tf_rule("LookupTableInsert", "LookupTableInsertV2")
def fill(table: Table, given_keys: Value, given_values: Value, *, op_name: str, importer: Importer) -> None:
    keys = _contents(given_keys)
    values = _contents(given_values)
    if table.reserved and keys.ndim == 2:  # a dense table saves its buckets, with scalars as columns
        keys = keys[:, 0]
        values = values.reshape(len(keys), *table.get().values.shape[1:])
    table.fill(keys, values, importer, keep="Insert" in op_name)


def _contents(value: Value) -> Array:
    array = value.array() if isinstance(value, Saved) else expect(resolved(value), Tensor).known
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

    def column(index: int, dtype: np.dtype) -> Array:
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
def find(table: Table, keys: Tensor, default: Tensor) -> Tensor:
    return lookup(table.get(), keys, default, table.name)
