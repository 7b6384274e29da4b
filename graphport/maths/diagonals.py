"""The diagonals and bands of matrices, which lie along the last two axes."""

from __future__ import annotations

from dataclasses import dataclass

from graphport.ir import Tensor, arange, op, where, zero
from graphport.maths import linalg
from graphport.maths.axes import Size, index, scalar


@dataclass(frozen=True)
class Band:
    """The diagonals from `low` to `high`, where 0 is the main one, packed as rows with the highest first.

    `align` says at which end of its row a short diagonal lies: for those above the main one, then for those below.
    """

    low: Size
    high: Size
    align: str = "LEFT_LEFT"

    def longest(self, rows: Tensor, columns: Tensor) -> Tensor:
        return op.Min(rows + op.Min(index(self.high), 0), columns - op.Max(index(self.low), 0))

    def place(self, packed: Tensor, rows: Tensor, columns: Tensor, around: Tensor | float) -> Tensor:
        """Matrices with these diagonals, and `around` elsewhere."""
        down = arange(rows)[:, None]
        across = arange(columns)
        width = packed.dim(-1)
        diagonal = across - down
        inside = (diagonal >= self.low) & (diagonal <= self.high)
        cells = (self.high - diagonal) * width + op.Min(down, across) + self._indent(diagonal, rows, columns, width)
        return _read(packed, cells, inside, around)

    def take(self, x: Tensor, padding: Tensor | float) -> Tensor:
        """These diagonals of matrices, packed."""
        rows = x.dim(-2)
        columns = x.dim(-1)
        diagonal = arange(self.high, self.low - 1, -1)[:, None]
        width = self.longest(rows, columns)
        along = arange(width) - self._indent(diagonal, rows, columns, width)
        inside = (along >= 0) & (along < _length(diagonal, rows, columns))
        cells = (along + op.Max(-diagonal, 0)) * columns + along + op.Max(diagonal, 0)
        return _read(x, cells, inside, padding)

    def _indent(self, diagonal: Tensor, rows: Tensor, columns: Tensor, width: Tensor) -> Tensor:
        above, below = self.align.split("_")
        is_right = where(diagonal > 0, int(above == "RIGHT"), int(below == "RIGHT"))
        return is_right * (width - _length(diagonal, rows, columns))


def _length(diagonal: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return op.Min(rows + op.Min(diagonal, 0), columns - op.Max(diagonal, 0))


def _read(x: Tensor, cells: Tensor, inside: Tensor, otherwise: Tensor | float) -> Tensor:
    """The elements at these flat places of each matrix."""
    flat = x.reshape(x.dims(0, -2), x.dim(-2) * x.dim(-1))
    return where(inside, op.Gather(flat, where(inside, cells, 0), axis=-1), otherwise)


def diagonal_matrix(diagonal: Tensor, around: Tensor | float = 0) -> Tensor:
    """Square matrices with the last axis as their diagonals."""
    return where(linalg.eye(diagonal.dim(-1), diagonal.dim(-1)), diagonal.unsqueeze(-1), around)


def with_diagonal(x: Tensor, diagonal: Tensor) -> Tensor:
    """The matrices with another main diagonal."""
    return Band(0, 0).place(diagonal.unsqueeze(-2), x.dim(-2), x.dim(-1), x).assume(x.known_shape)


def band_part(x: Tensor, below: Tensor, above: Tensor) -> Tensor:
    """Zeros outside so many diagonals on each side of the main one. A negative count keeps that whole triangle."""
    for count, upper in ((index(scalar(below)), True), (index(scalar(above)), False)):
        if count.const is None or count.const >= 0:
            reach = where(count < 0, x.dim(-1) + x.dim(-2), count)
            x = op.Trilu(x, -reach if upper else reach, upper=upper)
    return x


def diagonal_numbers(x: Tensor) -> Tensor:
    """The number of the diagonal on which each cell lies."""
    return arange(x.dim(-1)) - arange(x.dim(-2))[:, None]


def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    """The IR's Trilu."""
    offset = 0 if k is None else scalar(k)
    numbers = diagonal_numbers(x)
    is_kept = numbers >= offset if upper else numbers <= offset
    return where(is_kept, x, zero(x.dtype))
