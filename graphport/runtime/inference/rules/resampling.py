"""Ops whose pixels come from places that are known while recording."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from graphport import backend
from graphport.ir import Array, GraphBuilder, op
from graphport.ir.rewrite import attributes_of
from graphport.runtime.inference.rules.table import constant_input, rank_of, rule
from graphport.runtime.inference.traced import Traced
from graphport.runtime.kernels.forward.layers import Framed
from graphport.runtime.kernels.forward.resampling import Resampled, Taps
from graphport.runtime.kernels.forward.tape import Tape

_LONGEST_RESIZED = 4096  # an axis's weights are found as a square matrix


def resampled(tape: Tape, x: Traced, changes: Mapping[int, Taps]) -> Traced:
    """Vectors run along the innermost axis that does not change, or along a new one."""
    kept = [axis for axis in x.order if axis not in changes]
    if not kept or x.ndim == 1:
        column = resampled(tape, Traced.of(x.array(tape)[..., None]), changes)
        return Traced.of(column.array(tape)[..., 0])
    x = x.with_last(tape, max(kept, key=lambda axis: (x.shape[axis] > 1, kept.index(axis))))
    axes = [changes.get(axis) or Taps.picking(np.arange(x.shape[axis])) for axis in x.order[:-1]]
    return Traced(Resampled(x.layer.stored(tape).with_rows(tape).array, axes), x.order)


def _pads_with_known_number(node: ir.Node) -> bool:
    has_number = len(node.inputs) < 3 or node.inputs[2] is None or constant_input(node, 2) is not None
    return has_number and rank_of(node.inputs[0]) > 0


@rule("Pad", covers=_pads_with_known_number)
def _pad(
    tape: Tape, x: Traced, pads: Array, value: Array | None = None, axes: Array | None = None, *, mode: str = "constant"
) -> Traced:
    widths = np.zeros((x.ndim, 2), int)
    widths[slice(None) if axes is None else axes] = pads.reshape(2, -1).T
    if mode == "constant":
        frame = [slice(-before, size + after) for size, (before, after) in zip(x.shape, widths.tolist())]
        fill = 0 if value is None else value.item()
        return Traced(Framed(x.layer.stored(tape), tuple(frame[axis] for axis in x.order), fill), x.order)
    changes = {}
    for axis in np.flatnonzero(widths.any(axis=1)).tolist():
        places = np.pad(np.arange(x.shape[axis]), widths[axis], mode)  # type: ignore[call-overload]
        changes[axis] = Taps.picking(places)
    return resampled(tape, x, changes)


def _has_few_taps(node: ir.Node) -> bool:
    """Each result is then a sum of at most four pixels along each axis, whatever happens on the others."""
    given = attributes_of(node)
    crops = given.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    return not (crops or given.get("antialias") or given.get("keep_aspect_ratio_policy", "stretch") != "stretch")


@rule("Resize", covers=_has_few_taps)
def _resize(
    tape: Tape, x: Traced, region: Array | None, scales: Array | None, sizes: Array | None = None,
    *, axes: Sequence[int] = (), **manner: str | float,
) -> Traced:  # fmt: skip
    targets = scales if sizes is None else sizes
    assert targets is not None
    changes = {}
    for axis, target in zip(axes or range(x.ndim), targets.tolist()):
        if target != (1 if sizes is None else x.shape[axis]):
            changes[axis % x.ndim] = _resizing_taps(x.shape[axis], target, **manner)
    return resampled(tape, x, changes) if changes else x


@functools.lru_cache(maxsize=256, typed=True)
def _resizing_taps(size: int, target: float, **manner: str | float) -> Taps:
    """onnxruntime says what becomes of each place, by any of the conventions. An int is a size, a float a scale."""
    if size > _LONGEST_RESIZED:
        raise ValueError(f"an axis of {size} is too long to resize")
    builder = GraphBuilder()
    places = builder.input("places", "float32", [1, 1, size, size])
    if isinstance(target, int):
        resized = op.Resize(places, None, None, np.array([1, 1, size, target]), **manner)
    else:
        resized = op.Resize(places, None, np.array([1, 1, 1, target], np.float32), **manner)
    program = backend.Program(builder.build({"weights": resized}), threads=1)
    (weights,) = program.run({"places": np.eye(size, dtype=np.float32)[None, None]})
    return Taps.of(weights[0, 0].T)
