"""A file that changes after it was loaded gives the old results if it is small, and a refusal if it is mapped."""

import os
import pickle
import shutil

import numpy as np
import pytest

import graphport as gp
from graphport import arrays, atomic, sources
from tests.models import perceptron, saved, stock

FEEDS = {"x": np.ones((1, 300), "f")}
FORMATS = {
    "gport": ("m.gport", "m.gport"),
    "graphdef": ("m.pb", "m.pb"),
    "savedmodel": ("m", "m/variables/variables.data-00000-of-00001"),
    "onnx": ("m.onnx", "weights.bin"),
}


def write(format, folder, seed):
    """The model's path, and that of the file with its weights."""
    folder.mkdir()
    path, weights = (folder / name for name in FORMATS[format])
    proto = perceptron(300, layers=1, seed=seed)
    if format == "onnx":
        saved(proto, path, save_as_external_data=True, location=weights.name)
    else:
        gp.save(gp.load(proto), path, format)
    os.utime(weights, (1e9, 1e9))
    return path, weights


def result(graph):
    (y,) = gp.Session(graph, 1).run(FEEDS).values()
    return y


def truncate(other, weights):
    weights.write_bytes(b"")


def rename_over(other, weights):
    other.replace(weights)


@pytest.fixture
def mapping(monkeypatch):
    monkeypatch.setattr(sources, "MAPPED_FROM", 1 << 16)


@pytest.fixture(params=FORMATS)
def files(request, tmp_path):
    """A model, the file with its weights, and that of another model of the same size and age."""
    return *write(request.param, tmp_path / "old", 0), write(request.param, tmp_path / "new", 1)[1]


@pytest.mark.parametrize("change", [shutil.copyfile, truncate])
def test_a_small_model_is_its_own(files, change):
    path, weights, other = files
    graph = gp.load(path)
    change(other, weights)
    np.testing.assert_allclose(result(graph), stock(perceptron(300, layers=1), FEEDS)["y"], atol=1e-5)


@pytest.mark.parametrize("change", [shutil.copyfile, shutil.copy2, truncate])
def test_a_mapped_model_refuses_every_use_after_a_change(files, change, mapping, tmp_path):
    path, weights, other = files
    graph, bystander = gp.load(path), gp.load(perceptron(300))
    session, derived = gp.Session(graph, 1), gp.grad(graph)
    change(other, weights)
    uses = [
        lambda: session.run(FEEDS),
        lambda: gp.Session(graph),
        lambda: gp.Session(derived),
        lambda: gp.Trainer(graph),
        lambda: gp.grad(graph),
        lambda: gp.compare(graph, bystander),
        lambda: gp.save(graph, tmp_path / "out.onnx"),
        lambda: graph.weights,
        lambda: pickle.dumps(session),
    ]
    for use in uses:
        with pytest.raises(gp.InvalidInput, match=f"{weights.name} has been written to"):
            use()
    assert result(bystander).shape == (1, 300)


@pytest.mark.parametrize("change", [rename_over, lambda other, weights: weights.unlink()])
def test_replacing_or_deleting_a_mapped_file_does_no_harm(files, change, mapping):
    path, weights, other = files
    graph = gp.load(path)
    before = result(graph)
    change(other, weights)
    np.testing.assert_array_equal(result(graph), before)


def test_no_output_appears_if_a_source_changes_while_it_is_written(tmp_path, mapping):
    (tmp_path / "source").write_bytes(bytes(1 << 17))
    contents = sources.read(tmp_path / "source")
    with pytest.raises(gp.InvalidInput, match="written to"), atomic.new_file(tmp_path / "out") as file:
        (tmp_path / "source").write_bytes(b"1" * (1 << 18))
        file.write(contents)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize("order", "CF")
def test_data_that_changes_between_batches(order, tmp_path, mapping):
    np.save(tmp_path / "x.npy", np.zeros((1000, 100), order=order))
    batches = arrays.Stored(tmp_path / "x.npy").batches(10)
    assert not next(batches).any()
    np.save(tmp_path / "x.npy", np.ones((500, 100), order=order))
    with pytest.raises(gp.InvalidInput, match=r"x\.npy has been written to"):
        next(batches)


def test_training_data_that_changes_between_epochs(tmp_path, mapping):
    np.save(tmp_path / "x.npy", np.zeros((2100, 8), "f"))
    data = {"x": arrays.Stored(tmp_path / "x.npy"), "y": np.zeros((2100, 8), "f")}
    with pytest.raises(gp.InvalidInput, match=r"x\.npy has been written to"):
        trainer = gp.Trainer(gp.load(perceptron(8)))
        gp.fit(trainer, data, "y", epochs=2, batch_size=700, report=lambda _: truncate(None, tmp_path / "x.npy"))
