"""The scripts in examples/ do what they say."""

import runpy
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.models import perceptron, saved, stock
from tests.paths import EXAMPLES


def main_of(script):
    return runpy.run_path(EXAMPLES / script)["main"]


def test_a_cluster_runs_every_file(rng, tmp_path):
    pytest.importorskip("distributed")
    model = saved(perceptron(), tmp_path / "m.onnx")
    batches = {tmp_path / f"{rows}.npz": rng.random((rows, 128), "f") for rows in range(1, 7)}
    for path, x in batches.items():
        np.savez(path, x=x)

    subprocess.run([sys.executable, EXAMPLES / "cluster.py", model, tmp_path / "out", *batches], check=True)
    for path, x in batches.items():
        found = np.load(tmp_path / "out" / path.name)["y"]
        np.testing.assert_allclose(found, stock(model, {"x": x})["y"], atol=1e-6)


def test_saliency_finds_a_flower(hub, tmp_path, capsys):
    pytest.importorskip("safetensors")
    datasets = pytest.importorskip("sklearn.datasets")
    hub("timm/resnet18.a1_in1k", "model.safetensors")
    flower = Image.fromarray(datasets.load_sample_image("flower.jpg")[50:400, 140:490])
    photo = Image.new("RGB", (224, 224), "gray")
    photo.paste(flower.resize((112, 112)), (112, 0))
    photo.save(tmp_path / "photo.png")

    main_of("saliency.py")(tmp_path / "photo.png", tmp_path / "saliency.png")
    quarters = np.asarray(Image.open(tmp_path / "saliency.png")).reshape(2, 112, 2, 112).sum((1, 3))
    assert "ImageNet class" in capsys.readouterr().out
    assert quarters[0, 1] > 0.4 * quarters.sum()


def test_minilm_learns_to_sort_requests(hub, tmp_path, capsys):
    for name in ("tokenizer.json", "onnx/model.onnx"):
        hub("Xenova/all-MiniLM-L6-v2", name)
    main_of("finetune_minilm.py")(tmp_path / "classifier.onnx")
    predictions = capsys.readouterr().out.splitlines()[-3:]
    assert [line.partition(":")[0] for line in predictions] == ["billing", "delivery", "account"]
