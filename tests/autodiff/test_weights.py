"""Which weights are differentiated and trained by default."""

import numpy as np
import pytest

import graphport as gp
from graphport.autodiff import differentiable_copy, parameters
from tests.models import model

_RANDOM = np.random.default_rng(0)
_ANGLES = np.arange(4)[:, None] * [1, 0.1]
WEIGHTS = {
    **{name: _RANDOM.uniform(0.5, 1, 4) for name in ("a", "b", "m", "v")},
    **{name: _RANDOM.normal(size=(4, 4)) for name in ("w", "learned")},
    "column": _RANDOM.normal(size=(4, 1)),
    "one": [0.3],
    "eps": 1e-3,
    "logit_scale": 2.6,
    "scales": [1, 2],
    "zeros": np.zeros(4),
    "forget": [0, 1, 0, 0],
    "lower": np.tril(np.ones((4, 4)), -1),
    "hidden": np.triu(np.full((4, 4), -np.inf), 1),
    "waves": np.c_[np.sin(_ANGLES), np.cos(_ANGLES)],
    "running_mean": _RANDOM.normal(size=4),
}
INVERSE = "s = Add(v, eps) r = Sqrt(s) i = Reciprocal(r) k = Mul(i, a) p = Mul(x, k)"

ROWS = {
    "batch_norm": ("y = BatchNormalization(x, a, b, m, v)", "a b"),
    "keras_batch_norm": (f"{INVERSE} n = Neg(m) q = Mul(n, k) t = Add(q, b) y = Add(p, t)", "a b"),
    "tensorflow_batch_norm": (f"{INVERSE} q = Mul(m, k) t = Sub(b, q) y = Add(p, t)", "a b"),
    "plain_batch_norm": ("c = Sub(x, m) s = Add(v, eps) r = Sqrt(s) n = Div(c, r) p = Mul(n, a) y = Add(p, b)", "a b"),
    "weight_norm": ("n = ReduceL2(w) u = Div(w, n) s = Mul(u, a) y = MatMul(x, s)", "a w"),
    "negated_exponential": ("e = Exp(a) n = Neg(e) y = Mul(x, n)", "a"),
    "scale_factor": ("p = MatMul(x, w) q = Mul(p, one) y = Add(q, eps)", "w"),
    "bias_of_one_unit": ("p = MatMul(x, column) y = Add(p, one)", "column one"),
    "named_scalar": ("y = Mul(x, logit_scale)", "logit_scale"),
    "slope": ("y = PRelu(x, one)", "one"),
    "untrained": ("p = Add(x, zeros) y = Add(p, forget)", "zeros forget"),
    "masks": ("p = Mul(x, lower) q = Add(p, hidden) y = Mul(q, forget)", ""),
    "positions": ("p = Add(x, waves) y = Add(p, learned)", "learned"),
    "settings": ("y = Resize(x, , scales)", ""),
    "named_buffer": ("y = Add(x, running_mean)", ""),
    "behind_a_flat_op": ("p = Mul(x, a) s = Sign(p) y = Mul(s, b)", "b"),
    "in_a_branch": (
        "c = Constant<value = bool {1}>() y = If(c) <then_branch = t () => (float[4, 4] p) { p = MatMul(x, w) }, "
        "else_branch = e () => (float[4, 4] q) <float[4] inner = {1, 2, 3, 4}> { q = Add(x, inner) }>",
        "w inner",
    ),
}


def prepared(nodes):
    weights = {name: np.float32(array) for name, array in WEIGHTS.items()}
    return differentiable_copy(gp.load(model(f"g (float[4, 4] x) => (float[?, ?] y) {{ {nodes} }}", **weights)))


@pytest.mark.parametrize(("nodes", "expected"), ROWS.values(), ids=ROWS)
def test_only_parameters_are_chosen(nodes, expected):
    assert set(parameters(prepared(nodes))) == set(expected.split())


def test_metadata_overrules_the_role():
    graph = prepared("p = MatMul(x, w) y = Mul(p, eps)")
    for name, trainable in (("w", "false"), ("eps", "true")):
        graph.model.graph.initializers[name].metadata_props["trainable"] = trainable
    assert parameters(graph) == ["eps"]


@pytest.mark.parametrize("name", ["keras_cnn_mobile", "keras_unet_bilinear"])
def test_statistics_are_told_apart_without_names_or_metadata(name, shared):
    graph = gp.load(shared / "cases" / "models" / name / "saved_model")
    expected = {f"w{i}" for i, name in enumerate(graph.weights) if "moving" not in name}
    for i, weight in enumerate(list(graph.model.graph.initializers.values())):
        weight.name = f"w{i}"
        weight.metadata_props.clear()
    assert set(parameters(graph)) == expected
