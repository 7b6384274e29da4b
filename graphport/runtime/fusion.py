"""Turns float32 elementwise nodes of one shape, and sums over them, into a program for `kernels.fused`."""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from graphport.ir import Shape, values
from graphport.ir.rewrite import attributes_of

_SUMS = ("ReduceSum", "ReduceMean")
_TYPES = (ir.DataType.FLOAT, ir.DataType.BOOL)

Instruction = tuple[Any, ...]  # an operation's name, then its operands' registers


@dataclass(frozen=True)
class Result:
    register: int
    truth: bool = False
    axes: tuple[int, ...] | None = None  # those to sum over
    keepdims: bool = True
    mean: bool = False


@dataclass(frozen=True)
class Program:
    """The first registers hold the inputs, and the next the constants. `code` computes the others, in its order."""

    constants: list[float]
    code: dict[int, Instruction]
    results: list[Result]


class _Term:
    """An expression: an operation on terms, an input or a number. Equal ones are computed once."""

    def __init__(self, name: str, *operands: Any) -> None:
        self.name = name
        self.operands: list[Any] = [
            x if isinstance(x, _Term) or name in ("input", "number") else _Term("number", x) for x in operands
        ]

    @staticmethod
    def _binary(name: str) -> tuple[Callable[..., _Term], Callable[..., _Term]]:
        return lambda a, b: _Term(name, a, b), lambda a, b: _Term(name, b, a)

    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("subtract")
    __mul__, __rmul__ = _binary("multiply")
    __truediv__, __rtruediv__ = _binary("divide")
    __lt__, __gt__ = _binary("less")
    __le__, __ge__ = _binary("less_equal")


_where, _equal, _maximum, _minimum, _abs, _sqrt, _exp, _log, _sigmoid, _tanh, _erf = (
    functools.partial(_Term, name)
    for name in ("select", "equal", "maximum", "minimum", "absolute", "sqrt", "exp", "log", "sigmoid", "tanh", "erf")
)


def _clip(x: _Term, low: Any = None, high: Any = None) -> _Term:
    x = x if low is None else _maximum(x, low)
    return x if high is None else _minimum(x, high)


def _gelu(x: _Term, approximate: str = "none") -> _Term:
    if approximate == "tanh":
        return x * _sigmoid(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))
    return x * (_erf(x * math.sqrt(0.5)) * 0.5 + 0.5)


def _elu(x: _Term, alpha: float = 1.0) -> _Term:
    half = _tanh(x * 0.5)  # exp(x) - 1 would lose its digits near zero
    return _where(x < 0, half * (2 * alpha) / (1 - half), x)


def _softplus(x: _Term) -> _Term:
    u = _exp(_abs(x) * -1)
    return _maximum(x, 0) + _where(u < 0.01, u * (u * (u * (1 / 3) - 0.5) + 1), _log(u + 1))


def _power(x: _Term, y: _Term) -> _Term:
    if y.name == "number" and y.operands[0] in (1, 2, 3, 4):
        return functools.reduce(operator.mul, [x] * int(y.operands[0]))
    return _Term("power", x, y)


_FORMULAS: dict[str, Callable[..., _Term]] = {
    "Abs": _abs,
    "Add": operator.add,
    "And": operator.mul,
    "Cast": lambda x, to, **_: x if to == ir.DataType.FLOAT else 1 - _equal(x, 0),
    "Clip": _clip,
    "Div": operator.truediv,
    "Elu": _elu,
    "Equal": _equal,
    "Erf": _erf,
    "Exp": _exp,
    "Gelu": _gelu,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: _clip(x * alpha + beta, 0, 1),
    "HardSwish": lambda x: x * _clip(x * (1 / 6) + 0.5, 0, 1),
    "LeakyRelu": lambda x, alpha=0.01: _where(x < 0, x * alpha, x),
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Log": _log,
    "Max": lambda *xs: functools.reduce(_maximum, xs),
    "Min": lambda *xs: functools.reduce(_minimum, xs),
    "Mish": lambda x: x * _tanh(_softplus(x)),
    "Mul": operator.mul,
    "Neg": lambda x: x * -1,
    "Not": lambda x: 1 - x,
    "Or": _maximum,
    "Pow": _power,
    "PRelu": lambda x, slope: _where(x < 0, x * slope, x),
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: _maximum(x, 0),
    "Selu": lambda x, alpha=1.67326319, gamma=1.05070102: _elu(x, alpha) * gamma,
    "Sigmoid": _sigmoid,
    "Softplus": _softplus,
    "Sqrt": _sqrt,
    "Sub": operator.sub,
    "Sum": lambda *xs: functools.reduce(operator.add, xs),
    "Tanh": _tanh,
    "Where": _where,
}


def is_fusable(node: ir.Node) -> bool:
    if node.domain or not (node.op_type in _FORMULAS or (is_sum(node) and _axes(node))):
        return False
    data = [*node.inputs[: 1 if is_sum(node) else None], *node.outputs]
    return all(value.dtype in _TYPES and value.shape is not None for value in data if value is not None)


def is_sum(node: ir.Node) -> bool:
    return node.op_type in _SUMS


def loop_shape(node: ir.Node) -> Shape | None:
    """What the node iterates over."""
    return values.shape_of(node.inputs[0] if is_sum(node) else node.outputs[0])  # type: ignore[arg-type]


def translate(nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> tuple[Program, list[ir.Value]]:
    """The program that computes these outputs of these nodes, and the values that it must be fed."""
    terms = dict[ir.Value, _Term]()
    inputs = list[ir.Value]()

    def term(value: ir.Value) -> _Term:
        if value not in terms:
            if value.shape == () and (number := values.const(value)) is not None:
                terms[value] = _Term("number", float(number))
            else:
                terms[value] = _Term("input", len(inputs))
                inputs.append(value)
        return terms[value]

    for node in nodes:
        operands: list[Any] = [value and term(value) for value in node.inputs[: 1 if is_sum(node) else None]]
        result = operands[0] if is_sum(node) else _FORMULAS[node.op_type](*operands, **attributes_of(node))
        terms[node.outputs[0]] = result
    writer = _Writer(len(inputs), terms.values())
    results = [_result(value, terms[value], writer) for value in outputs]
    return writer.program(results), inputs


def _axes(node: ir.Node) -> tuple[int, ...]:
    """Those of a sum; none if they are not known."""
    shape = loop_shape(node)
    given = node.inputs[1] if len(node.inputs) > 1 else None
    if shape is None or (given is None and node.attributes.get_int("noop_with_empty_axes")):
        return ()
    axes = range(len(shape)) if given is None else values.const(given)
    return () if axes is None else tuple(sorted({int(axis) % len(shape) for axis in axes}))


def _result(value: ir.Value, term: _Term, writer: _Writer) -> Result:
    node = value.producer()
    assert node is not None
    if not is_sum(node):
        return Result(writer.own_register(term), truth=value.dtype == ir.DataType.BOOL)
    keepdims = bool(node.attributes.get_int("keepdims", 1))
    return Result(writer.register(term), axes=_axes(node), keepdims=keepdims, mean=node.op_type == "ReduceMean")


class _Writer:
    """Numbers the terms. Constants count down from -1 until it is known how many there are."""

    def __init__(self, inputs: int, terms: Any) -> None:
        self._inputs = inputs
        self._numbers: dict[str, int] = {}
        self._code: dict[Instruction, int] = {}
        self._registers: dict[_Term, int] = {}
        self._owned: set[int] = set()
        for term in terms:  # in order, so that no recursion goes deeper than one node's formula
            self.register(term)

    def register(self, term: _Term) -> int:
        if term not in self._registers:
            if term.name == "input":
                found = term.operands[0]
            elif term.name == "number":
                found = self._numbers.setdefault(float(term.operands[0]).hex(), -1 - len(self._numbers))
            else:
                instruction = (term.name, *map(self.register, term.operands))
                found = self._code.setdefault(instruction, self._inputs + len(self._code))
            self._registers[term] = found
        return self._registers[term]

    def own_register(self, term: _Term) -> int:
        """One that an instruction writes, and that no other result has."""
        while self.register(term) < self._inputs or self.register(term) in self._owned:
            term = term * 1
        self._owned.add(self.register(term))
        return self.register(term)

    def program(self, results: list[Result]) -> Program:
        def final(register: int) -> int:
            return (
                self._inputs - 1 - register
                if register < 0
                else register + len(self._numbers) * (register >= self._inputs)
            )

        code = {final(register): (name, *map(final, operands)) for (name, *operands), register in self._code.items()}
        results = [Result(final(r.register), r.truth, r.axes, r.keepdims, r.mean) for r in results]
        _join_products(code, {result.register for result in results})
        return Program(list(map(float.fromhex, self._numbers)), code, results)


def _join_products(code: dict[int, Instruction], kept: set[int]) -> None:
    """A product that is only added to something takes no instruction of its own."""
    uses = Counter([*kept, *(operand for _, *operands in code.values() for operand in operands)])
    for register, (name, *operands) in list(code.items()):
        for product, other in (operands, operands[::-1]) if name == "add" else ():
            if uses[product] == 1 and code.get(product, [None])[0] == "multiply":
                code[register] = ("multiply_add", *code.pop(product)[1:], other)
                break
