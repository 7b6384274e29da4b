"""Dimensions: an int, or a name that stands for one unknown size.

Equal names mean equal sizes; different names mean nothing. Names that start with "?" are ours and never reach a file.
Exporters reuse a name for different sizes, so where a file's inputs repeat one, each repeat gets a number: "n′2".
Products and broadcasts get a canonical name, so that the same size computed twice is seen to be the same.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

Dim = int | str
Shape = tuple[Dim, ...]

_numbers = itertools.count()
_LONGEST_NAME = 120
_REPEAT = "′"
_TIMES = "·"  # "?·batch·4" is the product of its parts
_BROADCAST = "¦"  # "?¦m¦n" is the size that its parts broadcast to
_MEANS_UNKNOWN = {"", "?", "None", "none", "-1"}  # exporters use these for sizes that have nothing in common


def fresh() -> str:
    return f"?{next(_numbers)}"


def is_generated(dim: Dim | None) -> bool:
    return isinstance(dim, str) and dim.startswith("?") and dim != "?"


def repeated(name: str, count: int) -> str:
    """A name of its own for the `count`-th dimension that a file calls `name`."""
    return name if count == 1 else f"{name}{_REPEAT}{count}"


def public(dim: Dim | None) -> Dim | None:
    """What users and files know a dimension as."""
    if not isinstance(dim, str):
        return dim
    return None if is_generated(dim) else dim.partition(_REPEAT)[0]


def named(dims: Iterable[Dim | None]) -> Shape:
    """Give every unknown dimension a name of its own."""
    return tuple([fresh() if dim is None or _says_nothing(dim) else dim for dim in dims])


def is_static(shape: Sequence[Dim | None] | None) -> bool:
    return shape is not None and all(isinstance(dim, int) for dim in shape)


def may_equal(a: Sequence[Dim | None], b: Sequence[Dim | None]) -> bool:
    """Whether one tensor could have both shapes."""
    return len(a) == len(b) and all(x == y or not is_static([x, y]) for x, y in zip(a, b))


def may_broadcast(a: Sequence[Dim | None], b: Sequence[Dim | None]) -> bool:
    return all(x == y or 1 in (x, y) or not is_static([x, y]) for x, y in zip(reversed(a), reversed(b)))


def static_size(shape: Shape | None) -> int | None:
    if shape is None:
        return None
    sizes = [dim for dim in shape if isinstance(dim, int)]
    return math.prod(sizes) if len(sizes) == len(shape) or 0 in sizes else None


def product(dims: Iterable[Dim]) -> Dim:
    return _compose(*_factors(dims))


def quotient(dividend: Iterable[Dim], divisor: Iterable[Dim]) -> Dim | None:
    """The product of `dividend` over that of `divisor`, if it is known to divide."""
    number, names = _factors(dividend)
    divisor_number, divisor_names = _factors(divisor)
    if divisor_number == 0 or number % divisor_number or not divisor_names <= names:
        return None
    return _compose(number // divisor_number, names - divisor_names)


def broadcast(*shapes: Shape) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    columns = itertools.zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    return tuple(_broadcast_dim(set(column) - {1}) for column in columns)[::-1]


def evaluate(dim: Dim, sizes: Mapping[str, int], guess: int) -> int:
    """The size of a dimension, given those of some names and a guess for any other."""
    number, names = _factors([dim])
    return number * math.prod(sizes.get(name, guess) for name in names.elements())


def either(a: Shape | None, b: Shape | None) -> Shape | None:
    """What is known of a tensor that has one shape or the other."""
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(x if x == y else fresh() for x, y in zip(a, b))


def both(a: Shape | None, b: Shape | None) -> Shape | None:
    """What is known of a tensor that has both shapes; sizes beat names, and then `a` wins."""
    if a is None:
        return b
    if b is None or len(a) != len(b):
        return a
    return tuple(y if isinstance(x, str) and isinstance(y, int) else x for x, y in zip(a, b))


def names_in(shape: Iterable[Dim | None]) -> set[str]:
    """The names that these dimensions are made of, through products and broadcasts."""
    names = [dim for dim in shape if isinstance(dim, str)]
    parts = {part for name in names for part in re.split(f"[{_TIMES}{_BROADCAST}]", name)}
    return {part for part in parts if part != "?" and not part.isdecimal()}


def show(shape: Sequence[Dim | None] | None) -> str:
    if shape is None:
        return "[...]"
    return "[" + ", ".join("?" if dim is None else str(dim) for dim in map(public, shape)) + "]"


def _says_nothing(dim: Dim) -> bool:
    """A name such as "2" promises no size, and within a product it would pass for one."""
    if isinstance(dim, str):
        return dim in _MEANS_UNKNOWN or dim.isdecimal()
    return dim < 0


def _factors(dims: Iterable[Dim]) -> tuple[int, Counter[str]]:
    """A product of dimensions, as one number and the power of each name."""
    number = 1
    names: Counter[str] = Counter()
    for dim in dims:
        for part in _split(dim, _TIMES):
            if isinstance(part, int) or part.isdecimal():
                number *= int(part)
            else:
                names[part] += 1
    return number, names


def _compose(number: int, names: Counter[str]) -> Dim:
    if number == 0 or not names:
        return number
    parts = sorted(names.elements())
    if number != 1:
        parts.append(str(number))
    return _join(parts, _TIMES)


def _broadcast_dim(dims: set[Dim]) -> Dim:
    sizes = [dim for dim in dims if isinstance(dim, int)]
    if sizes or not dims:
        return max(sizes, default=1)
    names = {str(part) for dim in dims for part in _split(dim, _BROADCAST)}
    return _join(sorted(names), _BROADCAST)


def _split(dim: Dim, operator: str) -> Sequence[Dim]:
    prefix = "?" + operator
    if isinstance(dim, str) and dim.startswith(prefix):
        return dim.removeprefix(prefix).split(operator)
    return [dim]


def _join(parts: list[str], operator: str) -> str:
    if len(parts) == 1:
        return parts[0]
    name = "?" + operator + operator.join(parts)
    is_ambiguous = any(operator in part for part in parts)  # such a part could not be split off again
    return fresh() if is_ambiguous or len(name) > _LONGEST_NAME else name
