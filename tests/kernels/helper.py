"""Random cases, and oracles in float64 NumPy that share nothing with the kernels."""

from typing import NamedTuple

import numpy as np

TOLERANCE = {np.dtype("float32"): 5e-5, np.dtype("float64"): 1e-12}
CHANNELS = [1, 2, 3, 7, 8, 16, 17, 24, 32, 33, 50, 64, 70]


def assert_close(actual, expected, dtype):
    """The same shape, non-finite in the same places, and elsewhere close compared with the largest value."""
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(actual), finite)
    scale = np.abs(expected[finite]).max(initial=0)
    np.testing.assert_allclose(actual[finite], expected[finite], rtol=0, atol=TOLERANCE[np.dtype(dtype)] * scale)


class Window(NamedTuple):
    size: list[int]
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[int]

    @classmethod
    def random(cls, rng):
        rank = rng.integers(1, 4)
        kernel, strides, dilations = rng.integers(1, 5, rank), rng.integers(1, 4, rank), rng.choice([1, 1, 2], rank)
        pads = rng.integers(0, 4, 2 * rank) * rng.integers(2)
        least = np.maximum((kernel - 1) * dilations + 1 - pads[:rank] - pads[rank:], 1)
        size = least + rng.integers(0, 24 // rank, rank)
        return cls(*(values.tolist() for values in (size, kernel, strides, dilations, pads)))

    @property
    def attributes(self):
        return {"strides": self.strides, "pads": self.pads, "dilations": self.dilations}

    @property
    def output(self):
        axes = zip(self.size, self.pads, self.pads[len(self.size) :], self.kernel, self.dilations, self.strides)
        return [(size + low + high - (k - 1) * d - 1) // s + 1 for size, low, high, k, d, s in axes]

    def pad(self, x, fill=0):
        widths = [(0, 0), *zip(self.pads, self.pads[len(self.size) :]), (0, 0)]
        return np.pad(x.astype(np.float64), widths, constant_values=fill)

    def crop(self, padded):
        return padded[:, *(slice(low, low + size) for low, size in zip(self.pads, self.size))]

    def taps(self):
        """Each tap, and the pixels of the padded input that it reads."""
        for tap in np.ndindex(*self.kernel):
            axes = zip(tap, self.dilations, self.strides, self.output)
            yield tap, (slice(None), *(slice(k * d, k * d + size * s, s) for k, d, s, size in axes))


def convolve(window, x, w, b, g):
    """y, dx, dw and db, for channels-last data."""
    padded, w, g = window.pad(x), w.astype(np.float64), g.astype(np.float64)
    y, dx, dw = np.zeros(g.shape) + b, np.zeros_like(padded), np.zeros_like(w)
    inputs, groups = w.shape[-2], x.shape[-1] // w.shape[-2]
    outputs, pixels = w.shape[-1] // groups, tuple(range(g.ndim - 1))
    for tap, read in window.taps():
        for group in range(groups):
            i, o = slice(group * inputs, (group + 1) * inputs), slice(group * outputs, (group + 1) * outputs)
            y[..., o] += padded[*read, i] @ w[*tap, :, o]
            dx[*read, i] += g[..., o] @ w[*tap, :, o].T
            dw[*tap, :, o] = np.tensordot(padded[*read, i], g[..., o], (pixels, pixels))
    return y, window.crop(dx), dw, g.sum(pixels)
