"""Normalizations and their gradients in standard ops, for any axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphport.ir import Tensor, along_channels, op, widened


@dataclass(frozen=True)
class LocalResponse:
    """y = x · (bias + alpha · Σ x²)^-beta, summing from `below` cells before to `above` cells after along `axis`."""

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
        """Adds up blocks of 1, 2, 4... cells. A sliding sum would cancel catastrophically after one large value."""
        channels = x.shape[self.axis]
        below, above = (min(n, channels) if isinstance(channels, int) else n for n in (self.below, self.above))
        size = below + above + 1
        lead = (slice(None),) * (self.axis % x.rank)
        blocks = op.Pad(x, [below, above], None, [self.axis])
        parts = []
        done = 0
        for width in (1 << bit for bit in range(size.bit_length())):
            if size & width:
                parts.append(blocks[(*lead, slice(done or None, (done + width - size) or None))].assume(x.shape))
                done += width
            if done < size:
                blocks = blocks[(*lead, slice(-width))] + blocks[(*lead, slice(width, None))]
        return sum(parts[1:], parts[0])


def beside_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.rank)]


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


def scaled_by_channel(normal: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return normal * along_channels(scale, normal) + along_channels(bias, normal)


def standardized_gradient(g: Tensor, normal: Tensor, reciprocal: Tensor, axes: Sequence[int]) -> Tensor:
    """The gradient of `standardized`, from its results."""
    return (g - g.mean(axes, keepdims=True) - normal * (g * normal).mean(axes, keepdims=True)) * reciprocal


def batch_norm_gradient(
    g: Tensor, centered: Tensor, scale: Tensor, reciprocal: Tensor, axes: Sequence[int], training: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """For x, scale and offset in y = centered · reciprocal · scale + offset, where all broadcast against x.

    In training, the mean and the reciprocal deviation are those of x over `axes`, and so depend on it.
    """
    normal = centered * reciprocal
    projected = g * normal
    through = g - g.mean(axes, keepdims=True) - normal * projected.mean(axes, keepdims=True) if training else g
    return through * (scale * reciprocal), projected.sum(axes), g.sum(axes)


# These have the signatures of ONNX's ops.


def training_batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *running: Tensor, epsilon: float = 1e-5, momentum: float = 0.9
) -> list[Tensor]:
    """The result, then the new running mean and variance."""
    mean, centered, variance = moments(x, beside_channels(x))
    y = scaled_by_channel(centered / op.Sqrt(variance + epsilon), scale, bias)
    pairs = zip(running, (mean, variance))
    updated = [old * momentum + new.reshape(-1).astype(old.dtype) * (1 - momentum) for old, new in pairs]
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
