"""The formats together: whatever is read goes through every command, and into every format that is written."""

import json

import numpy as np
import pytest

import graphport as gp
from graphport import formats
from graphport.ir.names import resolve

CASES = {
    "checkpoint": "models/tf1_checkpoint_mlp",
    "dl4j": "dl4j/mlp_moon_2020",
    "graphdef": "models/tf1_pbtxt_cnn",
    "keras": "keras/keras_sequential",
    "samediff": "samediff/mlp_moon",
    "savedmodel": "models/tf1_saved_model_cnn",
    "tfjs": "real/tfjs_layers_gru",
    "tflite": "tflite/tflite_sequential_float32",
}


class Case:
    """A model, with what its own framework gave."""

    def __init__(self, folder):
        self.folder = folder
        self.facts = json.loads((folder / "case.json").read_text())
        self.model = folder / self.facts["model"]
        self.graph = gp.load(self.model, self.facts["inputs"], self.facts["outputs"])

    def check(self, path):
        graph = gp.load(path)
        (given,) = np.load(self.folder / "inputs.npz").values()
        results = gp.Session(graph, threads=1).run({graph.inputs[0].name: given})
        for name, expected in np.load(self.folder / "expected.npz").items():
            result = results[resolve(name, results)]
            np.testing.assert_allclose(result, expected, self.facts["rtol"], self.facts["atol"], err_msg=path)


@pytest.fixture(params=CASES)
def case(request, shared):
    found = Case(shared / "cases" / CASES[request.param])
    assert found.graph.origin == request.param
    return found


def test_every_format_takes_part():
    assert {*CASES, *formats.WRITABLE} == set(formats.READABLE)


def test_a_model_keeps_its_results_in_every_format(case, run):
    for format in formats.WRITABLE:
        gp.save(case.graph, path_for(format, "out"), format)
        case.check(path_for(format, "out"))


def test_every_command_reads_every_format(case, run):
    output = case.graph.outputs[0].name
    part = [case.model, "--outputs", output]
    assert json.loads(run("inspect", *part, "--json", "--html", "page.html").stdout)["parameters"] > 0
    assert gp.inspect(case.model, outputs=[output]).outputs[0].dtype == case.graph.outputs[0].dtype
    run("validate", *part, "--to", "tflite")
    run("execute", *part, "-i", case.folder / "inputs.npz", "-o", "found.npz")
    run("compare", *part, "found.npz", "-i", case.folder / "inputs.npz")
    run("grad", *part, "gradients.onnx", "--lower")
    assert gp.load("gradients.onnx").outputs[-1].name.endswith("_grad")


def test_a_model_can_be_cut_at_a_tensor_that_its_file_does_not_name(shared, run):
    case = Case(shared / "cases" / CASES["dl4j"])
    tensors = json.loads(run("inspect", case.model, "--tensors", "--json").stdout)["tensors"]
    softmax = [tensor["op"] for tensor in tensors].index("Softmax")
    logits = tensors[softmax - 1]["port"]["name"]

    run("convert", case.model, "logits.onnx", "--outputs", logits)
    run("convert", case.model, "softmax.onnx", "--inputs", logits)
    assert list(gp.inspect("softmax.onnx").ops) == ["Softmax"]
    run("join", "logits.onnx", "softmax.onnx", "whole.onnx")
    case.check("whole.onnx")
    assert "no tensor called 'nowhere'" in run("convert", case.model, "x.onnx", "--outputs", "nowhere", status=1).stderr


def test_a_transposed_tensor_can_be_named_though_it_has_commas(shared, run):
    run("convert", shared / "cases/keras/h5v2_mobile/model.h5", "m.onnx")
    run("convert", "m.onnx", "part.onnx", "--outputs", "re_lu@0,3,1,2,dense")
    assert [port.name for port in gp.load("part.onnx").outputs] == ["re_lu@0,3,1,2", "dense"]


@pytest.mark.parametrize(
    "case_name, command",
    [
        ("tflite_mobile_int8", ["train", "--data", "x.npz", "--new-head", 2]),
        ("tflite_mobile_int8float", ["train", "--data", "x.npz"]),
        ("tflite_mobile_int8float", ["convert", "--quantize", "dynamic"]),
    ],
)
def test_a_job_that_takes_floats_says_how_to_get_them(shared, run, case_name, command):
    path = shared / "cases/tflite" / case_name / "model.tflite"
    assert "--dequantize, for `convert` or `train`" in run(*command, path, "out.onnx", status=1).stderr


def test_a_quantized_model_trains_as_floats(shared, run, rng):
    path = shared / "cases/tflite/tflite_mobile_int8/model.tflite"
    (port,) = gp.load(path).inputs
    np.savez("x.npz", **{port.name: rng.random((4, *port.shape[1:]), "f")}, label=[0, 1, 0, 1])
    run("train", path, "out.onnx", "--data", "x.npz", "--new-head", 2, "--dequantize")
    after = gp.load("out.onnx")
    assert [port.dtype for port in (*after.inputs, *after.outputs)] == [np.float32] * 2
    assert after.outputs[0].shape[-1] == 2


def test_a_new_head_replaces_the_classifier_of_a_quantized_model(shared):
    quantized = gp.load(shared / "cases/tflite/tflite_mobile_int8float/model.tflite")
    for graph in (quantized, gp.dequantize(quantized)):
        assert gp.new_head(graph, 3).weights["head/weight"].shape == (48, 3)  # not (5, 3), on the old classes


def test_a_new_head_replaces_a_convolution_that_scores_the_classes(shared):
    xception = gp.load(shared / "cases/real/h5_emotion_xception/model.h5")  # a 3×3 convolution, a mean and a softmax
    assert gp.new_head(xception, 3).weights["head/weight"].shape == (128, 3)


def path_for(format, stem):
    suffixes = formats.FORMATS[format].suffixes
    return stem + suffixes[0] if suffixes else f"{stem}_{format}"
