"""Reading images, [batch, height, width, channels], at computed points: crops and projective transforms."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from graphport.ir import Tensor, arange, full, op, stack, vector, where
from graphport.maths.arithmetic import is_finite
from graphport.maths.axes import single
from graphport.maths.checks import checked, in_range
from graphport.maths.elementary import lerp, round_half_away


class Fill(enum.Enum):
    """What lies beyond an image's edges."""

    CONSTANT = enum.auto()
    NEAREST = enum.auto()
    REFLECT = enum.auto()
    WRAP = enum.auto()


class Corner(NamedTuple):
    """One of the four pixels around each point, and its weights in a bilinear interpolation."""

    points: Points
    row_weight: Tensor
    column_weight: Tensor


@dataclass(frozen=True)
class Points:
    """Places in a batch of images that has this `shape`. The image numbers, rows and columns broadcast together."""

    shape: Tensor
    images: Tensor
    rows: Tensor
    columns: Tensor

    def rounded(self) -> Points:
        return replace(self, rows=round_half_away(self.rows), columns=round_half_away(self.columns))

    def corners(self) -> list[Corner]:
        """Top left, top right, bottom left and bottom right."""
        top = op.Floor(self.rows)
        left = op.Floor(self.columns)
        down = (self.rows - top)[..., None]
        across = (self.columns - left)[..., None]
        rows = [(top, 1 - down), (op.Ceil(self.rows), down)]
        columns = [(left, 1 - across), (op.Ceil(self.columns), across)]
        return [
            Corner(replace(self, rows=row, columns=column), row_weight, column_weight)
            for row, row_weight in rows
            for column, column_weight in columns
        ]

    def inside(self) -> Tensor:
        rows_inside = (self.rows >= 0) & (self.rows <= single(self.shape[1] - 1))
        columns_inside = (self.columns >= 0) & (self.columns <= single(self.shape[2] - 1))
        return rows_inside & columns_inside

    def pixels(self) -> Tensor:
        """For whole coordinates, the numbers of the pixels in the batch; 0 for those outside."""
        rows = self.rows.astype(np.int64)
        columns = self.columns.astype(np.int64)
        return where(self.inside(), (self.images * self.shape[1] + rows) * self.shape[2] + columns, 0)

    def read(self, x: Tensor) -> Tensor:
        return x.reshape(self.shape[:3].prod(), x.dim(3))[self.pixels()]

    def keep(self, values: Tensor, fill: Tensor | float) -> Tensor:
        """`values`, but `fill` for the points outside."""
        return where(self.inside()[..., None], values, fill)


# A crop is a box (top, left, bottom, right, from 0 to 1) and the number of the image that it is in.


def crop_and_resize(x: Tensor, boxes: Tensor, images: Tensor, size: Tensor, nearest: bool, fill: float = 0) -> Tensor:
    points = _crop_points(x.dims(), boxes, images, size)
    if nearest:
        return points.keep(points.rounded().read(x), fill)
    corners = points.corners()
    top_left, top_right, bottom_left, bottom_right = (corner.points.read(x) for corner in corners)
    _, down, across = corners[-1]
    return points.keep(lerp(lerp(top_left, top_right, across), lerp(bottom_left, bottom_right, across), down), fill)


def crop_image_gradient(g: Tensor, boxes: Tensor, images: Tensor, shape: Tensor, nearest: bool) -> Tensor:
    points = _crop_points(shape, boxes, images, g.dims(1, 3))
    channels = g.dim(3)
    g = points.keep(g, 0)
    total = full([points.shape[:3].prod(), channels], 0, g.dtype)
    if nearest:
        shares = [(points.rounded(), g)]
    else:
        shares = [(corner.points, g * (corner.row_weight * corner.column_weight)) for corner in points.corners()]
    for targets, share in shares:
        rows = share.reshape(-1, channels)
        pixels = targets.pixels().reshape(-1, 1).expand(rows.dims())
        total = op.ScatterElements(total, pixels, rows, reduction="add")
    return total.reshape(shape)


def crop_boxes_gradient(g: Tensor, x: Tensor, boxes: Tensor, images: Tensor) -> Tensor:
    points = _crop_points(x.dims(), boxes, images, g.dims(1, 3))
    corners = points.corners()
    g = points.keep(g, 0)
    _, up, left = corners[0]
    _, down, right = corners[-1]
    top_left, top_right, bottom_left, bottom_right = (corner.points.read(x) for corner in corners)
    downward_slope = (bottom_left - top_left) * left + (bottom_right - top_right) * right
    rightward_slope = (top_right - top_left) * up + (bottom_right - bottom_left) * down
    by_row = (downward_slope * g).sum([2, 3])
    by_column = (rightward_slope * g).sum([1, 3])
    starts = []
    ends = []
    for axis, slopes in enumerate([by_row, by_column], 1):
        count = g.dim(axis)
        slopes = slopes * single(x.dim(axis) - 1)
        share_of_end = where(count > 1, single(arange(count)) / single(count - 1), 0.5)
        starts.append((slopes * (1 - share_of_end)).sum(1))
        ends.append((slopes * share_of_end).sum(1))
    return stack(starts + ends, 1)


def _crop_points(shape: Tensor, boxes: Tensor, images: Tensor, size: Tensor) -> Points:
    boxes = checked(boxes, is_finite(boxes), "the boxes must be finite").reshape(-1, 4)
    boxes = checked(boxes, size > 0, "the crop size must be positive")

    def spaced(axis: int) -> Tensor:
        start = boxes[:, axis : axis + 1]
        end = boxes[:, axis + 2 : axis + 3]
        last = single(shape[axis + 1] - 1)
        count = size[axis]
        step = (end - start) * last / single(count - 1)
        return where(count > 1, start * last + single(arange(count)) * step, 0.5 * (start + end) * last)

    images = in_range(images, shape[0], "box indices").reshape(-1, 1, 1).astype(np.int64)
    return Points(vector(shape), images, spaced(0)[:, :, None], spaced(1)[:, None])


def projective_transform(
    x: Tensor, transforms: Tensor, size: Tensor, nearest: bool, fill: Fill, blank: Tensor
) -> Tensor:
    """A transform is the first 8 entries of a 3 × 3 matrix that takes (column, row, 1) to a place in x.

    There is one for each image, or one for all. `blank` is the value of `Fill.CONSTANT`.
    """
    transforms = checked(transforms, size > 0, "the output size must be positive")
    down = single(arange(size[0]))[:, None]
    across = single(arange(size[1]))
    t = op.Split(transforms.reshape(-1, 8, 1), axis=1, num_outputs=8, outputs=8)
    depth = t[6] * across + t[7] * down + 1
    rows = (t[3] * across + t[4] * down + t[5]) / depth
    columns = (t[0] * across + t[1] * down + t[2]) / depth
    rows = _folded(rows, single(x.dim(1)), fill)
    columns = _folded(columns, single(x.dim(2)), fill)
    points = Points(x.dims(), arange(x.dim(0))[:, None, None], rows, columns)

    def read(pixels: Points) -> Tensor:
        return pixels.keep(pixels.read(x), blank)

    def between(left: Corner, right: Corner) -> Tensor:
        return left.column_weight * single(read(left.points)) + right.column_weight * single(read(right.points))

    if nearest:
        y = read(points.rounded())
    else:
        # Row by row: an integer image shows the rounding of any other order.
        top_left, top_right, bottom_left, bottom_right = points.corners()
        top = between(top_left, top_right)
        bottom = between(bottom_left, bottom_right)
        y = (top_left.row_weight * top + bottom_left.row_weight * bottom).astype(x.dtype)
    return where(depth.eq(0)[..., None], blank, y)


def _folded(x: Tensor, size: Tensor, fill: Fill) -> Tensor:
    """Bring coordinates that lie outside an axis back into it."""
    if fill is Fill.CONSTANT:
        return x
    if fill is Fill.REFLECT:
        period = 2 * size
        rest = x - op.Sign(x) * period * op.Floor(abs(x) / period)
        from_before = where(rest < -size, rest + period, -rest - 1)
        from_after = where(rest >= size, period - rest - 1, rest)
        x = where(x < 0, from_before, from_after)
    elif fill is Fill.WRAP:
        turns = op.Floor(abs(x) / op.Max(size - 1, 1))
        from_before = x + size * (turns + 1)
        from_after = where(x > size - 1, x - size * turns, x)
        x = where(x < 0, from_before, from_after)
    return op.Clip(x, 0, size - 1)
