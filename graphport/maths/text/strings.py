"""Putting strings together, and taking them apart at delimiters."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from graphport.ir import Iteration, Tensor, arange, concat, constant, full, loop, op, vector, where
from graphport.maths.axes import from_front, index
from graphport.maths.rows import Rows, positions, stable_order

Text = str | bytes  # in a str, surrogate escapes stand for bytes that are not UTF-8


def encoded(text: Text) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="surrogateescape")


def literal(text: Text) -> Tensor:
    return constant(encoded(text), object)


def is_empty(x: Tensor) -> Tensor:
    return x.eq(literal(""))


def joined(*parts: Tensor | Text, separator: Text = "") -> Tensor:
    """Concatenate element by element, with broadcasting."""
    pieces: list[Tensor] = []
    for place, part in enumerate(parts):
        if separator and place > 0:
            pieces.append(literal(separator))
        if isinstance(part, Tensor):
            pieces.append(part)
        elif part:
            pieces.append(literal(part))
    result = pieces[0]
    for piece in pieces[1:]:
        result = op.StringConcat(result, piece)
    return result


def join_columns(matrix: Tensor, separator: Text = "") -> Tensor:
    """One string for each row."""
    if separator:
        matrix = joined(where(arange(matrix.dim(1)) > 0, literal(separator), literal("")), matrix)
    blank = full([matrix.dim(0), 1], b"", object)

    def halve(_: Tensor, parts: Tensor) -> Iteration:
        parts = concat([parts, blank], 1)
        pairs = joined(parts[:, :-1:2], parts[:, 1::2]).assume([matrix.shape[0], None])
        return pairs.dim(1) > 1, [pairs], []

    return loop(halve, [concat([matrix, blank], 1)])[0][:, 0]


def join_rows(parts: Tensor, rows: Rows, separator: Text = "") -> Tensor:
    if separator:
        parts = joined(where(rows.columns > 0, literal(separator), literal("")), parts)
    return join_columns(rows.padded(parts, literal(""), rows.widest))


def join_axes(x: Tensor, axes: Sequence[int], separator: Text = "", keepdims: bool = False) -> Tensor:
    """The first of `axes` is joined first."""
    reduced = [from_front(axis, x) for axis in reversed(axes)]
    kept = [axis for axis in range(x.rank) if axis not in reduced]
    outer = vector([x.dim(axis) for axis in kept])
    inner = vector([x.dim(axis) for axis in reduced])
    matrix = x.transpose(kept + reduced).reshape(outer.prod(), inner.prod())
    y = join_columns(matrix, separator).reshape(outer)
    return y.unsqueeze(reduced) if keepdims else y


def join_segments(x: Tensor, ids: Tensor, count: Tensor, separator: Text = "") -> Tensor:
    """Join the slices that share an id. No separator follows the empty strings that lead a segment."""
    inner = x.dims(ids.rank)
    cells = (index(ids).reshape(-1, 1) * inner.prod() + arange(inner.prod())).reshape(-1)
    rows = Rows.from_ids(cells, index(count) * inner.prod())
    parts = x.reshape(-1)[stable_order(cells)]
    has_begun = rows.running(~is_empty(parts)) > 0
    return join_rows(parts[positions(has_begun)], Rows(rows.sums(has_begun)), separator).reshape(count, inner)


def split(x: Tensor, delimiters: Iterable[bytes], keep_empty: bool, most: int | None = None) -> tuple[Tensor, Rows]:
    """The pieces of each string, between any of the delimiters. `most` limits the cuts at each of those."""
    count = x.dim(0)
    ids = arange(x.dim(0))
    for delimiter in delimiters:
        is_stray = len(delimiter) == 1 and not delimiter.isascii()
        pieces, counts = op.StringSplit(x, delimiter=delimiter if is_stray else delimiter.decode(), maxsplit=most)
        if keep_empty:  # onnxruntime gives an empty string no piece at all
            pieces = concat([pieces, full([x.dim(0), 1], b"", object)], 1)
            kept = arange(pieces.dim(1)) < op.Max(counts, 1)[:, None]
        else:
            kept = ~is_empty(pieces)
        cells = op.NonZero(kept)
        x = op.GatherND(pieces, cells.transpose())
        ids = ids[cells[0]]
    return x, Rows.from_ids(ids, count)
