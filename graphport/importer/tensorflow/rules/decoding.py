"""Ops that decode images, raw numbers and base64."""

import numpy as np

from graphport.importer.tensorflow.driver import Importer
from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, vector
from graphport.maths import image_files
from graphport.maths.axes import ranked, scalar
from graphport.maths.text import binary


@tf_rule("DecodeJpeg", ignores=["try_recover_truncated", "acceptable_fraction"])
def decode_jpeg(contents: Tensor, *, channels: int, ratio: int, fancy_upscaling: bool, dct_method: str) -> Tensor:
    """A truncated file fails, whatever the model allows."""
    settings = {"channels": channels, "ratio": ratio, "fancy_upscaling": fancy_upscaling, "dct_method": dct_method}
    return image_files.decode_jpeg(ranked(contents, 0), **settings)


@tf_rule("DecodeAndCropJpeg", ignores=["try_recover_truncated", "acceptable_fraction"])
def decode_and_crop_jpeg(
    contents: Tensor,
    window: Tensor,
    *,
    channels: int,
    ratio: int,
    fancy_upscaling: bool,
    dct_method: str,
    importer: Importer,
) -> Tensor:
    image = decode_jpeg(
        contents, channels=channels, ratio=ratio, fancy_upscaling=fancy_upscaling, dct_method=dct_method
    )
    window = window.reshape(4)
    return importer.apply("Slice", image, vector(window[:2], 0), vector(window[2:], -1))


@tf_rule("ExtractJpegShape")
def extract_jpeg_shape(contents: Tensor, *, output_type: np.dtype) -> Tensor:
    return image_files.decode_jpeg(ranked(contents, 0)).dims().astype(output_type)


@tf_rule("DecodeImage", "DecodePng", "DecodeBmp")
def decode_image(
    contents: Tensor, *, channels: int, dtype: np.dtype | None = None, expand_animations: bool = False
) -> Tensor:
    element = "uint8" if dtype is None else dtype.name
    contents = ranked(contents, 0)
    return image_files.decode_image(contents, channels=channels, element=element, expand_animations=expand_animations)


@tf_rule("DecodeGif")
def decode_gif(contents: Tensor) -> Tensor:
    return decode_image(contents, channels=3, expand_animations=True).assume([None, None, None, 3])


@tf_rule("DecodeRaw")
def decode_raw(x: Tensor, *, out_type: np.dtype, little_endian: bool) -> Tensor:
    return binary.decode_raw(x, element=out_type.name, little_endian=little_endian)


@tf_rule("DecodePaddedRaw")
def decode_padded_raw(x: Tensor, length: Tensor, *, out_type: np.dtype, little_endian: bool) -> Tensor:
    length = scalar(length)
    numbers = decode_raw(binary.first_bytes(x, length, pads=True), out_type=out_type, little_endian=little_endian)
    return numbers.reshape(x.dims(), length / out_type.itemsize)


@tf_rule("DecodeBase64")
def decode_base64(x: Tensor) -> Tensor:
    return binary.decode_base64(x)
