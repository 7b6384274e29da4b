"""The arguments of ND4J's layers, which users pass by hand: checked, and put in the terms of `maths`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphport.errors import InvalidInput
from graphport.ir import Tensor, dims
from graphport.maths.axes import Size
from graphport.maths.convolution import filters_first
from graphport.maths.operands import require_floats, require_shape
from graphport.maths.windows import Layout, Window, extents, same_pads, sizes

Padding = str | Sequence[int]

LAYOUTS = {1: ("NWC", "NCW"), 2: ("NHWC", "NCHW"), 3: ("NDHWC", "NCDHW")}  # by the number of spatial axes


@dataclass(frozen=True)
class Geometry:
    """How a layer with `rank` spatial axes lays out its tensors and moves its kernel."""

    rank: int
    data_format: str
    strides: Sequence[int]
    padding: Padding
    dilations: Sequence[int]

    @property
    def layout(self) -> Layout:
        return Layout.CHANNELS_LAST if self.data_format.endswith("C") else Layout.CHANNELS_FIRST

    def enter(self, x: Tensor) -> Tensor:
        """The layer's input, with its channels first."""
        require_layout(x, self.data_format, self.rank)
        return self.layout.enter(x)

    def enter_gradient(self, g: Tensor, y: Tensor) -> Tensor:
        """The gradient for the result `y`, with its channels first as that has them."""
        require_shape("g", g, self.layout.leave(y).shape)
        return self.layout.enter(g)

    def window(self, x: Tensor, kernel: Sequence[Size]) -> Window:
        spatial = sizes(x, 2)
        strides = integers("strides", self.strides, [self.rank], least=1)
        dilations = integers("dilations", self.dilations, [self.rank], least=1)
        window = Window(strides, explicit_pads(self.padding, spatial, kernel, strides, dilations), dilations)
        for size, begin, end, extent in zip(spatial, window.begins, window.ends, extents(kernel, dilations)):
            room = size + begin + end
            if isinstance(room, int) and isinstance(extent, int) and not 0 < extent <= room:
                raise InvalidInput(
                    f"a kernel that spans {extent} cells does not fit an axis of {room}, padding included"
                )
        return window

    def convolution(self, x: Tensor, w: Tensor, b: Tensor | None, groups: int = 1) -> tuple[Tensor, Tensor, Window]:
        """The input, the weights and the window. The weights come as [*kernel, in / groups, out]."""
        x = self.enter(x)
        require_floats(x=x, w=w, b=b)
        [groups] = integers("groups", [groups], [1], least=1)
        channels = x.shape[1]
        depth = channels // groups if isinstance(channels, int) else "in"
        require_shape("w", w, (*("kD", "kH", "kW")[-self.rank :], depth, "out"))
        filters = w.shape[-1]
        if any(isinstance(count, int) and count % groups for count in (channels, filters)):
            raise InvalidInput(f"{groups} groups do not divide {channels} input and {filters} output channels")
        if b is not None and (b.rank > 2 or not dims.may_equal([dims.product(b.shape)], [filters])):
            shape = dims.show(b.shape)
            raise InvalidInput(f"b must have one element for each of {filters} channels, not the shape {shape}")
        w = filters_first(w)
        return x, w, replace(self.window(x, sizes(w, 2)), group=groups)


def explicit_pads(
    padding: Padding, spatial: Sequence[Size], kernel: Sequence[Size], strides: Sequence[int], dilations: Sequence[int]
) -> Sequence[Size]:
    """What a layer's padding comes to: all beginnings, then all ends."""
    rank = len(kernel)
    if not isinstance(padding, str):
        amounts = np.transpose(padding).ravel().tolist()  # pairs become beginnings, then ends
        pads = integers("padding", amounts, [rank, 2 * rank], least=0)
        return pads * 2 if len(pads) == rank else pads
    if padding == "SAME":
        return same_pads(spatial, kernel, strides, dilations)
    if padding == "VALID":
        return [0] * 2 * rank
    raise InvalidInput(f"padding must be 'SAME', 'VALID', or {rank} or {2 * rank} ints, not {padding!r}")


def bias_and_gradient(b_or_g: Tensor, g: Tensor | None) -> tuple[Tensor | None, Tensor]:
    """ND4J's backprop ops take the gradient last, after a bias if there is one."""
    return (None, b_or_g) if g is None else (b_or_g, g)


def require_layout(x: Tensor, data_format: str, rank: int) -> None:
    if data_format not in LAYOUTS[rank]:
        raise InvalidInput(f"data_format must be {' or '.join(LAYOUTS[rank])}, not {data_format!r}")
    require_floats(x=x)
    require_shape("x", x, tuple(data_format))


def integers(name: str, given: Sequence[int], counts: Sequence[int], least: int) -> list[int]:
    """`counts` are the lengths that will do."""
    try:
        numbers = [operator.index(number) for number in given]
    except TypeError:
        numbers = []
    if len(numbers) not in counts or min(numbers) < least:
        raise InvalidInput(f"{name} must be {' or '.join(map(str, counts))} int(s) of at least {least}, not {given!r}")
    return numbers
