"""onnxruntime's Tokenizer, with which scikit-learn's text vectorizers start. Both runtimes use RE2."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from graphport.errors import Unsupported
from graphport.exporter.tensorflow.ops import tf
from graphport.exporter.tensorflow.registry import early_rule
from graphport.ir import Tensor, arange, concat, constant, full, op, stack, values
from graphport.maths.checks import checked
from graphport.passes.decompose.indexing import scatter_rows

_CUT = "\uffff"  # marks where to split; Unicode reserves it for such private use
_START = b"\x02"
_END = b"\x03"


@early_rule("com.microsoft.Tokenizer")
def tokenizer(
    x: Tensor, *, mark: int, mincharnum: int, pad_value: str, separators: Sequence[str] = (), tokenexp: str = ""
) -> Tensor:
    """The tokens of each string along a new last axis, which is padded to the longest."""
    texts = x.reshape(-1)
    holds_cut = tf.StaticRegexFullMatch(texts, pattern=f"(?s).*{_CUT}.*").assume(texts.shape)
    texts = checked(texts, ~holds_cut, "a text holds U+FFFF")
    if list(separators) == [""]:
        tokenexp = "(?s)."
    if tokenexp:
        texts = _replaced(texts, tokenexp, f"{_CUT}\\0{_CUT}")
    else:
        for separator in separators:
            texts = _replaced(texts, separator, _CUT)

    places, pieces, _ = tf.StringSplitV2(texts, _CUT)
    places = places.assume([None, 2])
    pieces = pieces.assume([None])
    is_token = tf.StringLength(pieces, unit="UTF8_CHAR").assume([None]) >= max(mincharnum, 1)
    if tokenexp:
        is_token = is_token & (places[:, 1] % 2).eq(1)  # the others lie between matches
    rows = op.Compress(places[:, 0], is_token, axis=0)
    tokens = op.Compress(pieces, is_token, axis=0)
    table = _padded(rows, tokens, texts.size(), bool(mark), pad_value)
    return table.reshape(x.dims(), table.dim(1))


def _replaced(texts: Tensor, pattern: str, replacement: str) -> Tensor:
    # onnxruntime takes the longest match and TensorFlow the first, which differ only for choices and lazy repeats.
    plain = re.sub(r"\\.|\[\^?\]?(?:\\.|[^\]])*\]", "x", pattern)
    if re.search(r"\||[*+?}]\?", plain):
        raise Unsupported(f"TensorFlow takes the first match of {pattern!r}, where onnxruntime takes the longest")
    return tf.StaticRegexReplace(texts, pattern=pattern, rewrite=replacement).assume(texts.shape)


def _padded(rows: Tensor, tokens: Tensor, count: Tensor, is_marked: bool, filler: str) -> Tensor:
    """A table of `count` rows, from tokens that are in the order of their rows."""
    lengths = scatter_rows(full(count, 0, np.int64), rows, full(rows.dims(), 1, np.int64), "add")
    starts = op.CumSum(lengths, 0, exclusive=1)
    columns = arange(rows.size()) - starts[rows]
    if is_marked:
        every_row = arange(count)
        rows = concat([rows, every_row, every_row])
        columns = concat([columns + 1, 0 * lengths, lengths + 1])
        tokens = concat([tokens, *(full(count, sign, values.STRING) for sign in (_START, _END))])
    width = concat([columns + 1, constant([0])]).max()
    empty = full([count, width], filler.encode(), values.STRING)
    return tf.TensorScatterUpdate(empty, stack([rows, columns], 1), tokens).assume([None, None])
