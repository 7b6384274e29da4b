"""Activations and losses, and the gradient ops of these and of other elementwise functions."""

from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, op, where
from graphport.maths import activations
from graphport.maths.activations import SELU_SCALE, SELU_SCALED_ALPHA
from graphport.maths.axes import ranked
from graphport.maths.complex import conj


@tf_rule("Relu", "Elu", "Softplus", "Softsign")
def same_in_onnx(x: Tensor, *, op_name: str) -> Tensor:
    return getattr(op, op_name)(x)


@tf_rule("Softmax", "LogSoftmax")
def softmax(x: Tensor, *, op_name: str) -> Tensor:
    return getattr(op, op_name)(x, axis=-1)


@tf_rule("Relu6")
def relu6(x: Tensor) -> Tensor:
    return activations.relu6(x)


@tf_rule("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return op.LeakyRelu(x, alpha=alpha)


@tf_rule("Selu")
def selu(x: Tensor) -> Tensor:
    return activations.selu(x)


@tf_rule("L2Loss")
def l2_loss(x: Tensor) -> Tensor:
    return (x * x * 0.5).sum()


@tf_rule("SoftmaxCrossEntropyWithLogits")
def cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return activations.cross_entropy(logits, labels)


@tf_rule("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return activations.sparse_cross_entropy(ranked(logits, 2), ranked(labels, 1))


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
    return g * where(y < 0, y + SELU_SCALED_ALPHA, SELU_SCALE)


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
