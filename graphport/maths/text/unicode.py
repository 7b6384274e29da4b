"""Letter case, and UTF-8 to and from code points."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from graphport.ir import Tensor, concat, constant, op, where
from graphport.maths.axes import index
from graphport.maths.rows import Rows, distinct, positions
from graphport.maths.text.spelling import Bytes, characters, sequence_length
from graphport.maths.text.strings import join_rows, literal

Case = Literal["lower", "upper"]

_LAST_WITH_CASE = 0x1FFFF
_LEAD_MARKS = [0, 0, 0xC0, 0xE0, 0xF0]  # by the length of the sequence
_PLACE_VALUES = 64 ** np.arange(4)  # of a sequence's bytes, from its last


def change_ascii_case(x: Tensor, case: Case) -> Tensor:
    """Only A to Z change."""
    # The C locale is the one that every system has. The op refuses an empty tensor.
    padded = concat([x.reshape(-1), literal("")[None]])
    changed = op.StringNormalizer(padded, case_change_action=case.upper(), is_case_sensitive=1, locale="C")
    return changed[:-1].reshape(x.dims())


def change_case(x: Tensor, case: Case) -> Tensor:
    """By Unicode's full mappings."""
    letters, rows = characters(x.reshape(-1))
    changed = _translate(letters, str.lower if case == "lower" else str.upper)
    if case == "lower":
        is_final_sigma = letters.eq(literal("Σ")) & _ends_word(letters, rows)
        changed = where(is_final_sigma, literal("ς"), changed)
    return join_rows(changed, rows).reshape(x.dims())


def _translate(letters: Tensor, change: Callable[[str], str]) -> Tensor:
    keys = [letter for letter in map(chr, range(_LAST_WITH_CASE + 1)) if change(letter) != letter]
    alphabet, places = distinct(concat([constant(keys, object), letters]))
    table = op.ScatterElements(alphabet, places[: len(keys)], constant(list(map(change, keys)), object))
    return table[places[len(keys) :]]


def _ends_word(letters: Tensor, rows: Rows) -> Tensor:
    """Whether a cased letter comes before each, and none after it. Accents and the like are passed over."""
    cased, ignorable = _case_classes()
    is_cased = op.RegexFullMatch(letters, pattern=cased)
    is_ignored = op.RegexFullMatch(letters, pattern=ignorable)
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
    ranges = []
    for _, numbered in itertools.groupby(enumerate(codes), lambda item: item[1] - item[0]):
        run = [code for _, code in numbered]
        ranges.append(f"\\x{{{run[0]:x}}}-\\x{{{run[-1]:x}}}")
    return f"[{''.join(ranges)}]"


class Decoded(NamedTuple):
    points: Tensor  # int64 code points, which mean nothing where `is_broken`
    is_broken: Tensor
    offsets: Tensor  # where in its string each begins, in bytes
    rows: Rows


def decode_utf8(strings: Tensor) -> Decoded:
    text = Bytes.of(strings)
    sequences, rows = text.characters()
    each = sequences.rows
    leads = text.codes[each.starts]
    lengths = each.lengths[each.ids]
    marks = where(each.columns.eq(0), constant(_LEAD_MARKS)[lengths], 0x80)
    points = each.sums((text.codes - marks) * constant(_PLACE_VALUES)[lengths - 1 - each.columns])
    is_cut_short = ~each.lengths.eq(sequence_length(leads))
    is_stray = (leads >= 0x80) & (leads < 0xC0)
    return Decoded(points, is_cut_short | is_stray, text.rows.columns[each.starts], rows)


def is_code_point(points: Tensor) -> Tensor:
    """Whether UTF-8 can hold each number."""
    is_surrogate = (points >= 0xD800) & (points < 0xE000)
    return (points >= 0) & (points <= 0x10FFFF) & ~is_surrogate


def encode_utf8(points: Tensor, rows: Rows) -> Tensor:
    """One string for each row of valid code points."""
    points = index(points)
    each = Rows((points[:, None] >= constant([0, 0x80, 0x800, 0x10000])).astype(np.int64).sum(1))
    lengths = each.lengths[each.ids]
    bits = points[each.ids] / constant(_PLACE_VALUES)[lengths - 1 - each.columns]
    codes = where(each.columns.eq(0), bits + constant(_LEAD_MARKS)[lengths], bits % 64 + 0x80)
    return Bytes(codes, Rows(rows.sums(each.lengths))).strings()
