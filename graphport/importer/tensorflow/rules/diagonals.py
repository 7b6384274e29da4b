"""The diagonals and bands of matrices."""

from dataclasses import dataclass
from typing import Any

from graphport.errors import InvalidModel
from graphport.importer.tensorflow.registry import Static, tf_rule
from graphport.ir import Tensor, arange, op, vector, where
from graphport.maths import linalg
from graphport.maths.axes import index, scalar


@dataclass(frozen=True)
class Band:
    """The diagonals from `low` to `high`, where 0 is the main one, packed as rows with the highest first.

    `align` says at which end of its row a short diagonal lies: for those above the main one, then for those below.
    """

    low: Any
    high: Any
    align: str

    def longest(self, rows: Tensor, columns: Tensor) -> Tensor:
        return op.Min(rows + op.Min(index(self.high), 0), columns - op.Max(index(self.low), 0))

    def place(self, packed: Tensor, rows: Tensor, columns: Tensor, around: Any) -> Tensor:
        """Matrices with these diagonals, and `around` elsewhere."""
        down = arange(rows)[:, None]
        across = arange(columns)
        width = packed.dim(-1)
        diagonal = across - down
        inside = (diagonal >= self.low) & (diagonal <= self.high)
        at = (self.high - diagonal) * width + op.Min(down, across) + self._indent(diagonal, rows, columns, width)
        return where(inside, op.Gather(_flat(packed), where(inside, at, 0), axis=-1), around)

    def take(self, x: Tensor, padding: Any) -> Tensor:
        rows = x.dim(-2)
        columns = x.dim(-1)
        diagonal = arange(self.high, self.low - 1, -1)[:, None]
        width = self.longest(rows, columns)
        along = arange(width) - self._indent(diagonal, rows, columns, width)
        inside = (along >= 0) & (along < _length(diagonal, rows, columns))
        at = (along + op.Max(-diagonal, 0)) * columns + along + op.Max(diagonal, 0)
        return where(inside, op.Gather(_flat(x), where(inside, at, 0), axis=-1), padding)

    def _indent(self, diagonal: Tensor, rows: Tensor, columns: Tensor, width: Tensor) -> Tensor:
        above, below = (int(side == "RIGHT") for side in self.align.split("_"))
        return where(diagonal > 0, above, below) * (width - _length(diagonal, rows, columns))


def _length(diagonal: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return op.Min(rows + op.Min(diagonal, 0), columns - op.Max(diagonal, 0))


def _flat(x: Tensor) -> Tensor:
    return x.reshape(x.dims(0, -2), x.dim(-2) * x.dim(-1))


def _band(k: list[int], align: str) -> Band:
    if len(k) not in (1, 2) or k[0] > k[-1]:
        raise InvalidModel(f"k must be one diagonal, or the lowest and the highest, not {k}")
    return Band(k[0], k[-1], align)


@tf_rule("MatrixDiag")
def matrix_diag(diagonal: Tensor) -> Tensor:
    return where(linalg.eye(diagonal.dim(-1), diagonal.dim(-1)), diagonal.unsqueeze(-1), 0)


@tf_rule("MatrixDiagV2", "MatrixDiagV3")
def matrix_diag_v3(
    packed: Tensor, k: Static[list[int]], rows: Tensor, columns: Tensor, padding: Tensor, *, align: str = "LEFT_LEFT"
) -> Tensor:
    band = _band(k, align)
    rows = index(scalar(rows))
    columns = index(scalar(columns))
    if band.low == band.high == 0 and rows.const == columns.const == -1:
        return where(linalg.eye(packed.dim(-1), packed.dim(-1)), packed.unsqueeze(-1), padding)
    # A size that is not given is the least that fits; if neither is given, the matrix is square.
    fewest = packed.dim(-1) - min(band.high, 0), packed.dim(-1) + max(band.low, 0)
    is_square = (rows < 0) & (columns < 0)
    rows, columns = (where(is_square, op.Max(*fewest), op.Max(*pair)) for pair in zip((rows, columns), fewest))
    return band.place(packed.unsqueeze(-2) if band.low == band.high else packed, rows, columns, padding)


@tf_rule("MatrixDiagPart")
def matrix_diag_part(x: Tensor) -> Tensor:
    return linalg.diagonal(x)


@tf_rule("MatrixDiagPartV2", "MatrixDiagPartV3")
def matrix_diag_part_v3(x: Tensor, k: Static[list[int]], padding: Tensor, *, align: str = "LEFT_LEFT") -> Tensor:
    band = _band(k, align)
    if band.low == band.high == 0:
        return linalg.diagonal(x)
    packed = band.take(x, padding)
    return packed.squeeze(-2) if band.low == band.high else packed


@tf_rule("MatrixSetDiag")
def matrix_set_diag(x: Tensor, diagonal: Tensor) -> Tensor:
    return matrix_set_diag_v3(x, diagonal, [0])


@tf_rule("MatrixSetDiagV2", "MatrixSetDiagV3")
def matrix_set_diag_v3(x: Tensor, packed: Tensor, k: Static[list[int]], *, align: str = "LEFT_LEFT") -> Tensor:
    band = _band(k, align)
    packed = packed.unsqueeze(-2) if band.low == band.high else packed
    return band.place(packed, x.dim(-2), x.dim(-1), x).assume(x.known_shape)


@tf_rule("MatrixBandPart")
def matrix_band_part(x: Tensor, below: Tensor, above: Tensor) -> Tensor:
    """A negative count keeps that whole triangle."""
    for count, upper in ((index(scalar(below)), True), (index(scalar(above)), False)):
        if count.const is None or count.const >= 0:
            reach = where(count < 0, x.dim(-1) + x.dim(-2), count)
            x = op.Trilu(x, -reach if upper else reach, upper=upper)
    return x


@tf_rule("Diag")
def diag(x: Tensor) -> Tensor:
    return matrix_diag(x.reshape(x.size())).reshape(x.dims(), x.dims())


@tf_rule("DiagPart")
def diag_part(x: Tensor) -> Tensor:
    half = x.dims(0, x.rank // 2)
    return linalg.diagonal(x.reshape(vector([half.prod()] * 2))).reshape(half)
