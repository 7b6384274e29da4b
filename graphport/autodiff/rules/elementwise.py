"""Arithmetic, elementary functions and activations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from graphport.autodiff.registry import Gradients, gradient
from graphport.ir import Tensor, op, where
from graphport.maths.arithmetic import square, sum_of
from graphport.passes import flow
from graphport.schemas import nd4j

# The gradient for x of y = f(x), from (g, y, x).
_UNARY: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "Abs": lambda g, y, x: g * op.Sign(x),
    "Acos": lambda g, y, x: -g / op.Sqrt((1 - x) * (1 + x)),
    "Acosh": lambda g, y, x: g / op.Sqrt((x - 1) * (x + 1)),
    "Asin": lambda g, y, x: g / op.Sqrt((1 - x) * (1 + x)),
    "Asinh": lambda g, y, x: g / op.Sqrt(x * x + 1),
    "Atan": lambda g, y, x: g / (x * x + 1),
    "Atanh": lambda g, y, x: g / ((1 - x) * (1 + x)),
    "Cast": lambda g, y, x: g.astype(x.dtype),
    "Cos": lambda g, y, x: -g * op.Sin(x),
    "Cosh": lambda g, y, x: g * op.Sinh(x),
    "Erf": lambda g, y, x: g * (op.Exp(x * -x) * (2 / math.sqrt(math.pi))),
    "Exp": lambda g, y, x: g * y,
    "Identity": lambda g, y, x: g,
    "Log": lambda g, y, x: g / x,
    "Neg": lambda g, y, x: -g,
    "Reciprocal": lambda g, y, x: -g * y * y,
    "Relu": lambda g, y, x: gated(g, y, y > 0),
    "Sigmoid": lambda g, y, x: g * (y * (1 - y)),
    "Sin": lambda g, y, x: g * op.Cos(x),
    "Sinh": lambda g, y, x: g * op.Cosh(x),
    "Softplus": lambda g, y, x: g / (1 + op.Exp(-x)),  # onnxruntime's Sigmoid has no relative accuracy near 0
    "Softsign": lambda g, y, x: g / square(1 + abs(x)),
    "Sqrt": lambda g, y, x: g / (y + y),
    "Tan": lambda g, y, x: g * (1 + y * y),
    "Tanh": lambda g, y, x: g * (1 - y * y),
    "erfc": lambda g, y, x: g * (op.Exp(x * -x) * (-2 / math.sqrt(math.pi))),
    "cube": lambda g, y, x: g * nd4j.cubederivative(x),
}

for _name, _function in _UNARY.items():
    gradient(_name)(lambda g, y, x, function=_function: (function(g, y, x),))


def gated(g: Tensor, out: Tensor, passes: Tensor) -> Tensor:
    """`g` where it `passes`, else 0. A product is 8 times as fast as Where, but would let an infinite `g` through."""
    if flow.reaches(out.value, flow.is_steep, lambda user, _: user.op_type in flow.ARITHMETIC):
        return where(passes, g, 0)
    return g * passes.astype(g.dtype)


@gradient("Add", "Sum")
def add(g: Tensor, out: Tensor, *terms: Tensor) -> Gradients:
    return [g] * len(terms)


@gradient("Mean")
def mean(g: Tensor, out: Tensor, *terms: Tensor) -> Gradients:
    return [g / len(terms)] * len(terms)


@gradient("Sub")
def sub(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Gradients:
    return g, -g


@gradient("Mul")
def mul(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Gradients:
    if x == y:
        return (g * (x + x),)
    return g * y, g * x


@gradient("Div")
def div(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Gradients:
    dx = g / y
    return dx, -(dx * out)


@gradient("Mod")
def mod(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Gradients:
    return g, g * op.Round((out - x) / y)


@gradient("Pow")
def power(g: Tensor, out: Tensor, x: Tensor, y: Tensor, *, wanted: Sequence[bool]) -> Gradients:
    fixed = None if wanted[1] else _scalar(y)
    if fixed == 2:
        return (g * (x + x),)
    if fixed == 3:
        return (g * nd4j.cubederivative(x),)
    n = y.astype(x.dtype)
    # As in PyTorch, x⁰ is constant even at x = 0, and 0ʸ is constant for y ≥ 0.
    dx = g * n * x ** where(n.eq(0), 0, n - 1)
    return dx, (g * out * op.Log(where(x.eq(0), 1, x))).astype(y.dtype)


@gradient("squaredsubtract")
def squaredsubtract(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Gradients:
    return nd4j.squaredsubtract_bp(x, y, g)


@gradient("atan2", broadcasts=True)
def atan2(g: Tensor, out: Tensor, y: Tensor, x: Tensor) -> Gradients:
    scaled = g / (x * x + y * y)
    return scaled * x, -scaled * y


@gradient("Max", "Min")
def extreme(g: Tensor, out: Tensor, *candidates: Tensor) -> Gradients:
    """Ties share the gradient, except with a fixed bound, which takes none."""
    hits = [x.eq(out) for x in candidates]
    rivals = [hit for hit, x in zip(hits, candidates) if _scalar(x) is None]
    if len(rivals) > 1:
        g = g / sum_of(*(hit.astype(g.dtype) for hit in rivals))
    return [where(hit, g, 0) for hit in hits]


@gradient("Clip", broadcasts=True)
def clip(g: Tensor, out: Tensor, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Gradients:
    # At a bound, a clamp passes the gradient and ReLU6 does not, in PyTorch and TensorFlow alike.
    is_relu6 = (_scalar(low), _scalar(high)) == (0, 6)
    free = (out > 0) & (out < 6) if is_relu6 else x.eq(out)
    dx = gated(g, out, free)
    if high is None:
        return dx, where(free, 0, g)
    at_high = ~free & out.eq(high)
    return dx, where(free | at_high, 0, g), where(at_high, g, 0)


@gradient("Where")
def select(g: Tensor, out: Tensor, condition: Tensor, x: Tensor, y: Tensor) -> Gradients:
    return None, where(condition, g, 0), where(condition, 0, g)


@gradient("CastLike")
def cast_like(g: Tensor, out: Tensor, x: Tensor, like: Tensor) -> Gradients:
    return (g.astype(x.dtype),)


@gradient("Dropout")
def dropout(
    g: Tensor, out: Tensor, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None, *, node: ir.Node
) -> Gradients:
    if training is None or (training.const is not None and not training.const):
        return (g,)
    if len(node.outputs) == 1:  # the mask cannot be drawn again
        node.resize_outputs(2)
    mask = node.outputs[1]
    mask.name = mask.name or f"{out.name}/mask"
    mask.type = ir.TensorType(ir.DataType.BOOL)
    mask.shape = out.value.shape
    dropped = training.astype(g.dtype) * (0.5 if ratio is None else ratio.astype(g.dtype))
    return (g * Tensor(mask).astype(g.dtype) / (1 - dropped),)


@gradient("LeakyRelu")
def leaky_relu(g: Tensor, out: Tensor, x: Tensor, *, alpha: float = 0.01) -> Gradients:
    return (g * (_step(x) * (1 - alpha) + alpha),)


@gradient("PRelu", broadcasts=True)
def prelu(g: Tensor, out: Tensor, x: Tensor, slope: Tensor) -> Gradients:
    above = g * _step(x)
    below = g - above
    return above + below * slope, below * x


@gradient("ThresholdedRelu")
def thresholded_relu(g: Tensor, out: Tensor, x: Tensor, *, alpha: float = 1.0) -> Gradients:
    return (gated(g, out, x > alpha),)


@gradient("Elu")
def elu(g: Tensor, out: Tensor, x: Tensor, *, alpha: float = 1.0) -> Gradients:
    return (g * _elu_slope(x, alpha),)


@gradient("Selu")
def selu(g: Tensor, out: Tensor, x: Tensor, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Gradients:
    return (g * (_elu_slope(x, alpha) * gamma),)


@gradient("Celu")
def celu(g: Tensor, out: Tensor, x: Tensor, *, alpha: float = 1.0) -> Gradients:
    return (g * op.Exp(op.Min(x, 0) / alpha),)


@gradient("HardSigmoid")
def hard_sigmoid(g: Tensor, out: Tensor, x: Tensor, *, alpha: float = 0.2) -> Gradients:
    return (gated(g * alpha, out, (out > 0) & (out < 1)),)


@gradient("HardSwish")
def hard_swish(g: Tensor, out: Tensor, x: Tensor) -> Gradients:
    on_curve = (abs(x) < 3).astype(x.dtype)
    beyond = (x >= 3).astype(x.dtype)
    return (g * (on_curve * (x / 3 + 0.5) + beyond),)


@gradient("Gelu")
def gelu(g: Tensor, out: Tensor, x: Tensor, *, approximate: str = "none") -> Gradients:
    squared = x * x
    if approximate == "none":
        density = op.Exp(squared * -0.5) * (1 / math.sqrt(2 * math.pi))
        probability = op.Erf(x * math.sqrt(0.5)) * 0.5 + 0.5
        return (g * (probability + x * density),)
    scale = math.sqrt(2 / math.pi)
    cubic = 0.044715
    t = op.Tanh(x * (squared * (scale * cubic) + scale))
    half_inner_slope = squared * (1.5 * scale * cubic) + 0.5 * scale
    return (g * (1 + t) * (0.5 + x * (1 - t) * half_inner_slope),)


def _step(x: Tensor) -> Tensor:
    return (x > 0).astype(x.dtype)


def _elu_slope(x: Tensor, alpha: float) -> Tensor:
    slope = op.Exp(op.Min(x, 0))
    return slope if alpha == 1 else slope * (_step(x) * (1 - alpha) + alpha)


def _scalar(x: Tensor | None) -> float | None:
    """The number in a constant, or in a weight as which some exporters store their constants."""
    array = None if x is None else x.known
    return float(np.ravel(array)[0]) if array is not None and array.size == 1 else None
