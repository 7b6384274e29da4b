"""How far apart two tensors are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphport.ir import Array, values


@dataclass(frozen=True)
class Difference:
    """`max_rel` is `max_abs` over the largest expected value. `mismatch` says why the values cannot be compared."""

    name: str
    ok: bool
    max_abs: float | None = None
    max_rel: float | None = None
    differing: int = 0
    size: int = 0
    mismatch: str | None = None
    not_finite: int = 0  # differing values that are NaN or infinite on a side, which `max_abs` leaves out

    def __str__(self) -> str:
        if self.mismatch is not None:
            return self.mismatch
        text = f"{self.differing:,} of {self.size:,} values differ" if self.differing else f"{self.size:,} values agree"
        if self.not_finite:
            text += f", {self.not_finite:,} by being NaN or infinite in one"
        if self.max_abs is not None and self.not_finite < max(self.size, 1):
            text += f"; max error {self.max_abs:.3g} ({self.max_rel:.3g} relative)"
        return text


def difference(name: str, expected: Any, actual: Any, rtol: float, atol: float) -> Difference:
    """Floats agree within atol + rtol · |expected|, and NaN with NaN. Everything else must be equal."""
    expected = _comparable(expected)
    actual = _comparable(actual)
    if expected.shape != actual.shape:
        return Difference(name, False, mismatch=f"the shapes differ: {list(expected.shape)} and {list(actual.shape)}")
    if (expected.dtype == object) != (actual.dtype == object):
        return Difference(name, False, mismatch="one holds strings and the other numbers")
    if expected.dtype.kind not in "fc" and actual.dtype.kind not in "fc":
        differing = int(np.count_nonzero(expected != actual))
        return Difference(name, not differing, differing=differing, size=expected.size)
    with np.errstate(all="ignore"):
        wrong = ~np.isclose(actual, expected, rtol, atol, equal_nan=True)
        finite = np.isfinite(expected) & np.isfinite(actual)
        error = float(np.abs(np.where(finite, actual - expected, 0)).max(initial=0))
        largest = float(np.abs(np.where(finite, expected, 0)).max(initial=0))
    if expected.size and not wrong.any() and np.isnan(expected).all():
        return Difference(name, False, mismatch="both are NaN throughout, which shows nothing; give other inputs")
    differing = int(wrong.sum())
    not_finite = int((wrong & ~finite).sum())
    return Difference(name, not differing, error, error / (largest or 1), differing, expected.size, None, not_finite)


def _comparable(data: Any) -> Array:
    if isinstance(data, list):  # an ONNX sequence, of tensors or of maps
        parts = [np.ravel(list(item.values()) if isinstance(item, dict) else item) for item in data]
        data = np.concatenate(parts) if parts else np.empty(0)
    array = np.asarray(data)
    if array.dtype.kind in "OSU":
        return values.as_bytes(array)
    return array.astype(np.float32) if values.is_extension(array.dtype) or array.dtype == np.float16 else array
