"""Ops of graphport's own domain: how one is declared, and how its nodes are added and typed."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from graphport.errors import InvalidInput
from graphport.ir import attributes, values
from graphport.ir.builder import GraphBuilder, placeholder
from graphport.ir.dims import Dim
from graphport.ir.tensor import Tensor, builder_of, constant

DOMAIN = "ai.graphport"

OWN_OPS: dict[str, OwnOp] = {}


@dataclass(eq=False)
class OwnOp:
    """Called on tensors, adds a node. Inputs are positional and attributes keyword-only, as in `body`."""

    body: Callable[..., Any]
    backprop: bool = False  # such an op has no name in any format and no derivative
    tensorflow: str | None = None  # the TensorFlow op that takes the same inputs, if one does
    compute: Callable[..., Any] | None = None  # on arrays, for an op that standard ops cannot express
    shortcut: Callable[..., Any] | None = None  # on arrays, for one whose lowering is slow or needs UTF-8

    def __post_init__(self) -> None:
        functools.update_wrapper(self, self.body)
        self.name = self.body.__name__
        OWN_OPS[self.name] = self

    @property
    def on_arrays(self) -> Callable[..., Any] | None:
        return self.compute or self.shortcut

    def __call__(self, *inputs: object, **given: object) -> Any:
        builder = builder_of(inputs)
        check_call(self.body, inputs, given)
        operands = [_operand(x) for x in inputs]
        completed = self.complete(len(inputs), given)
        encoded = {name: _encode(name, value) for name, value in completed.items() if value is not None}
        results, single = self._trace(operands, encoded)
        builder.add(DOMAIN, self.name, operands, encoded, results)
        tensors = tuple(Tensor(result, builder) for result in results)
        return tensors[0] if single else tensors

    def complete(self, count: int, given: Mapping[str, object]) -> dict[str, Any]:
        """The attributes, with the defaults filled in."""
        bound = check_call(self.body, [...] * count, given)
        bound.apply_defaults()
        return bound.kwargs

    def attributes(self, node: ir.Node) -> dict[str, Any]:
        return self.complete(len(node.inputs), _decode(node.attributes))

    def infer(self, inputs: Sequence[ir.Value | None], given: Mapping[str, ir.Attr]) -> list[ir.Value]:
        return self._trace(inputs, given)[0]

    def _trace(self, inputs: Sequence[ir.Value | None], given: Mapping[str, ir.Attr]) -> tuple[list[ir.Value], bool]:
        """Run the body in a graph that is thrown away, for its checks and the types of its results."""
        with GraphBuilder() as scratch:
            stand_ins = [None if value is None else Tensor(_stand_in(value), scratch) for value in inputs]
            results = self.body(*stand_ins, **self.complete(len(inputs), _decode(given)))
        single = isinstance(results, Tensor)
        tensors = [results] if single else results
        return [_like(tensor.value) for tensor in tensors], single


def check_call(
    body: Callable[..., object], inputs: Sequence[object], given: Mapping[str, object]
) -> inspect.BoundArguments:
    """Check the number of an op's inputs, that none which it needs is None, and its attributes' names."""
    formal = _signature(body)
    positional = [parameter for parameter in formal.parameters.values() if parameter.kind != parameter.KEYWORD_ONLY]
    try:
        for parameter, x in zip(positional, inputs):
            if x is None and "None" not in str(parameter.annotation):
                raise TypeError(f"{parameter.name} is None")
        return formal.bind(*inputs, **given)
    except TypeError as error:
        usage = f"{body.__name__}({', '.join(parameter.name for parameter in positional)})"
        raise InvalidInput(f"{usage} got {len(inputs)} inputs: {error}") from None


_signature = functools.cache(inspect.signature)


def own_op(
    *, backprop: bool = False, tensorflow: str | None = None, shortcut: Callable[..., Any] | None = None
) -> Callable[[Callable[..., Any]], OwnOp]:
    """Declare an op by its lowering, which also gives its checks, its types and the oracle for its kernel."""
    return lambda body: OwnOp(body, backprop, tensorflow, shortcut=shortcut)


def native_op(compute: Callable[..., Any], *, tensorflow: str | None = None) -> Callable[[Callable[..., Any]], OwnOp]:
    """Declare an op that standard ONNX cannot express: `compute` runs it on arrays, and the body returns `opaque`s."""
    return lambda body: OwnOp(body, False, tensorflow, compute)


def opaque(dtype: DTypeLike, shape: Iterable[Dim | None] | None) -> Tensor:
    """A result of a native op, of which only the type is known."""
    return Tensor(placeholder("", dtype, shape))


def own(node: ir.Node) -> OwnOp | None:
    return OWN_OPS.get(node.op_type) if node.domain == DOMAIN else None


def _operand(x: object) -> ir.Value | None:
    if x is None:
        return None
    return x.value if isinstance(x, Tensor) else constant(x).value


def _like(value: ir.Value) -> ir.Value:
    return ir.Value(type=value.type, shape=value.shape)


def _stand_in(value: ir.Value) -> ir.Value:
    """A value outside any graph, of which as much is known as of `value`."""
    copy = _like(value)
    copy.name = value.name
    array = values.const(value)
    if array is not None:
        copy.const_value = values.stored(array)
    else:
        values.track_items(copy, values.tracked_items(value))
    return copy


# ONNX's float attributes are 32 bits wide, which would cost float64 ops their accuracy; scalar tensors are not.


def _encode(name: str, value: object) -> ir.Attr:
    if isinstance(value, float | np.floating):
        value = np.array(value, np.float64)
    return attributes.encode(name, value)


def _decode(given: Mapping[str, ir.Attr]) -> dict[str, object]:
    plain = attributes.decode(given)
    for name, value in plain.items():
        if isinstance(value, np.ndarray) and value.dtype == np.float64 and value.ndim == 0:
            plain[name] = value.item()
    return plain
