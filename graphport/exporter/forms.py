"""What the rules for TensorFlow and for TFLite share, since their kernels have the same habits."""

from __future__ import annotations

import numpy as np

from graphport.ir import Tensor, channels_first, dims

_LONGEST_RUNNING_SUM = 1024  # terms


def as_result(images: Tensor, result: Tensor) -> Tensor:
    """Channels-last `images`, moved and shaped to stand for a node's channels-first `result`."""
    batch, channels, *spatial = result.shape
    return channels_first(images.assume([batch, *spatial, channels]))


def in_short_sums(op_type: str, x: Tensor, axes: Tensor, keepdims: bool) -> Tensor | None:
    """A long ReduceSum or ReduceMean over outer axes, taken one axis at a time. None for any other reduction.

    The kernels keep one running total for each channel, which loses a digit or two over the pixels of an image.
    """
    if op_type not in ("ReduceSum", "ReduceMean") or x.dtype != np.float32:
        return None
    if axes.const is None or x.known_shape is None:
        return None
    reduced = sorted(axes.const % x.rank)
    long_axes = [axis for axis in reduced if x.shape[axis] != 1]
    terms = dims.static_size(tuple(x.shape[axis] for axis in long_axes))
    is_short = terms is not None and terms <= _LONGEST_RUNNING_SUM
    if is_short or len(long_axes) < 2 or x.rank - 1 in reduced:
        return None
    return x.reduce(op_type, long_axes[0], keepdims=True).reduce(op_type, reduced, keepdims)
