"""What the commands list: a model's weights and tensors, the known ops, and the commands themselves."""

import json

from tests.models import perceptron, saved


def test_inspect_lists_weights_and_inner_tensors(run):
    saved(perceptron(4, 2), "model.onnx")
    lines = [line.split(maxsplit=1) for line in run("inspect", "model.onnx", "--weights").stdout.splitlines()]
    assert lines[:2] == [["Weights", "(4)"], ["w0", "float32[4, 4]  parameter  dense0"]]
    tensors = json.loads(run("inspect", "model.onnx", "--tensors", "--json").stdout)["tensors"]
    assert tensors[2] == {"port": {"name": "h0", "dtype": "float32", "shape": ["batch", 4]}, "op": "Tanh"}


def test_each_command_has_its_own_help(run):
    listing = run("--help").stdout
    assert "convert   Convert a model" in listing
    assert "train     Fine-tune a model" in listing


def test_ops_says_that_backprop_ops_have_no_names(run):
    listing = json.loads(run("ops", "--json").stdout)
    own = {op["name"]: op for op in listing["own"]}
    assert (own["lrn_bp"]["onnx"], own["lrn_bp"]["tensorflow"], own["lrn_bp"]["backprop"]) == (None, None, True)
    assert own["squaredsubtract"]["tensorflow"] == "SquaredDifference"
    assert "Conv2D" in listing["tensorflow_import"]
    assert "lrn_bp" in run("ops").stdout


def test_ops_lists_what_each_format_covers(run):
    listing = json.loads(run("ops", "--json").stdout)
    assert "GravesLSTM" in listing["dl4j_import"]
    assert "lstmLayer" in listing["samediff_import"]
    assert "Conv" in listing["tflite_export"]
    assert "StringConcat" not in listing["tflite_export"]
