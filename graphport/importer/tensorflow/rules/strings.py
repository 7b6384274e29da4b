"""Splitting, joining, cutting and matching strings; their case and encoding; and numbers as text."""

from collections.abc import Sequence

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.tensorflow.registry import Static, tf_rule
from graphport.ir import Tensor, op, where
from graphport.maths.axes import index, ranked
from graphport.maths.checks import checked, in_range
from graphport.maths.rows import Rows, positions
from graphport.maths.signs import is_never_negative
from graphport.maths.sparse import Sparse
from graphport.maths.text import binary, editing, numerals, regex, strings, tokens, unicode
from graphport.maths.text.spelling import Bytes, characters

_WIDEST = 1 << 10  # characters that a number may be padded to


@tf_rule("StringJoin")
def string_join(inputs: Sequence[Tensor], *, separator: str) -> Tensor:
    return strings.joined(*inputs, separator=separator)


@tf_rule("ReduceJoin")
def reduce_join(x: Tensor, axes: Static[list[int]], *, keep_dims: bool, separator: str) -> Tensor:
    return strings.join_axes(x, axes, separator, keep_dims)


@tf_rule("UnsortedSegmentJoin")
def segment_join(x: Tensor, ids: Tensor, count: Tensor, *, separator: str) -> Tensor:
    return strings.join_segments(x, in_range(ids, count, "segment ids"), count, separator)


@tf_rule("StringSplitV2")
def split_at_separator(x: Tensor, separator: Static[bytes], *, maxsplit: int) -> Sparse:
    most = None if maxsplit < 0 else maxsplit
    return Sparse.of_rows(*tokens.split_as_python(ranked(x, 1), separator, most))


@tf_rule("StringSplit")
def split_at_any(x: Tensor, delimiters: Static[bytes], *, skip_empty: bool) -> Sparse:
    return Sparse.of_rows(*tokens.split_at_any(ranked(x, 1), delimiters, keep_empty=not skip_empty))


@tf_rule("StringNGrams")
def ngrams(
    words: Tensor,
    splits: Tensor,
    *,
    separator: str,
    ngram_widths: Sequence[int],
    left_pad: str,
    right_pad: str,
    pad_width: int,
    preserve_short_sequences: bool,
) -> tuple[Tensor, Tensor]:
    padding = tokens.Padding(left_pad, right_pad, None if pad_width < 0 else pad_width)
    sentences = Rows.from_splits(splits)
    grams, rows = tokens.ngrams(ranked(words, 1), sentences, ngram_widths, separator, padding, preserve_short_sequences)
    return grams, rows.splits.astype(splits.dtype)


@tf_rule("StringLength")
def string_length(x: Tensor, *, unit: str) -> Tensor:
    measure = editing.byte_lengths if unit == "BYTE" else editing.character_lengths
    return measure(x).astype(np.int32)


@tf_rule("Substr")
def substring(x: Tensor, start: Tensor, size: Tensor, *, unit: str) -> Tensor:
    is_prefix = start.known_shape == size.known_shape == () and start.const == 0 and is_never_negative(size)
    if unit == "BYTE" and is_prefix:  # as tf.image.decode_image once told formats apart
        return binary.first_bytes(x, size)
    x = x.expand(start.dims())
    start = index(start).expand(x.dims()).reshape(-1)
    size = index(size).expand(x.dims()).reshape(-1)
    if unit == "BYTE":
        text = Bytes.of(x.reshape(-1))
        units = text.singles()
        rows = text.rows
    else:
        units, rows = characters(x.reshape(-1))
        size = op.Max(size, 0)  # only a negative count of bytes takes all the rest
    start = checked(start, abs(start) <= rows.lengths, "a substring must start inside its string")
    return editing.substrings(units, rows, start, size).reshape(x.dims())


@tf_rule("StringStrip")
def strip(x: Tensor) -> Tensor:
    return editing.strip(x)


# Regular expressions


@tf_rule("StaticRegexFullMatch")
def static_full_match(x: Tensor, *, pattern: str) -> Tensor:
    return regex.full_match(x, pattern)


@tf_rule("RegexFullMatch")
def full_match(x: Tensor, pattern: Static[str]) -> Tensor:
    return regex.full_match(x, pattern)


@tf_rule("StaticRegexReplace")
def static_replace(x: Tensor, *, pattern: str, rewrite: str, replace_global: bool) -> Tensor:
    return regex.replace(x, pattern, rewrite, replace_global)


@tf_rule("RegexReplace")
def replace(x: Tensor, pattern: Static[str], rewrite: Static[str], *, replace_global: bool) -> Tensor:
    return regex.replace(x, pattern, rewrite, replace_global)


# Unicode


@tf_rule("StringLower", "StringUpper")
def change_case(x: Tensor, *, encoding: str, op_name: str) -> Tensor:
    case: unicode.Case = "lower" if op_name == "StringLower" else "upper"
    if not encoding:
        return unicode.change_ascii_case(x, case)
    _require_utf8(encoding)
    return unicode.change_case(x, case)


@tf_rule("UnicodeDecode", "UnicodeDecodeWithOffsets")
def decode(
    x: Tensor,
    *,
    input_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
    Tsplits: np.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    _require_utf8(input_encoding)
    points, is_bad, offsets, rows = unicode.decode_utf8(x.reshape(-1))
    if errors == "strict":
        points = checked(points, ~is_bad, "the strings must be valid UTF-8")
    if replace_control_characters:
        is_bad |= points < 0x20
    points = where(is_bad, replacement_char, points).astype(np.int32)
    if errors == "ignore":
        kept = positions(~is_bad)
        rows = Rows(rows.sums(~is_bad))
        points = points[kept]
        offsets = offsets[kept]
    return rows.splits.astype(Tsplits), points, offsets


@tf_rule("UnicodeEncode")
def encode(points: Tensor, splits: Tensor, *, errors: str, output_encoding: str, replacement_char: int) -> Tensor:
    _require_utf8(output_encoding)
    points = ranked(points, 1)
    rows = Rows.from_splits(splits)
    is_valid = unicode.is_code_point(points)
    if errors == "strict":
        points = checked(points, is_valid, "the code points must be valid")
    if errors == "ignore":
        return unicode.encode_utf8(points[positions(is_valid)], Rows(rows.sums(is_valid)))
    return unicode.encode_utf8(where(is_valid, points, replacement_char), rows)


def _require_utf8(encoding: str) -> None:
    if encoding.upper().replace("-", "") != "UTF8":
        raise Unsupported(f"its encoding is {encoding!r}, and ONNX's strings are UTF-8")


# Numbers


@tf_rule("StringToNumber")
def to_number(x: Tensor, *, out_type: np.dtype) -> Tensor:
    return numerals.from_text(x, out_type)


@tf_rule("AsString")
def as_string(x: Tensor, *, precision: int, scientific: bool, shortest: bool, width: int, fill: str) -> Tensor:
    if fill not in ("", " ", "+", "-", "0", "#") or max(width, precision) > _WIDEST:
        raise InvalidModel(f"it cannot write with the fill {fill!r}, width {width} and precision {precision}")
    notation: numerals.Notation = "f"
    if shortest:
        notation = "g"
    elif scientific:
        notation = "e"
    decimals = 6 if precision < 0 else precision
    return numerals.to_text(x, numerals.Format(fill, max(width, 0), decimals, notation))
