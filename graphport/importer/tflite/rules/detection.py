"""Non-maximum suppression, and the post-processing of the Object Detection API's models."""

import numpy as np

from graphport.errors import InvalidModel
from graphport.importer.tflite.driver import RULES
from graphport.ir import Tensor, concat, constant, op, where
from graphport.maths import detection, sorting
from graphport.maths.axes import index, ranked, scalar, single
from graphport.maths.detection import Suppression

_JUST_UNDER_ONE = np.nextafter(np.float32(1), np.float32(0))


@RULES.on("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def non_max_suppression(
    boxes: Tensor, scores: Tensor, limit: Tensor, overlap: Tensor, min_score: Tensor, sigma: Tensor | None = None
) -> list[Tensor]:
    """Results are padded to `limit`. Unlike in TensorFlow, an overlap that equals the threshold suppresses."""
    limit = index(scalar(limit))
    overlap = scalar(overlap)
    most = where(overlap > 0, limit, op.Min(limit, 1))
    rule = Suppression(most, overlap * _JUST_UNDER_ONE, scalar(min_score))
    softness = constant(0.0) if sigma is None else scalar(sigma)
    kept, final = detection.suppress_softly(boxes, scores, rule, softness, also_hard=True)
    if sigma is None:
        return [detection.padded(kept, limit), kept.size()]
    return [detection.padded(kept, limit), detection.padded(final, limit), kept.size()]


@RULES.on("TFLite_Detection_PostProcess", ignores=["_*"])
def post_process(
    offsets: Tensor,
    scores: Tensor,
    anchors: Tensor,
    *,
    y_scale: float,
    x_scale: float,
    h_scale: float,
    w_scale: float,
    num_classes: int,
    nms_score_threshold: float = 0,
    nms_iou_threshold: float,
    max_detections: int,
    max_classes_per_detection: int = 1,
    detections_per_class: int = 100,
    use_regular_nms: bool = False,
) -> list[Tensor]:
    """Boxes, classes, scores and their number, for one image. A first class beyond `num_classes` is the background."""
    if min(num_classes, max_detections, max_classes_per_detection) < 1:
        raise InvalidModel("its numbers of classes and detections must be positive")
    boxes = _decoded(ranked(offsets, 3).squeeze(0), ranked(anchors, 2), [y_scale, x_scale, h_scale, w_scale])
    scores = ranked(scores, 3).squeeze(0)[:, -num_classes:]
    least = np.nextafter(np.float32(nms_score_threshold), np.float32(-np.inf))  # it keeps a score that is equal
    limit = min(detections_per_class, max_detections) if use_regular_nms else max_detections
    rule = Suppression(constant(limit), constant(nms_iou_threshold, np.float32), constant(least))
    if use_regular_nms:
        found = detection.detect(boxes[None, None], scores.transpose()[None], rule, constant(max_detections))
    else:
        found = _by_best_class(boxes, scores, rule, min(max_classes_per_detection, num_classes))
        found = _spread(found, max_classes_per_detection)
    size = max_detections * max_classes_per_detection
    return [*(_filled(single(x), size) for x in (found.boxes, found.classes, found.scores)), single(found.counts)]


def _decoded(offsets: Tensor, anchors: Tensor, scales: list[float]) -> Tensor:
    """Corners, from anchors as (y, x, height, width) and offsets from them. Further columns are keypoints."""
    offsets = offsets[:, :4] / constant(scales, np.float32)
    centers = offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]
    halves = 0.5 * op.Exp(offsets[:, 2:]) * anchors[:, 2:]
    return concat([centers - halves, centers + halves], 1)


def _by_best_class(boxes: Tensor, scores: Tensor, rule: Suppression, count: int) -> detection.Detections:
    """Suppress across classes. Each box that is kept has its `count` best classes along the second axis."""
    kept = detection.suppress(boxes, scores.max(1), rule)
    best, classes = sorting.top_k(scores[kept], constant(count))
    return detection.Detections(boxes[kept][:, None].expand(1, count, 1), best, classes, kept.dims())


def _spread(found: detection.Detections, width: int) -> detection.Detections:
    """As one image's list, with `width` entries for each box."""

    def listed(x: Tensor) -> Tensor:
        x = _filled(x, width)
        return x.reshape(1, x.dim(0) * width, x.dims(2))

    return detection.Detections(listed(found.boxes), listed(found.scores), listed(found.classes), found.counts)


def _filled(x: Tensor, size: int) -> Tensor:
    """With zeros up to this size along the second axis."""
    if x.shape[1] == size:
        return x
    return op.Pad(x, concat([constant([0]), size - x.dims(1, 2)]), None, [1]).assume([x.shape[0], size, *x.shape[2:]])
