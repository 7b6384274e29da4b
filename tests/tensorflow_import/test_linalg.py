"""Products, diagonals, factorizations, complex numbers and Fourier transforms, against TensorFlow."""

import numpy as np
import pytest

import graphport as gp
from tests.tensorflow_import.operands import REALS, case, raw, shape_of, tensor
from tests.tensorflow_import.oracle import check, tf
from tests.tensorflow_import.sweep import sweep

FIELDS = ("float32", "float64", "complex64", "complex128")


def matrices(dice, shape, dtype):
    """Real arrays for `through_pairs`."""
    return dice.normal(*shape, 2, dtype=np.finfo(dtype).dtype.name)


def through_pairs(function, dtype):
    """`function` on tensors of any dtype, with each input and output as real pairs, which an ONNX file can have."""

    def wrapped(*pairs, **parameters):
        inputs = [tf.complex(x[..., 0], x[..., 1]) if "complex" in dtype else x[..., 0] for x in pairs]
        results = tf.nest.flatten(function(*inputs, **parameters))
        return [tf.stack([tf.math.real(y), tf.math.imag(y)], -1) if y.dtype.is_complex else y for y in results]

    return wrapped


def hermitian(x):
    return tf.linalg.adjoint(x)


@sweep(quick=2)
def test_products(dice):
    (m, k, n), batch, dtype = shape_of(dice, 3, 3), shape_of(dice, 0, 2), dice.pick(*REALS)
    left, right = dice.flag(), dice.flag()
    a = tensor(dice, batch + ([k, m] if left else [m, k]), dtype)
    b = tensor(dice, [dice.pick(size, 1) for size in batch[dice.int(0, 2) :]] + ([n, k] if right else [k, n]), dtype)
    if not batch:
        return case(dice, raw("MatMul", transpose_a=left, transpose_b=right), a, b)
    return case(dice, raw("BatchMatMulV3", adj_x=left, adj_y=right, Tout=dtype), a, b)


EQUATIONS = [
    *("ab,bc->ac", "...ab,...cb->...ac", "aBc,cde->aBde", "abcd,aecd->acbe", "a,b->ba", "ab,ab->", "a...,a->..."),
    *("aa->a", "aba->b", "ab->ba", "ab->", "...a->a...", "a->aa", "ab,b->aba", "aab,bc->ac", ",a->a", "ab,cd->ad"),
]


@sweep(quick=5)
def test_einsum(dice):
    equation, sizes, dtype = dice.pick(*EQUATIONS), {}, dice.pick("float32", "float64", "int32", "int64", "float16")
    terms = equation.partition("->")[0].replace("...", "xy").split(",")
    operands = [tensor(dice, [sizes.setdefault(label, dice.size(3)) for label in term], dtype) for term in terms]
    return case(dice, lambda *xs: raw("Einsum", equation=equation)(xs), *operands)


@sweep(quick=2)
def test_diagonals(dice):
    x = tensor(dice, shape_of(dice, 0, 2, 2) + dice.ints(1, 4, 2), (*REALS, "bool"))
    shape, k = x.shape, sorted(dice.ints(1 - x.shape[-2], x.shape[-1] - 1, dice.int(1, 2)))
    align, given = dice.pick("LEFT_RIGHT", "RIGHT_LEFT", "LEFT_LEFT", "RIGHT_RIGHT"), [dice.flag(), dice.flag()]

    def function(x, padding, rows, columns, below, above):
        whole = tf.ensure_shape(x, shape)  # or TensorFlow misjudges the shapes
        packed = raw("MatrixDiagPartV3", align=align)(whole, k, padding)
        sizes = [size if flag else -1 for size, flag in zip((rows, columns), given)]
        placed = raw("MatrixDiagV3", align=align)(packed, k, *sizes, padding)
        older = raw("MatrixDiagPartV2")(x, k, padding), raw("MatrixDiag")(x), raw("MatrixDiagPart")(x)
        changed = (
            raw("MatrixSetDiagV3", align=align)(whole, packed[..., ::-1], k),
            raw("MatrixSetDiag")(x, older[2][..., ::-1]),
        )
        return [packed, placed, *older, *changed, tf.linalg.band_part(x, below, above)]

    sizes = {"rows": x.shape[-2], "columns": x.shape[-1], "below": dice.int(-1, x.shape[-2]), "above": dice.int(-1, 1)}
    return case(dice, function, x, padding=tensor(dice, [], x.dtype.name), **sizes)


@sweep()
def test_tensor_diagonals(dice):
    x = tensor(dice, shape_of(dice, 1, 2, 3), REALS)
    return case(dice, lambda x: [raw("Diag")(x), raw("DiagPart")(raw("Diag")(x) + 1)], x)


@sweep(tol=2e-3)
def test_solvers(dice):
    batch, size, dtype = shape_of(dice, 0, 2, 2), dice.size(5), dice.pick(*FIELDS)
    adjoint, lower = dice.flag(), dice.flag()

    def function(a, b):
        heavy = a + 4 * tf.eye(tf.shape(a)[-1], dtype=a.dtype)
        return [
            tf.linalg.inv(a, adjoint),
            tf.linalg.solve(a, b, adjoint),
            tf.linalg.triangular_solve(heavy, b[None], lower, adjoint),
            tf.linalg.det(a),
            tf.linalg.slogdet(a),
            tf.linalg.cholesky(heavy @ hermitian(heavy)),
        ]

    operands = matrices(dice, [*batch, size, size], dtype), matrices(dice, [*batch, size, dice.size(3)], dtype)
    return case(dice, through_pairs(function, dtype), *operands)


@sweep()
def test_lu_and_qr(dice):
    dtype, complete = dice.pick(*FIELDS), dice.flag()

    def function(a):
        side = tf.reduce_min(tf.shape(a)[-2:])
        return tf.linalg.qr(a, complete), tf.linalg.lu(a[..., :side, :side])

    return case(
        dice, through_pairs(function, dtype), matrices(dice, shape_of(dice, 0, 2, 2) + dice.ints(1, 5, 2), dtype)
    )


@sweep()
def test_svd(dice):
    """Singular vectors are unique only up to a phase, and those of a repeated value not even so."""
    dtype, complete = dice.pick(*FIELDS), dice.flag()
    a = matrices(dice, shape_of(dice, 0, 2, 2) + dice.ints(1, 6, 2), dtype)
    a = dice.pick(a, a, a * 0, a[..., :1, :] + a * 0, np.sign(a))

    def function(a):
        s, u, v = raw("Svd", full_matrices=complete)(a)
        count = tf.shape(s)[-1]
        return s, (u[..., :count] * s[..., None, :]) @ hermitian(v[..., :count]), hermitian(u) @ u, hermitian(v) @ v

    return case(dice, through_pairs(function, dtype), a)


@sweep()
def test_eigh(dice):
    dtype, size = dice.pick(*FIELDS), dice.int(1, 7)
    a = matrices(dice, [*shape_of(dice, 0, 2, 2), size, size], dtype)

    def function(a):
        e, v = tf.linalg.eigh(a + hermitian(a) + tf.linalg.band_part(a, 0, -1) - tf.linalg.band_part(a, 0, 0))
        return e, (v * e[..., None, :]) @ hermitian(v), hermitian(v) @ v

    return case(dice, through_pairs(function, dtype), dice.pick(a, a, a * 0, a * 0 + 1, np.sign(a)))


@sweep(quick=0, tol=2e-3)
def test_further_solvers(dice):
    dtype, size, fast, lower = dice.pick(*FIELDS), dice.int(3, 5), dice.flag(), dice.flag()

    def function(a, b):
        heavy, bands = a + 6 * tf.eye(size, dtype=a.dtype), a[..., :3, :] + [[0], [6], [0]]
        return [
            raw("MatrixSolveLs", fast=fast)(a[..., :2], b, 0.1),
            raw("MatrixSolveLs", fast=fast)(a[..., :2, :], b[..., :2, :], 0.0),
            raw("MatrixSquareRoot")(heavy),
            raw("TridiagonalSolve")(bands, b),
            raw("TridiagonalMatMul")(a[..., :1, :], a[..., 1:2, :], a[..., 2:3, :], b),
            raw("BandedTriangularSolve", lower=lower)(a[..., :2, :] + 6, b),
        ]

    return case(
        dice,
        through_pairs(function, dtype),
        matrices(dice, [2, size, size], dtype),
        matrices(dice, [2, size, 2], dtype),
    )


def test_extreme_and_empty_matrices(rng):
    def function(a):
        return [tf.linalg.svd(a * scale, compute_uv=False) / scale for scale in (1e200, 1e-200)]

    check(function, rng.normal(size=(4, 3)), shapes=["static"])
    check(lambda a: [tf.linalg.svd(a), tf.linalg.eigh(a), tf.linalg.inv(a)], np.zeros((2, 0, 0)), shapes=["static"])
    check(lambda x: tf.einsum("...ab->...b", x), rng.integers(2**60, size=(2, 3, 2)), shapes=["static"])


def test_singular_matrices():
    a = np.array([[[1.0, 2], [2, 4]], [[0, 0], [0, 0]], [[1, 3], [3, 1]], [[2, 1], [1, 2]]])
    check(lambda a: [tf.linalg.det(a), tf.linalg.slogdet(a), tf.linalg.cholesky(a)[..., 1, :]], a, shapes=["static"])


COMPLEX_UNARY = (
    "Neg Conj Sign Reciprocal Square Sqrt Rsqrt Exp Expm1 Log Log1p Sigmoid Sin Cos Tan Sinh Cosh Tanh Asin Acos Atan "
    "Asinh Acosh Atanh ZerosLike OnesLike"
)
COMPLEX_BINARY = "AddV2 Sub Mul RealDiv DivNoNan Pow SquaredDifference Equal Xlogy"


@pytest.mark.parametrize("dtype", ["complex64", pytest.param("complex128", marks=pytest.mark.slow)])
def test_complex_maths(dtype, rng):
    def function(a, b):
        return [
            [raw(name)(a) for name in COMPLEX_UNARY.split()],
            [raw(name)(a, b) for name in COMPLEX_BINARY.split()],
            [tf.abs(a), tf.math.angle(a), tf.cast(a, "complex128") * 0, tf.cast(a, "int32"), tf.cast(a, "bool")],
            [tf.reduce_sum(a, 0), tf.reduce_mean(a), tf.reduce_prod(a, 1), tf.cumsum(a), tf.math.cumprod(a, 1)],
            [tf.matmul(a, b, adjoint_b=True), tf.einsum("ab,cb->ca", a, b), tf.transpose(a, conjugate=True)],
            [tf.pad(a, [[1, 0], [0, 1]], constant_values=2j), tf.gather(a, [1, 1]), tf.concat([a, b], 1)[::-1, 2:]],
            [tf.where(tf.math.real(a) > 0, a, np.array([1j, 2, 3, 4], dtype)), tf.complex(tf.abs(a), tf.abs(b)[0])],
        ]

    a, b = rng.normal(size=(2, 3, 4, 2)).astype(np.finfo(dtype).dtype)
    check(through_pairs(function, dtype), a, b, shapes=["dynamic"], tol=1e-4 if dtype == "complex64" else None)


def test_complex_control_flow(rng):
    def function(z):
        _, power = tf.while_loop(lambda i, w: i < 3, lambda i, w: (i + 1, w * z), (0, z))
        return tf.cond(tf.math.real(z[0]) > 0, lambda: power, lambda: -z), tf.map_fn(tf.exp, z)

    check(through_pairs(function, "complex128"), rng.normal(size=(3, 2)))


def test_complex_inputs_and_outputs_run_but_do_not_export(rng, tmp_path):
    z = (rng.normal(size=(2, 6)) + 1j * rng.normal(size=(2, 6))).astype("complex64")
    graph = check(lambda z: [tf.signal.fft(z) * z, tf.abs(z), z], z, export=False)
    with pytest.raises(gp.GraphportError, match="'x0:0' is complex64"):
        gp.save(graph, tmp_path / "model.onnx")
    gp.save(graph, tmp_path / "model.gport")
    assert gp.Session(gp.load(tmp_path / "model.gport")).run({"x0:0": z})[graph.outputs[2].name].tolist() == z.tolist()


@sweep(quick=2, tol=1e-5)  # TensorFlow scales even a complex128 inverse by a float32
def test_fourier_transforms(dice):
    dtype, rank = dice.pick("complex64", "complex128"), dice.int(1, 3)
    shape, end = shape_of(dice, 0, 1) + dice.ints(1, 8, rank), f"FFT{rank}D" if rank > 1 else "FFT"

    def function(z, lengths):
        real = tf.math.real(z)
        spectrum = raw(f"R{end}", Tcomplex=dtype)(real, lengths)
        return raw(end)(z), raw(f"I{end}")(z), spectrum, raw(f"IR{end}", Treal=real.dtype)(spectrum, lengths)

    lengths = [dice.int(1, size) for size in shape[-rank:]]
    return case(dice, through_pairs(function, dtype), matrices(dice, shape, dtype), lengths=lengths)


def test_spectrogram(rng):
    def function(x):
        spectrum = tf.signal.stft(x, 400, 160, 400)
        return tf.abs(spectrum), tf.signal.inverse_stft(spectrum * 1j, 400, 160, 400), tf.signal.dct(x[:, :30])

    check(function, rng.normal(size=(2, 1000)).astype("float32"), shapes=[[[None, None]], "static"])


@sweep(tol=1e-3)
def test_audio_features(dice):
    window = {"window_size": dice.int(40, 130), "stride": dice.int(9, 50), "magnitude_squared": dice.flag()}
    filters = {"filterbank_channel_count": dice.int(6, 12), "lower_frequency_limit": dice.pick(20, 300)}
    spectrogram, mfcc = raw("AudioSpectrogram", **window), raw("Mfcc", dct_coefficient_count=5, **filters)
    x = dice.normal(dice.int(30, 400), dice.int(1, 2))
    return case(dice, lambda x, rate: [spectrogram(x), mfcc(spectrogram(x), rate)], x, rate=dice.pick(8000, 16000))
