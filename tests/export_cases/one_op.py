"""One-op ONNX models, and what they should give."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from tests.models import stock


@dataclass
class Row:
    """An op and its inputs: a tuple stands for random floats of that shape, and None for an input left out."""

    op_type: str
    inputs: tuple
    attributes: dict
    outputs: int
    opset: int
    reference: bool  # for what onnxruntime lacks or gets wrong

    def __str__(self):
        return "-".join([self.op_type, *(f"{k}={v}" for k, v in self.attributes.items())])[:90].replace(" ", "")


def row(op_type, *inputs, outputs=1, opset=22, reference=False, **attributes):
    return Row(op_type, inputs, attributes, outputs, opset, reference)


def each(op_types, *inputs, **options):
    return [row(op_type, *inputs, **options) for op_type in op_types.split()]


def ints(*numbers):
    return np.array(numbers, np.int64)


def floats(*numbers):
    return np.array(numbers, np.float32)


def model_of(case, rng, dynamic):
    """With `dynamic`, every input is fed and the first has unknown sizes. Without, all but the first are stored."""
    arrays = {
        f"x{i}": np.asarray(rng.normal(size=given), np.float32) if isinstance(given, tuple) else np.asarray(given)
        for i, given in enumerate(case.inputs)
        if given is not None
    }
    feeds = {name: array for name, array in arrays.items() if dynamic or name == "x0"}
    inputs = [
        onnx.helper.make_tensor_value_info(
            name,
            onnx.helper.np_dtype_to_tensor_dtype(x.dtype),
            [None] * x.ndim if dynamic and name == "x0" else x.shape,
        )
        for name, x in feeds.items()
    ]
    names, results = ["" if x is None else f"x{i}" for i, x in enumerate(case.inputs)], range(case.outputs)
    domain, _, op_type = case.op_type.rpartition(".")
    node = onnx.helper.make_node(op_type, names, [f"y{i}" for i in results], domain=domain, **case.attributes)
    stored = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items() if name not in feeds]
    outputs = [onnx.helper.make_empty_tensor_value_info(f"y{i}") for i in results]
    opsets = [onnx.helper.make_opsetid("", case.opset), onnx.helper.make_opsetid("ai.onnx.ml", 4)]
    graph = onnx.helper.make_graph([node], "g", inputs, outputs, stored)
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def expected(proto, feeds, reference=False):
    if not reference:
        return stock(proto, feeds)
    evaluator = ReferenceEvaluator(proto)
    return dict(zip(evaluator.output_names, evaluator.run(None, feeds)))


def assert_same(got, wanted, tolerance=1e-4):
    assert got.keys() == wanted.keys()
    for name in wanted:
        ours, theirs = np.asarray(got[name]), np.asarray(wanted[name])
        if theirs.dtype.kind in "OU":
            assert ours.shape == theirs.shape
            assert [text.decode() for text in ours.astype(object).flat] == theirs.ravel().tolist()
        elif theirs.dtype.kind in "biu":
            np.testing.assert_array_equal(ours, theirs, strict=True)
        else:
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol=tolerance, atol=tolerance)
