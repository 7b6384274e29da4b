"""Ops on boxes."""

from __future__ import annotations

import numpy as np

from graphport.exporter.tensorflow.ops import tf
from graphport.exporter.tensorflow.registry import composite, setting
from graphport.ir import Tensor, concat, constant, full, loop, op, stack

_Step = tuple[None, list[Tensor], list[Tensor]]


@composite("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    least: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    """TensorFlow's takes one image and one class at a time."""
    if center_point_box:
        centers = boxes[..., :2]
        halves = boxes[..., 2:] / 2
        boxes = concat([centers - halves, centers + halves], -1)
    given = zip((most, overlap, least), (0, 0.0, -np.inf))
    most, overlap, least = (constant(default) if x is None else setting(x).reshape() for x, default in given)
    most = op.Clip(most, 0, boxes.dim(1))
    classes = scores.dim(1)

    def step(i: Tensor, found: Tensor) -> _Step:
        image = i / classes
        label = i % classes
        kept = tf.NonMaxSuppressionV3(boxes[image], scores[image][label], most, overlap, least).assume([None])
        rows = stack([image.expand(kept.dims()), label.expand(kept.dims()), kept.astype(np.int64)], 1)
        return None, [concat([found, rows])], []

    none = full([0, 3], 0, np.int64)
    trips = scores.dim(0) * classes
    return step(constant(0), none)[1][0] if trips.const == 1 else loop(step, [none], trips=trips)[0]
