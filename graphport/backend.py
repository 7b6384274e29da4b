"""onnxruntime: the one place that loads it, asks what it can run and opens sessions on it."""

from __future__ import annotations

import ctypes
import functools
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphport.errors import InvalidInput, Unsupported
from graphport.ir import Array, Graph, values
from graphport.ir.proto import Weights, to_proto, without_weights
from graphport.ir.signatures import tensor_types
from graphport.maths.checks import failed_check

CPU = "CPUExecutionProvider"

_OPTIMIZED_NODES = 20_000  # beyond this, onnxruntime's own optimizer takes longer than the rest of a conversion
_OPEN = 2**31 - 1  # where the range of versions ends for a kernel that has no successor

TypeLimits = dict[str, frozenset[ir.DataType]]


@functools.cache
def runtime() -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is on by default, and read when the library loads
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # in case the program had already loaded it
    return onnxruntime


def has_op(domain: str, op_type: str) -> bool:
    """Whether onnxruntime knows an op beyond ONNX's own, such as one of com.microsoft."""
    return (domain, op_type) in _op_names()


def kernels(domain: str, op_type: str, version: int) -> list[TypeLimits]:
    """For each CPU kernel of this version of an op, the types that it takes by the schema's type variable."""
    return [limits for first, last, limits in _kernels_of(domain, op_type) if first <= version <= last]


def lags_behind(op_type: str, since: int) -> bool:
    """Whether all of an op's kernels are older than this version. One with an open range serves only its first."""
    ranges = [(first, last) for first, last, _ in _kernels_of("", op_type)]
    return bool(ranges) and not any(first == since or first < since <= last < _OPEN for first, last in ranges)


@functools.cache
def saturates() -> bool:
    """Whether this processor's products of uint8 and int8 saturate, as on x86 without VNNI."""
    model = onnx.parser.parse_model("""<ir_version: 7, opset_import: ["": 13]>
        product (uint8[2, 16] a, int8[16, 16] b) => (int32[2, 16] y) { y = MatMulInteger(a, b) }""")
    options = _options(model)
    options.intra_op_num_threads = 1
    feeds = {"a": np.full((2, 16), 255, np.uint8), "b": np.full((16, 16), 127, np.int8)}
    (product,) = _open(model, options, CPU).run(None, feeds)
    return bool((product != 16 * 255 * 127).any())


def provider_named(name: str | None) -> str:
    """The full name of an execution provider that is present. "cuda" will do for CUDAExecutionProvider."""
    available = runtime().get_available_providers()
    for provider in available:
        if (name or CPU).lower() in (provider.lower(), provider.lower().removesuffix("executionprovider")):
            return str(provider)
    raise Unsupported(f"The execution provider {name!r} is not available; this onnxruntime has {', '.join(available)}")


class Program:
    """A graph that is loaded in onnxruntime. Runs may overlap."""

    def __init__(
        self,
        graph: Graph,
        threads: int | None = None,
        provider: str = CPU,
        *,
        alone: bool = True,
        profile: str | None = None,
    ) -> None:
        """`alone` says that nothing else needs the cores or memory between runs; `profile` begins a trace's name."""
        proto, weights = to_proto(graph)
        options = _options(proto)
        options.intra_op_num_threads = threads or 0
        if not alone:
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            options.enable_cpu_mem_arena = False  # or each segment would keep all the memory that it ever needed
        if profile is not None:
            options.enable_profiling = True
            options.profile_file_prefix = profile
        self._weights = [_ort_value(tensor) for tensor in weights.values()]
        if weights:
            options.add_external_initializers(list(weights), self._weights)
        self.session = _open(proto, options, provider)
        self.outputs = [info.name for info in proto.graph.output]
        ports = [*graph.model.graph.inputs, *graph.model.graph.outputs]
        self._beyond_numpy = any(
            isinstance(v.type, ir.TensorType) and values.is_extension(v.type.dtype.numpy()) for v in ports
        )

    def run(self, feeds: Mapping[str, Any]) -> Sequence[Any]:
        try:
            if self._beyond_numpy:
                wrapped = {name: _ort_value(ir.Tensor(array)) for name, array in feeds.items()}
                return [_array(value) for value in self.session.run_with_ort_values(self.outputs, wrapped)]
            return self.session.run(self.outputs, feeds)
        except Exception as error:  # onnxruntime's exception classes have no base of their own
            raise _run_error(error) from None


def check_loads(proto: onnx.ModelProto, weights: Weights) -> None:
    """Raise `Unsupported` unless stock onnxruntime loads the model. The large weights are not read."""
    options = _options(proto)
    options.intra_op_num_threads = 1
    _open(without_weights(proto, weights), options, CPU)


def loads(proto: onnx.ModelProto, weights: Weights) -> bool:
    try:
        check_loads(proto, weights)
    except Unsupported:
        return False
    return True


def _options(proto: onnx.ModelProto) -> Any:
    options = runtime().SessionOptions()
    options.log_severity_level = 4
    if len(proto.graph.node) > _OPTIMIZED_NODES:
        options.graph_optimization_level = runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def _open(proto: onnx.ModelProto, options: Any, provider: str) -> Any:
    try:
        session = runtime().InferenceSession(proto.SerializeToString(), options, [provider], enable_fallback=False)
    except Exception as error:
        raise Unsupported(f"onnxruntime cannot load the model: {_cause(error)}") from None
    if provider not in session.get_providers():
        raise Unsupported(f"The execution provider {provider} did not start; are its libraries and its device present?")
    return session


def _run_error(error: Exception) -> InvalidInput:
    nested = re.findall(r"while running (\w+) node\. Name:'(.*?)' Status Message", str(error), re.DOTALL)
    op_type, node = nested[-1] if nested else (None, None)  # the last is the innermost, within loops and branches
    message = f"The model cannot run on these inputs: {_cause(error)}"
    return failed_check(node) or InvalidInput(message, op=op_type, node=node)


def _cause(error: Exception) -> str:
    """The message without its status codes and C++ locations."""
    text = str(error).rpartition("Status Message: ")[2]
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : |Exception during initialization: ", "", text)
    text = re.sub(
        r"\S+\.(?:cc|h|cpp):\d+ (?:.*? was false\. |.*?\)(?: const)?(?: \[with .*?\])? (?=[A-Z])|\w+ )", "", text
    )
    return " ".join(text.split())


def _ort_value(tensor: ir.TensorProtocol) -> Any:
    if tensor.dtype.bitwidth >= 8:
        array = np.require(tensor.numpy(), requirements=["C", "A"])
    else:  # onnxruntime takes the shape from the array, and reads the packed elements from its start
        array = np.zeros(tensor.shape.numpy(), np.uint8)
        array.reshape(-1)[: tensor.nbytes] = np.frombuffer(tensor.tobytes(), np.uint8)
    return runtime().OrtValue.ortvalue_from_numpy_with_onnx_type(array, int(tensor.dtype))


def _array(value: Any) -> Array:
    dtype = ir.DataType(value.element_type())
    if not values.is_extension(dtype.numpy()):
        return value.numpy()
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    proto = onnx.TensorProto(data_type=dtype, dims=value.shape(), raw_data=data)
    return values.contents(ir.serde.deserialize_tensor(proto)).copy()


@functools.cache
def _op_names() -> frozenset[tuple[str, str]]:
    schemas = runtime().capi.onnxruntime_pybind11_state.get_all_operator_schema()
    return frozenset((schema.domain, schema.name) for schema in schemas)


@functools.cache
def _kernels_of(domain: str, op_type: str) -> list[tuple[int, int, TypeLimits]]:
    return [
        (first, last, {name: tensor_types(types) for name, types in kernel.type_constraints.items()})
        for kernel in _cpu_kernels().get((domain, op_type), ())
        for first, last in [kernel.version_range]
    ]


@functools.cache
def _cpu_kernels() -> dict[tuple[str, str], list[Any]]:
    found = defaultdict(list)
    for kernel in runtime().capi.onnxruntime_pybind11_state.get_all_opkernel_def():
        if kernel.provider == CPU:
            found[kernel.domain, kernel.op_name].append(kernel)
    return found
