"""A loaded model's variables, and their gradients."""

import numpy as np
import pytest

import graphport as gp
from tests.export_cases.one_op import assert_same, model_of
from tests.export_cases.programs import PROGRAMS
from tests.export_cases.rows import LAYERS
from tests.models import model, stock
from tests.tensorflow_export.helper import loaded, ops_in, serve, tf

QUICK = ("Conv", "ConvTranspose", "GRU", "LayerNormalization", "MaxPool")


def assert_gradients_match_differences(saved, feeds, rng):
    """Along one random direction in the float inputs and the variables."""
    inputs = {name: tf.Variable(x) for name, x in feeds.items()}
    varied = [v for v in (*inputs.values(), *saved.variables) if v.dtype == tf.float32 and v.trainable]

    def total():
        results = saved.signatures["serving_default"](**{name: x.value() for name, x in inputs.items()})
        return sum(tf.reduce_sum(tf.sin(tf.cast(y, tf.float64))) for y in results.values() if y.dtype == tf.float32)

    with tf.GradientTape() as tape:
        loss = total()
    gradients = tape.gradient(loss, varied)
    steps, ends = [rng.normal(0, 4e-5, v.shape).astype("f") for v in varied], []
    for factor in (1, -2):
        for variable, step in zip(varied, steps):
            variable.assign_add(factor * step)
        ends.append(float(total()))
    terms = np.concatenate([np.ravel(tf.convert_to_tensor(g) * step) for g, step in zip(gradients, steps)])
    assert abs(terms.sum() - (ends[0] - ends[1]) / 2) < 0.03 * np.linalg.norm(terms) + 1e-6


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case.op_type in QUICK else pytest.mark.slow) for case in LAYERS], ids=str
)
def test_layer_gradients(case, rng, tmp_path):
    proto, feeds = model_of(case, rng, dynamic=False)
    assert_gradients_match_differences(loaded(proto, tmp_path), feeds, rng)


@pytest.mark.parametrize("name", ["nested", "scan"])
def test_gradients_through_control_flow(name, rng, tmp_path):
    proto, feeds = PROGRAMS[name]
    assert_gradients_match_differences(loaded(proto, tmp_path), feeds, rng)


@pytest.fixture
def network(rng):
    shapes = {
        "conv.weight": (4, 3, 3, 3),
        "scale": 4,
        "shift": 4,
        "mean": 4,
        "depthwise": (4, 1, 3, 3),
        "slope": (4, 1, 1),
    }
    return model(
        """g (float[n, 3, 8, 8] x) => (float[n, 4] y) {
            c = Conv<pads=[1, 1, 1, 1]>(x, "conv.weight")  b = BatchNormalization(c, scale, shift, mean, variance)
            r = PRelu(b, slope)  d = Conv<group=4, pads=[1, 1, 1, 1]>(r, depthwise)  s = Add(d, r)  h = Mul(s, half)
            p = MaxPool<kernel_shape=[2, 2]>(h)  a = GlobalAveragePool(p)  y = Flatten(a) }""",
        **{name: rng.normal(size=shape).astype("f") for name, shape in shapes.items()},
        variance=np.ones(4, "f"),
        half=np.float32(0.5),
    )


def test_weights_are_variables_in_tensorflows_layout(network, tmp_path):
    variables = {v.name: v for v in loaded(network, tmp_path).variables}
    assert {name: (tuple(v.shape), v.trainable) for name, v in variables.items()} == {
        "conv.weight:0": ((3, 3, 3, 4), True),
        "scale:0": ((4,), True),
        "shift:0": ((4,), True),
        "mean:0": ((4,), False),
        "variance:0": ((4,), False),
        "depthwise:0": ((3, 3, 4, 1), True),
        "slope:0": ((1, 1, 4), True),
    }
    np.testing.assert_array_equal(
        variables["conv.weight:0"], gp.load(network).weights["conv.weight"].transpose(2, 3, 1, 0)
    )


def test_only_the_input_is_transposed(network, tmp_path):
    gp.save(gp.load(network), tmp_path / "model.pb")
    assert ops_in(tmp_path / "model.pb").count("Transpose") == 1


def test_a_tied_weight_stays_one_variable(rng, tmp_path):
    text = "g (int64[n] ids) => (float[n, 5] y) { e = Gather(table, ids)  t = Transpose(table)  y = MatMul(e, t) }"
    proto, feeds = model(text, table=rng.normal(size=(5, 3)).astype("f")), {"ids": np.array([1, 4])}
    saved = loaded(proto, tmp_path)
    assert [v.name for v in saved.variables] == ["table:0"]
    assert_same(serve(saved, feeds), stock(proto, feeds))


def test_a_trained_model_can_be_saved_again_and_read_back(network, rng, tmp_path):
    saved, feeds = loaded(network, tmp_path / "before"), {"x": rng.normal(size=(2, 3, 8, 8)).astype("f")}
    saved.variables[0].assign(saved.variables[0] * 2)
    tf.saved_model.save(saved, str(tmp_path / "after"), signatures=saved.signatures)
    assert_same(gp.Session(gp.load(tmp_path / "after")).run(feeds), serve(saved, feeds))
