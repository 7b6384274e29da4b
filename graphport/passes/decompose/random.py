"""Random ops."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphport.ir import Tensor, op, zeros
from graphport.passes.decompose.registry import decomposition, plain_form


def seed_pair(seed: float | None) -> dict[str, int]:
    """As TensorFlow's generators take a seed. Two zeros would mean none."""
    return {} if seed is None else {"seed": 1, "seed2": int(np.float32(seed).view(np.int32))}


@decomposition("RandomUniform")
def uniform(*, shape: Sequence[int], dtype: int = 1, **distribution: float) -> Tensor:
    return op.RandomUniformLike(zeros(shape, bool), dtype=dtype, **distribution)


@decomposition("RandomNormal")
def normal(*, shape: Sequence[int], dtype: int = 1, **distribution: float) -> Tensor:
    return op.RandomNormalLike(zeros(shape, bool), dtype=dtype, **distribution)


@plain_form("RandomUniformLike")
def uniform_below_one(
    like: Tensor, *, low: float = 0.0, high: float = 1.0, dtype: int | None = None, seed: float | None = None
) -> Tensor | None:
    if (low, high) == (0, 1):
        return None
    unit = op.RandomUniformLike(like, dtype=dtype, seed=seed)
    return unit * (high - low) + low


@plain_form("RandomNormalLike")
def standard_normal(
    like: Tensor, *, mean: float = 0.0, scale: float = 1.0, dtype: int | None = None, seed: float | None = None
) -> Tensor | None:
    if (mean, scale) == (0, 1):
        return None
    unit = op.RandomNormalLike(like, dtype=dtype, seed=seed)
    return unit * scale + mean
