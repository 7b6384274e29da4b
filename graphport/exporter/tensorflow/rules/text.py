"""Ops on strings."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from graphport.errors import Unsupported
from graphport.exporter.tensorflow.ops import emit, tf
from graphport.exporter.tensorflow.registry import early_rule
from graphport.ir import Tensor, constant, full, op, values
from graphport.ir.own import DOMAIN
from graphport.passes.decompose.indexing import scatter_rows

_CASES = {"LOWER": "StringLower", "UPPER": "StringUpper"}
_ASCII_LOCALES = ("C", "POSIX")
_TAILORED_LANGUAGES = ("az", "lt", "tr")  # which have their own cases of the letter i


@early_rule("RegexFullMatch")
def regex_full_match(x: Tensor, *, pattern: str) -> Tensor:
    return tf.StaticRegexFullMatch(x, pattern=pattern)


@early_rule(f"{DOMAIN}.format_floats")
def format_floats(x: Tensor, *, template: str) -> Tensor | None:
    parts = re.fullmatch(r"%([ +\-0#]?)(\d*)(?:\.(\d+))?([efg])", template)
    if parts is None:
        return None
    fill, width, precision, kind = parts.groups()
    sizes = {"width": int(width or -1), "precision": int(precision or -1)}
    return tf.AsString(x, fill=fill, scientific=kind == "e", shortest=kind == "g", **sizes)


@early_rule("StringSplit")
def string_split(x: Tensor, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Tensor, Tensor]:
    flat = x.reshape(-1)
    places, pieces, _ = tf.StringSplitV2(flat, delimiter, maxsplit=maxsplit)
    rows = places.assume([None, 2])[:, 0]
    is_piece = ~flat[rows].eq(b"")  # an empty string has no pieces, but TensorFlow may give it one
    counts = scatter_rows(full(flat.dims(), 0, np.int64), rows, is_piece.astype(np.int64), "add")
    width = op.Max(counts.max(), 0)
    table = tf.TensorScatterUpdate(full([flat.size(), width + 1], b"", values.STRING), places, pieces)
    return table.assume([None, None])[:, :width].reshape(x.dims(), width), counts.reshape(x.dims())


@early_rule("StringNormalizer")
def string_normalizer(
    x: Tensor,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    stopwords: Sequence[str] = (),
    locale: str = "",
) -> Tensor:
    if stopwords:
        words = x.reshape(-1)
        compared = words
        stops = constant(stopwords, object)
        if not is_case_sensitive:
            compared = _cased(words, "LOWER", locale)
            stops = _cased(stops, "LOWER", locale)
        is_stopword = compared.unsqueeze(1).eq(stops).max(1)
        words = op.Compress(words, ~is_stopword, axis=0)
        words = op.Concat(words, full(words.size().eq(0), b"", values.STRING), axis=0)  # never nothing
        x = words.unsqueeze(0) if x.rank == 2 else words
    return x if case_change_action == "NONE" else _cased(x, case_change_action, locale)


def _cased(x: Tensor, case: str, locale: str) -> Tensor:
    if re.split("[_.-]", locale)[0] in _TAILORED_LANGUAGES:
        raise Unsupported(f"TensorFlow does not change case as the locale {locale!r} does")
    encoding = "" if locale in _ASCII_LOCALES else "utf-8"
    return emit(_CASES[case], x, encoding=encoding).assume(x.known_shape)
