"""The types, shapes and known contents of one node's outputs."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from graphport.errors import InvalidModel
from graphport.ir import attributes, dims, shapes, values
from graphport.ir.fold import fold
from graphport.ir.onnx_inference import MISFITS, Operand, Type, ask_onnx
from graphport.ir.signatures import OPSET, Signature, signature

Inputs = Sequence[ir.Value | None]


_Typed = tuple[Type | None, shapes.Guess]  # None stands for a size that nothing else is known to have

_SINGLE_VALUED = (ir.AttributeType.INT, ir.AttributeType.FLOAT, ir.AttributeType.STRING)
_CACHE_SIZE = 4096
_cache: dict[tuple[object, ...], list[_Typed]] = {}  # a deep model repeats the same few ops on the same few shapes


def infer(
    op_type: str, inputs: Inputs, given: Mapping[str, ir.Attr], count: int, opset: int, domain: str = ""
) -> list[ir.Value]:
    """Describe the `count` outputs of an op as new values. What cannot be inferred is left unset."""
    found = signature(op_type, opset, domain)
    if found is None or any(value is not None and value.type is None for value in inputs):
        return [ir.Value() for _ in range(count)]
    if op_type == "Constant":
        return [values.holding(_constant(given))]
    if op_type in _CONTROL:
        outputs = [ir.Value() for _ in range(count)]
        _CONTROL[op_type](inputs, outputs, **attributes.decode(given))
        return outputs
    if "ceil_mode" in given and given["ceil_mode"].value and not domain:
        opset = max(opset, 22)  # earlier ones count a window that starts in the padding, which runtimes drop
    outputs = [_new_value(kind, shape) for kind, shape in _cached_types(found, inputs, given, count, opset)]
    if _has_current_signature(found, opset):
        fold(op_type, inputs, given, outputs)
    return outputs


def _has_current_signature(found: Signature, opset: int) -> bool:
    """Our own rules are written for no others."""
    return opset >= OPSET and not found.schema.domain


def _new_value(kind: Type | None, shape: shapes.Guess) -> ir.Value:
    value = ir.Value(type=ir.TensorType(kind) if isinstance(kind, ir.DataType) else kind)
    values.set_shape(value, shape)
    return value


def _cached_types(
    found: Signature, inputs: Inputs, given: Mapping[str, ir.Attr], count: int, opset: int
) -> list[_Typed]:
    operands = [None if value is None else Operand.of(value, found) for value in inputs]
    settings = [(name, _hashable(given[name])) for name in given]
    key = (found, opset, count, *operands, *settings)
    if key in _cache:
        return _cache[key]
    types = _types(found, inputs, operands, given, count, opset)
    if not _has_new_names(types, operands):
        if len(_cache) >= _CACHE_SIZE:
            _cache.clear()
        _cache[key] = types
    return types


def _hashable(attribute: ir.Attr) -> Hashable:
    if attribute.type == ir.AttributeType.INTS:
        return tuple(attribute.value)
    if attribute.type in _SINGLE_VALUED:
        return attribute.value
    return ir.serde.serialize_attribute(attribute).SerializeToString()


def _has_new_names(types: Sequence[_Typed], operands: Sequence[Operand | None]) -> bool:
    """Whether a rule made up a name for a size, which then holds for this node alone."""
    known: set[str] = set()
    for operand in filter(None, operands):
        known |= dims.names_in(operand.shape or ()) | dims.names_in(operand.items)
    return any(not dims.names_in(shape or ()) <= known for _, shape in types)


def _types(
    found: Signature,
    inputs: Inputs,
    operands: Sequence[Operand | None],
    given: Mapping[str, ir.Attr],
    count: int,
    opset: int,
) -> list[_Typed]:
    """What ONNX infers, improved by our own rule. It may depend on nothing of the inputs that `operands` lack."""
    op_type = found.schema.name
    try:
        types = ask_onnx(found, operands, given, count, opset)
    except MISFITS as error:
        cause = re.sub(r"\[\w+Error\] ", "", str(error)).strip()
        described = ", ".join(map(values.describe, inputs))
        raise InvalidModel(f"{op_type} cannot take ({described}): {cause}") from None
    if op_type not in shapes.RULES or not _has_current_signature(found, opset):
        return types
    guess = shapes.RULES[op_type](*inputs, **attributes.decode(given))
    return [(kind, _merged(shape, guess)) for kind, shape in types]


def _merged(inferred: shapes.Guess, guess: shapes.Guess) -> shapes.Guess:
    """The sizes that ONNX inferred; elsewhere what our own rule says, and failing that ONNX's names."""
    if inferred is None:
        return guess
    if guess is None or len(guess) != len(inferred):
        return inferred
    return [theirs if isinstance(theirs, int) or ours is None else ours for theirs, ours in zip(inferred, guess)]


def _constant(given: Mapping[str, ir.Attr]) -> ir.TensorProtocol:
    if len(given) != 1:
        raise InvalidModel(f"a Constant needs exactly one value, not {len(given)}")
    ((name, attribute),) = given.items()
    if name == "value":
        return attribute.value
    dtypes = {"value_float": np.float32, "value_int": np.int64, "value_string": object}
    return values.stored(np.array(attribute.value, dtypes[name.rstrip("s")]))


# Subgraphs are typed before their node is, so these rules only read the bodies' inputs and outputs.


def _if(inputs: Inputs, outputs: list[ir.Value], then_branch: ir.Graph, else_branch: ir.Graph) -> None:
    condition = None if inputs[0] is None else values.const(inputs[0])
    for output, a, b in zip(outputs, then_branch.outputs, else_branch.outputs):
        if a.dtype != b.dtype and a.type and b.type:
            raise InvalidModel(f"the branches give {values.describe(a)} and {values.describe(b)}")
        output.type = a.type
        if condition is None:
            values.set_shape(output, dims.either(values.shape_of(a), values.shape_of(b)))
        else:
            values.set_shape(output, values.shape_of(a if condition.all() else b))


def _loop(inputs: Inputs, outputs: list[ir.Value], body: ir.Graph) -> None:
    _iterate(outputs, body.inputs[2:], body.outputs[1:], _trip_count(inputs[0], inputs[1], body), ())
    for output, first in zip(outputs, inputs[2:]):  # a size that changes is not the same after the loop as within it
        initial = None if first is None else values.shape_of(first)
        values.set_shape(output, dims.either(initial, values.shape_of(output)))


def _trip_count(limit: ir.Value | None, condition: ir.Value | None, body: ir.Graph) -> dims.Dim | None:
    trips = None if limit is None else values.items(limit)
    if trips is None or trips.size != 1 or not never_stops(condition, body):
        return None
    count = trips.item()
    return max(count, 0) if isinstance(count, int) else count


def never_stops(condition: ir.Value | None, body: ir.Graph) -> bool:
    """Whether a Loop's condition is true at first and stays so, which leaves only the trip count to end it."""
    if condition is not None and not _is_true(condition):
        return False
    before = body.inputs[1]
    after = body.outputs[0]
    source = after.producer()
    is_copied = source is not None and source.op_type == "Identity" and source.inputs[0] is before
    return after is before or is_copied or _is_true(after)


def _is_true(value: ir.Value) -> bool:
    array = values.const(value)
    return array is not None and bool(array.all())


def _scan(
    inputs: Inputs,
    outputs: list[ir.Value],
    body: ir.Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (0,),
    scan_output_axes: Sequence[int] = (),
    **_: object,
) -> None:
    states = len(inputs) - num_scan_inputs
    shape = values.shape_of(inputs[states])  # type: ignore[arg-type]
    length = shape[scan_input_axes[0]] if shape else None
    _iterate(outputs, body.inputs[:states], body.outputs, length, scan_output_axes)


def _iterate(
    outputs: list[ir.Value],
    states: Sequence[ir.Value],
    results: Sequence[ir.Value],
    length: dims.Dim | None,
    axes: Sequence[int],
) -> None:
    for output, state in zip(outputs, states):
        output.type = state.type
        values.set_shape(output, values.shape_of(state))
    length = dims.fresh() if length is None else length
    for index, (output, element) in enumerate(zip(outputs[len(states) :], results[len(states) :])):
        output.type = element.type
        shape = values.shape_of(element)
        if shape is not None:
            axis = axes[index] % (len(shape) + 1) if axes else 0
            values.set_shape(output, (*shape[:axis], length, *shape[axis:]))


_CONTROL: dict[str, Callable[..., None]] = {"If": _if, "Loop": _loop, "Scan": _scan}
