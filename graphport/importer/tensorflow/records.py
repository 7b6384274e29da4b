"""Where a model parses `tf.Example` records that it is fed, their features become its inputs instead."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from graphport.errors import abridged
from graphport.ir import Dim, Graph, GraphBuilder, Port, Tensor, dims, full, values, where
from graphport.ir.builder import give_default
from graphport.ir.prune import prune
from graphport.ir.rules import op_set
from graphport.maths.rows import positions
from graphport.schemas.examples import Feature, RecordInput, note_record_inputs, record_inputs

Columns = list[Tensor]  # the tensors of one feature, in the order of its ports

_LISTED = 12
_RESHAPES = op_set("Flatten Identity Reshape Squeeze Unsqueeze")


@dataclass
class _Records:
    """One input of records."""

    fed: Tensor
    batch: tuple[Dim, ...]  # the shape that it is parsed in: of a vector, or of a scalar
    inputs: dict[Feature, Columns] = field(default_factory=dict)


class FeatureInputs:
    def __init__(self, builder: GraphBuilder) -> None:
        self._builder = builder
        self._records: dict[ir.Value, _Records] = {}

    def columns(self, serialized: Tensor, features: Sequence[Feature]) -> list[Columns] | None:
        """The features of these records, as new inputs; None if they are neither an input nor one of its rows."""
        source = _before_reshapes(serialized)
        batch = serialized.shape
        row = None
        picker = source.value.producer()
        if picker is not None and picker.op_type == "Gather" and not batch:  # as in map_fn
            table, row = (Tensor(value) for value in picker.inputs if value is not None)
            if table.known_shape is None or table.rank != 1 or row.known_shape != () or any(map(_is_padded, features)):
                return None
            source = _before_reshapes(table)
            batch = table.shape
        if source.value not in self._builder.model.graph.inputs or source.value.is_initializer():
            return None
        records = self._records.setdefault(source.value, _Records(source, batch))
        if len(records.batch) != len(batch) or not self._are_names_free(records, features):
            return None
        found = [self._batched(records, feature) for feature in features]
        return found if row is None else [_one_record(*pair, row) for pair in zip(features, found)]

    def finish(self) -> bool:
        """Take the records out of the built graph's inputs. False if something else reads their contents."""
        main = self._builder.model.graph
        replaced = [records for records in self._records.values() if records.inputs]
        if any(_is_read(records.fed.value) for records in replaced):
            return False
        for records in replaced:
            with self._builder.within(main):
                self._builder.seek(next(iter(main), None))
                blank = self._builder.place(_blank(records).value)
            records.fed.value.replace_all_uses_with(blank)
            if records.fed.value in main.inputs:
                main.inputs.remove(records.fed.value)
        if replaced:
            prune(main)
            noted = [RecordInput(str(each.fed.name), not each.batch, list(each.inputs)) for each in replaced]
            note_record_inputs(self._builder.graph, noted)
        return True

    def _are_names_free(self, records: _Records, features: Sequence[Feature]) -> bool:
        new = [feature for feature in dict.fromkeys(features) if feature not in records.inputs]
        names = [port.name for feature in new for port in feature.ports(records.batch)]
        names += [str(value.name) for value in self._builder.model.graph.inputs]
        return len(set(names)) == len(names)

    def _batched(self, records: _Records, feature: Feature) -> Columns:
        if feature not in records.inputs:
            records.inputs[feature] = [self._input(feature, port, records) for port in feature.ports(records.batch)]
        if not feature.is_optional or not records.batch:
            return records.inputs[feature]
        (given,) = records.inputs[feature]
        shape = (*records.batch, *given.shape[1:])
        return [given.expand(records.fed.size(), given.dims(1)).assume(shape)]

    def _input(self, feature: Feature, port: Port, records: _Records) -> Tensor:
        assert port.dtype is not None and port.shape is not None
        if not feature.is_optional:
            return self._builder.input(port.name, port.dtype, port.shape)
        # The default is one row, which stands for as many as there are records.
        rank = len(records.batch)
        given = self._builder.input(port.name, port.dtype, [None] * rank + list(port.shape[rank:]))
        give_default(given, np.array(feature.default, feature.dtype).reshape((1,) * rank + (feature.shape or ())))
        given.value.metadata_props[values.IN_SIGNATURE] = "true"
        return given


def _is_padded(feature: Feature) -> bool:
    """Whether a record's share of a batch's array is more than the record itself would give."""
    return feature.is_sequence or -1 in (feature.shape or ())


def _before_reshapes(x: Tensor) -> Tensor:
    node = x.value.producer()
    while node is not None and node.op_type in _RESHAPES and node.inputs[0] is not None:
        x = Tensor(node.inputs[0])
        node = x.value.producer()
    return x


def _one_record(feature: Feature, columns: Columns, row: Tensor) -> Columns:
    if feature.shape is not None:
        return [columns[0][row]]
    indices, items, _ = columns
    own = positions(indices[:, 0].eq(row.astype(np.int64)))
    return [indices[own][:, 1:], items[own], own.dims()]


def _is_read(value: ir.Value) -> bool:
    """Whether more than its shape matters."""
    if value.is_graph_output():
        return True
    for node in value.consumers():
        is_moved = node.op_type in _RESHAPES or node.op_type == "Gather"
        if node.op_type not in ("Shape", "Size") and (not is_moved or _is_read(node.outputs[0])):
            return True
    return False


def _blank(records: _Records) -> Tensor:
    """Empty strings in the records' shape, for what the model computes from that."""
    shape = records.fed.known_shape
    if shape is not None and dims.is_static(shape):
        return full(shape, b"", object)
    blank = full(_count(records) if records.batch else (), b"", object)
    if shape is not None and len(shape) != len(records.batch):
        blank = blank.reshape([dim if isinstance(dim, int) else -1 for dim in shape])
    return blank.assume(shape)


def _count(records: _Records) -> Tensor:
    """The number of records, as their features show it."""
    for feature, columns in records.inputs.items():
        if feature.shape is None:
            return columns[2][0]
        if not feature.is_optional:
            return columns[0].dim(0)
    counts = [columns[0].dim(0) for columns in records.inputs.values()]
    return functools.reduce(lambda a, b: where(a.eq(1), b, a), counts)


def announce_features(graph: Graph) -> None:
    for records in record_inputs(graph).values():
        keys = [f"{feature.key} (optional)" if feature.is_optional else feature.key for feature in records.features]
        listed = abridged(keys, _LISTED)
        message = "The input %s took serialized tf.Example records. Their features are the inputs now: %s"
        logging.getLogger("graphport").warning(message, records.name, listed)
