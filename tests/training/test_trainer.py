import subprocess
import sys

import numpy as np
import onnx
import pytest

import graphport as gp
from tests.models import model, perceptron, saved, stock
from tests.training.helper import assert_same_weights, dense, samples

DATA = samples()
FEEDS = {"x": DATA["x"]}


def changed(before, after):
    return {name for name, weight in before.weights.items() if not np.array_equal(weight, after.weights[name])}


def test_step_returns_the_loss_from_before_its_update(engine):
    proto = dense()
    trainer = gp.Trainer(gp.load(proto), "mse", lr=0.01)
    expected = np.mean((stock(proto, FEEDS)["y"] - DATA["value"]) ** 2)
    assert trainer.evaluate(FEEDS, DATA["value"]) == pytest.approx(expected)
    assert trainer.step(FEEDS, DATA["value"]) == pytest.approx(expected)
    assert trainer.evaluate(FEEDS, DATA["value"]) < expected


def test_graphs_and_batches_are_never_changed(engine):
    graph, feeds = gp.load(dense("y = Softmax(z)")), {"x": DATA["x"].copy()}
    trainer = gp.Trainer(graph, "cross_entropy")
    trainer.step(feeds, DATA["label"])
    snapshot = trainer.graph
    copies = {name: weight.copy() for name, weight in snapshot.weights.items()}
    for _ in range(3):
        trainer.step(feeds, DATA["label"])
    np.testing.assert_equal(snapshot.weights, copies)
    np.testing.assert_array_equal(feeds["x"], DATA["x"])
    assert_same_weights(graph, gp.load(dense()))
    assert (trainer.graph.inputs, trainer.graph.outputs) == (graph.inputs, graph.outputs)
    np.testing.assert_allclose(gp.Session(trainer.graph).run(feeds)["y"].sum(1), 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("trainable", "expected"),
    [
        (None, {"w[0]", "bn.scale", "bn.bias"}),
        ("*", {"w[0]", "bn.scale", "bn.bias"}),
        (["bn.*"], {"bn.scale", "bn.bias"}),
        (["w[0]", "*.bias"], {"w[0]", "bn.bias"}),
        (["bn.mean"], {"bn.mean"}),
    ],
)
def test_trainable_picks_among_the_parameters(rng, trainable, expected):
    body = (
        'a = MatMul(x, "w[0]") b = BatchNormalization(a, "bn.scale", "bn.bias", "bn.mean", "bn.var") y = Mul(b, half)'
    )
    weights = {f"bn.{name}": rng.random(3, np.float32) + 1 for name in ("scale", "bias", "mean", "var")}
    weights |= {"w[0]": rng.random((4, 3), np.float32), "half": np.float32(0.5)}
    graph = gp.load(model(f"g (float[n, 4] x) => (float[n, 3] y) {{ {body} }}", **weights))
    trainer = gp.Trainer(graph, trainable=trainable)
    trainer.step(FEEDS, DATA["value"])
    assert set(trainer.trainable) == changed(graph, trainer.graph) == expected


def test_an_output_may_be_the_loss_or_the_one_that_it_is_for(engine):
    body = "y = MatMul(x, w) e = Sub(y, t) cost = Mul(e, e)"
    text = f"g (float[n, 4] x, float[n, 3] t) => (float[n, 3] y, float[n, 3] cost) {{ {body} }}"
    graph, feeds = gp.load(model(text, w=np.ones((4, 3), "f"))), FEEDS | {"t": DATA["value"]}
    own, given = gp.Trainer(graph, "cost", lr=0.1), gp.Trainer(graph, "mse", lr=0.1, output="y")
    for _ in range(3):
        assert own.step(feeds) == pytest.approx(given.step(feeds, DATA["value"]))
        assert own.step(FEEDS, DATA["value"]) == pytest.approx(given.step(FEEDS, DATA["value"]))
    assert gp.fit(own, DATA, "value")[0].loss == pytest.approx(gp.fit(given, DATA, "value")[0].loss)
    assert own.graph.outputs == graph.outputs
    with pytest.raises(gp.InvalidInput, match="2 float outputs: 'y', 'cost'"):
        gp.Trainer(graph, "mse")
    with pytest.raises(gp.InvalidInput, match="there is no target"):
        own.step(feeds, DATA["value"])


def test_one_number_for_each_sample_may_lack_its_axis_or_have_a_spare_one():
    binary = gp.Trainer(gp.load(dense("y = Sigmoid(z)", outputs=1)), "binary_cross_entropy")
    flags = DATA["label"] > 0
    assert binary.evaluate(FEEDS, flags) == binary.evaluate(FEEDS, flags[:, None].astype("f"))
    classes = gp.Trainer(gp.load(dense()), "cross_entropy")
    assert classes.evaluate(FEEDS, DATA["label"][:, None].astype("f")) == classes.evaluate(
        FEEDS, DATA["label"].tolist()
    )


@pytest.mark.parametrize("dtype", ["float16", "double"])
def test_other_floats_train_as_float32_does(engine, dtype):
    graph = gp.load(dense(dtype=dtype))
    trainer, usual = gp.Trainer(graph, lr=0.01), gp.Trainer(gp.load(dense()), lr=0.01)
    for _ in range(10):
        assert trainer.step(FEEDS, DATA["value"]) == pytest.approx(usual.step(FEEDS, DATA["value"]), rel=5e-3)
    assert {w.dtype for w in trainer.graph.weights.values()} == {w.dtype for w in graph.weights.values()}


def test_weights_in_a_subgraph_and_inputs_with_defaults(engine):
    branch = "{name} () => (float[n, 3] {name}_y) <float[4, 3] w = {{{ones}}}> {{ {name}_y = MatMul(x, w) }}"
    then, other = (branch.format(name=name, ones=", ".join(["2"] * 12)) for name in ("a", "b"))
    body = f"y = If(flag) <then_branch = {then}, else_branch = {other}>"
    text = f"g (float[n, 4] x, bool flag) => (float[n, 3] y) {{ {body} }}"
    trainer = gp.Trainer(gp.load(model(text, flag=True)), optimizer="sgd", lr=0.1, trainable="*")
    first, last = (trainer.step(FEEDS, DATA["value"]) for _ in range(2))
    assert last < first == trainer.evaluate(FEEDS | {"flag": False}, DATA["value"])
    y = gp.Session(trainer.graph).run(FEEDS)["y"]
    assert np.mean((y - DATA["value"]) ** 2) == pytest.approx(trainer.evaluate(FEEDS, DATA["value"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "hinge"}, "'hinge' is neither a loss nor .* choose one of mse, .*'y'"),
        ({"optimizer": "lion"}, "no optimizer called 'lion'"),
        ({"momentum": 0.9}, "adamw has no setting 'momentum'"),
        ({"lr": float("nan")}, "lr must be a finite number"),
        ({"lr": "0.1"}, "lr must be a finite number"),
        ({"betas": (0.9, 1)}, "below 1, not 1"),
        ({"trainable": ["head.*"]}, r"matches 'head\.\*'; they are 'hidden.w'"),
        ({"trainable": []}, "nothing to train"),
        ({"output": "z"}, "no float output called 'z'"),
        ({"loss": "cross_entropy", "class_axis": 2}, "no class axis 2"),
        ({"class_weight": [1, 2]}, "class_weight is for the cross-entropies"),
        ({"loss": "cross_entropy", "class_weight": [1, 2]}, "2 class weights for 3 classes"),
        ({"loss": "cross_entropy", "class_weight": {0: 1, 1: 5, 2: 1}}, "a list with a number for each class"),
        ({"label_smoothing": 0.1}, "for the cross-entropies, not for mse"),
        ({"lora": 2, "trainable": "*.b"}, "none of those is trainable"),
        ({"clip_norm": 0}, "above 0"),
        ({"threads": 0}, "threads must be at least 1"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(gp.InvalidInput, match=message):
        gp.Trainer(gp.load(dense()), **options)


@pytest.mark.parametrize(
    ("loss", "feeds", "target", "message"),
    [
        ("mse", {"x": DATA["x"][:0]}, DATA["value"][:0], "The batch is empty"),
        ("mse", FEEDS, None, "needs a target"),
        ("mse", FEEDS, DATA["value"][:, :1], r"shape \[20, 3\], not \[20, 1\]"),
        ("mse", FEEDS, DATA["value"][:1], r"shape \[20, 3\], not \[1, 3\]"),
        ("mse", FEEDS, DATA["label"], r"shape \[20, 3\], not \[20\]"),
        ("mse", {"x": DATA["value"]}, DATA["value"], r"'x' must have the shape \[n, 4\]"),
        ("mse", {"input": DATA["x"]}, DATA["value"], "no input called 'input'"),
        ("cross_entropy", FEEDS, DATA["label"] + 1, "label 3 is out of range.* 0 to 2"),
        ("cross_entropy", FEEDS, DATA["label"] - 1, "label -1 is out of range"),
        ("cross_entropy", FEEDS, DATA["label"] + 0.5, "a cast would change the value"),
        ("cross_entropy", FEEDS, np.eye(3)[DATA["label"]], "not a one-hot row"),
        ("cross_entropy", FEEDS, ["cat"] * 20, "must hold int64, not string"),
        ("binary_cross_entropy", FEEDS, np.full((20, 3), 2), "from 0 to 1, not 2"),
    ],
)
def test_a_wrong_batch_changes_nothing(engine, loss, feeds, target, message):
    graph = gp.load(dense())
    trainer = gp.Trainer(graph, loss)
    with pytest.raises(gp.InvalidInput, match=message):
        trainer.step(feeds, target)
    assert_same_weights(trainer.graph, graph)


def test_a_target_is_checked_against_sizes_that_only_a_run_can_tell(engine):
    text = "g (float[n, 1, h] x) => (float[n, 1, ?] y) { y = Conv(x, w) }"
    trainer, feeds = gp.Trainer(gp.load(model(text, w=np.ones((1, 1, 3), "f")))), {"x": np.ones((2, 1, 6))}
    assert trainer.evaluate(feeds, np.zeros((2, 1, 4))) == 9
    for width in (1, 6):
        with pytest.raises(gp.InvalidInput, match=rf"shape \[2, 1, 4\], not \[2, 1, {width}\]"):
            trainer.step(feeds, np.zeros((2, 1, width)))


def test_divergence_keeps_the_last_weights_that_gave_a_finite_loss(engine):
    trainer = gp.Trainer(gp.load(dense()), optimizer="sgd", lr=1e4, momentum=0.5)
    with pytest.raises(gp.Diverged, match="lower learning rate"):
        for _ in range(50):
            before = trainer.graph
            loss, good = trainer.step(FEEDS, DATA["value"]), before
    assert_same_weights(trainer.graph, good)
    assert trainer.evaluate(FEEDS, DATA["value"]) == pytest.approx(loss)


def test_a_gradient_that_is_not_finite_never_reaches_the_weights(engine):
    graph = gp.load(
        model("g (float[n, 4] x) => (float[n, 3] y) { z = MatMul(x, w) y = Sqrt(z) }", w=np.zeros((4, 3), "f"))
    )
    trainer = gp.Trainer(graph)
    with pytest.raises(gp.Diverged, match="update of 'w' is not finite"):
        trainer.step(FEEDS, DATA["value"])
    assert_same_weights(trainer.graph, graph)


def test_a_batch_with_nan_is_named_and_may_be_skipped(engine):
    trainer, undisturbed = gp.Trainer(gp.load(dense())), gp.Trainer(gp.load(dense()))
    for _ in range(2):
        assert trainer.step(FEEDS, DATA["value"]) == undisturbed.step(FEEDS, DATA["value"])
        with pytest.raises(gp.Diverged, match="'x' holds values that are not finite"):
            trainer.step({"x": DATA["x"] * np.nan}, DATA["value"])
    assert_same_weights(trainer.graph, undisturbed.graph)


@pytest.mark.parametrize(
    "options", [{"optimizer": "sgd"}, {"optimizer": "sgd", "momentum": 0.9}, {"optimizer": "adamw"}]
)
def test_the_exported_step_trains_on_stock_onnxruntime(tmp_path, options):
    trainer = gp.Trainer(gp.load(dense("y = Softmax(z)")), "cross_entropy", lr=0.05, **options)
    trainer.step(FEEDS, DATA["label"])
    gp.save(trainer.step_graph(), tmp_path / "step.onnx")
    onnx.checker.check_model(tmp_path / "step.onnx", full_check=True)
    state = {}
    for _ in range(5):
        outputs = stock(tmp_path / "step.onnx", {**FEEDS, "target": DATA["label"], **state})
        assert outputs.pop("loss") == pytest.approx(trainer.step(FEEDS, DATA["label"]), rel=1e-5)
        state = {name.removeprefix("next/"): array for name, array in outputs.items()}
    np.testing.assert_allclose(state["out.w"], trainer.graph.weights["out.w"], rtol=1e-4)


def test_a_small_job_does_not_load_numba(tmp_path):
    step = "gp.Trainer(gp.load(sys.argv[1])).step({'x': [[1, 2, 3, 4]]}, [[0, 1, 2]])"
    code = f"import sys, graphport as gp; {step}; print('numba' in sys.modules)"
    assert (
        subprocess.check_output([sys.executable, "-c", code, saved(dense(), tmp_path / "m.onnx")], text=True)
        == "False\n"
    )


@pytest.mark.parametrize(
    "case", ["keras_cnn_mobile", "keras_transformer_encoder", "keras_bilstm_masked", "tf1_pbtxt_cnn"]
)
def test_tensorflow_models_train_alike_on_both_engines(shared, monkeypatch, case):
    folder = shared / "cases/models" / case
    graph = gp.load(next(path for path in folder.iterdir() if path.is_dir() or path.suffix in (".pb", ".pbtxt")))
    feeds, output = dict(np.load(folder / "inputs.npz")), graph.outputs[0].name
    target, histories = np.ones_like(gp.Session(graph).run(feeds)[output]), []
    for is_large in (lambda *_: False, lambda *_: True):
        monkeypatch.setattr("graphport.runtime.session.is_large", is_large)
        trainer = gp.Trainer(graph, optimizer="sgd", lr=0.05, output=output)
        histories.append([trainer.step(feeds, target) for _ in range(4)])
    assert histories[0] == pytest.approx(histories[1], rel=1e-4)
    assert histories[0][-1] < histories[0][0]


def test_a_head_is_added_to_a_copy(rng):
    encoder, x = gp.load(perceptron(4)), rng.normal(size=(3, 4)).astype("f")
    with pytest.raises(gp.InvalidInput, match="extend"):
        gp.GraphBuilder(encoder)
    with gp.extend(encoder) as builder:
        headed = builder.build({"z": builder.tensor("y") @ builder.weight("head", np.ones((4, 1), "f"))})
    expected = gp.Session(encoder).run({"x": x})["y"].sum(1, keepdims=True)
    assert gp.Trainer(headed, loss="mse").step({"x": x}, expected + 2) == pytest.approx(4, abs=1e-5)
