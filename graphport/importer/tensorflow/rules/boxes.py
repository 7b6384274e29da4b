"""Bounding boxes, as (top, left, bottom, right): suppressing, drawing and sampling them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.tensorflow.driver import Importer
from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, any_of, arange, concat, constant, full, loop, op, stack, vector, where
from graphport.maths.axes import ranked, single

_LOWEST = float(np.finfo(np.float32).min)
_MOST_ATTEMPTS = 1 << 16
_COLOURS: list[list[float]] = [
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
    floor = constant(_LOWEST) if floor is None else floor
    kept = _suppress(ranked(boxes, 2)[None], ranked(scores, 1)[None, None], limit, overlap, floor)[:, 2]
    return _padded(kept.astype(np.int32), limit, pad_to_max_output_size), kept.dim(0).astype(np.int32)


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
    boxes = single(ranked(boxes, 2))
    scores = ranked(scores, 1)
    if sigma.const is not None and sigma.const == 0:
        kept = suppress(boxes, scores, limit, overlap, floor)[0]
        final = scores[kept]
    else:
        low = op.Min(boxes[:, :2], boxes[:, 2:])
        high = op.Max(boxes[:, :2], boxes[:, 2:])
        areas = (high - low).prod(1)
        is_soft = sigma > 0

        def effect(best: Tensor) -> tuple[Tensor, Tensor]:
            common = op.Max(op.Min(high, high[best]) - op.Max(low, low[best]), 0).prod(1)
            ratio = where(common > 0, common / (areas + areas[best] - common), 0)
            weights = op.Exp(where(is_soft, -0.5 / single(sigma), 0) * ratio * ratio)
            return weights, is_soft | (ratio <= single(overlap))

        kept, final = _select_greedily(single(scores), limit, single(floor), effect)
    pad = pad_to_max_output_size
    return _padded(kept, limit, pad), _padded(final.astype(scores.dtype), limit, pad), kept.dim(0).astype(np.int32)


@tf_rule("NonMaxSuppressionWithOverlaps")
def suppress_by_overlaps(overlaps: Tensor, scores: Tensor, limit: Tensor, overlap: Tensor, floor: Tensor) -> Tensor:
    def effect(best: Tensor) -> tuple[Tensor, Tensor]:
        return constant(1.0), ~(overlaps[:, best] > overlap)

    return _select_greedily(ranked(scores, 1), limit, floor, effect)[0]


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
    batch = scores.dim(0)
    classes = scores.dim(1)
    count = scores.dim(2)
    # Boxes come in one set for all classes, or in one for each; every set is an image to ONNX.
    sets = batch * boxes.dim(1)
    sharing = classes / boxes.dim(1)
    kept = _suppress(boxes.reshape(sets, count, 4), scores.reshape(sets, sharing, count), class_limit, overlap, floor)
    cells = (kept[:, 0] * sharing + kept[:, 1]) * count + kept[:, 2]
    survivors = op.ScatterElements(full(scores.size(), -np.inf, np.float32), cells, scores.reshape(-1)[cells])

    total = op.Min(vector(limit), vector(class_limit) * classes) if pad_per_class else vector(limit)
    survivors = concat([survivors.reshape(batch, classes * count), full([batch, total], -np.inf, np.float32)], 1)
    best, cells = op.TopK(survivors, total, axis=1)
    valid = best > -np.inf
    width = op.Max(count, 1)
    labels = where(valid, cells / width, 0)
    rows = where(valid, cells % width, count)
    boxes = concat([boxes, full([boxes.dims(0, 2), 1, 4], 0, np.float32)], 2)
    chosen = op.GatherND(boxes, stack([labels / sharing, rows], 2), batch_dims=1)
    chosen = op.Clip(chosen, 0, 1) if clip_boxes else chosen
    return chosen, where(valid, best, 0), single(labels), valid.astype(np.int32).sum(1)


def _suppress(boxes: Tensor, scores: Tensor, limit: Tensor, overlap: Tensor, floor: Tensor) -> Tensor:
    thresholds = (single(threshold).reshape(1) for threshold in (overlap, floor))
    return op.NonMaxSuppression(single(boxes), single(scores), vector(limit), *thresholds)


def _select_greedily(
    scores: Tensor, limit: Tensor, floor: Tensor, effect: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """The chosen boxes and their final scores. `effect(box)` gives the others' score factors, and which stay."""

    def choose(i: Tensor, current: Tensor, alive: Tensor, kept: Tensor) -> Any:
        # Lowering a negative score raises it, but TensorFlow has queued the box by then.
        best = op.ArgMax(where(alive, op.Min(scores, current), -np.inf), keepdims=0)
        factors, stay = effect(best)
        alive &= ~arange(scores.dim(0)).eq(best)
        current = where(alive, current * factors, current).assume(scores.shape)
        alive = (alive & stay & (current > floor)).assume(scores.shape)
        return any_of(alive), [current, alive, concat([kept, best[None]])], []

    alive = scores > floor
    final, _, kept = loop(choose, [scores, alive, constant([], np.int64)], trips=limit, condition=any_of(alive))
    return kept.astype(np.int32), final[kept]


def _padded(x: Tensor, size: Tensor, wanted: bool) -> Tensor:
    return concat([x, full(size, 0, x.dtype)])[:size].reshape(size) if wanted else x


@tf_rule("DrawBoundingBoxes", "DrawBoundingBoxesV2")
def draw(images: Tensor, boxes: Tensor, colors: Tensor | None = None) -> Tensor:
    images = ranked(images, 4)
    boxes = ranked(boxes, 3)
    depth = images.dim(3)
    palette = constant([[*color, 1.0] for color in _COLOURS])
    palette = where(depth.eq(1), 1, palette)[:, :depth]
    period = constant(len(_COLOURS))
    if colors is not None and 0 not in ranked(colors, 2).shape:
        period = where(colors.dim(0) > 0, colors.dim(0), period)
        palette = concat([colors[:, :depth].reshape(colors.dim(0), depth), palette])
    rows = arange(images.dim(1))[:, None, None]
    columns = arange(images.dim(2))[:, None]
    last = (images.dims()[[1, 2, 1, 2]] - 1).astype(np.float32)
    corners = (boxes * last).astype(np.int64)

    def draw_one(i: Tensor, canvas: Tensor) -> Any:
        top, left, bottom, right = (corners[:, i, k, None, None, None] for k in range(4))
        within = (rows >= top) & (rows <= bottom) & (columns >= left) & (columns <= right)
        on_edge = rows.eq(top) | rows.eq(bottom) | columns.eq(left) | columns.eq(right)
        return None, [where(within & on_edge, palette[i % period].astype(images.dtype), canvas)], []

    return loop(draw_one, [images], trips=boxes.dim(1))[0].assume(images.shape)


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
    ranges: dict[str, Any] = {"aspect_ratio_range": aspect_ratio_range, "area_range": area_range}
    return sample(size, boxes, constant(min_object_covered), **ranges, max_attempts=max_attempts, importer=importer)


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
    """Makes all attempts at once, and takes the first that succeeds; failing that, the whole image."""
    if not 0 < max_attempts <= _MOST_ATTEMPTS:
        raise Unsupported(f"its max_attempts must be from 1 to {_MOST_ATTEMPTS}, not {max_attempts}")
    shape = constant([4, max_attempts], np.int32)
    dtype = np.dtype(np.float32)
    if key is None:
        draws = importer.apply("RandomUniform", shape, dtype=dtype)
    else:
        draws = importer.apply("StatelessRandomUniform", shape, key, dtype=dtype)
    image = single(size[:2])
    aspect = draws[0] * (aspect_ratio_range[1] - aspect_ratio_range[0]) + aspect_ratio_range[0]
    extent, fits = _crop_sizes(image, aspect, area_range, draws[1])
    begin = op.Floor(draws[2:].transpose() * (image - extent))

    whole = where(boxes.size().eq(0), constant([[0.0, 0.0, 1.0, 1.0]]), 0)
    objects = op.Floor(concat([boxes.reshape(-1, 4), whole]) * concat([image, image]))
    low = objects[:, :2]
    high = objects[:, 2:]
    areas = (high - low).prod(1)
    common = op.Max(op.Min((begin + extent)[:, None], high) - op.Max(begin[:, None], low), 0).prod(2)
    succeeds = fits & any_of((areas >= 1) & (common / areas >= cover), 1)
    first = op.ArgMax(concat([succeeds.astype(np.int32), constant([1], np.int32)]), keepdims=0)
    begin = concat([begin, constant([[0.0, 0.0]])])[first]
    extent = concat([extent, image[None]])[first]
    box = (concat([begin, begin + extent]) / concat([image, image])).reshape(1, 1, 4)
    return vector(begin, 0).astype(size.dtype), vector(extent, -1).astype(size.dtype), box


def _crop_sizes(image: Tensor, aspect: Tensor, area_range: Sequence[float], draws: Tensor) -> tuple[Tensor, Tensor]:
    """A height and width for each aspect ratio, and whether they meet the limits."""
    least, most = (share * image[1] * image[0] for share in area_range)

    def width(height: Tensor) -> Tensor:
        return op.Round(height * aspect)

    widest = op.Floor((image[1] + 0.5) / aspect)
    widest -= single(width(widest) > image[1])
    tallest = op.Min(op.Round(op.Sqrt(most / aspect)), widest, image[0])
    shortest = op.Min(op.Round(op.Sqrt(least / aspect)), tallest)
    height = shortest + op.Floor(draws * (tallest - shortest + 1))
    height += single(height * width(height) < least)
    height -= single(height * width(height) > most)
    extent = stack([height, width(height)], 1)
    return extent, (extent.prod(1) >= least) & (extent.prod(1) <= most) & ~any_of((extent > image) | (extent < 1), 1)
