"""The frozen start of a model gives each sample the same features in every epoch, so they are computed once."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphport import progress
from graphport.errors import InvalidInput
from graphport.ir import Array, Graph, GraphBuilder, Port, dims, values
from graphport.ir.rules import op_set
from graphport.runtime.feeds import cast
from graphport.runtime.session import Session
from graphport.training.data import Batching, Samples
from graphport.training.objective import Computation, drop_unused_inputs

CACHE_BYTES = 1 << 30

_COSTLY = op_set(
    "Attention Conv ConvTranspose Einsum GRU Gemm LSTM Loop MatMul RNN Scan gru_cells lstm_cells rnn_cells"
)
_REARRANGING = op_set("Expand Flatten Identity Reshape Squeeze Transpose Unsqueeze")
_WORTHWHILE_SHARE = 0.2  # of the costly nodes
_PREFIX_BATCH = 16  # larger ones are no faster, and take more memory


class Features(dict[str, Array]):
    """A batch that has been through the prefix."""

    rest: Computation


@dataclass(frozen=True)
class Split:
    prefix: Graph  # from the model's inputs to the features
    rest: Computation
    passed: list[Port]  # the model's inputs that the rest needs too


def split(computation: Computation, forward: Graph, inputs: list[Port], kept: Collection[str]) -> Split | None:
    """Cut a computation after its frozen layers, if there are enough. `forward` is its part without gradients."""
    names = _features(forward.model.graph, {port.name for port in inputs})
    if not names:
        return None
    prefix = forward.copy()
    builder = GraphBuilder(prefix)
    builder.build({name: builder.tensor(name) for name in names})
    drop_unused_inputs(prefix)
    if _cost(prefix) < _WORTHWHILE_SHARE * _cost(forward):
        return None
    rest = computation.graph.copy()
    builder = GraphBuilder(rest)
    for name in names:
        computed = builder.tensor(name)
        computed.value.replace_all_uses_with(builder.input(name, computed.dtype, computed.shape).value)
    builder.build({str(value.name): builder.tensor(str(value.name)) for value in rest.model.graph.outputs})
    unused = drop_unused_inputs(rest)
    passed = [port for port in inputs if port.name in kept or (port.name in computation.inputs - unused)]
    return Split(prefix, Computation(rest, computation.threads), passed)


class Cache:
    """Gives batches of features. It keeps those of as many samples as its budget allows, and computes the others."""

    def __init__(self, cut: Split, samples: Samples, batching: Batching) -> None:
        self._cut = cut
        self._samples = samples
        self._size = batching.size if batching.is_fixed else _PREFIX_BATCH
        self._is_fixed = batching.is_fixed
        # The kernels read the weights where they lie, and onnxruntime would make three copies.
        self._session: Session | None = Session(cut.prefix, cut.rest.threads, like_backward=True)
        self._inputs = [port.name for port in cut.prefix.inputs]
        self._ragged = set[str]()  # the features that have a row for each token
        if samples.padding is not None:
            self._ragged = {port.name for port in cut.prefix.outputs if not dims.is_static((port.shape or ())[1:])}
        self._kept: dict[int, dict[str, Array]] = {}
        self.bytes = 0

    def is_faithful(self) -> bool:
        """Whether a sample's features are the same in other company. A mean over the batch would spoil that."""
        ragged = [port for port in self._cut.prefix.outputs if port.name in self._ragged]
        if not all(dims.is_static((port.shape or ())[2:]) for port in ragged):  # such as attention scores
            return False
        count = max(self._size, 2)
        rows = self._samples.rows[np.linspace(0, len(self._samples.rows) - 1, count).astype(int)]
        try:
            together = self._compute(rows)[1]
            (alone,) = self._compute(rows[1:2])
        except InvalidInput:
            return False
        for name, expected in together.items():
            tolerance = 1e-4 * np.abs(expected).max(initial=0)
            if expected.shape != alone[name].shape or not np.allclose(alone[name], expected, 0, tolerance):
                return False
        return True

    def fill(self, budget: int) -> None:
        """In an order of its own, so that a run that is resumed gets the same bits."""
        rows = self._samples.by_length(self._samples.rows)
        for start in progress.track(range(0, len(rows), self._size), "Computing the frozen layers"):
            if self.bytes >= budget:
                return
            some = rows[start : start + self._size]
            for row, features in zip(some.tolist(), self._compute(some)):
                self._kept[row] = features
                self.bytes += sum(array.nbytes for array in features.values())
        self._session = None

    def take(self, rows: Array) -> tuple[Features, Array | None]:
        missing = [row for row in rows.tolist() if row not in self._kept]
        computed = dict(zip(missing, self._compute(np.array(missing, np.int64))))
        each = [self._kept.get(row) or computed[row] for row in rows.tolist()]
        inputs, target = self._samples.take(rows, [port.name for port in self._cut.passed])
        batch = Features({port.name: cast(inputs[port.name], port) for port in self._cut.passed})
        batch.rest = self._cut.rest
        for name in each[0]:
            batch[name] = _stacked([features[name] for features in each])
        return batch, target

    def _compute(self, rows: Array) -> list[dict[str, Array]]:
        """Each sample's features, without padding."""
        found = []
        for start in range(0, len(rows), self._size):
            some = rows[start : start + self._size]
            fed = np.resize(some, self._size) if self._is_fixed else some
            assert self._session is not None
            results = self._session.run(self._samples.take(fed, self._inputs)[0])
            found += self._by_sample(results, fed)[: len(some)]
        return found

    def _by_sample(self, results: dict[str, Array], rows: Array) -> list[dict[str, Array]]:
        found: list[dict[str, Array]] = [{} for _ in rows]
        for name, result in results.items():
            lengths = self._samples.lengths(rows) if name in self._ragged else None
            if len(result) != len(rows) or (lengths is not None and result.shape[1] != lengths.max()):
                raise InvalidInput(f"{name!r} has no row for each sample and token")
            for index, features in enumerate(found):
                features[name] = np.array(result[index] if lengths is None else result[index, : lengths[index]])
        return found


def _stacked(arrays: list[Array]) -> Array:
    longest = max(arrays, key=np.size)
    batch = np.zeros((len(arrays), *longest.shape), longest.dtype)
    for cells, array in zip(batch.reshape(len(arrays), -1), arrays):
        cells[: array.size] = array.ravel()  # only the first axis may be short
    return batch


def _costly_and_fixed(main: ir.Graph, sample_inputs: Collection[str]) -> set[ir.Value]:
    """The tensors that are costly to compute, and depend on a sample but on nothing that changes."""
    given = [value for value in main.inputs if not value.is_initializer()]
    changing = {value for value in given if value.name not in sample_inputs}
    from_sample = {value for value in given if value.name in sample_inputs}
    costly = set[ir.Value]()
    for node in main:
        reads = values.reads(node)
        if values.is_random(node) or not changing.isdisjoint(reads):
            changing.update(node.outputs)
        elif node.op_type not in ("Shape", "Size") and not from_sample.isdisjoint(reads):
            from_sample.update(node.outputs)
            if node.op_type in _COSTLY or not costly.isdisjoint(reads):
                costly.update(node.outputs)
    return costly


def _features(main: ir.Graph, sample_inputs: Collection[str]) -> list[str]:
    """The last of those tensors on each way to the outputs."""
    costly = _costly_and_fixed(main, sample_inputs)
    needed = set(main.outputs)
    found = []
    for node in reversed(main):
        wanted = [value for value in node.outputs if value in needed]
        if node.op_type not in _REARRANGING and all(value in costly and _has_rows(value) for value in wanted):
            found += [str(value.name) for value in wanted]
        elif wanted:
            needed.update(values.reads(node))
    return found


def _has_rows(value: ir.Value) -> bool:
    if not isinstance(value.type, ir.TensorType) or value.is_graph_output():
        return False
    return value.type.dtype.is_floating_point() and len(value.shape or ()) > 0


def _cost(graph: Graph) -> int:
    return sum(node.op_type in _COSTLY for node in graph.nodes())
