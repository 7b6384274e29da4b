"""Feature crosses: every way to take one value of each feature in an example."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphport.ir import Tensor, constant, full, where
from graphport.maths.axes import index, ranked
from graphport.maths.rows import Rows
from graphport.maths.text.hashing import concatenate_fingerprints, fingerprint
from graphport.maths.text.strings import Text, joined

DEFAULT_KEY = 0xDECAFCAFFE


class Feature(NamedTuple):
    values: Tensor  # int64 or strings
    examples: Rows

    @staticmethod
    def sparse(indices: Tensor, values: Tensor, shape: Tensor) -> Feature:
        return Feature(values, Rows.from_ids(ranked(indices, 2)[:, 0], shape[0]))

    @staticmethod
    def dense(x: Tensor) -> Feature:
        return Feature(x.reshape(-1), Rows(full(x.dim(0), x.dim(1), np.int64)))


def combinations(features: Sequence[Feature]) -> tuple[list[Tensor], Rows]:
    """Each feature's value in each combination, and how those fall into examples. The last feature changes fastest."""
    counts = features[0].examples.lengths
    for feature in features[1:]:
        counts *= feature.examples.lengths
    rows = Rows(counts)
    parts = []
    number = rows.columns
    for values, examples in reversed(features):
        choices = examples.lengths[rows.ids]
        parts.append(values[examples.starts[rows.ids] + number % choices])
        number /= choices
    return parts[::-1], rows


def spelled(parts: Sequence[Tensor], separator: Text = "_X_") -> Tensor:
    return joined(*[part.astype(object) for part in parts], separator=separator)


def hashed(parts: Sequence[Tensor], buckets: int = 0, key: int = DEFAULT_KEY) -> Tensor:
    """The int64 bucket of each combination, in which an integer is its own hash."""
    hashes = [fingerprint(part) if part.dtype == object else part.astype(np.uint64) for part in parts]
    return bucket_of([constant(key % 2**64, np.uint64), *hashes], index(buckets))


def bucket_of(hashes: Sequence[Tensor], buckets: Tensor) -> Tensor:
    """With no buckets, any int64 that is not negative."""
    combined = functools.reduce(concatenate_fingerprints, hashes)
    divisor = where(buckets > 0, buckets, 2**63 - 1).astype(np.uint64)
    return (combined % divisor).astype(np.int64)
