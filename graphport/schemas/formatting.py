"""Writing floats as text. ONNX's Cast chooses its own digits, so this runs natively."""

from __future__ import annotations

import numpy as np

from graphport.ir import Array, Tensor, native_op, opaque


def _format(x: Array, *, template: str) -> Array:
    return np.array([(template % number).encode() for number in x.flat], object).reshape(x.shape)


@native_op(_format)
def format_floats(x: Tensor, *, template: str) -> Tensor:
    """Each number as C's printf writes it with `template`, such as "%8.3f"."""
    return opaque(object, x.known_shape)
