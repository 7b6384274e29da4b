import json

import numpy as np
import onnx
import pytest
from PIL import Image

from tests.models import model, perceptron, saved, stock
from tests.paths import DIGITS


def scaled(proto, name, factor):
    (tensor,) = (tensor for tensor in proto.graph.initializer if tensor.name == name)
    tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * np.float32(factor), name))
    return proto


def anonymous(proto):
    """As another converter would write it: no tensor keeps its name."""
    for thing in (*proto.graph.input, *proto.graph.output, *proto.graph.initializer, *proto.graph.value_info):
        thing.name = f"other/{thing.name}"
    for node in proto.graph.node:
        node.input[:], node.output[:] = (
            [name and f"other/{name}" for name in names] for names in (node.input, node.output)
        )
    return proto


def first_divergence(run, *arguments):
    return json.loads(run("compare", *arguments, "--json", status=1).stdout)["first_divergence"]


@pytest.mark.parametrize("other", ["m.gport", "m.pb"])
def test_a_conversion_agrees(other, run):
    run("convert", saved(perceptron(), "m.onnx"), other)
    assert "256 values agree" in run("compare", "m.onnx", other).stdout


def test_saved_outputs(run, rng):
    feeds = {"x": rng.normal(size=(3, 128)).astype("f")}
    y = stock(saved(perceptron(), "m.onnx"), feeds)["y"]
    np.savez("in.npz", **feeds)
    np.savez("right.npz", y=y)
    y[1, 5] += 0.25
    np.savez("wrong.npz", y=y)
    run("compare", "m.onnx", "right.npz", "-i", "in.npz")
    assert (
        "1 of 384 values differ; max error 0.25"
        in run("compare", "m.onnx", "wrong.npz", "-i", "in.npz", status=1).stdout
    )
    run("compare", "m.onnx", "wrong.npz", "-i", "in.npz", "--atol", 0.3)
    assert "-i" in run("compare", "m.onnx", "right.npz", status=1).stderr


def test_an_altered_weight_is_named(run):
    saved(scaled(perceptron(layers=6), "b3", 1.5), "b.onnx")
    printed = run("compare", saved(perceptron(layers=6), "a.onnx"), "b.onnx", status=1).stdout
    assert "node 'bias3' (Add) of the second model, output 'a3'" in printed
    assert "weight 'b3' differs" in printed


def test_nan_against_nan_is_no_agreement(run):
    saved(model("g (float[2] x) => (float[2] y) { y = Sqrt(x) }"), "m.onnx")
    assert "NaN throughout" in run("compare", "m.onnx", "m.onnx", "-i", "x=-1,-2", status=1).stdout


@pytest.mark.parametrize("rename", [lambda proto: proto, anonymous])
def test_a_fault_deep_inside_minilm(rename, hub, run):
    source = hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    proto = onnx.load(source)
    (node,) = (node for node in proto.graph.node if node.name == "/encoder/layer.3/attention/self/Softmax")
    node.op_type = "Sigmoid"
    del node.attribute[:]
    found = first_divergence(run, source, saved(rename(proto), "faulty.onnx"))
    assert (found["node"], found["tensor"]) == (node.name, node.output[0])


@pytest.mark.parametrize("reference", [[], ["--reference", "tensorflow"]])
def test_a_fault_inside_a_converted_saved_model(reference, run):
    if reference:
        pytest.importorskip("tensorflow")
    run("convert", DIGITS, "m.onnx")
    run("compare", DIGITS, "m.onnx", *reference)
    proto = onnx.load("m.onnx")
    node = [node for node in proto.graph.node if node.op_type == "Conv"][1]
    found = first_divergence(run, DIGITS, saved(scaled(proto, node.input[1], 1.1), "faulty.onnx"), *reference)
    assert (found["node"], found["tensor"]) == (node.name, node.output[0])


def test_tensorflow_checks_our_own_import_of_a_graphdef(run):
    pytest.importorskip("tensorflow")
    run("convert", saved(perceptron(), "m.onnx"), "m.pb")
    assert "256 values agree" in run("compare", "m.pb", "--reference", "tensorflow").stdout


def test_two_models_draw_the_same_random_numbers(run):
    text = "g (float[50] x) => (float[50] y) {{ {} n = RandomNormalLike(z) y = Add(z, n) }}"
    saved(model(text.format("z = Abs(x)")), "a.onnx")
    saved(model(text.format("m = Neg(x) z = Abs(m)")), "b.onnx")
    assert "50 values agree" in run("compare", "a.onnx", "b.onnx").stdout
    run("execute", "a.onnx", "--random", "-o", "out.npz")
    np.save("x.npy", np.zeros(50))
    assert "RandomNormalLike node 'n'" in run("compare", "a.onnx", "out.npz", "-i", "x.npy", status=1).stderr


def test_nan_in_one_model_is_told(run):
    saved(model("g (float[2] x) => (float[2] y) { y = Sqrt(x) }"), "a.onnx")
    saved(model("g (float[2] x) => (float[2] y) { y = Abs(x) }"), "b.onnx")
    printed = run("compare", "a.onnx", "b.onnx", "-i", "x=-1,-2", status=1).stdout
    assert "2 of 2 values differ, 2 by being NaN or infinite in one\n" in printed


def test_the_tensorflow_model_may_come_second_and_have_state(run):
    tf = pytest.importorskip("tensorflow")
    module = tf.Module()
    module.total = tf.Variable(1.0, name="total")
    serve = tf.function(lambda x: {"y": x * module.total.assign_add(1.0)}, [tf.TensorSpec([3], name="x")])
    tf.saved_model.save(module, "counter", serve)
    run("convert", "counter", "m.onnx")
    assert "3 values agree" in run("compare", "m.onnx", "counter", "--reference", "tensorflow").stdout


def test_random_inputs_fit_both_models(run):
    saved(model("g (float[?, ?] x) => (float[?, ?] y) { y = Abs(x) }"), "a.onnx")
    saved(model("g (float[1, 5] x) => (float[1, 5] y) { y = Abs(x) }"), "b.onnx")
    assert "5 values agree" in run("compare", "a.onnx", "b.onnx").stdout


def test_arithmetic_on_sizes_is_not_blamed(run):
    saved(model("g (float[n, 6] x) => (float[n, 6] y) { y = Tanh(x) }", spare=np.int64([0, 0])), "a.onnx")
    text = "g (float[n, 6] x) => (float[n, 6] y) { s = Shape(x) [fault] r = Sigmoid(x) y = Reshape(r, s) }"
    assert first_divergence(run, "a.onnx", saved(model(text), "b.onnx"))["node"] == "fault"


def test_made_up_inputs_and_tensorflows_cause_are_named(run):
    pytest.importorskip("tensorflow")
    text = "g (float[n] x) => (float[1] y) { y = Gather(x, far) }"
    run("convert", saved(model(text, far=[70]), "m.onnx"), "m", "--to", "savedmodel")
    printed = run("compare", "m", "--reference", "tensorflow", status=1).stderr
    assert "Random data may not suit x" in printed
    assert "70 is not in [0, 2)" in printed


def test_a_tensor_made_from_sizes_vouches_for_nothing(run):
    text = """g (float[n] x) => (float[n] y) {{ [fault] h = {}(x) n = Size(h) steps = Range(zero, n, one)
        ramp = Cast<to = 1>(steps) y = Add(h, ramp) }}"""
    a, b = (model(text.format(name), zero=0, one=1) for name in ("Tanh", "Sigmoid"))
    assert first_divergence(run, saved(a, "a.onnx"), saved(anonymous(b), "b.onnx"))["node"] == "fault"


def test_rounding_is_laid_at_no_node(run):
    text = "g (float[2] x) => (float[2] y) { y = Add(x, b) }"
    for name, bias in (("a.onnx", 0), ("b.onnx", 3e-4)):
        saved(model(text, b=np.float32([1, bias])), name)
    assert "No node stands out" in run("compare", "a.onnx", "b.onnx", "-i", "x=100,0", status=1).stdout


def test_a_model_that_ignores_its_mask_does_not_pass(run):
    ports = "g (float[n, t] x, int64[n, t] attention_mask) => (float[n, t] y)"
    saved(model(ports + "{ kept = Cast<to = 1>(attention_mask)  y = Mul(x, kept) }"), "masked.onnx")
    saved(model(ports + "{ y = Identity(x) }"), "careless.onnx")
    for shape in "1,4", "3,2":
        shapes = ["--shape", f"attention_mask={shape}", "--shape", f"x={shape}"]
        run("compare", "masked.onnx", "careless.onnx", *shapes, status=1)


def test_made_up_ids_reach_the_whole_table(run, rng):
    text = "g (int32[n, 64] ids) => (float[n, 64, 2] y) { wide = Cast<to = 7>(ids)  y = Gather(table, wide) }"
    table = rng.normal(size=(10, 2)).astype("f")
    saved(model(text, table=table), "a.onnx")
    table[9] += 1
    saved(model(text, table=table), "b.onnx")
    run("compare", "a.onnx", "b.onnx", status=1)


def test_outputs_that_are_all_empty_show_nothing(run):
    saved(model("g (float[n] x) => (float[m] y) { never = IsNaN(x)  y = Compress(x, never) }"), "m.onnx")
    assert "shows nothing" in run("compare", "m.onnx", "m.onnx", status=1).stderr


def test_a_lossy_model_is_judged_by_its_rms_error(run, rng):
    feeds = {"x": rng.normal(size=(50, 128)).astype("f")}
    np.savez("in.npz", **feeds)
    want = stock(saved(perceptron(), "m.onnx"), feeds)["y"]
    got = stock(saved(scaled(perceptron(), "w1", 1.05), "lossy.onnx"), feeds)["y"]
    error = np.sqrt(np.mean((got - want) ** 2) / np.mean(want**2))
    command = "compare", "m.onnx", "lossy.onnx", "-i", "in.npz", "--max-error"
    assert "Layers that add the most" in run(*command, 0.9 * error, status=1).stdout
    report = json.loads(run(*command, 1.1 * error, "--json").stdout)
    (output,) = report["outputs"]
    assert output["rms_error"] == pytest.approx(error, 1e-3)
    assert output["cosine"] == pytest.approx(np.vdot(got, want) / np.linalg.norm(got) / np.linalg.norm(want), 1e-5)
    assert output["top1"] == np.mean(got.argmax(1) == want.argmax(1))
    assert report["layers"][0]["node"] == "dense1"


def test_made_up_ids_fit_their_table_though_they_are_floats(run):
    text = "g (float[64] ids) => (float[64] y) { rows = Cast<to = 7>(ids)  y = Gather(table, rows) }"
    table = np.arange(20, dtype="f")
    saved(model(text, table=table), "a.onnx")
    saved(model(text, table=np.where(table == 10, 0, table)), "b.onnx")
    assert "max error 10 " in run("compare", "a.onnx", "b.onnx", status=1).stdout


def test_int8_is_tried_over_its_range_and_differs_by_steps(run):
    saved(model("g (int8[256] x) => (int8[256] y) { y = Identity(x) }"), "a.onnx")
    saved(model("g (int8[256] x) => (int8[256] y) { y = Clip(x, low) }", low=np.int8(-100)), "b.onnx")
    assert "; max error" in run("compare", "a.onnx", "b.onnx", status=1).stdout


def test_images_are_prepared_as_the_options_say(run):
    Image.new("L", (4, 4), 51).save("gray.png")
    saved(model("g (float[n, 4, 4, 1] x) => (float[n, 16] y) { y = Flatten(x) }"), "m.onnx")
    np.savez("expected.npz", y=np.full((1, 16), 0.2, "f"))
    run("compare", "m.onnx", "expected.npz", "-i", "gray.png", "--normalize", "unit")
    assert "float32[1, 4, 4, 1]" in run("bench", "m.onnx", "-i", "gray.png", "--normalize", "unit").stdout


def with_batch_norm(rng):
    text = """g (float[n, 3, 6, 8] x) => (float[n, 4, 6, 8] y) {
        c = Conv(x, kernel)  normal = BatchNormalization(c, gamma, beta, mean, variance)  y = Tanh(normal) }"""
    statistics = {name: rng.uniform(1, 2, 4).astype("f") for name in ("gamma", "beta", "mean", "variance")}
    return model(text, kernel=rng.normal(size=(4, 3, 1, 1)).astype("f"), **statistics)


@pytest.mark.parametrize("altered", ["kernel", "beta"])
def test_a_weight_that_was_only_folded_is_not_blamed(altered, run, rng):
    run("convert", saved(with_batch_norm(rng), "m.onnx"), "folded.onnx", "--optimize")
    folded = onnx.load("folded.onnx")
    assert {tensor.name for tensor in folded.graph.initializer} == {"kernel", "beta"}
    saved(scaled(folded, altered, 1.5), "bad.onnx")
    assert first_divergence(run, "m.onnx", "bad.onnx")["weights"] == [altered]


@pytest.mark.parametrize("models", [["m.onnx", "last.onnx"], ["last.onnx", "m.onnx"]])
def test_channels_on_another_axis_are_moved(models, run, rng):
    proto = with_batch_norm(rng)
    layouts = ["--inputs-as-nhwc", "x", "--outputs-as-nhwc", "y"]
    run("convert", saved(proto, "m.onnx"), "last.onnx", *layouts)
    assert "The channels of 'x', 'y' are moved" in run("compare", *models).stderr
    run("convert", saved(scaled(proto, "gamma", 1.5), "other.onnx"), "last.onnx", *layouts)
    run("compare", *models, status=1)


def test_a_lossy_model_is_pointed_to_max_error(run):
    run("convert", saved(perceptron(), "m.onnx"), "small.onnx", "--quantize", "dynamic")
    assert "--max-error" in run("compare", "m.onnx", "small.onnx", status=1).stderr
