import os
from pathlib import Path

import numpy as np
import pytest

from tests.models import model, perceptron, saved, stock


@pytest.fixture
def x(run, rng):
    saved(perceptron(4), "m.onnx")
    return rng.normal(size=(10, 4)).astype("f")


def expected(x):
    return stock(perceptron(4), {"x": x})["y"]


SAVERS = {
    "npz": lambda x: np.savez("in.npz", x=x, labels=x[:, 0]) or "in.npz",
    "unnamed npz": lambda x: np.savez_compressed("in.npz", x) or "in.npz",
    "named npy": lambda x: np.save("a=b é.npy", x) or "x=a=b é.npy",
    "sole npy": lambda x: np.save("in.npy", x) or os.rename("in.npy", "IN.NPY") or "IN.NPY",  # noqa: PTH104
    "fortran": lambda x: np.save("in.npy", np.asfortranarray(x)) or "in.npy",
    "fortran npz": lambda x: np.savez("in.npz", x=np.asfortranarray(x)) or "in.npz",
    "float64": lambda x: np.save("in.npy", x.astype(">f8")) or "in.npy",
}


@pytest.mark.parametrize("batches", [[], ["--batch-size", 4]])
@pytest.mark.parametrize("way", SAVERS)
def test_data_as_people_save_it(way, batches, x, run):
    run("execute", "m.onnx", "-i", SAVERS[way](x), "-o", "out.npz", *batches)
    np.testing.assert_allclose(np.load("out.npz")["y"], expected(x), atol=1e-6, strict=True)


@pytest.mark.parametrize("literal", ["[[1, 0.5, -2, 0]]", "1,.5,-2.,0", "(1, 5e-1, -2, +0)"])
def test_literals(literal, x, run):
    run("execute", "m.onnx", "-i", f"x={literal}", "-o", "out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), expected(np.float32([[1, 0.5, -2, 0]])))


def test_strings_of_different_widths_join_up(run):
    saved(model("g (string[n] a, string b) => (string[n] y) { y = StringConcat(a, b) }"), "m.onnx")
    np.save("a.npy", ["x", "y", "café au lait"])
    run("execute", "m.onnx", "-i", "a=a.npy", "-i", "b=, please", "-o", "out.npz", "--batch-size", 2)
    assert np.load("out.npz")["y"].tolist() == ["x, please", "y, please", "café au lait, please"]


@pytest.mark.parametrize("size", [1, 4])
def test_a_fixed_batch_size_is_filled_up(size, x, run):
    np.save("x.npy", x)
    run("execute", "m.onnx", "--shape", f"x={size},4", "-i", "x.npy", "-o", "out.npz", "--batch-size", size)
    np.testing.assert_allclose(np.load("out.npz")["y"], expected(x), atol=1e-6)


def test_an_output_without_rows_is_not_batched(x, run):
    saved(model("g (float[n, 4] x) => (float y) { y = ReduceSum <keepdims = 0> (x) }"), "sum.onnx")
    np.save("x.npy", x)
    assert (
        "'y' has no row" in run("execute", "sum.onnx", "-i", "x.npy", "-o", "o.npz", "--batch-size", 4, status=1).stderr
    )
    assert sorted(path.name for path in Path().iterdir()) == ["m.onnx", "sum.onnx", "x.npy"]


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("x=gone.npy", "No such file"),
        ("m.onnx", "not a NumPy file"),
        ("x=objects.npy", "pickled"),
        ("x=cut.npy", "truncated"),
        ("x=[1, 2", "nor a literal"),
        ("x=1,2,3", "must have the shape [batch, 4]"),
        ("z=1", "no input called 'z'"),
    ],
)
def test_bad_data(spec, cause, x, run):
    np.save("objects.npy", np.array([{}]))
    np.save("cut.npy", x)
    os.truncate("cut.npy", 150)
    message = run("execute", "m.onnx", "-i", spec, status=1).stderr
    assert message.startswith("InvalidInput: ")
    assert cause in message


def test_random_inputs_inner_outputs_and_profile(x, run):
    printed = run("execute", "m.onnx", "--random", "--outputs", "h0,a1", "--profile").stdout
    assert all(text in printed for text in ("h0: float32[2, 4]", "a1: float32[2, 4]", "Time by op", " ms "))
    assert run("execute", "m.onnx", "--random").stdout == run("execute", "m.onnx", "--random").stdout


@pytest.mark.parametrize(
    "arguments", [["execute"], ["execute", "m.onnx", "--shape", "1,4"], ["convert", "m.onnx"], ["compare", "m.onnx"]]
)
def test_wrong_usage_has_its_own_status(arguments, x, run):
    assert "Usage:" in run(*arguments, status=2).stderr


@pytest.mark.parametrize(("given", "length"), [([], 16), (["-i", "past=[[1,2,3]]"], 11)])
def test_random_inputs_keep_to_a_sum_of_dimensions(given, length, run):
    text = """g (float[n, new] x, float[n, "old + new"] mask, float[n, old] past) => (float[n, m] y) {
        all = Concat<axis = 1>(past, x) y = Mul(all, mask) }"""
    assert f", {length}]" in run("execute", saved(model(text), "m.onnx"), "--random", *given).stdout


def test_missing_data_is_met_with_the_ways_to_give_it(run, x):
    assert "Give it with -i, or make it up with --random" in run("execute", "m.onnx", status=1).stderr
    assert "text=WORDS" in run("execute", "m.onnx", "-i", "What a lovely day", status=1).stderr
