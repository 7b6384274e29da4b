"""Dense layers, embeddings, activations and dropout; and the nodes that models and masks unfold into."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.keras import activations
from graphport.importer.keras.policies import Policy
from graphport.importer.keras.registry import RULES, Activation, Part, rule
from graphport.importer.keras.values import Config, Nest, Version
from graphport.ir import Tensor, any_of, constant, op, where, zeros
from graphport.maths import modes
from graphport.maths.activations import thresholded
from graphport.maths.checks import non_negative
from graphport.maths.einsum import einsum
from graphport.maths.operands import require_shape
from graphport.maths.reductions import all_true

EPSILON = 1e-7  # `keras.backend.epsilon()`


# Models


@rule("InputLayer", ignores=["sparse", "ragged", "optional", "batch_size"])
def enter_model(
    x: Tensor,
    *,
    policy: Policy,
    batch_shape: Sequence[int | None] | None = None,
    batch_input_shape: Sequence[int | None] | None = None,
    implied: bool = False,
) -> Tensor:
    """A nested model gives its argument the type of its input, and adds or removes a last axis of 1."""
    if implied:
        return x
    shape = batch_shape or batch_input_shape
    if shape and x.rank == len(shape) + 1 and x.shape[-1] == 1:
        x = x.squeeze(-1)
    elif shape and x.rank == len(shape) - 1 and shape[-1] == 1:
        x = x.unsqueeze(-1)
    return x.astype(policy.dtype or x.dtype)


@rule("Functional", "Model", "Sequential", "Pipeline")
def leave_model(*outputs: Tensor) -> list[Tensor]:
    return list(outputs)


@rule("steps.Merge")
def merge_steps(x: Tensor) -> Tensor:
    return x.reshape(x.dim(0) * x.dim(1), x.dims(2))


@rule("TimeDistributed", "steps.Split")
def split_steps(sequence: Tensor, *results: Tensor) -> list[Tensor]:
    return [result.reshape(sequence.dims(0, 2), result.dims(1)) for result in results]


@rule("Identity", "ActivityRegularization", ignores=["l1", "l2"])
def identity(x: Nest) -> Nest:
    return x


@rule("SpectralNormalization", ignores=["power_iterations"])
def spectral_normalization(x: Tensor, *, layer: Part) -> Tensor:
    """Training normalizes the inner layer's kernel in place."""
    return layer(x)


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


# Masks


@rule("mask.Embedding")
def embedding_mask(ids: Tensor) -> Tensor:
    return ~ids.eq(0)


@rule("mask.Masking")
def masking_mask(x: Tensor, mask_value: float) -> Tensor:
    return ~all_true(x.eq(constant(mask_value, x.dtype)), [-1])


@rule("Masking")
def masking(x: Tensor, *, mask_value: float) -> Tensor:
    return where(masking_mask(x, mask_value).unsqueeze(-1), x, 0)


@rule("mask.Steps")
def step_mask(mask: Tensor) -> Tensor:
    """A step counts if anything in it does."""
    return any_of(mask, range(2, mask.rank))


@rule("mask.Custom")
def unknown_mask(mask: Tensor) -> Tensor:
    return mask


def as_mask(given: Tensor) -> Tensor:
    return given if given.dtype == np.bool_ else given.astype(np.float32) > 0.5


def masked_softmax(x: Tensor, mask: Tensor | None, axes: int | Sequence[int], *, zeroes_masked: bool) -> Tensor:
    """A row that is all masked comes out even, unless `zeroes_masked`."""
    if mask is None:
        return activations.softmax(x, axes)
    mask = as_mask(mask)
    very_low = -3e4 if x.dtype == np.float16 else -1e9
    y = activations.softmax(where(mask, x, very_low), axes)
    return where(mask, y, 0) if zeroes_masked else y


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


# Noise


@rule("Dropout")
def dropout(
    x: Tensor, *, rate: float, noise_shape: Sequence[int | None] | None = None, training: bool | None
) -> Tensor:
    shape = [*[1] * (x.rank - len(noise_shape)), *noise_shape] if noise_shape else []
    return drop(x, rate, [axis for axis, size in enumerate(shape) if size == 1], training)


@rule("SpatialDropout1D", "SpatialDropout2D", "SpatialDropout3D", ignores=["noise_shape"])
def spatial_dropout(x: Tensor, *, rate: float, data_format: str | None = None, training: bool | None) -> Tensor:
    spatial = range(2, x.rank) if data_format == "channels_first" else range(1, x.rank - 1)
    return drop(x, rate, spatial, training)


def drop(x: Tensor, rate: float, shared_axes: Sequence[int], training: bool | None) -> Tensor:
    """`training` is what the call was told: True drops even in prediction, and False not even in training."""
    if not 0 <= rate <= 1:
        raise InvalidModel(f"the dropout rate {rate} is not between 0 and 1")
    if training is None:
        return modes.dropout(x, rate, shared_axes)
    if not training or not rate:
        return x
    sizes = [1 if axis in shared_axes else x.dim(axis) for axis in range(x.rank)]
    is_kept = op.RandomUniformLike(zeros(sizes, np.float32)) >= rate
    return where(is_kept, x / (1 - rate), 0)


@rule("GaussianNoise")
def gaussian_noise(x: Tensor, *, stddev: float, training: bool | None) -> Tensor:
    return x + op.RandomNormalLike(x) * stddev if training else x


@rule("GaussianDropout")
def gaussian_dropout(x: Tensor, *, rate: float, training: bool | None) -> Tensor:
    stddev = (rate / (1 - rate)) ** 0.5
    return x * (1 + op.RandomNormalLike(x) * stddev) if training else x


@rule("AlphaDropout", "StochasticDepth", ignores=["rate", "noise_shape", "drop_path_rate"])
def only_in_training(x: Tensor, *, training: bool | None) -> Tensor:
    if training:
        raise Unsupported("it is called with training=True, and graphport has only what it does in prediction")
    return x


# The layers of `keras.applications`


@rule("LayerScale", ignores=["init_values"])
def layer_scale(x: Tensor, *, gamma: Tensor, projection_dim: int) -> Tensor:
    require_shape("gamma", gamma, (projection_dim,))
    return x * gamma


@rule("CustomScaleLayer", "Custom>CustomScaleLayer")
def scaled_residual(inputs: Sequence[Tensor], *, scale: float) -> Tensor:
    shortcut, residual = inputs
    return shortcut + residual * scale
