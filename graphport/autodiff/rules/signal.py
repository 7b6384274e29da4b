"""Fourier transforms. A complex number is a last axis of two."""

from __future__ import annotations

from graphport.autodiff.registry import Gradients, definition, gradient
from graphport.ir import Tensor, arange, constant, op, vector, where
from graphport.maths import spectral


@gradient("DFT")
def dft(
    g: Tensor,
    out: Tensor,
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Gradients:
    """The adjoint is the opposite transform, without the factor 1/n."""
    axis = (constant(-2) if axis is None else axis.reshape(())) % x.rank
    size = x.dims()[axis]
    if inverse:
        n = out.dims()[axis]
    elif length is None:
        n = size
    else:
        n = length.astype("int64").reshape(())

    def resized(y: Tensor, cells: Tensor, parts: Tensor | int) -> Tensor:
        pads = vector(0, 0, cells - y.dims()[axis], parts - y.dim(-1))
        if pads.const is not None and not pads.const.any():
            return y
        return op.Pad(y, pads, None, vector(axis, -1))

    if not inverse:
        dx = op.DFT(resized(g, n, 2), None, axis, inverse=1) * n.astype(g.dtype)
    else:
        dx = op.DFT(g, None, axis, onesided=onesided) / n.astype(g.dtype)
    dx = dx.assume([None] * x.rank)
    if inverse and onesided:  # all but the first and the middle frequency also stand for their mirror images
        k = arange(n / 2 + 1).reshape(where(arange(x.rank).eq(axis), -1, 1))
        dx = dx * (2 - (2 * k % n).eq(0).astype(g.dtype))
    return (resized(dx, size, x.dim(-1)),)


definition("STFT")(spectral.stft)
