"""SavedModels and checkpoints: signatures, tags, names, variables, state and assets."""

import logging
import shutil

import numpy as np
import pytest

import graphport as gp
from graphport.importer.tensorflow import summarize
from tests.tensorflow_import.oracle import assert_close, load_graph_def, run, tf
from tests.tensorflow_import.zoo import ZOO
from tests.tensorflow_import.zoo.saving import normal, text

v1 = tf.compat.v1
X, KERNEL, SHIFT = normal(2, 3), normal(3, 3), normal(3)


class Model(tf.Module):
    def __init__(self):
        self.kernel = tf.Variable(KERNEL, name="kernel")
        self.shift = tf.Variable(SHIFT, name="shift", trainable=False)
        self.total = tf.Variable(SHIFT, name="total")
        self.seen = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)

    def serve(self, x):
        hidden = tf.matmul(x, self.kernel, name="hidden")
        return {"y_10": hidden + self.shift, "y_2": -hidden}

    def accumulate(self, x):
        for row in x:
            if row[0] > -99:
                self.total.assign_add(row)
        return {"total": self.total * 2}

    def remember(self, x):
        self.seen.insert(tf.constant([1], tf.int64), tf.constant([2], tf.int64))
        return {"x": x + 1}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, folder = Model(), tmp_path_factory.mktemp("saved") / "modèle 1"
    functions = {"serving_default": model.serve, "accumulate": model.accumulate, "remember": model.remember}
    traced = {k: tf.function(f).get_concrete_function(tf.TensorSpec([None, 3], name="x")) for k, f in functions.items()}
    tf.saved_model.save(model, str(folder), signatures=traced)
    return folder


@pytest.fixture
def copied(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def names(ports):
    return [port.name for port in ports]


def trainable(graph):
    return {name: v.metadata_props.get("trainable") != "false" for name, v in graph.model.graph.initializers.items()}


def test_variables_are_named_weights_that_keep_their_flag(saved):
    graph = gp.load(saved / "saved_model.pb")
    assert (names(graph.inputs), names(graph.outputs)) == (["x"], ["y_2", "y_10"])
    assert trainable(graph) == {"kernel": True, "shift": False}
    np.testing.assert_array_equal(graph.weights["kernel"], KERNEL)


def test_tensors_inside_functions_can_be_outputs_and_inputs(saved):
    head = gp.load(saved, outputs=["hidden"])
    assert_close([gp.Session(head).run({"x": X})["hidden:0"]], [X @ KERNEL])
    tail = gp.load(saved, inputs=["hidden:0"], outputs=["y_10"], shapes={"hidden": [2, 3]})
    assert str(tail.inputs[0]) == "hidden:0: float32[2, 3]"
    assert_close([gp.Session(tail).run({"hidden:0": X})["y_10"]], [X + SHIFT])


def test_changed_variables_become_inputs_and_outputs(saved, caplog):
    graph = gp.load(saved, signature="accumulate")
    assert "changes variables (total)" in caplog.text
    assert names(graph.outputs) == ["total", "total_out"]
    function = (loaded := tf.saved_model.load(str(saved))).signatures["accumulate"]
    feeds = {"x": X}
    for _ in range(2):
        want = [function(x=X)["total"].numpy(), loaded.total.numpy()]
        for got in run(graph, feeds):
            assert_close(got, want)
        feeds["total_in"] = got[1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"signature": "remember"}, gp.Unsupported, "changes the table"),
        ({"signature": "nope"}, gp.InvalidInput, "can be accumulate, remember, serving_default"),
        ({"tag": "train"}, gp.InvalidInput, "--tag can be 'serve'"),
        ({"outputs": ["hiden"]}, gp.InvalidInput, "did you mean 'hidden:0'"),
        ({"outputs": ["hidden:1"]}, gp.InvalidInput, "has 1 outputs"),
        ({"inputs": []}, gp.InvalidInput, "also depend on"),
        ({"shapes": {"x": [2, 4]}}, gp.InvalidInput, "does not fit"),
        ({"shapes": {"hidden": [2, 3]}}, gp.InvalidInput, "not an input"),
    ],
)
def test_wrong_choices_name_the_right_ones(saved, options, error, message):
    with pytest.raises(error, match=message):
        gp.load(saved, **options)


def test_an_output_gives_way_to_an_input_of_its_name(tmp_path, caplog):
    double = tf.function(lambda x: {"x": x * 2}).get_concrete_function(tf.TensorSpec([2, 3], name="x"))
    tf.saved_model.save(tf.Module(), str(tmp_path), signatures=double)
    assert_close([gp.Session(gp.load(tmp_path)).run({"x": X})["x_out"]], [X * 2])
    assert "x is called x_out" in caplog.text


def test_a_default_argument_need_not_be_fed(tmp_path):
    root = tf.Module()
    root.f = tf.function(lambda x, scale=tf.constant(3.0): {"y": x * scale}, [tf.TensorSpec([2, 3]), tf.TensorSpec([])])  # noqa: B008
    tf.saved_model.save(root, str(tmp_path), signatures=root.f)
    for feeds, scale in ({"x": X}, 3), ({"x": X, "scale": np.array(5, np.float32)}, 5):
        for got in run(gp.load(tmp_path), feeds):
            assert_close(got, [X * scale])


def test_a_model_without_functions_can_only_be_inspected(tmp_path):
    root = tf.Module()
    root.weights = tf.Variable(tf.ones([3, 5]))
    tf.saved_model.save(root, str(tmp_path))
    assert summarize(tmp_path, "savedmodel").parameters == 15
    with pytest.raises(gp.InvalidInput, match="has no signatures"):
        gp.load(tmp_path)


def test_a_serving_folder_gives_its_highest_version(saved, tmp_path, caplog):
    shutil.copytree(saved, tmp_path / "10")
    shutil.copytree(saved, tmp_path / "9", ignore=shutil.ignore_patterns("variables"))
    (tmp_path / "11").mkdir()
    with caplog.at_level(logging.INFO, "graphport"):
        assert set(gp.load(tmp_path).weights) == {"kernel", "shift"}
    assert "version 10" in caplog.text


@pytest.mark.parametrize("file", ["variables.index", "variables.data-00000-of-00001"])
def test_missing_checkpoint_files_are_named(copied, file):
    (copied / "variables" / file).unlink()
    with pytest.raises(gp.InvalidModel, match=f"{file} is missing") as raised:
        gp.load(copied)
    assert len(raised.value.problems) == 1


def test_the_same_model_gives_the_same_bytes(saved, tmp_path):
    for name in "a.onnx", "b.onnx":
        gp.save(gp.load(saved, signature="accumulate"), tmp_path / name)
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


def test_summary(saved):
    summary = summarize(saved, "savedmodel")
    assert list(summary.signatures) == ["accumulate", "remember", "serving_default"]
    assert (summary.parameters, summary.ops["MatMul"], str(summary.inputs[0])) == (12, 1, "x: float32[?, 3]")
    nodes = {node.name: node for node in summary.nodes}
    assert [nodes[name].op for name in nodes["hidden"].inputs] == ["Placeholder", "ReadVariableOp"]


def test_tags_choose_among_text_graphs(tmp_path):
    builder = v1.saved_model.Builder(str(tmp_path / "model"))
    for factor, tags in (2.0, ["serve"]), (3.0, ["serve", "gpu"]):
        with tf.Graph().as_default(), v1.Session() as session:
            x = v1.placeholder(tf.float32, [2, 3])
            signatures = {"only": v1.saved_model.predict_signature_def({"x": x}, {"y": x * factor})}
            add = (
                builder.add_meta_graph if factor == 3 else lambda *a: builder.add_meta_graph_and_variables(session, *a)
            )
            add(tags, signatures)
    builder.save(as_text=True)
    for tag, factor in (None, 2), ("gpu,serve", 3):
        assert_close([gp.Session(gp.load(tmp_path / "model", tag=tag)).run({"x": X})["y"]], [X * factor])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A training graph, saved and frozen."""
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x, label = (v1.placeholder(tf.float32, [None, 3], name) for name in ("x", "label"))
        kernel = v1.Variable(KERNEL, name="kernel", use_resource=False)
        shift = v1.Variable(SHIFT, name="moving_mean", trainable=False)
        keep = v1.placeholder_with_default(1.0, (), "keep")
        y = tf.identity(tf.nn.relu(x @ kernel + shift, "relu") * keep, "y")
        v1.train.MomentumOptimizer(0.1, 0.9).minimize(tf.reduce_sum(y * label, name="loss"))
        session.run(v1.global_variables_initializer())
        prefix = v1.train.Saver(sharded=True).save(session, str(tmp_path_factory.mktemp("run") / "model.ckpt"), 7)
        frozen = v1.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), ["y"])
    return f"{prefix}.meta", graph.as_graph_def(), frozen


def test_a_checkpoint_leaves_out_training(checkpoint):
    graph = gp.load(checkpoint[0])
    assert (names(graph.inputs), names(graph.outputs)) == (["x:0", "label:0"], ["loss:0"])
    assert trainable(graph) == {"kernel": True, "moving_mean": False}


def test_a_placeholder_with_a_default_is_an_input_only_if_named(checkpoint):
    graph = gp.load(checkpoint[0], inputs=["keep", "x"], outputs=["y"])
    got = gp.Session(graph).run({"keep:0": np.float32(2), "x:0": X})["y:0"]
    assert_close([got], [np.maximum(X @ KERNEL + SHIFT, 0) * 2])


def test_a_graph_without_a_saver_restores_by_name(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        kernel = v1.Variable(KERNEL, name="kernel")
        tf.matmul(v1.placeholder(tf.float32, [2, 3], "x"), kernel, name="y")
        v1.train.export_meta_graph(str(tmp_path / "model.meta"))
        session.run(kernel.initializer)
        v1.train.Saver().save(session, str(tmp_path / "model"), write_meta_graph=False)
    assert_close([gp.Session(gp.load(tmp_path / "model.meta")).run({"x": X})["y:0"]], [X @ KERNEL])


def test_a_frozen_graph_has_weights_and_can_be_cut(checkpoint):
    graph = load_graph_def(checkpoint[2])
    assert (names(graph.inputs), names(graph.outputs)) == (["x:0"], ["y:0"])
    assert trainable(graph) == {"kernel": True, "moving_mean": False}
    assert str(load_graph_def(checkpoint[2], ["relu"]).inputs[0]) == "relu:0: float32[?, 3]"


def test_a_graph_that_was_not_frozen_is_refused(checkpoint):
    with pytest.raises(gp.Unsupported, match=r"'kernel' has no value.*Freeze the graph"):
        load_graph_def(checkpoint[1], outputs=["y"])


@pytest.fixture(scope="module")
def with_asset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("asset") / "model"
    ZOO["module_vocabulary_file"](str(folder))
    return folder


def rename_asset(folder):
    file = folder / "saved_model.pb"
    file.write_bytes(file.read_bytes().replace(b"vocab.txt", b"../../out"))


def link_asset(folder):
    (folder / "assets/vocab.txt").unlink()
    (folder / "assets/vocab.txt").symlink_to(folder.parent / "out")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (rename_asset, "outside the model's folder"),
        (link_asset, "outside the model's folder"),
        (lambda folder: (folder / "assets/vocab.txt").unlink(), "'vocab.txt' is missing"),
        (lambda folder: (folder / "assets/vocab.txt").write_text("cat\t1\n"), "has 1 lines, but the table needs 2"),
    ],
)
def test_assets_come_from_the_models_folder_alone(with_asset, tmp_path, damage, message):
    folder = shutil.copytree(with_asset, tmp_path / "model")
    shutil.copy(folder / "assets/vocab.txt", tmp_path / "out")
    damage(folder)
    with pytest.raises(gp.InvalidModel, match=message):
        gp.load(folder)


def test_a_download_cache_may_link_every_file(with_asset, tmp_path):
    folder = shutil.copytree(with_asset, tmp_path / "snapshot")
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate([file for file in folder.rglob("*") if file.is_file()]):
        file.symlink_to(file.rename(tmp_path / "blobs" / str(number)))
    assert gp.Session(gp.load(folder)).run({"words": text("cat")})["weight"].tolist() == [-2]


@pytest.mark.parametrize("odd", [b"c", b"\xff"], ids=["text", "bytes"])
def test_a_graph_def_fills_its_tables(odd):
    with tf.Graph().as_default() as source:
        table = tf.lookup.StaticHashTable(
            tf.lookup.KeyValueTensorInitializer([b"a", "é".encode(), odd], [1.5, 2.5, 3.5]), 0.0
        )
        found = table.lookup(v1.placeholder(tf.string, [None], "words"))
    for got in run(load_graph_def(source.as_graph_def(), outputs=[found.name]), {"words:0": text("é", "b", "a")}):
        assert_close(got, [np.float32([2.5, 0, 1.5])])


@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.parametrize(
    "update",
    [
        lambda v, x: v1.assign_sub(v, x[0] * KERNEL),
        lambda v, x: v[::-2, :].assign(x),
        lambda v, x: v1.scatter_update(v, [2, 0], x),
        lambda v, x: v1.scatter_sub(v, [1, 1], x),
        lambda v, x: v1.scatter_max(v, [[1, 2]], 0.5),
        lambda v, x: v1.scatter_nd_add(v, [[0, 1], [2, 2]], x[:, 0]),
    ],
)
def test_updates_of_variables(tmp_path, update, resource):
    with tf.Graph().as_default(), v1.Session() as session:
        x, variable = v1.placeholder(tf.float32, [2, 3], "x"), v1.Variable(KERNEL, name="v", use_resource=resource)
        y = tf.add(update(variable, x), 1, "y")
        session.run(variable.initializer)
        prefix = v1.train.Saver().save(session, str(tmp_path / "model"))
        want = [session.run(y, {x: X}), session.run(variable)]
    for got in run(gp.load(f"{prefix}.meta", inputs=["x"], outputs=["y"]), {"x:0": X}):
        assert_close(got, want)


@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: v1.train.GradientDescentOptimizer(0.1),
        lambda: v1.train.MomentumOptimizer(0.1, 0.9, use_nesterov=True),
        lambda: v1.train.AdamOptimizer(0.1, epsilon=0.5),
    ],
)
def test_training_steps_follow_tensorflows(tmp_path, optimizer, resource):
    with tf.Graph().as_default(), v1.Session() as session:
        x, kernel = v1.placeholder(tf.float32, [2, 3], "x"), v1.Variable(KERNEL, name="k", use_resource=resource)
        with tf.control_dependencies([optimizer().minimize(tf.reduce_sum(tf.tanh(x @ kernel)))]):
            y = tf.identity(x, "y")
        session.run(v1.global_variables_initializer())
        graph = gp.load(v1.train.Saver().save(session, str(tmp_path / "model")) + ".meta", outputs=["y"])
        ours, state = gp.Session(graph), {}
        for _ in range(3):
            session.run(y, {x: X})
            outputs = ours.run({"x": X, **state})
            state = {name.removesuffix("_out") + "_in": value for name, value in outputs.items() if name != "y:0"}
            assert_close([state["k_in"]], [session.run(kernel)])


def test_sparse_and_ragged_tensors_are_given_as_their_parts(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.sparse_placeholder(tf.float32, [None, 3])
        rows = tf.RaggedTensor.from_value_rowids(x.values, x.indices[:, 0], x.dense_shape[0])
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"x": x}, {"y": rows})
    feeds = {"x_indices": np.array([[1, 0], [1, 2]]), "x_values": SHIFT[:2], "x_dense_shape": np.array([2, 3])}
    outputs = gp.Session(gp.load(tmp_path / "model")).run(feeds)
    assert_close([outputs["y_0"], outputs["y_1"]], [SHIFT[:2], np.array([0, 0, 2])])
