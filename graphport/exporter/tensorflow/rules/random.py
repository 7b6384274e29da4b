"""Random ops. A seed makes a run repeatable, but the numbers are TensorFlow's own."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphport.exporter.tensorflow.ops import tf
from graphport.exporter.tensorflow.registry import early_rule
from graphport.ir import Tensor, vector


def _seeds(seed: float | None) -> dict[str, int]:
    """Two zeros would mean no seed to TensorFlow."""
    return {} if seed is None else {"seed": 1, "seed2": int(np.float32(seed).view(np.int32))}


@early_rule("RandomUniform", "RandomUniformLike", ignores=["dtype"])
def uniform(
    outputs: Sequence[Tensor],
    like: Tensor | None = None,
    *,
    shape: Sequence[int] = (),
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    sizes = vector(shape) if like is None else like.dims()
    unit: Tensor = tf.RandomUniform(sizes, dtype=outputs[0].dtype, **_seeds(seed))
    return unit * (high - low) + low


@early_rule("RandomNormal", "RandomNormalLike", ignores=["dtype"])
def normal(
    outputs: Sequence[Tensor],
    like: Tensor | None = None,
    *,
    shape: Sequence[int] = (),
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    sizes = vector(shape) if like is None else like.dims()
    unit: Tensor = tf.RandomStandardNormal(sizes, dtype=outputs[0].dtype, **_seeds(seed))
    return unit * scale + mean


@early_rule("Multinomial", ignores=["dtype"])
def multinomial(
    outputs: Sequence[Tensor], logits: Tensor, *, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    return tf.Multinomial(logits, sample_size, output_dtype=outputs[0].dtype, **_seeds(seed))
