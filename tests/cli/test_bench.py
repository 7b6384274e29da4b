import json

from tests.models import model, perceptron, saved


def test_models_are_measured_side_by_side(run):
    saved(perceptron(), "m.onnx")
    run("convert", "m.onnx", "m.pb")
    found = json.loads(run("bench", "m.onnx", "m.pb", "--threads", 1, "--json").stdout)["models"]
    assert [each["model"] for each in found] == ["m.onnx", "m.pb"]
    for each in found:
        assert 0 < each["p50"] <= each["p90"] <= each["p99"]
        assert each["inputs"][0].endswith("float32[2, 128]")


def test_a_refusal_comes_back_from_the_other_process(run):
    saved(model("g (float[2] x) => (float[2] y) { y = Mystery(x) }"), "m.onnx")
    assert "Mystery" in run("bench", "m.onnx", status=1).stderr
