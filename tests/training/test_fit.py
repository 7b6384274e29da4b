import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import graphport as gp
from tests.models import saved, stock
from tests.paths import FIXTURES
from tests.training.helper import assert_same_weights, dense, samples, spied

DATA = samples()
TRAIN = "train", "model.onnx", "tuned.onnx", "--loss", "cross_entropy"
USUAL = *TRAIN, "--data", "data.npz", "--target", "label"
RUN = {"epochs": 3, "batch_size": 6, "seed": 7, "validation": 0.2}


def trainer(**options):
    return gp.Trainer(gp.load(dense("y = Softmax(z)")), "cross_entropy", **{"lr": 0.05, **options})


@pytest.fixture
def files(tmp_path):
    saved(dense("y = Softmax(z)"), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", **DATA)
    for name, array in DATA.items():
        np.save(tmp_path / f"{name}.npy", array)


def test_each_epoch_meets_every_sample_once_in_a_new_order():
    ours = trainer()
    batches = spied(ours)
    epochs = gp.fit(ours, DATA, "label", **RUN)
    assert [len(x) for x, _ in batches] == [6, 6, 4] * 3
    orders = [np.concatenate([x[:, 0] for x, _ in batches[start : start + 3]]).tolist() for start in (0, 3, 6)]
    assert len(set(map(tuple, orders))) == 3
    assert all(sorted(order) == sorted(DATA["x"][:16, 0]) for order in orders)
    assert all((x[:, :3].argmax(1) == labels).all() for x, labels in batches)
    assert epochs[-1].validation == pytest.approx(ours.evaluate({"x": DATA["x"][16:]}, DATA["label"][16:]))


def test_an_epochs_loss_is_the_mean_over_its_samples():
    ours = trainer(lr=0)
    (epoch,) = gp.fit(ours, DATA, "label", batch_size=7, validation=DATA)
    assert [epoch.loss, epoch.validation] == pytest.approx([ours.evaluate({"x": DATA["x"]}, DATA["label"])] * 2)


def test_a_model_that_fixes_the_batch_size_gets_whole_batches():
    ours = gp.Trainer(gp.load(dense(batch=8)))
    batches = spied(ours)
    gp.fit(ours, DATA, "value")
    assert [len(x) for x, _ in batches] == [8, 8]
    with pytest.raises(gp.InvalidInput, match="fixes the batch size at 8, so it cannot be 4"):
        gp.fit(ours, DATA, "value", batch_size=4)


@pytest.mark.parametrize(("stop_after", "seconds"), [(1, 0), (3, 0), (5, 0), (5, 300)])
def test_an_interrupted_run_resumes_to_the_same_result(tmp_path, engine, stop_after, seconds):
    whole, first, second = trainer(), trainer(), trainer()
    expected = gp.fit(whole, DATA, "label", **RUN)
    options = {**RUN, "checkpoint": tmp_path / "run.npz", "checkpoint_seconds": seconds}
    spied(first, stop_after)
    with pytest.raises(KeyboardInterrupt):
        gp.fit(first, DATA, "label", **options)
    remaining = spied(second)
    assert gp.fit(second, DATA, "label", **options) == expected
    assert len(remaining) == 9 - (3 if seconds else stop_after)
    assert_same_weights(second.graph, whole.graph)


def test_the_first_releases_checkpoint_still_opens(tmp_path):
    """It was written after five steps of this run. The fixtures hold the model and the data too."""
    folder = shutil.copytree(FIXTURES / "checkpoint-v1", tmp_path / "run")
    whole, resumed = (gp.Trainer(gp.load(folder / "model.onnx"), "cross_entropy", lr=0.05) for _ in range(2))
    data, remaining = dict(np.load(folder / "data.npz")), spied(resumed)
    epochs = gp.fit(resumed, data, "label", checkpoint=folder / "checkpoint.npz", **RUN)
    assert len(remaining) == 4
    assert [epoch.loss for epoch in epochs] == pytest.approx(
        [e.loss for e in gp.fit(whole, data, "label", **RUN)], 1e-4
    )


def rewritten(path, **changes):
    members = dict(np.load(path))
    header = json.loads(members["header"].tobytes()) | changes.pop("header", {})
    np.savez(path, **members | changes | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b'"steps": 3', b'"steps": 4')), "damaged"),
        (lambda path: np.savez(path, **DATA), "not a graphport checkpoint"),
        (lambda path: rewritten(path, header={"version": 3}), "version 3"),
        (lambda path: rewritten(path, header={"steps": -1}), "damaged"),
        (lambda path: rewritten(path, header={"position": None}), "damaged"),
        (lambda path: rewritten(path, **{"weight/0": np.zeros((2, 2))}), r"is float64\[2, 2\]"),
        (lambda path: rewritten(path, **{"weight/0": np.array([print], object)}), "pickled objects"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_left_alone(tmp_path, spoil, message):
    path = tmp_path / "run.npz"
    gp.fit(trainer(), DATA, "label", batch_size=7, checkpoint=path)
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(gp.GraphportError, match=message):
        gp.fit(trainer(), DATA, "label", batch_size=7, epochs=2, checkpoint=path)
    assert path.read_bytes() == before


def test_a_checkpoint_of_another_run_is_refused(tmp_path):
    gp.fit(trainer(), DATA, "label", checkpoint=tmp_path / "run")
    with pytest.raises(
        gp.InvalidInput, match=r"trainable was 4 .*lr was 0.05, not 0.1; data was 20 .*seed was 0, not 1"
    ):
        other = DATA | {"x": -DATA["x"]}
        gp.fit(trainer(lr=0.1, trainable="out.*"), other, "label", seed=1, checkpoint=tmp_path / "run")


def test_the_command_trains_and_resumes(run, files):
    options = "--lr", 0.05, "--batch-size", 8, "--validation", "data.npz"
    lines = run(*USUAL, *options, "--epochs", 20, "--export-step", "step.onnx").stdout.splitlines()
    assert lines[19].startswith("Epoch 20: loss") and "validation loss" in lines[19]
    assert (stock("tuned.onnx", {"x": DATA["x"]})["y"].argmax(1) == DATA["label"]).all()
    assert stock("step.onnx", {"x": DATA["x"], "target": DATA["label"]})["loss"] == pytest.approx(
        float(lines[19].split("validation loss ")[1].split(",")[0]), 1e-4
    )
    whole = Path("tuned.onnx").read_bytes()
    for epochs in (12, 20):
        mapped = "--data", "x=x.npy", "--data", "label.npy", "--target", "label"
        result = run(*TRAIN, *mapped, *options, "--epochs", epochs, "--checkpoint", "run.npz")
    assert result.stdout.startswith("Epoch 13:")
    assert Path("tuned.onnx").read_bytes() == whole


def test_the_command_writes_the_last_good_weights_if_it_diverges(run, files):
    saved(dense(), "model.onnx")
    options = "--loss", "mse", "--target", "value", "--optimizer", "sgd", "--lr", 1e6, "--epochs", 30
    assert run(*USUAL, *options, status=1).stderr.startswith("Diverged: Stopped in epoch")
    assert np.isfinite(np.mean((stock("tuned.onnx", {"x": DATA["x"]})["y"] - DATA["value"]) ** 2))


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ((*TRAIN, "--data", "x.npy"), 1, "Say which array is the target"),
        ((*USUAL, "--target", "y"), 1, "no target 'y'; the data holds 'x', 'label', 'value'"),
        ((*TRAIN, "--data", "label.npy", "--target", "label"), 1, "nothing for the input 'x'"),
        ((*USUAL, "--data", "label=short.npy"), 1, "'x' has 20, 'label' has 5"),
        ((*USUAL, "--data", "absent.npz"), 1, "Cannot read the data"),
        ((*USUAL, "--validation-split", 0.001), 1, "leaves none"),
        ((*USUAL, "--trainable", "nothing*"), 1, "matches 'nothing*'"),
        ((*USUAL, "--checkpoint", "data.npz/run.npz"), 1, "WriteFailed"),
        ((*USUAL, "--optimizer", "lion"), 2, "lion"),
        ((*USUAL, "--epochs", 0), 2, "--epochs"),
    ],
)
def test_the_command_explains_what_is_wrong_and_writes_nothing(run, files, arguments, status, message):
    np.save("short.npy", DATA["label"][:5])
    assert message in run(*arguments, status=status).stderr
    assert not Path("tuned.onnx").exists()


def test_the_command_fine_tunes_minilm(run, hub, rng):
    source = hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = rng.integers(1000, 30000, (8, 12))
    feeds = {"input_ids": ids, "attention_mask": np.tri(8, 12, 5, int), "token_type_ids": np.zeros_like(ids)}
    target = np.broadcast_to(rng.normal(0, 0.3, 384).astype("f"), (8, 12, 384))
    np.savez("data.npz", target=target, **feeds)
    options = "--target", "target", "--loss", "mse", "--epochs", 8, "--lr", 3e-4
    first = run("train", source, "tuned.onnx", "--data", "data.npz", *options).stdout.splitlines()[0]
    before, after = (np.mean((stock(m, feeds)["last_hidden_state"] - target) ** 2) for m in (source, "tuned.onnx"))
    assert float(first.split()[3].rstrip(",")) == pytest.approx(before, 1e-4)
    assert after < before / 10
