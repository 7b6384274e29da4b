"""Normalizations and their gradients, for any axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from graphport.ir import Tensor, along_channels, dims, full, op, widened
from graphport.maths.axes import along_axis


@dataclass(frozen=True)
class LocalResponse:
    """y = x · (bias + alpha · Σ x²)^-beta, summing from `below` elements before to `above` after along `axis`."""

    axis: int
    below: int
    above: int
    bias: float
    alpha: float
    beta: float

    @classmethod
    def of_onnx(cls, size: int, alpha: float, beta: float, bias: float) -> LocalResponse:
        """ONNX scales the window's mean by alpha, and puts the larger half of an even window after its center."""
        return cls(1, (size - 1) // 2, size // 2, bias, alpha / size, beta)

    def forward(self, x: Tensor) -> Tensor:
        return x * self._scale(x) ** -self.beta

    def backward(self, x: Tensor, g: Tensor, y: Tensor | None = None) -> Tensor:
        """`y` is the forward result, if it is at hand."""
        scale = self._scale(x)
        direct = g * scale**-self.beta
        mirrored = replace(self, below=self.above, above=self.below)
        gy = direct * x if y is None else g * y
        return direct - 2 * self.alpha * self.beta * x * mirrored._window_sum(gy / scale)

    def _scale(self, x: Tensor) -> Tensor:
        return self.bias + self.alpha * self._window_sum(x * x)

    def _window_sum(self, x: Tensor) -> Tensor:
        """Adds up blocks of 1, 2, 4... elements. A sliding sum would cancel catastrophically after one large value."""
        channels = x.shape[self.axis]
        pads = [self.below, self.above]
        if isinstance(channels, int):
            pads = [min(pad, channels) for pad in pads]
        size = sum(pads) + 1

        def cut(blocks: Tensor, front: int, back: int) -> Tensor:
            leading = [slice(None)] * (self.axis % x.rank)
            return blocks[*leading, slice(front or None, -back or None)]

        blocks = op.Pad(x, pads, None, [self.axis])
        parts = []
        done = 0
        for bit in range(size.bit_length()):
            width = 1 << bit
            if size & width:
                parts.append(cut(blocks, done, size - done - width).assume(x.shape))
                done += width
            if done < size:
                blocks = cut(blocks, 0, width) + cut(blocks, width, 0)
        return sum(parts[1:], parts[0])


class BatchNormalized(NamedTuple):
    """A batch, normalized by its own statistics."""

    y: Tensor
    mean: Tensor
    variance: Tensor
    samples: Tensor  # how many values each channel has


def beside_channels(x: Tensor, axis: int = 1) -> list[int]:
    """All axes but that of the channels."""
    return [other for other in range(x.rank) if other != axis % x.rank]


def trailing_axes(x: Tensor, first: int) -> range:
    """The axes from `first` on. Counted from the end, they need no known rank."""
    return range(first, 0 if first < 0 else x.rank)


def moments(x: Tensor, axes: Sequence[int] | None) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, x less the mean, and the variance, in at least 32 bits. E[x²] - E[x]² would lose digits."""
    wide = widened(x)
    mean = wide.mean(axes, keepdims=True)
    centered = wide - mean
    return mean, centered, (centered * centered).mean(axes, keepdims=True)


def standardized(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor]:
    """x with a mean of 0 and a variance of 1 over `axes`, and the reciprocal of the deviation that it had."""
    _, centered, variance = moments(x, axes)
    reciprocal = 1 / op.Sqrt(variance + epsilon)
    return (centered * reciprocal).astype(x.dtype), reciprocal.astype(x.dtype)


def inverse_rms(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    """The reciprocal of the root mean square, in at least 32 bits."""
    wide = widened(x)
    return 1 / op.Sqrt((wide * wide).mean(axes, keepdims=True) + epsilon)


def l2_normalize(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    """x over its norm. A squared norm below `epsilon` counts as that."""
    wide = widened(x)
    squares = (wide * wide).sum(axes, keepdims=True)
    return (wide / op.Sqrt(op.Max(squares, epsilon))).astype(x.dtype)


def scaled_by_channel(normal: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return normal * along_channels(scale, normal) + along_channels(bias, normal)


def batch_norm(
    x: Tensor, scale: Tensor, offset: Tensor, mean: Tensor, variance: Tensor, epsilon: float, axis: int = 1
) -> Tensor:
    """By given statistics, in their type. The channels are along `axis`."""
    wide = x.astype(scale.dtype).moveaxis(axis, 1)
    y = op.BatchNormalization(wide, scale, offset, mean, variance, epsilon=epsilon)
    return y.moveaxis(1, axis).astype(x.dtype)


def normalize_batch(x: Tensor, scale: Tensor, offset: Tensor, epsilon: float, axis: int = 1) -> BatchNormalized:
    """`batch_norm` by the batch's own statistics. Those of an empty batch are NaN."""
    axes = beside_channels(x, axis)
    count = x.dims()[axes].prod().astype(x.dtype)
    mean = x.sum(axes) / count
    centered = x - along_axis(mean, x, axis)
    variance = (centered * centered).sum(axes) / count
    spatial = x.shape[2:]
    if axis == 1 and x.shape[0] == 1 and dims.static_size(spatial):  # with one sample, this is a layer norm
        normal = op.LayerNormalization(x, full(spatial, 1, x.dtype), axis=2, epsilon=epsilon)
        factor = scale
    else:
        normal = centered
        factor = scale / op.Sqrt(variance + epsilon)
    y = normal * along_axis(factor, x, axis) + along_axis(offset, x, axis)
    return BatchNormalized(y, mean, variance, count)


def local_response_norm(x: Tensor, radius: int, bias: float, alpha: float, beta: float, axis: int = 1) -> Tensor:
    """x · (bias + alpha · Σ x²)^-beta, summing over the channels within `radius` of each."""
    if x.dtype == np.float64:  # the op's attributes are only float32
        return LocalResponse(axis, radius, radius, bias, alpha, beta).forward(x)
    size = 2 * radius + 1
    y = op.LRN(x.moveaxis(axis, 1), size=size, alpha=alpha * size, beta=beta, bias=bias)  # it scales the mean
    return y.moveaxis(1, axis)


def standardized_gradient(g: Tensor, normal: Tensor, reciprocal: Tensor, axes: Sequence[int]) -> Tensor:
    """The gradient of `standardized`, from its results."""
    through_mean = g - g.mean(axes, keepdims=True)
    through_variance = normal * (g * normal).mean(axes, keepdims=True)
    return (through_mean - through_variance) * reciprocal


def batch_norm_gradient(
    g: Tensor, centered: Tensor, scale: Tensor, reciprocal: Tensor, axes: Sequence[int], training: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """For x, scale and offset in y = centered · reciprocal · scale + offset, where all broadcast against x.

    In training, the mean and the reciprocal deviation are those of x over `axes`, and so depend on it.
    """
    normal = centered * reciprocal
    slope = scale * reciprocal
    dx = standardized_gradient(g, normal, slope, axes) if training else g * slope
    return dx, (g * normal).sum(axes), g.sum(axes)


# These have the signatures of the IR's ops.


def training_batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *running: Tensor, epsilon: float = 1e-5, momentum: float = 0.9
) -> list[Tensor]:
    """The result, then the new running mean and variance."""
    mean, centered, variance = moments(x, beside_channels(x))
    y = scaled_by_channel(centered / op.Sqrt(variance + epsilon), scale, bias)
    updated = [
        old * momentum + new.reshape(-1).astype(old.dtype) * (1 - momentum)
        for old, new in zip(running, (mean, variance))
    ]
    return [y.astype(x.dtype), *updated]


def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    normal, _ = standardized(widened(x), range(2, x.rank), epsilon)
    return scaled_by_channel(normal, scale, bias).astype(x.dtype)


def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5) -> list[Tensor]:
    """The result, then the factor that onnxruntime's form of the op also gives."""
    wide = widened(x)
    reciprocal = inverse_rms(wide, trailing_axes(x, axis), epsilon)
    return [(wide * reciprocal).astype(scale.dtype) * scale, reciprocal]


def mean_variance_norm(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    _, centered, variance = moments(x, axes or None)
    return (centered / (op.Sqrt(variance) + epsilon)).astype(x.dtype)


def lrn(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    return LocalResponse.of_onnx(size, alpha, beta, bias).forward(x)
