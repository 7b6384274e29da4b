"""Sparse constants, made dense.

The tensor is cut into blocks, which gives it further axes. Its axes are then walked in a given order, as a tree. Each
level is dense, or lists the children that each node of the level above has, as in a CSR matrix.
"""

from __future__ import annotations

import numpy as np

from graphport.errors import InvalidModel
from graphport.ir import Array
from graphport.schemas.tflite import tables


def densified(elements: Array, tensor: tables.Tensor) -> Array:
    dense = np.zeros(tensor.shape, elements.dtype)
    try:
        positions = _positions(tensor, dense.size)
        dense.reshape(-1)[positions] = elements[: len(positions)]
    except (ValueError, LookupError, AttributeError, ZeroDivisionError) as error:
        raise InvalidModel(f"the sparse tensor {tensor.name!r} is damaged: {error}") from None
    return dense


def _positions(tensor: tables.Tensor, size: int) -> Array:
    """Where each stored element belongs in the flattened tensor."""
    sparsity = tensor.sparsity
    assert sparsity is not None
    levels = dict(zip(sparsity.traversal_order, sparsity.dim_metadata, strict=True))
    rank = len(tensor.shape)
    if sorted(sparsity.traversal_order) != list(range(rank + len(sparsity.block_map))):
        raise ValueError("it does not walk each axis once")

    lengths = list(tensor.shape)
    strides = [int(np.prod(tensor.shape[axis + 1 :])) for axis in range(rank)]
    for inner, axis in enumerate(sparsity.block_map, rank):
        block = levels[inner].dense_size
        if not 0 <= axis < rank or block < 1 or lengths[axis] % block:
            raise ValueError("its blocks do not tile it")
        lengths[axis] //= block
        lengths.append(block)
        strides.append(strides[axis])
        strides[axis] *= block

    positions = np.zeros(min(size, 1), np.int64)
    for axis, level in levels.items():
        if level.format == "DENSE":
            positions = (positions[:, None] + np.arange(lengths[axis]) * strides[axis]).ravel()
        else:
            counts, indices = _children(level, len(positions), lengths[axis])
            positions = np.repeat(positions, counts) + indices * strides[axis]
    return positions


def _children(level: tables.SparseDimension, parents: int, length: int) -> tuple[Array, Array]:
    """How many children each parent has, and their indices."""
    if level.array_segments is None or level.array_indices is None:
        raise ValueError("a level lacks its indices")
    segments = level.array_segments.value["values"].astype(np.int64)
    indices = level.array_indices.value["values"].astype(np.int64)
    counts = np.diff(segments)
    if len(counts) != parents or segments[0] != 0 or segments[-1] != len(indices):
        raise ValueError("its segments do not fit its indices")
    if ((counts < 0) | (counts > length)).any() or ((indices < 0) | (indices >= length)).any():
        raise ValueError("an index is out of range")
    return counts, indices
