"""Decoding JPEG, PNG, GIF and BMP files. ONNX has no such op that runtimes implement, so Pillow runs these."""

from __future__ import annotations

import io
import warnings
from typing import TYPE_CHECKING

import numpy as np

from graphport.errors import InvalidInput, Unsupported
from graphport.ir import Array, Tensor, native_op, opaque
from graphport.maths import jpeg

if TYPE_CHECKING:  # Pillow loads only when an image is decoded
    from PIL.ImageFile import ImageFile

_FORMATS = ("JPEG", "PNG", "GIF", "BMP")
_MOST_PIXELS = 1 << 27  # over all frames
_PNG_LUMA = np.array([9797, 19234, 3737])  # libpng's weights of red, green and blue, in 15 bits
_PNG_DEPTH = 24  # where in the file the bits of a sample are stated


def _decode(
    contents: Array,
    *,
    channels: int,
    element: str = "uint8",
    expand_animations: bool = False,
    ratio: int = 1,
    fancy_upscaling: bool = True,
    dct_method: str = "",
) -> Array:
    from PIL import Image, JpegImagePlugin

    data = contents.item()
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height * getattr(image, "n_frames", 1) > _MOST_PIXELS:
                raise InvalidInput(f"The image has more than {_MOST_PIXELS:,} pixels")
            if image.format == "GIF":
                pixels = _frames(image) if expand_animations else np.asarray(image.convert("RGB"))
            elif isinstance(image, JpegImagePlugin.JpegImageFile):
                is_fast = dct_method != "INTEGER_ACCURATE"
                pixels = jpeg.pixels_of(image, channels, ratio, fancy_upscaling, is_fast)
            else:
                pixels = _lossless(image, channels, data[_PNG_DEPTH] if image.format == "PNG" else 8)
            if element != "uint8" and image.format == "PNG" and data[_PNG_DEPTH] == 16 and pixels.dtype == np.uint8:
                raise Unsupported("Pillow reads only the high 8 bits of a 16-bit color PNG")
    except Image.UnidentifiedImageError:
        raise InvalidInput(f"The bytes {data[:12]!r}... are not a JPEG, PNG, GIF or BMP file") from None
    except (OSError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise InvalidInput(f"The image cannot be decoded: {error}") from None
    return _rescaled(pixels, np.dtype(element))


def _frames(image: ImageFile) -> Array:
    from PIL import ImageSequence

    return np.stack([np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(image)])


def _lossless(image: ImageFile, channels: int, depth: int) -> Array:
    is_gray = image.mode in ("1", "L", "LA", "I;16")
    if channels == 0:
        has_alpha = "A" in image.mode or (image.mode == "P" and image.has_transparency_data)
        channels = (1 if is_gray else 3) + has_alpha
    if image.mode == "I;16":
        gray = np.asarray(image)
        rgba = np.dstack([gray, gray, gray, np.full_like(gray, 0xFFFF)])
    else:
        rgba = np.array(image.convert("RGBA"))
    if depth < 8 and not image.has_transparency_data:  # TensorFlow does not scale the alpha that it adds
        rgba[..., 3] = 2**depth - 1
    if channels >= 3:
        return rgba[..., :channels]
    luma = (rgba[..., :3] @ _PNG_LUMA >> 15).astype(rgba.dtype)
    return np.dstack([luma, rgba[..., 3]])[..., :channels]


def _rescaled(pixels: Array, dtype: np.dtype) -> Array:
    """White stays white: the type's largest integer, or 1.0."""
    if dtype.kind == "f":
        return pixels.astype(dtype) * dtype.type(1 / np.iinfo(pixels.dtype).max)
    if dtype.itemsize < pixels.itemsize:
        return (pixels >> 8).astype(dtype)
    return pixels.astype(dtype) * dtype.type(257 if dtype.itemsize > pixels.itemsize else 1)


@native_op(_decode, tensorflow="DecodeImage")
def decode_image(
    contents: Tensor, *, channels: int = 0, element: str = "uint8", expand_animations: bool = False
) -> Tensor:
    """One file as [height, width, channels], with the file's own channels for 0. An expanded GIF has frames too."""
    return opaque(element, None if expand_animations else [None, None, channels or None])


@native_op(_decode, tensorflow="DecodeJpeg")
def decode_jpeg(
    contents: Tensor, *, channels: int = 0, ratio: int = 1, fancy_upscaling: bool = True, dct_method: str = ""
) -> Tensor:
    """As `decode_image`, but `ratio` times smaller. The last two settings are libjpeg's."""
    return opaque(np.uint8, [None, None, channels or None])
