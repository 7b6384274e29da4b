"""Names, containers, folders and refusals."""

import logging
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format

import graphport as gp
from graphport.exporter.tensorflow import graphdef
from tests.export_cases.one_op import assert_same
from tests.models import model, perceptron, stock
from tests.tensorflow_export.helper import loaded, run_graphdef, serve, tf

FEEDS = {"x": np.linspace(-1, 1, 8, dtype="f").reshape(2, 4)}


@pytest.fixture
def graph():
    return gp.load(perceptron(width=4))


def named(inputs, outputs):
    """Output k is the sum of the inputs, plus k."""
    builder = gp.GraphBuilder()
    total = sum(builder.input(name, "float32", ["n"]) * (i + 1) for i, name in enumerate(inputs))
    return builder.build({name: total + k for k, name in enumerate(outputs)})


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("inputs", "keys"),
    [
        (["x:0", "input.1", "/a b/é", "7"], ["x:0", "input.1", "/a b/é", "7"]),
        (["self", "class", "X", "x", "x²"], ["self_", "class_", "X", "x", "x_"]),
        (["a.b", "a_b", "a/b"], ["a_b_", "a_b", "a_b__"]),
    ],
)
def test_signature_keys(inputs, keys, tmp_path, caplog):
    outputs = ["y:1", "onnx::Add_3", "lambda", "Y:1"]
    with caplog.at_level(logging.INFO, "graphport"):
        saved = loaded(named(inputs, outputs), tmp_path)
    results = serve(saved, {key: np.float32([10**i]) for i, key in enumerate(keys)})
    total = sum((i + 1) * 10**i for i in range(len(keys)))
    assert_same(results, {name: np.float32([total + k]) for k, name in enumerate(outputs)})
    reported = [record.args for record in caplog.records if record.name == "graphport"]
    assert reported == [(name, key) for name, key in zip(inputs, keys) if name != key]


def test_graphdef_names(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "graphport"):
        gp.save(named(["a:0", "cut:2", "/b"], ["n:3", "n:1", "Const", "a:1", "y", "y:0"]), tmp_path / "model.pb")
    assert dict(record.args for record in caplog.records) == {"/b": "b:0", "a:1": "a_1:0", "y:0": "y_0:0"}
    feeds = {name: np.float32([1]) for name in ("a", "cut:2", "b")}
    results = run_graphdef(tmp_path / "model.pb", feeds, ["n:3", "n:1", "Const", "a_1", "y", "y_0"])
    assert [y.item() for y in results.values()] == [6, 7, 8, 9, 10, 11]


def test_outputs_that_are_inputs_constants_or_weights(tmp_path):
    proto = model("g (float[2] x) => (float[2] x, int64[1] n, float[2] w) { n = Shape(x) }", w=np.float32([1, 2]))
    feeds = {"x": np.float32([3, 4])}
    assert_same(serve(loaded(proto, tmp_path), feeds), stock(proto, feeds))


def test_the_signature_keeps_dtypes_and_dynamic_dimensions(graph, tmp_path):
    signature = loaded(graph, tmp_path).signatures["serving_default"]
    assert signature.structured_input_signature[1]["x"].shape.as_list() == [None, 4]
    assert signature.structured_outputs["y"].shape.as_list() == [None, 4]


def test_the_loader_that_serving_uses(graph, tmp_path):
    gp.save(graph, tmp_path, format="savedmodel")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        meta = tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path))
        signature = meta.signature_def["serving_default"]
        y = session.run(signature.outputs["y"].name, {signature.inputs["x"].name: FEEDS["x"]})
        session.run(meta.saver_def.save_tensor_name, {meta.saver_def.filename_tensor_name: str(tmp_path / "again")})
    assert signature.method_name == "tensorflow/serving/predict"
    assert_same({"y": y}, stock(perceptron(width=4), FEEDS))
    np.testing.assert_array_equal(tf.train.load_variable(str(tmp_path / "again"), "w1"), graph.weights["w1"])


def test_text_says_what_binary_does(graph, tmp_path):
    for name in ("model.pb", "model.pbtxt", "folder/saved_model.pbtxt"):
        gp.save(graph, tmp_path / name)
    binary = tf.compat.v1.GraphDef.FromString((tmp_path / "model.pb").read_bytes())
    assert text_format.Parse((tmp_path / "model.pbtxt").read_text(), tf.compat.v1.GraphDef()) == binary
    assert_same(serve(tf.saved_model.load(str(tmp_path / "folder")), FEEDS), stock(perceptron(width=4), FEEDS))


@pytest.mark.parametrize("name", ["model.pb", "model.pbtxt", "folder/saved_model.pb"])
def test_graphport_reads_it_back(name, graph, tmp_path):
    gp.save(graph, tmp_path / name)
    (y,) = gp.Session(gp.load(tmp_path / name)).run(FEEDS).values()
    assert_same({"y": y}, stock(perceptron(width=4), FEEDS))


def test_the_same_input_gives_the_same_bytes_and_is_not_changed(graph, tmp_path):
    for folder in ("a", "b"):
        gp.save(graph, tmp_path / folder / "saved_model.pb")
        gp.save(graph, tmp_path / folder / "frozen.pb")
    assert files(tmp_path / "a") == files(tmp_path / "b")


def test_replacing_a_saved_model_keeps_other_files(graph, tmp_path):
    theirs = ["notes.txt", "assets.extra/warmup", "variables/mine.npy"]
    for name in [*theirs, "saved_model.pbtxt", "fingerprint.pb", "variables/variables.data-00001-of-00002"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    gp.save(graph, tmp_path)
    found = files(tmp_path)
    assert [found.pop(name).decode() for name in theirs] == theirs
    assert sorted(found) == ["saved_model.pb", "variables/variables.data-00000-of-00001", "variables/variables.index"]


def test_a_saved_model_can_replace_the_one_that_it_was_read_from(tmp_path):
    proto, feeds = perceptron(width=300), {"x": np.ones((1, 300), "f")}
    gp.save(gp.load(proto), tmp_path, format="savedmodel")
    assert_same(serve(loaded(tmp_path, tmp_path), feeds), stock(proto, feeds))


@pytest.mark.parametrize("target", [".", "thesis.tex"])
def test_nothing_else_is_replaced(target, graph, tmp_path):
    (tmp_path / "thesis.tex").write_text("precious")
    with pytest.raises(gp.GraphportError, match="Cannot write"):
        gp.save(graph, tmp_path / target, format="savedmodel")
    assert files(tmp_path) == {"thesis.tex": b"precious"}


def test_a_graphdef_that_is_too_large_points_to_saved_model(graph, tmp_path, monkeypatch):
    monkeypatch.setattr(graphdef, "LARGEST_MESSAGE", 100)
    with pytest.raises(gp.GraphportError, match="--to savedmodel"):
        gp.save(graph, tmp_path / "model.pb")
    assert not files(tmp_path)


def test_backprop_ops_need_lowering(tmp_path):
    builder = gp.GraphBuilder()
    graph = builder.build({"y": gp.ops.cubederivative(builder.input("x", "float32", [2, 4]))})
    with pytest.raises(gp.NoOpNameFound, match="--lower") as refusal:
        gp.save(graph, tmp_path / "model.pb")
    assert (refusal.value.format, list(refusal.value.ops)) == ("tensorflow", ["cubederivative"])
    gp.save(graph, tmp_path / "model.pb", lower=True)
    assert_same(run_graphdef(tmp_path / "model.pb", FEEDS, "y"), {"y": 3 * FEEDS["x"] ** 2})


def test_everything_in_the_way_is_named_at_once():
    proto = model("""g (uint8[n] file, float[n] x) => (float[h, w, 3] a, float[n] b, seq(float[n]) c) {
        image = ImageDecoder(file)  a = Cast<to=1>(image)
        rare = Cast<to=18>(x)  b = Cast<to=1>(rare)  c = SequenceConstruct(x) }""")
    problems = gp.validate(gp.load(proto), to="savedmodel").problems
    assert [(problem.code, problem.op) for problem in problems] == [
        ("NoOpNameFound", "ImageDecoder"),
        ("Unsupported", None),
        ("Unsupported", "Cast"),
    ]


def with_default(inputs):
    text = f"g (float[n, 2] x, {inputs}) => (float[n, 2] y) {{ h = MatMul(x, w)  y = Add(h, start) }}"
    return model(text, w=np.float32([[1, 2], [3, 4]]), start=np.float32([[0.5, -1]]))


def test_an_input_with_a_default_may_be_fed(tmp_path):
    proto, x, start = with_default("float[1, 2] start"), np.ones((1, 2), "f"), np.float32([[10, 20]])
    saved = loaded(proto, tmp_path / "saved")
    assert [variable.name for variable in saved.variables] == ["w:0"]
    assert_same(serve(saved, {"x": x}), stock(proto, {"x": x}))
    assert_same(saved.signatures["all_inputs"](x=x, start=start), stock(proto, {"x": x, "start": start}))
    gp.save(gp.load(proto), tmp_path / "model.pb")
    for feeds in ({"x": x}, {"x": x, "start": start}):
        assert_same(run_graphdef(tmp_path / "model.pb", feeds, ["y"]), stock(proto, feeds))


def test_a_file_that_lists_all_its_weights_as_inputs_still_has_weights(tmp_path):
    saved = loaded(with_default("float[1, 2] start, float[2, 2] w"), tmp_path)
    assert sorted(variable.name for variable in saved.variables) == ["start:0", "w:0"]
    assert list(saved.signatures) == ["serving_default"]


def test_the_summary_has_the_names_that_the_file_has(run):
    gp.save(named(["in"], ["/out"]), "m.gport")
    assert "in   in_: float32[n]\n  out  /out:" in run("convert", "m.gport", "m", "--to", "savedmodel").stdout
    assert serve(tf.saved_model.load("m"), {"in_": np.float32([2])})["/out"] == 2
    assert "in   in: float32[n]\n  out  out:0:" in run("convert", "m.gport", "m.pb").stdout
    assert run_graphdef(Path("m.pb"), {"in": np.float32([2])}, ["out:0"])["out:0"] == 2


def test_tensorflow_cannot_load_a_signature_whose_key_is_a_keyword(tmp_path):
    """Which is why such an input is renamed."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float32)
        tf.compat.v1.saved_model.simple_save(session, str(tmp_path / "m"), {"in": x}, {"y": -x})
    with pytest.raises(ValueError, match="'in' is not a valid parameter name"):
        tf.saved_model.load(str(tmp_path / "m"))
