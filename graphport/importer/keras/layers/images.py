"""The layers that prepare images, and those that augment them in training."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from graphport.errors import Unsupported
from graphport.importer.keras.layers.convolution import layout_of
from graphport.importer.keras.layers.noise import only_in_training
from graphport.importer.keras.policies import Policy
from graphport.importer.keras.registry import rule
from graphport.importer.keras.values import Version
from graphport.ir import Tensor, cond, constant, op, vector, where
from graphport.ir.rules import op_set
from graphport.maths import filters, resize
from graphport.maths.windows import Layout

_FILTERS = {
    "bilinear": filters.TRIANGLE,
    "bicubic": filters.KEYS_CUBIC,
    "gaussian": filters.GAUSSIAN,
    "lanczos3": filters.lanczos(3),
    "lanczos5": filters.lanczos(5),
    "mitchellcubic": filters.MITCHELL_CUBIC,
}
_AUGMENTATIONS = op_set("""
    AugMix CutMix Equalization MixUp Mosaic RandAugment RandomBrightness RandomColorDegeneration RandomColorJitter
    RandomContrast RandomElasticTransform RandomErasing RandomFlip RandomGaussianBlur RandomGrayscale RandomHeight
    RandomHue RandomInvert RandomPerspective RandomPosterization RandomRotation RandomSaturation RandomSharpness
    RandomShear RandomTranslation RandomWidth RandomZoom Solarization
""")
_OF_BOXES = ["bounding_box_format"]


def as_channels_last(images: Tensor, data_format: str | None) -> Tensor:
    if isinstance(images, dict):
        raise Unsupported("graphport implements it for images, and not for a dict with labels or boxes")
    return images.moveaxis(-3, -1) if layout_of(data_format) is Layout.CHANNELS_FIRST else images


def from_channels_last(images: Tensor, data_format: str | None) -> Tensor:
    return images.moveaxis(-1, -3) if layout_of(data_format) is Layout.CHANNELS_FIRST else images


def resized(images: Tensor, size: Tensor, method: str, antialias: bool = False) -> Tensor:
    """`tf.image.resize`, which all generations of Keras call. Only "nearest" keeps the type."""
    if images.rank == 3:
        return resized(images[None], size, method, antialias)[0]
    if method == "nearest":
        return resize.nearest(images, size, resize.Alignment.HALF_PIXEL)
    images = images.astype(np.float32)
    if method == "area":
        return resize.area(images, size, resize.Alignment.ASYMMETRIC)
    if method == "bilinear" and not antialias:
        return resize.bilinear(images, size, resize.Alignment.HALF_PIXEL)
    if method == "bicubic" and not antialias:
        return resize.resample(images, size, resize.cubic)
    if method not in _FILTERS:
        raise Unsupported(f"graphport does not implement interpolation={method!r}")
    return resize.resample(images, size, resize.filtered(_FILTERS[method], antialias))


@rule("Rescaling")
def rescaling(x: Tensor, *, scale: ArrayLike, offset: ArrayLike = 0, policy: Policy) -> Tensor:
    x = x.astype(policy.dtype or np.float32)
    return x * constant(scale, x.dtype) + constant(offset, x.dtype)


@rule("ops.Resize", ignores=["fill_mode"])
def resize_images(
    images: Tensor,
    *,
    size: Sequence[int],
    interpolation: str = "bilinear",
    antialias: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_value: float = 0,
    data_format: str | None = None,
) -> Tensor:
    images = as_channels_last(images, data_format)
    if crop_to_aspect_ratio:
        images = _cropped_to_aspect(images, size)
    elif pad_to_aspect_ratio:
        images = _padded_to_aspect(images, size, fill_value)
    return from_channels_last(resized(images, vector(size), interpolation, antialias), data_format)


@rule("Resizing", ignores=["fill_mode", *_OF_BOXES])
def resizing(
    images: Tensor,
    *,
    height: int,
    width: int,
    interpolation: str = "bilinear",
    antialias: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_value: float = 0,
    data_format: str | None = None,
    policy: Policy,
    version: Version,
) -> Tensor:
    y = resize_images(
        images,
        size=[height, width],
        interpolation=interpolation,
        antialias=antialias,
        crop_to_aspect_ratio=crop_to_aspect_ratio,
        pad_to_aspect_ratio=pad_to_aspect_ratio,
        fill_value=fill_value,
        data_format=data_format,
    )
    if version < (3, 0):
        return y.astype(policy.dtype or np.float32)
    if version < (3, 6) or y.dtype == images.dtype:
        return y
    if images.dtype.kind in "iu":  # later versions give back the type that they got
        limits = np.iinfo(images.dtype)
        y = op.Clip(op.Round(y), limits.min, limits.max)
    return y.astype(images.dtype)


@rule("CenterCrop", ignores=_OF_BOXES)
def center_crop(
    images: Tensor, *, height: int, width: int, data_format: str | None = None, policy: Policy, version: Version
) -> Tensor:
    """An image that is too small is cropped to the aspect ratio instead, and enlarged."""
    images = as_channels_last(images, data_format).astype(policy.dtype or np.float32)
    size = vector(height, width)

    def enlarge() -> list[Tensor]:
        return [resized(_cropped_to_aspect(images, [height, width]), size, "bilinear").astype(images.dtype)]

    fits = (images.dim(-3) >= height) & (images.dim(-2) >= width)
    (y,) = cond(fits, lambda: [_center(images, size)], enlarge)
    return from_channels_last(y.assume([*images.shape[:-3], height, width, images.shape[-1]]), data_format)


@rule("RandomCrop", ignores=_OF_BOXES)
def random_crop(
    images: Tensor,
    *,
    height: int,
    width: int,
    data_format: str | None = None,
    policy: Policy,
    version: Version,
    training: bool | None,
) -> Tensor:
    """In prediction, Keras resizes the image; but 3.6 and 3.7 crop it, and later versions leave it alone."""
    images = only_in_training(images, training=training)
    if version >= (3, 8):
        return images
    images = as_channels_last(images, data_format).astype(policy.dtype or np.float32)
    size = [height, width]
    region = _cropped_to_aspect(images, size)
    if version >= (3, 6):  # which take their crop from that region's corner
        corner = (images.dims(-3, -1) - region.dims(-3, -1)) / 2
        region = op.Slice(images, corner, corner + size, [images.rank - 3, images.rank - 2])
    return from_channels_last(resized(region, vector(size), "bilinear").astype(images.dtype), data_format)


@rule(*_AUGMENTATIONS, ignores=["*"])
def augmentation(images: Tensor, *, policy: Policy, training: bool | None) -> Tensor:
    images = as_channels_last(images, None)
    return only_in_training(images, training=training).astype(policy.dtype or np.float32)


@rule("AutoContrast", ignores=["data_format", *_OF_BOXES])
def auto_contrast(images: Tensor, *, value_range: Sequence[float] = (0, 255), policy: Policy) -> Tensor:
    """Stretches each channel over the whole range. One that is flat stays."""
    images = as_channels_last(images, None).astype(policy.dtype or np.float32)
    lowest = images.min([-3, -2], keepdims=True)
    spread = images.max([-3, -2], keepdims=True) - lowest
    low, high = value_range
    return where(spread > 0, (images - lowest) / spread * (high - low) + low, images)


def _center(images: Tensor, size: Tensor) -> Tensor:
    corner = (images.dims(-3, -1) - size) / 2
    return op.Slice(images, corner, corner + size, [images.rank - 3, images.rank - 2])


def _size_in_aspect(images: Tensor, size: Sequence[int]) -> Tensor:
    """The height that the images' width calls for, and the width that their height calls for."""
    height, width = size
    return vector(images.dim(-2) * height / width, images.dim(-3) * width / height)


def _cropped_to_aspect(images: Tensor, size: Sequence[int]) -> Tensor:
    return _center(images, op.Max(op.Min(_size_in_aspect(images, size), images.dims(-3, -1)), 1))


def _padded_to_aspect(images: Tensor, size: Sequence[int], fill_value: float) -> Tensor:
    margins = op.Max(_size_in_aspect(images, size) - images.dims(-3, -1), 0) / 2
    return op.Pad(images, vector(margins, margins), fill_value, [images.rank - 3, images.rank - 2])
