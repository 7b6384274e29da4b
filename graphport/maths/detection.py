"""Bounding boxes, as (top, left, bottom, right): suppressing, drawing and sampling them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphport.ir import Iteration, Tensor, any_of, arange, concat, constant, full, loop, op, stack, vector, where
from graphport.maths.axes import single


@dataclass(frozen=True)
class Suppression:
    """Which boxes non-maximum suppression keeps."""

    limit: Tensor  # at most so many of a class,
    max_overlap: Tensor  # whose intersection over union with each better one is at most this,
    min_score: Tensor  # and whose score is above this


class Detections(NamedTuple):
    """Each image's best boxes of all classes, padded with zeros."""

    boxes: Tensor
    scores: Tensor
    classes: Tensor
    counts: Tensor


def suppress(boxes: Tensor, scores: Tensor, rule: Suppression) -> Tensor:
    """The numbers of the boxes that are kept, the best first."""
    return suppress_batch(boxes[None], scores[None, None], rule)[:, 2]


def suppress_batch(boxes: Tensor, scores: Tensor, rule: Suppression) -> Tensor:
    """For scores as [image, class, box], such a triple for each box that is kept."""
    max_overlap = single(rule.max_overlap).reshape(1)
    min_score = single(rule.min_score).reshape(1)
    return op.NonMaxSuppression(single(boxes), single(scores), vector(rule.limit), max_overlap, min_score)


def suppress_softly(
    boxes: Tensor, scores: Tensor, rule: Suppression, sigma: Tensor, also_hard: bool = False
) -> tuple[Tensor, Tensor]:
    """The kept boxes and their final scores. A positive `sigma` lowers an overlapping box's score.

    Such a box is then kept however far it overlaps, unless `also_hard`.
    """
    if sigma.const is not None and sigma.const == 0:
        kept = suppress(boxes, scores, rule).astype(np.int32)
        return kept, scores[kept]
    boxes = single(boxes)
    low = op.Min(boxes[:, :2], boxes[:, 2:])
    high = op.Max(boxes[:, :2], boxes[:, 2:])
    areas = (high - low).prod(1)
    is_soft = sigma > 0

    def effect(best: Tensor) -> tuple[Tensor, Tensor]:
        intersections = op.Max(op.Min(high, high[best]) - op.Max(low, low[best]), 0).prod(1)
        overlaps = where(intersections > 0, intersections / (areas + areas[best] - intersections), 0)
        decay = where(is_soft, -0.5 / single(sigma), 0)
        stays = overlaps <= single(rule.max_overlap)
        return op.Exp(decay * overlaps * overlaps), stays if also_hard else stays | is_soft

    kept, final = _select_greedily(single(scores), rule.limit, single(rule.min_score), effect)
    return kept, final.astype(scores.dtype)


def suppress_by_overlaps(overlaps: Tensor, scores: Tensor, rule: Suppression) -> Tensor:
    """`suppress`, given every pair's overlap in place of the boxes."""

    def effect(best: Tensor) -> tuple[Tensor, Tensor]:
        return constant(1.0), ~(overlaps[:, best] > rule.max_overlap)

    return _select_greedily(scores, rule.limit, rule.min_score, effect)[0]


def detect(boxes: Tensor, scores: Tensor, rule: Suppression, total: Tensor) -> Detections:
    """Suppress within each class, and keep each image's `total` best.

    Scores are [image, class, box]. Boxes are [image, set, box, 4], with one set for all classes or one for each.
    """
    batch = scores.dim(0)
    classes = scores.dim(1)
    count = scores.dim(2)
    sets = batch * boxes.dim(1)
    classes_per_set = classes / boxes.dim(1)
    kept = suppress_batch(boxes.reshape(sets, count, 4), scores.reshape(sets, classes_per_set, count), rule)
    positions = (kept[:, 0] * classes_per_set + kept[:, 1]) * count + kept[:, 2]
    survivors = op.ScatterElements(full(scores.size(), -np.inf, np.float32), positions, scores.reshape(-1)[positions])

    padding = full([batch, total], -np.inf, np.float32)
    survivors = concat([survivors.reshape(batch, classes * count), padding], 1)
    best, positions = op.TopK(survivors, vector(total), axis=1)
    is_found = best > -np.inf
    width = op.Max(count, 1)
    labels = where(is_found, positions / width, 0)
    rows = where(is_found, positions % width, count)
    blank_box = full([boxes.dims(0, 2), 1, 4], 0, np.float32)
    chosen = op.GatherND(concat([boxes, blank_box], 2), stack([labels / classes_per_set, rows], 2), batch_dims=1)
    return Detections(chosen, where(is_found, best, 0), labels, is_found.astype(np.int32).sum(1))


def padded(x: Tensor, size: Tensor) -> Tensor:
    """A vector of at most `size` elements, filled up with zeros."""
    return concat([x, full(size, 0, x.dtype)])[:size].reshape(size)


def _select_greedily(
    scores: Tensor, limit: Tensor, min_score: Tensor, effect: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """The chosen boxes and their final scores. `effect(box)` gives the others' score factors, and which stay."""

    def choose(_: Tensor, current: Tensor, alive: Tensor, kept: Tensor) -> Iteration:
        # Lowering a negative score raises it, but that does not move the box up the queue.
        best = op.ArgMax(where(alive, op.Min(scores, current), -np.inf), keepdims=0)
        factors, stays = effect(best)
        alive &= ~arange(scores.dim(0)).eq(best)
        current = where(alive, current * factors, current).assume(scores.shape)
        alive = (alive & stays & (current > min_score)).assume(scores.shape)
        return any_of(alive), [current, alive, concat([kept, best[None]])], []

    alive = scores > min_score
    final, _, kept = loop(choose, [scores, alive, constant([], np.int64)], trips=limit, condition=any_of(alive))
    return kept.astype(np.int32), final[kept]


def draw(images: Tensor, boxes: Tensor, color_of: Callable[[Tensor], Tensor]) -> Tensor:
    """Outline [image, box, 4], whose coordinates run from 0 to 1, on images that have their channels last."""
    rows = arange(images.dim(1))[:, None, None]
    columns = arange(images.dim(2))[:, None]
    last_pixel = single(images.dims()[[1, 2, 1, 2]] - 1)
    corners = (boxes * last_pixel).astype(np.int64)

    def draw_one(i: Tensor, canvas: Tensor) -> Iteration:
        top, left, bottom, right = (corners[:, i, k, None, None, None] for k in range(4))
        is_within = (rows >= top) & (rows <= bottom) & (columns >= left) & (columns <= right)
        is_on_edge = rows.eq(top) | rows.eq(bottom) | columns.eq(left) | columns.eq(right)
        return None, [where(is_within & is_on_edge, color_of(i).astype(images.dtype), canvas)], []

    return loop(draw_one, [images], trips=boxes.dim(1))[0].assume(images.shape)


def random_crop(
    image: Tensor,
    boxes: Tensor,
    draws: Tensor,
    min_covered: Tensor,
    aspect_range: Sequence[float],
    area_range: Sequence[float],
) -> tuple[Tensor, Tensor]:
    """The corner and the size of a crop that covers enough of some box; failing that, of the whole image.

    `image` is its height and width, as floats. `draws` is uniform, [4, attempts]; the first that succeeds is taken.
    """
    aspect = draws[0] * (aspect_range[1] - aspect_range[0]) + aspect_range[0]
    extent, fits = _crop_sizes(image, aspect, area_range, draws[1])
    corner = op.Floor(draws[2:].transpose() * (image - extent))

    whole_image = where(boxes.size().eq(0), constant([[0.0, 0.0, 1.0, 1.0]]), 0)  # stands in for missing boxes
    objects = op.Floor(concat([boxes.reshape(-1, 4), whole_image]) * concat([image, image]))
    low = objects[:, :2]
    high = objects[:, 2:]
    areas = (high - low).prod(1)
    intersections = op.Max(op.Min((corner + extent)[:, None], high) - op.Max(corner[:, None], low), 0).prod(2)
    succeeds = fits & any_of((areas >= 1) & (intersections / areas >= min_covered), 1)
    first = op.ArgMax(concat([succeeds.astype(np.int32), constant([1], np.int32)]), keepdims=0)
    return concat([corner, constant([[0.0, 0.0]])])[first], concat([extent, image[None]])[first]


def _crop_sizes(image: Tensor, aspect: Tensor, area_range: Sequence[float], draws: Tensor) -> tuple[Tensor, Tensor]:
    """A height and width for each aspect ratio, and whether they meet the limits."""
    min_area = area_range[0] * image[1] * image[0]
    max_area = area_range[1] * image[1] * image[0]

    def width_at(height: Tensor) -> Tensor:
        return op.Round(height * aspect)

    at_full_width = op.Floor((image[1] + 0.5) / aspect)
    at_full_width -= single(width_at(at_full_width) > image[1])
    tallest = op.Min(op.Round(op.Sqrt(max_area / aspect)), at_full_width, image[0])
    shortest = op.Min(op.Round(op.Sqrt(min_area / aspect)), tallest)
    height = shortest + op.Floor(draws * (tallest - shortest + 1))
    height += single(height * width_at(height) < min_area)
    height -= single(height * width_at(height) > max_area)
    extent = stack([height, width_at(height)], 1)
    areas = extent.prod(1)
    is_misfit = any_of((extent > image) | (extent < 1), 1)
    return extent, (areas >= min_area) & (areas <= max_area) & ~is_misfit
