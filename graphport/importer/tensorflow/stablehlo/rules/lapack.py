"""The calls into LAPACK that `jnp.linalg` makes on a CPU. Its options are the codes of letters, such as "L" for lower.

Each routine has a version for every type, named by a first letter, and most end their results with a status.
Where sizes vary, the results' shapes follow the operands.
"""

from collections.abc import Callable, Mapping

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.tensorflow.stablehlo.registry import CALL_ATTRIBUTES, RULES
from graphport.importer.tensorflow.stablehlo.rules.layers import triangular_solve
from graphport.ir import Tensor, any_of, arange, full, loop, op, where
from graphport.ir.rules import RuleFunction
from graphport.maths import linalg
from graphport.maths.complex import adjoint, modulus, part_type

Options = Mapping[str, int]

_TRANSPOSES = {"N": "NO_TRANSPOSE", "T": "TRANSPOSE", "C": "ADJOINT"}


def _routine(*names: str) -> Callable[[RuleFunction], RuleFunction]:
    targets = [f"@lapack_{letter}{name}_ffi" for letter in "sdcz" for name in names]
    return RULES.on(*targets, ignores=(*CALL_ATTRIBUTES, "indices_of_shape_operands", "output_operand_aliases"))


@_routine("trsm")
def solve(a: Tensor, b: Tensor, *shapes: Tensor, options: Options) -> Tensor:
    solution = triangular_solve(
        linalg.doubled(a),
        linalg.doubled(b),
        left_side=chr(options["side"]) == "L",
        lower=chr(options["uplo"]) == "L",
        unit_diagonal=chr(options["diag"]) == "U",
        transpose_a=_TRANSPOSES[chr(options["trans_x"])],
    )
    return solution.astype(b.dtype)


@_routine("potrf")
def cholesky(a: Tensor, *shapes: Tensor, options: Options) -> list[Tensor]:
    """The other triangle stays as it was."""
    is_lower = chr(options["uplo"]) == "L"
    lower = a if is_lower else adjoint(a)
    factor = linalg.cholesky(linalg.doubled(lower)).astype(a.dtype)
    at = arange(a.dim(-1))
    packed = where(at[:, None] >= at, factor, lower)
    return [packed if is_lower else adjoint(packed), _status(linalg.diagonal(factor))]


@_routine("getrf")
def lu(a: Tensor, *shapes: Tensor) -> list[Tensor]:
    """JAX goes on with a singular matrix, so the status need not tell of one."""
    if a.shape[-1] != a.shape[-2]:
        raise Unsupported("its matrix is not known to be square")
    packed, order, _ = linalg.lu(linalg.doubled(a))
    return [packed.astype(a.dtype), (_swaps(order) + 1).astype(np.int32), full(a.dims(0, -2), 0, np.int32)]


@_routine("syevd", "heevd")
def eigh(a: Tensor, *shapes: Tensor, options: Options) -> list[Tensor]:
    lower = a if chr(options["uplo"]) == "L" else adjoint(a)
    eigenvalues, vectors = linalg.eigh(linalg.doubled(lower))
    return [vectors.astype(a.dtype), eigenvalues.astype(part_type(a.dtype)), _status(eigenvalues)]


@_routine("gesdd")
def svd(a: Tensor, *shapes: Tensor, options: Options) -> list[Tensor]:
    """The first result is only a work area. So are the vectors, if they are not asked for."""
    s, u, v = linalg.svd(linalg.doubled(a), complete=chr(options["mode"]) != "S")
    return [a, s.astype(part_type(a.dtype)), u.astype(a.dtype), adjoint(v).astype(a.dtype), _status(s)]


def _swaps(order: Tensor) -> Tensor:
    """LAPACK's form of a permutation: the row that each row in turn is swapped with."""
    at = arange(order.dim(-1))

    def swap(k: Tensor, rows: Tensor) -> tuple[None, list[Tensor], list[Tensor]]:
        wanted = order[..., k, None]
        is_wanted = rows.eq(wanted)
        place = op.ArgMax(is_wanted.astype(np.uint8), axis=-1, keepdims=0)
        swapped = where(at.eq(k), wanted, where(is_wanted, rows[..., k, None], rows))
        return None, [swapped.assume(rows.shape)], [place]

    _, places = loop(swap, [at.expand(order.dims())], trips=order.dim(-1))
    return places.reshape(order.dim(-1), order.dims(0, -1)).moveaxis(0, -1)


def _status(values: Tensor) -> Tensor:
    """Not 0 for each row that holds a NaN."""
    return any_of(op.IsNaN(modulus(values)), values.rank - 1).astype(np.int32)
