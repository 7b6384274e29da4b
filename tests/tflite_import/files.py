"""Writes small TFLite files by hand, and compares what graphport and LiteRT compute from a file."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import graphport as gp
from graphport.schemas import flatbuffer
from graphport.schemas.tflite import tables
from graphport.schemas.tflite.dtypes import PACKED_BITS, TYPE_NAMES
from graphport.schemas.tflite.operators import CODES

litert = pytest.importorskip("ai_edge_litert.interpreter")


@dataclass
class Spec:
    """A tensor of a model: fed with `array`, holding it, or state like it. `scale` quantizes it."""

    array: np.ndarray
    role: str = "fed"
    scale: object = None
    zero_point: object = 0
    axis: int = 0


def fed(array, scale=None, zero_point=0):
    return Spec(_typed(array), "fed", scale, zero_point)


def const(array, scale=None, zero_point=0, axis=0):
    return Spec(_typed(array), "const", scale, zero_point, axis)


def state(shape, dtype=np.float32, scale=None, zero_point=0):
    return Spec(np.zeros(shape, dtype), "state", scale, zero_point)


def out(dtype=np.float32, scale=None, zero_point=0, shape=()):
    return Spec(np.zeros(shape, dtype), "computed", scale, zero_point)


def _typed(array):
    """Python's numbers get TFLite's usual types."""
    if isinstance(array, np.ndarray | np.generic):
        return np.asarray(array)
    array = np.asarray(array)
    return array.astype({"i": np.int32, "f": np.float32, "S": object}.get(array.dtype.kind, array.dtype))


class Net:
    """A subgraph under construction. Tensors are their indices."""

    def __init__(self, parent=None):
        self.model = parent.model if parent else tables.Model(tables.VERSION, [], [], "", [tables.Buffer()])
        self.subgraph = tables.Subgraph([], [], [], [])
        self.index = len(self.model.subgraphs)
        self.model.subgraphs.append(self.subgraph)
        self.feeds = {}

    def tensor(self, given):
        """For a `Spec`, an array to feed, Python numbers to store, or None."""
        if given is None:
            return tables.ABSENT
        if isinstance(given, Index):
            return given
        spec = given if isinstance(given, Spec) else fed(given) if isinstance(given, np.ndarray) else const(given)
        number = Index(len(self.subgraph.tensors))
        tensor = tables.Tensor(spec.array.shape, TYPE_NAMES[spec.array.dtype], name=f"t{number}")
        tensor.is_variable = spec.role == "state"
        if spec.scale is not None:
            scale = np.float32(spec.scale).ravel()
            zero_point = np.resize(spec.zero_point, scale.size)
            tensor.quantization = tables.Quantization(scale, zero_point, quantized_dimension=spec.axis)
        if spec.role == "const":
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(tables.Buffer(_bytes(spec.array)))
        if spec.role == "fed":
            self.subgraph.inputs.append(number)
            self.feeds[tensor.name] = spec.array
        self.subgraph.tensors.append(tensor)
        return number

    def op(self, name, inputs, outputs=(np.float32,), *, custom=None, version=1, **options):
        """Returns the one output, or a list. Outputs are dtypes or `Spec`s."""
        code = tables.OperatorCode.builtin(name if name in CODES else "CUSTOM", version)
        operator = tables.Operator(len(self.model.operator_codes), [self.tensor(given) for given in inputs])
        operator.outputs = [self._output(kind) for kind in outputs]
        if name in CODES:
            operator.set_options(name, options)
        else:
            code.custom_code = name
            operator.custom_options = np.frombuffer(custom or b"", np.uint8)
        self.model.operator_codes.append(code)
        self.subgraph.operators.append(operator)
        return operator.outputs[0] if len(outputs) == 1 else list(operator.outputs)

    def _output(self, kind):
        if not isinstance(kind, str):
            return self.tensor(kind if isinstance(kind, Spec) else out(kind))
        number = self.tensor(out())
        self.subgraph.tensors[number].type = kind
        return number

    def returning(self, *outputs):
        self.subgraph.outputs = [int(number) for number in np.hstack(outputs)] if outputs else []
        return self

    def bytes(self):
        return bytes(flatbuffer.encode(tables.MODEL, self.model, tables.IDENTIFIER))


class Index(int):
    """Tells a tensor from a number."""


def _bytes(array):
    if array.dtype == object:
        offsets = 4 * (array.size + 2) + np.cumsum([0, *map(len, array.flat)])
        return np.frombuffer(np.int32([array.size, *offsets]).tobytes() + b"".join(array.flat), np.uint8)
    bits = PACKED_BITS.get(TYPE_NAMES[array.dtype])
    if bits is None:
        return np.frombuffer(array.tobytes(), np.uint8)
    fields = array.ravel().view(np.uint8) & ((1 << bits) - 1)
    fields = np.pad(fields, (0, -fields.size % (8 // bits))).reshape(-1, 8 // bits)
    return (fields << np.arange(0, 8, bits)).sum(1).astype(np.uint8)


def one_op(name, inputs, outputs=(np.float32,), **options):
    net = Net()
    return net.returning(net.op(name, inputs, outputs, **options))


def load(data, **arguments):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tflite")
        path.write_bytes(data)
        return gp.load(path, **arguments)


class LiteRT:
    """A model on LiteRT's own kernels, or with `xnnpack` as users run it. It keeps its state between runs."""

    def __init__(self, data, xnnpack=False):
        kinds = litert.OpResolverType
        resolver = kinds.AUTO if xnnpack else kinds.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        self.interpreter = litert.Interpreter(model_content=data, experimental_op_resolver_type=resolver, num_threads=1)
        self.runner = self.interpreter.get_signature_runner() if self.interpreter.get_signature_list() else None
        if self.runner is None:
            self.interpreter.allocate_tensors()

    @property
    def inputs(self):
        if self.runner:
            return self.runner.get_input_details()
        return {detail["name"]: detail for detail in self.interpreter.get_input_details()}

    @property
    def outputs(self):
        if self.runner:
            return self.runner.get_output_details()
        return {detail["name"]: detail for detail in self.interpreter.get_output_details()}

    def run(self, feeds):
        if self.runner:
            return self.runner(**feeds)
        for name, detail in self.inputs.items():
            self.interpreter.set_tensor(detail["index"], feeds[name])
        self.interpreter.invoke()
        return {name: self.interpreter.get_tensor(detail["index"]) for name, detail in self.outputs.items()}


def assert_same(found, expected, atol=1e-5):
    """Integers too may differ by `atol`."""
    for name, wanted in expected.items():
        got = np.asarray(found[name])
        assert got.shape == wanted.shape, name
        if wanted.dtype.kind in "OS":
            assert [item.encode() if isinstance(item, str) else item for item in got.flat] == list(wanted.flat)
            continue
        assert got.dtype == wanted.dtype, name
        rtol = 1e-4 if wanted.dtype.kind in "fc" else 0
        np.testing.assert_allclose(got.astype(complex), wanted.astype(complex), rtol, atol, err_msg=name)


def results(net):
    return list(gp.Session(load(net.bytes())).run(net.feeds).values())


def check(net, atol=1e-5, runs=1, xnnpack=False):
    """Graphport computes what LiteRT does, over several runs if the model has state."""
    data = net.bytes()
    theirs = LiteRT(data, xnnpack)
    ours = gp.Session(load(data), threads=1)
    kept = {}
    for _ in range(runs):
        results = ours.run(net.feeds | kept)
        assert_same(results, theirs.run(net.feeds), atol)
        kept = next_state(results)


def next_state(results):
    return {f"{name[:-4]}_in": value for name, value in results.items() if name.endswith("_out")}
