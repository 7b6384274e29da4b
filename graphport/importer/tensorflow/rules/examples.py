"""The ops that parse `tf.Example` and `tf.SequenceExample` records.

Each lists its features by kind, and gives its outputs by kind too: all sparse indices, then all sparse values, etc.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.tensorflow.driver import Importer
from graphport.importer.tensorflow.records import Columns
from graphport.importer.tensorflow.registry import Static, tf_rule
from graphport.importer.tensorflow.values import Value
from graphport.ir import Tensor, values, vector
from graphport.maths.axes import ranked
from graphport.maths.rows import Rows
from graphport.schemas.examples import Feature, encode_features, parse_examples
from graphport.schemas.tensorflow.tensors import Shape

Keys = Static[list[str]]
_Item = TypeVar("_Item")
Types = Sequence[np.dtype]


@tf_rule("ParseExampleV2", ignores=["num_sparse"])
def parse_example_v2(
    serialized: Tensor,
    names: Value,
    sparse_keys: Keys,
    dense_keys: Keys,
    ragged_keys: Keys,
    defaults: Sequence[Tensor],
    *,
    sparse_types: Types,
    dense_shapes: Sequence[Shape],
    ragged_value_types: Types = (),
    ragged_split_types: Types = (),
    importer: Importer,
) -> list[Value]:
    groups = [
        _variable(sparse_keys, sparse_types),
        _fixed(dense_keys, dense_shapes, defaults),
        _variable(ragged_keys, ragged_value_types),
    ]
    sparse, dense, ragged = _parse(importer, serialized, groups)
    return [_by_column(sparse), dense, _ragged(ragged, ragged_split_types)]


@tf_rule("ParseExample")
def parse_example(
    serialized: Tensor,
    names: Value,
    sparse_keys: Sequence[Static[str]],
    dense_keys: Sequence[Static[str]],
    defaults: Sequence[Tensor],
    *,
    sparse_types: Types,
    dense_shapes: Sequence[Shape],
    importer: Importer,
) -> list[Value]:
    groups = [_variable(sparse_keys, sparse_types), _fixed(dense_keys, dense_shapes, defaults)]
    sparse, dense = _parse(importer, ranked(serialized, 1), groups)
    return [_by_column(sparse), dense]


@tf_rule("ParseSingleExample")
def parse_single_example(
    serialized: Tensor,
    defaults: Sequence[Tensor],
    *,
    sparse_keys: Sequence[str],
    dense_keys: Sequence[str],
    sparse_types: Types,
    dense_shapes: Sequence[Shape],
    importer: Importer,
) -> list[Value]:
    groups = [_variable(sparse_keys, sparse_types), _fixed(dense_keys, dense_shapes, defaults)]
    sparse, dense = _parse(importer, ranked(serialized, 0), groups)
    return [_by_column(sparse), dense]


@tf_rule("ParseSequenceExampleV2")
def parse_sequence_example_v2(
    serialized: Tensor,
    debug_name: Value,
    context_sparse_keys: Keys,
    context_dense_keys: Keys,
    context_ragged_keys: Keys,
    sparse_keys: Keys,
    dense_keys: Keys,
    ragged_keys: Keys,
    may_be_missing: Static[list[bool]],
    defaults: Sequence[Tensor],
    *,
    importer: Importer,
    **attrs: Any,
) -> list[Value]:
    groups = [
        _variable(context_sparse_keys, attrs["context_sparse_types"]),
        _fixed(context_dense_keys, attrs["context_dense_shapes"], defaults),
        _variable(context_ragged_keys, attrs.get("context_ragged_value_types", ())),
        _sequences(_variable(sparse_keys, attrs["feature_list_sparse_types"])),
        _fixed_sequences(
            dense_keys, attrs["feature_list_dense_types"], attrs["feature_list_dense_shapes"], may_be_missing
        ),
        _sequences(_variable(ragged_keys, attrs.get("feature_list_ragged_value_types", ()))),
    ]
    context_sparse, context_dense, context_ragged, sparse, dense, ragged = _parse(importer, serialized, groups)
    return [
        _by_column(context_sparse),
        context_dense,
        _ragged(context_ragged, attrs.get("context_ragged_split_types", ())),
        _by_column(sparse)[:3],
        _by_column(dense),
        _ragged_sequences(ragged, attrs.get("feature_list_ragged_split_types", ())),
    ]


@tf_rule("ParseSequenceExample")
def parse_sequence_example(
    serialized: Tensor, debug_name: Value, defaults: Sequence[Tensor], *, importer: Importer, **attrs: Any
) -> list[Value]:
    return parse_single_sequence_example(
        ranked(serialized, 1),
        attrs["feature_list_dense_missing_assumed_empty"],
        attrs.pop("context_sparse_keys"),
        attrs.pop("context_dense_keys"),
        attrs["feature_list_sparse_keys"],
        attrs["feature_list_dense_keys"],
        defaults,
        debug_name,
        importer=importer,
        **attrs,
    )


@tf_rule("ParseSingleSequenceExample")
def parse_single_sequence_example(
    serialized: Tensor,
    missing_keys: Keys,
    context_sparse_keys: Sequence[Static[str]],
    context_dense_keys: Sequence[Static[str]],
    sparse_keys: Sequence[Static[str]],
    dense_keys: Sequence[Static[str]],
    defaults: Sequence[Tensor],
    debug_name: Value,
    *,
    importer: Importer,
    **attrs: Any,
) -> list[Value]:
    return parse_sequence_example_v2(
        ranked(serialized, 0) if serialized.known_shape is None else serialized,
        debug_name,
        list(context_sparse_keys),
        list(context_dense_keys),
        [],
        list(sparse_keys),
        list(dense_keys),
        [],
        [key in missing_keys for key in dense_keys],
        defaults,
        importer=importer,
        **attrs,
    )


# Features, from the ops' attributes


def _variable(keys: Sequence[str], dtypes: Types) -> list[Feature]:
    return [Feature(key, values.dtype_name(dtype)) for key, dtype in zip(keys, dtypes, strict=True)]


def _fixed(keys: Sequence[str], shapes: Sequence[Shape], defaults: Sequence[Tensor]) -> list[Feature]:
    """An empty default says that the feature is required."""
    features = []
    for key, shape, default in zip(keys, shapes, defaults, strict=True):
        if default.known is None:
            raise Unsupported(f"the default of the feature {key!r} is computed as the model runs")
        items = tuple(default.known.ravel().tolist())
        features.append(Feature(key, values.dtype_name(default.dtype), _sizes(key, shape), items or None))
    return features


def _sequences(features: Sequence[Feature]) -> list[Feature]:
    return [replace(feature, is_sequence=True) for feature in features]


def _fixed_sequences(
    keys: Sequence[str], dtypes: Types, shapes: Sequence[Shape], may_be_missing: Sequence[bool]
) -> list[Feature]:
    features = []
    for key, dtype, shape, is_optional in zip(keys, dtypes, shapes, may_be_missing, strict=True):
        default = () if is_optional else None
        features.append(Feature(key, values.dtype_name(dtype), _sizes(key, shape), default, is_sequence=True))
    return features


def _sizes(key: str, shape: Shape) -> tuple[int, ...]:
    if shape is None or None in shape[1:]:
        raise InvalidModel(f"only the first size of the feature {key!r} may be unknown")
    return tuple(-1 if size is None else size for size in shape)


# Outputs, from the features' tensors


def _parse(importer: Importer, serialized: Tensor, groups: Sequence[Sequence[Feature]]) -> list[list[Columns]]:
    """The tensors of each feature of each group."""
    if serialized.known_shape != ():
        serialized = ranked(serialized, 1)
    features = [feature for group in groups for feature in group]
    found = None
    if not importer.findings.reads_records:
        found = importer.feature_inputs.columns(serialized, features)
    if found is None:
        results = parse_examples(serialized, features=encode_features(features))
        found = _cut(results, [len(feature.ports(serialized.shape)) for feature in features])
    return _cut(found, [len(group) for group in groups])


def _cut(items: Iterable[_Item], lengths: Iterable[int]) -> list[list[_Item]]:
    """Consecutive runs of these lengths."""
    remaining = iter(items)
    return [list(itertools.islice(remaining, length)) for length in lengths]


def _by_column(features: Sequence[Sequence[Tensor]]) -> list[tuple[Tensor, ...]]:
    return list(zip(*features))


def _ragged(features: Sequence[Columns], split_types: Types) -> list[tuple[Tensor, ...]]:
    """All values, then all row splits."""
    results = []
    for (indices, items, shape), dtype in zip(features, split_types, strict=True):
        is_batched = indices.shape[1] == 2
        splits = Rows.from_ids(indices[:, 0], shape[0]).splits if is_batched else vector(0, items.size())
        results.append([items, splits.astype(dtype)])
    return _by_column(results)


def _ragged_sequences(features: Sequence[Columns], split_types: Types) -> list[tuple[Tensor, ...]]:
    """All values, then the splits of the records into steps, then those of the steps into values."""
    results = []
    for (indices, items, _, lengths), dtype in zip(features, split_types, strict=True):
        records = Rows(vector(lengths))
        steps = indices[:, -2]
        if lengths.rank:
            steps += records.starts[indices[:, 0]]
        inner = Rows.from_ids(steps, records.splits[-1])
        results.append([items, records.splits.astype(dtype), inner.splits.astype(dtype)])
    return _by_column(results)
