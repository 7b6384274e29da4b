"""New heads, defaults, early stopping, and the work that `fit` spares itself."""

import json
import shutil

import numpy as np
import onnx
import pytest

import graphport as gp
from graphport.training import objective, padding, prefix
from tests.models import model, perceptron, stock
from tests.paths import FIXTURES
from tests.training.helper import assert_same_weights, dense, encoder, samples, spied

DATA = samples(60)


def texts(count=40):
    rng = np.random.default_rng(2)
    mask = (np.arange(12) < rng.integers(2, 11, (count, 1))).astype(int)
    ids = rng.integers(1, 80, (count, 12)) * mask
    return {"input_ids": ids, "attention_mask": mask, "label": ids[:, 0] % 3}


def test_a_new_head_takes_the_place_of_the_last_product():
    old = gp.load(dense("y = Softmax(z)"))
    new = gp.new_head(gp.new_head(old, 7), 5)
    assert [str(port) for port in new.outputs] == ["logits: float32[n, 5]"]
    assert list(new.weights) == ["hidden.w", "hidden.b", "head/weight", "head/bias"]
    w = new.weights
    expected = np.tanh(DATA["x"] @ w["hidden.w"] + w["hidden.b"]) @ w["head/weight"] + w["head/bias"]
    np.testing.assert_allclose(gp.Session(new).run({"x": DATA["x"]})["logits"], expected, 1e-5, 1e-6)
    assert gp.Trainer(new, "cross_entropy", trainable="hidden.b").trainable == ["hidden.b", "head/weight", "head/bias"]


def test_a_new_head_on_an_encoder_follows_the_mean_over_its_tokens():
    *feeds, _ = texts().items()
    states = gp.Session(encoder()).run(dict(feeds))["y"]
    new = gp.new_head(encoder(), 3)
    means = [row[mask == 1].mean(0) for row, mask in zip(states, feeds[1][1])]
    expected = means @ new.weights["head/weight"] + new.weights["head/bias"]
    np.testing.assert_allclose(gp.Session(new).run(dict(feeds))["logits"], expected, 1e-4, 1e-6)


@pytest.mark.parametrize(
    ("shape", "ending"),
    [("n, 6, 3, 3", "y = Relu(a)"), ("n, 9", "b = Relu(a) c = Conv(b, last) d = GlobalAveragePool(c) y = Flatten(d)")],
)
def test_a_new_head_on_convolutions_follows_the_mean_over_the_image(rng, shape, ending):
    weights = {"w": rng.standard_normal((6, 2, 3, 3), np.float32), "last": np.ones((9, 6, 1, 1), "f")}
    text = "g (float[n, 2, 5, 5] x) => (float[{}] y) {{ a = Conv(x, w) {} }}"
    feeds = {"x": rng.standard_normal((2, 2, 5, 5), np.float32)}
    new = gp.new_head(gp.load(model(text.format(shape, ending), **weights)), 4)
    means = stock(model(text.format("n, 6, 3, 3", "y = Relu(a)"), **weights), feeds)["y"].mean((2, 3))
    expected = means @ new.weights["head/weight"] + new.weights["head/bias"]
    np.testing.assert_allclose(gp.Session(new).run(feeds)["logits"], expected, 1e-4, 1e-6)


def test_trainable_matches_nodes_and_the_names_that_pytorch_lost():
    proto = model(
        'g (float[n, 4] x) => (float[n, 4] y) { a = MatMul(x, "onnx::MatMul_1") y = MatMul(a, "onnx::MatMul_2") }',
        **{f"onnx::MatMul_{number}": np.eye(4, dtype="f") * number for number in (1, 2)},
    )
    proto.producer_name = "pytorch"
    for number, node in enumerate(proto.graph.node):
        node.name = f"/layer/layer.{number}/query/MatMul"
    for pattern in ("layer.1.*", "layer.1.query.weight", "/layer/layer.1/*"):
        trainer = gp.Trainer(gp.load(proto), trainable=pattern)
        assert trainer.trainable == ["onnx::MatMul_2"]
    assert trainer.describe().startswith("16 parameters in 1 weights (the model has 32)")


def test_the_default_rate_is_gentle_with_many_pretrained_weights():
    graph = gp.new_head(gp.load(perceptron(256, 2)), 3)
    rates = [gp.Trainer(graph, **options).lr for options in ({}, {"trainable": "head/*"}, {"lora": 4})]
    assert rates == [1e-4, 1e-3, 1e-3]


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1]])
def test_a_split_of_sorted_data_keeps_every_class_on_both_sides(order):
    trainer = gp.Trainer(gp.load(dense()), "cross_entropy")
    batches = spied(trainer)
    gp.fit(trainer, {"x": DATA["x"], "label": np.repeat(order, 20)}, "label", validation=0.25, batch_size=60)
    assert np.bincount(batches[0][1]).tolist() == [15, 15, 15]


def test_the_figures_count_labels_rather_than_rows(tmp_path):
    data = DATA | {"label": np.where(np.arange(60) < 25, -100, DATA["label"])}
    trainer = gp.Trainer(gp.load(dense("y = Softmax(z)")), "cross_entropy", lr=0)
    options = {"batch_size": 7, "validation": data, "class_weight": "balanced", "history": tmp_path / "log"}
    gp.fit(trainer, data, "label", **options)
    labels = DATA["label"][25:]
    y = stock(dense("y = Softmax(z)"), {"x": DATA["x"][25:]})["y"]
    loss = np.average(-np.log(y[np.arange(35), labels]), weights=1 / np.bincount(labels)[labels])
    figures = {"loss": loss, "accuracy": np.mean(y.argmax(1) == labels)}
    expected = {"epoch": 1, "lr": 0, **figures, **{f"validation_{name}": figure for name, figure in figures.items()}}
    assert json.loads((tmp_path / "log").read_text()) == pytest.approx(expected, 1e-5)


def test_a_regression_reports_its_mean_error():
    (epoch,) = gp.fit(gp.Trainer(gp.load(dense()), lr=0), DATA, "value", batch_size=7)
    assert epoch.mean_error == pytest.approx(np.abs(stock(dense(), {"x": DATA["x"]})["y"] - DATA["value"]).mean())


def test_patience_stops_the_run_and_keeps_the_best_weights():
    held_out = {"x": DATA["x"], "label": np.where(np.arange(60) % 2, DATA["label"], np.arange(60) % 3)}
    trainer = gp.Trainer(gp.load(dense()), "cross_entropy", lr=0.05)
    losses = [epoch.validation for epoch in gp.fit(trainer, DATA, "label", epochs=99, validation=held_out, patience=3)]
    assert 0 < np.argmin(losses) == len(losses) - 4
    assert trainer.evaluate({"x": DATA["x"]}, held_out["label"]) == pytest.approx(min(losses))


def test_labels_by_name_are_numbered_and_saved(tmp_path):
    names = np.array(["pear", "apple", "fig"])
    by_name, by_number = (gp.Trainer(gp.load(dense()), "cross_entropy") for _ in range(2))
    gp.fit(by_name, DATA | {"label": names[DATA["label"]]}, "label")
    gp.fit(by_number, DATA | {"label": np.array([2, 0, 1])[DATA["label"]]}, "label")
    assert_same_weights(by_name.graph, by_number.graph)
    gp.save(by_name.graph, tmp_path / "tuned.onnx")
    assert onnx.load(tmp_path / "tuned.onnx").metadata_props[0].value == '["apple", "fig", "pear"]'
    again = gp.Trainer(gp.load(tmp_path / "tuned.onnx"), "cross_entropy")
    batches = spied(again)
    gp.fit(again, DATA | {"label": np.full(60, "pear")}, "label")
    assert set(batches[0][1]) == {2}
    with pytest.raises(gp.InvalidInput, match=r"2 labels .* has 3 classes\. Use --new-head 2"):
        gp.fit(again, DATA | {"label": np.array(["a", "b"] * 30)}, "label")


@pytest.mark.parametrize(
    ("texts", "numbers", "labels"),
    [
        (["0", "1", "2"], [0, 1, 2], ["0", "1", "2"]),
        (["2", "", "-100"], [2, -100, -100], None),
        (["10", "9", "1"], [2, 1, 0], ["1", "9", "10"]),
        (["cafe\u0301", "caf\xe9", "b", "a"], [2, 2, 1, 0], ["a", "b", "caf\xe9"]),
    ],
)
def test_labels_in_text_are_class_numbers_if_they_can_be(texts, numbers, labels):
    trainer = gp.Trainer(gp.load(dense()), "cross_entropy")
    batches = spied(trainer)
    gp.fit(trainer, {"x": np.arange(len(texts))[:, None] * np.ones(4), "label": texts}, "label")
    ((x, found),) = batches
    assert (found[np.argsort(x[:, 0])].tolist(), trainer.labels) == (numbers, labels)


@pytest.mark.parametrize(("pooling", "ignores"), [(lambda x: x[:, 0], True), (lambda x: x.mean(1), False)])
def test_padding_is_cut_off_only_if_the_model_ignores_it(pooling, ignores):
    data = texts()
    trainer, plain = (gp.Trainer(encoder(pooling), "cross_entropy", "sgd", 0.3) for _ in range(2))
    batches = spied(trainer, name="input_ids")
    gp.fit(trainer, data, "label", batch_size=5)
    tokens = sum(ids.size for ids, _ in batches)
    assert tokens < 1.15 * data["attention_mask"].sum() if ignores else tokens == 40 * 12
    for ids, labels in batches:
        ids = np.pad(ids, [(0, 0), (0, 12 - ids.shape[1])])
        plain.step({"input_ids": ids, "attention_mask": np.sign(ids)}, labels)
    for name, weight in plain.graph.weights.items():
        np.testing.assert_allclose(trainer.graph.weights[name], weight, atol=1e-5)


def test_a_batch_with_many_tokens_is_computed_in_parts_to_the_same_effect(engine, monkeypatch):
    monkeypatch.setattr(objective, "SPARSE_FROM", 1)
    monkeypatch.setattr("graphport.training.data.PART_TOKENS", 40)
    graphs = []
    for divided_from in (0, 1 << 30):
        monkeypatch.setattr(padding, "DIVIDED_FROM", divided_from)
        trainer = gp.Trainer(gp.new_head(encoder(), 3), "cross_entropy", "sgd", 0.3, class_weight=[1, 5, 2])
        whole_batches = spied(trainer)
        gp.fit(trainer, texts(), "label", batch_size=20)
        assert len(whole_batches) == (2 if divided_from else 0)
        graphs.append(trainer.graph)
    for name, weight in graphs[0].weights.items():
        np.testing.assert_allclose(graphs[1].weights[name], weight, atol=1e-5)


@pytest.mark.parametrize("position", [0, -2])
def test_the_last_layers_compute_only_the_token_that_is_read(rng, position):
    def head(x):
        wide = gp.ir.op.Gelu(x @ gp.ir.weight("up", rng.standard_normal((8, 5), np.float32)))
        y = x + wide @ gp.ir.weight("down", rng.standard_normal((5, 8), np.float32))
        return gp.ir.op.LayerNormalization(y, np.ones(8, "f"))[:, position]

    trainer = gp.Trainer(encoder(head), optimizer="sgd", lr=0.1)
    *feeds, _ = texts().items()
    target = rng.standard_normal((40, 3), np.float32)
    trainer.step(dict(feeds), target)  # the last weight starts as zeros
    before = trainer.graph
    error = gp.Session(before).run(dict(feeds))["y"] - target
    slopes = gp.Session(gp.grad(before, seed=True)).run(dict(feeds) | {"y_grad": 2 * error / error.size})
    trainer.step(dict(feeds), target)
    for name, weight in before.weights.items():
        np.testing.assert_allclose(trainer.graph.weights[name], weight - 0.1 * slopes[f"{name}_grad"], atol=1e-6)
    (gelu,) = (node for node in trainer.objective.training.nodes() if node.op_type == "Gelu")
    assert gelu.outputs[0].shape[1] == 1


@pytest.mark.parametrize("budget", [2000, pytest.param(1 << 20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("trainable", ["head/*", "layer.1.*"])
def test_frozen_layers_are_computed_once_and_give_the_same_run(engine, monkeypatch, trainable, budget):
    computed, compute = [], prefix.Cache._compute
    monkeypatch.setattr(prefix.Cache, "_compute", lambda cache, rows: computed.extend(rows) or compute(cache, rows))
    runs = []
    for cache_bytes in (0, budget):
        trainer = gp.Trainer(gp.new_head(encoder(), 3), "cross_entropy", lr=0.01, trainable=trainable)
        epochs = gp.fit(trainer, texts(), "label", epochs=4, batch_size=6, validation=0.2, cache_bytes=cache_bytes)
        runs.append([[epoch.loss, epoch.validation] for epoch in epochs])
    np.testing.assert_allclose(*runs, rtol=1e-4)
    is_all_kept = budget > 2000 or trainable == "head/*"
    probed = 2 * (prefix._PREFIX_BATCH + 1)
    assert len(computed) - probed in ([40] if is_all_kept else range(41, 4 * 40))


def test_frozen_layers_that_mix_the_samples_are_not_kept(rng):
    with gp.GraphBuilder() as builder:
        hidden = builder.input("x", "float32", ["n", 4]) @ builder.weight("body", rng.random((4, 4), np.float32))
        graph = builder.build({"y": (hidden - hidden.mean(0)) @ builder.weight("top", np.ones((4, 3), "f"))})
    trainers = [gp.Trainer(graph, trainable="top") for _ in range(2)]
    for trainer, cache_bytes in zip(trainers, (0, 1 << 20)):
        gp.fit(trainer, DATA, "value", batch_size=7, cache_bytes=cache_bytes)
    assert_same_weights(*(trainer.graph for trainer in trainers))


@pytest.mark.parametrize("options", [{}, {"lora": 2, "trainable": "layer.1.*"}])
@pytest.mark.parametrize("stop_after", [pytest.param(5, marks=pytest.mark.slow), 17])
def test_a_run_with_every_option_resumes_to_the_same_weights(tmp_path, engine, monkeypatch, options, stop_after):
    monkeypatch.setattr(objective, "SPARSE_FROM", 1)
    options = options | {"clip_norm": 0.5, "accumulate": 2, "label_smoothing": 0.1, "class_weight": "balanced"}
    settings = {"epochs": 5, "batch_size": 5, "validation": 0.2, "schedule": "cosine", "warmup": 2, "patience": 3}
    graph = gp.new_head(encoder(dropout=0.2), 3)
    whole, first, second = (gp.Trainer(graph, "cross_entropy", lr=0.03, train_mode=True, **options) for _ in range(3))
    expected = gp.fit(whole, texts(), "label", **settings)
    settings |= {"checkpoint": tmp_path / "run.npz", "checkpoint_seconds": 0}
    spied(first, stop_after, "attention_mask")
    with pytest.raises(KeyboardInterrupt):
        gp.fit(first, texts(), "label", **settings)
    assert gp.fit(second, texts(), "label", **settings) == expected
    assert_same_weights(second.graph, whole.graph)


def test_a_run_of_the_first_release_keeps_its_settings_under_the_command(run):
    shutil.copytree(FIXTURES / "checkpoint-v1", "run")
    usual = "--data", "run/data.npz", "--batch-size", 6, "--seed", 7, "--validation-split", 0.2
    run("train", "run/model.onnx", "whole.onnx", *usual, "--epochs", 4, "--lr", 0.05)
    for epochs in (3, 4):
        run("train", "run/model.onnx", "resumed.onnx", *usual, "--epochs", epochs, "--checkpoint", "run/checkpoint.npz")
    for name, weight in gp.load("whole.onnx").weights.items():
        np.testing.assert_allclose(gp.load("resumed.onnx").weights[name], weight, atol=1e-4)


def test_a_checkpoint_of_version_2_resumes(run):
    """It was written after two epochs of this run."""
    shutil.copytree(FIXTURES / "checkpoint-v1", "run")
    shutil.copy(FIXTURES / "checkpoint-v2/checkpoint.npz", "run")
    options = (
        "--data run/data.npz --target label --loss cross_entropy --batch-size 6 --seed 7 --validation-split 0.2 "
        "--epochs 4 --lr 0.05 --patience 9 --clip-norm 1 --label-smoothing 0.1 --class-weight balanced"
    )
    run("train", "run/model.onnx", "whole.onnx", *options.split())
    resumed = run("train", "run/model.onnx", "resumed.onnx", *options.split(), "--checkpoint", "run/checkpoint.npz")
    assert "after 2 epochs" in resumed.stderr
    for name, weight in gp.load("whole.onnx").weights.items():
        np.testing.assert_allclose(gp.load("resumed.onnx").weights[name], weight, atol=1e-4)
