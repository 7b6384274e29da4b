"""Constants, placeholders, and the ops that pass values on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.tensorflow.branches import truth
from graphport.importer.tensorflow.driver import Importer
from graphport.importer.tensorflow.gradients import is_varying_float
from graphport.importer.tensorflow.registry import tf_rule
from graphport.importer.tensorflow.values import Composite, Value, resolved
from graphport.ir import Array, Tensor, constant, op, zeros
from graphport.ir.values import is_float
from graphport.schemas.gradients import prevent_gradient
from graphport.schemas.nd4j import stop_gradient
from graphport.schemas.tensorflow.tensors import MAX_CONSTANT_BYTES, Shape, decode_tensor

_LARGE = 4096  # elements; a constant of this size is stored once, as a weight, and never folded
_LARGEST_FILL = 1 << 16  # elements; one value repeated more often is not written out


@tf_rule("Const", "HostConst")
def const(*, importer: Importer) -> Value:
    proto = importer.node.proto  # kept with the result, so that its id stays its own
    _, made = importer.once(id(proto), lambda: (proto, _constant(importer)))
    return made if isinstance(made, Tensor) else op.Expand(made.flat[:1].reshape(()), made.shape)


def _constant(importer: Importer) -> Tensor | Array:
    """A constant or a weight; or, for one value repeated very often, an array that takes no memory."""
    node = importer.node
    source = importer.source
    # Missing values repeat the last one, so a small file could fill any amount of memory.
    if importer.constant_bytes > MAX_CONSTANT_BYTES:
        raise InvalidModel(f"the graph's constants declare more than {MAX_CONSTANT_BYTES:,} bytes in all")
    array = decode_tensor(node.stored.attr["value"].tensor, source.file)
    is_fill = array.size > 1 and not any(array.strides)
    if is_fill and array.size > _LARGEST_FILL:
        return array
    array = array.copy() if is_fill else array
    importer.constant_bytes += array.nbytes
    # A frozen graph does not say which constants were variables, but few others have an axis and different values.
    was_variable = node.name in source.frozen_variables or (array.ndim > 0 and array.size > 0 and not is_fill)
    if is_float(array.dtype) and was_variable and not source.has_variables:
        is_statistic = node.name.endswith(("moving_mean", "moving_variance"))
        return importer.weight(node.name, array, trainable=False if is_statistic else None)
    if array.size >= _LARGE and not is_fill and array.dtype.kind != "O":
        return importer.weight(node.name, array, trainable=False)
    return constant(array)


@tf_rule("Placeholder", "PlaceholderV2")
def placeholder(*, importer: Importer) -> Value:
    return importer.unfed(importer.node)


@tf_rule("PlaceholderWithDefault", "GuaranteeConst")
@tf_rule("DebugGradientIdentity", "DebugIdentity", "DebugIdentityV2", "DebugIdentityV3")
@tf_rule("Copy", "CopyHost", "XlaSharding")
def pass_on(x: Value) -> Value:
    return x


@tf_rule("PreventGradient")
def refuse_gradient(x: Tensor) -> Tensor:
    return prevent_gradient(x) if is_varying_float(x) else x


@tf_rule("StopGradient")
def block_gradient(x: Value) -> Value:
    x = resolved(x)
    return stop_gradient(x) if is_varying_float(x) else x


@tf_rule("Print")
def print_and_pass_on(x: Value, data: Value) -> Value:
    return x


@tf_rule("NoOp", "ControlTrigger", "PrintV2", "DisableCopyOnRead")
def nothing(*inputs: Value) -> None:
    """These have no outputs, so they are only ever reached through control edges, which lead to state alone."""


@tf_rule("DeviceIndex")
def device_index(*, device_names: Sequence[str]) -> Tensor:
    """Picks the branch for the device in use; the one after the listed ones is the default."""
    return constant([*device_names, "CPU"].index("CPU"), np.int32)


@tf_rule("ToBool")
def to_bool(x: Tensor) -> Tensor:
    return truth(x)


@tf_rule("FakeParam")
def fake_param(*, dtype: np.dtype, shape: Shape) -> Tensor:
    """What one branch gives in place of a value that only the other computes."""
    return zeros([size or 0 for size in shape or ()], dtype)


# The gradient of an If takes the values that it needs from the forward branches as optionals.


@dataclass(frozen=True)
class Optional(Composite):
    present: Tensor
    values: tuple[Tensor, ...] = ()

    def like(self, other: Self) -> Self:
        if self.values:
            return self
        return replace(self, values=tuple(map(_stand_in, other.values)))


def _stand_in(x: Tensor) -> Tensor:
    return zeros([dim if isinstance(dim, int) else 0 for dim in x.shape], x.dtype)


@tf_rule("OptionalFromValue")
def optional_from_value(values: Sequence[Tensor]) -> Optional:
    return Optional(constant(True), tuple(values))


@tf_rule("OptionalNone")
def optional_none() -> Optional:
    return Optional(constant(False))


@tf_rule("OptionalHasValue")
def optional_has_value(optional: Optional) -> Tensor:
    return optional.present


@tf_rule("OptionalGetValue")
def optional_get_value(optional: Optional) -> tuple[Tensor, ...]:
    if not optional.values:
        raise Unsupported("it reads an optional that never has a value")
    return optional.values
