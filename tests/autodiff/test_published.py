"""Real models, from the Hugging Face Hub."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import graphport as gp
from tests.autodiff.helper import check_differences, with_weights_as_inputs


def test_the_saliency_example_finds_a_flower(hub, tmp_path, capsys):
    pytest.importorskip("safetensors")
    images, datasets = pytest.importorskip("PIL.Image"), pytest.importorskip("sklearn.datasets")
    hub("timm/resnet18.a1_in1k", "model.safetensors")
    photo = images.new("RGB", (224, 224), "grey")
    photo.paste(
        images.fromarray(datasets.load_sample_image("flower.jpg")[50:400, 140:490]).resize((112, 112)), (112, 0)
    )
    photo.save(tmp_path / "photo.png")
    main = runpy.run_path(Path(__file__).parents[2] / "examples/saliency.py")["main"]
    main(tmp_path / "photo.png", tmp_path / "saliency.png")
    quarters = np.asarray(images.open(tmp_path / "saliency.png")).reshape(2, 112, 2, 112).sum((1, 3))
    assert "ImageNet class" in capsys.readouterr().out
    assert quarters[0, 1] > 0.4 * quarters.sum()


@pytest.mark.slow
def test_minilm(hub, rng):
    graph = gp.load(hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    assert {port.name for port in gp.grad(graph).outputs[1:]} == {f"{name}_grad" for name in graph.weights}
    ids = rng.integers(1000, 5000, (2, 7))
    feeds = {"input_ids": ids, "attention_mask": np.int64(np.arange(7) < [[7], [4]]), "token_type_ids": 0 * ids}
    fed, weights = with_weights_as_inputs(graph)
    moving = [name for name in weights if not name.endswith("key.bias")]  # softmax cancels those, leaving only noise
    check_differences(fed, feeds | weights, moving, rng, of="last_hidden_state", step=5e-4, tolerance=2e-2)
