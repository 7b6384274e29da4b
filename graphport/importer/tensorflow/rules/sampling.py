"""Ops that read an image at computed points: crops and projective transforms."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, arange, constant, full, op, stack, vector, where
from graphport.maths.axes import ranked, single
from graphport.maths.elementary import round_half_away


class Points:
    """Places in a batch of images of the shape `shape`. The image numbers, rows and columns broadcast together."""

    def __init__(self, shape: Tensor, images: Tensor, rows: Tensor, columns: Tensor) -> None:
        self.shape = vector(shape)
        self.images = images.astype(np.int64)
        self.rows = rows
        self.columns = columns

    def at(self, rows: Tensor, columns: Tensor) -> "Points":
        return Points(self.shape, self.images, rows, columns)

    def rounded(self) -> "Points":
        return self.at(round_half_away(self.rows), round_half_away(self.columns))

    def corners(self) -> Iterator[tuple["Points", Tensor, Tensor]]:
        """The four pixels around each point, each with its weight down and its weight across."""
        top = op.Floor(self.rows)
        left = op.Floor(self.columns)
        down = (self.rows - top)[..., None]
        across = (self.columns - left)[..., None]
        for row, row_weight in ((top, 1 - down), (op.Ceil(self.rows), down)):
            for column, column_weight in ((left, 1 - across), (op.Ceil(self.columns), across)):
                yield self.at(row, column), row_weight, column_weight

    def inside(self) -> Tensor:
        last_row = single(self.shape[1] - 1)
        last_column = single(self.shape[2] - 1)
        return ((self.rows >= 0) & (self.rows <= last_row)) & ((self.columns >= 0) & (self.columns <= last_column))

    def pixels(self) -> Tensor:
        """For whole coordinates, the numbers of the pixels in the batch; 0 for those outside."""
        rows = self.rows.astype(np.int64)
        columns = self.columns.astype(np.int64)
        return where(self.inside(), (self.images * self.shape[1] + rows) * self.shape[2] + columns, 0)

    def read(self, x: Tensor) -> Tensor:
        return x.reshape(self.shape[:3].prod(), x.dim(3))[self.pixels()]

    def keep(self, values: Tensor, fill: Any) -> Tensor:
        """`values`, but `fill` for the points outside."""
        return where(self.inside()[..., None], values, fill)


def _crop_points(shape: Tensor, boxes: Tensor, images: Tensor, size: Tensor) -> Points:
    def spaced(axis: int) -> Tensor:
        start = boxes[:, axis : axis + 1]
        end = boxes[:, axis + 2 : axis + 3]
        last = single(shape[axis + 1] - 1)
        count = size[axis]
        evenly = start * last + single(arange(count)) * ((end - start) * last / single(count - 1))
        return where(count > 1, evenly, 0.5 * (start + end) * last)

    boxes = boxes.reshape(-1, 4)
    return Points(shape, images.reshape(-1, 1, 1), spaced(0)[:, :, None], spaced(1)[:, None])


@tf_rule("CropAndResize")
def crop_and_resize(
    x: Tensor, boxes: Tensor, images: Tensor, size: Tensor, *, method: str, extrapolation_value: float
) -> Tensor:
    x = single(ranked(x, 4))
    points = _crop_points(x.dims(), boxes, images, size)
    if method == "nearest":
        return points.keep(points.rounded().read(x), extrapolation_value)
    crops = op.Sum(*(corner.read(x) * (down * across) for corner, down, across in points.corners()))
    return points.keep(crops, extrapolation_value)


@tf_rule("CropAndResizeGradImage")
def crop_grad_image(
    g: Tensor, boxes: Tensor, images: Tensor, shape: Tensor, *, method: str, T: np.dtype[Any]
) -> Tensor:
    g = ranked(g, 4)
    points = _crop_points(shape, boxes, images, g.dims(1, 3))
    g, total = points.keep(g, 0), full([points.shape[:3].prod(), g.dim(3)], 0, g.dtype)
    shares = [(points.rounded(), g)] if method == "nearest" else [(c, g * (a * b)) for c, a, b in points.corners()]
    for corner, share in shares:
        share = share.reshape(-1, g.dim(3))
        total = op.ScatterElements(total, corner.pixels().reshape(-1, 1).expand(share.dims()), share, reduction="add")
    return total.reshape(shape).astype(T)


@tf_rule("CropAndResizeGradBoxes")
def crop_grad_boxes(g: Tensor, x: Tensor, boxes: Tensor, images: Tensor) -> Tensor:
    g = ranked(g, 4)
    x = single(ranked(x, 4))
    points = _crop_points(x.dims(), boxes, images, g.dims(1, 3))
    corners = list(points.corners())
    g = points.keep(g, 0)
    (_, up, left), *_, (_, down, right) = corners
    a, b, c, d = (corner.read(x) for corner, _, _ in corners)
    slopes = (((c - a) * left + (d - b) * right) * g).sum([2, 3]), (((b - a) * up + (d - c) * down) * g).sum([1, 3])
    starts = []
    ends = []
    for axis, slope in enumerate(slopes, 1):
        count = g.dim(axis)
        slope = slope * single(x.dim(axis) - 1)
        share = where(count > 1, single(arange(count)) / single(count - 1), 0.5)
        starts.append((slope * (1 - share)).sum(1))
        ends.append((slope * share).sum(1))
    return stack(starts + ends, 1)


@tf_rule("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def projective_transform(
    x: Tensor, transforms: Tensor, size: Tensor, fill: Tensor | None = None, *, interpolation: str, fill_mode: str
) -> Tensor:
    if interpolation not in ("NEAREST", "BILINEAR") or fill_mode not in ("CONSTANT", "NEAREST", "REFLECT", "WRAP"):
        raise Unsupported(f"its interpolation is {interpolation!r} and its fill_mode {fill_mode!r}")
    x = ranked(x, 4)
    blank = constant(0, x.dtype) if fill is None else fill.astype(x.dtype)
    down = single(arange(size[0]))[:, None]
    across = single(arange(size[1]))
    t = op.Split(transforms.reshape(-1, 8, 1), axis=1, num_outputs=8, outputs=8)
    depth = t[6] * across + t[7] * down + 1
    rows = _fold((t[3] * across + t[4] * down + t[5]) / depth, single(x.dim(1)), fill_mode)
    columns = _fold((t[0] * across + t[1] * down + t[2]) / depth, single(x.dim(2)), fill_mode)
    points = Points(x.dims(), arange(x.dim(0))[:, None, None], rows, columns)

    def read(pixels: Points) -> Tensor:
        return pixels.keep(pixels.read(x), blank)

    if interpolation == "NEAREST":
        y = read(points.rounded())
    else:
        # Row by row, as in TensorFlow: an integer image shows any other rounding.
        (a, up, left), (b, _, right), (c, lower, _), (d, _, _) = points.corners()
        top, bottom = (left * single(read(p)) + right * single(read(q)) for p, q in ((a, b), (c, d)))
        y = (up * top + lower * bottom).astype(x.dtype)
    return where(depth.eq(0)[..., None], blank, y)


def _fold(x: Tensor, size: Tensor, mode: str) -> Tensor:
    """Bring coordinates that lie outside an axis back into it."""
    if mode == "CONSTANT":
        return x
    if mode == "REFLECT":
        period = 2 * size
        rest = x - op.Sign(x) * period * op.Floor(abs(x) / period)
        x = where(x < 0, where(rest < -size, rest + period, -rest - 1), where(rest >= size, period - rest - 1, rest))
    elif mode == "WRAP":
        turns = op.Floor(abs(x) / op.Max(size - 1, 1))
        x = where(x < 0, x + size * (turns + 1), where(x > size - 1, x - size * turns, x))
    return op.Clip(x, 0, size - 1)
