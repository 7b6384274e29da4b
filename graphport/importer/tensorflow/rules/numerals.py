"""Numbers to and from strings."""

from typing import Any

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.tensorflow.registry import tf_rule
from graphport.importer.tensorflow.rules.strings import string_length
from graphport.importer.tensorflow.rules.text import join_columns, joined, literal
from graphport.ir import Tensor, concat, constant, full, loop, op, where
from graphport.ir.values import is_float
from graphport.maths.elementary import has_sign_bit
from graphport.schemas.formatting import format_floats

_WIDEST = 1 << 10  # characters that a number may be padded to
_MOST_DECIMALS = 12  # a float32 times 10 to this power is still exact in float64
# Room for the largest such product
_DIGITS = 51
_LIMBS = 11
_LIMB = 1 << 16


@tf_rule("StringToNumber")
def to_number(x: Tensor, *, out_type: np.dtype[Any]) -> Tensor:
    return x.astype(out_type)


@tf_rule("AsString")
def as_string(x: Tensor, *, precision: int, scientific: bool, shortest: bool, width: int, fill: str) -> Tensor:
    if fill not in ("", " ", "+", "-", "0", "#") or max(width, precision) > _WIDEST:
        raise InvalidModel(f"it cannot write with the fill {fill!r}, width {width} and precision {precision}")
    if x.dtype == np.bool_:
        return where(x, literal("true"), literal("false"))
    if x.dtype == object:
        return _padded(x, width, fill)
    decimals = 6 if precision < 0 else precision
    is_finite = constant(True)
    if x.dtype.kind in "iu":
        if width <= 0 and not fill:
            return x.astype(object)
        pieces = op.StringSplit(joined("-", x.astype(object)), delimiter="-")[0]
        is_negative = x < 0
        pieces = concat([pieces, full([x.dims(), 3], b"", object)], -1)
        digits = joined(pieces[..., 1], pieces[..., 2])
    elif not is_float(x.dtype):
        raise Unsupported(f"it writes {x.dtype} numbers")
    elif x.dtype == np.float64 or scientific or shortest or fill == "#" or decimals > _MOST_DECIMALS:
        kind = "g" if shortest else "e" if scientific else "f"
        return format_floats(x.astype(np.float64), template=f"%{fill}{width if width > 0 else ''}.{decimals}{kind}")
    else:
        x = x.astype(np.float64)
        is_negative = has_sign_bit(x)
        is_finite = abs(x) < np.inf
        digits = _fixed_point(where(is_finite, abs(x), 0).reshape(-1), decimals).reshape(x.dims())
        digits = where(is_finite, digits, where(op.IsNaN(x), literal("nan"), literal("inf")))
    sign = where(is_negative, literal("-"), literal(fill if fill in " +" and x.dtype.kind != "u" else ""))
    text = joined(sign, digits)
    if fill == "0" and width > 0:
        return where(is_finite, joined(sign, _filling(text, width, b"0"), digits), _padded(text, width, ""))
    return _padded(text, width, fill)


def _fixed_point(x: Tensor, decimals: int) -> Tensor:
    """Exact digits, however large the number: its binary limbs are added up in decimal."""
    limbs = op.Floor(op.Round(x * 10.0**decimals)[:, None] / float(_LIMB) ** np.arange(_LIMBS))
    limbs -= op.Floor(limbs / _LIMB) * _LIMB
    limbs.value.meta["needs_float64"] = True  # narrowing would give wrong digits, not merely fewer
    powers = [list(map(int, str(_LIMB**k).zfill(_DIGITS))) for k in range(_LIMBS)]

    def carry(_: Tensor, sums: Tensor) -> Any:
        sums = sums % 10 + op.Pad(sums[:, 1:] / 10, [0, 0, 0, 1]).reshape(sums.dims())
        return (sums / 10).sum() > 0, [sums], []

    (digits,) = loop(carry, [(limbs @ constant(powers, np.float64)).astype(np.int64)])
    units = _DIGITS - 1 - decimals
    is_shown = (op.CumSum(digits, 1) > 0) | (np.arange(_DIGITS) >= units)
    points = constant(["." * (k == units and decimals > 0) for k in range(_DIGITS)], object)
    return join_columns(joined(where(is_shown, digits.astype(object), literal("")), points))


def _padded(text: Tensor, width: int, fill: str) -> Tensor:
    if width <= 0:
        return text
    return joined(text, _filling(text, width, b" ")) if fill == "-" else joined(_filling(text, width, b" "), text)


def _filling(text: Tensor, width: int, character: bytes) -> Tensor:
    runs = constant([character * count for count in range(width + 1)], object)
    return runs[op.Max(width - string_length(text, unit="BYTE"), 0)]
