"""String hashes, and the feature crosses that are built on them."""

import functools
from collections.abc import Sequence

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.tensorflow.registry import Static, tf_rule
from graphport.ir import Tensor, full
from graphport.maths import crosses
from graphport.maths.axes import index, scalar
from graphport.maths.bits import bitcast
from graphport.maths.crosses import Feature
from graphport.maths.rows import Rows
from graphport.maths.sparse import Sparse
from graphport.maths.text import hashing
from graphport.maths.text.spelling import Bytes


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


@tf_rule("SparseCrossHashed")
def sparse_cross_hashed(
    indices: Sequence[Tensor],
    values: Sequence[Tensor],
    shapes: Sequence[Tensor],
    dense: Sequence[Tensor],
    buckets: Tensor,
    is_strong: Static[bool],
    salt: Static[list[int]],
) -> Sparse:
    def hash_of(part: Tensor, is_sparse: bool) -> Tensor:
        if part.dtype == object:
            return hashing.siphash(part, salt) if is_strong else hashing.fingerprint(part)
        if is_strong:
            raise Unsupported("it takes the strong hash of integers, on which TensorFlow itself crashes")
        return hashing.fingerprint(_low_bytes(part)) if is_sparse else part.astype(np.uint64)

    parts, rows = crosses.combinations([*map(Feature.sparse, indices, values, shapes), *map(Feature.dense, dense)])
    hashes = [hash_of(part, is_sparse=place < len(values)) for place, part in enumerate(parts)]
    return Sparse.of_rows(crosses.bucket_of(hashes, scalar(buckets)), rows)


def _low_bytes(integers: Tensor) -> Bytes:
    """The kernel hashes only the first four bytes of an int64."""
    codes = bitcast(integers, np.dtype(np.uint8))[:, :4].reshape(-1)
    return Bytes(index(codes), Rows(full(integers.dims(), 4, np.int64)))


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
