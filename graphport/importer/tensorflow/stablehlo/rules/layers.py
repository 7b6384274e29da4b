"""Products, convolutions, Fourier transforms and linear algebra."""

from collections.abc import Sequence

from graphport.importer.tensorflow.stablehlo.program import TensorType
from graphport.importer.tensorflow.stablehlo.registry import RULES
from graphport.ir import Array, Tensor, constant, where
from graphport.maths import linalg, spectral
from graphport.maths.complex import adjoint, conj
from graphport.maths.hlo import products
from graphport.maths.hlo.products import Contraction, ConvolutionAxes, window_with

Ints = Sequence[int]


@RULES.on("dot_general")
def dot_general(lhs: Tensor, rhs: Tensor, *, dot_dimension_numbers: Contraction, types: Sequence[TensorType]) -> Tensor:
    dtype = types[0].dtype
    return products.dot_general(lhs.astype(dtype), rhs.astype(dtype), dot_dimension_numbers)


@RULES.on("convolution", "dynamic_conv")
def convolution(
    lhs: Tensor,
    rhs: Tensor,
    pads: Tensor | None = None,
    *,
    dimension_numbers: ConvolutionAxes,
    feature_group_count: int,
    batch_group_count: int,
    window_strides: Ints = (),
    padding: Array | None = None,
    lhs_dilation: Ints = (),
    rhs_dilation: Ints = (),
    window_reversal: Sequence[bool] = (),
    types: Sequence[TensorType],
) -> Tensor:
    if pads is None and padding is not None:
        pads = constant(padding)
    flipped = [axis for axis, flips in zip(dimension_numbers.kernel[2:], window_reversal) if flips]
    rhs = rhs[*(slice(None, None, -1) if axis in flipped else slice(None) for axis in range(rhs.rank))]
    window = window_with(lhs.rank - 2, window_strides, pads, rhs_dilation, feature_group_count)
    dtype = types[0].dtype
    return products.convolution(
        lhs.astype(dtype), rhs.astype(dtype), dimension_numbers, window, lhs_dilation, batch_group_count
    )


@RULES.on("fft")
def fft(x: Tensor, *, fft_type: str, fft_length: Ints) -> Tensor:
    if fft_type == "RFFT":
        return spectral.rfft(x, fft_length)
    if fft_type == "IRFFT":
        return spectral.irfft(x, fft_length)
    return spectral.fft(x, len(fft_length), inverse=fft_type == "IFFT")


@RULES.on("cholesky")
def cholesky(a: Tensor, *, lower: bool = False) -> Tensor:
    return linalg.cholesky(a) if lower else adjoint(linalg.cholesky(adjoint(a)))


@RULES.on("triangular_solve")
def triangular_solve(
    a: Tensor, b: Tensor, *, left_side: bool, lower: bool, unit_diagonal: bool, transpose_a: str
) -> Tensor:
    if unit_diagonal:
        a = where(linalg.eye(a.dim(-1), a.dim(-1)), 1, a)
    if transpose_a == "ADJOINT":
        a = conj(a)
    # x · a = b is aᵀ · xᵀ = bᵀ.
    if (transpose_a != "NO_TRANSPOSE") == left_side:
        a = a.swapaxes(-1, -2)
        lower = not lower
    if left_side:
        return linalg.solve_triangular(a, b, lower=lower)
    return linalg.solve_triangular(a, b.swapaxes(-1, -2), lower=lower).swapaxes(-1, -2)
