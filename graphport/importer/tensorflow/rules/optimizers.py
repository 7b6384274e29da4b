"""The fused updates of the commonest optimizers, for signatures that train as they run."""

from graphport.importer.tensorflow.registry import tf_rule
from graphport.importer.tensorflow.values import Reference
from graphport.importer.tensorflow.variables import Variable
from graphport.ir import Tensor, op


def _descend(variable: Variable, step: Tensor) -> Reference:
    variable.set(variable.get() - step)
    return Reference(variable)


@tf_rule("ApplyGradientDescent", "ResourceApplyGradientDescent")
def gradient_descent(variable: Variable, rate: Tensor, gradient: Tensor) -> Reference:
    return _descend(variable, rate * gradient)


@tf_rule("ApplyMomentum", "ResourceApplyMomentum")
def momentum(
    variable: Variable, velocity: Variable, rate: Tensor, gradient: Tensor, decay: Tensor, *, use_nesterov: bool
) -> Reference:
    velocity.set(v := velocity.get() * decay + gradient)
    return _descend(variable, rate * (v * decay + gradient if use_nesterov else v))


@tf_rule("ApplyAdam", "ResourceApplyAdam")
def adam(
    variable: Variable,
    first_moment: Variable,
    second_moment: Variable,
    beta1_power: Tensor,
    beta2_power: Tensor,
    rate: Tensor,
    beta1: Tensor,
    beta2: Tensor,
    epsilon: Tensor,
    gradient: Tensor,
    *,
    use_nesterov: bool,
) -> Reference:
    first_moment.set(m := first_moment.get() * beta1 + gradient * (1 - beta1))
    second_moment.set(v := second_moment.get() * beta2 + gradient * gradient * (1 - beta2))
    direction = m * beta1 + gradient * (1 - beta1) if use_nesterov else m
    # Epsilon is added before the bias correction, which is folded into the rate.
    return _descend(variable, rate * op.Sqrt(1 - beta2_power) / (1 - beta1_power) * direction / (op.Sqrt(v) + epsilon))
