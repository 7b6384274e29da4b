"""TensorFlow's layouts and sliding windows, in ONNX's terms; and the ops that translate between layouts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from graphport.errors import Unsupported
from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, channels_first, channels_last, constant
from graphport.maths.axes import length, ranked
from graphport.maths.convolution import Size, Window, extents, same_pads

T = TypeVar("T")


@dataclass(frozen=True)
class Layout:
    """A `data_format`, such as "NHWC"."""

    name: str

    def __post_init__(self) -> None:
        if self.name not in ("NWC", "NCW", "NHWC", "NCHW", "NDHWC", "NCDHW"):
            raise Unsupported(f"its data_format is {self.name!r}")

    @property
    def channel_axis(self) -> int:
        return self.name.index("C")

    def enter(self, x: Tensor) -> Tensor:
        """To channels first."""
        x = ranked(x, len(self.name))
        return x if self.channel_axis == 1 else channels_first(x)

    def leave(self, x: Tensor) -> Tensor:
        return x if self.channel_axis == 1 else channels_last(x)

    def spatial(self, per_axis: Sequence[T]) -> list[T]:
        return [item for axis, item in zip(self.name, per_axis, strict=True) if axis not in "NC"]

    def steps(self, name: str, per_axis: Sequence[int]) -> list[int]:
        """The spatial part of an attribute such as `strides`."""
        if min(per_axis) < 1 or per_axis[0] != 1 or per_axis[self.channel_axis] != 1:
            raise Unsupported(f"its {name} must be positive, and 1 for batch and channels, not {list(per_axis)}")
        return self.spatial(per_axis)

    def window(
        self,
        spatial: Sequence[Size],
        kernel: Sequence[Size],
        strides: Sequence[int],
        padding: str,
        explicit_paddings: Sequence[int] = (),
        dilations: Sequence[int] = (),
        group: int = 1,
    ) -> Window:
        """From the sizes of the spatial axes, and attributes that have an entry for every axis."""
        strides = self.steps("strides", strides)
        dilations = self.steps("dilations", dilations or [1] * len(self.name))
        pads: Sequence[Size] = [0] * 2 * len(strides)
        if padding == "SAME":
            pads = same_pads(spatial, kernel, strides, dilations)
        elif padding == "EXPLICIT":
            pads = self.spatial(explicit_paddings[::2]) + self.spatial(explicit_paddings[1::2])
        return Window(strides, pads, dilations, group)


@tf_rule("DataFormatDimMap")
def map_axes(axes: Tensor, *, src_format: str, dst_format: str) -> Tensor:
    return constant([dst_format.index(axis) for axis in src_format], axes.dtype)[axes]


@tf_rule("DataFormatVecPermute")
def permute_sizes(x: Tensor, *, src_format: str, dst_format: str) -> Tensor:
    """`x` has a row for each axis, or for each spatial one."""
    if length(x if x.rank == 1 else x[:, 0]) == len(src_format) - 2:
        src_format, dst_format = (name.replace("N", "").replace("C", "") for name in (src_format, dst_format))
    return x[constant([src_format.index(axis) for axis in dst_format])]


def output_sizes(spatial: Sequence[Size], kernel: Sequence[Size], window: Window) -> list[Size]:
    spans = extents(kernel, window.dilations)
    ends = window.pads[len(kernel) :]
    rooms = [size + begin + end - span for size, begin, end, span in zip(spatial, window.pads, ends, spans)]
    return [
        max(room // stride + 1, 0) if isinstance(room, int) else (room + stride) / stride
        for room, stride in zip(rooms, window.strides)
    ]


def has_zero(*sizes: Any) -> bool:
    """Whether one of these sizes is known to be 0. onnxruntime's sliding ops refuse most empty tensors."""
    return any(isinstance(size, int) and size == 0 for size in sizes)
