"""A trainer inside a long-running process: interrupts, threads, copies, and checkpoints of other runs."""

import copy
import os
import pickle
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import graphport as gp
from graphport.arrays import Stored
from graphport.training import updates
from tests.models import model, saved
from tests.training.helper import assert_same_weights, dense, samples

DATA = samples()
FEEDS = {"x": DATA["x"]}


def trainer(proto=None, **options):
    return gp.Trainer(gp.load(proto or dense()), "cross_entropy", **{"lr": 0.05, **options})


def stepped(each, count):
    for _ in range(count):
        each.step(FEEDS, DATA["label"])
    return each


@pytest.mark.parametrize("where", ["forward", "backward", "update"])
def test_an_interrupted_step_has_happened_wholly_or_not_at_all(engine, monkeypatch, where):
    ours = stepped(trainer(), 2)
    stream, updated = gp.Session.stream, updates.updated

    def interrupted_stream(session, feeds):
        for count, result in enumerate(stream(session, feeds)):
            if count == {"forward": 0, "backward": 4}.get(where):
                signal.raise_signal(signal.SIGINT)
            yield result

    def interrupted_update(*arguments):
        *others, update = arguments
        return updated(*others, lambda *given: (update(*given), signal.raise_signal(signal.SIGINT))[0])

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gp.Session, "stream", interrupted_stream)
        patch.setattr(updates, "updated", interrupted_update)
        stepped(ours, 1)
    signal.signal(signal.SIGINT, before)
    assert ours.steps in (2, 3)
    assert_same_weights(stepped(ours, 6 - ours.steps).graph, stepped(trainer(), 6).graph)


def test_threads_that_share_a_trainer_lose_no_update(engine):
    shared = trainer()
    workers = [threading.Thread(target=stepped, args=(shared, 10)) for _ in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert_same_weights(shared.graph, stepped(trainer(), 40).graph)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_goes_its_own_way(engine, duplicate):
    first = stepped(trainer(accumulate=2), 3)
    second = duplicate(first)
    for each in (first, second):
        assert_same_weights(stepped(each, 5).graph, stepped(trainer(accumulate=2), 8).graph)
    with pytest.raises(gp.Unsupported, match="checkpoint"):
        pickle.dumps(first)


def test_a_large_model_goes_back_to_its_last_good_weights_without_a_copy_of_them(engine, monkeypatch):
    monkeypatch.setattr(updates, "KEPT_BYTES", 0)
    text = "g (float[n, 1] x) => (float[n, 1] y) { z = MatMul(x, w) y = Sqrt(z) }"
    ours = gp.Trainer(gp.load(model(text, w=np.full((1, 1), 0.035, "f"))), "y", lr=0.01)
    with pytest.raises(gp.Diverged, match="lower learning rate"):
        for _ in range(9):
            before = ours.graph.weights["w"]
            ours.step({"x": [[1.0]]})
            good = before
            assert not ours.state.previous.kept
    assert good > 0
    np.testing.assert_allclose(ours.graph.weights["w"], good, atol=1e-8)


def test_a_batch_whose_nan_shows_only_in_the_gradient_changes_nothing(engine):
    text = "g (float[n, 4] x) => (float[n, 3] y) { z = MatMul(x, w) p = Greater(z, o) y = Where(p, z, o) }"
    proto = model(text, w=np.ones((4, 3), "f"), o=np.float32(0))
    ours = stepped(trainer(proto), 1)
    with pytest.raises(gp.Diverged, match="'x'"):
        ours.step({"x": np.where(DATA["x"] > 2, np.nan, DATA["x"])}, DATA["label"])
    assert_same_weights(stepped(ours, 1).graph, stepped(trainer(proto), 2).graph)


def with_other_frozen_weights():
    proto = dense()
    proto.graph.initializer[0].raw_data = np.ones((4, 8), "f").tobytes()
    return proto


MANY = samples(1000)
ONE_CORRECTED = MANY | {"label": np.where(np.arange(1000) == 3, (MANY["label"] + 1) % 3, MANY["label"])}


@pytest.mark.parametrize(
    ("proto", "data", "options", "message"),
    [
        (dense(), ONE_CORRECTED, {}, "data was 1000 samples"),
        (dense("y = Relu(z)"), MANY, {}, "structure was"),
        (with_other_frozen_weights(), MANY, {}, "weights was"),
        (dense(), MANY, {"validation": DATA}, "validation was None"),
        (dense(), MANY, {"epochs": 1}, "after 2 epochs and 0 batches, which is past the 1"),
        (dense(), MANY, {"warmup": 3}, "warmup was 0, not 3"),
    ],
)
def test_a_checkpoint_knows_the_whole_model_and_all_the_data(tmp_path, proto, data, options, message):
    usual = {"epochs": 2, "batch_size": 500, "checkpoint": tmp_path / "run.npz"}
    gp.fit(trainer(trainable="out.*"), MANY, "label", **usual)
    with pytest.raises(gp.InvalidInput, match=message):
        gp.fit(trainer(proto, trainable="out.*"), data, "label", **usual | options)


@pytest.mark.parametrize("option", ["--checkpoint", "--history", "--export-step", None])
def test_a_bad_destination_costs_no_training(run, option):
    saved(dense(), "model.onnx")
    np.savez("data.npz", **DATA)
    Path("taken.onnx").mkdir()
    arguments = ["tuned.onnx", option, "taken.onnx"] if option else ["taken.onnx"]
    result = run("train", "model.onnx", *arguments, "--data", "data.npz", status=1)
    assert "taken.onnx" in result.stderr and not result.stdout


def test_data_that_is_overwritten_during_a_run_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr("graphport.sources.MAPPED_FROM", 1)
    np.save(tmp_path / "x.npy", DATA["x"])
    data = {"x": Stored(tmp_path / "x.npy"), "label": DATA["label"]}
    with pytest.raises(gp.InvalidInput, match=r"x\.npy has been written to"):
        gp.fit(trainer(), data, "label", epochs=2, report=lambda epoch: os.truncate(tmp_path / "x.npy", 0))
