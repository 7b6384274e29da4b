"""Turns complex tensors into their real and imaginary parts, since onnxruntime has no complex type.

Each op that gives a complex result becomes real ops and one `complex_of`, which the ops after it look through.
Own ops are left only at complex inputs and outputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from graphport.errors import Unsupported
from graphport.ir import Array, Graph, Iteration, Tensor, cond, constant, full, loop, op, values, weight, where
from graphport.ir.own import own
from graphport.ir.rewrite import Results, attributes_of, call, inputs_of, repeat, replay, rewrite
from graphport.ir.rules import RuleFunction, RuleTable, op_set
from graphport.ir.shapes import COPYING
from graphport.maths import cumulative, linalg
from graphport.maths.axes import numbered
from graphport.maths.checks import check
from graphport.maths.complex import (
    angle,
    complex_of,
    imag,
    imaginary_part,
    modulus,
    part_type,
    polar,
    real,
    real_part,
)
from graphport.maths.rows import stable_order
from graphport.passes.prepare import prepare

# Ops that do the same to each part.
_LINEAR = COPYING | op_set(
    "Add Concat CumSum Neg Pad ReduceMean ReduceSum ScatterElements ScatterND Sub Sum Trilu Where"
)
_COMPLEX = (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128)
_BILINEAR = ("Mul", "MatMul", "Einsum")

_FORMULAS: dict[str, RuleFunction] = {
    "Equal": lambda a, b: real(a).eq(real(b)) & imag(a).eq(imag(b)),
    "Reciprocal": lambda z: 1 / z,
    "Sign": lambda z: where(z.eq(0), 0, _scaled(z, 1 / modulus(z))),
    "Exp": lambda z: polar(op.Exp(real(z)), imag(z)),
    "Log": lambda z: complex_of(op.Log(modulus(z)), angle(z)),
    "Sqrt": lambda z: polar(op.Sqrt(modulus(z)), angle(z) / 2),
    "Pow": lambda a, b: where(b.eq(0), 1, where(a.eq(0) & (real(b) > 0), 0, op.Exp(b * op.Log(a)))),
    "Sinh": lambda z: complex_of(op.Sinh(real(z)) * op.Cos(imag(z)), op.Cosh(real(z)) * op.Sin(imag(z))),
    "Cosh": lambda z: complex_of(op.Cosh(real(z)) * op.Cos(imag(z)), op.Sinh(real(z)) * op.Sin(imag(z))),
    "Tanh": lambda z: where(abs(real(z)) > 20, op.Sign(real(z)).astype(z.dtype), op.Sinh(z) / op.Cosh(z)),
    "Sin": lambda z: -1j * op.Sinh(1j * z),
    "Cos": lambda z: op.Cosh(1j * z),
    "Tan": lambda z: -1j * op.Tanh(1j * z),
    "Sigmoid": lambda z: (1 + op.Tanh(z / 2)) / 2,
    "Asinh": lambda z: _odd(lambda w: op.Log(w + op.Sqrt(w * w + 1)), z),
    "Acosh": lambda z: op.Log(z + op.Sqrt(z + 1) * op.Sqrt(z - 1)),
    "Atanh": lambda z: (op.Log(1 + z) - op.Log(1 - z)) / 2,
    "Asin": lambda z: -1j * op.Asinh(1j * z),
    "Acos": lambda z: math.pi / 2 - op.Asin(z),
    "Atan": lambda z: -1j * op.Atanh(1j * z),
    "Det": linalg.determinant,
}
_RULES = RuleTable()
_RULES.add(_FORMULAS)


def split_complex(graph: Graph) -> None:
    """A node that cannot be split stays as it is."""
    if any(map(_touches_complex, graph.nodes())):
        prepare(graph)
        rewrite(graph, _rule, again=True)


def complex_ports(graph: Graph) -> Iterator[Unsupported]:
    """An error for each input and output that no ONNX runtime could be given, or give."""
    for port in (*graph.inputs, *graph.outputs):
        if port.dtype is not None and np.dtype(port.dtype).kind == "c":
            yield Unsupported(
                f"{port.name!r} is {port.dtype}, and onnxruntime has no complex tensors. Complex values inside a model "
                "are fine: cut it at real ones with --inputs and --outputs. `graphport execute` runs it as it is."
            )


def _is_complex(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.type.dtype in _COMPLEX


def _touches_complex(node: ir.Node) -> bool:
    return any(map(_is_complex, (*node.inputs, *node.outputs)))


def _rule(node: ir.Node) -> Results | None:
    if not _touches_complex(node) or node.op_type == "Constant":
        return None
    inputs = inputs_of(node)
    if own(node) in (real_part, imaginary_part):
        parts = _known_parts(inputs[0])
        if parts is None:
            return None
        return parts[0] if own(node) is real_part else parts[1]
    if own(node) is check:
        z, ok = inputs
        return complex_of(*repeat(node, [real(z), ok]), *repeat(node, [imag(z), ok]))
    if node.domain:
        return None
    if node.op_type in _LINEAR and attributes_of(node).get("reduction") != "mul":
        return list(map(complex_of, repeat(node, _with(real, inputs)), repeat(node, _with(imag, inputs))))
    if node.op_type in _BILINEAR and len(inputs) <= 2:
        return _product(node, inputs)
    if node.op_type in ("Shape", "Size"):
        return repeat(node, _with(real, inputs))
    return call(_RULES[node.op_type], node) if node.op_type in _RULES else None


def _known_parts(z: Tensor) -> list[Tensor] | None:
    producer = z.value.producer()
    if producer is not None and own(producer) is complex_of:
        re, im = inputs_of(producer)
        if re.known_shape is not None and re.known_shape == im.known_shape:
            return [re, im]
        return [re.expand(im.dims()).assume(z.known_shape), im.expand(re.dims()).assume(z.known_shape)]
    if z.known is None:
        return None
    parts = {"real": z.known.real.copy(), "imag": z.known.imag.copy()}
    if values.is_weight(z.value):
        return [weight(f"{z.name}/{name}", part) for name, part in parts.items()]
    return [constant(part) for part in parts.values()]


def _with(part: Callable[[Tensor], Tensor], inputs: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [part(x) if x is not None and _is_complex(x.value) else x for x in inputs]


def _product(node: ir.Node, inputs: Sequence[Tensor]) -> Tensor:
    def times(*parts: Callable[[Tensor], Tensor]) -> Tensor:
        return repeat(node, [part(x) for part, x in zip(parts, inputs)])[0]

    if len(inputs) == 1:
        return complex_of(times(real), times(imag))
    return complex_of(times(real, real) - times(imag, imag), times(real, imag) + times(imag, real))


def _scaled(z: Tensor, factor: Tensor) -> Tensor:
    return complex_of(real(z) * factor, imag(z) * factor)


def _odd(function: Callable[[Tensor], Tensor], z: Tensor) -> Tensor:
    """An odd function, from its values in the right half plane."""
    sign = 1 - 2 * (real(z) < 0).astype(part_type(z.dtype))
    return _scaled(function(_scaled(z, sign)), sign)


@_RULES.on("Div")
def _divide(a: Tensor, b: Tensor) -> Tensor:
    scale = op.Max(abs(real(b)), abs(imag(b)))  # so that the squares neither overflow nor vanish
    re = real(b) / scale
    im = imag(b) / scale
    top = a * complex_of(re, -im)
    bottom = (re * re + im * im) * scale
    return complex_of(real(top) / bottom, imag(top) / bottom)


@_RULES.on("CumProd")
def _running_product(z: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    rows = cumulative.rows_along(z, axis)
    return cumulative.from_rows(cumulative.running(op.Mul, 1, rows, bool(exclusive), bool(reverse)), z)


@_RULES.on("ReduceProd")
def _reduced_product(z: Tensor, axes: Tensor | None = None, *, keepdims: int = 1, **flags: object) -> Tensor:
    """Sorting by result brings the factors of each together, whatever the axes."""
    kept = op.ReduceSum(real(z), axes, **flags).dims()
    order = stable_order(numbered(kept).expand(z.dims()).reshape(z.size()))
    count = kept.prod()
    rows = z.reshape(z.size())[order].reshape(count, z.size() / op.Max(count, 1)).transpose()
    products = cumulative.running(op.Mul, 1, op.Pad(rows, [1, 0, 0, 0], 1))[-1]  # an empty product is 1
    return products.reshape(op.ReduceSum(real(z), axes, keepdims=keepdims, **flags).dims())


@_RULES.on("Cast")
def _cast(x: Tensor, *, to: int) -> Tensor:
    dtype = ir.DataType(to).numpy()
    if dtype.kind == "c":
        return complex_of(real(x).astype(part_type(dtype)), imag(x).astype(part_type(dtype)))
    return ~x.eq(0) if dtype == np.bool_ else real(x).astype(dtype)


@_RULES.on("ConstantOfShape")
def _fill(shape: Tensor, *, value: Array) -> Tensor:
    dtype = value.real.dtype
    return complex_of(full(shape, value.real.item(), dtype), full(shape, value.imag.item(), dtype))


def _apart(tensors: Sequence[Tensor]) -> list[Tensor]:
    parts = []
    for x in tensors:
        parts += [real(x), imag(x)] if _is_complex(x.value) else [x]
    return parts


def _together(parts: Sequence[Tensor], like: Sequence[ir.Value]) -> list[Tensor]:
    rest = iter(parts)
    return [complex_of(next(rest), next(rest)) if _is_complex(value) else next(rest) for value in like]


@_RULES.on("If")
def _if(condition: Tensor, *, then_branch: ir.Graph, else_branch: ir.Graph) -> list[Tensor]:
    parts = cond(condition, lambda: _apart(replay(then_branch, [])), lambda: _apart(replay(else_branch, [])))
    return _together(parts, then_branch.outputs)


@_RULES.on("Loop")
def _loop(trips: Tensor | None, condition: Tensor | None, *state: Tensor, body: ir.Graph) -> list[Tensor]:
    def step(i: Tensor, *parts: Tensor) -> Iteration:
        go_on, *results = replay(body, [i, constant(True), *_together(parts, body.inputs[2:])])
        return go_on, _apart(results[: len(state)]), _apart(results[len(state) :])

    return _together(loop(step, _apart(state), trips=trips, condition=condition), body.outputs[1:])
