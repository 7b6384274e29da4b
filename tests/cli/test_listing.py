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
