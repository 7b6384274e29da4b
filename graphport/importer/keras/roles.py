"""The weights that each layer owns, in the order in which Keras saves them. A rule gets them as keywords."""

from __future__ import annotations

from graphport.importer.keras.config import Layer
from graphport.importer.keras.policies import Policy
from graphport.ir.rules import op_set

_KERNEL = ("kernel", "bias")
_CELL = ("kernel", "recurrent_kernel", "bias")
_AFFINE = ("gamma", "beta")
_RENORM = ("moving_stddev", "renorm_mean", "renorm_stddev")
_BATCH_NORM = (*_AFFINE, "moving_mean", "moving_variance", *_RENORM)

_ROLES_OF_KINDS = {
    "Dense TernaryDense EinsumDense Projection": (*_KERNEL, "kernel_scale"),
    "Conv1D Conv2D Conv3D Conv1DTranspose Conv2DTranspose Conv3DTranspose": _KERNEL,
    "LocallyConnected1D LocallyConnected2D": _KERNEL,
    "DepthwiseConv1D DepthwiseConv2D": ("depthwise_kernel", "bias"),
    "SeparableConv1D SeparableConv2D": ("depthwise_kernel", "pointwise_kernel", "bias"),
    "SimpleRNNCell GRUCell LSTMCell CuDNNGRUCell CuDNNLSTMCell ConvLSTMCell": _CELL,
    "Embedding": ("embeddings", "embeddings_scale"),
    "ReversibleEmbedding": ("embeddings", "embeddings_scale", "reverse_embeddings"),
    "BatchNormalization BatchNormalizationV1 BatchNormalizationV2 SyncBatchNormalization": _BATCH_NORM,
    "LayerNormalization GroupNormalization": _AFFINE,
    "RMSNormalization": ("scale",),
    "SpectralNormalization": ("vector_u",),
    "Normalization": ("mean", "variance", "count"),
    "Discretization": ("summary",),
    "PReLU": ("alpha",),
    "Attention AdditiveAttention": ("scale", "concat_score_weight"),
    "LayerScale": ("gamma",),
    "STFTSpectrogram": ("real_kernel", "imag_kernel"),
    "RandomFourierFeatures": ("kernel_scale", "unscaled_kernel", "bias"),
}
_ROLES = {kind: roles for kinds, roles in _ROLES_OF_KINDS.items() for kind in kinds.split()}

ALL_ROLES = frozenset(role for roles in _ROLES.values() for role in roles)
_STATISTICS = op_set("moving_mean moving_variance vector_u mean variance count summary idf_weights") | set(_RENORM)


def roles_of(layer: Layer) -> list[str]:
    return [role for role in _ROLES.get(layer.kind, ()) if _is_present(layer, role)]


def is_learned(layer: Layer, role: str) -> bool:
    """Whether gradients update this weight when the layer is not frozen."""
    if role in _STATISTICS or layer.kind == "RandomFourierFeatures":
        return False
    return role == "bias" or not Policy.of(layer).quantization


def _is_present(layer: Layer, role: str) -> bool:
    config = layer.config
    match layer.kind, role:
        case "EinsumDense", "bias":
            return config.get("bias_axes") is not None
        case "RandomFourierFeatures" | "RMSNormalization", _:
            return True
        case "Normalization", _:
            return config.get("mean") is None
        case _, "bias":
            return config.get("use_bias") is not False
        case _, "gamma":
            return config.get("scale") is not False or bool(config.get("rms_scaling"))
        case _, "beta":
            return config.get("center") is not False and not config.get("rms_scaling")
        case _, "scale":
            return bool(config.get("use_scale"))
        case _, "concat_score_weight":
            return config.get("score_mode") == "concat"
        case _, "reverse_embeddings":
            return config.get("tie_weights") is False
        case _, "kernel_scale" | "embeddings_scale":
            return Policy.of(layer).quantization is not None
        case _, "summary":
            return config.get("bin_boundaries") is None
        case _, "real_kernel":
            return config.get("mode") != "imag"
        case _, "imag_kernel":
            return config.get("mode") != "real"
    return role not in _RENORM or bool(config.get("renorm"))
