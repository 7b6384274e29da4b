"""The custom operators of MediaPipe's segmentation and landmark models."""

import math
from collections.abc import Sequence

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.tflite.driver import RULES
from graphport.importer.tflite.rules.layers import sliding, transpose_conv
from graphport.ir import (
    Tensor,
    any_of,
    arange,
    channels_first,
    channels_last,
    concat,
    constant,
    op,
    stack,
    vector,
    where,
)
from graphport.maths import elementary, pooling, windows
from graphport.maths.axes import ranked, single

_INDEX_MARGIN = 0.1  # indices are floats, with this added so that truncating them is safe


@RULES.on("Convolution2DTransposeBias")
def transpose_conv_bias(x: Tensor, w: Tensor, bias: Tensor, *, padding: str, stride_h: int, stride_w: int) -> Tensor:
    spatial = []
    for axis, stride in ((1, stride_h), (2, stride_w)):
        covered = (x.dim(axis) - 1) * stride + w.dim(axis)
        spatial.append(op.Min(covered, x.dim(axis) * stride) if padding == "SAME" else covered)
    shape = vector(x.dim(0), spatial, w.dim(0))
    return transpose_conv(shape, w, x, bias, padding=padding, stride_h=stride_h, stride_w=stride_w)


@RULES.on("MaxPoolingWithArgmax2D")
def max_pool_with_argmax(
    x: Tensor, *, padding: str, stride_h: int, stride_w: int, filter_height: int, filter_width: int
) -> list[Tensor]:
    """The second result says where in its window each maximum lies."""
    images = channels_first(ranked(x, 4))
    kernel = [filter_height, filter_width]
    window = sliding(padding, [stride_h, stride_w]).over(images, kernel)
    cells = windows.patches(images, kernel, window, -np.inf).swapaxes(3, 4)
    places = op.ArgMax(cells.reshape(cells.dims(0, 4), math.prod(kernel)), axis=4, keepdims=0)
    return [channels_last(pooling.max_pool(images, kernel, window)), channels_last(single(places) + _INDEX_MARGIN)]


@RULES.on("MaxUnpooling2D", ignores=["padding"])
def max_unpool(
    x: Tensor, places: Tensor, *, stride_h: int, stride_w: int, filter_height: int, filter_width: int
) -> Tensor:
    if (stride_h, stride_w) != (filter_height, filter_width):
        raise Unsupported("its strides differ from the size of its window")
    x = ranked(x, 4)
    cells = arange(filter_height * filter_width).reshape(filter_height, 1, filter_width, 1)
    is_chosen = places.astype(np.int64).unsqueeze(2, 4).eq(cells)
    spread = where(is_chosen, x.unsqueeze(2, 4), 0)
    return spread.reshape(x.dim(0), x.dim(1) * filter_height, x.dim(2) * filter_width, x.dim(3))


@RULES.on("Resampler")
def resampler(x: Tensor, points: Tensor) -> Tensor:
    return _sampled(ranked(x, 4), points)


# These cut a part of a face out of a feature map, and bring the landmarks found in it back. Matrices are [1, 4, 4].


@RULES.on("Landmarks2TransformMatrix")
def crop_matrix(
    landmarks: Tensor,
    *,
    subset_idxs: Sequence[int],
    left_rotation_idx: int,
    right_rotation_idx: int,
    target_rotation_radians: float,
    output_height: int,
    output_width: int,
    scale_x: float,
    scale_y: float,
    version: int,
) -> Tensor:
    """From the pixels of a crop to the image's. The crop is the box around some landmarks, turned to level two."""
    _require_second(version)
    points = landmarks.reshape(-1, 3)[:, :2]
    line = points[right_rotation_idx] - points[left_rotation_idx]
    angle = target_rotation_radians - elementary.atan2(line[1], line[0])
    cos = op.Cos(angle)
    sin = op.Sin(angle)
    turn_back = stack([cos, sin, -sin, cos]).reshape(2, 2)

    level = points[list(subset_idxs)] @ turn_back
    low = level.min(0)
    high = level.max(0)
    size = constant([output_width, output_height], np.float32)
    linear = turn_back * ((high - low) * constant([scale_x, scale_y], np.float32) / size)
    shift = (turn_back * ((low + high) / 2) - linear * (size / 2)).sum(1, keepdims=True)
    upper = concat([linear, constant(np.zeros((2, 1), np.float32)), shift], 1)
    return concat([upper, constant(np.eye(4, dtype=np.float32)[2:])])[None]


@RULES.on("TransformTensorBilinear")
def crop(x: Tensor, matrix: Tensor, *, output_height: int, output_width: int, version: int) -> Tensor:
    """A pixel whose center falls outside the image's outermost centers is 0."""
    _require_second(version)
    columns = single(arange(output_width)).expand(output_height, 1)
    rows = single(arange(output_height))[:, None].expand(1, output_width)
    points = _transformed(stack([columns, rows], 2)[None] + 0.5, matrix) - 0.5
    last = single(ranked(x, 4).dims()[[2, 1]] - 1)
    return where(any_of((points < 0) | (points > last), 3, keepdims=True), 0, _sampled(x, points))


@RULES.on("TransformLandmarks")
def transform_landmarks(landmarks: Tensor, matrix: Tensor, *, version: int) -> Tensor:
    _require_second(version)
    return concat([_transformed(landmarks[..., :2], matrix), landmarks[..., 2:]], -1)


def _transformed(points: Tensor, matrix: Tensor) -> Tensor:
    rows = matrix.reshape(4, 4)[:2]
    return points @ rows[:, :2].transpose() + rows[:, 3]


def _sampled(x: Tensor, points: Tensor) -> Tensor:
    """Interpolate at points given as (x, y) in pixels, with zeros around the image."""
    grid = (2 * points + 1) / single(x.dims()[[2, 1]]) - 1
    return channels_last(op.GridSample(channels_first(x), grid))


def _require_second(version: int) -> None:
    if version != 2:
        raise Unsupported(f"graphport implements version 2 of this operator, not {version}")
