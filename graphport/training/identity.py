"""Checksums by which a checkpoint knows its model and its data."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from graphport.ir import Array, Graph, values


def checksum(arrays: Iterable[Array]) -> str:
    total = 0
    for array in arrays:
        if array.dtype == object:
            total = zlib.crc32(repr(array.tolist()).encode(), total)
        else:
            total = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, total)
    return f"{total:08x}"


def of_weights(graph: Graph) -> str:
    """All of them, trained or not."""
    stored = [value for body in values.graphs_of(graph.model) for value in body.initializers.values()]
    tensors = [value.const_value for value in stored if value.const_value is not None and values.is_weight(value)]
    count = sum(tensor.size for tensor in tensors)
    return f"{count} numbers with the checksum {checksum(map(values.contents, tensors))}"


def of_structure(graph: Graph) -> str:
    """The ops, their attributes and constants, and how they are connected."""
    return f"a graph with the checksum {checksum(_parts(graph))}"


def _parts(graph: Graph) -> Iterator[Array]:
    for body in values.graphs_of(graph.model):
        yield _text([value.name for value in (*body.inputs, *body.outputs)])
        for value in body.initializers.values():
            if value.const_value is not None and not values.is_weight(value):
                yield values.contents(value.const_value)
        for node in body:
            names = [None if value is None else value.name for value in (*node.inputs, *node.outputs)]
            yield _text([node.op_type, *names])
            for name, attribute in node.attributes.items():
                if attribute.is_ref() or attribute.type not in (ir.AttributeType.TENSOR, ir.AttributeType.GRAPH):
                    yield _text([name, attribute.value])
                elif attribute.type == ir.AttributeType.TENSOR:
                    yield values.contents(attribute.value)


def _text(parts: list[object]) -> Array:
    return np.frombuffer(repr(parts).encode(), np.uint8)
