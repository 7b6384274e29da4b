"""Turns float32 elementwise nodes of one shape, and sums over them, into a program for `kernels.fused`."""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from graphport.ir import Array, Shape, values
from graphport.ir.rewrite import attributes_of

_SUMS = ("ReduceSum", "ReduceMean")
_TYPES = (ir.DataType.FLOAT, ir.DataType.BOOL)


class Instruction(NamedTuple):
    operation: str
    operands: tuple[int, ...]  # their registers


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


def _binary(name: str) -> Callable[[_Term, _Term | float], _Term]:
    return lambda a, b: _Operation(name, a, b)


def _reflected(name: str) -> Callable[[_Term, _Term | float], _Term]:
    return lambda a, b: _Operation(name, b, a)


class _Term:
    """An expression. Equal ones are computed once."""

    __add__ = _binary("add")
    __sub__ = _binary("subtract")
    __mul__ = _binary("multiply")
    __truediv__ = _binary("divide")
    __lt__ = _binary("less")
    __le__ = _binary("less_equal")
    __radd__ = _reflected("add")
    __rsub__ = _reflected("subtract")
    __rmul__ = _reflected("multiply")
    __rtruediv__ = _reflected("divide")
    __gt__ = _reflected("less")
    __ge__ = _reflected("less_equal")


@dataclass(eq=False)
class _Input(_Term):
    index: int


@dataclass(eq=False)
class _Number(_Term):
    value: float


class _Operation(_Term):
    def __init__(self, name: str, *operands: _Term | float) -> None:
        self.name = name
        self.operands = [x if isinstance(x, _Term) else _Number(float(x)) for x in operands]


_where = functools.partial(_Operation, "select")
_equal = functools.partial(_Operation, "equal")
_maximum = functools.partial(_Operation, "maximum")
_minimum = functools.partial(_Operation, "minimum")
_abs = functools.partial(_Operation, "absolute")
_sqrt = functools.partial(_Operation, "sqrt")
_exp = functools.partial(_Operation, "exp")
_log = functools.partial(_Operation, "log")
_sigmoid = functools.partial(_Operation, "sigmoid")
_tanh = functools.partial(_Operation, "tanh")
_erf = functools.partial(_Operation, "erf")
_normal_cdf = functools.partial(_Operation, "normal_cdf")


def _add(a: _Term, b: _Term) -> _Term:
    """GELU's gradient spells the normal distribution as erf(x·√½)·½ + ½, which takes twice as long."""
    error_function = _scaled(a, 0.5) if _is_number(b, 0.5) else None
    if isinstance(error_function, _Operation) and error_function.name == "erf":
        x = _scaled(error_function.operands[0], math.sqrt(0.5))
        if x is not None:
            return _normal_cdf(x)
    return a + b


def _scaled(term: _Term, factor: float) -> _Term | None:
    """What was multiplied by this factor to give the term, if anything was."""
    if isinstance(term, _Operation) and term.name == "multiply" and _is_number(term.operands[1], factor):
        return term.operands[0]
    return None


def _is_number(term: _Term, value: float) -> bool:
    return isinstance(term, _Number) and math.isclose(term.value, value, rel_tol=1e-7)


def _clip(x: _Term, low: _Term | float | None = None, high: _Term | float | None = None) -> _Term:
    if low is not None:
        x = _maximum(x, low)
    if high is not None:
        x = _minimum(x, high)
    return x


def _gelu(x: _Term, approximate: str = "none") -> _Term:
    if approximate == "tanh":
        return x * _sigmoid(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))
    return x * _normal_cdf(x)


def _elu(x: _Term, alpha: float = 1.0) -> _Term:
    half = _tanh(x * 0.5)  # exp(x) - 1 would lose its digits near zero
    return _where(x < 0, half * (2 * alpha) / (1 - half), x)


def _softplus(x: _Term) -> _Term:
    u = _exp(_abs(x) * -1)
    return _maximum(x, 0) + _where(u < 0.01, u * (u * (u * (1 / 3) - 0.5) + 1), _log(u + 1))


def _power(x: _Term, y: _Term) -> _Term:
    if isinstance(y, _Number) and y.value in (1, 2, 3, 4):
        return functools.reduce(operator.mul, [x] * int(y.value))
    return _Operation("power", x, y)


_FORMULAS: dict[str, Callable[..., _Term]] = {
    "Abs": _abs,
    "Add": _add,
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
    "IsNaN": lambda x: 1 - _equal(x, x),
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
    is_known = node.op_type in _FORMULAS or (is_sum(node) and _axes(node))
    if node.domain or not is_known:
        return False
    tensors = [value for value in (*_operands(node), *node.outputs) if value is not None]
    return all(value.dtype in _TYPES and value.shape is not None for value in tensors)


def is_sum(node: ir.Node) -> bool:
    return node.op_type in _SUMS


def loop_shape(node: ir.Node) -> Shape | None:
    """What the node iterates over."""
    value = node.inputs[0] if is_sum(node) else node.outputs[0]
    return None if value is None else values.shape_of(value)


def translate(
    nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], fixed: Callable[[ir.Value], Array | None] = values.const
) -> tuple[Program, list[ir.Value]]:
    """The program that computes these outputs of these nodes, and the values that it must be fed.

    The scalars whose contents are `fixed` become its constants.
    """
    terms: dict[ir.Value, _Term] = {}
    inputs: list[ir.Value] = []

    def outside(value: ir.Value) -> _Term:
        number = fixed(value) if value.shape == () else None
        if number is not None:
            return _Number(float(number))
        inputs.append(value)
        return _Input(len(inputs) - 1)

    for node in nodes:
        for value in _operands(node):
            if value is not None and value not in terms:
                terms[value] = outside(value)
        operands = [None if value is None else terms[value] for value in _operands(node)]
        formula = _FORMULAS.get(node.op_type, _summand)
        terms[node.outputs[0]] = formula(*operands, **attributes_of(node))
    writer = _Writer(len(inputs), terms.values())
    results = [_result(value, terms[value], writer) for value in outputs]
    return writer.program(results), inputs


def _summand(x: _Term | None, **attributes: int) -> _Term:
    """What a sum adds up is its register. The summing is part of the `Result`."""
    assert x is not None
    return x


def _operands(node: ir.Node) -> Sequence[ir.Value | None]:
    """The node's inputs, without a sum's axes."""
    return node.inputs[:1] if is_sum(node) else node.inputs


def _axes(node: ir.Node) -> tuple[int, ...]:
    """Those of a sum; none if they are not known."""
    shape = loop_shape(node)
    if shape is None:
        return ()
    given = node.inputs[1] if len(node.inputs) > 1 else None
    if given is None:
        return () if node.attributes.get_int("noop_with_empty_axes") else tuple(range(len(shape)))
    axes = values.const(given)
    if axes is None:
        return ()
    return tuple(sorted({int(axis) % len(shape) for axis in axes}))


def _result(value: ir.Value, term: _Term, writer: _Writer) -> Result:
    node = value.producer()
    assert node is not None
    if not is_sum(node):
        return Result(writer.own_register(term), truth=value.dtype == ir.DataType.BOOL)
    keepdims = bool(node.attributes.get_int("keepdims", 1))
    return Result(writer.register(term), axes=_axes(node), keepdims=keepdims, mean=node.op_type == "ReduceMean")


class _Writer:
    """Numbers the terms. Constants count down from -1 until it is known how many there are."""

    def __init__(self, inputs: int, terms: Iterable[_Term]) -> None:
        self._inputs = inputs
        self._numbers: dict[str, int] = {}  # in hexadecimal, which tells the zeros apart and has one NaN
        self._code: dict[Instruction, int] = {}
        self._registers: dict[_Term, int] = {}
        self._owned: set[int] = set()
        for term in terms:  # in order, so that no recursion goes deeper than one node's formula
            self.register(term)

    def register(self, term: _Term) -> int:
        if term not in self._registers:
            self._registers[term] = self._find_or_add(term)
        return self._registers[term]

    def own_register(self, term: _Term) -> int:
        """One that an instruction writes, and that no other result has."""
        while self.register(term) < self._inputs or self.register(term) in self._owned:
            term = term * 1
        self._owned.add(self.register(term))
        return self.register(term)

    def program(self, results: list[Result]) -> Program:
        code = {}
        for instruction, register in self._code.items():
            operands = tuple(map(self._final, instruction.operands))
            code[self._final(register)] = Instruction(instruction.operation, operands)
        results = [replace(result, register=self._final(result.register)) for result in results]
        kept = {result.register for result in results}
        code = _needed(code, kept)
        _join_products(code, kept)
        return Program(list(map(float.fromhex, self._numbers)), code, results)

    def _find_or_add(self, term: _Term) -> int:
        if isinstance(term, _Input):
            return term.index
        if isinstance(term, _Number):
            return self._numbers.setdefault(term.value.hex(), -1 - len(self._numbers))
        assert isinstance(term, _Operation)
        instruction = Instruction(term.name, tuple(map(self.register, term.operands)))
        return self._code.setdefault(instruction, self._inputs + len(self._code))

    def _final(self, register: int) -> int:
        """The number once the constants have been put after the inputs."""
        if register < 0:
            return self._inputs - 1 - register
        if register < self._inputs:
            return register
        return register + len(self._numbers)


def _needed(code: dict[int, Instruction], kept: set[int]) -> dict[int, Instruction]:
    needed = set(kept)
    for register in reversed(code):
        if register in needed:
            needed.update(code[register].operands)
    return {register: instruction for register, instruction in code.items() if register in needed}


def _join_products(code: dict[int, Instruction], kept: set[int]) -> None:
    """A product that is only added to something takes no instruction of its own."""
    uses = Counter(kept)
    for instruction in code.values():
        uses.update(instruction.operands)
    additions = {register: step.operands for register, step in code.items() if step.operation == "add"}
    for register, (a, b) in additions.items():
        for product, addend in (a, b), (b, a):
            if uses[product] == 1 and product in code and code[product].operation == "multiply":
                code[register] = Instruction("multiply_add", (*code.pop(product).operands, addend))
                break
