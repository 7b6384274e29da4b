"""The diagonals and bands of matrices."""

from graphport.errors import InvalidModel
from graphport.importer.tensorflow.driver import Importer
from graphport.importer.tensorflow.registry import Static, tf_rule
from graphport.importer.tensorflow.rules.checks import require_at_most
from graphport.ir import Tensor, op, vector, where
from graphport.maths import diagonals, linalg
from graphport.maths.axes import index, scalar
from graphport.maths.diagonals import Band


def _band(k: list[int], align: str) -> Band:
    if len(k) not in (1, 2) or k[0] > k[-1]:
        raise InvalidModel(f"k must be one diagonal, or the lowest and the highest, not {k}")
    return Band(k[0], k[-1], align)


@tf_rule("MatrixDiag")
def matrix_diag(diagonal: Tensor) -> Tensor:
    return diagonals.diagonal_matrix(diagonal)


@tf_rule("MatrixDiagV2", "MatrixDiagV3")
def matrix_diag_v3(
    packed: Tensor, k: Static[list[int]], rows: Tensor, columns: Tensor, padding: Tensor, *, align: str = "LEFT_LEFT"
) -> Tensor:
    band = _band(k, align)
    rows = index(scalar(rows))
    columns = index(scalar(columns))
    if band.low == band.high == 0 and rows.const == columns.const == -1:
        return diagonals.diagonal_matrix(packed, padding)
    # A size that is not given is the least that fits; if neither is given, the matrix is square.
    fewest_rows = packed.dim(-1) - min(band.high, 0)
    fewest_columns = packed.dim(-1) + max(band.low, 0)
    is_square = (rows < 0) & (columns < 0)
    side = op.Max(fewest_rows, fewest_columns)
    rows = where(is_square, side, op.Max(rows, fewest_rows))
    columns = where(is_square, side, op.Max(columns, fewest_columns))
    if band.low == band.high:
        packed = packed.unsqueeze(-2)
    return band.place(packed, rows, columns, padding)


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
    return diagonals.with_diagonal(x, diagonal)


@tf_rule("MatrixSetDiagV2", "MatrixSetDiagV3")
def matrix_set_diag_v3(x: Tensor, packed: Tensor, k: Static[list[int]], *, align: str = "LEFT_LEFT") -> Tensor:
    band = _band(k, align)
    packed = packed.unsqueeze(-2) if band.low == band.high else packed
    return band.place(packed, x.dim(-2), x.dim(-1), x).assume(x.known_shape)


@tf_rule("MatrixBandPart")
def matrix_band_part(x: Tensor, below: Tensor, above: Tensor, *, importer: Importer) -> Tensor:
    require_at_most(importer, below, x.dim(-2), "the band must not be taller than the matrix")
    require_at_most(importer, above, x.dim(-1), "the band must not be wider than the matrix")
    return diagonals.band_part(x, below, above)


@tf_rule("Diag")
def diag(x: Tensor) -> Tensor:
    return matrix_diag(x.reshape(x.size())).reshape(x.dims(), x.dims())


@tf_rule("DiagPart")
def diag_part(x: Tensor) -> Tensor:
    half = x.dims(0, x.rank // 2)
    return linalg.diagonal(x.reshape(vector([half.prod()] * 2))).reshape(half)
