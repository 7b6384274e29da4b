"""Multiplies a tensor's arithmetic out, so that two spellings of one formula can be compared."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from graphport.ir import Tensor
from graphport.passes.patterns import is_about, made_by, op_of, scalar

Monomial = frozenset[tuple[Tensor, int]]  # factors with their powers
Polynomial = dict[Monomial, float]  # terms with their coefficients

ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Reciprocal", "Pow", "cube")

_DEEPEST = 8  # nodes
_MOST_TERMS = 4


def term(*factors: Tensor, over: Iterable[Tensor] = ()) -> Monomial:
    powers = Counter(factors)
    powers.subtract(over)
    return frozenset(powers.items())


def equals(found: Polynomial, expected: Polynomial) -> bool:
    return found.keys() == expected.keys() and all(is_about(found[each], expected[each]) for each in found)


def expanded(y: Tensor, atoms: Collection[Tensor], depth: int = _DEEPEST) -> Polynomial:
    """`y` as a polynomial in `atoms`, and in whatever else is not arithmetic."""
    itself = {term(y): 1.0}
    if y in atoms:
        return itself
    number = scalar(y)
    if number is not None:
        return {term(): number}
    if op_of(y) not in ARITHMETIC or depth == 0:
        return itself
    result = _of_operands(y, atoms, depth - 1)
    return itself if result is None or len(result) > _MOST_TERMS else result


def _of_operands(y: Tensor, atoms: Collection[Tensor], depth: int) -> Polynomial | None:
    op_type = op_of(y)
    operands = made_by(y, *ARITHMETIC)
    if op_type in ("Pow", "cube"):
        power = 3 if op_type == "cube" else scalar(operands[1])
        if power is None or power not in (2, 3):
            return None
        return functools.reduce(_product, [expanded(operands[0], atoms, depth)] * int(power))

    *others, last = [expanded(operand, atoms, depth) for operand in operands]
    if op_type == "Add":
        return _sum([*others, last])
    if op_type in ("Sub", "Neg"):
        return _sum([*others, {monomial: -coefficient for monomial, coefficient in last.items()}])
    factor = last if op_type == "Mul" else _reciprocal(last)
    return None if factor is None else functools.reduce(_product, [*others, factor])


def _sum(polynomials: Iterable[Polynomial]) -> Polynomial:
    total: Polynomial = defaultdict(float)
    for polynomial in polynomials:
        for monomial, coefficient in polynomial.items():
            total[monomial] += coefficient
    return total


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    total: Polynomial = defaultdict(float)
    for ours, our_coefficient in a.items():
        for theirs, their_coefficient in b.items():
            powers = Counter(dict(ours))
            powers.update(dict(theirs))  # x / x keeps its power of 0, as it is not always 1
            total[frozenset(powers.items())] += our_coefficient * their_coefficient
    return total


def _reciprocal(polynomial: Polynomial) -> Polynomial | None:
    """Only a single term has one."""
    (monomial, coefficient), *others = polynomial.items()
    if others or coefficient == 0:
        return None
    return {frozenset((x, -power) for x, power in monomial): 1 / coefficient}
