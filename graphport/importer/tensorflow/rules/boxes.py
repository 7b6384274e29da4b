"""Bounding boxes, as (top, left, bottom, right): suppressing, drawing and sampling them."""

from collections.abc import Sequence

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.tensorflow.driver import Importer
from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, concat, constant, op, vector, where
from graphport.maths import detection
from graphport.maths.axes import ranked, single
from graphport.maths.detection import Suppression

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
    rule = Suppression(limit, overlap, constant(_LOWEST) if floor is None else floor)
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
    numbers, final = detection.suppress_softly(
        ranked(boxes, 2), ranked(scores, 1), Suppression(limit, overlap, floor), sigma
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
    total = vector(limit)
    if pad_per_class:
        total = op.Min(total, vector(class_limit) * scores.dim(1))
    found = detection.detect(boxes, scores, Suppression(class_limit, overlap, floor), total)
    chosen = op.Clip(found.boxes, 0, 1) if clip_boxes else found.boxes
    return chosen, found.scores, single(found.classes), found.counts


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


@tf_rule("SampleDistortedBoundingBox")
def sample_v1(
    size: Tensor,
    boxes: Tensor,
    *,
    min_object_covered: float,
    aspect_ratio_range: Sequence[float],
    area_range: Sequence[float],
    max_attempts: int,
    importer: Importer,
) -> tuple[Tensor, Tensor, Tensor]:
    return sample(
        size,
        boxes,
        constant(min_object_covered),
        aspect_ratio_range=aspect_ratio_range,
        area_range=area_range,
        max_attempts=max_attempts,
        importer=importer,
    )


@tf_rule("SampleDistortedBoundingBoxV2", "StatelessSampleDistortedBoundingBox")
def sample(
    size: Tensor,
    boxes: Tensor,
    cover: Tensor,
    key: Tensor | None = None,
    *,
    aspect_ratio_range: Sequence[float],
    area_range: Sequence[float],
    max_attempts: int,
    importer: Importer,
) -> tuple[Tensor, Tensor, Tensor]:
    if not 0 < max_attempts <= _MOST_ATTEMPTS:
        raise Unsupported(f"its max_attempts must be from 1 to {_MOST_ATTEMPTS}, not {max_attempts}")
    shape = constant([4, max_attempts], np.int32)
    dtype = np.dtype(np.float32)
    if key is None:
        draws = importer.apply("RandomUniform", shape, dtype=dtype)
    else:
        draws = importer.apply("StatelessRandomUniform", shape, key, dtype=dtype)
    image = single(size[:2])
    corner, extent = detection.random_crop(image, boxes, draws, cover, aspect_ratio_range, area_range)
    box = concat([corner, corner + extent]) / concat([image, image])
    return vector(corner, 0).astype(size.dtype), vector(extent, -1).astype(size.dtype), box.reshape(1, 1, 4)
