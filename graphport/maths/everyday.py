"""The ops that a new head or a preprocessing step usually needs, under the names that they have everywhere."""

from __future__ import annotations

from collections.abc import Sequence

from graphport.errors import InvalidInput
from graphport.ir import Tensor, op, vector
from graphport.maths import activations

_RESIZE_MODES = {
    "nearest": {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
    "linear": {"mode": "linear"},
    "cubic": {"mode": "cubic"},
}


def relu(x: Tensor) -> Tensor:
    return op.Relu(x)


def leaky_relu(x: Tensor, *, slope: float = 0.01) -> Tensor:
    return op.LeakyRelu(x, alpha=slope)


def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    return activations.gelu(x, approximate)


def sigmoid(x: Tensor) -> Tensor:
    return op.Sigmoid(x)


def tanh(x: Tensor) -> Tensor:
    return op.Tanh(x)


def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return op.Softmax(x, axis=axis)


def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return op.LogSoftmax(x, axis=axis)


def argmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return op.ArgMax(x, axis=axis, keepdims=0)


def concat(*parts: Tensor, axis: int = 0) -> Tensor:
    return op.Concat(*parts, axis=axis)


def resize(x: Tensor, *, size: Sequence[int], mode: str = "linear", channels_last: bool = False) -> Tensor:
    """A batch of images at another size, as PyTorch's `interpolate` gives it."""
    if mode not in _RESIZE_MODES:
        raise InvalidInput(f"mode must be one of {', '.join(_RESIZE_MODES)}, not {mode!r}")
    if len(size) != x.rank - 2:
        raise InvalidInput(f"size must have {x.rank - 2} numbers, one for each axis but the batch and the channels")
    images = x.moveaxis(-1, 1) if channels_last else x
    resized = op.Resize(images, None, None, vector(images.dims(0, 2), size), **_RESIZE_MODES[mode])
    return resized.moveaxis(1, -1) if channels_last else resized
