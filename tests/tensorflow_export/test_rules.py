"""Each rule against onnxruntime, or ONNX's reference, with TensorFlow running the result."""

import contextlib
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import graphport as gp
from graphport.exporter.tensorflow import TARGET
from graphport.exporter.tensorflow.kernels import KERNELS
from graphport.ir.rules import Rule
from graphport.schemas.tensorflow.dtypes import encode_dtype
from tests.export_cases.drawn import FAMILIES, drawn
from tests.export_cases.one_op import assert_same, each, expected, ints, model_of, row
from tests.export_cases.rows import ROWS
from tests.models import model
from tests.tensorflow_export.helper import check, loaded, ops_in, run_graphdef, serve, tf


@pytest.mark.parametrize("dynamic", [False, True], ids=["stored", "fed"])
@pytest.mark.parametrize("case", ROWS, ids=str)
def test_rule(case, dynamic, rng, tmp_path):
    check(*model_of(case, rng, dynamic), tmp_path, case.reference)


# Tuples become small whole numbers of each dtype in turn.
TYPED = [
    *each("Add Sub Mul Div Max Min Mod Pow Equal Less PRelu", (2, 3), (3,), opset=28),
    *each("Abs Neg Relu Sign Sqrt Tanh Round Softmax Elu ArgMin NonZero Trilu", (2, 3)),
    *(row(f"Reduce{kind}", (2, 3), ints(1)) for kind in ("Sum", "Prod", "Max", "Mean", "L1")),
    *(row(op_type, (2, 2), (2, 2)) for op_type in ("MatMul", "Gemm")),
    *(row(op_type, (1, 2, 3, 3, 3), kernel_shape=[2] * 3, strides=[1, 2, 1]) for op_type in ("MaxPool", "AveragePool")),
    *(row(op_type, (1, 2, 3, 3), (2, 2, 2, 2)) for op_type in ("Conv", "ConvTranspose")),
    *(row("Pad", (2, 3), ints(1, 0, 0, 1), mode=mode) for mode in ("constant", "reflect")),
    *(row("ScatterND", (3, 2), ints([1]), (1, 2), reduction=kind) for kind in ("none", "add", "mul", "max")),
    row("Mod", (2, 3), (3,), fmod=1),
    row("Clip", (2, 3), (), ()),
    row("Einsum", (2, 3), (3, 2), equation="ij,jk->ik"),
    row("CumSum", (2, 3), np.int64(1)),
    row("TopK", (2, 3), ints(2), largest=0, outputs=2),
    row("Tile", (2, 3), ints(2, 1)),
    row("Expand", (2, 1), ints(2, 3)),
    row("Unique", (6,)),
    row("Range", (), (), ()),
    row("DepthToSpace", (1, 4, 1, 2), blocksize=2),
]
DTYPES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float64"


def typed_cases():
    for case in TYPED:
        schema = onnx.defs.get_schema(case.op_type, case.opset)
        for dtype in map(np.dtype, DTYPES.split()):
            name = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(dtype)).lower()
            if f"tensor({name})" in schema.inputs[0].types:
                marks = () if dtype.name in ("uint16", "float16") else pytest.mark.slow
                yield pytest.param(case, dtype, id=f"{case}-{dtype}", marks=marks)


@pytest.mark.parametrize(("case", "dtype"), list(typed_cases()))
def test_every_dtype_that_onnx_allows(case, dtype, rng, tmp_path):
    inputs = [np.asarray(rng.integers(1, 4, x)).astype(dtype) if isinstance(x, tuple) else x for x in case.inputs]
    proto, feeds = model_of(replace(case, inputs=inputs), rng, dynamic=True)
    check(proto, feeds, tmp_path, reference=True, tolerance=1e-2 if dtype.itemsize == 2 else 1e-12)


def test_the_kernel_table_promises_only_what_tensorflow_registers():
    from tensorflow.python.framework import kernels

    for op_type, dtypes in KERNELS.items():
        found = [k for k in kernels.get_registered_kernels_for_op(op_type).kernel if k.device_type == "CPU"]
        limits = [c for kernel in found if not kernel.label for c in kernel.constraint if c.name == "T"]
        registered = {number for limit in limits for number in limit.allowed_values.list.type}
        assert found
        assert not limits or {encode_dtype(dtype) for dtype in dtypes} <= registered, op_type


def test_few_standard_ops_are_left_out():
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain and not schema.deprecated}
    assert standard - set(TARGET.supported_ops()) == {"DequantizePacked", "ImageDecoder"}


def test_sums_of_halves_are_kept_in_single_precision(tmp_path):
    proto = model("g (float16[n] x) => (float16 y) { y = ReduceSum<keepdims=0>(x) }")
    check(proto, {"x": np.ones(60000, np.float16)}, tmp_path)


@pytest.mark.parametrize("op_type", ["Relu", "Floor"])
def test_ties_that_an_activation_makes_go_to_the_first(op_type, tmp_path):
    proto = model(f"g (float[n, 3] x) => (int64[n, 1] y) {{ a = {op_type}(x)  y = ArgMax<axis=1>(a) }}")
    check(proto, {"x": np.float32([[-0.9, -0.5, -0.7], [50, 90, 70]])}, tmp_path)


def test_four_bit_weights_and_activations(rng, tmp_path):
    proto = model(
        """g (float[2, 3] x) => (float[2, 3] y) {
            q = QuantizeLinear(x, scale, zero)  a = DequantizeLinear(q, scale, zero)
            b = DequantizeLinear(w, scale)  y = Add(a, b) }""",
        scale=np.float32(0.125),
        zero=np.array(1, ml_dtypes.int4),
        w=np.array([[-8, 0, 7], [1, 2, 3]], ml_dtypes.int4),
    )
    check(proto, {"x": rng.normal(size=(2, 3)).astype("f")}, tmp_path, reference=True)


def test_float8_saturates(tmp_path):
    proto = model("g (float[4] x) => (float[4] y) { q = Cast<to=17>(x)  y = Cast<to=1>(q) }")
    check(proto, {"x": np.float32([0.3, -1e9, np.inf, np.nan])}, tmp_path, reference=True)


def test_random_ops_have_their_distributions(tmp_path):
    proto = model("""g (float[n] x) => (float[n] u, float[n] g, float[n] d) <float r = {0.25}, bool t = {1}> {
        u = RandomUniformLike<low=2.0, high=4.0, seed=1.0>(x)  g = RandomNormalLike<mean=1.0, scale=3.0, seed=2.0>(x)
        d = Dropout<seed=3>(x, r, t) }""")
    gp.save(gp.load(proto), tmp_path / "model.pb")
    u, g, d = run_graphdef(tmp_path / "model.pb", {"x": np.ones(40000, "f")}, "ugd").values()
    measured = [u.min(), u.max(), g.mean(), g.std(), (d == 0).mean(), d.max()]
    np.testing.assert_allclose(measured, [2, 4, 1, 3, 0.25, 4 / 3], rtol=0.05)


def test_unknown_ranks(rng, tmp_path):
    proto = model("""g (float[] a, float[] b) => (float[] y) <int64[1] last = {-1}, int64[1] one = {1}> {
        p = MatMul(a, b)  s = Slice(p, one, last, last)  u = Unsqueeze(s, last)  y = ReduceMax(u, one) }""")
    for port in (*proto.graph.input, *proto.graph.output):
        port.type.tensor_type.ClearField("shape")
    for shapes in [((2, 3), (3, 4)), ((3,), (2, 3, 4)), ((2, 4, 3), (3,))]:
        check(proto, {name: rng.normal(size=shape).astype("f") for name, shape in zip("ab", shapes)}, tmp_path)


@pytest.mark.slow
def test_with_onednn():
    """TensorFlow reads this switch once, so the other tests run again in a process of their own."""
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-k", "not onednn", "-m", "", Path(__file__).parent]
    done = subprocess.run(command, env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]


@pytest.mark.parametrize(
    "body",
    [
        "a = Less(x, one)  b = Not(a)  y = Where(b, one, two)",
        "y = Mul(x, zero)",
        "a = Sqrt(x)  y = ReduceMax(a)",
        "a = Log(x)  y = ReduceMin(a)",
        "a = Sigmoid(x)  b = Slice(a, from, to)  c = ArgMax(b)  y = Cast<to=1>(c)",
        "a = Slice(x, from, to)  b = Tanh(a)  c = ArgMax(b)  y = Cast<to=1>(c)",
        "a = Slice(x, from, to)  b = Sub(a, two)  c = Sqrt(b)  y = ReduceMax(c)",
    ],
)
def test_tensorflows_optimizer_changes_no_result(body, tmp_path):
    constants = {"zero": np.float32(0), "one": np.float32(1), "two": np.float32(2), "from": ints(2), "to": ints(6)}
    proto = model(f"g (float[6] x) => (float[n] y) {{ {body} }}", **constants)
    with np.errstate(invalid="ignore"):
        check(proto, {"x": np.float32([np.nan, np.inf, -1, 40, 50, 0.5])}, tmp_path, reference=True)


def test_pytorchs_atan2_is_zero_at_the_origin(tmp_path):
    proto = model("""g (float[4] y, float[4] x) => (float[4] angle) <float zero = {0}, float pi = {3.14159265}> {
        slope = Div(y, x)  a = Atan(slope)  up = Greater(y, zero)  plus = Add(a, pi)  minus = Sub(a, pi)
        turned = Where(up, plus, minus)  left = Less(x, zero)  angle = Where(left, turned, a) }""")
    gp.save(gp.load(proto), tmp_path / "model.pb")
    feeds = {"y": np.float32([0, 1, 2, -1]), "x": np.float32([0, 0, -1, 3])}
    angles = run_graphdef(tmp_path / "model.pb", feeds, ["angle"])["angle"]
    np.testing.assert_allclose(angles, np.arctan2(feeds["y"], feeds["x"]), rtol=1e-6)


@pytest.mark.parametrize(("locale", "lowered"), [("C", "Éa"), ("en_US", "éa")])
def test_the_locale_says_which_letters_have_a_case(locale, lowered, tmp_path):
    proto = model(f"""g (string[1] x) => (string[1] y) {{
        y = StringNormalizer<case_change_action="LOWER", locale="{locale}">(x) }}""")
    gp.save(gp.load(proto), tmp_path / "model.pb")
    assert run_graphdef(tmp_path / "model.pb", {"x": ["ÉA"]}, ["y"])["y"].tolist() == [lowered.encode()]


def test_an_index_beyond_its_own_axis_is_an_error(tmp_path):
    """It would lie within the flattened tensor."""
    proto = model("g (float[2, 3] x, int64[1, 1] i) => (float[1, 1] y) { y = GatherElements<axis=1>(x, i) }")
    gp.save(gp.load(proto), tmp_path / "model.pb")
    with pytest.raises(tf.errors.InvalidArgumentError, match="indices must be in range"):
        run_graphdef(tmp_path / "model.pb", {"x": np.ones((2, 3), "f"), "i": ints([4])}, ["y"])


def test_an_attribute_that_no_rule_reads_is_refused(monkeypatch, tmp_path):
    monkeypatch.setitem(TARGET.late_rules, "Softmax", Rule(lambda x: x))
    proto = model("g (float[2, 3] x) => (float[2, 3] y) { y = Softmax<axis=0>(x) }")
    with pytest.raises(gp.GraphportError, match="does not implement axis=0"):
        gp.save(gp.load(proto), tmp_path / "model.pb")


@pytest.mark.parametrize("keys", ["keys_strings", "keys_int64s"])
def test_a_large_table_is_hashed(keys, rng, tmp_path):
    numbers = rng.permutation(300)
    known = numbers.astype(str).astype(object) if keys == "keys_strings" else numbers
    case = row(
        "ai.onnx.ml.LabelEncoder", known[190:210], values_floats=np.arange(200.0), **{keys: known[:200].tolist()}
    )
    proto, feeds = model_of(case, rng, dynamic=True)
    check(proto, feeds, tmp_path)
    assert "LookupTableFindV2" in ops_in(tmp_path / "model.pb")
    saved = loaded(proto, tmp_path / "saved")
    for _ in range(2):
        assert_same(serve(saved, feeds), expected(proto, feeds))
    results = gp.Session(gp.load(tmp_path / "saved")).run(feeds)
    assert_same(results, expected(proto, feeds))


def test_an_empty_batch_never_has_the_wrong_shape(rng, tmp_path):
    """With oneDNN, TensorFlow's own convolution gives it its input's."""
    proto = model("g (float[n, 3, 8, 8] x) => (float[n, 5, 6, 6] y) { y = Conv(x, w) }", w=np.ones((5, 3, 3, 3), "f"))
    with contextlib.suppress(tf.errors.InvalidArgumentError):
        assert serve(loaded(proto, tmp_path), {"x": np.zeros((0, 3, 8, 8), "f")})["y"].shape == (0, 5, 6, 6)


def test_padded_channels_beside_a_convolution(rng, tmp_path):
    """As BlazeFace has them. They could crash oneDNN."""
    proto = model(
        """g (float[1, 4, 8, 8] x) => (float[1, 6, 8, 8] y, float[1, 6, 8, 8] z)
            <int64[8] pads = {0, 0, 0, 0, 0, 2, 0, 0}, int64[8] others = {0, 2, 0, 0, 0, 0, 0, 0}> {
            a = Conv(x, u)  p = Pad(a, pads)  c = Conv(a, v, b)  s = Add(p, c)  y = Relu(s)
            q = Pad(a, others)  z = Conv(q, w, b) }""",
        **{name: rng.normal(size=(*shape, 1, 1)).astype("f") for name, shape in zip("uvw", [(4, 4), (6, 4), (6, 6)])},
        b=rng.normal(size=6).astype("f"),
    )
    feeds = {"x": rng.normal(size=(1, 4, 8, 8)).astype("f")}
    assert_same(serve(loaded(proto, tmp_path), feeds), expected(proto, feeds))


@pytest.mark.parametrize("family", FAMILIES)
def test_random_attributes(family, rng, tmp_path):
    for case in drawn(family, 6):
        proto, feeds = model_of(case, rng, dynamic=False)
        check(proto, feeds, tmp_path)
        for size in proto.graph.input[0].type.tensor_type.shape.dim:
            size.ClearField("dim_value")
        check(proto, feeds, tmp_path)


@pytest.mark.parametrize("size", [256, "size"])
@pytest.mark.parametrize(("op_type", "reduce"), [("ReduceMean", np.mean), ("ReduceSum", np.sum)])
def test_a_sum_over_many_pixels_keeps_its_digits(op_type, reduce, size, tmp_path):
    text = f"g (float[1, {size}, {size}, 16] x) => (float[1, 16] y) {{ y = {op_type}<keepdims=0>(x, axes) }}"
    x = np.full((1, 256, 256, 16), 0.1, "f")  # on a flat picture, the errors of a running total all point one way
    y = serve(loaded(model(text, axes=[1, 2]), tmp_path), {"x": x})["y"]
    np.testing.assert_allclose(y, reduce(x, (1, 2), np.float64), rtol=1e-5)


@pytest.mark.parametrize("everywhere", [True, False])
def test_a_regular_expression_stays_one_node(everywhere, tmp_path):
    texts = np.array(["It's 5 o'clock, isn't it?", "", "naïve!"], object)
    with tf.Graph().as_default() as source:
        x = tf.compat.v1.placeholder(tf.string, [None], "x")
        tf.identity(tf.strings.regex_replace(x, r"[!,?']|(\d)", r"<\1>", everywhere), "y")
    (tmp_path / "source.pb").write_bytes(source.as_graph_def().SerializeToString())
    gp.save(gp.load(tmp_path / "source.pb"), tmp_path / "m.gport")
    gp.save(gp.load(tmp_path / "m.gport"), tmp_path / "m.pb")
    assert set(ops_in(tmp_path / "m.pb")) == {"Placeholder", "StaticRegexReplace", "Identity"}
    wanted, found = (run_graphdef(tmp_path / name, {"x": texts}, ["y"])["y"] for name in ("source.pb", "m.pb"))
    assert found.tolist() == wanted.tolist()
