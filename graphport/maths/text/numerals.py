"""Numbers to and from strings."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from graphport.errors import Unsupported
from graphport.ir import Array, Iteration, Tensor, concat, constant, full, loop, native_op, op, opaque, where
from graphport.ir.values import is_float
from graphport.maths.checks import checked
from graphport.maths.elementary import has_sign_bit
from graphport.maths.text.editing import byte_lengths
from graphport.maths.text.strings import join_columns, joined, literal

Notation = Literal["f", "e", "g"]

_FLOAT = r"(?i)[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|0x[0-9a-f]*\.?[0-9a-f]+\.?(?:p[+-]?\d+)?|inf|infinity|nan)"

_MOST_DECIMALS = 12  # a float32 times 10 to this power is still exact in float64
# Room for the largest such product
_DIGITS = 51
_LIMBS = 11
_LIMB = 1 << 16


@dataclass(frozen=True)
class Format:
    """The parts of a conversion in C's printf."""

    flag: str = ""  # one of " +-0#"
    width: int = 0
    decimals: int = 6
    notation: Notation = "f"


def from_text(x: Tensor, dtype: np.dtype) -> Tensor:
    """The run fails unless each string is all one number that the type can hold. Spaces around it do no harm."""
    pattern = {"f": _FLOAT, "i": r"[+-]?\d+", "u": r"\+?\d+"}[dtype.kind]
    # Cast would read as far as it could, and drop the rest.
    is_number = op.RegexFullMatch(x, pattern=rf"[[:space:]]*(?:{pattern})[[:space:]]*")
    x = checked(x, is_number, f"each string must spell a number of the type {dtype}")
    if dtype.kind == "f" or dtype.itemsize == 8:
        return x.astype(dtype)
    wide = x.astype(np.int64)
    fits = (wide >= np.iinfo(dtype).min) & (wide <= np.iinfo(dtype).max)
    return checked(wide, fits, f"each number must fit the type {dtype}").astype(dtype)


def to_text(x: Tensor, format: Format = Format()) -> Tensor:
    if x.dtype == np.bool_:
        return where(x, literal("true"), literal("false"))
    if x.dtype == object:
        return _padded(x, format)
    if x.dtype.kind in "iu":
        return _integer_text(x, format)
    if not is_float(x.dtype):
        raise Unsupported(f"it writes {x.dtype} numbers")
    if x.dtype == np.float64 or format.notation != "f" or format.flag == "#" or format.decimals > _MOST_DECIMALS:
        template = f"%{format.flag}{format.width or ''}.{format.decimals}{format.notation}"
        return format_floats(x.astype(np.float64), template=template)
    return _float_text(x.astype(np.float64), format)


def _format(x: Array, *, template: str) -> Array:
    return np.array([(template % number).encode() for number in x.flat], object).reshape(x.shape)


@native_op(_format)
def format_floats(x: Tensor, *, template: str) -> Tensor:
    """Each number as C's printf writes it with `template`, such as "%8.3f"."""
    return opaque(object, x.known_shape)


def _integer_text(x: Tensor, format: Format) -> Tensor:
    if not format.width and not format.flag:
        return x.astype(object)
    # The lowest integer has no absolute value, so the sign is cut off the text.
    pieces, _ = op.StringSplit(joined("-", x.astype(object)), delimiter="-")
    pieces = concat([pieces, full([x.dims(), 3], b"", object)], -1)
    return _signed(x < 0, joined(pieces[..., 1], pieces[..., 2]), format, has_sign=x.dtype.kind == "i")


def _float_text(x: Tensor, format: Format) -> Tensor:
    is_finite = abs(x) < np.inf
    digits = _fixed_point(where(is_finite, abs(x), 0).reshape(-1), format.decimals).reshape(x.dims())
    word = where(op.IsNaN(x), literal("nan"), literal("inf"))
    text = _signed(has_sign_bit(x), where(is_finite, digits, word), format)
    if format.flag == "0":  # words are padded with spaces even so
        return where(is_finite, text, _signed(has_sign_bit(x), word, Format(width=format.width)))
    return text


def _signed(is_negative: Tensor, digits: Tensor, format: Format, has_sign: bool = True) -> Tensor:
    plus = format.flag if has_sign and format.flag in (" ", "+") else ""
    sign = where(is_negative, literal("-"), literal(plus))
    text = joined(sign, digits)
    if format.flag == "0" and format.width:
        return joined(sign, _filling(text, format.width, b"0"), digits)
    return _padded(text, format)


def _fixed_point(x: Tensor, decimals: int) -> Tensor:
    """Exact digits, however large the number: its binary limbs are added up in decimal."""
    scaled = op.Round(x * 10.0**decimals)
    limbs = op.Floor(scaled[:, None] / float(_LIMB) ** np.arange(_LIMBS))
    limbs -= op.Floor(limbs / _LIMB) * _LIMB
    limbs.value.meta["needs_float64"] = True  # narrowing would give wrong digits, not merely fewer
    powers = [list(map(int, str(_LIMB**k).zfill(_DIGITS))) for k in range(_LIMBS)]

    def carry(_: Tensor, sums: Tensor) -> Iteration:
        sums = sums % 10 + op.Pad(sums[:, 1:] / 10, [0, 0, 0, 1]).reshape(sums.dims())
        return (sums / 10).sum() > 0, [sums], []

    (digits,) = loop(carry, [(limbs @ constant(powers, np.float64)).astype(np.int64)])
    units = _DIGITS - 1 - decimals
    is_shown = (op.CumSum(digits, 1) > 0) | (np.arange(_DIGITS) >= units)
    points = [""] * _DIGITS
    if decimals > 0:
        points[units] = "."
    shown = where(is_shown, digits.astype(object), literal(""))
    return join_columns(joined(shown, constant(points, object)))


def _padded(text: Tensor, format: Format) -> Tensor:
    if not format.width:
        return text
    spaces = _filling(text, format.width, b" ")
    return joined(text, spaces) if format.flag == "-" else joined(spaces, text)


def _filling(text: Tensor, width: int, character: bytes) -> Tensor:
    runs = constant([character * count for count in range(width + 1)], object)
    return runs[op.Max(width - byte_lengths(text), 0)]
