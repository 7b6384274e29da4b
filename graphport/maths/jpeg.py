"""The pixels that TensorFlow gets from libjpeg, from the libjpeg inside Pillow.

TensorFlow's default is the fast transform with smooth chroma, and Pillow has one switch for the fast transform and
blocky chroma. So the blocks are smoothed here, in libjpeg's integer arithmetic.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from graphport.errors import Unsupported
from graphport.ir import Array

if TYPE_CHECKING:  # Pillow loads only when an image is decoded
    from PIL.JpegImagePlugin import JpegImageFile

_SMOOTHED_BLOCKS = ((1, 2), (2, 1), (2, 2))  # libjpeg only repeats the samples of any other


def pixels_of(image: JpegImageFile, channels: int, ratio: int, smooths_chroma: bool, is_fast: bool) -> Array:
    """As [height, width, channels]."""
    if channels not in (0, 1, 3):
        raise Unsupported(f"A JPEG cannot be decoded to {channels} channels")
    if channels == 1 or (channels == 0 and image.mode == "L"):
        return _decoded(image, "L", ratio, is_fast)[..., None]
    blocks = {_block(image, ratio, across, down) for _, across, down, _ in image.layer}
    if blocks.isdisjoint(_SMOOTHED_BLOCKS) or ratio == 8:
        return _decoded(image, "RGB", ratio, is_fast)
    if not (is_fast and smooths_chroma and _is_ycbcr(image)):
        # Where the two wishes conflict, the chroma matters more. To TensorFlow too, the transform is only a hint.
        return _decoded(image, "RGB", ratio, is_draft=not smooths_chroma)
    blocky = _decoded(image, "YCbCr", ratio, is_draft=True)
    planes = []
    for index, (_, across, down, _) in enumerate(image.layer):
        planes.append(_smoothed(blocky[..., index].astype(np.int16), _block(image, ratio, across, down)))
    return _rgb(*planes)


def _decoded(image: JpegImageFile, mode: str, ratio: int, is_draft: bool) -> Array:
    wanted = tuple(math.ceil(size / ratio) for size in image.size)
    image.draft(mode, (max(image.width // ratio, 1), max(image.height // ratio, 1)))  # libjpeg then scales and grays
    if image.size != wanted:
        raise Unsupported(f"This JPEG cannot be decoded at the ratio {ratio}")
    image.decoderconfig = (image.decoderconfig[0], int(is_draft))
    if image.mode == "CMYK" and mode == "RGB":
        return _without_ink(image)
    return np.asarray(image.convert(mode))


def _without_ink(image: JpegImageFile) -> Array:
    """Adobe's files hold what each ink leaves blank, and Pillow takes every file for one of those."""
    given = np.asarray(image).astype(np.uint16)
    blank = 255 - given if "adobe" in image.info else given
    return (blank[..., :3] * blank[..., 3:] // 255).astype(np.uint8)


def _is_ycbcr(image: JpegImageFile) -> bool:
    """As libjpeg guesses it."""
    if image.mode != "RGB":
        return False
    if "jfif" in image.info:
        return True
    if "adobe_transform" in image.info:
        return bool(image.info["adobe_transform"])
    return bytes(layer[0] for layer in image.layer) != b"RGB"


def _block(image: JpegImageFile, ratio: int, across: int, down: int) -> tuple[int, int]:
    """The rows and columns of the result that one sample covers, in a plane with these sampling factors."""
    rows = max(layer[2] for layer in image.layer) // max(down, 1)
    columns = max(layer[1] for layer in image.layer) // max(across, 1)
    shrunk = math.gcd(rows, columns, ratio)  # a coarse plane is scaled down by less than the others
    return rows // shrunk, columns // shrunk


def _smoothed(blocky: Array, block: tuple[int, int]) -> Array:
    """Each pixel takes three parts of its own sample and one of the next nearest, along each axis."""
    rows, columns = block
    samples = blocky[::rows, ::columns]
    if block not in _SMOOTHED_BLOCKS or (columns == 2 and samples.shape[1] <= 2):
        return blocky
    if block == (2, 2):
        smooth = _doubled(_doubled(samples, 0, 0).T, 8, 7).T >> 4
    elif rows == 2:
        smooth = _doubled(samples, 1, 2) >> 2
    else:
        smooth = _doubled(samples.T, 1, 2).T >> 2
    return smooth[: blocky.shape[0], : blocky.shape[1]]


def _doubled(samples: Array, upper_rounding: int, lower_rounding: int) -> Array:
    """Twice the rows, at four times their size."""
    padded = np.pad(samples, [(1, 1), (0, 0)], "edge")
    doubled = np.repeat(3 * samples, 2, axis=0)
    doubled[0::2] += padded[:-2] + upper_rounding
    doubled[1::2] += padded[2:] + lower_rounding
    return doubled


def _rgb(luma: Array, blue: Array, red: Array) -> Array:
    """JFIF's conversion, with its factors in 16 bits."""
    blue = blue.astype(np.int32) - 128
    red = red.astype(np.int32) - 128
    rgb = np.empty((*luma.shape, 3), np.uint8)
    for channel, scaled in enumerate([91881 * red, -22554 * blue - 46802 * red, 116130 * blue]):
        rgb[..., channel] = np.clip(luma + ((scaled + 32768) >> 16), 0, 255)
    return rgb
