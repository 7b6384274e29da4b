"""`tf.Example` and `tf.SequenceExample` records: which features a model reads, and how they become arrays."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

import numpy as np
from google.protobuf.message import DecodeError

from graphport.errors import InvalidInput, InvalidModel
from graphport.ir import Array, Graph, Port, Tensor, native_op, opaque
from graphport.schemas.tensorflow import messages
from graphport.schemas.tensorflow.messages import Message

Item = int | float | bytes

_METADATA = "graphport.records"
_MOST_TRIMMED = 1 << 20  # zeros at the end of a record
_MOST_VALUES = 1 << 28  # of one feature in one record
_LISTS = {"float32": "float_list", "int64": "int64_list", "string": "bytes_list"}


@dataclass(frozen=True)
class Feature:
    key: str
    kind: str  # "float32", "int64" or "string"
    shape: tuple[int, ...] | None = None  # None for a variable length. A first size of -1 is padded to the longest.
    default: tuple[Item, ...] | None = None  # for a record that lacks it; or the one value to pad with
    is_sequence: bool = False  # whether it is one of a SequenceExample's feature lists

    def __post_init__(self) -> None:
        size = math.prod(max(size, 1) for size in self.shape or ())
        if self.kind not in _LISTS or size > _MOST_VALUES:
            raise InvalidModel(f"the feature {self.key!r} cannot be {self.kind}{list(self.shape or ())}")

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(object if self.kind == "string" else self.kind)

    @property
    def is_optional(self) -> bool:
        """Whether its default can stand for it in every record."""
        return self.default is not None and self.shape is not None and -1 not in self.shape and not self.is_sequence

    def ports(self, batch: tuple[int | str | None, ...]) -> list[Port]:
        """The arrays that it becomes. `batch` is the records' shape: of a vector, or of a scalar."""
        int64 = np.dtype(np.int64)
        steps = [None] if self.is_sequence else []
        lengths = [Port(f"{self.key}_length", int64, batch)] if self.is_sequence else []
        if self.shape is not None:
            sizes = [None if size < 0 else size for size in self.shape]
            return [Port(self.key, self.dtype, (*batch, *steps, *sizes)), *lengths]
        rank = len(batch) + len(steps) + 1
        count = f"{self.key}_count"
        return [
            Port(f"{self.key}_indices", int64, (count, rank)),
            Port(f"{self.key}_values", self.dtype, (count,)),
            Port(f"{self.key}_dense_shape", int64, (rank,)),
            *lengths,
        ]


def encode_features(features: Sequence[Feature]) -> str:
    return json.dumps([asdict(feature) for feature in features], default=lambda text: text.decode("latin-1"))


def decode_features(text: str) -> list[Feature]:
    features = []
    for fields in json.loads(text):
        if fields["shape"] is not None:
            fields["shape"] = tuple(fields["shape"])
        if fields["default"] is not None:
            items = fields["default"]
            fields["default"] = tuple(item.encode("latin-1") if isinstance(item, str) else item for item in items)
        features.append(Feature(**fields))
    return features


@dataclass(frozen=True)
class RecordInput:
    """An input of records that a graph no longer has, since their features are its inputs now."""

    name: str
    is_scalar: bool
    features: Sequence[Feature]

    @property
    def port(self) -> Port:
        return Port(self.name, np.dtype(object), () if self.is_scalar else (None,))

    def features_for(self, graph: Graph, records: Array) -> dict[str, Array]:
        """Only those that the graph still takes: it may have been cut since."""
        inputs = {value.name for value in graph.model.graph.inputs}
        return {name: array for name, array in self.parse(records).items() if name in inputs}

    def parse(self, records: Array) -> dict[str, Array]:
        """The features' arrays, by the names of the inputs that take them."""
        if self.is_scalar and records.size != 1:
            raise InvalidInput(f"The input {self.name!r} takes one record, not {records.size}")
        return parse(records.reshape(() if self.is_scalar else -1), self.features)


def note_record_inputs(graph: Graph, inputs: Sequence[RecordInput]) -> None:
    """In the model's metadata, so that ONNX files keep it."""
    rows = [[each.name, each.is_scalar, encode_features(each.features)] for each in inputs]
    graph.model.metadata_props[_METADATA] = json.dumps(rows)


def record_inputs(graph: Graph) -> dict[str, RecordInput]:
    try:
        rows = json.loads(graph.model.metadata_props.get(_METADATA, "[]"))
        return {name: RecordInput(name, is_scalar, decode_features(text)) for name, is_scalar, text in rows}
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InvalidModel(f"The metadata {_METADATA!r} is damaged") from None


def _parse_all(records: Array, *, features: str) -> list[Array]:
    return list(parse(records, decode_features(features)).values())


@native_op(_parse_all)
def parse_examples(records: Tensor, *, features: str) -> list[Tensor]:
    """The arrays of each feature in turn, from a vector of serialized records or from one."""
    ports = [port for feature in decode_features(features) for port in feature.ports(records.shape)]
    return [opaque(np.dtype(port.dtype), _without_counts(port, records)) for port in ports]


def _without_counts(port: Port, records: Tensor) -> list[int | str | None]:
    """Equal names promise equal sizes, and another node may parse the same key from other records."""
    return [dim if isinstance(dim, int) or dim in records.shape else None for dim in port.shape or ()]


def parse(records: Array, features: Sequence[Feature]) -> dict[str, Array]:
    """As TensorFlow's parsing ops. The records are bytes."""
    examples = [_example(record, number, records.dtype.kind == "S") for number, record in enumerate(records.flat)]
    arrays: dict[str, Array] = {}
    for feature in features:
        columns = _columns(feature, examples)
        if records.ndim == 0:
            columns = _unbatched(feature, columns)
        names = [port.name for port in feature.ports(records.shape)]
        arrays.update(zip(names, columns, strict=True))
    return arrays


def _example(record: bytes, number: int, was_trimmed: bool) -> Message:
    """On the wire, an Example is a SequenceExample without feature lists."""
    try:
        return messages.SequenceExample.FromString(_untrimmed(record) if was_trimmed else record)
    except DecodeError:
        raise InvalidInput(f"Record {number} is not a serialized tf.Example") from None


def _untrimmed(record: bytes) -> bytes:
    """NumPy's fixed-width strings lose their trailing zeros, but each field begins with its length."""
    end = 0
    while end < len(record):
        length = 0
        end += 1  # the field's tag
        for shift, byte in zip(range(0, 35, 7), record[end : end + 5]):
            length |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        end += max(1, math.ceil(length.bit_length() / 7)) + length
    return bytes(record).ljust(min(end, len(record) + _MOST_TRIMMED), b"\0")


def _columns(feature: Feature, examples: Sequence[Message]) -> list[Array]:
    if not feature.is_sequence:
        rows = [_items(feature, example.context.feature.get(feature.key), n) for n, example in enumerate(examples)]
        if feature.shape is None:
            return _sparse(feature, {(n,): row or () for n, row in enumerate(rows)}, [len(rows)])
        return [_dense(feature, rows)]
    sequences = [list(_steps(feature, example, n)) for n, example in enumerate(examples)]
    lengths = np.array([len(steps) for steps in sequences], np.int64)
    outer = [len(sequences), int(lengths.max(initial=0))]
    cells: dict[tuple[int, ...], Sequence[Item]] = {}
    for number, steps in enumerate(sequences):
        cells |= {(number, step): row for step, row in enumerate(steps)}
    if feature.shape is None:
        return [*_sparse(feature, cells, outer), lengths]
    padded = np.full([*outer, *feature.shape], b"" if feature.kind == "string" else 0, feature.dtype)
    for (number, step), row in cells.items():
        padded[number, step, ...] = _shaped(feature, row, number)
    return [padded, lengths]


def _items(feature: Feature, stored: Message, number: int) -> Sequence[Item] | None:
    """None if the record lacks the feature."""
    found = None if stored is None else stored.WhichOneof("kind")
    if found is None:
        return None
    if found != _LISTS[feature.kind]:
        raise InvalidInput(f"In record {number}, {feature.key!r} has the kind {found}, not {_LISTS[feature.kind]}")
    return list(getattr(stored, found).value)


def _steps(feature: Feature, example: Message, number: int) -> Iterator[Sequence[Item]]:
    stored = example.feature_lists.feature_list.get(feature.key)
    if stored is None and feature.shape is not None and feature.default is None:
        raise InvalidInput(f"Record {number} lacks the feature list {feature.key!r}")
    for step in () if stored is None else stored.feature:
        yield _items(feature, step, number) or ()


def _dense(feature: Feature, rows: Sequence[Sequence[Item] | None]) -> Array:
    assert feature.shape is not None
    if -1 in feature.shape:
        blocks = [_shaped(feature, row or (), number) for number, row in enumerate(rows)]
        longest = max(map(len, blocks), default=0)
        padded = np.empty([len(rows), longest, *feature.shape[1:]], feature.dtype)
        padded[...] = np.array(feature.default, feature.dtype)
        for number, block in enumerate(blocks):
            padded[number, : len(block)] = block
        return padded
    dense = np.empty([len(rows), *feature.shape], feature.dtype)
    for number, row in enumerate(rows):
        items = feature.default if row is None else row
        if items is None:
            raise InvalidInput(f"Record {number} lacks the feature {feature.key!r}, which has no default")
        dense[number, ...] = _shaped(feature, items, number)
    return dense


def _shaped(feature: Feature, items: Sequence[Item], number: int) -> Array:
    assert feature.shape is not None
    try:
        return np.array(items, feature.dtype).reshape(feature.shape)
    except ValueError:
        wanted = list(feature.shape)
        raise InvalidInput(f"In record {number}, {feature.key!r} has {len(items)} values, not {wanted}") from None


def _sparse(feature: Feature, cells: dict[tuple[int, ...], Sequence[Item]], outer: Sequence[int]) -> list[Array]:
    indices: list[tuple[int, ...]] = []
    items: list[Item] = []
    for cell, row in cells.items():
        indices += [(*cell, column) for column in range(len(row))]
        items += row
    shape = np.array([*outer, max(map(len, cells.values()), default=0)], np.int64)
    return [np.array(indices, np.int64).reshape(-1, shape.size), np.array(items, feature.dtype), shape]


def _unbatched(feature: Feature, columns: list[Array]) -> list[Array]:
    if feature.shape is not None:
        return [column[0, ...] for column in columns]
    indices, items, shape, *lengths = columns
    return [indices[:, 1:].copy(), items, shape[1:], *(length[0, ...] for length in lengths)]
