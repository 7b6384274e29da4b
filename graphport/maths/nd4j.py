"""The formulas that ND4J has its own way, which Deeplearning4j's layers and SameDiff's ops share."""

from __future__ import annotations

import math
from collections.abc import Sequence

from graphport.errors import Unsupported
from graphport.ir import Tensor, op, where
from graphport.maths.convolution import transposed_conv
from graphport.maths.elementary import sign_and_size
from graphport.maths.normalization import moments
from graphport.maths.pooling import average_pool
from graphport.maths.windows import Padding, Sliding, Window, extents, sizes


def rational_tanh(x: Tensor) -> Tensor:
    """An approximation of 1.7159 · tanh(2x / 3)."""
    sign, size = sign_and_size(x * (2 / 3))
    squared = size * size
    return 1.7159 * sign * (1 - 1 / (1 + size + squared + 1.41645 * squared * squared))


def rectified_tanh(x: Tensor) -> Tensor:
    return op.Relu(op.Tanh(x))


def sigmoid_gelu(x: Tensor) -> Tensor:
    return x * op.Sigmoid(1.702 * x)


def precise_gelu(x: Tensor) -> Tensor:
    """Not the usual tanh form: ND4J cubes the coefficient too, and its models were trained with that."""
    inner = x + 0.044715**3 * x * x * x
    return x / 2 * (1 + op.Tanh(math.sqrt(2 / math.pi) * inner))


def mish(x: Tensor) -> Tensor:
    return x * op.Tanh(op.Softplus(x))


def standardize(x: Tensor, axes: Sequence[int]) -> Tensor:
    """A mean of 0 and a variance of 1, with no epsilon. Equal elements give 0."""
    _, centered, variance = moments(x, axes)
    return (centered / op.Sqrt(where(variance > 0, variance, 1))).astype(x.dtype)


def p_norm(x: Tensor, p: float, axes: Sequence[int], keepdims: bool = False) -> Tensor:
    return (abs(x) ** p).sum(axes, keepdims) ** (1 / p)


def p_norm_pool(x: Tensor, p: float, kernel: Sequence[int], window: Window) -> Tensor:
    means = average_pool(abs(x) ** p, kernel, window, count_pads=True)
    return (means * math.prod(kernel)) ** (1 / p)


def refuse_negative_padding(kernel: Sequence[int], sliding: Sliding) -> None:
    """Where TensorFlow's same padding stops at 0, ND4J's goes below, and so moves the windows."""
    if sliding.padding is not Padding.SAME:
        return
    for stride, span in zip(sliding.strides, extents(kernel, sliding.dilations)):
        if stride - span >= 2:
            raise Unsupported(f"ND4J's same padding can be negative for a window of {span} with a stride of {stride}")


def deconvolve(x: Tensor, w: Tensor, sliding: Sliding, bias: Tensor | None) -> Tensor:
    """A transposed convolution whose result is as small as its padding allows. `w` is [in, out, *kernel]."""
    kernel = sizes(w, 2)
    if sliding.padding is Padding.SAME:
        spatial = [size * stride for size, stride in zip(sizes(x, 2), sliding.strides)]
    else:
        window = sliding.over(x, kernel)
        axes = zip(sizes(x, 2), window.strides, extents(kernel, window.dilations), window.begins, window.ends)
        spatial = [(size - 1) * stride + span - begin - end for size, stride, span, begin, end in axes]
    return transposed_conv(x, w, spatial, sliding, bias)
