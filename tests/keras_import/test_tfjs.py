"""TensorFlow.js models, against what TensorFlow.js computed for them. tools/make_tfjs_fixtures.py makes the files."""

import base64
import json
import shutil

import numpy as np
import pytest

import graphport as gp
from tests.models import stock
from tests.paths import FIXTURES

RECORDED = FIXTURES / "tfjs"


def check(folder, scratch):
    recorded = json.loads((folder / "recorded.json").read_text())
    graph = gp.load(folder)
    assert {port.name for port in graph.inputs} == recorded["inputs"].keys()
    assert {port.name for port in graph.outputs} == recorded["outputs"].keys()
    feeds = {port.name: np.array(recorded["inputs"][port.name], port.dtype) for port in graph.inputs}
    gp.save(graph, scratch / "model.onnx")
    for results in gp.Session(graph).run(feeds), stock(scratch / "model.onnx", feeds):
        for name, expected in recorded["outputs"].items():
            np.testing.assert_allclose(results[name], np.float32(expected), 1e-4, 1e-5, strict=True)


def altered(name, tmp_path, change):
    folder = shutil.copytree(RECORDED / name, tmp_path / name)
    model = json.loads((folder / "model.json").read_text())
    change(model)
    (folder / "model.json").write_text(json.dumps(model))
    return folder


@pytest.mark.parametrize("folder", sorted(RECORDED.iterdir()), ids=lambda folder: folder.name)
def test_models(folder, tmp_path):
    check(folder, tmp_path)


def test_the_first_converter_wrote_strings_as_bytes_and_no_signature(tmp_path):
    def make_old(model):
        for node in model["modelTopology"]["node"]:
            for value in node.get("attr", {}).values():
                if "s" in value:
                    value["s"] = list(base64.b64decode(value["s"]))
        del model["signature"], model["format"]

    recorded = json.loads((RECORDED / "graph_fused" / "recorded.json").read_text())
    graph = gp.load(altered("graph_fused", tmp_path, make_old))
    results = gp.Session(graph).run({"image": np.float32(recorded["inputs"]["image"])})
    np.testing.assert_allclose(results["Identity"], recorded["outputs"]["label"], 1e-4)


def test_a_folder_with_metadata_and_a_renamed_index(tmp_path, run):
    """As Teachable Machine exports it."""
    folder = shutil.copytree(RECORDED / "native_cnn", tmp_path / "export")
    (folder / "metadata.json").write_text('{"labels": ["cat", "dog"]}')
    assert "Conv2D" in run("inspect", folder).output
    (folder / "model.json").rename(folder / "pets.json")
    run("convert", folder / "pets.json", "pets.onnx")


def first_group(model):
    return model["weightsManifest"][0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: first_group(model).update(paths=["../weights.bin"]), "outside its folder"),
        (lambda model: first_group(model).update(paths=["/weights.bin"]), "outside its folder"),
        (lambda model: first_group(model).update(paths=["other.bin"]), "holds no other.bin"),
        (lambda model: first_group(model).update(paths=["weights.bin", "./weights.bin"]), "twice"),
        (lambda model: first_group(model)["weights"][0].update(shape=[1 << 30]), "truncated"),
        (lambda model: first_group(model)["weights"][0].update(shape=[-1]), "cannot have the shape"),
        (lambda model: first_group(model)["weights"].pop(), "may belong to another model"),
        (lambda model: first_group(model)["weights"][0].update(name="x/kernel"), "holds 1 weights for 'conv2d"),
        (lambda model: model.pop("modelTopology"), "not a TensorFlow.js model"),
    ],
)
def test_bad_manifests(change, message, tmp_path):
    with pytest.raises(gp.InvalidModel, match=message):
        gp.load(altered("native_cnn", tmp_path, change))


def test_a_shard_may_not_link_out_of_the_folder(tmp_path):
    folder = shutil.copytree(RECORDED / "native_cnn", tmp_path / "model")
    (folder / "weights.bin").rename(tmp_path / "elsewhere.bin")
    (folder / "weights.bin").symlink_to(tmp_path / "elsewhere.bin")
    with pytest.raises(gp.InvalidModel, match="outside its folder"):
        gp.load(folder)
