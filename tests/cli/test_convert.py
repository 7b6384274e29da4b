"""`convert`: odd names, and outputs that appear whole or not at all."""

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import graphport as gp
from graphport.exporter import onnx as onnx_exporter
from tests.models import model, perceptron, saved, stock

OUTPUTS = {"out.onnx": [], "out.gport": [], "out.pb": [], "out": ["--to", "savedmodel"]}
X = {"x": np.linspace(-1, 1, 256, dtype="f").reshape(2, 128)}


def result(path):
    return next(iter(gp.Session(gp.load(path)).run(X).values()))


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["mön modèle [v2].ONNX", "new folder/m.GPORT", "m.PBTXT"])
def test_names_as_people_choose_them(name, run):
    run("convert", saved(perceptron(), "Réseau 1.ONNX"), name)
    np.testing.assert_allclose(result(name), stock(perceptron(), X)["y"], atol=1e-5)


def test_a_saved_model_by_its_file_or_its_serving_folder(run):
    for version in 9, 10:
        run("convert", saved(perceptron(seed=version), "m.onnx"), f"serving/{version}", "--to", "savedmodel")
    assert "version 10" in run("convert", "serving", "newest.onnx").stderr
    run("convert", "serving/9/saved_model.pb", "ninth.onnx")
    for path, seed in ("newest.onnx", 10), ("ninth.onnx", 9):
        np.testing.assert_allclose(result(path), stock(perceptron(seed=seed), X)["y"], atol=1e-5)


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_full_disk_leaves_the_old_output(name, run):
    run("convert", saved(perceptron(seed=1), "old.onnx"), name, *OUTPUTS[name])
    saved(perceptron(), "new.onnx")
    before, limits = contents(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        message = run("convert", "new.onnx", name, *OUTPUTS[name], status=1).stderr
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert message.startswith(f"WriteFailed: Cannot write {name}")
    assert contents() == before


KILLER = """
import os, signal, sys
import graphport as gp
from graphport.exporter import onnx
onnx.LARGEST_FILE = 0
graph, countdown = gp.load("new.onnx"), int(sys.argv[1])

def kill_at_the_next_step(event, arguments):
    global countdown
    if event in ("os.rename", "os.remove", "shutil.rmtree") and "out" in str(arguments[0]):
        countdown -= 1
        if countdown < 0:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_at_the_next_step)
gp.save(graph, sys.argv[2], sys.argv[3])
"""


@pytest.mark.parametrize(("name", "format", "steps"), [("out.onnx", "onnx", [0, 3, 4]), ("out", "savedmodel", [0])])
def test_a_kill_leaves_one_whole_model_though_it_has_several_files(name, format, steps, run, monkeypatch):
    monkeypatch.setattr(onnx_exporter, "LARGEST_FILE", 0)
    saved(perceptron(), "new.onnx")
    either = [stock(perceptron(seed=seed), X)["y"] for seed in (0, 1)]
    for step in steps:
        gp.save(gp.load(perceptron(seed=1)), name, format)
        assert subprocess.run([sys.executable, "-c", KILLER, str(step), name, format]).returncode == -signal.SIGKILL
        assert any(np.allclose(result(name), y, atol=1e-5) for y in either)


def test_external_data_is_chosen_by_size_and_replaced_with_its_model(run, monkeypatch):
    monkeypatch.setattr(onnx_exporter, "LARGEST_FILE", 100_000)
    for seed in 1, 0:
        assert "keep it beside" in run("convert", saved(perceptron(seed=seed), "m.onnx"), "out.onnx").stderr
    assert len(list(Path().glob("out.onnx.*.data"))) == 1
    np.testing.assert_array_equal(stock("out.onnx", X)["y"], stock(perceptron(), X)["y"])


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_folder_that_is_not_a_model_is_never_replaced(name, run):
    Path(name).mkdir()
    Path(name, "thesis.txt").write_text("Years of work")
    run("convert", saved(perceptron(4), "m.onnx"), name, *OUTPUTS[name], status=1)
    assert os.listdir(name) == ["thesis.txt"]  # noqa: PTH208


@pytest.mark.parametrize("options", [[], ["--lower"]])
@pytest.mark.parametrize("format", ["onnx", "graphdef", "savedmodel", "gport"])
def test_validate_and_convert_agree(format, options, run):
    b = gp.GraphBuilder()
    gp.save(b.build({"y": gp.ops.cubederivative(b.input("x", "float32", [2]))}), "m.gport")
    status = int(format != "gport" and not options)
    report = json.loads(run("validate", "m.gport", "--to", format, "--json", *options, status=status).stdout)
    message = run("convert", "m.gport", "out", "--to", format, *options, status=status).stderr
    assert [problem["code"] for problem in report["problems"]] == ["NoOpNameFound"] * status
    assert message.startswith("NoOpNameFound: No ") == bool(status) != Path("out").exists()


@pytest.mark.parametrize("terminal", [True, False])
def test_a_slow_job_shows_progress_only_on_a_terminal(terminal, tmp_path):
    program = "import graphport.cli, graphport.progress; graphport.progress._PATIENCE = 0; graphport.cli.main()"
    source, (reader, writer) = saved(perceptron(), tmp_path / "m.onnx"), os.openpty() if terminal else os.pipe()
    command = [sys.executable, "-c", program, "convert", source, tmp_path / "m.pb"]
    subprocess.run(command, stderr=writer, check=True)
    os.write(writer, b".")
    assert (b"Rewriting  [" in os.read(reader, 4096)) == terminal


def test_the_opset_that_onnx_writes_by_default_just_works(run):
    import onnx

    run(
        "convert",
        saved(model("g (float[2] x) => (float[2] y) { y = Neg(x) }", onnx.defs.onnx_opset_version()), "m.onnx"),
        "out.onnx",
    )
    assert stock("out.onnx", {"x": np.float32([1, 2])})["y"].tolist() == [-1, -2]


def test_a_format_without_metadata_says_which_labels_it_drops(run):
    proto = perceptron(width=2)
    proto.metadata_props.add(key="labels", value='["cat", "dog"]')
    assert "cat, dog" in run("convert", saved(proto, "m.onnx"), "m.tflite").stderr
    assert "cat, dog" not in run("convert", "m.onnx", "m.gport").stderr
