"""onnxruntime: the one place that loads it, asks what it can run and opens sessions on it."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import time
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from graphport import cores, interrupts
from graphport.errors import InvalidInput, Unsupported
from graphport.ir import Array, Graph, values
from graphport.ir.proto import Weights, forget_result_shapes, to_proto, without_weights
from graphport.ir.signatures import tensor_types
from graphport.maths.checks import failed_check

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, OrtValue, RunOptions, SessionOptions
    from onnxruntime.capi.onnxruntime_pybind11_state.opkernel import KernelDef

CPU = "CPUExecutionProvider"

_OPTIMIZED_NODES = 20_000  # beyond this, onnxruntime's own optimizer takes longer than the rest of a conversion
_OPEN = 2**31 - 1  # where the range of versions ends for a kernel that has no successor
_BRIEF = 0.1  # seconds; beside a longer run, handing it to another thread costs nothing

TypeLimits = dict[str, frozenset[ir.DataType]]


class _Kernel(NamedTuple):
    first: int  # the range of the op's versions that it serves
    last: int
    types: TypeLimits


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
    return [kernel.types for kernel in _kernels_of(domain, op_type) if kernel.first <= version <= kernel.last]


def lags_behind(op_type: str, since: int) -> bool:
    """Whether all of an op's kernels are older than this version. One with an open range serves only its first."""
    found = _kernels_of("", op_type)
    is_served = any(kernel.first == since or kernel.first < since <= kernel.last < _OPEN for kernel in found)
    return bool(found) and not is_served


@functools.cache
def saturates() -> bool:
    """Whether this processor's products of uint8 and int8 saturate, as on x86 without VNNI."""
    model = onnx.parser.parse_model("""<ir_version: 7, opset_import: ["": 13]>
        product (uint8[2, 16] a, int8[16, 16] b) => (int32[2, 16] y) { y = MatMulInteger(a, b) }""")
    feeds = {"a": np.full((2, 16), 255, np.uint8), "b": np.full((16, 16), 127, np.int8)}
    (product,) = _open(model, {}, _options(model, threads=1), CPU).run(None, feeds)
    return bool((product != 16 * 255 * 127).any())


def provider_named(name: str | None) -> str:
    """The full name of an execution provider that is present. "cuda" will do for CUDAExecutionProvider."""
    available = runtime().get_available_providers()
    wanted = (name or CPU).lower()
    for provider in available:
        if provider.lower() in (wanted, f"{wanted}executionprovider"):
            return str(provider)
    raise Unsupported(f"The execution provider {name!r} is not available; this onnxruntime has {', '.join(available)}")


class Program:
    """A graph that is loaded in onnxruntime. Runs may overlap, and a signal stops one on the main thread."""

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
        if not graph.analyzed:
            forget_result_shapes(proto)
        options = _options(proto, threads or _default_threads())
        if not alone:
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            options.enable_cpu_mem_arena = False  # or each segment would keep all the memory that it ever needed
        if profile is not None:
            options.enable_profiling = True
            options.profile_file_prefix = profile
        self.session = _open(proto, weights, options, provider)
        # The wrapper only repeats checks that the callers have made, and takes a fifth of a tiny model's time.
        self._run_on_arrays = getattr(self.session, "_sess", self.session).run
        self.outputs = [info.name for info in proto.graph.output]
        self._is_beyond_numpy = any(map(_is_beyond_numpy, [*graph.model.graph.inputs, *graph.model.graph.outputs]))
        self._brief_up_to = -1  # bytes of feeds, on which a run is expected to be brief
        self._stop = _Stop()  # for the main thread's runs

    def run(self, feeds: Mapping[str, Array]) -> Sequence[Array]:
        """onnxruntime stops only between nodes. So a run that may be long goes to a thread that can be left behind."""
        if not interrupts.on_main_thread():
            return self._run(feeds, None)
        size = 0
        for array in feeds.values():
            size += getattr(array, "nbytes", 0)
        if size <= self._brief_up_to:
            try:
                return interrupts.watched(self._stop, self._run, feeds, self._stop.options)
            except InvalidInput:
                if not self._stop.options.terminate:
                    raise
        return self._run_in_background(feeds, size)

    def _run_in_background(self, feeds: Mapping[str, Array], size: int) -> Sequence[Array]:
        self._stop = _Stop()
        stop = _Stop()
        start = time.monotonic()
        results = interrupts.in_background(lambda: self._run(feeds, stop.options), stop)
        if time.monotonic() - start < _BRIEF:
            self._brief_up_to = 2 * size
        else:
            self._brief_up_to = min(self._brief_up_to, size - 1)
        return results

    def _run(self, feeds: Mapping[str, Array], options: RunOptions | None) -> Sequence[Array]:
        try:
            if not self._is_beyond_numpy:
                return self._run_on_arrays(self.outputs, feeds, options)
            wrapped = {name: _ort_value(ir.Tensor(array)) for name, array in feeds.items()}
            return [_array(value) for value in self.session.run_with_ort_values(self.outputs, wrapped, options)]
        except _failures() as error:
            raise _run_error(error) from None


class _Stop:
    """Called from any thread, ends the runs that were given its `options`."""

    def __init__(self) -> None:
        self.options = runtime().RunOptions()

    def __call__(self) -> None:
        self.options.terminate = True


def check_loads(proto: onnx.ModelProto, weights: Weights) -> None:
    """Raise `Unsupported` unless stock onnxruntime loads the model. The large weights are not read."""
    _open(without_weights(proto, weights), {}, _options(proto, threads=1), CPU)


def loads(proto: onnx.ModelProto, weights: Weights) -> bool:
    try:
        check_loads(proto, weights)
    except Unsupported:
        return False
    return True


def _default_threads() -> int:
    """onnxruntime's own choice, 0, pins a thread to each of the machine's physical cores, whether it may or not."""
    usable = cores.usable()
    return 0 if usable == cores.installed() else usable


def _options(proto: onnx.ModelProto, threads: int) -> SessionOptions:
    options = runtime().SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    if len(proto.graph.node) > _OPTIMIZED_NODES:
        options.graph_optimization_level = runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def _open(proto: onnx.ModelProto, weights: Weights, options: SessionOptions, provider: str) -> InferenceSession:
    initializers = [_ort_value(tensor) for tensor in weights.values()]
    if weights:
        options.add_external_initializers(list(weights), initializers)

    def load() -> InferenceSession:
        try:
            session = runtime().InferenceSession(proto.SerializeToString(), options, [provider], enable_fallback=False)
        except Exception as error:  # no signal's handler raises on this thread
            raise Unsupported(f"onnxruntime cannot load the model: {_cause(error)}") from None
        session.initializers = initializers  # it may read them where they lie
        _sessions.add(weakref.ref(session, _sessions.discard))
        return session

    session = interrupts.in_background(load, lambda: options.set_load_cancellation_flag(True))
    if provider not in session.get_providers():
        raise Unsupported(f"The execution provider {provider} did not start; are its libraries and its device present?")
    return session


_sessions: set[weakref.ref[InferenceSession]] = set()


def _keep_inherited_sessions() -> None:
    """Freeing a session joins its threads, and in a forked child those do not exist. So none is ever freed there."""
    for reference in list(_sessions):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(reference()))
    _sessions.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_inherited_sessions)


@functools.cache
def _failures() -> tuple[type[Exception], ...]:
    """What a run raises. These have no base but `Exception`, which would also catch what a signal's handler raises."""
    members = vars(runtime().capi.onnxruntime_pybind11_state).values()
    own = [member for member in members if isinstance(member, type) and issubclass(member, Exception)]
    return *own, RuntimeError, ValueError, TypeError, AttributeError, LookupError, ArithmeticError, MemoryError


def _run_error(error: Exception) -> InvalidInput:
    nested = re.findall(r"while running (\w+) node\. Name:'(.*?)' Status Message", str(error), re.DOTALL)
    message = f"The model cannot run on these inputs: {_cause(error)}"
    if not nested:
        return InvalidInput(message)
    op_type, node = nested[-1]  # the innermost, within loops and branches
    return failed_check(node) or InvalidInput(message, op=op_type, node=node)


def _cause(error: Exception) -> str:
    """The message without its status codes and C++ locations."""
    status = r"\[ONNXRuntimeError\] : \d+ : \w+ : |Exception during initialization: "
    location = r"\S+\.(?:cc|h|cpp):\d+ (?:.*? was false\. |.*?\)(?: const)?(?: \[with .*?\])? (?=[A-Z])|\w+ )"
    text = str(error).rpartition("Status Message: ")[2]
    text = re.sub(location, "", re.sub(status, "", text))
    return " ".join(text.split())


def _is_beyond_numpy(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and values.is_extension(value.type.dtype.numpy())


def _ort_value(tensor: ir.TensorProtocol) -> OrtValue:
    if tensor.dtype.bitwidth >= 8:
        array = np.require(tensor.numpy(), requirements=["C", "A"])
    else:  # onnxruntime takes the shape from the array, and reads the packed elements from its start
        array = np.zeros(tensor.shape.numpy(), np.uint8)
        array.reshape(-1)[: tensor.nbytes] = np.frombuffer(tensor.tobytes(), np.uint8)
    return runtime().OrtValue.ortvalue_from_numpy_with_onnx_type(array, int(tensor.dtype))


def _array(value: OrtValue) -> Array:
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
def _kernels_of(domain: str, op_type: str) -> list[_Kernel]:
    found = []
    for definition in _cpu_kernels().get((domain, op_type), ()):
        first, last = definition.version_range
        limits = {name: tensor_types(types) for name, types in definition.type_constraints.items()}
        found.append(_Kernel(first, last, limits))
    return found


@functools.cache
def _cpu_kernels() -> dict[tuple[str, str], list[KernelDef]]:
    found = defaultdict(list)
    for definition in runtime().capi.onnxruntime_pybind11_state.get_all_opkernel_def():
        if definition.provider == CPU:
            found[definition.domain, definition.op_name].append(definition)
    return found
