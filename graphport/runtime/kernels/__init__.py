"""Native CPU kernels, and the table of the op that each one serves. Numba loads only when one runs."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Shape = tuple[int, ...]
ShapeTest = Callable[..., bool]  # takes an op's inputs as shapes, and its attributes


def _always(*shapes: Shape, **attributes: object) -> bool:
    return True


@dataclass(frozen=True)
class Kernel:
    """A function that takes an op's inputs as arrays, and its attributes as keywords."""

    home: str  # module.function
    worthwhile: ShapeTest = _always  # for an own op: whether this one call repays loading Numba
    accepts: ShapeTest = _always  # for a standard op: whether the kernel covers this case; sizes may be names
    absorbs: tuple[str, ...] = ()  # the Add of a bias, Relu or Clip from 0 that it applies too, where they follow it
    selective: bool = False  # whether it takes `wanted`, a flag for each output, and leaves the others out
    standalone: bool = False  # whether its results are fresh arrays in C order, fit to hand to a caller

    @functools.cached_property
    def run(self) -> Callable[..., Any]:
        module, _, function = self.home.rpartition(".")
        return getattr(importlib.import_module(f"{__name__}.{module}"), function)


def _from(elements: int) -> ShapeTest:
    def has_large_input(*shapes: Shape | None, **attributes: object) -> bool:
        return any(math.prod(shape) >= elements for shape in shapes if shape is not None)

    return has_large_input


def _from_products(products: int) -> ShapeTest:
    """For a convolution's gradient, whose last input is g, and whose weights end in the output channels."""

    def has_many_products(x: Shape, w: Shape, b_or_g: Shape, g: Shape | None = None, **attributes: object) -> bool:
        return math.prod(g or b_or_g) * math.prod(w[:-1]) >= products

    return has_many_products


def _is_image(x: Shape, *others: Shape, **attributes: object) -> bool:
    """With a batch, channels and up to three more axes."""
    return len(x) <= 5


def _counts_no_overhang(x: Shape, *, ceil_mode: int = 0, count_include_pad: int = 0, **attributes: object) -> bool:
    return _is_image(x) and not (ceil_mode and count_include_pad)


def _normalizes_like_its_gain(x: Shape, *parameters: Shape, axis: int = -1, **attributes: object) -> bool:
    return all(shape == x[axis:] for shape in parameters)


def _are_matrices(a: Shape, b: Shape) -> bool:
    return len(a) > 1 and len(b) > 1


KERNELS = {
    # ONNX's ops, in float32. They run here only between the kernels below, to spare changes of layout.
    "AveragePool": Kernel("layers.average_pool", accepts=_counts_no_overhang),
    "Conv": Kernel("layers.convolution", accepts=_is_image, absorbs=("Relu", "Clip")),
    "ConvTranspose": Kernel("layers.transposed_convolution", accepts=_is_image),
    "LayerNormalization": Kernel("rows.layer_norm", accepts=_normalizes_like_its_gain),
    "LogSoftmax": Kernel("rows.log_softmax"),
    "MatMul": Kernel("layers.dense", accepts=_are_matrices, absorbs=("Add", "Relu")),
    "MaxPool": Kernel("layers.max_pool", accepts=_is_image),
    "Softmax": Kernel("rows.softmax"),
    # Own ops, in float32 and float64, each from about the size at which it saves 0.1 ms a call.
    "avgpool2d_bp": Kernel("layers.average_pool_bp", _from(1 << 18)),
    "avgpool3dnew_bp": Kernel("layers.average_pool_bp", _from(1 << 18)),
    "conv1d_bp": Kernel("layers.convolution_bp", _from_products(1 << 22), selective=True),
    "conv2d_bp": Kernel("layers.convolution_bp", _from_products(1 << 22), selective=True),
    "conv3dnew_bp": Kernel("layers.convolution_bp", _from_products(1 << 20), selective=True),
    "cube_bp": Kernel("elementwise.cube_bp", _from(1 << 18), standalone=True),
    "cubederivative": Kernel("elementwise.cubederivative", _from(1 << 18), standalone=True),
    "dot_product_attention": Kernel("attention.dot_product_attention", _from(1 << 16)),
    "dot_product_attention_bp": Kernel("attention.dot_product_attention_bp", _from(1 << 16)),
    "gru_cells": Kernel("recurrent.gru.gru_cells", _from(1 << 17)),
    "gru_cells_bp": Kernel("recurrent.gru.gru_cells_bp", _from(1 << 17)),
    "layer_norm_bp": Kernel("rows.layer_norm_bp", _from(1 << 17)),
    "lrn_bp": Kernel("lrn.lrn_bp", _from(1 << 14), standalone=True),
    "lstm_cells": Kernel("recurrent.lstm.lstm_cells", _from(1 << 17)),
    "lstm_cells_bp": Kernel("recurrent.lstm.lstm_cells_bp", _from(1 << 17)),
    "maxpool2d_bp": Kernel("layers.max_pool_bp", _from(1 << 17)),
    "maxpool3dnew_bp": Kernel("layers.max_pool_bp", _from(1 << 17)),
    "resample_axis": Kernel("resampling.resample_axis", _from(1 << 18)),
    "resample_axis_bp": Kernel("resampling.resample_axis_bp", _from(1 << 18)),
    "rnn_cells": Kernel("recurrent.rnn.rnn_cells", _from(1 << 17)),
    "rnn_cells_bp": Kernel("recurrent.rnn.rnn_cells_bp", _from(1 << 17)),
    "scatter_add": Kernel("rows.scatter_add"),
    "squaredsubtract_bp": Kernel("differences.squaredsubtract_bp", _from(1 << 17), standalone=True),
}
