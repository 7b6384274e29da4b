"""16-bit floats. LiteRT computes in float32 unless a delegate chooses less, so only stored weights stay narrow."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from graphport.ir import Array, Graph, Tensor, values
from graphport.ir.rewrite import Results, inputs_of, repeat, rewrite
from graphport.passes.freeze import derived
from graphport.passes.patterns import made_by

_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_SAMPLE = 64  # elements that are tried first


def compute_in_float32(graph: Graph) -> None:
    """Results are rounded to 16 bits only where they leave the model, or are cast."""
    if any(_is_half(value) for node in graph.nodes() for value in node.inputs):
        rewrite(graph, _Widening())


def _is_half(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype in _HALVES


class _Widening:
    def __init__(self) -> None:
        self._weights: dict[ir.Value, Tensor] = {}
        self._unrounded: dict[ir.Value, Tensor] = {}

    def __call__(self, node: ir.Node) -> Results | None:
        if not any(map(_is_half, node.inputs)) or node.op_type == "BitCast" or any(values.subgraphs(node)):
            return None
        if node.op_type.startswith("Sequence"):
            return None
        is_cast = node.op_type == "Cast"
        inputs = [self._wide(x, is_cast) if x is not None and _is_half(x.value) else x for x in inputs_of(node)]
        results = []
        for old, new in zip(node.outputs, repeat(node, inputs)):
            results.append(new.astype(Tensor(old).dtype) if _is_half(old) else new)
            if _is_half(old) and not is_cast:
                self._unrounded[results[-1].value] = new
        return results

    def _wide(self, x: Tensor, keeps_rounding: bool) -> Tensor:
        if x.value in self._unrounded:
            return self._unrounded[x.value].astype(np.float32)
        if x.known is not None:
            if x.value not in self._weights:
                self._weights[x.value] = derived(x.known.astype(np.float32), [x.value])
            return self._weights[x.value]
        sources = [] if keeps_rounding else made_by(x, "Cast")
        if sources and sources[0].dtype == np.float32:
            return sources[0]
        return x.astype(np.float32)


def losslessly_halved(array: Array) -> Array | None:
    """A large float32 array as float16, if that holds it exactly."""
    if array.dtype != np.float32 or array.size <= values.SMALL:
        return None
    with np.errstate(over="ignore"):
        sample = array.flat[:_SAMPLE]
        if not np.array_equal(sample.astype(np.float16), sample):
            return None
        halved = array.astype(np.float16)
    return halved if np.array_equal(halved, array) else None
