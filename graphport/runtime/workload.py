"""Tells whether a run is large enough to repay the second that Numba takes to load."""

from __future__ import annotations

import math
from collections.abc import Mapping

import onnx_ir as ir

from graphport.ir import Graph, dims, values
from graphport.ir.own import own
from graphport.runtime.kernels import KERNELS, Shape

LARGE = 1 << 20  # elements, in the results of all nodes together


def is_large(graph: Graph, shapes: Mapping[str, Shape]) -> bool:
    """`shapes` are those of the inputs. A size that does not follow from them is guessed to be their largest."""
    main = graph.model.graph
    sizes = _named_sizes(main, shapes)
    guess = max(sizes.values(), default=1)

    def shape_of(value: ir.Value) -> Shape:
        return tuple(dims.evaluate(dim, sizes, guess) for dim in values.shape_of(value) or ())

    elements = 0
    for node in main:
        elements += sum(math.prod(shape_of(value)) for value in node.outputs)
        declared = own(node)
        if declared is not None and node.op_type in KERNELS:
            inputs = [None if value is None else shape_of(value) for value in node.inputs]
            if KERNELS[node.op_type].worthwhile(*inputs, **declared.attributes(node)):
                return True
    return elements >= LARGE


def _named_sizes(main: ir.Graph, shapes: Mapping[str, Shape]) -> dict[str, int]:
    sizes = {}
    for value in main.inputs:
        for dim, size in zip(values.shape_of(value) or (), shapes.get(str(value.name), ())):
            if isinstance(dim, str):
                sizes[dim] = size
    return sizes
