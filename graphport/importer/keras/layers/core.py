"""Dense layers, embeddings and activations."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.keras import activations
from graphport.importer.keras.layers.masking import masked_softmax
from graphport.importer.keras.policies import Policy
from graphport.importer.keras.registry import RULES, Activation, rule
from graphport.importer.keras.values import Config, Version
from graphport.ir import Tensor, op
from graphport.maths.activations import thresholded
from graphport.maths.checks import non_negative
from graphport.maths.einsum import einsum
from graphport.maths.operands import require_shape

EPSILON = 1e-7  # `keras.backend.epsilon()`


# Products


@rule("Dense")
def dense(
    x: Tensor,
    *,
    units: int,
    kernel: Tensor,
    bias: Tensor | None = None,
    kernel_scale: Tensor | None = None,
    activation: Activation,
    quantization_config: Config | None = None,
) -> Tensor:
    require_shape("the kernel", kernel, (x.shape[-1], units))
    if kernel_scale is None:
        y = x.astype(kernel.dtype) @ kernel
    else:
        x = _rounded_to_int8(x.astype(kernel_scale.dtype), [-1], quantization_config)
        y = x @ (kernel.astype(x.dtype) / kernel_scale)
    return activation(biased(y, bias))


@rule("TernaryDense")
def ternary_dense(
    x: Tensor,
    *,
    units: int,
    kernel: Tensor,
    bias: Tensor | None = None,
    threshold: float | None,
    activation: Activation,
) -> Tensor:
    """Each weight counts as -1, 0 or 1. Without a threshold, the mean size gives one, and a scale."""
    mean_size = abs(kernel).mean()
    is_kept = abs(kernel) > (0.5 * mean_size if threshold is None else threshold)
    ternary = op.Sign(kernel) * is_kept.astype(kernel.dtype)
    if threshold is None:
        ternary = ternary * mean_size
    return dense(x, units=units, kernel=ternary, bias=bias, activation=activation)


@rule("EinsumDense", ignores=["output_shape", "bias_axes"])
def einsum_dense(
    x: Tensor,
    *,
    equation: str,
    kernel: Tensor,
    bias: Tensor | None = None,
    kernel_scale: Tensor | None = None,
    activation: Activation,
) -> Tensor:
    if kernel_scale is not None:
        raise Unsupported("graphport reads Keras's int8 weights only in Dense and Embedding")
    y = einsum(equation, [x.astype(kernel.dtype), kernel])
    return activation(biased(y, bias))


@rule("RandomFourierFeatures", ignores=["output_dim", "scale"])
def fourier_features(x: Tensor, *, unscaled_kernel: Tensor, bias: Tensor, kernel_scale: Tensor) -> Tensor:
    return op.Cos(x.astype(bias.dtype) @ (unscaled_kernel / kernel_scale) + bias)


def biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias


def _rounded_to_int8(x: Tensor, axes: Sequence[int], config: Config | None) -> Tensor:
    """A quantized layer rounds its input too, on a scale that the largest element sets, unless it is told not to."""
    if config is not None:
        quantizer = config["config"].get("activation_quantizer")
        if quantizer is None:
            return x
        if quantizer["class_name"] != "AbsMaxQuantizer" or quantizer["config"]["value_range"] != [-127, 127]:
            raise Unsupported(f"graphport does not implement the activation quantizer {quantizer!r:.200}")
    scale = 127 / (abs(x).max(axes, keepdims=True) + EPSILON)
    return op.Round(x * scale) / scale


# Embeddings


@rule("Embedding", "ReversibleEmbedding", ignores=["mask_zero", "tie_weights", "quantization_config", "sparse"])
def embedding(
    x: Tensor,
    reverse: bool = False,
    *,
    input_dim: int,
    output_dim: int,
    embeddings: Tensor,
    embeddings_scale: Tensor | None = None,
    reverse_embeddings: Tensor | None = None,
    reverse_dtype: str | None = None,
    logit_soft_cap: float | None = None,
) -> Tensor:
    require_shape("the embeddings", embeddings, (input_dim, output_dim))
    if not reverse:
        return _look_up(x, embeddings, embeddings_scale)
    if embeddings_scale is not None:
        raise Unsupported("graphport does not reverse an embedding that is quantized")
    kernel = embeddings.transpose() if reverse_embeddings is None else reverse_embeddings
    dtype = Policy(reverse_dtype).dtype or kernel.dtype
    logits = x.astype(dtype) @ kernel.astype(dtype)
    if logit_soft_cap is None:
        return logits
    return op.Tanh(logits / logit_soft_cap) * logit_soft_cap


def _look_up(ids: Tensor, embeddings: Tensor, scale: Tensor | None) -> Tensor:
    if ids.dtype not in (np.int32, np.int64):
        ids = ids.astype(np.int32)
    ids = non_negative(ids, "the ids")
    rows = op.Gather(embeddings, ids)
    if scale is None:
        return rows
    return rows.astype(scale.dtype) / op.Gather(scale.reshape(-1, 1), ids)


# Activations


@rule("Activation")
def activation_layer(x: Tensor, *, activation: Activation) -> Tensor:
    return activation(x)


@rule("Softmax", ignores=["robust_masking"])
def softmax(x: Tensor, mask: Tensor | None = None, *, axis: int | Sequence[int] = -1, version: Version) -> Tensor:
    return masked_softmax(x, mask, axis, zeroes_masked=version >= (3, 10))


@rule("LeakyReLU")
def leaky_relu(x: Tensor, *, alpha: float = 0.3, negative_slope: float | None = None) -> Tensor:
    return activations.leaky_relu(x, alpha if negative_slope is None else negative_slope)


@rule("PReLU", ignores=["shared_axes"])
def prelu(x: Tensor, *, alpha: Tensor) -> Tensor:
    return op.PRelu(x, alpha)


@rule("ThresholdedReLU")
def thresholded_relu(x: Tensor, *, theta: float) -> Tensor:
    return thresholded(x, theta)


RULES.add({"ReLU": activations.relu, "ELU": activations.elu})


# The layers of `keras.applications`


@rule("LayerScale", ignores=["init_values"])
def layer_scale(x: Tensor, *, gamma: Tensor, projection_dim: int) -> Tensor:
    require_shape("gamma", gamma, (projection_dim,))
    return x * gamma


@rule("CustomScaleLayer", "Custom>CustomScaleLayer")
def scaled_residual(inputs: Sequence[Tensor], *, scale: float) -> Tensor:
    shortcut, residual = inputs
    return shortcut + residual * scale
