"""Writes FlatBuffers as SameDiff does."""

import numpy as np

from graphport.schemas.flatbuffer import Table, encode
from graphport.schemas.samediff import FlatArray, FlatGraph, FlatNode, FlatVariable, IntPair

DTYPES = {"bool": 1, "float32": 5, "float64": 6, "int32": 9, "int64": 10}


def flat_array(array):
    """In Fortran's order though it is marked "c", as some real arrays are."""
    array = np.asarray(array)
    strides = np.cumprod([1, *array.shape])[:-1]
    elements = np.frombuffer(array.astype(array.dtype.newbyteorder(">")).tobytes("F"), np.uint8)
    return FlatArray((array.ndim, *array.shape, *strides, 0, 1, ord("c")), elements, DTYPES[array.dtype.name], "big")


class SameDiff:
    def __init__(self):
        self.variables = []
        self.nodes = []
        self.ids = {}
        self.feeds = {}

    def placeholder(self, name, example):
        example = self.feeds[name] = np.asarray(example)
        return self._add(name, kind="placeholder", dtype=DTYPES[example.dtype.name], shape=example.shape)

    def constant(self, value, name=None, kind="constant", after=()):
        return self._add(name or f"c{len(self.variables)}", kind=kind, array=flat_array(value), control_deps=after)

    def op(self, op, *inputs, name=None, count=1, scalar=None, dtype=None, **arguments):
        """An input that is no name becomes a constant. A name may be that of a later op."""
        name = name or f"{op}{len(self.nodes)}"
        sources = [self._id(each if isinstance(each, str) else self.constant(each)) for each in inputs]
        outputs = [self._add(f"{name}:{index}" if index else name, kind="array") for index in range(count)]
        node = FlatNode(name=name, op_name=op, inputs=sources, output_names=outputs, **arguments)
        node.scalar = None if scalar is None else flat_array(np.float32(scalar))
        node.output_types = [DTYPES[dtype]] if dtype else ()
        self.nodes.append(node)
        return outputs if count > 1 else name

    def loop(self, name, first, condition, body):
        """As SameDiff's own `whileLoop` builds it, with no `loop_cond`."""
        entered = [self.op("enter", each) for each in first]
        merged = [self.op("merge", each, f"{name}/next{index}") for index, each in enumerate(entered)]
        predicate = condition(*merged)
        switches = [self.op("switch", each, predicate, count=2) for each in merged]
        for index, following in enumerate(body(*(true for _, true in switches))):
            self.op("next_iteration", following, name=f"{name}/next{index}")
        return [self.op("exit", false) for false, _ in switches]

    def write(self, path):
        path.write_bytes(encode(Table(FlatGraph), FlatGraph(self.variables, self.nodes, list(self.feeds))))
        return path

    def _add(self, name, **fields):
        self.variables.append(FlatVariable(self._id(name), name, **fields))
        return name

    def _id(self, name):
        return self.ids.setdefault(name, IntPair(len(self.ids) + 1, 0))
