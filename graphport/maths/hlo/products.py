"""Matrix products and convolutions, with their axes in any order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphport.ir import Tensor, zero
from graphport.maths.axes import Size, entries, from_front
from graphport.maths.convolution import convolve, input_gradient, reversed_kernel
from graphport.maths.hlo.movement import pad
from graphport.maths.windows import Window, extents, sizes


@dataclass(frozen=True)
class Contraction:
    lhs_contracting: Sequence[int]
    rhs_contracting: Sequence[int]
    lhs_batching: Sequence[int] = ()
    rhs_batching: Sequence[int] = ()


@dataclass(frozen=True)
class ConvolutionAxes:
    """Each lists a tensor's axes in the order that `maths.convolution` has them in."""

    input: Sequence[int]  # batch, feature, *spatial
    kernel: Sequence[int]  # output feature, input feature, *spatial
    output: Sequence[int]  # batch, feature, *spatial


def window_with(
    rank: int, strides: Sequence[int], pads: Tensor | None, dilations: Sequence[int] = (), groups: int = 1
) -> Window:
    """`pads` has a row (low, high) for each axis. What is left out changes nothing."""
    amounts = [0] * 2 * rank if pads is None else entries(pads)
    return Window(strides or [1] * rank, [*amounts[::2], *amounts[1::2]], dilations or [1] * rank, groups)


def dot_general(lhs: Tensor, rhs: Tensor, axes: Contraction) -> Tensor:
    """The result has the batching axes, then the other free axes of `lhs`, then those of `rhs`."""
    lhs_free = [axis for axis in range(lhs.rank) if axis not in (*axes.lhs_batching, *axes.lhs_contracting)]
    rhs_free = [axis for axis in range(rhs.rank) if axis not in (*axes.rhs_batching, *axes.rhs_contracting)]
    batch = _each(axes.lhs_batching)
    # Without a batch, MatMul takes all free axes of the left as they are.
    rows = [lhs_free] if batch or not lhs_free else _each(lhs_free)
    left = _grouped(lhs, [*batch, *rows, axes.lhs_contracting])
    right = _grouped(rhs, [*_each(axes.rhs_batching), axes.rhs_contracting, rhs_free])
    shape = [lhs.dim(axis) for axis in (*axes.lhs_batching, *lhs_free)] + [rhs.dim(axis) for axis in rhs_free]
    return (left @ right).reshape(shape)


def tensordot(a: Tensor, b: Tensor, a_axes: Sequence[int], b_axes: Sequence[int]) -> Tensor:
    """As NumPy's, which sums over these pairs of axes."""
    summed_a = [from_front(axis, a) for axis in a_axes]
    summed_b = [from_front(axis, b) for axis in b_axes]
    return dot_general(a, b, Contraction(summed_a, summed_b))


def convolution(
    lhs: Tensor,
    rhs: Tensor,
    axes: ConvolutionAxes,
    window: Window,
    lhs_dilation: Sequence[int] = (),
    batch_groups: int = 1,
) -> Tensor:
    """The window has the kernel's dilations and the feature groups. Its pads may be negative."""
    x = lhs.transpose(axes.input)
    w = rhs.transpose(axes.kernel)
    if batch_groups > 1:  # each part of the batch meets its own filters, as a group of features does
        batch = x.dim(0) / batch_groups
        parts = x.reshape(batch_groups, batch, x.dims(1)).swapaxes(0, 1)
        x = parts.reshape(batch, batch_groups * x.dim(1), x.dims(2))
        window = replace(window, group=batch_groups)
    if x.rank == 2:
        point = Window([1], [0, 0], [1], window.group)
        y = convolve(x[..., None], w[..., None], None, point).squeeze(2)
    else:
        y = _convolve_dilated(x, w, window, lhs_dilation or [1] * len(window.strides))
    return y.transpose(np.argsort(axes.output))


def _convolve_dilated(x: Tensor, w: Tensor, window: Window, input_dilation: Sequence[int]) -> Tensor:
    is_dilated = max(input_dilation) > 1
    if is_dilated and (transposed := _as_transposed(x, w, window, input_dilation)):
        return input_gradient(x, reversed_kernel(w, window.group), *transposed)
    if is_dilated or not all(isinstance(amount, int) and amount >= 0 for amount in window.pads):
        gaps = [step - 1 for step in input_dilation]
        x = pad(x, zero(x.dtype), [0, 0, *window.begins], [0, 0, *window.ends], [0, 0, *gaps])
        window = replace(window, pads=[0] * len(window.pads))
    return convolve(x, w, None, window)


def _as_transposed(x: Tensor, w: Tensor, window: Window, steps: Sequence[int]) -> tuple[list[Size], Window] | None:
    """The input sizes and the window of a convolution that this one is the gradient of, so that it skips the zeros."""
    spans = extents(sizes(w, 2), window.dilations)
    mirrored = [span - 1 - amount for span, amount in zip(spans * 2, window.pads)]
    pads = [amount for amount in mirrored if isinstance(amount, int)]
    if max(window.strides) > 1 or len(pads) < len(mirrored):
        return None
    begins = pads[: len(steps)]
    ends = pads[len(steps) :]
    if min(begins) < 0 or any(end <= -step for end, step in zip(ends, steps)):
        return None
    dilated = extents(sizes(x, 2), steps)
    return window.output_sizes(dilated, sizes(w, 2)), replace(window, strides=steps, pads=[max(p, 0) for p in pads])


def _each(axes: Sequence[int]) -> list[Sequence[int]]:
    return [[axis] for axis in axes]


def _grouped(x: Tensor, groups: Sequence[Sequence[int]]) -> Tensor:
    """x with an axis for each group of its own."""
    order = [axis for group in groups for axis in group]
    merged = [x.dims()[list(group)].prod() if group else 1 for group in groups]
    return x.transpose(order).reshape(merged)
