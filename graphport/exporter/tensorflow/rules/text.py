"""Ops on strings."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from graphport.exporter.tensorflow.ops import tf
from graphport.exporter.tensorflow.registry import composite
from graphport.exporter.tensorflow.rules.indexing import scatter_rows
from graphport.ir import Tensor, constant, full, op, values
from graphport.ir.own import DOMAIN

_CASES = {"LOWER": tf.StringLower, "UPPER": tf.StringUpper}


@composite("RegexFullMatch")
def regex_full_match(x: Tensor, *, pattern: str) -> Tensor:
    return tf.StaticRegexFullMatch(x, pattern=pattern)


@composite(f"{DOMAIN}.format_floats")
def format_floats(x: Tensor, *, template: str) -> Tensor | None:
    parts = re.fullmatch(r"%([ +\-0#]?)(\d*)(?:\.(\d+))?([efg])", template)
    if parts is None:
        return None
    fill, width, precision, kind = parts.groups()
    sizes = {"width": int(width or -1), "precision": int(precision or -1)}
    return tf.AsString(x, fill=fill, scientific=kind == "e", shortest=kind == "g", **sizes)


@composite("StringSplit")
def string_split(x: Tensor, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Tensor, Tensor]:
    flat = x.reshape(-1)
    places, pieces, _ = tf.StringSplitV2(flat, delimiter, maxsplit=maxsplit)
    rows = places.assume([None, 2])[:, 0]
    counts = scatter_rows(full(flat.dims(), 0, np.int64), rows, (~flat[rows].eq(b"")).astype(np.int64), "add")
    width = op.Max(counts.max(), 0)  # an empty string has no pieces, but TensorFlow may give it one
    table = tf.TensorScatterUpdate(full([flat.size(), width + 1], b"", values.STRING), places, pieces)
    return table.assume([None, None])[:, :width].reshape(x.dims(), width), counts.reshape(x.dims())


@composite("StringNormalizer")
def string_normalizer(
    x: Tensor, *, case_change_action: str = "NONE", is_case_sensitive: int = 0, stopwords: Sequence[str] = ()
) -> Tensor:
    if stopwords:
        words = x.reshape(-1)
        stops = constant(stopwords, object)
        compared = [y if is_case_sensitive else _cased(y, "LOWER") for y in (words, stops)]
        words = op.Compress(words, ~compared[0].unsqueeze(1).eq(compared[1]).max(1), axis=0)
        words = op.Concat(words, full(words.size().eq(0), b"", values.STRING), axis=0)  # never nothing
        x = words.unsqueeze(0) if x.rank == 2 else words
    return x if case_change_action == "NONE" else _cased(x, case_change_action)


def _cased(x: Tensor, case: str) -> Tensor:
    return _CASES[case](x, encoding="utf-8").assume(x.known_shape)
