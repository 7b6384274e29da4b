"""Convolution and its gradients in standard ops: any rank, channels first, weights as [out, in / group, *kernel]."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphport.ir import Tensor, along_channels, arange, channels_first, channels_last, concat, op, vector

Size = int | Tensor

_WIDE = 16  # channels, from which on gathering pixels is cheap
_MOST_TAPS = 64


@dataclass(frozen=True)
class Window:
    """How a kernel moves. `pads` holds all beginnings, then all ends; those that vary are tensors."""

    strides: Sequence[int]
    pads: Sequence[Size]
    dilations: Sequence[int]
    group: int = 1

    @property
    def is_static(self) -> bool:
        return all(isinstance(pad, int) for pad in self.pads)


def sizes(x: Tensor, start: int = 0) -> list[Size]:
    """The dimensions from `start` on: ints where they are known."""
    return [dim if isinstance(dim, int) else x.dim(axis) for axis, dim in enumerate(x.shape) if axis >= start]


def extents(kernel: Sequence[Size], dilations: Sequence[int]) -> list[Size]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations)]


def same_pads(
    spatial: Sequence[Size], kernel: Sequence[Size], strides: Sequence[int], dilations: Sequence[int]
) -> list[Size]:
    """TensorFlow's SAME: the output has ceil(size / stride) cells, and an odd pad cell goes at the end."""
    begins = list[Size]()
    ends = list[Size]()
    for size, extent, stride in zip(spatial, extents(kernel, dilations), strides):
        is_fixed = stride == 1 or (isinstance(extent, int) and extent == 1)  # whatever the size
        begin, end = _halves(extent - 1 if is_fixed else extent - 1 - (size + stride - 1) % stride)
        begins.append(begin)
        ends.append(end)
    return begins + ends


def window_of(
    x: Tensor,
    kernel: Sequence[Size],
    *,
    auto_pad: str = "NOTSET",
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
    dilations: Sequence[int] = (),
    group: int = 1,
    **_: object,
) -> Window:
    """The window that the attributes of an ONNX convolution or pooling node describe."""
    rank = len(kernel)
    strides = strides or [1] * rank
    dilations = dilations or [1] * rank
    if not auto_pad.startswith("SAME"):
        return Window(strides, pads if pads and auto_pad != "VALID" else [0] * 2 * rank, dilations, group)
    same = same_pads(sizes(x, 2), kernel, strides, dilations)
    return Window(strides, same if auto_pad == "SAME_UPPER" else same[rank:] + same[:rank], dilations, group)


def transposed_window_of(
    x: Tensor,
    kernel: Sequence[Size],
    *,
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **attributes: Any,
) -> Window:
    """The window of the convolution that an ONNX ConvTranspose is the gradient of. Its pads may be negative."""
    rank = len(kernel)
    window = window_of(x, kernel, auto_pad="VALID" if auto_pad == "VALID" else "NOTSET", **attributes)
    extra = output_padding or [0] * rank
    pads = list(window.pads)
    if output_shape or auto_pad.startswith("SAME"):
        spans = extents(kernel, window.dilations)
        for axis, (size, stride, span) in enumerate(zip(sizes(x, 2), window.strides, spans)):
            excess = (size - 1) * stride - output_shape[axis - rank] if output_shape else -stride
            total = excess + span + extra[axis]
            begin = _halves(total)[auto_pad != "SAME_UPPER"]
            pads[axis] = begin
            pads[rank + axis] = total - begin
    return replace(window, pads=[*pads[:rank], *(pad - more for pad, more in zip(pads[rank:], extra))])


def patches(x: Tensor, kernel: Sequence[Size], window: Window, fill: float | None = None) -> Tensor:
    """Every window's cells, as [batch, channels, out₁, kernel₁, out₂, kernel₂, ...]. Padding holds `fill`."""
    x = pad_spatial(x, window.pads, fill)
    axes = zip(range(2, x.rank), sizes(x, 2), kernel, window.strides, window.dilations)
    for axis, size, length, stride, dilation in reversed(list(axes)):
        starts = arange(0, size - (length - 1) * dilation, stride)
        x = op.Gather(x, starts[:, None] + arange(length) * dilation, axis=axis)
    return x


def folded(positions: Tensor, length: Tensor, mode: str) -> Tensor:
    """Bring positions into an axis. "reflect" mirrors at the outer cells' centers, and "symmetric" at their edges."""
    if mode == "edge":
        return op.Max(op.Min(positions, length - 1), 0)
    if mode == "wrap":
        return positions % op.Max(length, 1)
    period = op.Max(2 * length - (2 if mode == "reflect" else 0), 1)
    return op.Min(positions % period, (-positions - int(mode == "symmetric")) % period)


def pad_spatial(x: Tensor, pads: Sequence[Size], value: float | None = None) -> Tensor:
    half = len(pads) // 2
    if all(isinstance(pad, int) and pad == 0 for pad in pads):
        return x
    return op.Pad(x, vector(0, 0, pads[:half], 0, 0, pads[half:]), value)


def convolve(x: Tensor, w: Tensor, b: Tensor | None, window: Window) -> Tensor:
    if not window.is_static:
        x = pad_spatial(x, window.pads)
    pads = window.pads if window.is_static else None
    return op.Conv(x, w, b, strides=window.strides, pads=pads, dilations=window.dilations, group=window.group)


def convolve_patches(x: Tensor, w: Tensor, b: Tensor | None, window: Window) -> Tensor:
    """Without a Conv: one matrix product of the weights with every window's cells."""
    cells = patches(x, sizes(w, 2), window)
    cells = cells.transpose(0, 1, *range(3, cells.rank, 2), *range(2, cells.rank, 2))
    batch = x.dims(0, 1)
    out = cells.dims(x.rank)
    depth = w.dims(1).prod()
    y = w.reshape(window.group, w.dim(0) / window.group, depth) @ cells.reshape(batch, window.group, depth, out.prod())
    y = y.reshape(batch, w.dims(0, 1), out)
    return y if b is None else y + along_channels(b, y)


def input_gradient(g: Tensor, w: Tensor, spatial: Sequence[Size], window: Window) -> Tensor:
    """The gradient for the input, whose spatial sizes are `spatial`."""
    half = len(spatial)
    begins = window.pads[:half]
    ends = window.pads[half:]
    spans = extents(sizes(w, 2), window.dilations)
    attributes = {"dilations": window.dilations, "group": window.group}
    reverse = [span - 1 - pad for span, pad in zip(spans * 2, window.pads)]
    if set(window.strides) == {1} and all(isinstance(pad, int) and pad >= 0 for pad in reverse):
        # onnxruntime's Conv is much faster than its ConvTranspose.
        return op.Conv(g, reversed_kernel(w, window.group), pads=reverse, **attributes)
    covered = [(size - 1) * stride + span for size, stride, span in zip(sizes(g, 2), window.strides, spans)]
    missed = [size + begin + end - reach for size, begin, end, reach in zip(spatial, begins, ends, covered)]
    if window.is_static and all(isinstance(rest, int) and 0 <= rest < s for rest, s in zip(missed, window.strides)):
        return op.ConvTranspose(g, w, strides=window.strides, pads=window.pads, output_padding=missed, **attributes)
    whole = op.ConvTranspose(g, w, strides=window.strides, **attributes)
    whole = pad_spatial(whole, [*[0] * half, *window.strides])  # cells that no window reached get no gradient
    return whole[(slice(None), slice(None), *(slice(begin, begin + size) for begin, size in zip(begins, spatial)))]


def weight_gradient(x: Tensor, g: Tensor, kernel: Sequence[Size], window: Window) -> Tensor:
    """The gradient for the weights, in the form that onnxruntime runs faster."""
    fixed = [size for size in (x.shape[1], *kernel) if isinstance(size, int)]
    if window.group == 1 and len(fixed) > len(kernel) and fixed[0] >= _WIDE and 0 < math.prod(fixed[1:]) <= _MOST_TAPS:
        return _by_products(x, g, fixed[1:], window)
    return _by_convolution(x, g, kernel, window)


def _by_products(x: Tensor, g: Tensor, kernel: Sequence[int], window: Window) -> Tensor:
    """One matrix product for each row of the kernel, so that x is repeated only as often as a row is long."""
    x = pad_spatial(x, window.pads)
    pixels = channels_last(x).reshape(x.dim(0), x.dims(2).prod(), x.dim(1))
    steps = [x.dims(axis + 1).prod() for axis in range(2, x.rank - 1)] + [1]
    cells = arange(kernel[-1]) * window.dilations[-1]
    for axis, (stride, step) in enumerate(zip(window.strides, steps), 2):
        cells += (arange(g.dim(axis)) * (stride * step)).unsqueeze(range(1, x.rank - axis + 1))
    incoming = op.Flatten(channels_last(g), axis=-1)
    parts = []
    for row in itertools.product(*map(range, kernel[:-1])):
        offset = sum(tap * dilation * step for tap, dilation, step in zip(row, window.dilations, steps))
        parts.append(op.Gemm(incoming, op.Flatten(op.Gather(pixels, cells + offset, axis=1), axis=-2), transA=1))
    return channels_first(concat(parts, 1).reshape(g.dim(1), kernel, x.dim(1)))


def _by_convolution(x: Tensor, g: Tensor, kernel: Sequence[Size], window: Window) -> Tensor:
    """A convolution in which batch and channels, and strides and dilations, swap roles."""
    swapped = Window(window.dilations, window.pads, window.strides, window.group)
    batch, channels, *spatial = sizes(x)
    if window.group == 1:
        x = x.swapaxes(0, 1)
    else:
        each = channels // window.group if isinstance(channels, int) else channels / window.group
        x = x.reshape(batch, window.group, each, spatial).swapaxes(0, 2).reshape(each, window.group * batch, spatial)
    dw = convolve(x, g.swapaxes(0, 1), None, swapped).swapaxes(0, 1)
    exact = [isinstance(size, int) and size == dim for size, dim in zip(kernel, dw.shape[2:])]
    return dw[(slice(None), slice(None), *(slice(None if ok else size) for ok, size in zip(exact, kernel)))]


def channel_sums(g: Tensor) -> Tensor:
    return g.sum(range(2, g.rank)).sum(0)  # onnxruntime is quick only where the summed axes are adjacent


def reversed_kernel(w: Tensor, group: int) -> Tensor:
    """[out, in / group, *kernel] to [in, out / group, *kernel], with the kernel flipped."""
    _, each, *kernel = sizes(w)
    if group == 1:
        w = w.swapaxes(0, 1)
    else:
        w = w.reshape(group, -1, each, kernel).swapaxes(1, 2).reshape(group * each, -1, kernel)
    return w[(slice(None), slice(None), *(slice(None) if size == 1 else slice(None, None, -1) for size in kernel))]


def _halves(total: Size) -> tuple[Size, Size]:
    """The smaller and the larger half of a total that counts as 0 if it is negative."""
    total = max(total, 0) if isinstance(total, int) else op.Max(total, 0)
    half = total // 2 if isinstance(total, int) else total / 2
    return half, total - half
