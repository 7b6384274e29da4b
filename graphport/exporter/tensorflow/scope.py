"""`Scope`: a GraphDef or one of its functions, to which NodeDefs are added."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from graphport.exporter.dtypes import DType
from graphport.exporter.tensorflow import ops
from graphport.exporter.tensorflow.names import Names
from graphport.ir import Array, values
from graphport.schemas.tensorflow.dtypes import encode_dtype
from graphport.schemas.tensorflow.messages import Message
from graphport.schemas.tensorflow.tensors import encode_tensor


class Ref(NamedTuple):
    """A tensor, spelled as the nodes of its scope must spell it."""

    name: str
    dtype: DType


class Scope:
    def __init__(self, nodes: Message, names: Names, is_function: bool = False) -> None:
        self.names = names
        self.is_stateful = False
        self._nodes = nodes
        self._is_function = is_function
        self._constants: dict[Hashable, Ref] = {}

    def node(self, name: str, op_type: str, inputs: Sequence[str], attributes: Mapping[str, bytes]) -> Message:
        """Add a node under exactly this name."""
        node = self._nodes.add(name=name, op=op_type, input=inputs)
        for key, data in attributes.items():
            node.attr[key].ParseFromString(data)
        self.is_stateful |= ops.signature(op_type).is_stateful
        return node

    def add(self, name: str, op_type: str, inputs: Sequence[str] = (), **attributes: object) -> Message:
        """The same, with attributes as Python values."""
        return self.node(name, op_type, inputs, ops.encode(ops.signature(op_type), attributes))

    def apply(self, op_type: str, inputs: Sequence[Ref], dtype: DType, /, **attributes: object) -> Ref:
        """The one result of a new node."""
        node = self.add(self.names.new(op_type), op_type, [x.name for x in inputs], **attributes)
        return self.output(node, 0, dtype)

    def output(self, node: Message, index: int, dtype: DType) -> Ref:
        if not self._is_function:
            return Ref(f"{node.name}:{index}" if index else node.name, dtype)
        args = ops.signature(node.op).outputs
        if len(args) == 1:
            return Ref(f"{node.name}:{args[0].name}:{index}", dtype)
        assert not any(arg.is_list for arg in args)
        return Ref(f"{node.name}:{args[index].name}:0", dtype)

    def constant(self, array: Array) -> Ref:
        if array.size > values.SMALL and not any(array.strides):  # one value, repeated
            parts = [self.constant(np.array(array.shape, np.int64)), self.constant(array.flat[:1].reshape(()))]
            return self.apply("Fill", parts, array.dtype, T=array.dtype, index_type=np.dtype(np.int64))
        is_shared = array.size <= values.SMALL and array.dtype != values.STRING
        key = (array.dtype, array.shape, array.tobytes()) if is_shared else object()
        if key not in self._constants:
            node = self._nodes.add(name=self.names.new("Const"))
            self._constants[key] = self.output(holding(node, array), 0, array.dtype)
        return self._constants[key]


def holding(node: Message, array: Array) -> Message:
    """Make `node` a constant."""
    node.op = "Const"
    node.attr["dtype"].type = encode_dtype(array.dtype)
    node.attr["value"].tensor.CopyFrom(encode_tensor(array))
    return node
