"""Composed graphs on hostile values, by every route, against NumPy and TensorFlow.

Each seed makes one program from steps that keep a matrix's shape, and feeds it NaN, infinities, signed zeros, far
tails, extreme integers, bad indices and empty axes. GRAPHPORT_FUZZ=FIRST:LAST picks other seeds.
"""

import os
import warnings

import numpy as np
import onnx
import pytest

import graphport as gp
from graphport.ir import GraphBuilder, concat, cond, loop, op, where
from graphport.ir.proto import to_proto
from tests.models import stock

pytestmark = pytest.mark.slow
tf = pytest.importorskip("tensorflow")

SEEDS = range(*map(int, os.environ.get("GRAPHPORT_FUZZ", "0:40").split(":")))
HOSTILE = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 20, -20, 9, -50, 1e-20, 1e20]
EXTREME = [0, 1, -1, 2**31, 2**53 + 1, 2**62 + 3, -(2**62) - 5, 2**63 - 1, 3**39]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    exps = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
    return exps / exps.sum(-1, keepdims=True)


def scattered_max(x, indices, updates):
    result = x.copy()
    np.maximum.at(result, (indices, np.arange(x.shape[1])), updates)
    return result


def row_indices(s):
    return (s.k % op.Max(s.a.dim(0), 1)).astype(np.int64)


class State:
    """The last two float matrices and the last integer one."""

    def __init__(self, a, b, k):
        self.a, self.b, self.k = a, b, k

    def after(self, result):
        if "int" in str(result.dtype):
            return State(self.a, self.b, result)
        return State(result, self.a, self.k)


# In the IR, and in NumPy.
ONNX_STEPS = {
    "add": (lambda s: s.a + s.b, lambda s: s.a + s.b),
    "divide": (lambda s: s.b / s.a, lambda s: s.b / s.a),
    "multiply": (lambda s: s.a * s.b, lambda s: s.a * s.b),
    "neutral": (lambda s: (s.a * 1 - 0) / 1, lambda s: s.a),
    "negate": (lambda s: -s.a, lambda s: -s.a),
    "one_minus": (lambda s: 1 - s.a, lambda s: 1 - s.a),
    "reciprocal": (lambda s: 1 / s.a, lambda s: 1 / s.a),
    "log": (lambda s: op.Log(s.a), lambda s: np.log(s.a)),
    "sqrt": (lambda s: op.Sqrt(s.a), lambda s: np.sqrt(s.a)),
    "sigmoid": (lambda s: op.Sigmoid(s.a), lambda s: sigmoid(s.a)),
    "tanh": (lambda s: op.Tanh(s.a), lambda s: np.tanh(s.a)),
    "softplus": (lambda s: op.Softplus(s.a), lambda s: np.logaddexp(s.a, 0)),
    "relu": (lambda s: op.Relu(s.a) + 1, lambda s: np.maximum(s.a, 0) + 1),
    "clip": (lambda s: op.Clip(s.a, -2.0, 6.0), lambda s: np.clip(s.a, -2, 6)),
    "maximum": (lambda s: op.Max(s.a, s.b) + 2, lambda s: np.maximum(s.a, s.b) + 2),
    "softmax": (lambda s: op.Softmax(s.a), lambda s: softmax(s.a)),
    "where": (lambda s: where(s.k > 0, s.a, s.b), lambda s: np.where(s.k > 0, s.a, s.b)),
    "not_less": (lambda s: where(~(s.a < s.b), s.b, 3.0), lambda s: np.where(~(s.a < s.b), s.b, 3)),
    "row_max": (lambda s: s.b + s.a.max(-1, keepdims=True), lambda s: s.b + s.a.max(-1, None, True, -np.inf)),
    "column_min": (lambda s: s.b + s.a.min(-2), lambda s: s.b + s.a.min(-2, initial=np.inf)),
    "column_sum": (lambda s: s.b + s.a.sum(-2), lambda s: s.b + s.a.sum(-2)),
    "cumsum": (lambda s: op.CumSum(s.a, 1) + 3, lambda s: s.a.cumsum(1) + 3),
    "vector": (lambda s: s.b + s.a.transpose() @ s.b.sum(1), lambda s: s.b + (s.a * s.b.sum(1)[:, None]).sum(0)),
    "transposed": (lambda s: op.Abs(s.a.transpose()).transpose(), lambda s: np.abs(s.a)),
    "reverse": (lambda s: s.a[::-1], lambda s: s.a[::-1]),
    "rotate": (lambda s: concat([s.a[:, 1:], s.a[:, :1]], 1), lambda s: np.roll(s.a, -1, 1)),
    "flatten": (lambda s: s.a.reshape(s.a.size()).reshape(s.b.dims()), lambda s: s.a),
    "gather": (
        lambda s: op.GatherElements(s.a, row_indices(s)),
        lambda s: np.take_along_axis(s.a, s.k % max(len(s.a), 1), 0),
    ),
    "scatter": (
        lambda s: op.ScatterElements(s.a, row_indices(s), s.b, reduction="max") + 2,
        lambda s: scattered_max(s.a, s.k % max(len(s.a), 1), s.b) + 2,
    ),
    "branch": (
        lambda s: cond(s.k.sum() > 0, lambda: [op.Sigmoid(s.a)], lambda: [s.b * 2])[0],
        lambda s: sigmoid(s.a) if s.k.sum() > 0 else s.b * 2,
    ),
    "loop": (lambda s: loop(lambda i, x: (None, [s.b / x], []), [s.a], trips=2)[0], lambda s: s.b / (s.b / s.a)),
    "int_sum": (lambda s: s.k + s.k.sum(-1, keepdims=True), lambda s: s.k + s.k.sum(-1, keepdims=True)),
    "int_product": (lambda s: s.k - (s.k | 1).prod(0), lambda s: s.k - (s.k | 1).prod(0)),
    "int_power": (lambda s: op.Pow(s.k % 13, s.k % 17), lambda s: (s.k % 13) ** (s.k % 17)),
    "int_extremes": (lambda s: op.Max(s.k, -s.k) + op.Sign(s.k), lambda s: np.maximum(s.k, -s.k) + np.sign(s.k)),
    "to_float": (lambda s: s.a + (s.k % 7).astype(s.a.dtype), lambda s: s.a + (s.k % 7).astype(s.a.dtype)),
}

TENSORFLOW_STEPS = {
    "add": lambda s: s.a + s.b,
    "divide": lambda s: s.b / s.a,
    "safe_divide": lambda s: tf.math.divide_no_nan(s.b, s.a),
    "multiply": lambda s: s.a * s.b,
    "one_minus": lambda s: 1 - s.a,
    "log": lambda s: tf.math.log(s.a),
    "log1p": lambda s: tf.math.log1p(s.a),
    "sqrt": lambda s: tf.sqrt(s.a),
    "sigmoid": lambda s: tf.sigmoid(s.a),
    "tanh": lambda s: tf.tanh(s.a),
    "softplus": lambda s: tf.nn.softplus(s.a),
    "atan2": lambda s: tf.atan2(s.a, s.b),
    "floor_mod": lambda s: tf.math.floormod(tf.round(s.a), 3.0) + 1,
    "maximum": lambda s: tf.maximum(s.a, s.b) + 2,
    "softmax": lambda s: tf.nn.softmax(s.a),
    "where": lambda s: tf.where(s.k > 0, s.a, s.b),
    "finite": lambda s: tf.where(tf.math.is_finite(s.a), s.a, s.b),
    "row_max": lambda s: s.b + tf.reduce_max(s.a, -1, keepdims=True),
    "column_mean": lambda s: s.b + tf.reduce_mean(s.a, -2),
    "logsumexp": lambda s: s.b + tf.reduce_logsumexp(s.a, -1, keepdims=True),
    "cumprod": lambda s: tf.math.cumprod(s.a, 1) + 1,
    "vector": lambda s: s.b + tf.linalg.matvec(s.a, tf.reduce_sum(s.b, 1), transpose_a=True),
    "roll": lambda s: tf.roll(s.a, 1, 0),
    "gather": lambda s: tf.gather(s.a, (tf.reduce_sum(s.k, 1) + 1) % 5 - 1),  # some are out of range
    "branch": lambda s: tf.cond(tf.reduce_sum(s.k) > 0, lambda: tf.sigmoid(s.a), lambda: s.b * 2),
    "int_sum": lambda s: s.k + tf.reduce_sum(s.k, -1, keepdims=True),
    "int_product": lambda s: s.k - tf.reduce_prod(s.k % 1000003, 0),
    "int_power": lambda s: tf.pow(s.k % 13, s.k % 17),
    "int_divide": lambda s: s.k // (s.k % 5 + 2),
    "to_float": lambda s: s.a + tf.cast(s.k % 7, s.a.dtype),
}


def composed(steps, a, b, k):
    state = State(a, b, k)
    for step in steps:
        state = state.after(step(state))
    return {"y": state.a + 0, "n": state.k + 0}


def hostile_feeds(rng):
    for shape, share in [((3, 3), 0.0), ((3, 3), 0.2), ((4, 17), 0.05), ((1, 1), 0.7), ((0, 3), 0), ((2, 0), 0)]:
        floats = np.where(
            rng.random((2, *shape)) < share, rng.choice(HOSTILE, (2, *shape)), rng.normal(size=(2, *shape))
        )
        integers = np.where(rng.random(shape) < share, rng.choice(EXTREME, shape), rng.integers(-9, 9, shape))
        yield {"a": floats[0].astype("f"), "b": floats[1].astype("f"), "k": integers}


def routes(graph, folder):
    """Functions from feeds to outputs."""
    gp.save(graph, folder / "out.onnx", opset=None if graph.analyzed else 22)
    gp.save(graph, folder / "old.onnx", opset=18)
    gp.save(graph, folder / "out", format="savedmodel")
    loaded = tf.saved_model.load(str(folder / "out"))
    return {
        "execute": gp.Session(graph, threads=1).run,
        "onnx": lambda feeds: stock(folder / "out.onnx", feeds),
        "opset 18": lambda feeds: stock(folder / "old.onnx", feeds),
        "savedmodel": lambda feeds: loaded.signatures["serving_default"](**feeds),
    }


def close(a, b, tolerance):
    return np.isclose(a, b, tolerance, tolerance, equal_nan=True)


def check(graph, oracle, names, rng, folder):
    """Cells that rounding decides are left out: those that change in float64, or when the inputs move a little."""
    runs = routes(graph, folder)
    for feeds in hostile_feeds(rng):
        try:
            expected = oracle(feeds)
        except tf.errors.InvalidArgumentError:
            for route, run in runs.items():
                with pytest.raises(Exception, match=r"(?i)rejects|check failed|indices|bounds|range"):
                    run(feeds)
                    pytest.fail(f"{route} answered where TensorFlow raises: {names}")
            continue
        is_stable = np.ones(np.shape(expected["y"]), bool)
        for dtype, factor in [("d", 1), ("f", 1 + 1e-6), ("f", 1 - 1e-6)]:
            moved = feeds | {"a": feeds["a"].astype(dtype) * factor, "b": feeds["b"].astype(dtype) / factor}
            is_stable &= close(oracle(moved)["y"], expected["y"], 1e-4)
        for route, run in runs.items():
            got = {name: np.asarray(array) for name, array in run(feeds).items()}
            where_it_is = f"{route} of {names}"
            np.testing.assert_array_equal(got["n"], expected["n"], where_it_is, strict=True)
            assert got["y"].shape == is_stable.shape, where_it_is
            np.testing.assert_allclose(
                got["y"][is_stable], np.asarray(expected["y"])[is_stable], 1e-2, 1e-2, True, where_it_is
            )


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        yield


@pytest.mark.parametrize("seed", SEEDS)
def test_onnx_programs(seed, tmp_path):
    rng = np.random.default_rng(seed)
    names = rng.choice(list(ONNX_STEPS), 6).tolist()
    ours, numpys = zip(*(ONNX_STEPS[name] for name in names))
    with GraphBuilder() as builder:
        inputs = [builder.input(name, dtype, ["rows", "columns"]) for name, dtype in zip("abk", "ffq")]
        graph = builder.build(composed(ours, *inputs))
    if seed % 2:  # as an author's file, which is not optimized
        onnx.save(to_proto(graph)[0], tmp_path / "in.onnx")
        graph = gp.load(tmp_path / "in.onnx")
    check(graph, lambda feeds: composed(numpys, **feeds), names, rng, tmp_path)


@pytest.mark.parametrize("seed", SEEDS)
def test_tensorflow_programs(seed, tmp_path):
    rng = np.random.default_rng(seed)
    names = rng.choice(list(TENSORFLOW_STEPS), 6).tolist()

    def program(a, b, k):
        return composed([TENSORFLOW_STEPS[name] for name in names], a, b, k)

    module = tf.Module()
    specs = [tf.TensorSpec([None, None], dtype, name) for name, dtype in zip("abk", [tf.float32, tf.float32, tf.int64])]
    module.serve = tf.function(program, input_signature=specs, autograph=False)
    tf.saved_model.save(module, str(tmp_path / "in"), module.serve)

    def eagerly(feeds):
        return program(**{name: tf.constant(array) for name, array in feeds.items()})

    check(gp.load(tmp_path / "in"), eagerly, names, rng, tmp_path)
