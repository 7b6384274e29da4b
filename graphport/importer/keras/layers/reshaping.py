"""The layers that move, repeat, pad and crop."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.keras.layers.convolution import PerAxis, layout_of, per_axis
from graphport.importer.keras.layers.images import as_channels_last, from_channels_last, resized
from graphport.importer.keras.registry import rule
from graphport.importer.keras.values import Version
from graphport.ir import Tensor, channels_last, op, vector
from graphport.maths import resize
from graphport.maths.reshaping import repeat, reshape
from graphport.maths.windows import Layout


@rule("Reshape")
def reshape_samples(x: Tensor, *, target_shape: Sequence[int]) -> Tensor:
    given = [-1 if size is None else size for size in target_shape]
    rest = x.dims(1).prod() / abs(math.prod(given))  # from one sample, so that an empty batch works too
    sizes = [rest if size == -1 else size for size in given]
    return reshape(x, vector(x.dim(0), sizes))


@rule("Flatten")
def flatten(x: Tensor, *, data_format: str | None = None) -> Tensor:
    if layout_of(data_format) is Layout.CHANNELS_FIRST and x.rank > 2:
        x = channels_last(x)
    return op.Flatten(x, axis=1)


@rule("Permute")
def permute(x: Tensor, *, dims: Sequence[int]) -> Tensor:
    return x.transpose(0, *dims)


@rule("RepeatVector")
def repeat_vector(x: Tensor, *, n: int) -> Tensor:
    return x.unsqueeze(1).expand(1, n, 1)


@rule("ZeroPadding1D", "ZeroPadding2D", "ZeroPadding3D")
def zero_padding(x: Tensor, *, padding: ArrayLike, data_format: str | None = None) -> Tensor:
    befores, afters = zip(*_margins(x, padding, data_format))
    return op.Pad(x, [*befores, *afters])


@rule("Cropping1D", "Cropping2D", "Cropping3D")
def cropping(x: Tensor, *, cropping: ArrayLike, data_format: str | None = None) -> Tensor:
    return x[tuple(slice(before or None, -after or None) for before, after in _margins(x, cropping, data_format))]


def _margins(x: Tensor, given: ArrayLike, data_format: str | None) -> list[list[int]]:
    """The amounts before and after each axis of `x`. One number may stand for both, or for all."""
    amounts = np.array(given)
    if amounts.dtype.kind != "i" or (amounts < 0).any():
        raise InvalidModel(f"{given!r} are no amounts to pad or crop by")
    if amounts.ndim == 1 and x.rank > 3:
        amounts = amounts[:, None]
    spatial = np.broadcast_to(amounts, (x.rank - 2, 2)).tolist()
    if layout_of(data_format) is Layout.CHANNELS_FIRST:
        return [[0, 0], [0, 0], *spatial]
    return [[0, 0], *spatial, [0, 0]]


@rule("UpSampling1D", "UpSampling3D")
def repeat_cells(x: Tensor, *, size: PerAxis, data_format: str | None = None) -> Tensor:
    first = 2 if layout_of(data_format) is Layout.CHANNELS_FIRST else 1
    for axis, factor in enumerate(per_axis(size, x), first):
        x = repeat(x, factor, axis)
    return x


@rule("UpSampling2D")
def upsample(
    x: Tensor,
    *,
    size: PerAxis,
    data_format: str | None = None,
    interpolation: str | None = "nearest",
    version: Version,
    backend: str | None,
) -> Tensor:
    images = as_channels_last(x, data_format)
    target = images.dims(1, 3) * per_axis(size, x)
    if interpolation == "bilinear" and _samples_from_corner(version, backend):
        y = resize.bilinear(images, target, resize.Alignment.ASYMMETRIC)
    else:
        y = resized(images, target, interpolation or "nearest")
    return from_channels_last(y.astype(x.dtype), data_format)


def _samples_from_corner(version: Version, backend: str | None) -> bool:
    """TensorFlow 1's resizing, which TensorFlow.js and the Keras of several backends use, has no half-pixel shift."""
    if backend == "tf.keras" and version < (2, 3):
        raise Unsupported(
            "TensorFlow 1 and 2 interpolate differently, and both call their Keras 2.2.4-tf. "
            "Load the model in TensorFlow 2 and save it again, or give this layer in custom_layers"
        )
    return backend == "tfjs" or (version < (2, 4) and backend != "tf.keras")
