"""Tells whether a run is large enough to repay the second that Numba takes to load."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from graphport.ir import Graph, dims, values
from graphport.ir.own import own
from graphport.runtime import kernels

LARGE = 1 << 20  # elements, in the results of all nodes together


def is_large(graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """`shapes` are those of the inputs. A size that does not follow from them is guessed to be their largest."""
    main = graph.model.graph
    pairs = (
        pair for value in main.inputs for pair in zip(values.shape_of(value) or (), shapes.get(str(value.name), ()))
    )
    sizes = {dim: size for dim, size in pairs if isinstance(dim, str)}
    guess = max(sizes.values(), default=1)

    def shape(value: ir.Value) -> tuple[int, ...]:
        return tuple(dims.evaluate(dim, sizes, guess) for dim in values.shape_of(value) or ())

    for node in main:
        declared = own(node)
        kernel = kernels.find(node.op_type)
        if (
            declared
            and kernel
            and kernel.worthwhile(*(v and shape(v) for v in node.inputs), **declared.attributes(node))
        ):
            return True
    return sum(int(dims.product(shape(value))) for node in main for value in node.outputs) >= LARGE
