"""Resizing, blocks of pixels, and boxes."""

from __future__ import annotations

from typing import Any

from graphport.exporter.tensorflow.ops import emit, tf
from graphport.exporter.tensorflow.registry import early_rule
from graphport.ir import Tensor, channels_first, channels_last, op
from graphport.passes.decompose.boxes import as_selection
from graphport.passes.decompose.registry import fixed
from graphport.passes.decompose.resize import Options, as_image_resize


@early_rule("Resize")
def resize(x: Tensor, *inputs: Tensor | None, **attributes: Any) -> Tensor | None:
    found = as_image_resize(x, inputs, Options(**attributes))
    if found is None:
        return None
    op_type = "ResizeBilinear" if found.is_bilinear else "ResizeNearestNeighbor"
    convention = {"align_corners": found.align_corners, "half_pixel_centers": found.half_pixel_centers}
    return found.apply(x, lambda images: emit(op_type, images, found.size, **convention))


@early_rule("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor | None:
    if blocksize == 1 or mode != "DCR":
        return None
    return channels_first(tf.DepthToSpace(channels_last(x), block_size=blocksize).assume([None] * 4))


@early_rule("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor | None:
    if blocksize == 1 or mode != "DCR":
        return None
    return channels_first(tf.SpaceToDepth(channels_last(x), block_size=blocksize).assume([None] * 4))


@early_rule("NonMaxSuppression")
def non_max_suppression(boxes: Tensor, scores: Tensor, *limits: Tensor) -> Tensor:
    most, overlap, least = (fixed(limit).reshape() for limit in limits)
    most = op.Clip(most, 0, boxes.dim(1))
    kept = tf.NonMaxSuppressionV3(boxes.squeeze(0), scores.squeeze(0, 1), most, overlap, least)
    return as_selection(kept.assume([None]))
