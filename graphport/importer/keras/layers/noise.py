"""Dropout and noise."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.keras.registry import rule
from graphport.ir import Tensor, op, where, zeros
from graphport.maths import modes


@rule("Dropout")
def dropout(
    x: Tensor, *, rate: float, noise_shape: Sequence[int | None] | None = None, training: bool | None
) -> Tensor:
    shape = [*[1] * (x.rank - len(noise_shape)), *noise_shape] if noise_shape else []
    return drop(x, rate, [axis for axis, size in enumerate(shape) if size == 1], training)


@rule("SpatialDropout1D", "SpatialDropout2D", "SpatialDropout3D", ignores=["noise_shape"])
def spatial_dropout(x: Tensor, *, rate: float, data_format: str | None = None, training: bool | None) -> Tensor:
    spatial = range(2, x.rank) if data_format == "channels_first" else range(1, x.rank - 1)
    return drop(x, rate, spatial, training)


def drop(x: Tensor, rate: float, shared_axes: Sequence[int], training: bool | None) -> Tensor:
    """`training` is what the call was told: True drops even in prediction, and False not even in training."""
    if not 0 <= rate <= 1:
        raise InvalidModel(f"the dropout rate {rate} is not between 0 and 1")
    if training is None:
        return modes.dropout(x, rate, shared_axes)
    if not training or not rate:
        return x
    sizes = [1 if axis in shared_axes else x.dim(axis) for axis in range(x.rank)]
    is_kept = op.RandomUniformLike(zeros(sizes, np.float32)) >= rate
    return where(is_kept, x / (1 - rate), 0)


@rule("GaussianNoise")
def gaussian_noise(x: Tensor, *, stddev: float, training: bool | None) -> Tensor:
    return x + op.RandomNormalLike(x) * stddev if training else x


@rule("GaussianDropout")
def gaussian_dropout(x: Tensor, *, rate: float, training: bool | None) -> Tensor:
    stddev = (rate / (1 - rate)) ** 0.5
    return x * (1 + op.RandomNormalLike(x) * stddev) if training else x


@rule("AlphaDropout", "StochasticDepth", ignores=["rate", "noise_shape", "drop_path_rate"])
def only_in_training(x: Tensor, *, training: bool | None) -> Tensor:
    if training:
        raise Unsupported("it is called with training=True, and graphport has only what it does in prediction")
    return x
