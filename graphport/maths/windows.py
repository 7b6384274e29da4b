"""The geometry of sliding windows, which convolutions and pools share. Tensors are [batch, channels, *spatial]."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphport.ir import Tensor, arange, channels_first, channels_last, op, rank_of, vector
from graphport.maths.axes import Size


class Layout(enum.Enum):
    """Where a tensor has its channels. A layer on it is `layout.leave(layer(layout.enter(x)))`."""

    CHANNELS_FIRST = enum.auto()
    CHANNELS_LAST = enum.auto()

    def enter(self, x: Tensor) -> Tensor:
        return x if self is Layout.CHANNELS_FIRST else channels_first(x)

    def leave(self, x: Tensor) -> Tensor:
        return x if self is Layout.CHANNELS_FIRST else channels_last(x)


class Padding(enum.Enum):
    VALID = enum.auto()  # none
    SAME = enum.auto()  # enough for ceil(size / stride) windows; an odd element goes at the end
    CAUSAL = enum.auto()  # all at the beginning, so that no window sees a later element


@dataclass(frozen=True)
class Window:
    """How a kernel moves over one input. `pads` holds all beginnings, then all ends."""

    strides: Sequence[int]
    pads: Sequence[Size]
    dilations: Sequence[int]
    group: int = 1
    is_same: bool = False  # whether the pads are those of `Padding.SAME`

    @property
    def begins(self) -> Sequence[Size]:
        return self.pads[: len(self.strides)]

    @property
    def ends(self) -> Sequence[Size]:
        return self.pads[len(self.strides) :]

    @property
    def is_static(self) -> bool:
        return all(isinstance(pad, int) for pad in self.pads)

    @property
    def is_padded(self) -> bool:
        return not all(has_zero(pad) for pad in self.pads)

    def beyond(self, pads: Sequence[Size]) -> Window:
        """The same window, over an input that already has these pads."""
        return replace(self, pads=[whole - part for whole, part in zip(self.pads, pads)], is_same=False)

    def output_sizes(self, spatial: Sequence[Size], kernel: Sequence[Size]) -> list[Size]:
        """How many windows fit along each axis."""
        spans = extents(kernel, self.dilations)
        rooms = [size + begin + end - span for size, begin, end, span in zip(spatial, self.begins, self.ends, spans)]
        return [_window_count(room, stride) for room, stride in zip(rooms, self.strides)]


@dataclass(frozen=True)
class Sliding:
    """How a layer's kernel moves over any input. Padding by number lists all beginnings, then all ends."""

    strides: Sequence[int]
    padding: Padding | Sequence[int] = Padding.VALID
    dilations: Sequence[int] = ()

    def over(self, x: Tensor, kernel: Sequence[Size]) -> Window:
        return self.window(sizes(x, 2), kernel)

    def window(self, spatial: Sequence[Size], kernel: Sequence[Size], group: int = 1) -> Window:
        """The window over an input of these spatial sizes."""
        dilations = self.dilations or [1] * len(self.strides)
        none = [0] * len(self.strides)
        pads: Sequence[Size]
        match self.padding:
            case Padding.VALID:
                pads = none + none
            case Padding.SAME:
                pads = same_pads(spatial, kernel, self.strides, dilations)
            case Padding.CAUSAL:
                pads = [*(span - 1 for span in extents(kernel, dilations)), *none]
            case _:
                pads = self.padding
        return Window(self.strides, pads, dilations, group, is_same=self.padding is Padding.SAME)


def sizes(x: Tensor, start: int = 0) -> list[Size]:
    """The dimensions from `start` on."""
    return [dim if isinstance(dim, int) else x.dim(axis) for axis, dim in enumerate(x.shape) if axis >= start]


def has_zero(*lengths: Size | str) -> bool:
    """Whether one of these is known to be 0. onnxruntime's sliding ops refuse most empty tensors."""
    return any(isinstance(length, int) and length == 0 for length in lengths)


def extents(kernel: Sequence[Size], dilations: Sequence[int]) -> list[Size]:
    """How far a dilated kernel reaches along each axis."""
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations)]


def same_pads(
    spatial: Sequence[Size], kernel: Sequence[Size], strides: Sequence[int], dilations: Sequence[int]
) -> list[Size]:
    """The pads of `Padding.SAME`."""
    begins: list[Size] = []
    ends: list[Size] = []
    for size, extent, stride in zip(spatial, extents(kernel, dilations), strides):
        total = extent - 1
        depends_on_size = stride > 1 and not has_zero(total)
        if depends_on_size:
            total = total - (size + stride - 1) % stride
        begin, end = _halves(total)
        begins.append(begin)
        ends.append(end)
    return begins + ends


def pad_spatial(x: Tensor, pads: Sequence[Size], value: float | None = None) -> Tensor:
    if all(has_zero(pad) for pad in pads):
        return x
    rank = len(pads) // 2
    return op.Pad(x, vector(0, 0, pads[:rank], 0, 0, pads[rank:]), value)


def pads_for_all_axes(x: Tensor, pads: Tensor, axes: Tensor) -> Tensor:
    """The amounts of a Pad that names its axes, with zeros for the others."""
    rank = rank_of(x)
    is_chosen = (vector(axes) % rank).unsqueeze(1).eq(arange(rank))
    return (pads.reshape(2, -1, 1) * is_chosen.astype(pads.dtype)).sum(1).reshape(-1)


def patches(x: Tensor, kernel: Sequence[Size], window: Window, fill: float | None = None) -> Tensor:
    """Every window's elements, as [batch, channels, out₁, kernel₁, out₂, kernel₂, ...]. Padding holds `fill`."""
    x = pad_spatial(x, window.pads, fill)
    spatial = sizes(x, 2)
    for axis in reversed(range(len(kernel))):
        dilation = window.dilations[axis]
        starts = arange(0, spatial[axis] - (kernel[axis] - 1) * dilation, window.strides[axis])
        x = op.Gather(x, starts[:, None] + arange(kernel[axis]) * dilation, axis=2 + axis)
    return x


def patch_columns(x: Tensor, kernel: Sequence[Size], window: Window) -> Tensor:
    """The same elements as [batch, channels, *kernel, *out]."""
    cells = patches(x, kernel, window)
    kernel_axes = range(3, cells.rank, 2)
    output_axes = range(2, cells.rank, 2)
    return cells.transpose(0, 1, *kernel_axes, *output_axes)


def folded(positions: Tensor, length: Tensor, mode: str) -> Tensor:
    """Bring positions into an axis. "reflect" mirrors at the outer elements' centers, "symmetric" at their edges."""
    if mode == "edge":
        return op.Max(op.Min(positions, length - 1), 0)
    if mode == "wrap":
        return positions % op.Max(length, 1)
    unrepeated = 2 if mode == "reflect" else 0
    period = op.Max(2 * length - unrepeated, 1)
    return op.Min(positions % period, (-positions - int(mode == "symmetric")) % period)


# The windows that the attributes of the IR's own nodes describe. Other attributes are let through unread.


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
    """The window of a Conv, or of a pool without `ceil_mode`."""
    rank = len(kernel)
    strides = strides or [1] * rank
    dilations = dilations or [1] * rank
    if auto_pad.startswith("SAME"):
        same = same_pads(sizes(x, 2), kernel, strides, dilations)
        if auto_pad != "SAME_UPPER":
            same = same[rank:] + same[:rank]
        return Window(strides, same, dilations, group)
    if auto_pad == "VALID" or not pads:
        pads = [0] * 2 * rank
    return Window(strides, pads, dilations, group)


def transposed_window_of(
    x: Tensor,
    kernel: Sequence[Size],
    *,
    auto_pad: str = "NOTSET",
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
    dilations: Sequence[int] = (),
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **_: object,
) -> Window:
    """The window of the convolution that a ConvTranspose is the gradient of. Its pads may be negative."""
    rank = len(kernel)
    given = () if auto_pad == "VALID" else pads
    window = window_of(x, kernel, strides=strides, pads=given, dilations=dilations, group=group)
    extra = output_padding or [0] * rank
    begins = list(window.begins)
    ends = list(window.ends)
    if output_shape or auto_pad.startswith("SAME"):
        spans = extents(kernel, window.dilations)
        for axis, (size, stride, span) in enumerate(zip(sizes(x, 2), window.strides, spans)):
            excess = (size - 1) * stride - output_shape[axis - rank] if output_shape else -stride
            total = excess + span + extra[axis]
            smaller, larger = _halves(total)
            begins[axis] = smaller if auto_pad == "SAME_UPPER" else larger
            ends[axis] = total - begins[axis]
    return replace(window, pads=[*begins, *(end - more for end, more in zip(ends, extra))])


def _window_count(room: Size, stride: int) -> Size:
    """`room` is how far the first window can move."""
    if isinstance(room, int):
        return max(room // stride + 1, 0)
    return (room + stride) / stride


def _halves(total: Size) -> tuple[Size, Size]:
    """The smaller and the larger half of a total that counts as 0 if it is negative."""
    if isinstance(total, int):
        total = max(total, 0)
        return total // 2, total - total // 2
    clamped = op.Max(total, 0)
    half = clamped / 2
    return half, clamped - half
