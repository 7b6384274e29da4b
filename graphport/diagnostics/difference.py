"""How far apart two tensors are."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from graphport import measures
from graphport.ir import Array, values


@dataclass(frozen=True)
class Tolerance:
    """Floats agree within atol + rtol · |expected| each or, given `max_error`, by their relative RMS error."""

    rtol: float
    atol: float
    max_error: float | None = None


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
    rms_error: float | None = None  # relative; None if it is not finite
    cosine: float | None = None
    top1: float | None = None

    def __str__(self) -> str:
        if self.mismatch is not None:
            return self.mismatch
        if self.differing:
            text = f"{self.differing:,} of {self.size:,} values differ"
        else:
            text = f"{self.size:,} values agree"
        if self.not_finite:
            text += f", {self.not_finite:,} by being NaN or infinite in one"
        if self.max_abs is not None and self.not_finite < max(self.size, 1):
            text += f"; max error {self.max_abs:.3g} ({self.max_rel:.3g} relative)"
        return text

    def closeness(self) -> str:
        """The figures by which a lossy model is judged."""
        figures = {"RMS error {:.3g}": self.rms_error, "cosine {:.5f}": self.cosine, "top-1 {:.1%}": self.top1}
        return ", ".join(template.format(figure) for template, figure in figures.items() if figure is not None)


def difference(name: str, expected: object, actual: object, tolerance: Tolerance) -> Difference:
    """NaN agrees with NaN. Strings must be equal, and so must integers unless `max_error` is given."""
    wanted = _comparable(expected)
    found = _comparable(actual)
    if wanted.shape != found.shape:
        return Difference(name, False, mismatch=f"the shapes differ: {list(wanted.shape)} and {list(found.shape)}")
    if (wanted.dtype == object) != (found.dtype == object):
        return Difference(name, False, mismatch="one holds strings and the other numbers")
    if wanted.dtype.kind in "fc" or found.dtype.kind in "fc":
        return _of_floats(name, wanted, found, tolerance)
    if wanted.dtype.kind in "iu" and wanted.itemsize <= 2:  # quantized scores, which are often a step apart
        exactly = replace(tolerance, rtol=0, atol=0)
        return _of_floats(name, wanted.astype(np.float32), found.astype(np.float32), exactly)
    differing = int(np.count_nonzero(wanted != found))
    allowed = (tolerance.max_error or 0) * wanted.size  # labels have no size, so the error is the share that differs
    return Difference(name, differing <= allowed, differing=differing, size=wanted.size)


def _of_floats(name: str, expected: Array, actual: Array, tolerance: Tolerance) -> Difference:
    with np.errstate(all="ignore"):
        wrong = ~np.isclose(actual, expected, tolerance.rtol, tolerance.atol, equal_nan=True)
        finite = np.isfinite(expected) & np.isfinite(actual)
        max_abs = float(np.abs(np.where(finite, actual - expected, 0)).max(initial=0))
        largest = float(np.abs(np.where(finite, expected, 0)).max(initial=0))
        rms_error = measures.relative_error(expected, actual)
        cosine = measures.cosine(expected, actual)
    if expected.size and not wrong.any() and np.isnan(expected).all():
        return Difference(name, False, mismatch="both are NaN throughout, which shows nothing; give other inputs")
    if tolerance.max_error is None:
        ok = not wrong.any()
    else:
        ok = rms_error <= tolerance.max_error
    return Difference(
        name,
        ok=ok,
        max_abs=max_abs,
        max_rel=max_abs / (largest or 1),
        differing=int(wrong.sum()),
        size=expected.size,
        not_finite=int((wrong & ~finite).sum()),
        rms_error=rms_error if math.isfinite(rms_error) else None,
        cosine=cosine,
        top1=measures.top1_agreement(expected, actual),
    )


def _comparable(data: object) -> Array:
    if isinstance(data, list):  # an ONNX sequence, of tensors or of maps
        parts = [np.ravel(list(item.values()) if isinstance(item, dict) else item) for item in data]
        data = np.concatenate(parts) if parts else np.empty(0)
    array = np.asarray(data)
    if array.dtype.kind in "OSU":
        return values.as_bytes(array)
    if values.is_extension(array.dtype) or array.dtype == np.float16:
        return array.astype(np.float32)
    return array
