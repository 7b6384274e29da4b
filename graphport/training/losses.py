"""The losses. Each is a mean; each adds itself to a graph, and knows which targets it can take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from graphport.errors import InvalidInput
from graphport.ir import Array, GraphBuilder, Port, Tensor, arange, dims, op, values, where, widened
from graphport.ir.rewrite import inputs_of, repeat
from graphport.maths.convolution import sizes
from graphport.runtime.feeds import cast

IGNORED = -100  # the label that counts for nothing, as in PyTorch

_REARRANGING = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_FEATURE_AXES = {"Conv": 1, "ConvTranspose": 1, "Gemm": -1, "MatMul": -1, "LogSoftmax": -1, "Softmax": -1}
_Size = TypeVar("_Size")


class Loss:
    """The mean of an output, for a model that computes its own loss."""

    def __init__(self, output: Tensor, class_axis: int | None) -> None:
        self.output_name, self.prediction = output.name, widened(self._prediction(output))
        self.target: Tensor | None = None

    def build(self, builder: GraphBuilder) -> Tensor:
        return self.prediction.mean()

    def conform(self, target: Any) -> Array | None:
        """The target as the graph takes it."""
        if target is not None:
            raise InvalidInput(
                f"The loss is the output {self.output_name!r}, so there is no target: give the inputs alone"
            )
        return None

    def check(self, target: Any, shape: Sequence[int]) -> None:
        """Refuse a conformed target that does not go with a prediction of this shape."""
        if 0 in shape:
            raise InvalidInput(f"The batch is empty: the output {self.output_name!r} is {dims.show(shape)}")

    def _prediction(self, output: Tensor) -> Tensor:
        return output


class _Supervised(Loss):
    """A loss that compares the prediction with a target."""

    target: Tensor

    def build(self, builder: GraphBuilder) -> Tensor:
        # The target must not promise a size that only the prediction can tell, or `check` would be told the target's.
        shape = [None if dims.is_generated(dim) else dim for dim in self._target_shape(self.prediction.shape)]
        self.target = builder.input(builder.value_names.new("target"), self._target_dtype(), shape)
        return self._compare(self.prediction, self.target.reshape(self._target_shape(sizes(self.prediction))))

    def conform(self, target: Any) -> Array:
        if target is None:
            raise InvalidInput(f"This loss needs a target for the output {self.output_name!r}")
        array = cast(target, Port("target", self.target.dtype, None))
        shape = self.target.shape
        # One number for each sample may come as [n] or as [n, 1].
        if array.shape[len(shape) :] == (1,) or shape[array.ndim :] == (1,):
            return array.reshape((*array.shape, 1)[: len(shape)])
        return array

    def check(self, target: Array, shape: Sequence[int]) -> None:
        if target.shape != (expected := tuple(self._target_shape(shape))):
            raise InvalidInput(
                f"The target must have the shape {dims.show(expected)}, not {dims.show(target.shape)}: "
                f"the output {self.output_name!r} is {dims.show(shape)}{self._advice(target, shape)}"
            )
        super().check(target, shape)

    def _compare(self, prediction: Tensor, target: Tensor) -> Tensor:
        raise NotImplementedError

    def _target_shape(self, shape: Sequence[_Size]) -> Sequence[_Size]:
        return shape

    def _target_dtype(self) -> Any:
        return self.prediction.dtype

    def _advice(self, target: Array, shape: Sequence[int]) -> str:
        return ""


class MeanSquaredError(_Supervised):
    def _compare(self, prediction: Tensor, target: Tensor) -> Tensor:
        error = prediction - target
        return (error * error).mean()


class BinaryCrossEntropy(_Supervised):
    def conform(self, target: Any) -> Array:
        array = super().conform(target)
        if (wrong := array[(array < 0) | (array > 1)]).size:
            raise InvalidInput(f"binary_cross_entropy takes targets from 0 to 1, not {wrong[0]}")
        return array

    def _prediction(self, output: Tensor) -> Tensor:
        return _logits(output)

    def _compare(self, prediction: Tensor, target: Tensor) -> Tensor:
        return (op.Softplus(prediction) - prediction * target).mean()


class CrossEntropy(_Supervised):
    def __init__(self, output: Tensor, class_axis: int | None) -> None:
        super().__init__(output, class_axis)
        axis = _feature_axis(output) if class_axis is None else class_axis
        if not (isinstance(axis, int) and -output.rank <= axis < output.rank):
            raise InvalidInput(
                f"The output {output.name!r} is {dims.show(output.shape)}, so it has no class axis {axis!r}"
            )
        self._axis = axis % output.rank
        if output.shape[self._axis] == 1:
            raise InvalidInput(
                f"The output {output.name!r} is {dims.show(output.shape)}, with a single class, "
                "for which cross_entropy is always 0; use binary_cross_entropy"
            )

    def check(self, target: Array, shape: Sequence[int]) -> None:
        super().check(target, shape)
        labels = target[target != IGNORED]
        classes = shape[self._axis]
        if (wrong := labels[(labels < 0) | (labels >= classes)]).size:
            raise InvalidInput(
                f"The label {wrong[0]} is out of range: the output {self.output_name!r} has {classes} classes, "
                f"so labels go from 0 to {classes - 1} (or are {IGNORED}, to be ignored)"
            )

    def _prediction(self, output: Tensor) -> Tensor:
        return _logits(output)

    def _compare(self, prediction: Tensor, target: Tensor) -> Tensor:
        classes = arange(prediction.dim(self._axis)).unsqueeze(range(1, prediction.rank - self._axis))
        chosen = where(target.unsqueeze(self._axis).eq(classes), op.LogSoftmax(prediction, axis=self._axis), 0)
        counted = op.Max((~target.eq(IGNORED)).astype(np.int64).sum(), 1)
        return -chosen.sum() / counted.astype(prediction.dtype)

    def _target_shape(self, shape: Sequence[_Size]) -> Sequence[_Size]:
        return [*shape[: self._axis], *shape[self._axis + 1 :]]

    def _target_dtype(self) -> Any:
        return np.int64

    def _advice(self, target: Array, shape: Sequence[int]) -> str:
        if target.shape == tuple(shape):
            return ". cross_entropy takes each class's number, not a one-hot row"
        return f", with its classes on axis {self._axis} (class_axis chooses another)" * (len(shape) > 2)


LOSSES: dict[str, type[Loss]] = {
    "mse": MeanSquaredError,
    "cross_entropy": CrossEntropy,
    "binary_cross_entropy": BinaryCrossEntropy,
}


def _logits(output: Tensor) -> Tensor:
    """The output as it would be without a final Softmax or Sigmoid, whatever rearranges it afterwards."""
    after = []
    x = output
    while (node := x.value.producer()) is not None and node.op_type in _REARRANGING:
        after.append(node)
        x = inputs_of(node)[0]
    if node is None or node.op_type not in ("Softmax", "Sigmoid"):
        return output
    x = inputs_of(node)[0]
    for node in reversed(after):
        x = repeat(node, [x, *inputs_of(node)[1:]])[0]
    return x.assume(output.known_shape)


def _feature_axis(output: Tensor) -> int:
    """The axis of the output that holds the features of the model's last layer; the last, if that cannot be told."""
    value = output.value
    axes = list(range(output.rank))
    while output.rank > 2 and (node := value.producer()) is not None and node.op_type != "Reshape":
        if node.op_type in _FEATURE_AXES:
            return axes[node.attributes.get_int("axis", _FEATURE_AXES[node.op_type])]
        if node.op_type == "Transpose":
            axes = [axes[index] for index in np.argsort(node.attributes.get_ints("perm", range(len(axes))[::-1]))]
        alike = [v for v in node.inputs if v and v.const_value is None and len(values.shape_of(v) or ()) == len(axes)]
        if not alike:
            break
        value = alike[0]
    return -1
