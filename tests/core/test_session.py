import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphport as gp
from tests.models import model, perceptron, stock


def identity(kind, shape="n"):
    return gp.Session(gp.load(model(f"g ({kind}[{shape}] x) => ({kind}[{shape}] y) {{ y = Identity(x) }}")))


@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [
        ("float", np.float64([0.1, np.nan]), np.float32([0.1, np.nan])),
        ("float", [1, 2], np.float32([1, 2])),
        ("float", np.array([1, 2], ">f4"), np.float32([1, 2])),
        ("float", np.float32([1, 2, 3, 4])[::-2], np.float32([4, 2])),
        ("int32", np.float64([3, -1]), np.int32([3, -1])),
        ("bool", [0, 1], np.array([False, True])),
        ("string", np.array(["é", ""]), np.array(["é", ""], object)),
        ("string", np.array(["é".encode()]), np.array(["é"], object)),
        ("string", np.array([b"a", "b"], object), np.array(["a", "b"], object)),
    ],
)
def test_inputs_are_converted(kind, given, expected):
    np.testing.assert_array_equal(identity(kind).run({"x": given})["y"], expected, strict=True)


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        ("int32", [2**31]), ("int64", [1.5]), ("int64", [np.nan]), ("uint8", [-1]), ("uint64", [-1]), ("bool", [2]),
        ("int64", np.uint64([2**63])), ("float", [2**24 + 1]), ("float", [1e300]), ("float", [1j]), ("float", ["1"]),
        ("float", [[1], [1, 2]]), ("string", [1]), ("string", [b"\xff"]), ("float", [None]),
    ],
)  # fmt: skip
def test_a_cast_that_would_change_a_value_is_refused(kind, given):
    with pytest.raises(gp.InvalidInput, match="'x'"):
        identity(kind).run({"x": given})


def test_every_misfit_is_reported_at_once():
    session = gp.Session(gp.load(model("g (float[2] a, float[2] b) => (float[2] y) { y = Add(a, b) }")))
    with pytest.raises(
        gp.InvalidInput, match=r"(?s)shape \[2\], not \[3\].*no input called 'c'.*No data .* b: float32"
    ):
        session.run({"a": [1, 2, 3], "c": [1]})


def test_a_failure_at_run_time_names_its_node():
    proto = model("g (int64[1] i) => (float[1] y) { [lookup] y = Gather(w, i) }", w=np.ones(3, "f"))
    with pytest.raises(gp.InvalidInput, match=r"'lookup' \(Gather\).*idx=7"):
        gp.Session(gp.load(proto)).run({"i": [7]})


def test_an_empty_batch_does_not_reach_the_op_that_would_abort_on_it():
    text = "g (float[2, n, 1] x) => (float[2, 1, n, 1] y) { [cell] y = LSTM <hidden_size = 1> (x, w, w) }"
    session = gp.Session(gp.load(model(text, w=np.ones((1, 4, 1), "f"))))
    assert session.run({"x": np.ones((2, 0, 1), "f")})["y"].shape == (2, 1, 0, 1)


def test_an_input_with_a_default_may_be_fed():
    session = gp.Session(
        gp.load(model("g (float[1] x, float[1] w) => (float[1] y) { y = Add(x, w) }", w=np.ones(1, "f")))
    )
    assert (session.run({"x": [1]}), session.run({"x": [1], "w": [5]})) == ({"y": [2]}, {"y": [6]})


def test_a_missing_provider_is_an_error():
    with pytest.raises(gp.Unsupported, match=r"'Imaginary' is not available.*CPUExecutionProvider"):
        gp.Session(gp.load(perceptron()), provider="Imaginary")


def test_one_session_serves_many_threads_and_survives_pickling(rng):
    b = gp.GraphBuilder()
    x = b.input("x", "float32", ["n", 64])
    session = gp.Session(b.build({"y": gp.ops.cubederivative(x + 1) - b.weight("w", np.ones((1, 64), "f"))}))
    session = pickle.loads(pickle.dumps(session))
    batches = [rng.random((rows, 64), "f") for rows in [1, 20_000] * 6]  # the lowering and the kernel by turns
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda x: session.run({"x": x})["y"], batches))
    for x, y in zip(batches, results):
        np.testing.assert_allclose(y, 3 * (x + 1) ** 2 - 1, rtol=1e-5)


def test_the_library_never_changes_a_graph(rng, tmp_path):
    graph, feeds = gp.load(perceptron()), {"x": rng.random((1, 128), "f")}
    gp.save(graph, tmp_path / "before.gport")
    gp.save(gp.grad(graph), tmp_path / "other.onnx", lower=True, opset=17)
    np.testing.assert_array_equal(gp.Session(graph).run(feeds)["y"], stock(perceptron(), feeds)["y"])
    gp.save(graph, tmp_path / "after.gport")
    assert (tmp_path / "before.gport").read_bytes() == (tmp_path / "after.gport").read_bytes()


def test_nothing_heavy_loads_until_it_is_needed_and_telemetry_is_off():
    program = """
import os, sys
del os.environ["ORT_DISABLE_TELEMETRY"]
import graphport as gp, graphport.cli
assert not {"numpy", "onnx", "onnxruntime", "numba"} & set(sys.modules)
gp.ops.cubederivative([1.0, 2.0])
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1" and not {"numba", "tensorflow", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
