"""The losses. Each is a class that adds its mean to a graph and knows which targets it takes, and a row of `LOSSES`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from graphport.errors import InvalidInput
from graphport.ir import Array, Dim, GraphBuilder, Port, Shape, Tensor, arange, dims, op, values, where, widened
from graphport.ir.rewrite import attributes_of, inputs_of
from graphport.maths.windows import sizes
from graphport.runtime.feeds import cast
from graphport.training.probabilities import holds_probabilities, moved_from

IGNORED = -100  # the label that counts for nothing, as in PyTorch

# The inputs that a loss adds to a graph.
TARGET = "graphport/target"
CLASS_WEIGHT = "graphport/class_weight"  # a number for each class, or one for all

_FEATURE_AXES = {"Conv": 1, "ConvTranspose": 1, "Gemm": -1, "MatMul": -1, "LogSoftmax": -1, "Softmax": -1}
_Size = TypeVar("_Size")


@dataclass(frozen=True)
class LossOptions:
    class_axis: int | None = None
    label_smoothing: float = 0.0
    ignore_label: int = IGNORED


@dataclass(frozen=True)
class Tally:
    """Sums over batches, from which the means over all their samples follow."""

    loss: float = 0.0
    weight: float = 0.0  # what the loss was divided by
    metric: float = 0.0
    count: float = 0.0  # what the metric was summed over

    @property
    def mean_loss(self) -> float:
        return self.loss / self.weight if self.weight else 0.0

    @property
    def mean_metric(self) -> float:
        return self.metric / self.count if self.count else 0.0

    def __add__(self, other: Tally) -> Tally:
        return Tally(
            self.loss + other.loss, self.weight + other.weight, self.metric + other.metric, self.count + other.count
        )


class Loss:
    """The mean of an output, for a model that computes its own loss. It is built once, and holds no graph after."""

    metric: ClassVar[str | None] = None

    def __init__(self, output: Port, options: LossOptions) -> None:
        self.output = output.name
        self.options = options

    def build(self, builder: GraphBuilder, output: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and the prediction that `check` and `tally` are given."""
        return widened(output).mean(), output

    def conform(self, target: ArrayLike | None) -> dict[str, Array]:
        """What the loss must be fed."""
        if target is not None:
            raise InvalidInput(f"The loss is the output {self.output!r}, so there is no target: give the inputs alone")
        return {}

    def check(self, arrays: dict[str, Array], shape: Sequence[int]) -> None:
        """Refuse a batch whose target does not go with a prediction of this shape."""
        if 0 in shape:
            raise InvalidInput(f"The batch is empty: the output {self.output!r} is {dims.show(shape)}")

    def tally(self, loss: float, arrays: dict[str, Array], prediction: Array) -> Tally:
        samples = max((len(array) for array in arrays.values() if np.ndim(array)), default=1)
        return Tally(loss * samples, samples)


class Supervised(Loss, ABC):
    """A loss that compares the prediction with a target."""

    _target: Port

    def build(self, builder: GraphBuilder, output: Tensor) -> tuple[Tensor, Tensor]:
        prediction = self._predict(output)
        # The target must not promise a size that only the prediction can tell, or `check` would be told the target's.
        shape = tuple(None if dims.is_generated(dim) else dim for dim in self._target_shape(prediction.shape))
        self._target = Port("target", self._target_dtype(prediction), shape)
        target = builder.input(TARGET, self._target_dtype(prediction), shape)
        target = target.reshape(self._target_shape(sizes(prediction)))
        return self._compare(builder, prediction, target), prediction

    def conform(self, target: ArrayLike | None) -> dict[str, Array]:
        if target is None:
            raise InvalidInput(f"This loss needs a target for the output {self.output!r}")
        array = cast(target, self._target)
        shape = self._target.shape or ()
        # One number for each sample may come as [n] or as [n, 1].
        if array.shape[len(shape) :] == (1,) or shape[array.ndim :] == (1,):
            array = array.reshape((*array.shape, 1)[: len(shape)])
        return {TARGET: array}

    def check(self, arrays: dict[str, Array], shape: Sequence[int]) -> None:
        found = arrays[TARGET].shape
        expected = tuple(self._target_shape(shape))
        if found != expected:
            raise InvalidInput(
                f"The target must have the shape {dims.show(expected)}, not {dims.show(found)}: "
                f"the output {self.output!r} is {dims.show(shape)}{self._advice(found, shape)}"
            )
        super().check(arrays, shape)

    @abstractmethod
    def _compare(self, builder: GraphBuilder, prediction: Tensor, target: Tensor) -> Tensor: ...

    def _predict(self, output: Tensor) -> Tensor:
        return widened(output)

    def _target_shape(self, shape: Sequence[_Size]) -> Sequence[_Size]:
        return shape

    def _target_dtype(self, prediction: Tensor) -> np.dtype:
        return prediction.dtype

    def _advice(self, target: Shape, prediction: Sequence[int]) -> str:
        return ""


class MeanSquaredError(Supervised):
    metric = "mean_error"

    def tally(self, loss: float, arrays: dict[str, Array], prediction: Array) -> Tally:
        errors = np.abs(prediction - arrays[TARGET])
        return Tally(loss * errors.size, errors.size, float(errors.sum(dtype=np.float64)), errors.size)

    def _compare(self, builder: GraphBuilder, prediction: Tensor, target: Tensor) -> Tensor:
        error = prediction - target
        return (error * error).mean()


class Classification(Supervised):
    """A loss whose targets are labels. It takes logits or probabilities, as the model gives them."""

    metric = "accuracy"
    classes: Dim

    def _class_weight(self, builder: GraphBuilder, like: Tensor, classes: Tensor | int) -> Tensor:
        return builder.input(CLASS_WEIGHT, np.float32, [None]).astype(like.dtype).expand(classes)


class BinaryCrossEntropy(Classification):
    classes = 2
    _takes_probabilities = False

    def conform(self, target: ArrayLike | None) -> dict[str, Array]:
        fed = super().conform(target)
        labels = fed[TARGET]
        wrong = labels[((labels < 0) | (labels > 1)) & (labels != self.options.ignore_label)]
        if wrong.size:
            raise InvalidInput(f"binary_cross_entropy takes targets from 0 to 1, not {wrong[0]}")
        return fed

    def tally(self, loss: float, arrays: dict[str, Array], prediction: Array) -> Tally:
        labels = arrays[TARGET]
        counted = labels != self.options.ignore_label
        says_yes = prediction > (0.5 if self._takes_probabilities else 0)
        right = (says_yes == (labels > 0.5)) & counted
        count = int(counted.sum())
        return Tally(loss * count, count, int(right.sum()), count)

    def _predict(self, output: Tensor) -> Tensor:
        logits = moved_from(output, "Sigmoid", _operand)
        self._takes_probabilities = logits is None and holds_probabilities(output)
        return widened(output if logits is None else logits)

    def _compare(self, builder: GraphBuilder, prediction: Tensor, target: Tensor) -> Tensor:
        if self._takes_probabilities:
            cost_of_yes = -_log(prediction)
            cost_of_no = -_log(1 - prediction)
        else:
            cost_of_no = op.Softplus(prediction)
            cost_of_yes = cost_of_no - prediction
        weight = self._class_weight(builder, prediction, 2)
        counted = ~target.eq(self.options.ignore_label)
        smoothing = self.options.label_smoothing
        yes = target * (1 - smoothing) + smoothing / 2
        costs = weight[1] * yes * cost_of_yes + weight[0] * (1 - yes) * cost_of_no
        counted_share = counted.astype(prediction.dtype)
        return (costs * counted_share).sum() / op.Max(counted_share.sum(), 1)


class CrossEntropy(Classification):
    _axis: int

    def check(self, arrays: dict[str, Array], shape: Sequence[int]) -> None:
        classes = shape[self._axis]
        if len(arrays[CLASS_WEIGHT]) not in (1, classes):
            raise InvalidInput(f"There are {len(arrays[CLASS_WEIGHT])} class weights for {classes} classes")
        super().check(arrays, shape)
        labels = arrays[TARGET]
        ignored = self.options.ignore_label
        wrong = labels[((labels < 0) | (labels >= classes)) & (labels != ignored)]
        if wrong.size:
            raise InvalidInput(
                f"The label {wrong[0]} is out of range: the output {self.output!r} has {classes} classes, "
                f"so labels go from 0 to {classes - 1} (or are {ignored}, to be ignored)"
            )

    def tally(self, loss: float, arrays: dict[str, Array], prediction: Array) -> Tally:
        counted = arrays[TARGET] != self.options.ignore_label
        labels = arrays[TARGET][counted]
        right = np.asarray(prediction.argmax(self._axis))[counted] == labels
        by_class = np.broadcast_to(arrays[CLASS_WEIGHT], prediction.shape[self._axis])
        weight = float(by_class[labels].sum(dtype=np.float64))
        return Tally(loss * weight, weight, int(right.sum()), labels.size)

    def _predict(self, output: Tensor) -> Tensor:
        """The logarithm of each class's probability."""
        self._axis = _class_axis(output, self.options.class_axis)
        self.classes = output.shape[self._axis]
        logarithms = moved_from(output, "Softmax", _log_softmax)
        if logarithms is not None:
            return widened(logarithms)
        logits = moved_from(output, "Sigmoid", _operand)
        if logits is None and holds_probabilities(output):
            return _log(widened(output))
        return op.LogSoftmax(widened(output if logits is None else logits), axis=self._axis)

    def _compare(self, builder: GraphBuilder, prediction: Tensor, target: Tensor) -> Tensor:
        count = prediction.dim(self._axis)
        trailing = range(1, prediction.rank - self._axis)
        weight = self._class_weight(builder, prediction, count).unsqueeze(trailing)
        labels = target.unsqueeze(self._axis)
        counted = ~labels.eq(self.options.ignore_label)
        is_label = labels.eq(arange(count).unsqueeze(trailing)) & counted
        costs = where(is_label, prediction * weight, 0)
        smoothing = self.options.label_smoothing
        if smoothing:
            share = smoothing / count.astype(prediction.dtype)
            costs = costs * (1 - smoothing) + where(counted, prediction * weight * share, 0)
        total_weight = where(is_label, weight, 0).sum()
        return -costs.sum() / op.Max(total_weight, _tiny(prediction))

    def _target_shape(self, shape: Sequence[_Size]) -> Sequence[_Size]:
        return [*shape[: self._axis], *shape[self._axis + 1 :]]

    def _target_dtype(self, prediction: Tensor) -> np.dtype:
        return np.dtype(np.int64)

    def _advice(self, target: Shape, prediction: Sequence[int]) -> str:
        if target == tuple(prediction):
            return ". cross_entropy takes each class's number, not a one-hot row"
        if len(prediction) > 2:
            return f", with its classes on axis {self._axis} (class_axis chooses another)"
        return ""


LOSSES: dict[str, type[Loss]] = {
    "mse": MeanSquaredError,
    "cross_entropy": CrossEntropy,
    "binary_cross_entropy": BinaryCrossEntropy,
}


def feature_axis(output: Tensor) -> int:
    """The axis of the output that holds the features of the model's last layer; the last, if that cannot be told."""
    value = output.value
    axes = list(range(output.rank))  # which of the output's axes each of `value`'s is
    while output.rank > 2:
        node = value.producer()
        if node is None or node.op_type == "Reshape":
            break
        if node.op_type in _FEATURE_AXES:
            return axes[node.attributes.get_int("axis", _FEATURE_AXES[node.op_type])]
        if node.op_type == "Transpose":
            order = node.attributes.get_ints("perm", range(len(axes))[::-1])
            axes = [axes[index] for index in np.argsort(order)]
        computed = [source for source in node.inputs if source is not None and source.const_value is None]
        alike = [source for source in computed if len(values.shape_of(source) or ()) == len(axes)]
        if not alike:
            break
        value = alike[0]
    return -1


def _class_axis(output: Tensor, given: int | None) -> int:
    axis = feature_axis(output) if given is None else given
    described = f"The output {output.name!r} is {dims.show(output.shape)}"
    if not (isinstance(axis, int) and -output.rank <= axis < output.rank):
        raise InvalidInput(f"{described}, so it has no class axis {axis!r}")
    if output.shape[axis] == 1:
        raise InvalidInput(
            f"{described}, with a single class, for which cross_entropy is always 0; use binary_cross_entropy"
        )
    return axis % output.rank


def _operand(node: ir.Node) -> Tensor:
    return inputs_of(node)[0]


def _log_softmax(softmax: ir.Node) -> Tensor:
    return op.LogSoftmax(widened(_operand(softmax)), **attributes_of(softmax))


def _log(probabilities: Tensor) -> Tensor:
    return op.Log(op.Max(probabilities, _tiny(probabilities)))


def _tiny(like: Tensor) -> float:
    """A floor whose reciprocal, times a modest weight, is still finite."""
    return float(np.finfo(like.dtype).tiny) * 1e6
