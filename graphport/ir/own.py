"""Ops of graphport's own domain: how one is declared, and how its nodes are added and typed."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphport.errors import InvalidInput
from graphport.ir import attributes, values
from graphport.ir.builder import GraphBuilder, placeholder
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

    def __call__(self, *inputs: Any, **given: Any) -> Any:
        builder = builder_of(inputs)
        check_call(self.body, inputs, given)
        operands = [x.value if isinstance(x, Tensor) else x if x is None else constant(x).value for x in inputs]
        encoded = {k: _encode(k, v) for k, v in self.complete(len(inputs), given).items() if v is not None}
        results, single = self._trace(operands, encoded)
        builder.add(DOMAIN, self.name, operands, encoded, results)
        tensors = tuple(Tensor(result, builder) for result in results)
        return tensors[0] if single else tensors

    def complete(self, count: int, given: Mapping[str, Any]) -> dict[str, Any]:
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
            stand_ins = [value and Tensor(_like(value, keep_contents=True), scratch) for value in inputs]
            results = self.body(*stand_ins, **self.complete(len(inputs), _decode(given)))
        single = isinstance(results, Tensor)
        return [_like(tensor.value) for tensor in ([results] if single else results)], single


def check_call(body: Callable[..., Any], inputs: Sequence[Any], given: Mapping[str, Any]) -> inspect.BoundArguments:
    """Check the number of an op's inputs, that none which it needs is None, and its attributes' names."""
    formal = _signature(body)
    positional = [p for p in formal.parameters.values() if p.kind != p.KEYWORD_ONLY]
    try:
        if absent := [p.name for p, x in zip(positional, inputs) if x is None and "None" not in str(p.annotation)]:
            raise TypeError(f"{absent[0]} is None")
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


def opaque(dtype: Any, shape: Any) -> Tensor:
    """A result of a native op, of which only the type is known."""
    return Tensor(placeholder("", dtype, shape))


def own(node: ir.Node) -> OwnOp | None:
    return OWN_OPS.get(node.op_type) if node.domain == DOMAIN else None


def _like(value: ir.Value, keep_contents: bool = False) -> ir.Value:
    copy = ir.Value(type=value.type, shape=value.shape)
    if keep_contents:
        copy.name = value.name
        if (array := values.const(value)) is not None:
            copy.const_value = values.stored(array)
        elif "items" in value.meta:
            copy.meta["items"] = value.meta["items"]
    return copy


# ONNX's float attributes are 32 bits wide, which would cost float64 ops their accuracy; scalar tensors are not.


def _encode(name: str, value: Any) -> ir.Attr:
    return attributes.encode(name, np.array(value, np.float64) if isinstance(value, float | np.floating) else value)


def _decode(given: Mapping[str, ir.Attr]) -> dict[str, Any]:
    plain = attributes.decode(given)
    return {
        k: v.item() if isinstance(v, np.ndarray) and v.dtype == np.float64 and not v.ndim else v
        for k, v in plain.items()
    }
