"""Picks one of the graphs that a saved `tf.function` was traced into, and names its inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from graphport.errors import InvalidInput, InvalidModel, Unsupported
from graphport.ir import Port
from graphport.schemas.tensorflow.dtypes import decode_dtype
from graphport.schemas.tensorflow.messages import Message
from graphport.schemas.tensorflow.tensors import decode_shape

_SCALARS = ("bool_value", "int64_value", "float64_value", "string_value")


@dataclass(frozen=True)
class Argument:
    name: str
    spec: Message  # a TensorSpecProto
    default: object = None  # a Python scalar, where the function has one for an argument that was traced as a tensor


@dataclass(frozen=True)
class Trace:
    function: str  # in the graph's library
    arguments: list[Argument]
    results: dict[str, Message]
    settings: dict[str, object]  # the arguments that were Python values, and so are part of the graph
    has_defaults: bool  # whether those are the function's defaults

    def __str__(self) -> str:
        ports = [Port(x.name, decode_dtype(x.spec.dtype), decode_shape(x.spec.shape)) for x in self.arguments]
        return ", ".join([*map(str, ports), *(f"{name}={value!r}" for name, value in self.settings.items())])

    def types(self) -> tuple[object, ...]:
        specs = [(argument.spec.dtype, decode_shape(argument.spec.shape)) for argument in self.arguments]
        return (*specs, *self.settings.items())


def choose_trace(name: str, saved: Message, objects: Message, number: int | None) -> Trace:
    """The trace with that number, or else the only one that has the function's default arguments."""
    traces = _traces(saved, objects)
    if number is not None and number < len(traces):
        return traces[number]
    candidates = [trace for trace in traces if trace.has_defaults and number is None]
    if len({trace.types() for trace in candidates}) == 1:
        return candidates[0]
    choices = "; ".join(f"{name}#{position} ({trace})" for position, trace in enumerate(traces))
    raise InvalidInput(f"Choose one of the traces of {name!r} with --signature: {choices}")


def _traces(saved: Message, objects: Message) -> list[Trace]:
    if saved.HasField("function"):
        names = saved.function.concrete_functions
        spec = saved.function.function_spec
    else:
        names = [saved.bare_concrete_function.concrete_function_name]
        spec = saved.bare_concrete_function.function_spec
    for name in names:
        if name not in objects.concrete_functions:
            raise InvalidModel(f"The function {name!r} is not in the file")
    return [_trace(name, objects.concrete_functions[name], spec) for name in names]


def _trace(function: str, concrete: Message, spec: Message) -> Trace:
    parameters, defaults = _parameters(spec)
    signature = concrete.canonicalized_input_signature.tuple_value.values
    if len(signature) != 2:
        raise InvalidModel(f"The function {function!r} has no signature")
    positional = dict(_children(signature[0]))
    keywords = dict(_children(signature[1]))
    names = [*parameters, *(f"args_{number}" for number in range(len(positional)))]
    given = dict(zip(names, positional.values())) | keywords

    arguments = []
    settings = {}
    has_defaults = True
    for name, value in given.items():
        tensors = dict(_tensors(name, value))
        default = _scalar(defaults[name]) if name in defaults else None
        if value.HasField("tensor_spec_value"):
            arguments.append(Argument(name, value.tensor_spec_value, default))
        else:
            arguments += [Argument(key, tensor) for key, tensor in tensors.items()]
        if not tensors:
            settings[name] = _scalar(value)
        if name in defaults and default is None:
            has_defaults &= value == defaults[name]
        elif name in defaults and not tensors:
            has_defaults &= settings[name] == default
    return Trace(function, arguments, _results(concrete.output_signature), settings, has_defaults)


def _parameters(spec: Message) -> tuple[Sequence[str], Mapping[str, Message]]:
    """The names of the positional parameters, and the defaults of all, from a saved `inspect.FullArgSpec`."""
    fields = {pair.key: pair.value for pair in spec.fullargspec.named_tuple_value.values}
    if not fields.keys() >= {"args", "defaults", "kwonlydefaults"}:
        return [], {}
    names = [value.string_value for _, value in _children(fields["args"])]
    values = [value for _, value in _children(fields["defaults"])]
    defaults = dict(zip(reversed(names), reversed(values))) | dict(_children(fields["kwonlydefaults"]))
    return names[1:] if spec.is_method else names, defaults


def _results(value: Message) -> dict[str, Message]:
    """Called as in a signature: by their keys, or `output_0` and so on."""
    if value.HasField("tensor_spec_value"):
        return {"output_0": value.tensor_spec_value}
    return dict(_tensors("output", value))


def _tensors(name: str, value: Message, is_top: bool = True) -> Iterator[tuple[str, Message]]:
    """In the order of `tf.nest.flatten`. A dict's keys name its tensors, and deeper names are joined."""
    if value.HasField("tensor_spec_value"):
        yield name, value.tensor_spec_value
    elif value.HasField("type_spec_value"):
        kind = value.type_spec_value.type_spec_class_name
        raise Unsupported(f"{name!r} is a {kind}; save the model with a signature of dense tensors")
    for key, child in _children(value):
        is_key = is_top and not key.isdecimal()
        yield from _tensors(key if is_key else f"{name}_{key}", child, is_top=False)


def _children(value: Message) -> list[tuple[str, Message]]:
    if value.HasField("dict_value"):
        return sorted(value.dict_value.fields.items())
    if value.HasField("named_tuple_value"):
        return [(pair.key, pair.value) for pair in value.named_tuple_value.values]
    items = value.list_value.values or value.tuple_value.values
    return [(str(position), item) for position, item in enumerate(items)]


def _scalar(value: Message) -> object:
    kind = value.WhichOneof("kind")
    return getattr(value, kind) if kind in _SCALARS else None
