"""Ops that read an image at computed points: crops and projective transforms."""

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, constant
from graphport.maths import warping
from graphport.maths.axes import ranked, single
from graphport.maths.warping import Fill


@tf_rule("CropAndResize")
def crop_and_resize(
    x: Tensor, boxes: Tensor, images: Tensor, size: Tensor, *, method: str, extrapolation_value: float
) -> Tensor:
    return warping.crop_and_resize(single(ranked(x, 4)), boxes, images, size, method == "nearest", extrapolation_value)


@tf_rule("CropAndResizeGradImage")
def crop_grad_image(g: Tensor, boxes: Tensor, images: Tensor, shape: Tensor, *, method: str, T: np.dtype) -> Tensor:
    return warping.crop_image_gradient(ranked(g, 4), boxes, images, shape, method == "nearest").astype(T)


@tf_rule("CropAndResizeGradBoxes", ignores=["method"])  # which can only be "bilinear"
def crop_grad_boxes(g: Tensor, x: Tensor, boxes: Tensor, images: Tensor) -> Tensor:
    return warping.crop_boxes_gradient(ranked(g, 4), single(ranked(x, 4)), boxes, images)


@tf_rule("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def projective_transform(
    x: Tensor, transforms: Tensor, size: Tensor, fill: Tensor | None = None, *, interpolation: str, fill_mode: str
) -> Tensor:
    if interpolation not in ("NEAREST", "BILINEAR") or fill_mode not in Fill.__members__:
        raise Unsupported(f"its interpolation is {interpolation!r} and its fill_mode {fill_mode!r}")
    blank = constant(0, x.dtype) if fill is None else fill.astype(x.dtype)
    nearest = interpolation == "NEAREST"
    return warping.projective_transform(ranked(x, 4), transforms, size, nearest, Fill[fill_mode], blank)
