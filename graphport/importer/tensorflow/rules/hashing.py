"""String hashes, and the feature crosses that are built on them."""

import functools
from collections.abc import Sequence

import numpy as np

from graphport.errors import InvalidModel
from graphport.importer.tensorflow.registry import Static, tf_rule
from graphport.ir import Tensor
from graphport.maths import crosses
from graphport.maths.crosses import Feature
from graphport.maths.rows import Rows
from graphport.maths.sparse import Sparse
from graphport.maths.text import hashing


@tf_rule("StringToHashBucketFast", "StringToHashBucketStrong", "StringToHashBucket")
def hash_bucket(x: Tensor, *, num_buckets: int, key: Sequence[int] = (), op_name: str) -> Tensor:
    if num_buckets < 1:
        raise InvalidModel(f"its num_buckets must be positive, not {num_buckets}")
    if op_name.endswith("Strong"):
        return hashing.hash_buckets(x, num_buckets, functools.partial(hashing.siphash, key=key))
    return hashing.hash_buckets(x, num_buckets, hashing.fingerprint if op_name.endswith("Fast") else hashing.murmur)


@tf_rule("SparseCross", "SparseCrossV2")
def sparse_cross(
    indices: Sequence[Tensor],
    values: Sequence[Tensor],
    shapes: Sequence[Tensor],
    dense: Sequence[Tensor],
    separator: Static[bytes] = b"_X_",
    *,
    hashed_output: bool = False,
    num_buckets: int = 0,
    hash_key: int = 0,
) -> Sparse:
    parts, rows = crosses.combinations([*map(Feature.sparse, indices, values, shapes), *map(Feature.dense, dense)])
    crossed = crosses.hashed(parts, num_buckets, hash_key) if hashed_output else crosses.spelled(parts, separator)
    return Sparse.of_rows(crossed, rows)


@tf_rule("RaggedCross")
def ragged_cross(
    ragged_values: Sequence[Tensor],
    splits: Sequence[Tensor],
    indices: Sequence[Tensor],
    values: Sequence[Tensor],
    shapes: Sequence[Tensor],
    dense: Sequence[Tensor],
    *,
    input_order: str,
    hashed_output: bool,
    num_buckets: int,
    hash_key: int,
    out_row_splits_type: np.dtype,
) -> tuple[Tensor, Tensor]:
    waiting = {
        "R": list(map(Feature, ragged_values, map(Rows.from_splits, splits))),
        "S": list(map(Feature.sparse, indices, values, shapes)),
        "D": list(map(Feature.dense, dense)),
    }
    parts, rows = crosses.combinations([waiting[kind].pop(0) for kind in input_order])
    crossed = crosses.hashed(parts, num_buckets, hash_key) if hashed_output else crosses.spelled(parts)
    return crossed, rows.splits.astype(out_row_splits_type)
