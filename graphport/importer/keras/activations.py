"""Keras's activations, by name. Each is a function of one tensor, with the defaults of `keras.activations`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from graphport.importer.keras.registry import Activation
from graphport.importer.keras.values import Version
from graphport.ir import Tensor, op
from graphport.maths import activations as maths

# These have several definitions. In a file from before Keras had its own, the name stands for the author's function.
_BUILT_IN_SINCE = {"gelu": (2, 4), "hard_swish": (3, 0), "hard_silu": (3, 0), "celu": (3, 0), "glu": (3, 0)}


def activation_named(name: str, version: Version, backend: str | None) -> Activation | None:
    if name == "hard_sigmoid" and version < (3, 0):
        return functools.partial(maths.hard_sigmoid, slope=0.2)
    if backend == "tfjs":
        return functools.partial(maths.gelu, approximate=True) if name == "gelu_new" else ACTIVATIONS.get(name)
    if version < _BUILT_IN_SINCE.get(name, (2, 0)):
        return None
    return ACTIVATIONS.get(name)


def relu(x: Tensor, negative_slope: float = 0, max_value: float | None = None, threshold: float = 0) -> Tensor:
    if negative_slope and max_value is None and not threshold:
        return leaky_relu(x, negative_slope)
    positive = maths.thresholded(x, threshold) if threshold else x
    if max_value is not None:
        positive = op.Clip(positive, 0, max_value)
    elif not threshold:
        positive = op.Relu(x)
    if negative_slope:
        return positive - negative_slope * op.Relu(threshold - x)
    return positive


def leaky_relu(x: Tensor, negative_slope: float = 0.2) -> Tensor:
    return op.LeakyRelu(x, alpha=float(negative_slope))


def elu(x: Tensor, alpha: float = 1) -> Tensor:
    return op.Elu(x, alpha=float(alpha))


def celu(x: Tensor, alpha: float = 1) -> Tensor:
    return op.Celu(x, alpha=float(alpha))


def softmax(x: Tensor, axis: int | Sequence[int] | None = -1) -> Tensor:
    return maths.over_axes("Softmax", x, _axes(x, axis))


def log_softmax(x: Tensor, axis: int | Sequence[int] | None = -1) -> Tensor:
    return maths.over_axes("LogSoftmax", x, _axes(x, axis))


def _axes(x: Tensor, axis: int | Sequence[int] | None) -> Sequence[int]:
    if axis is None:
        return range(x.rank)
    return [axis] if isinstance(axis, int) else axis


ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "linear": lambda x: x,
    "celu": celu,
    "elu": elu,
    "exponential": lambda x: op.Exp(x),
    "gelu": maths.gelu,
    "glu": maths.glu,
    "hard_shrink": maths.hard_shrink,
    "hard_sigmoid": lambda x: maths.hard_sigmoid(x),
    "hard_silu": maths.hard_swish,
    "hard_swish": maths.hard_swish,
    "hard_tanh": lambda x: op.Clip(x, -1, 1),
    "leaky_relu": leaky_relu,
    "log_sigmoid": maths.log_sigmoid,
    "log_softmax": log_softmax,
    "log_softmax_v2": log_softmax,  # `tf.nn`'s own names, which Keras 2 saves for its functions
    "mish": lambda x: op.Mish(x),
    "relu": relu,
    "relu6": maths.relu6,
    "selu": maths.selu,
    "sigmoid": lambda x: op.Sigmoid(x),
    "silu": maths.swish,
    "soft_shrink": maths.soft_shrink,
    "softmax": softmax,
    "softmax_v2": softmax,
    "softplus": lambda x: op.Softplus(x),
    "softsign": lambda x: op.Softsign(x),
    "sparse_plus": maths.sparse_plus,
    "sparse_sigmoid": lambda x: maths.hard_sigmoid(x, slope=0.5),
    "sparsemax": maths.sparsemax,
    "squareplus": maths.squareplus,
    "swish": maths.swish,
    "tanh": lambda x: op.Tanh(x),
    "tanh_shrink": lambda x: x - op.Tanh(x),
}
