"""TensorFlow's data formats and window attributes, and the ops that translate between data formats."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from graphport.errors import Unsupported
from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, constant
from graphport.maths.axes import length, ranked
from graphport.maths.windows import Layout, Padding, Sliding

T = TypeVar("T")


@dataclass(frozen=True)
class DataFormat:
    """A `data_format` such as "NHWC": the order of a tensor's axes, and of the entries of attributes like `strides`."""

    name: str

    def __post_init__(self) -> None:
        if self.name not in ("NWC", "NCW", "NHWC", "NCHW", "NDHWC", "NCDHW"):
            raise Unsupported(f"its data_format is {self.name!r}")

    @classmethod
    def of_rank(cls, rank: int, channels_last: bool) -> "DataFormat":
        spatial = "DHW"[2 - rank :]
        return cls(f"N{spatial}C" if channels_last else f"NC{spatial}")

    @property
    def channel_axis(self) -> int:
        return self.name.index("C")

    @property
    def layout(self) -> Layout:
        return Layout.CHANNELS_FIRST if self.channel_axis == 1 else Layout.CHANNELS_LAST

    def enter(self, x: Tensor) -> Tensor:
        return self.layout.enter(ranked(x, len(self.name)))

    def leave(self, x: Tensor) -> Tensor:
        return self.layout.leave(x)

    def spatial(self, per_axis: Sequence[T]) -> list[T]:
        return [item for axis, item in zip(self.name, per_axis, strict=True) if axis not in "NC"]

    def steps(self, name: str, per_axis: Sequence[int]) -> list[int]:
        """The spatial part of an attribute such as `strides`."""
        if min(per_axis) < 1 or per_axis[0] != 1 or per_axis[self.channel_axis] != 1:
            raise Unsupported(f"its {name} must be positive, and 1 for batch and channels, not {list(per_axis)}")
        return self.spatial(per_axis)

    def sliding(
        self, strides: Sequence[int], padding: str, explicit_paddings: Sequence[int] = (), dilations: Sequence[int] = ()
    ) -> Sliding:
        strides = self.steps("strides", strides)
        dilations = self.steps("dilations", dilations) if dilations else ()
        if padding != "EXPLICIT":
            return Sliding(strides, Padding[padding], dilations)
        begins = self.spatial(explicit_paddings[::2])
        ends = self.spatial(explicit_paddings[1::2])
        return Sliding(strides, begins + ends, dilations)


@tf_rule("DataFormatDimMap")
def map_axes(axes: Tensor, *, src_format: str, dst_format: str) -> Tensor:
    return constant([dst_format.index(axis) for axis in src_format], axes.dtype)[axes]


@tf_rule("DataFormatVecPermute")
def permute_sizes(x: Tensor, *, src_format: str, dst_format: str) -> Tensor:
    """`x` has a row for each axis, or for each spatial one."""
    rows = length(x if x.rank == 1 else x[:, 0])
    if rows == len(src_format) - 2:
        src_format = _spatial_letters(src_format)
        dst_format = _spatial_letters(dst_format)
    return x[constant([src_format.index(axis) for axis in dst_format])]


def _spatial_letters(data_format: str) -> str:
    return data_format.replace("N", "").replace("C", "")
