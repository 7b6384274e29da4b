"""Elementwise maths, casts, special functions and reductions, against TensorFlow."""

import numpy as np
import pytest

from tests.tensorflow_import.operands import FLOATS, INTEGERS, REALS, axis_of, case, raw, shape_of, tensor
from tests.tensorflow_import.oracle import check, tf
from tests.tensorflow_import.sweep import sweep

EDGES = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 2, -2, 0.5, -0.5, 1.5, 2.5, -2.5, 1e-9, 0.3, -7.25, 20.5])

UNARY = (
    "Abs Neg Sign Floor Ceil Round Reciprocal Inv Square Sqrt Rsqrt Exp Expm1 Log Log1p Sigmoid Sin Cos Tan "
    "Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh IsNan IsInf IsFinite"
)
BINARY = (
    "Add AddV2 Sub Mul Div RealDiv FloorDiv TruncateDiv FloorMod Mod TruncateMod Pow Maximum Minimum SquaredDifference "
    "Atan2 DivNoNan MulNoNan Xdivy Xlogy Xlog1py Less LessEqual Greater GreaterEqual Equal NotEqual NextAfter "
    "ApproximateEqual"
)


def all_of(names):
    return lambda *xs: [raw(name)(*xs) for name in names.split()]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floats_at_their_edges(dtype):
    x = EDGES.astype(dtype)
    check(lambda x: [*all_of(f"{UNARY} Rint")(x), tf.math.erf(x[3:])], x, shapes=["dynamic"])
    check(all_of(BINARY), *np.broadcast_arrays(x[:, None], x), shapes=["dynamic"])


def test_float64_keeps_its_precision(rng):
    """onnxruntime's optimizer likes to round constants to float32."""
    x, nearly_one = rng.normal(size=(4, 4)), 1 + 1e-9

    def function(x):
        tiny = x * 1e-50
        nearly_neutral = [(tiny + 1e-50) * 1e50, (tiny - 1e-50) * 1e50, x * nearly_one, x / nearly_one]
        centered = x - tf.reduce_mean(x, -1, True)
        normalized = centered / tf.sqrt(tf.reduce_mean(centered**2, -1, True) + 0.1) * x[0] + x[1]
        scaled = [
            (x @ x) * 0.1,
            (x / 0.3) @ tf.transpose(x),
            x * tf.sigmoid(1.702 * x),
            x @ np.eye(4) + np.full(4, 0.1),
        ]
        return [y + 1 for y in (*nearly_neutral, normalized, *scaled, tf.nn.gelu(x), tf.clip_by_value(x, 0.1, 0.7))]

    check(function, x, tol=1e-13)


def test_half_precision():
    x = np.linspace(-3, 3, 24, dtype="float16")
    check(all_of(UNARY), x, shapes=["static"])
    check(
        lambda x: [tf.cast(y, "float32") for y in all_of(UNARY)(tf.cast(x, "bfloat16"))], x, tol=5e-2, shapes=["static"]
    )


@sweep(quick=4)
def test_integers(dice):
    shape, dtype = shape_of(dice, 1, 2, 8), dice.pick(*INTEGERS)
    x, y = tensor(dice, shape, dtype, awkward=True), tensor(dice, shape[dice.int(0, 2) :], dtype, awkward=True)
    names = (
        "AddV2 Sub Mul FloorDiv TruncateDiv FloorMod Maximum Minimum Less GreaterEqual NotEqual BitwiseAnd BitwiseOr "
        "BitwiseXor LeftShift RightShift"
    )
    unary = "Invert PopulationCount" if dtype.startswith("u") else "Invert PopulationCount Neg Abs Sign Square"
    names += " Mod TruncateMod SquaredDifference" if dtype in ("int32", "int64") else ""
    return case(dice, lambda x, y: all_of(names)(x, y) + all_of(unary)(x), x, y=np.where(y == 0, 3, y).astype(dtype))


@sweep(quick=2)
def test_integer_powers_are_exact(dice):
    dtype = dice.pick("int32", "int64", "int8")
    return case(dice, raw("Pow"), tensor(dice, [3, 4], dtype), y=dice.uniform(0, 40, *dice.pick([], [4]), dtype=dtype))


@sweep(quick=3)
def test_select(dice):
    shape, name = shape_of(dice, 1), dice.pick("Select", "SelectV2")
    x = tensor(dice, shape, awkward=True)
    mask = tensor(dice, dice.pick([], shape, shape[:1] if name == "Select" else shape[1:]), "bool")
    return case(dice, raw(name), mask, x, tensor(dice, shape, x.dtype.name, awkward=True))


@sweep(quick=2)
def test_clip(dice):
    x = tensor(dice, shape_of(dice), REALS, awkward=True)
    low, high = (tensor(dice, dice.pick([], x.shape), x.dtype.name) for _ in range(2))
    return case(
        dice,
        raw("ClipByValue"),
        x,
        clip_value_min=np.minimum(low, -1 if x.dtype.kind == "f" else 1),
        clip_value_max=abs(high) + 1,
    )


def test_odds_and_ends(rng):
    x, y = rng.normal(size=(2, 4, 3))
    check(lambda x, y: [tf.linalg.cross(x, y), tf.add_n([x, y, x]), tf.clip_by_value(x, 1, -1)], x, y)
    check(lambda p, q: [p & q, p | q, ~p, p ^ q, tf.equal(p, q)], x > 0, y > 0)
    check(lambda s, t: [s + t, tf.equal(s, t)], ["a", "é"], ["a", ""])
    check(raw("Equal", incompatible_shape_error=False), x, y[:2], shapes=["static"])


@sweep(quick=3)
def test_cast(dice):
    x = dice.uniform(0, 100, 5, dtype=dice.pick(*REALS, "bool"))
    targets, truncate = sorted({*REALS, "bool"}), dice.flag()
    return case(dice, lambda x: [raw("Cast", DstT=to, Truncate=truncate)(x) for to in targets], x)


@sweep(quick=4, tol=0)
def test_bitcast(dice):
    old, new = (np.dtype(dice.pick(*REALS, "complex64", "complex128")) for _ in range(2))
    shape = shape_of(dice, 0, 2) + [new.itemsize // old.itemsize] * (new.itemsize > old.itemsize)
    octets = dice.rng.integers(1, 120, int(np.prod(shape)) * old.itemsize, "uint8")

    def function(x):
        y = tf.bitcast(tf.complex(x[..., 0], x[..., 1]) if old.kind == "c" else x, new)
        return [tf.math.real(y), tf.math.imag(y)] if new.kind == "c" else y

    x = octets.view(old).reshape(shape)
    return case(dice, function, np.stack([x.real, x.imag], -1) if old.kind == "c" else x)


POSITIVE = np.array([1e-3, 0.4, 1, 2, 3.5, 11, 60, 900])
SPECIAL = {
    "Erfc": [np.r_[EDGES, np.linspace(-6, 9, 40)]],
    "Erfinv": [np.r_[EDGES[:14], np.linspace(-0.999, 0.999, 40)]],
    "Ndtri": [np.r_[EDGES, np.geomspace(1e-30, 0.49, 40), 0.999]],
    "Lgamma": [np.r_[EDGES, np.linspace(-12.3, 30, 40), 1e10]],
    "Digamma": [np.r_[EDGES, np.linspace(-12.3, 30, 40), 1e10]],
    "Zeta": np.meshgrid([0.5, 1, 1.1, 2, 3, 7.5, 12], [*POSITIVE[1:], 0, -1, -2.25]),
    "Polygamma": np.meshgrid([0, 1, 2, 5, 1.5], [*POSITIVE, -2.25]),
    "Igamma": np.meshgrid([*POSITIVE, -1, np.nan], [*POSITIVE, 0, -1, 880]),
    "Igammac": np.meshgrid([*POSITIVE, -1, np.nan], [*POSITIVE, 0, -1, 880, np.inf]),
    "Betainc": np.meshgrid([*POSITIVE[:-1], 0], POSITIVE[:-1], [0, 1e-4, 0.3, 0.5, 0.97, 1, 2]),
    **{f"Bessel{kind}": [np.r_[np.linspace(-40, 40, 41), 1e-5, 17.9]] for kind in ("I0", "I1", "I0e", "I1e")},
}


@pytest.mark.parametrize("name", SPECIAL)
@pytest.mark.parametrize("dtype", ["float64", pytest.param("float32", marks=pytest.mark.slow)])
def test_special_functions(name, dtype):
    def relatively(got, want):
        np.testing.assert_allclose(
            got[0], want[0], rtol=1e-10 if dtype == "float64" else 2e-3, atol=np.finfo(dtype).tiny
        )

    check(raw(name), *(x.astype(dtype) for x in SPECIAL[name]), shapes=["dynamic"], compare=relatively)


@sweep(quick=8)
def test_reductions(dice):
    shape, keep = shape_of(dice), dice.flag()
    axes = [axis - dice.pick(0, len(shape)) for axis in range(len(shape)) if dice.flag()]
    x = tensor(dice, shape, (*REALS, "bool", "bool"), awkward=dice.flag())
    names = ["All", "Any"] if x.dtype == bool else ["Sum", "Mean", "Max", "Min", "Prod"]
    return case(dice, lambda x, axes: [raw(name, keep_dims=keep)(x, axes) for name in names], x, axes=axes)


@sweep()
def test_euclidean_norm(dice):
    x = tensor(dice, shape_of(dice, 2), (*FLOATS, "int32"))
    return case(dice, raw("EuclideanNorm", keep_dims=dice.flag()), x, axis=[axis_of(dice, x.ndim)])


@sweep(quick=3)
def test_arg_extremes(dice):
    x, kind = tensor(dice, shape_of(dice, 1), (*REALS, "bool"), awkward=dice.flag()), dice.pick("int32", "int64")
    return case(dice, raw(dice.pick("ArgMax", "ArgMin"), output_type=kind), x, dimension=axis_of(dice, x.ndim))


@sweep(quick=4)
def test_scans(dice):
    name = dice.pick("Cumsum", "Cumprod", "CumulativeLogsumexp")
    x = tensor(dice, shape_of(dice, 1, 3, 6), REALS, awkward=name != "CumulativeLogsumexp" and dice.flag())
    return case(dice, raw(name, exclusive=dice.flag(), reverse=dice.flag()), x, axis=axis_of(dice, x.ndim))
