"""Normalisations and their gradients in standard ops, for any axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphport.ir import Tensor, op


@dataclass(frozen=True)
class LocalResponse:
    """y = x · (bias + alpha · Σ x²)^-beta, summing from `below` cells before to `above` cells after along `axis`."""

    axis: int
    below: int
    above: int
    bias: float
    alpha: float
    beta: float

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
        size, lead = below + above + 1, (slice(None),) * (self.axis % x.rank)
        blocks, parts, done = op.Pad(x, [below, above], None, [self.axis]), [], 0
        for width in (1 << bit for bit in range(size.bit_length())):
            if size & width:
                parts.append(blocks[(*lead, slice(done or None, (done + width - size) or None))].assume(x.shape))
                done += width
            if done < size:
                blocks = blocks[(*lead, slice(-width))] + blocks[(*lead, slice(width, None))]
        return sum(parts[1:], parts[0])


def standardised(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor]:
    """x with a mean of 0 and a variance of 1 over `axes`, and the reciprocal of the deviation that it had."""
    wide = x if x.dtype.itemsize >= 4 else x.astype("float32")  # squares overflow float16
    centred = wide - wide.mean(axes, keepdims=True)
    reciprocal = 1 / op.Sqrt((centred * centred).mean(axes, keepdims=True) + epsilon)
    return (centred * reciprocal).astype(x.dtype), reciprocal.astype(x.dtype)


def standardised_gradient(g: Tensor, normal: Tensor, reciprocal: Tensor, axes: Sequence[int]) -> Tensor:
    """The gradient of `standardised`, from its results."""
    return (g - g.mean(axes, keepdims=True) - normal * (g * normal).mean(axes, keepdims=True)) * reciprocal


def batch_norm_gradient(
    g: Tensor, centred: Tensor, scale: Tensor, reciprocal: Tensor, axes: Sequence[int], training: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """For x, scale and offset in y = centred · reciprocal · scale + offset, where all broadcast against x.

    In training, the mean and the reciprocal deviation are those of x over `axes`, and so depend on it.
    """
    normal = centred * reciprocal
    projected = g * normal
    through = g - g.mean(axes, keepdims=True) - normal * projected.mean(axes, keepdims=True) if training else g
    return through * (scale * reciprocal), projected.sum(axes), g.sum(axes)
