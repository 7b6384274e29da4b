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
    direction = velocity.get() * decay + gradient
    velocity.set(direction)
    if use_nesterov:
        direction = direction * decay + gradient
    return _descend(variable, rate * direction)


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
    direction = first_moment.get() * beta1 + gradient * (1 - beta1)
    mean_square = second_moment.get() * beta2 + gradient * gradient * (1 - beta2)
    first_moment.set(direction)
    second_moment.set(mean_square)
    if use_nesterov:
        direction = direction * beta1 + gradient * (1 - beta1)
    # Epsilon is added before the bias correction, which is folded into the rate.
    corrected_rate = rate * op.Sqrt(1 - beta2_power) / (1 - beta1_power)
    return _descend(variable, corrected_rate * direction / (op.Sqrt(mean_square) + epsilon))
