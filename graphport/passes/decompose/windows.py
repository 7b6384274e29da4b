"""Convolutions, and what they share with pooling."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from graphport.ir import Tensor, arange, full, op, vector
from graphport.maths import convolution
from graphport.maths.axes import Size
from graphport.maths.windows import (
    Window,
    patch_columns,
    same_pads,
    sizes,
    window_of,
)
from graphport.passes.decompose.indexing import scatter_rows
from graphport.passes.decompose.registry import DECOMPOSITIONS, decomposition, plain_form


def named_padding(x: Tensor, kernel: Sequence[Size], window: Window, auto_pad: str = "NOTSET") -> str | None:
    """VALID or SAME, if the window's padding is one of the two that channels-last formats name."""
    if window.is_static and not any(window.pads):
        return "VALID"
    if auto_pad == "SAME_UPPER":
        return "SAME"
    same = same_pads(sizes(x, 2), kernel, window.strides, window.dilations)
    return "SAME" if window.is_static and list(window.pads) == same else None


def named_pool_padding(
    x: Tensor, kernel: Sequence[Size], window: Window, auto_pad: str, count_include_pad: int
) -> str | None:
    """As `named_padding`, for those formats' pools, which neither dilate nor count the padding in a mean."""
    padding = named_padding(x, kernel, window, auto_pad)
    if (padding == "SAME" and count_include_pad) or max(window.dilations) > 1:
        return None
    return padding


def with_height(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of a window over one axis, for the same window over an image of one row."""
    raised = dict(attributes)
    for name in attributes.keys() & {"dilations", "kernel_shape", "strides"}:
        raised[name] = [1, *attributes[name]]
    if "output_shape" in attributes:
        raised["output_shape"] = [1, attributes["output_shape"][-1]]
    if "output_padding" in attributes:
        raised["output_padding"] = [0, *attributes["output_padding"]]
    if "pads" in attributes:
        begin, end = attributes["pads"]
        raised["pads"] = [0, begin, 0, end]
    return raised


@plain_form("Conv")
def conv_of_images(x: Tensor, w: Tensor, b: Tensor | None = None, **attributes: Any) -> Tensor | None:
    """There are at least two spatial axes."""
    x.assume(w.known_shape and [None] * w.rank)
    if x.rank > 3:
        return None
    return op.Conv(x.unsqueeze(2), w.unsqueeze(2), b, **with_height(attributes)).squeeze(2)


@plain_form("ConvTranspose")
def conv_transpose_of_images(x: Tensor, w: Tensor, b: Tensor | None = None, **attributes: Any) -> Tensor | None:
    x.assume(w.known_shape and [None] * w.rank)
    if x.rank > 3:
        return None
    return op.ConvTranspose(x.unsqueeze(2), w.unsqueeze(2), b, **with_height(attributes)).squeeze(2)


@decomposition("Conv")
def conv_by_matmul(x: Tensor, w: Tensor, b: Tensor | None = None, **attributes: Any) -> Tensor:
    return convolution.convolve_patches(x, w, b, window_of(x, sizes(w, 2), **attributes))


DECOMPOSITIONS.add({"ConvTranspose": convolution.conv_transpose_by_conv})


@decomposition("Col2Im")
def col2im(columns: Tensor, image: Tensor, block: Tensor, **attributes: Any) -> Tensor:
    """Number the image's cells, cut the numbers into windows, and add each column's values at those numbers."""
    rank = int(image.size().const or len(attributes.get("strides") or attributes.get("dilations") or ()))
    image = vector([image[axis] for axis in range(rank)])
    kernel = [block[axis] for axis in range(rank)]
    count = image.prod()
    numbers = arange(1, count + 1).reshape(1, 1, image)
    places = patch_columns(numbers, kernel, window_of(numbers, kernel, **attributes)).reshape(-1)
    channels = columns.dim(1) / block.prod()
    planes = columns.reshape(columns.dim(0) * channels, places.size()).transpose()
    sums = scatter_rows(full([count + 1, planes.dim(1)], 0, columns.dtype), places, planes, "add")
    return sums[1:].transpose().reshape(columns.dim(0), channels, image)  # number 0 took the padding
