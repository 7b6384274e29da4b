"""Native CPU kernels, and which own op each one serves. Numba loads only when one runs."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Kernel:
    """`run` takes an op's arrays and attributes; `worthwhile` takes the same with shapes in place of the arrays."""

    home: str  # module.function
    worthwhile: Callable[..., bool] = lambda *shapes, **attributes: True
    selective: bool = False  # whether `run` takes `wanted`, a flag for each output, and leaves the others out
    standalone: bool = False  # whether its results are fresh arrays in C order, fit to hand to a caller

    @functools.cached_property
    def run(self) -> Callable[..., Any]:
        module, _, function = self.home.rpartition(".")
        return getattr(importlib.import_module(f"{__name__}.{module}"), function)


def _from(elements: int) -> Callable[..., bool]:
    return lambda *shapes, **_: max(math.prod(shape) for shape in shapes if shape is not None) >= elements


def _from_products(products: int) -> Callable[..., bool]:
    """For a convolution's gradient, whose last input is g, and whose weights end in the output channels."""
    return lambda x, w, *others, **_: math.prod([*filter(None, others)][-1]) * math.prod(w[:-1]) >= products


# Loading Numba takes most of a second, so a kernel is used from about the size at which it saves 0.1 ms a call.
_KERNELS = {
    "avgpool2d_bp": Kernel("layers.average_pool_bp", _from(1 << 18)),
    "avgpool3dnew_bp": Kernel("layers.average_pool_bp", _from(1 << 18)),
    "conv1d_bp": Kernel("layers.convolution_bp", _from_products(1 << 22), selective=True),
    "conv2d_bp": Kernel("layers.convolution_bp", _from_products(1 << 22), selective=True),
    "conv3dnew_bp": Kernel("layers.convolution_bp", _from_products(1 << 20), selective=True),
    "cube_bp": Kernel("elementwise.cube_bp", _from(1 << 18), standalone=True),
    "cubederivative": Kernel("elementwise.cubederivative", _from(1 << 18), standalone=True),
    "dot_product_attention": Kernel("attention.dot_product_attention", _from(1 << 16)),
    "dot_product_attention_bp": Kernel("attention.dot_product_attention_bp", _from(1 << 16)),
    "layer_norm_bp": Kernel("rows.layer_norm_bp", _from(1 << 17)),
    "lrn_bp": Kernel("lrn.lrn_bp", _from(1 << 14), standalone=True),
    "lstm_cells": Kernel("lstm.lstm_cells", _from(1 << 17)),
    "lstm_cells_bp": Kernel("lstm.lstm_cells_bp", _from(1 << 17)),
    "maxpool2d_bp": Kernel("layers.max_pool_bp", _from(1 << 17)),
    "maxpool3dnew_bp": Kernel("layers.max_pool_bp", _from(1 << 17)),
    "scatter_add": Kernel("rows.scatter_add"),
    "squaredsubtract_bp": Kernel("elementwise.squaredsubtract_bp", _from(1 << 17), standalone=True),
}


def find(op_name: str) -> Kernel | None:
    return _KERNELS.get(op_name)
