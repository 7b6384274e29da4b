"""Letter case, and UTF-8 to and from code points."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.tensorflow.registry import tf_rule
from graphport.importer.tensorflow.rules.text import Bytes, characters, join_rows, literal, sequence_length
from graphport.ir import Tensor, concat, constant, op, where
from graphport.maths.axes import index, ranked
from graphport.maths.rows import Rows, distinct, positions

_LAST_WITH_CASE = 0x1FFFF
_LEAD_MARKS = [0, 0, 0xC0, 0xE0, 0xF0]  # by the length of the sequence


@tf_rule("StringLower", "StringUpper")
def change_case(x: Tensor, *, encoding: str, op_name: str) -> Tensor:
    flat = x.reshape(-1)
    is_lower = op_name == "StringLower"
    if not encoding:
        # The C locale changes only ASCII, and is the one that every system has. The op refuses an empty tensor.
        padded = concat([flat, literal("")[None]])
        action = "LOWER" if is_lower else "UPPER"
        changed = op.StringNormalizer(padded, case_change_action=action, is_case_sensitive=1, locale="C")
        return changed[:-1].reshape(x.dims())
    _require_utf8(encoding)
    letters, rows = characters(flat)
    changed = _translate(letters, str.lower if is_lower else str.upper)
    if is_lower:
        changed = where(letters.eq(literal("Σ")) & _ends_word(letters, rows), literal("ς"), changed)
    return join_rows(changed, rows).reshape(x.dims())


def _translate(letters: Tensor, change: Callable[[str], str]) -> Tensor:
    keys = [letter for letter in map(chr, range(_LAST_WITH_CASE + 1)) if change(letter) != letter]
    alphabet, places = distinct(concat([constant(keys, object), letters]))
    table = op.ScatterElements(alphabet, places[: len(keys)], constant(list(map(change, keys)), object))
    return table[places[len(keys) :]]


def _ends_word(letters: Tensor, rows: Rows) -> Tensor:
    """Whether a cased letter comes before each, and none after it. Accents and the like are passed over."""
    is_cased, is_ignored = (op.RegexFullMatch(letters, pattern=pattern) for pattern in _case_classes())
    counted = positions(~is_ignored)
    number = op.CumSum((~is_ignored).astype(np.int64), constant(0))
    owners = concat([constant([-1, -1]), where(is_cased, rows.ids, -1)[counted], constant([-1])])
    return owners[number].eq(rows.ids) & ~owners[number + 2].eq(rows.ids)


@functools.cache
def _case_classes() -> tuple[str, str]:
    """Unicode's cased and case-ignorable characters, as Python's own final sigma reveals them."""
    codes = [*range(_LAST_WITH_CASE + 1), *range(0xE0000, 0xE0200)]
    cased = [code for code in codes if f"{chr(code)}Σ".lower()[-1] == "ς"]
    passed = [code for code in codes if f"a{chr(code)}Σ".lower()[-1] == "ς"]
    return _character_class(cased), _character_class(sorted(set(passed) - set(cased)))


def _character_class(codes: list[int]) -> str:
    runs = ([code for _, code in run] for _, run in itertools.groupby(enumerate(codes), lambda item: item[1] - item[0]))
    return "[" + "".join(f"\\x{{{run[0]:x}}}-\\x{{{run[-1]:x}}}" for run in runs) + "]"


@tf_rule("UnicodeDecode", "UnicodeDecodeWithOffsets")
def decode(
    x: Tensor,
    *,
    input_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
    Tsplits: np.dtype[Any],
) -> tuple[Tensor, Tensor, Tensor]:
    _require_utf8(input_encoding)
    text = Bytes.of(x.reshape(-1))
    sequences, rows = text.characters()
    codes = text.codes
    each = sequences.rows
    leads = codes[each.starts]
    lengths = each.lengths[each.ids]
    bits = codes - where(each.columns.eq(0), constant(_LEAD_MARKS)[lengths], 0x80)
    points = each.sums(bits * constant(64 ** np.arange(4))[lengths - 1 - each.columns])
    is_broken = ~each.lengths.eq(sequence_length(leads)) | ((leads >= 0x80) & (leads < 0xC0))
    is_replaced = is_broken | (points < 0x20) if replace_control_characters else is_broken
    points = where(is_replaced, replacement_char, points).astype(np.int32)
    offsets = text.rows.columns[each.starts]
    if errors == "ignore":
        kept = positions(~is_replaced)
        rows = Rows(rows.sums(~is_replaced))
        points = points[kept]
        offsets = offsets[kept]
    return rows.splits.astype(Tsplits), points, offsets


@tf_rule("UnicodeEncode")
def encode(points: Tensor, splits: Tensor, *, errors: str, output_encoding: str, replacement_char: int) -> Tensor:
    _require_utf8(output_encoding)
    points = index(ranked(points, 1))
    is_invalid = (points < 0) | (points > 0x10FFFF) | (points / 0x800).eq(0xD800 // 0x800)
    points = where(is_invalid, replacement_char, points)
    sizes = (points[:, None] >= constant([0, 0x80, 0x800, 0x10000])).astype(np.int64).sum(1)
    each = Rows(where(is_invalid, 0, sizes) if errors == "ignore" else sizes)
    lengths = each.lengths[each.ids]
    bits = points[each.ids] / constant(64 ** np.arange(4))[lengths - 1 - each.columns]
    codes = where(each.columns.eq(0), bits + constant(_LEAD_MARKS)[lengths], bits % 64 + 0x80)
    return Bytes(codes, Rows(Rows.from_splits(splits).sums(each.lengths))).strings()


def _require_utf8(encoding: str) -> None:
    if encoding.upper().replace("-", "") != "UTF8":
        raise Unsupported(f"its encoding is {encoding!r}, and ONNX's strings are UTF-8")
