"""Look-ups in fixed tables, and the small ops of the ai.onnx.ml domain."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.errors import Unsupported
from graphport.ir import Array, Tensor, arange, concat, constant, full, op, values, where
from graphport.ir.tensor import builder_of
from graphport.maths.signs import assume_never_negative
from graphport.passes.decompose.indexing import scatter_rows
from graphport.passes.decompose.registry import decomposition, plain_form

_DTYPES = {"string": values.STRING, "int64": np.dtype(np.int64), "float": np.dtype(np.float32)}
# By the kind of the entries: the attribute that gives the default, and its own default.
_DEFAULTS = {"O": ("default_string", b"_Unused"), "i": ("default_int64", -1), "f": ("default_float", -0.0)}
_PLAIN_ATTRIBUTES = {"keys_tensor", "values_tensor", "default_tensor"}


def look_up(x: Tensor, keys: Array, entries: Array, default: object) -> Tensor:
    """The entry for each element of `x`. Of equal keys, the last counts."""
    table = dict(zip(keys.tolist(), entries.tolist()))
    results = constant(np.array([*table.values(), default], entries.dtype))
    return results[_places_among(np.array(list(table), keys.dtype), x)]


def _places_among(keys: Array, x: Tensor) -> Tensor:
    """A LabelEncoder in its plain form: it gives a key's place among distinct ones, and their number for any other."""
    columns = {"keys_tensor": keys, "values_tensor": np.arange(len(keys)), "default_tensor": np.array([len(keys)])}
    places = ir.Value(type=ir.TensorType(ir.DataType.INT64), shape=x.value.shape)
    encoded = {name: ir.AttrTensor(name, values.stored(column)) for name, column in columns.items()}
    builder_of([x]).add("ai.onnx.ml", "LabelEncoder", [x.value], encoded, [places])
    return assume_never_negative(Tensor(places))


@decomposition("ai.onnx.ml.LabelEncoder", ignores=["values_tensor", "default_tensor"])
def places_by_unique(x: Tensor, *, keys_tensor: Array) -> Tensor:
    """Unique numbers what it meets in order. With the keys ahead of `x`, anything else gets a higher number."""
    count = len(keys_tensor)
    _, _, numbers = op.Unique(concat([constant(keys_tensor), x.reshape(-1)]), sorted=0, outputs=3)
    return op.Min(numbers.assume([None])[count:], count).reshape(x.dims())


def _is_plain(keys: Array, entries: Array, default: object) -> bool:
    gives_places = entries.dtype == np.int64 and np.array_equal(entries, np.arange(len(keys))) and default == len(keys)
    return bool(gives_places) and len(set(keys.tolist())) == len(keys)


def _column(attributes: Mapping[str, Any], prefix: str) -> Array | None:
    """Whichever of `keys_strings`, `keys_tensor` and the like is given."""
    for kind, dtype in _DTYPES.items():
        given = attributes.get(f"{prefix}_{kind}s")
        if given is not None:
            return constant(given, dtype).const
    return attributes.get(f"{prefix}_tensor")


@plain_form("ai.onnx.ml.LabelEncoder")
def label_encoder(x: Tensor, **attributes: Any) -> Tensor | None:
    keys = _column(attributes, "keys")
    entries = _column(attributes, "values")
    if keys is None or entries is None:
        raise Unsupported("it must list its keys and their values")
    default = attributes.get("default_tensor", attributes.get(*_DEFAULTS[entries.dtype.kind]))
    stored = np.asarray(constant(default, entries.dtype).const)
    is_nan = np.isnan(keys) if keys.dtype.kind == "f" else np.zeros(len(keys), bool)
    if attributes.keys() == _PLAIN_ATTRIBUTES and not is_nan.any() and _is_plain(keys, entries, stored.flat[0]):
        return None
    y = look_up(x, keys[~is_nan], entries[~is_nan], stored.flat[0])
    if is_nan.any():
        return where(op.IsNaN(x), constant(entries[is_nan][-1], entries.dtype), y)
    return y


@decomposition("ai.onnx.ml.CategoryMapper")
def category_mapper(
    x: Tensor,
    *,
    cats_strings: Sequence[str],
    cats_int64s: Sequence[int],
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Tensor:
    texts = values.as_bytes(np.array(cats_strings, object))
    numbers = np.array(cats_int64s, np.int64)
    if x.dtype == values.STRING:
        return look_up(x, texts, numbers, default_int64)
    return look_up(x, numbers, texts, default_string.encode())


@decomposition("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    return op.Gather(x.unsqueeze(0) if x.rank == 1 else x, indices.reshape(-1), axis=-1)


@decomposition("ai.onnx.ml.Binarizer")
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return (x.astype(np.float64) > threshold).astype(x.dtype)


@decomposition("ai.onnx.ml.Scaler")
def scaler(x: Tensor, *, offset: Sequence[float], scale: Sequence[float]) -> Tensor:
    wide = x if x.dtype == np.float64 else x.astype(np.float32)
    return ((wide - offset) * scale).astype(np.float32)


@decomposition("TfIdfVectorizer")
def tf_idf_vectorizer(
    x: Tensor,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    weights: Sequence[float] = (),
    **pools: Any,
) -> Tensor:
    pool = _column(pools, "pool")
    width = max(ngram_indexes) + 1
    assert pool is not None
    vocabulary, coded = np.unique(pool, return_inverse=True)
    rows = x.unsqueeze(0) if x.rank == 1 else x
    tokens = look_up(rows.astype(pool.dtype), vocabulary, np.arange(len(vocabulary)), len(vocabulary))
    # A last column takes what is not in the pool
    counts = full(rows.dim(0) * (width + 1), 0, np.float32)
    done = 0
    for length, (start, end) in enumerate(zip(ngram_counts, [*ngram_counts[1:], len(pool)]), 1):
        grams = coded[start:end].reshape(-1, length)
        columns = np.array(ngram_indexes[done : done + len(grams)])
        done = done + len(grams)
        if not (len(grams) and min_gram_length <= length <= max_gram_length):
            continue
        most_skipped = max_skip_count if length > 1 else 0
        for gap in range(1, most_skipped + 2):
            found = _columns_of_grams(tokens, gap, grams, np.append(columns, width), len(vocabulary) + 1)
            places = (found + arange(rows.dim(0))[:, None] * (width + 1)).reshape(-1)
            counts = scatter_rows(counts, places, full(places.dims(), 1, np.float32), "add")
    counts = counts.reshape(rows.dim(0), width + 1)[:, :width]
    if mode == "IDF":
        counts = op.Min(counts, 1)
    if mode != "TF":
        factors = np.ones(width, np.float32)
        factors[list(ngram_indexes[: len(weights)])] = weights
        counts = counts * factors
    return counts.squeeze(0) if x.rank == 1 else counts


def _columns_of_grams(tokens: Tensor, gap: int, grams: Array, columns: Array, radix: int) -> Tensor:
    """Walk the tree of the n-grams' prefixes from every position at once. Whatever leaves it gets `columns[-1]`."""
    length = grams.shape[1]
    count = op.Max(tokens.dim(1) - (length - 1) * gap, 0)
    reached = constant(0)
    prefixes = np.zeros(len(grams), np.int64)
    for depth in range(length):
        keys, prefixes = np.unique(prefixes * radix + grams[:, depth], return_inverse=True)
        following = tokens[:, depth * gap : depth * gap + count]
        reached = look_up(reached * radix + following, keys, np.arange(len(keys)), len(keys))
    return look_up(reached, prefixes, columns[:-1], columns[-1])
