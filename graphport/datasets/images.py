"""Image files, resized and laid out as an input takes them."""

from __future__ import annotations

import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from graphport import sources
from graphport.datasets.columns import Lazy
from graphport.errors import InvalidInput, naming_file, reading
from graphport.ir import Array, Port

FORMATS = {
    ".bmp": "BMP",
    ".gif": "GIF",
    ".jpeg": "JPEG",
    ".jpg": "JPEG",
    ".pgm": "PPM",
    ".png": "PNG",
    ".ppm": "PPM",
    ".tif": "TIFF",
    ".tiff": "TIFF",
    ".webp": "WEBP",
}

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the number of channels
_USUAL_SIZE = 224
_NORMALIZATIONS = {"unit": "0,1", "imagenet": "0.485,0.456,0.406,0.229,0.224,0.225"}


@dataclass(frozen=True)
class Normalization:
    """Takes pixels from 0 to 255 to (pixel - mean) / deviation."""

    mean: Array
    deviation: Array

    @staticmethod
    def parse(text: str) -> Normalization:
        """A name, or MEAN,STD for all channels or each. They are for pixels from 0 to 1, unless one is above 1."""
        try:
            numbers = np.array(_NORMALIZATIONS.get(text, text).split(","), np.float64).reshape(2, -1)
        except ValueError:
            numbers = np.zeros((2, 1))
        if not (np.isfinite(numbers).all() and (numbers[1] > 0).all()):
            raise InvalidInput(f"--normalize takes imagenet, unit, MEAN,STD or three of each, not {text!r}")
        mean, deviation = numbers * (255 if numbers.max() <= 1 else 1)
        return Normalization(mean.astype(np.float32), deviation.astype(np.float32))


@dataclass(frozen=True)
class Layout:
    height: int
    width: int
    channels: int
    channel_axis: int | None  # within one image; None if it has no such axis

    @staticmethod
    def of(port: Port, size: int | None) -> Layout:
        """`size` is for the sides that the input leaves free."""
        if not takes_images(port):
            raise InvalidInput(f"The input {port} does not take images")
        sides = list(port.shape or ())[1:]
        axis = None
        channels: int | str | None = 1
        if len(sides) == 3:
            is_last = sides[2] in _MODES or "channel" in str(sides[2]).lower()
            axis = 2 if is_last and sides[0] not in (1, 3) else 0
            channels = sides.pop(axis)
        if isinstance(channels, int) and channels not in _MODES:
            raise InvalidInput(f"The input {port} has {channels} channels, and an image has 1, 3 or 4")
        height, width = (side if isinstance(side, int) else size or _USUAL_SIZE for side in sides)
        return Layout(height, width, channels if isinstance(channels, int) else 3, axis)

    def arranged(self, pixels: Array) -> Array:
        """From [images, height, width, channels]."""
        return pixels[..., 0] if self.channel_axis is None else np.moveaxis(pixels, 3, self.channel_axis + 1)


class Images(Lazy):
    def __init__(self, paths: Sequence[Path], port: Port, size: int | None, normalize: str | None) -> None:
        assert port.dtype is not None
        self.paths = paths
        layout = Layout.of(port, size)
        self._layout = layout
        self._normalization = None if normalize is None else Normalization.parse(normalize)
        if self._normalization is not None:
            if port.dtype.kind in "iu":
                raise InvalidInput(f"The input {port} takes whole numbers, so its images cannot be normalized")
            if len(self._normalization.mean) not in (1, layout.channels):
                raise InvalidInput(f"--normalize {normalize} is not for the {layout.channels} channels of {port}")
        elif port.dtype == np.int8:
            raise InvalidInput(
                f"The input {port} cannot hold pixels from 0 to 255. If the model is quantized, "
                "`convert --dequantize` gives it a float input"
            )
        one = layout.arranged(np.empty((0, layout.height, layout.width, layout.channels)))
        super().__init__((len(paths), *one.shape[1:]), port.dtype)

    def __getitem__(self, rows: Array) -> Array:
        pixels = np.stack([_decoded(self.paths[row], self._layout) for row in rows.tolist()])
        if self._normalization is not None:
            pixels = pixels - self._normalization.mean
            pixels /= self._normalization.deviation
        return self._layout.arranged(pixels.astype(self.dtype, copy=False))


def takes_images(port: Port) -> bool:
    return port.dtype is not None and port.dtype.kind not in "Ob" and len(port.shape or ()) in (3, 4)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in FORMATS


def images_in(folder: Path) -> list[Path]:
    """Those in its folders too, in the order of their names. Hidden files and folders are left out."""
    found = []
    for entry in visible(folder):
        if entry.is_dir():
            found += images_in(entry)
        elif is_image(entry):
            found.append(entry)
    return found


def visible(folder: Path) -> list[Path]:
    with reading(folder, "folder"):
        return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))


def _decoded(path: Path, layout: Layout) -> Array:
    """As [height, width, channels], upright, and stretched to the size."""
    from PIL import Image, ImageOps

    with naming_file(path), warnings.catch_warnings(action="ignore"):
        try:
            # Only these formats, since Pillow hands some others to outside programs.
            image: Image.Image = Image.open(io.BytesIO(sources.read(path)), formats=sorted(set(FORMATS.values())))
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I"):  # 16 bits, which Pillow would clip to 8
                image = Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
            if image.mode == "F":
                raise InvalidInput("The image holds floats, whose range is unknown; save it as a .npy file")
            if image.mode != _MODES[layout.channels]:
                image = image.convert(_MODES[layout.channels])
            resized = image.resize((layout.width, layout.height), Image.Resampling.BILINEAR)
        except Image.UnidentifiedImageError:
            raise InvalidInput("This is not an image, or it is damaged") from None
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise InvalidInput(f"Cannot read the image: {getattr(error, 'strerror', None) or error}") from None
    return np.asarray(resized).reshape(layout.height, layout.width, layout.channels)
