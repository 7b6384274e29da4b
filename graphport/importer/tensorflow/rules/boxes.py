"""Bounding boxes, as (top, left, bottom, right): suppressing, drawing and sampling them."""

from collections.abc import Sequence

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.tensorflow.registry import tf_rule
from graphport.importer.tensorflow.rules.random import seeded
from graphport.ir import Tensor, concat, constant, op, vector, where
from graphport.maths import detection
from graphport.maths.axes import ranked, single
from graphport.maths.checks import checked, non_negative
from graphport.maths.detection import Suppression
from graphport.maths.random import Source, Stateful

_LOWEST = float(np.finfo(np.float32).min)
_MOST_ATTEMPTS = 1 << 16
_COLORS: list[list[float]] = [
    [1, 1, 0],  # yellow
    [0, 0, 1],  # blue
    [1, 0, 0],  # red
    [0, 1, 0],  # lime
    [0.5, 0, 0.5],  # purple
    [0.5, 0.5, 0],  # olive
    [0.5, 0, 0],  # maroon
    [0, 0, 0.5],  # navy
    [0, 1, 1],  # aqua
    [1, 0, 1],  # fuchsia
]


@tf_rule("NonMaxSuppression")
def suppress_v1(boxes: Tensor, scores: Tensor, limit: Tensor, *, iou_threshold: float) -> Tensor:
    return suppress(boxes, scores, limit, constant(iou_threshold))[0]


@tf_rule("NonMaxSuppressionV2", "NonMaxSuppressionV3", "NonMaxSuppressionV4")
def suppress(
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor,
    overlap: Tensor,
    floor: Tensor | None = None,
    *,
    pad_to_max_output_size: bool = False,
) -> tuple[Tensor, Tensor]:
    rule = _suppression(limit, overlap, constant(_LOWEST) if floor is None else floor)
    kept = detection.suppress(ranked(boxes, 2), ranked(scores, 1), rule)
    numbers = kept.astype(np.int32)
    if pad_to_max_output_size:
        numbers = detection.padded(numbers, limit)
    return numbers, kept.dim(0).astype(np.int32)


@tf_rule("NonMaxSuppressionV5")
def suppress_softly(
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor,
    overlap: Tensor,
    floor: Tensor,
    sigma: Tensor,
    *,
    pad_to_max_output_size: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    scores = checked(scores, sigma >= 0, "soft_nms_sigma must not be negative")
    numbers, final = detection.suppress_softly(
        ranked(boxes, 2), ranked(scores, 1), _suppression(limit, overlap, floor), sigma
    )
    count = numbers.dim(0).astype(np.int32)
    if pad_to_max_output_size:
        numbers = detection.padded(numbers, limit)
        final = detection.padded(final, limit)
    return numbers, final, count


@tf_rule("NonMaxSuppressionWithOverlaps")
def suppress_by_overlaps(overlaps: Tensor, scores: Tensor, limit: Tensor, overlap: Tensor, floor: Tensor) -> Tensor:
    return detection.suppress_by_overlaps(overlaps, ranked(scores, 1), Suppression(limit, overlap, floor)).astype(
        np.int32
    )


@tf_rule("CombinedNonMaxSuppression")
def suppress_combined(
    boxes: Tensor,
    scores: Tensor,
    class_limit: Tensor,
    limit: Tensor,
    overlap: Tensor,
    floor: Tensor,
    *,
    pad_per_class: bool,
    clip_boxes: bool,
) -> tuple[Tensor, ...]:
    boxes = ranked(boxes, 4).swapaxes(1, 2)
    scores = ranked(scores, 3).swapaxes(1, 2)
    scores = checked(scores, (class_limit > 0) & (limit > 0), "the numbers of boxes to keep must be positive")
    total = vector(limit)
    if pad_per_class:
        total = op.Min(total, vector(class_limit) * scores.dim(1))
    found = detection.detect(boxes, scores, Suppression(class_limit, overlap, floor), total)
    chosen = op.Clip(found.boxes, 0, 1) if clip_boxes else found.boxes
    return chosen, found.scores, single(found.classes), found.counts


def _suppression(limit: Tensor, overlap: Tensor, floor: Tensor) -> Suppression:
    overlap = checked(overlap, (overlap >= 0) & (overlap <= 1), "iou_threshold must be from 0 to 1")
    return Suppression(non_negative(limit, "max_output_size"), overlap, floor)


@tf_rule("DrawBoundingBoxes", "DrawBoundingBoxesV2")
def draw(images: Tensor, boxes: Tensor, colors: Tensor | None = None) -> Tensor:
    images = ranked(images, 4)
    boxes = ranked(boxes, 3)
    depth = images.dim(3)
    palette = constant([[*color, 1.0] for color in _COLORS])
    palette = where(depth.eq(1), 1, palette)[:, :depth]
    period = constant(len(_COLORS))
    if colors is not None and 0 not in ranked(colors, 2).shape:
        period = where(colors.dim(0) > 0, colors.dim(0), period)
        palette = concat([colors[:, :depth].reshape(colors.dim(0), depth), palette])
    return detection.draw(images, boxes, lambda box: palette[box % period])


@tf_rule("SampleDistortedBoundingBox", "SampleDistortedBoundingBoxV2", "StatelessSampleDistortedBoundingBox")
def sample(
    size: Tensor,
    boxes: Tensor,
    cover: Tensor | None = None,
    key: Tensor | None = None,
    *,
    aspect_ratio_range: Sequence[float],
    area_range: Sequence[float],
    max_attempts: int,
    use_image_if_no_bounding_boxes: bool,
    min_object_covered: float = 0,
    seed: int = 0,
    seed2: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    if not 0 < max_attempts <= _MOST_ATTEMPTS:
        raise Unsupported(f"its max_attempts must be from 1 to {_MOST_ATTEMPTS}, not {max_attempts}")
    if cover is None:
        cover = constant(min_object_covered)
    if not use_image_if_no_bounding_boxes:
        boxes = checked(boxes, boxes.size() > 0, "there must be a bounding box")
    boxes = checked(boxes, (boxes >= 0) & (boxes <= 1), "the boxes' coordinates must be from 0 to 1")
    source: Source = Stateful.of(seed, seed2) if key is None else seeded(key)
    draws = source.uniform([4, max_attempts], np.dtype(np.float32))
    image = single(size[:2])
    corner, extent = detection.random_crop(image, boxes, draws, cover, aspect_ratio_range, area_range)
    box = concat([corner, corner + extent]) / concat([image, image])
    return vector(corner, 0).astype(size.dtype), vector(extent, -1).astype(size.dtype), box.reshape(1, 1, 4)
