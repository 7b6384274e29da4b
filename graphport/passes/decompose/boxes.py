"""Non-maximum suppression."""

from __future__ import annotations

import numpy as np

from graphport.ir import Iteration, Tensor, concat, constant, full, loop, op, stack
from graphport.passes.decompose.registry import fixed, plain_form


@plain_form("NonMaxSuppression")
def suppress_within_one_class(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    least: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor | None:
    """There is one image and one class, boxes are given by their corners, and all three limits are there."""
    has_limits = most is not None and overlap is not None and least is not None
    if has_limits and not center_point_box and scores.known_shape is not None and scores.shape[:2] == (1, 1):
        return None
    if center_point_box:
        centers = boxes[..., :2]
        halves = boxes[..., 2:] / 2
        boxes = concat([centers - halves, centers + halves], -1)
    limits = [_limit(most, 0), _limit(overlap, 0.0), _limit(least, -np.inf)]
    classes = scores.dim(1)

    def selected(i: Tensor) -> Tensor:
        image = i / classes
        label = i % classes
        class_scores = scores[image][label].unsqueeze(0, 1).assume([1, 1, None])
        rows = op.NonMaxSuppression(boxes[image].unsqueeze(0), class_scores, *limits)
        return rows + stack([image, label, constant(0)])

    def step(i: Tensor, found: Tensor) -> Iteration:
        return None, [concat([found, selected(i)])], []

    trips = scores.dim(0) * classes
    if trips.const == 1:
        return selected(constant(0))
    return loop(step, [full([0, 3], 0, np.int64)], trips=trips)[0]


def _limit(given: Tensor | None, default: float) -> Tensor:
    return constant(default) if given is None else fixed(given).reshape()


def as_selection(kept: Tensor) -> Tensor:
    """The result of the plain form, from the numbers of the boxes that are kept."""
    return op.Pad(kept.astype(np.int64).unsqueeze(1), [0, 2, 0, 0])
