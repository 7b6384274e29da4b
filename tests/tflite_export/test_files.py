"""Whole models: signatures, layouts, control flow, and what is refused."""

import json

import numpy as np
import pytest

import graphport as gp
from graphport.exporter.tflite import file
from graphport.ir import GraphBuilder
from graphport.maths.checks import checked
from tests.export_cases.one_op import assert_same
from tests.export_cases.programs import PROGRAMS, nested, random
from tests.models import model, perceptron, stock
from tests.tflite_export.helper import check, decoded, operators, runner, written

RESIDUAL = """g (float[n, 3, 12, 12] x) => (float[n, 5] y) <float low = {0}, float high = {6}> {
    a = Conv<pads=[1, 1, 1, 1]>(x, stem)  b = BatchNormalization(a, scale, shift, shift, scale)  c = Relu(b)
    d = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(c)
    e = Conv<group=8, pads=[1, 1, 1, 1]>(d, depthwise, shift)  f = Clip(e, low, high)
    g = Conv(f, pointwise)  h = Add(g, d)  i = Relu(h)
    j = GlobalAveragePool(i)  k = Flatten(j)  l = Gemm<transB=1>(k, head, bias)  y = Softmax(l) }"""


def residual_network():
    shapes = {"stem": (8, 3, 3, 3), "depthwise": (8, 1, 3, 3), "pointwise": (8, 8, 1, 1), "head": (5, 8), "bias": (5,)}
    weights = {name: random(*shape) / 3 for name, shape in shapes.items()}
    return model(RESIDUAL, scale=np.abs(random(8)) + 1, shift=random(8), **weights)


def test_a_network_is_channels_last_with_its_activations_fused(tmp_path):
    path = check(residual_network(), {"x": random(2, 3, 12, 12)}, tmp_path)
    assert operators(path) == {
        "TRANSPOSE": 1,
        "CONV_2D": 2,
        "PAD": 1,
        "MAX_POOL_2D": 1,
        "DEPTHWISE_CONV_2D": 1,
        "ADD": 1,
        "MEAN": 1,
        "RESHAPE": 1,
        "FULLY_CONNECTED": 1,
        "SOFTMAX": 1,
    }


@pytest.mark.parametrize("delegate", [True, False])
def test_one_file_takes_any_batch(delegate, tmp_path):
    proto = residual_network()
    run = runner(written(proto, tmp_path), delegate=delegate)
    for batch in (3, 1, 5):
        feeds = {"x": random(batch, 3, 12, 12)}
        assert_same(run(feeds), stock(proto, feeds))


def test_a_stack_of_rows_needs_no_reshaping(tmp_path):
    proto = model(
        "g (float[n, t, 4] x) => (float[n, t, 3] y) { m = MatMul(x, w)  a = Add(m, b)  y = Relu(a) }",
        w=random(4, 3),
        b=random(3),
    )
    assert operators(check(proto, {"x": random(2, 5, 4)}, tmp_path)) == {"FULLY_CONNECTED": 1}


def test_sizes_are_worked_out_without_casts(tmp_path):
    """A CAST would hide them from the runtime until it runs."""
    proto = model("""g (float[n, t, 6] x) => (float[n, t, 2, 3] y) <int64[2] heads = {2, 3}> {
        front = Shape<end=2>(x)  target = Concat<axis=0>(front, heads)  y = Reshape(x, target) }""")
    assert "CAST" not in operators(check(proto, {"x": random(2, 5, 6)}, tmp_path))


def test_ports_keep_their_names_whatever_they_are(tmp_path):
    proto = model(
        """g (float[2] "a:0", float[2] unused) => (float[2] "a:0", float[2] "b/c", float[2] again, float[2] w) {
            "b/c" = Neg("a:0")  again = Identity("b/c") }""",
        w=random(2),
    )
    check(proto, {"a:0": random(2), "unused": random(2)}, tmp_path)


def test_an_input_with_a_default_has_a_signature_of_its_own(tmp_path):
    proto = model(
        "g (float[2] x, float[2] h) => (float[2] y) { m = Mul(x, w)  y = Add(m, h) }", w=random(2), h=random(2)
    )
    path = check(proto, {"x": random(2)}, tmp_path)
    feeds = {"x": random(2), "h": np.float32([7, 8])}
    assert_same(runner(path, "all_inputs")(feeds), stock(proto, feeds))


def test_a_result_may_be_empty(tmp_path):
    proto = model("g (float[n] x) => (int64[1, m] y) { y = NonZero(x) }")
    check(proto, {"x": np.zeros(3, "f")}, tmp_path)


@pytest.mark.parametrize("name", ["nested", "growing", "never", "scan"])
def test_control_flow(name, tmp_path):
    check(*PROGRAMS[name], tmp_path)


def test_a_loop_that_never_runs_stacks_nothing(tmp_path):
    results = runner(written(nested(), tmp_path))({"x": random(2, 3), "trips": np.array(0)})
    assert_same(results, {"y": random(2, 3), "all": np.zeros((0, 2, 3), "f")})


def test_a_loop_that_stops_early_stacks_what_it_made(tmp_path):
    proto = model("""g (float[n] x) => (float[n] y, float[n] z, float[t, n] all) <int64 most = {99}, float top = {40}> {
        y, z, all = Loop(most, , x, x) <body = b (int64 i, bool going, float[n] p, float[n] q)
            => (bool more, float[n] a, float[n] b, float[n] seen) {
            a = Identity(q)  b = Add(p, q)  seen = Identity(p)
            m = ReduceSum<keepdims=0>(b)  more = Less(m, top) }> }""")
    check(proto, {"x": np.float32([1, 2])}, tmp_path)


def test_the_branch_that_is_not_taken_need_not_fit(tmp_path):
    proto = model(
        """g (float[n, k] x, bool wide) => (float[n, 3] y) {
            y = If(wide) <then_branch = t () => (float[n, 3] a) { a = MatMul(x, v) },
                          else_branch = e () => (float[n, 3] b) { b = MatMul(x, w) }> }""",
        v=random(5, 3),
        w=random(4, 3),
    )
    check(proto, {"x": random(2, 5), "wide": np.array(True)}, tmp_path)
    check(proto, {"x": random(3, 4), "wide": np.array(False)}, tmp_path)


def test_a_failed_check_raises(tmp_path):
    with GraphBuilder() as builder:
        x = builder.input("x", np.float32, ["n"])
        graph = builder.build({"y": checked(x, x > 0, "x must be positive")})
    run = runner(written(graph, tmp_path))
    assert run({"x": np.float32([1, 2])})["y"].tolist() == [1, 2]
    with pytest.raises(RuntimeError, match="out of bounds"):
        run({"x": np.float32([1, -2])})


def test_weights_that_a_flatbuffer_cannot_hold_lie_behind_it(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "LARGEST_FLATBUFFER", 1000)
    path = check(perceptron(), {"x": random(2, 128)}, tmp_path)
    assert all(buffer.offset % 16 == 0 and not len(buffer.data) for buffer in decoded(path).buffers)


def test_one_message_names_everything_in_the_way(tmp_path):
    proto = model("""g (double[2] x, string[1] s) => (double[2] y, string[1] t, int64 n) {
        y = Exp(x)  t = StringConcat(s, s)  q = SequenceConstruct(x, x)  n = SequenceLength(q) }""")
    with pytest.raises(gp.GraphportError) as caught:
        written(proto, tmp_path)
    for words in ("SequenceLength", "no Exp for float64. --float32", "with strings"):
        assert words in str(caught.value)
    assert not list(tmp_path.iterdir())


def test_the_same_model_gives_the_same_bytes(tmp_path):
    assert written(residual_network(), tmp_path).read_bytes() == written(residual_network(), tmp_path).read_bytes()


def test_graphport_reads_it_back(tmp_path):
    proto, feeds = PROGRAMS["growing"]
    assert_same(gp.Session(gp.load(written(proto, tmp_path))).run(feeds), stock(proto, feeds))


@pytest.mark.parametrize("name", ["keras_bilstm_masked", "keras_transformer_encoder", "module_nms_combined"])
def test_tensorflow_models(name, shared, tmp_path):
    folder = shared / "cases" / "models" / name
    path = written(folder / json.loads((folder / "case.json").read_text())["model"], tmp_path)
    assert_same(runner(path)(dict(np.load(folder / "inputs.npz"))), dict(np.load(folder / "expected.npz")), 1e-3)


def test_arithmetic_on_sizes_does_not_overflow(tmp_path):
    proto = model("""g (float[n] x) => (int64[1] square, int64[1] scaled) <int64 up = {44100}, int64 down = {160}> {
        n = Shape(x)  square = Mul(n, n)  more = Mul(n, up)  scaled = Div(more, down) }""")
    check(proto, {"x": np.zeros(100_000, "f")}, tmp_path)


def test_sizes_that_only_make_a_shape_are_multiplied_without_casts(tmp_path):
    proto = model("""g (float[n, t, 24] x) => (float[m, t, 2] y) <int64[1] heads = {12}, int64[1] each = {2}> {
        n = Shape<end=1>(x)  t = Shape<start=1, end=2>(x)  rows = Mul(n, heads)
        target = Concat<axis=0>(rows, t, each)  y = Reshape(x, target) }""")
    assert "CAST" not in operators(check(proto, {"x": random(2, 5, 24)}, tmp_path))


def test_a_state_may_grow_from_nothing_by_one(tmp_path):
    proto = model("""g (float[1] x, int64 trips) => (float[t] y) <float[0] none = {}> {
        y = Loop(trips, , none) <body = b (int64 i, bool going, float[k] h) => (bool more, float[j] next) {
            more = Identity(going)  next = Concat<axis=0>(h, x) }> }""")
    check(proto, {"x": random(1), "trips": np.array(3)}, tmp_path)


def test_a_cause_that_many_nodes_share_is_told_once(tmp_path):
    nodes = " ".join(f"[join{i}] s{i + 1} = StringConcat(s{i}, s0)" for i in range(30))
    with pytest.raises(gp.Unsupported) as caught:
        written(model(f"g (string[1] s0) => (string[1] s30) {{ {nodes} }}"), tmp_path)
    assert str(caught.value).count("with strings") == 1
    assert "node 'join0'" in str(caught.value)
    assert "(and at 29 more nodes)" in str(caught.value)
    assert sum(problem.node is not None for problem in caught.value.problems) == 30
