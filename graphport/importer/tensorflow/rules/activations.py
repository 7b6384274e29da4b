"""Activations and losses, and the gradient ops of these and of other elementwise functions."""

import numpy as np

from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, arange, op, where
from graphport.maths.axes import ranked
from graphport.maths.complex import conj
from graphport.maths.elementary import expm1

_SELU_SCALE = 1.0507009873554804934193349852946
_SELU_SCALED_ALPHA = 1.7580993408473768599402175208123


@tf_rule("Relu", "Elu", "Softplus", "Softsign")
def same_in_onnx(x: Tensor, *, op_name: str) -> Tensor:
    return getattr(op, op_name)(x)


@tf_rule("Softmax", "LogSoftmax")
def softmax(x: Tensor, *, op_name: str) -> Tensor:
    return getattr(op, op_name)(x, axis=-1)


@tf_rule("Relu6")
def relu6(x: Tensor) -> Tensor:
    return op.Clip(x, 0, 6)


@tf_rule("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return op.LeakyRelu(x, alpha=alpha)


@tf_rule("Selu")
def selu(x: Tensor) -> Tensor:
    if x.dtype == np.float64:  # ONNX's constants are only float32
        return where(x < 0, _SELU_SCALED_ALPHA * expm1(x), _SELU_SCALE * x)
    return op.Selu(x)


@tf_rule("L2Loss")
def l2_loss(x: Tensor) -> Tensor:
    return (x * x * 0.5).sum()


@tf_rule("SoftmaxCrossEntropyWithLogits")
def cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    logits = logits.expand(labels.dims())
    return -(labels * op.LogSoftmax(logits, axis=-1)).sum(-1), op.Softmax(logits, axis=-1) - labels


@tf_rule("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    logits = ranked(logits, 2)
    labels = ranked(labels, 1).astype(np.int64)[:, None]
    loss = -op.GatherElements(op.LogSoftmax(logits, axis=-1), labels, axis=1).squeeze(1)
    return loss, op.Softmax(logits, axis=-1) - labels.eq(arange(logits.dim(1))).astype(logits.dtype)


# These take the gradient, then the input x or the result y. A mask is a factor, so that NaN and infinity show through.


@tf_rule("ReluGrad")
def relu_grad(g: Tensor, x: Tensor) -> Tensor:
    return g * (x > 0).astype(g.dtype)


@tf_rule("Relu6Grad")
def relu6_grad(g: Tensor, x: Tensor) -> Tensor:
    return g * ((x > 0) & (x < 6)).astype(g.dtype)


@tf_rule("LeakyReluGrad")
def leaky_relu_grad(g: Tensor, x: Tensor, *, alpha: float) -> Tensor:
    return where(x > 0, g, g * alpha)


@tf_rule("SoftplusGrad")
def softplus_grad(g: Tensor, x: Tensor) -> Tensor:
    return g / (op.Exp(-x) + 1)


@tf_rule("SoftsignGrad")
def softsign_grad(g: Tensor, x: Tensor) -> Tensor:
    divisor = abs(x) + 1
    return g / (divisor * divisor)


@tf_rule("EluGrad")
def elu_grad(g: Tensor, y: Tensor) -> Tensor:
    return where(y < 0, (y + 1) * g, g)


@tf_rule("SeluGrad")
def selu_grad(g: Tensor, y: Tensor) -> Tensor:
    return g * where(y < 0, y + _SELU_SCALED_ALPHA, _SELU_SCALE)


# These take the result, then the gradient. Of a complex result, the last three take the conjugate.


@tf_rule("TanhGrad")
def tanh_grad(y: Tensor, g: Tensor) -> Tensor:
    return g * (1 - y * y)


@tf_rule("SigmoidGrad")
def sigmoid_grad(y: Tensor, g: Tensor) -> Tensor:
    return g * y * (1 - y)


@tf_rule("SqrtGrad")
def sqrt_grad(y: Tensor, g: Tensor) -> Tensor:
    return 0.5 * g / conj(y)


@tf_rule("RsqrtGrad")
def rsqrt_grad(y: Tensor, g: Tensor) -> Tensor:
    y = conj(y)
    return -0.5 * (g * y) * (y * y)


@tf_rule("ReciprocalGrad", "InvGrad")
def reciprocal_grad(y: Tensor, g: Tensor) -> Tensor:
    return -(g * conj(y * y))
