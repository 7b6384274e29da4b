"""Each rule against onnxruntime, or ONNX's reference, with TensorFlow running the result."""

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
from graphport.schemas.tensorflow.dtypes import encode_dtype
from tests.models import model
from tests.tensorflow_export.helper import check, each, ints, model_of, row, run_graphdef
from tests.tensorflow_export.rows import ROWS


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
