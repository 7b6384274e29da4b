"""Each rule against onnxruntime, or ONNX's reference, with LiteRT running the result."""

from dataclasses import replace

import numpy as np
import pytest

import graphport as gp
from tests.export_cases.drawn import FAMILIES, drawn
from tests.export_cases.one_op import each, floats, ints, model_of, row
from tests.export_cases.rows import ARITHMETIC, LAYERS, MOVEMENT, QUANTIZED, RESIZING, whole
from tests.models import model
from tests.tflite_export.helper import check, decoded, runner, written

NAN = np.nan
STRING = 8
TALL = (2, 3, 1, 2, 3, 2, 2)  # more axes than kernels take

OWN_ROWS = [
    row("ConvTranspose", (2, 3, 4, 5), (3, 2, 4, 4), (2,), strides=[2, 2], pads=[1] * 4),
    row("ConvTranspose", (1, 3, 4, 5), (3, 2, 1, 1), (2,), strides=[2, 2], output_padding=[1, 1]),
    row("MaxPool", (1, 2, 7, 8), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    row("MaxPool", (1, 2, 7, 8), kernel_shape=[5, 4], strides=[3, 3], pads=[2, 3, 4, 0], ceil_mode=1),
    row("AveragePool", (2, 2, 5, 6, 7), kernel_shape=[3, 2, 3], strides=[2, 1, 2], auto_pad="SAME_UPPER"),
    row("MaxPool", whole(np.uint8, 1, 2, 4, 4), kernel_shape=[2, 2]),
    row("Resize", (1, 2, 3, 4), None, floats(1, 1, 2, 4)),
    row("Einsum", (3, 2, 3, 4), (4, 5), equation="iaij,jk->ka"),
    row("Einsum", (2, 3, 4, 5), (2, 6, 4, 5), equation="bqhd,bkhd->bhqk"),
    row("MatMul", whole(np.int64, 2, 3, 4), whole(np.int64, 4, 2)),
    row("MatMulInteger", whole(np.uint8, 2, 700, low=200, high=256), whole(np.uint8, 700, 3, low=200, high=256)),
    row("Div", ints(2**63 - 1, -(2**63), 3**39, -(2**62) - 5, 7), ints(1, 1, -(3**5) - 1, 2**31 + 1, 2**40)),
    row("Pow", np.int32([2, -3, 5]), np.int32([30, 3, 0])),
    *each("BitwiseAnd BitwiseOr BitwiseXor", np.int32([-(2**31), 2**31 - 1, -7, 12]), np.int32([-1, 2**31 - 1, 5, 10])),
    *each("BitwiseAnd BitwiseOr", ints([-(2**63), 2**63 - 1], [3**39, -5]), ints(2**40 + 7, -(3**30))),
    row("BitShift", np.uint32([1, 2**32 - 1, 5]), np.uint32([31, 4, 0]), direction="LEFT"),
    row("BitShift", np.uint32([2**31, 2**32 - 1]), np.uint32([31, 4]), direction="RIGHT"),
    *each("Max Less", np.uint64([1, 2**63 + 1]), np.uint64([2**64 - 1, 5]), reference=True),
    *each("ArgMax ArgMin", ints(2**60, 2**60 + 1, 2**60 + 1, 2**60)),
    *each("Asin Acos Atan Erf Tan Asinh Sinh Atanh Softplus", floats(-0.99, -0.3, 0, 1e-5, 0.7)),
    *each("Exp Relu Sigmoid", floats(NAN, 1, -2, NAN)),
    *each("Max Min", floats(NAN, 1, 2), floats(0, NAN, 1), reference=True),
    *each("ReduceMax ReduceMin", floats([1, NAN, 2], [NAN, 0, 1], [3, 4, 5]), ints(1), reference=True),
    row("CumProd", (3, 5), np.int64(1), opset=26, reverse=1, exclusive=1, reference=True),
    row("ConvInteger", *(whole(np.uint8, 1, 500, 3, 3, low=250, high=256) for _ in range(2))),
    row("Unique", floats(3, 1, 3, 2), outputs=4),
    row("Slice", (4, 3), ints(1), ints(0), ints(1)),
    row("Add", TALL, (3, 1, 2, 1, 1, 2)),
    row("Transpose", TALL, perm=[6, 3, 4, 0, 2, 5, 1]),
    row("Transpose", (2,) * 7, perm=[6, 4, 2, 0, 5, 3, 1]),
    row("ReduceMean", TALL, ints(0, 3, 5), keepdims=0),
    row("ReduceSum", (2,) * 7, ints(0, 2, 4, 6)),
    *each("Softmax ArgMax", TALL, axis=4),
    row("Concat", TALL, TALL, axis=-3),
    row("Split", TALL, ints(1, 2), axis=1, outputs=2),
    row("Slice", TALL, ints(1, -1), ints(3, -9), ints(1, 4), ints(1, -1)),
    row("MatMul", (2, 1, 2, 1, 3, 4), (3, 1, 2, 4, 2)),
]


def refusal_of(case, dynamic):
    """The words with which a row is refused, if it is."""
    if case.attributes.get("to") == STRING or any(np.asarray(x).dtype.kind == "O" for x in case.inputs[:1]):
        return "does not compute with strings"
    if case.op_type == "Unique" and "axis" in case.attributes:
        return "cannot compute it for"
    takes_axes = case.op_type in ("ReduceMean", "ReduceSum", "Slice") and len(case.inputs[0]) > 5
    return "computed" if dynamic and (case.op_type == "DFT" or takes_axes) else None


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["stored", "fed"])
@pytest.mark.parametrize("case", [*LAYERS, *RESIZING, *ARITHMETIC, *MOVEMENT, *QUANTIZED, *OWN_ROWS], ids=str)
def test_rule(case, dynamic, rng, tmp_path):
    proto, feeds = model_of(case, rng, dynamic)
    if words := refusal_of(case, dynamic):
        with pytest.raises(gp.GraphportError, match=words):
            written(proto, tmp_path)
        return
    path = check(proto, feeds, tmp_path, case.reference)
    model = decoded(path)
    for operator in model.subgraphs[0].operators:
        name = model.operator_codes[operator.opcode_index].name
        ranks = [len(model.subgraphs[0].tensors[index].shape) for index in operator.outputs]
        assert max(ranks) <= 5 or name in ("RESHAPE", "GATHER", "BROADCAST_TO", "CAST", "EXPAND_DIMS", "SQUEEZE")


TYPED = [
    *each("Add Sub Mul Div Max Mod Equal Less", (2, 3), (3,)),
    *each("Abs Sign ArgMin NonZero Trilu Transpose", (2, 3)),
    row("Pad", (2, 3), ints(1, 0, 0, 1)),
    row("Concat", (2, 3), (1, 3), axis=0),
    row("Gather", (2, 3), ints(1, 0)),
    row("Expand", (2, 1), ints(2, 3)),
    row("Tile", (2, 3), ints(2, 1)),
    row("ScatterND", (3, 2), ints([1]), (1, 2)),
    row("TopK", (2, 3), ints(2), outputs=2),
]


@pytest.mark.parametrize("dtype", ["int8", "uint16", "uint32", "float16"])
@pytest.mark.parametrize("case", TYPED, ids=str)
def test_types_that_the_kernels_lack(case, dtype, rng, tmp_path):
    inputs = [rng.integers(1, 9, x).astype(dtype) if isinstance(x, tuple) else x for x in case.inputs]
    proto, feeds = model_of(replace(case, inputs=inputs, opset=28), rng, dynamic=True)
    check(proto, feeds, tmp_path, reference=True, tolerance=1e-2)


@pytest.mark.parametrize("family", FAMILIES)
def test_random_attributes(family, rng, tmp_path):
    for case in drawn(family, 16):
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
    y = runner(written(model(text, axes=[1, 2]), tmp_path))({"x": x})["y"]
    np.testing.assert_allclose(y, reduce(x, (1, 2), np.float64), rtol=1e-5)
