"""Outputs are checked before the work, and never take the place of an input."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import graphport as gp
from graphport.schemas.tensorflow import messages
from tests.models import perceptron, saved

TRAIN = "--data d.npz --target y --loss mse"


@pytest.fixture
def contents(run):
    """Fills the folder, and gives a function that reads all that is in it."""
    saved(perceptron(64), "m.onnx")
    saved(perceptron(64), "split.onnx", save_as_external_data=True, location="weights.bin")
    gp.save(gp.load("m.onnx"), "versions/1", "savedmodel")
    np.savez("d.npz", x=np.ones((4, 64), "f"), y=np.ones((4, 64), "f"))
    np.save("x.npy", np.ones((4, 64), "f"))
    Path("link.onnx").symlink_to("m.onnx")
    Path("notes").mkdir()
    Path("notes/todo.txt").touch()
    return lambda: {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(
    "command",
    [
        "execute m.onnx -i d.npz -o m.onnx",
        "execute m.onnx -i d.npz -o d.npz",
        "execute m.onnx -i x=x.npy -o notes/../x.npy",
        "execute split.onnx -i d.npz -o weights.bin",
        "execute versions -i d.npz -o versions/1/variables/variables.index",
        "convert m.onnx m.onnx",
        "convert m.onnx link.onnx",
        "convert versions/1 versions/1",
        "convert versions/1/saved_model.pb versions/1",
        "convert versions versions/1/saved_model.pb",
        "grad m.onnx m.onnx --lower",
        "join m.onnx split.onnx split.onnx",
        f"train m.onnx m.onnx {TRAIN}",
        f"train m.onnx t.onnx {TRAIN} --checkpoint d.npz",
        f"train m.onnx t.onnx {TRAIN} --export-step m.onnx",
    ],
)
def test_no_command_replaces_an_input(command, contents, run):
    before = contents()
    assert "would replace the input" in run(*command.split(), status=1).stderr
    assert contents() == before


@pytest.mark.parametrize(
    ("outputs", "cause"),
    [
        ("notes --to savedmodel", "not empty"),
        ("notes --to onnx", "it is a folder"),
        ("x.npy --to savedmodel", "this is a file"),
        ("x.npy/t.onnx", "Not a directory"),
        (f"new/{'t' * 300}.onnx", "too long"),
        ("t.onnx --checkpoint notes", "it is a folder"),
        ("t.onnx --checkpoint t.onnx", "one would replace the other"),
        ("t.onnx --export-step x.npy/step.onnx", "Not a directory"),
    ],
)
def test_an_unusable_output_is_refused_before_anything_is_read(outputs, cause, contents, run):
    before = contents()
    assert cause in run("train", "missing.onnx", *outputs.split(), *TRAIN.split(), status=1).stderr
    assert contents() == before


def test_a_conversion_may_lie_in_its_source_folder_and_be_repeated(contents, run):
    for _ in range(2):
        run("convert", "versions/1", "versions/1/model.onnx")
    assert gp.load("versions/1/model.onnx").outputs[0].name == "y"


def test_save_spares_the_other_signatures_of_its_source(contents):
    file = Path("versions/1/saved_model.pb")
    model = messages.SavedModel.FromString(file.read_bytes())
    signatures = model.meta_graphs[0].signature_def
    signatures["encode"].CopyFrom(signatures["serving_default"])
    file.write_bytes(model.SerializeToString())
    before = contents()
    for source in "versions/1", "versions":
        with pytest.raises(gp.WriteFailed, match="other signatures"):
            gp.save(gp.load(source), "versions/1")
    assert contents() == before


def test_a_tilde_is_the_home_folder(contents, run, monkeypatch):
    monkeypatch.setenv("HOME", str(Path("notes").absolute()))
    shutil.copy("d.npz", "notes")
    gp.save(gp.load("m.onnx"), "~/n.onnx")
    run("execute", "~/n.onnx", "-i", "~/d.npz", "--output=~/out.npz")
    assert Path("notes/out.npz").exists() and not Path("~").exists()


@pytest.mark.parametrize("stem", ["m" * 250, "模" * 83])
def test_the_longest_names(stem, contents, run):
    run("convert", "m.onnx", f"{stem}.onnx")
    run("convert", f"{stem}.onnx", stem, "--to", "savedmodel")
    run("execute", stem, "-i", "d.npz", "-o", f"{stem}.npz")
    assert np.load(f"{stem}.npz")["y"].shape == (4, 64)
