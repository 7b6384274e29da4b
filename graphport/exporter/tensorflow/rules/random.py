"""Random ops. A seed makes a run repeatable, but the numbers are TensorFlow's own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphport.exporter.tensorflow.ops import tf
from graphport.exporter.tensorflow.registry import composite, setting
from graphport.ir import Tensor, constant, full, op, values, vector, where


def _seeds(seed: float | None) -> dict[str, int]:
    """Two zeros would mean no seed to TensorFlow."""
    return {} if seed is None else {"seed": 1, "seed2": int(np.float32(seed).view(np.int32))}


@composite("RandomUniform", "RandomUniformLike")
def uniform(
    outputs: Sequence[Tensor],
    like: Tensor | None = None,
    *,
    shape: Sequence[int] = (),
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    unit = tf.RandomUniform(vector(shape) if like is None else like.dims(), dtype=outputs[0].dtype, **_seeds(seed))
    return unit * (high - low) + low


@composite("RandomNormal", "RandomNormalLike")
def normal(
    outputs: Sequence[Tensor],
    like: Tensor | None = None,
    *,
    shape: Sequence[int] = (),
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    unit = tf.RandomStandardNormal(
        vector(shape) if like is None else like.dims(), dtype=outputs[0].dtype, **_seeds(seed)
    )
    return unit * scale + mean


@composite("Multinomial")
def multinomial(
    outputs: Sequence[Tensor], logits: Tensor, *, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    return tf.Multinomial(logits, sample_size, output_dtype=outputs[0].dtype, **_seeds(seed))


@composite("Dropout")
def dropout(
    outputs: Sequence[Tensor],
    x: Tensor,
    ratio: Tensor | None = None,
    training: Tensor | None = None,
    *,
    seed: int | None = None,
) -> list[Any]:
    if training is None or (training.known is not None and not training.known.any()):
        return [x, full(x.dims(), True, bool) if any(values.is_used(output.value) for output in outputs[1:]) else None]
    ratio = where(training, constant(0.5) if ratio is None else setting(ratio).astype(np.float32), 0)
    kept = op.RandomUniformLike(x, dtype=np.float32, seed=seed) >= ratio
    return [where(kept, x / (1 - ratio).astype(x.dtype), 0), kept]
