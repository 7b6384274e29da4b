"""The range to which a tensor is quantized: narrow for a fine step, but wide enough to cut little off."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphport.ir import Array, Tensor, op

STEPS = 255

_CLIPPING_WEIGHT = 8  # what is cut off is a strong signal, and other data will reach further than the examples
_MOST_HEADROOM = 2.0
_CANDIDATES = np.geomspace(1.25, 0.2, 24)  # shares of the largest value seen


@dataclass(frozen=True)
class Range:
    """Holds 0. It is stored as uint8, which is what runtimes on x86 multiply fastest."""

    low: float
    high: float

    @property
    def scale(self) -> np.float32:
        step = np.float32((self.high - self.low) / STEPS)
        return step if step >= np.finfo(np.float32).tiny else np.float32(1 / STEPS)

    @property
    def zero(self) -> np.uint8:
        return np.uint8(np.clip(round(-self.low / self.scale), 0, STEPS))

    @property
    def noise(self) -> float:
        """The mean square of the rounding error."""
        return float(self.scale) ** 2 / 12

    def applied_to(self, x: Tensor) -> Tensor:
        """x as it is after a round trip through 8 bits."""
        return op.DequantizeLinear(op.QuantizeLinear(x, self.scale, self.zero), self.scale, self.zero)


def best_range(samples: Array, seen: Range, limits: Range, volatility: float) -> Range:
    """The range within `limits` that has the least squared error. Values beyond those are of no interest.

    Where the strongest example was `volatility` times a usual one, others will go further still, so they get that room.
    """
    low = max(seen.low, limits.low)
    high = _best_end(samples, min(seen.high, limits.high), limits.high, other_side=-low)
    low = -_best_end(-samples, -low, -limits.low, other_side=high)
    headroom = min(volatility, _MOST_HEADROOM)
    return Range(max(low * headroom, limits.low), min(high * headroom, limits.high))


def _best_end(samples: Array, largest: float, limit: float, other_side: float) -> float:
    if largest <= 0:
        return 0.0
    ends = np.minimum(largest * _CANDIDATES, limit)
    tail = np.append(np.minimum(samples[samples > ends[-1]], limit), largest)
    cut_off = np.array([np.square(np.maximum(tail - end, 0)).sum() for end in ends]) / (samples.size + 1)
    rounding = np.square((ends + other_side) / STEPS) / 12 * (np.count_nonzero(samples) + 1) / (samples.size + 1)
    return float(ends[np.argmin(rounding + _CLIPPING_WEIGHT * cut_off)])
