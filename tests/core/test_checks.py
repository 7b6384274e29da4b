"""A failed check stops a run on every route, and a check that holds changes nothing."""

import numpy as np
import pytest

import graphport as gp
from graphport.ir import arange, cond, constant, loop
from graphport.maths.checks import checked, non_negative
from tests.models import stock

SAMPLES = [
    np.array([-0.0, np.nan, np.inf], np.float32),
    np.array([[np.iinfo(np.int64).max, -1]]),
    np.array([200], np.uint8),
    np.array([True, False]),
    np.array("text", object),
    np.array([["a"], [""]], object),
    np.zeros((0, 2), np.float64),
]


def guarded(sample):
    with gp.GraphBuilder() as builder:
        x = builder.input("x", sample.dtype, sample.shape)
        ok = builder.input("ok", bool, [None])
        with builder.labeled("layer"):
            return builder.build({"y": checked(x, ok, "it isn't [so]")})


@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_a_check_passes_its_tensor_on_or_names_node_and_cause(sample):
    session = gp.Session(guarded(sample))
    for ok in ([True, True], []):
        y = session.run({"x": sample, "ok": np.array(ok, bool)})["y"]
        assert repr(y.tolist()) == repr(sample.tolist())
    with pytest.raises(gp.InvalidInput, match=r"node 'layer' .*rejects these inputs: it isn't \[so\]$"):
        session.run({"x": sample, "ok": np.array([True, False])})


def test_a_written_file_fails_on_stock_onnxruntime_unless_it_is_stripped(tmp_path):
    feeds = {"x": SAMPLES[0], "ok": np.array([False])}
    graph = guarded(SAMPLES[0])
    gp.save(graph, tmp_path / "m.onnx")
    with pytest.raises(Exception, match="it isn't"):
        stock(tmp_path / "m.onnx", feeds)
    for source in (graph, gp.load(tmp_path / "m.onnx")):
        np.testing.assert_array_equal(gp.Session(gp.strip_checks(source)).run(feeds)["y"], SAMPLES[0])


def test_a_written_savedmodel_fails_in_tensorflow(tmp_path):
    tf = pytest.importorskip("tensorflow")
    gp.save(guarded(SAMPLES[0]), tmp_path / "m", "savedmodel")
    model = tf.saved_model.load(str(tmp_path / "m"))
    run = model.signatures["serving_default"]
    np.testing.assert_array_equal(run(x=tf.constant(SAMPLES[0]), ok=tf.constant([True]))["y"], SAMPLES[0])
    with pytest.raises(tf.errors.InvalidArgumentError):
        run(x=tf.constant(SAMPLES[0]), ok=tf.constant([False]))


def test_what_constants_or_ops_prove_is_not_checked():
    with gp.GraphBuilder() as builder:
        x = builder.input("x", np.float32, [None])
        steps = arange(x.dim(0)) * 2
        assert non_negative(steps, "steps") == steps
        assert checked(x, constant([True]), "never") == x
        assert non_negative(steps - 1, "steps").value.producer().op_type == "check"


def test_a_check_that_must_fail_waits_until_its_branch_runs():
    with gp.GraphBuilder() as builder:
        x = builder.input("x", np.float32, [])

        def step(i, y):
            return None, cond(y > 2, lambda: [checked(y, constant(False), "too large")], lambda: [y + 1]), []

        session = gp.Session(builder.build({"y": loop(step, [x], trips=2)[0]}))
    assert session.run({"x": np.float32(0)})["y"] == 2
    with pytest.raises(gp.InvalidInput, match="too large"):
        session.run({"x": np.float32(2)})


def test_gradients_pass_through_a_check():
    with gp.GraphBuilder() as builder:
        x = builder.input("x", np.float32, [2])
        graph = builder.build({"y": (checked(x, x > 0, "x must be positive") ** 2).sum()})
    results = gp.Session(gp.grad(graph, wrt=["x"])).run({"x": np.array([1, 3], np.float32)})
    np.testing.assert_allclose(list(results.values())[-1], [2, 6])
