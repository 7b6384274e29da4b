"""Finds the gradient functions that `tf.custom_gradient` leaves in a SavedModel.

The forward pass ends in an IdentityN of its results and then its arguments. An attribute of that node names the saved
function, which takes a gradient for each of those tensors, and then the tensors that it captured.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeGuard

from graphport.importer.driver import Value
from graphport.ir import Tensor, values
from graphport.schemas.gradients import prevent_gradient, straight_through
from graphport.schemas.tensorflow.messages import Message

_ATTRIBUTE = "_gradient_op_type"


@dataclass(frozen=True)
class SavedGradient:
    function: str
    captures: list[str]  # tensors and arguments of the forward function
    positions: list[int]  # for each result of the function, the IdentityN's input that it is the gradient for


def gradient_override(proto: Message) -> str:
    """The name of the gradient that a node has in place of its op's, if any."""
    return str(proto.attr[_ATTRIBUTE].s, errors="replace") if _ATTRIBUTE in proto.attr else ""


def overridden(result: Value, inputs: Sequence[Value], override: str) -> Value:
    """For `gradient_override_map`. Of the gradients that it may name, only Identity's is known without the program."""
    if not is_varying_float(result):
        return result
    if override == "Identity" and inputs and is_varying_float(inputs[0]):
        return straight_through(result, inputs[0])
    return prevent_gradient(result)


def is_varying_float(value: Value) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and values.is_float(value.dtype) and value.const is None


def saved_gradient(graph: Message, objects: Message, proto: Message, owner: Message) -> SavedGradient | None:
    """For an IdentityN in the function `owner`. None if the file does not hold all that the gradient needs."""
    key = gradient_override(proto)
    names = [entry.gradient_func for entry in graph.library.registered_gradients if entry.registered_op_type == key]
    if not names or names[0] not in objects.concrete_functions:
        return None
    saved = objects.concrete_functions[names[0]]
    captures = [_captured(objects, number, owner) for number in saved.bound_inputs]
    if None in captures:
        return None
    results = saved.output_signature.list_value.values
    positions = [position for position, result in enumerate(results) if not result.HasField("none_value")]
    return SavedGradient(names[0], [text for text in captures if text is not None], positions)


def _captured(objects: Message, number: int, owner: Message) -> str | None:
    """A tensor inside the forward function, or a variable or constant that it captured too."""
    name = owner.signature.name
    arguments = [str(arg.name) for arg in owner.signature.input_arg]
    if 0 <= number < len(objects.nodes) and objects.nodes[number].captured_tensor.concrete_function == name:
        return str(objects.nodes[number].captured_tensor.name)
    bound = objects.concrete_functions[name].bound_inputs if name in objects.concrete_functions else []
    trailing = dict(zip(reversed(bound), reversed(arguments)))
    return trailing.get(number)
